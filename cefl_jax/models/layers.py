"""Layers that have PyTorch's parameter names, and compute in their input's dtype.

Flax names an unnamed layer after its class, so the public class names are part of stored models.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import VariableDict
from jax import lax
from jaxtyping import Array, Float

from cefl_jax import parallel
from cefl_jax.models.backbone import NORM_EPSILON
from cefl_jax.ops.batch_norm_folding import compute_output_moments
from cefl_jax.ops.compile_target import CompileTarget, detect_compile_target
from cefl_jax.ops.convolution import convolve
from cefl_jax.ops.remat import call_with_remat

NORM_MOMENTUM = 0.9  # EMA decay of BatchNorm's running statistics, per step.
# Elements. XLA splits only longer reductions among a GPU's cores, so a few of this length leave
# most cores idle.
_MAX_UNSPLIT_REDUCTION = 4096
# Output channels per input channel. Below this, the covariance costs more than folding saves.
_MIN_FOLDING_EXPANSION = 2
_TARGET_FLAG = "compile_target"  # The Flax scope flag that holds a `CompileTarget`.
# Flax traces an initialiser at every use of its parameter, to check the shape.
_he_normal = jax.jit(nn.initializers.he_normal(), static_argnums=1)


class Training(NamedTuple):
    """Selects training mode in a layer. `None` selects inference."""

    norm_group: int
    """The number of consecutive images of the global batch that share BatchNorm statistics."""


class Affine(NamedTuple):
    """A normalisation with known statistics, as `x * scale + shift`."""

    scale: Array
    shift: Array


def bind_module[Module: nn.Module](
    module: Module, variables: VariableDict, target: CompileTarget | None, mutable: bool = False
) -> Module:
    """Equals `module.bind(variables)`, and passes `target` to every layer inside the module.

    Flax hands a scope's flags down to submodules, also through lifted transforms, so the target
    reaches the layers of a user's backbone.

    Args:
        module: An unbound module.
        variables: Its variables.
        target: The compile target; `None` for that of JAX's default backend.
        mutable: Whether the module may update its variables.
    """
    scope = flax.core.bind(variables, mutable=mutable, flags={_TARGET_FLAG: target})
    return module.clone(parent=scope)


def get_compile_target(module: nn.Module) -> CompileTarget:
    """Returns the target that `bind_module` set, or else that of JAX's default backend."""
    target = module.scope.get_flag(_TARGET_FLAG, None) if module.scope else None
    return target or detect_compile_target()


class Block(nn.Module):
    """Runs `function(module, x, ...)` as a compact Flax module, with its own parameter scope.

    A backbone that defines its blocks as functions needs no Flax until it is traced.
    """

    function: Callable[..., Array]

    @nn.compact
    def __call__(self, x: Array, *args: object, **kwargs: object) -> Array:
        return self.function(self, x, *args, **kwargs)


class Conv(nn.Module):
    """A 2D convolution with a square kernel. `Conv(...)(x)` takes `(n, h, w, c)` feature maps."""

    features: int
    """The number of output channels."""
    size: int = 1
    """The kernel's side, in pixels."""
    stride: int = 1
    depthwise: bool = False
    """Whether each channel is convolved separately."""
    bias: bool = False
    padding: int | None = None
    """Zeros added on each side, in pixels. Defaults to `size // 2`."""

    @nn.compact
    def get_kernel(self, input_channels: int) -> Array:
        shape = (self.size, self.size, 1 if self.depthwise else input_channels, self.features)
        kernel: Array = self.param("weight", _he_normal, shape)
        return kernel

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.get_kernel(x.shape[-1]).astype(x.dtype)
        y = convolve(x, kernel, self.stride, self.padding, target=get_compile_target(self))
        return _add_bias(self, y) if self.bias else y


