"""Convolutions of `(n, h, w, c)` arrays, with PyTorch's symmetric zero padding.

For several shapes, XLA's convolution is many times slower than an equivalent formulation, above all
on the CPU. `convolve` therefore selects an implementation by compile target and shape.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from cefl_jax.ops import winograd
from cefl_jax.ops.compile_target import CompileTarget
from cefl_jax.ops.remat import call_with_remat

_MAX_IM2COL_KERNEL_SIZE = 4  # Pixels. im2col copies the input once for each kernel element.
_DEPTHWISE_GRADIENT_CHUNKS = 4  # Parts of the batch that are summed before the reduction.


def convolve(
    x: Float[Array, "n h w c"],
    kernel: Float[Array, "k k i o"],
    stride: int = 1,
    padding: int | None = None,
    *,
    target: CompileTarget,
) -> Float[Array, "n out_h out_w o"]:
    """Returns the 2D convolution of `x` with a square kernel.

    Args:
        x: The input feature maps.
        kernel: In HWIO layout. Its input dimension is 1 for a depthwise convolution.
        stride: The stride along both spatial axes.
        padding: Zeros added on each side, in pixels. Defaults to half the kernel size.
        target: Selects the implementation.
    """
    padding = len(kernel) // 2 if padding is None else padding
    if target.backend == "cpu":
        y: Array = _convolve_on_cpu(x, kernel, stride, padding, target.min_output_channels)
        return y
    is_dense_3x3 = (len(kernel), stride, padding, kernel.shape[2]) == (3, 1, 1, x.shape[-1])
    if target.use_winograd and is_dense_3x3 and winograd.is_small_map_faster(x, kernel):
        return winograd.convolve_small(x, kernel)
    is_stem = (len(kernel), stride, padding) == (7, 2, 3)
    has_even_size = x.shape[1] % 2 == 0 and x.shape[2] % 2 == 0
    if target.backend == "accelerator" and is_stem and has_even_size:
        return _convolve_stem_space_to_depth(x, kernel)
    return _convolve_with_xla(x, kernel, (stride, stride), padding)


def pad_images(x: Array, padding: int = 1, value: float = 0, *, on_cpu: bool) -> Array:
    """Returns `(n, h, w, c)` images with `padding` pixels of `value` on each side.

    With `on_cpu`, a barrier stops XLA from fusing the padding into its consumers, which would then
    not be vectorised.
    """
    widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    padded = jnp.pad(x, widths, constant_values=value)
    return lax.optimization_barrier(padded) if on_cpu else padded


def extract_window_slices(padded: Array, stride: int = 1, size: int = 3) -> list[Array]:
    """Returns one strided slice of `padded` for each element of a square window, row by row."""
    n, h, w, c = np.subtract(padded.shape, (0, size - 1, size - 1, 0)).tolist()
    return [
        lax.slice(padded, (0, i, j, 0), (n, h + i, w + j, c), (1, stride, stride, 1))
        for i, j in np.ndindex(size, size)
    ]


def _convolve_stem_space_to_depth(x: Array, kernel: Array) -> Array:
    """Three channels underuse matrix units, so each 2x2 block becomes one pixel of 16 channels."""

    def fold_space_to_depth(x: Array) -> Array:
        n, h, w, c = x.shape
        blocks = x.reshape(n, h // 2, 2, w // 2, 2 * c).swapaxes(2, 3)
        return blocks.reshape(n, h // 2, w // 2, 4 * c)

    channel_padding = (0, -x.shape[-1] % 4)
    x = fold_space_to_depth(jnp.pad(x, [(0, 0), (4, 2), (4, 2), channel_padding]))
    filters = jnp.pad(kernel.transpose(3, 0, 1, 2), [(0, 0), (1, 0), (1, 0), channel_padding])
    return _convolve_with_xla(x, fold_space_to_depth(filters).transpose(1, 2, 3, 0), (1, 1), 0)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # Each repeated shape is then traced once.
def _convolve_on_cpu(
    x: Array, kernel: Array, stride: int, padding: int, min_output_channels: int
) -> Array:
    size, _, input_channels, output_channels = kernel.shape
    is_same_3x3 = (size, stride, padding) == (3, 1, 1)
    if input_channels != x.shape[-1]:
        if is_same_3x3 and input_channels == 1 and output_channels == x.shape[-1]:
            return _convolve_depthwise(x, kernel[:, :, 0])
        return _convolve_with_xla(x, kernel, (stride, stride), padding)
    if size == 1 and not padding:
        x = x[:, ::stride, ::stride]
        return (x.reshape(-1, input_channels) @ kernel[0, 0]).reshape(*x.shape[:3], output_channels)
    if is_same_3x3 and winograd.is_faster(x, kernel):
        # Do not store the transformed kernel (4 times the size) or the tiles (over twice).
        return call_with_remat(lambda *inputs: (winograd.convolve(*inputs), None), x, kernel)[0]
    if size <= _MAX_IM2COL_KERNEL_SIZE and (stride > 1 or min(x.shape[1:3]) <= size):
        return _convolve_im2col(x, kernel, stride, padding)
    column_count = min_output_channels // output_channels
    can_pack = column_count > 1 and x.shape[2] % (column_count * stride) == 0
    if can_pack and size > 3 and size == 2 * padding + 1:
        return _convolve_packed_columns(x, kernel, stride, column_count)
    return _convolve_with_xla(x, kernel, (stride, stride), padding)


def _convolve_with_xla(x: Array, kernel: Array, strides: tuple[int, int], padding: int) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def _convolve_im2col(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """For small feature maps and strided gradients, where XLA falls back to a scalar loop."""
    slices = extract_window_slices(pad_images(x, padding, on_cpu=True), stride, len(kernel))
    patches = jnp.concatenate(slices, axis=-1)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*patches.shape[:3], -1)


def _convolve_packed_columns(x: Array, kernel: Array, stride: int, column_count: int) -> Array:
    """Computes `column_count` adjacent output columns at once, as additional output channels."""
    shifted_kernels = [
        jnp.pad(kernel, [(0, 0), (i * stride, (column_count - 1 - i) * stride), (0, 0), (0, 0)])
        for i in range(column_count)
    ]
    packed_kernel = jnp.concatenate(shifted_kernels, axis=-1)
    y = _convolve_with_xla(x, packed_kernel, (stride, stride * column_count), len(kernel) // 2)
    return y.reshape(*y.shape[:2], -1, kernel.shape[-1])


def _sum_weighted_slices(padded: Array, kernel: Float[Array, "3 3 c"]) -> Array:
    weights = kernel.reshape(9, -1)
    products = [x * weights[i] for i, x in enumerate(extract_window_slices(padded))]
    total: Array = lax.optimization_barrier(functools.reduce(jnp.add, products))
    return total


@jax.custom_vjp
def _convolve_depthwise(x: Array, kernel: Float[Array, "3 3 c"]) -> Array:
    return _sum_weighted_slices(pad_images(x, on_cpu=True), kernel)


def _compute_depthwise_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_depthwise(x, kernel), (x, kernel)


@jax.jit
def _compute_depthwise_vjp(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    padded = pad_images(cotangent, on_cpu=True)
    # Summing a few chunks inside the multiplication loop shrinks the intermediate array.
    chunk_size = len(x) // math.gcd(len(x), _DEPTHWISE_GRADIENT_CHUNKS)
    chunks = [slice(start, start + chunk_size) for start in range(0, len(x), chunk_size)]
    chunk_products = [
        [window * x[chunk] for window in extract_window_slices(padded[chunk])] for chunk in chunks
    ]
    products = [functools.reduce(jnp.add, terms) for terms in zip(*chunk_products, strict=True)]
    flipped_kernel_gradient = lax.optimization_barrier(jnp.stack(products)).sum((1, 2, 3))
    input_gradient = _sum_weighted_slices(padded, kernel[::-1, ::-1])
    return input_gradient, flipped_kernel_gradient[::-1].reshape(kernel.shape)


_convolve_depthwise.defvjp(_compute_depthwise_forward, _compute_depthwise_vjp)
