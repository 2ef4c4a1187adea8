"""OSNet (Zhou et al., 2019) and OSNet-AIN (Zhou et al., 2021), at four width multipliers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from cefl_jax.models.backbone import Backbone, Tensors
from cefl_jax.models.lazy import layers
from cefl_jax.ops.pooling import average_pool, max_pool

if TYPE_CHECKING:
    from cefl_jax.models.stage import Stage

_CHANNEL_MULTIPLIERS = (1, 4, 6, 8, 8)  # Each stage's output channels per stem channel.
_BOTTLENECK_REDUCTION = 4  # A block's output channels per stream channel.
_GATE_REDUCTION = 16  # The aggregation gate's input channels per hidden channel.
# torchreid's names for the layers of each of a block's four streams.
_STREAM_LAYERS = [
    ["conv2a"],
    ["conv2b.0", "conv2b.1"],
    ["conv2c.0", "conv2c.1", "conv2c.2"],
    ["conv2d.0", "conv2d.1", "conv2d.2", "conv2d.3"],
]
_AIN_STREAM_LAYERS = [[f"conv2.{n}.layers.{i}" for i in range(n + 1)] for n in range(4)]
# The blocks of OSNet-AIN that have InstanceNorm, as its authors' architecture search found.
_AIN_INSTANCE_NORM_BLOCKS = ("conv2.0", "conv2.1", "conv3.1", "conv4.0")


class OSNet(Backbone):
    """A stem, three omni-scale stages and a 1x1 convolution, under torchreid's tensor names."""

    stem: int = 64
    """The stem's channel count, which scales every stage."""
    ain: bool = False
    """Whether this is OSNet-AIN."""
    stages = 5
    he_initialised = True

    def prefers_onnxruntime(self) -> bool:
        return True

    def __call__(self, stage: Stage, x: Array, training: layers.Training | None) -> Array:
        target = layers.get_compile_target(stage)
        index = stage.index
        channels = self.stem * _CHANNEL_MULTIPLIERS[index]
        prefix = f"conv{index + 1}"
        ibn = stage.architecture.ibn
        if index == 0:
            x = layers.Conv(channels, 7, 2, name="conv1.conv")(x)
            if ibn or self.ain:
                x = layers.InstanceNorm(name="conv1.bn")(x)
            else:
                x = layers.BatchNorm(name="conv1.bn")(x, training)
            return max_pool(jax.nn.relu(x), target=target)
        if index == 4:
            return jax.nn.relu(_project_channels(x, training, channels, prefix))
        for name in f"{prefix}.0", f"{prefix}.1":
            if self.ain:
                block = layers.Block(_apply_ain_block, name=name)
                x = block(x, training, channels, instance_norm=name in _AIN_INSTANCE_NORM_BLOCKS)
            else:
                block = layers.Block(_apply_omni_scale_block, name=name)
                x = block(x, training, channels, instance_norm=ibn and index == 1)
        if index == 3:
            return x
        transition_name = f"pool{index + 1}.0" if self.ain else f"{prefix}.2.0"
        x = jax.nn.relu(_project_channels(x, training, channels, transition_name))
        return average_pool(x, target=target)

    def recognise(self, tensors: Tensors) -> dict[str, Any] | None:
        stem = len(tensors.get("conv1.conv.weight", ()))
        ain = "pool2.0.conv.weight" in tensors
        if (stem, ain) != (self.stem, self.ain):
            return None
        return {"ibn": "conv2.0.IN.weight" in tensors and not self.ain}


def _apply_omni_scale_block(
    _: layers.Block, x: Array, training: layers.Training | None, channels: int, instance_norm: bool
) -> Array:
    """With `instance_norm`, InstanceNorm follows the residual sum, as in OSNet-IBN."""
    y = _aggregate_streams(x, training, channels, _STREAM_LAYERS)
    x = _apply_shortcut(x, training, channels)
    x += _project_channels(y, training, channels, "conv3")
    return jax.nn.relu(layers.InstanceNorm(name="IN")(x) if instance_norm else x)


def _apply_ain_block(
    _: layers.Block, x: Array, training: layers.Training | None, channels: int, instance_norm: bool
) -> Array:
    """With `instance_norm`, InstanceNorm replaces the BatchNorm before the residual sum."""
    y = _aggregate_streams(x, training, channels, _AIN_STREAM_LAYERS)
    if instance_norm:
        y = layers.InstanceNorm(name="IN")(layers.Conv(channels, name="conv3.conv")(y))
    else:
        y = _project_channels(y, training, channels, "conv3")
    return jax.nn.relu(_apply_shortcut(x, training, channels) + y)


def _aggregate_streams(
    x: Array, training: layers.Training | None, channels: int, stream_layers: list[list[str]]
) -> Array:
    """Sums four streams of one to four convolutions, weighted by a shared aggregation gate."""
    x = jax.nn.relu(_project_channels(x, training, channels // _BOTTLENECK_REDUCTION, "conv1"))
    gate = layers.Block(_apply_gate, name="gate")
    outputs = []
    for layer_names in stream_layers:
        stream = x
        for name in layer_names:
            stream = layers.Block(_apply_separable_conv, name=name)(stream, training)
        outputs.append(gate(stream))
    return sum(outputs[1:], outputs[0])


def _apply_shortcut(x: Array, training: layers.Training | None, channels: int) -> Array:
    return x if x.shape[-1] == channels else _project_channels(x, training, channels, "downsample")


def _project_channels(
    x: Array, training: layers.Training | None, channels: int, name: str
) -> Array:
    """Applies a 1x1 convolution and BatchNorm, in a submodule called `name`."""

    def apply_layers(_: layers.Block, x: Array) -> Array:
        return layers.BatchNorm(name="bn")(layers.Conv(channels, name="conv")(x), training)

    return layers.Block(apply_layers, name=name)(x)


def _apply_separable_conv(_: layers.Block, x: Array, training: layers.Training | None) -> Array:
    x = layers.Conv(x.shape[-1], name="conv1")(x)
    x = layers.Conv(x.shape[-1], 3, depthwise=True, name="conv2")(x)
    return jax.nn.relu(layers.BatchNorm(name="bn")(x, training))


def _apply_gate(_: layers.Block, x: Array) -> Array:
    pooled = x.mean((1, 2), keepdims=True)
    hidden = jax.nn.relu(layers.Conv(x.shape[-1] // _GATE_REDUCTION, bias=True, name="fc1")(pooled))
    return x * jax.nn.sigmoid(layers.Conv(x.shape[-1], bias=True, name="fc2")(hidden))


_STEM_CHANNELS = {"x0_25": 16, "x0_5": 32, "x0_75": 48, "x1_0": 64}  # By width multiplier.
VARIANTS = {
    **{f"osnet_{width}": OSNet(stem=stem) for width, stem in _STEM_CHANNELS.items()},
    **{f"osnet_ain_{width}": OSNet(stem=stem, ain=True) for width, stem in _STEM_CHANNELS.items()},
}