class Linear(nn.Module):
    """A fully connected layer with a bias. `Linear(features)(x)` transforms the last axis."""

    features: int
    """The output dimension."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("weight", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        return _add_bias(self, x @ kernel.astype(x.dtype))


class BatchNorm(nn.Module):
    """Batch normalisation (Ioffe and Szegedy, 2015), called as `BatchNorm()(x, training)`.

    Batch statistics are computed over groups of `training.norm_group` images, so the result does
    not depend on the device count.
    """

    def __call__(self, x: Array, training: Training | None) -> Array:
        if training is None:
            return _apply_affine(x, *self.compute_running_affine(x.shape[-1]))
        chunk_size = _choose_chunk_size(x, training.norm_group, get_compile_target(self))
        chunks = x.astype(jnp.float32).reshape(len(x) // chunk_size, -1, x.shape[-1])
        chunks_per_group = training.norm_group // chunk_size
        affine = self.fitted(_compute_moments(chunks), chunks_per_group, chunks.shape[1])
        return _apply_affine(chunks, *affine).astype(x.dtype).reshape(x.shape)

    @nn.compact
    def compute_running_affine(self, channels: int) -> Affine:
        mean, variance = self._get_running_statistics(channels)
        return _compute_affine(self, channels, mean.value, variance.value)

    @nn.compact
    def fitted(self, moments: Array, chunks_a_group: int, samples_a_chunk: int) -> Affine:
        """Computes the normalisation from batch moments, and updates the running statistics.

        Args:
            moments: The mean and mean square of each chunk of the batch: `(chunks, 2, channels)`.
            chunks_a_group: The number of consecutive chunks, across devices, that share statistics.
            samples_a_chunk: The number of values per channel in each chunk.

        Returns:
            Each chunk's `scale` and `shift`, both `(chunks, 1, channels)`.
        """
        mean, variance = _to_mean_and_variance(parallel.compute_group_mean(moments, chunks_a_group))
        channels = mean.shape[-1]
        sample_count = chunks_a_group * samples_a_chunk
        statistics = (mean, variance * sample_count / (sample_count - 1))
        # Each device averages its own groups. The training step then averages over the devices.
        for running, value in zip(self._get_running_statistics(channels), statistics, strict=True):
            running.value = NORM_MOMENTUM * running.value + (1 - NORM_MOMENTUM) * value.mean((0, 1))
        return _compute_affine(self, channels, mean, variance)

    def _get_running_statistics(
        self, channels: int
    ) -> tuple[nn.Variable[Array], nn.Variable[Array]]:
        mean = self.variable("stats", "running_mean", jnp.zeros, (channels,))
        variance = self.variable("stats", "running_var", jnp.ones, (channels,))
        return mean, variance


class InstanceNorm(nn.Module):
    """Instance normalisation. `InstanceNorm()(x)` normalises each channel of each image."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        if get_compile_target(self).backend == "portable":
            # Without a reshape, other runtimes can keep their own memory layout.
            centred = x - x.mean((1, 2), keepdims=True)
            variance = jnp.square(centred).mean((1, 2), keepdims=True)
            return _apply_affine(centred, *_compute_affine(self, channels, jnp.zeros(()), variance))
        pixels = x.astype(jnp.float32).reshape(x.shape[0], -1, channels)
        affine = _compute_affine(self, channels, *_to_mean_and_variance(_compute_moments(pixels)))
        return _apply_affine(pixels, *affine).astype(x.dtype).reshape(x.shape)


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., 2018): InstanceNorm on half of the channels, and BatchNorm on the rest."""

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        halves = [InstanceNorm(name="IN")(first), BatchNorm(name="BN")(second, training)]
        return jnp.concatenate(halves, axis=-1)


class LayerNorm(nn.Module):
    """Layer normalisation. `LayerNorm(epsilon)(x)` normalises the last axis, in float32."""

    epsilon: float
    """Added to the variance."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        upcast = x.astype(jnp.float32)
        mean = upcast.mean(-1, keepdims=True)
        variance = jnp.square(upcast - mean).mean(-1, keepdims=True)
        affine = _compute_affine(self, x.shape[-1], mean, variance, self.epsilon)
        return _apply_affine(upcast, *affine).astype(x.dtype)


def apply_conv_batch_norm(
    conv: Conv, norm: BatchNorm, x: Array, training: Training | None
) -> Array:
    """Equals `norm(conv(x), training)` for a `conv` without bias. An accelerator fuses the two."""
    target = get_compile_target(conv)
    if target.backend != "accelerator" or (training and not _can_fold(conv, x, training)):
        return norm(conv(x), training)
    kernel = conv.get_kernel(x.shape[-1])
    stride = conv.stride
    if training is None:
        scale, shift = norm.compute_running_affine(conv.features)
    else:
        x = x[:, ::stride, ::stride]
        stride = 1
        moments = compute_output_moments(x, kernel[0, 0])
        devices_per_group = training.norm_group // len(x)
        affine = norm.fitted(moments, devices_per_group, x.size // x.shape[-1])
        scale, shift = (array.ravel() for array in affine)
    y = convolve(x, (kernel * scale).astype(x.dtype), stride, conv.padding, target=target)
    return y + shift.astype(x.dtype)


def apply_with_remat(block: Block, x: Array, training: Training | None) -> Array:
    """Equals `block(x, training)`, and stores only `x` for the backward pass."""
    if block.is_initializing():
        return block(x, training)
    unbound = block.clone(parent=None)
    apply = functools.partial(unbound.apply, training=training, mutable="stats")
    y, updates = call_with_remat(apply, block.variables, x)
    for name, statistics in updates["stats"].items():
        block.put_variable("stats", name, statistics)
    return y


def _can_fold(conv: Conv, x: Array, training: Training) -> bool:
    is_single_group = training.norm_group % len(x) == 0  # Each group would need its own kernel.
    is_expanding = conv.features >= _MIN_FOLDING_EXPANSION * x.shape[-1]
    return is_single_group and conv.size == 1 and is_expanding


def _choose_chunk_size(x: Array, norm_group: int, target: CompileTarget) -> int:
    """Gives at least two chunks: XLA's CPU reduction over a single chunk is ten times slower."""
    chunk_size = math.gcd(len(x), len(x) // 2, norm_group)
    is_short = x.ndim == 4 and chunk_size * x.shape[1] * x.shape[2] <= _MAX_UNSPLIT_REDUCTION
    return 1 if is_short and target.backend == "accelerator" else chunk_size


def _add_bias(module: nn.Module, x: Array) -> Array:
    bias: Array = module.param("bias", nn.initializers.zeros, x.shape[-1:])
    return x + bias.astype(x.dtype)


def _compute_moments(groups: Float[Array, "groups samples c"]) -> Float[Array, "groups 2 c"]:
    """Returns the mean and the mean square of each group.

    Pass the same float32 array as to `_apply_affine`. The gradient through the moments is so small
    that it would be rounded away if the two gradients were added in bfloat16.
    """
    return jnp.concatenate([x.mean(1, keepdims=True) for x in (groups, jnp.square(groups))], axis=1)


def _to_mean_and_variance(moments: Array) -> tuple[Array, Array]:
    mean, mean_square = jnp.split(moments, 2, axis=1)
    return mean, jnp.maximum(mean_square - jnp.square(mean), 0.0)


def _compute_affine(
    module: nn.Module, channels: int, mean: Array, variance: Array, epsilon: float = NORM_EPSILON
) -> Affine:
    weight = module.param("weight", nn.initializers.ones, (channels,))
    bias = module.param("bias", nn.initializers.zeros, (channels,))
    affine: Affine = _fold_statistics(mean, variance, weight, bias, epsilon)
    return affine


@functools.partial(jax.jit, static_argnums=4)  # Each repeated shape is then traced once.
def _fold_statistics(
    mean: Array, variance: Array, weight: Array, bias: Array, epsilon: float
) -> Affine:
    scale = weight * lax.rsqrt(variance + epsilon)
    return Affine(scale, bias - mean * scale)


def _scale_and_shift(x: Array, scale: Array, shift: Array) -> Array:
    return (x * scale + shift).astype(x.dtype)


_apply_affine: Callable[[Array, Array, Array], Array] = jax.jit(_scale_and_shift)
