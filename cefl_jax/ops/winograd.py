"""Winograd convolution F(4x4, 3x3) of Lavin and Gray (2016): a quarter of the multiplications.

Each 6x6 input tile and the kernel are treated as polynomials, and evaluated at six points per axis.
There the convolution is 36 matrix multiplications, from which the 4x4 outputs are interpolated.
Every step is a matrix multiplication, so autodiff derives a gradient with the same saving.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# Evaluation points, besides infinity. These keep the float32 error near 1e-5.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)
_TILE_SIZE = 6  # Side of an input tile, in pixels.
_TILE_STRIDE = 4  # Side of an output tile, in pixels.
_MIN_CHANNELS = 128  # With fewer input or output channels, the transforms cost more than they save.
_MIN_PIXELS = 768  # Likewise, for the pixels of a whole batch.
_MIN_ONNX_CHANNELS = 256  # Likewise in onnxruntime, whose direct convolution is faster than XLA's.


def is_faster(x: Array, kernel: Array) -> bool:
    """Returns whether `x` is float32, with enough channels and pixels to repay the transforms."""
    n, h, w, _ = x.shape
    has_enough_channels = min(kernel.shape[2:]) >= max(_MIN_CHANNELS, h + w)
    return has_enough_channels and n * h * w >= _MIN_PIXELS and x.dtype == np.float32


def convolve(
    x: Float[Array, "n h w i"], kernel: Float[Array, "3 3 i o"]
) -> Float[Array, "n h w o"]:
    """Returns `x` convolved with a 3x3 kernel, with stride 1 and padding 1."""
    n, h, w, input_channels = x.shape
    row_transform, row_inverse = _build_axis_transforms(h)
    column_transform, column_inverse = _build_axis_transforms(w)
    tile_rows = len(row_transform) // _TILE_SIZE
    tile_columns = len(column_transform) // _TILE_SIZE
    filters = transform_kernel(kernel)

    x = _transform_leading_axes(x.transpose(1, 2, 0, 3), row_transform, column_transform)
    x = x.reshape(_TILE_SIZE, tile_columns, _TILE_SIZE, tile_rows, n, input_channels)
    y = x.transpose(2, 0, 1, 3, 4, 5).reshape(_TILE_SIZE**2, -1, input_channels) @ filters
    y = y.reshape(_TILE_SIZE, _TILE_SIZE, tile_columns, tile_rows, -1).transpose(1, 2, 0, 3, 4)
    y = y.reshape(len(column_transform), len(row_transform), -1)
    y = _transform_leading_axes(y, column_inverse, row_inverse)
    return y.reshape(h, w, n, -1).transpose(2, 0, 1, 3)


def is_small_map_faster(x: Array, kernel: Array) -> bool:
    """Returns whether `convolve_small` beats a direct convolution in onnxruntime."""
    _, h, w, _ = x.shape
    channels = min(kernel.shape[2:])
    return min(h, w) >= 2 * _TILE_STRIDE and channels >= max(_MIN_ONNX_CHANNELS, 2 * h * w)


def convolve_small(
    x: Float[Array, "n h w i"], kernel: Float[Array, "3 3 i o"]
) -> Float[Array, "n h w o"]:
    """Equals `convolve`, in three matrix multiplications with no transposes between them.

    It transforms both axes at once, at a cost per pixel that is proportional to `h * w`.
    """
    n, h, w, input_channels = x.shape
    row_transform, row_inverse = _build_axis_transforms(h)
    column_transform, column_inverse = _build_axis_transforms(w)
    # `a` and `b` index the points, and `i` and `j` the tiles.
    transform = np.einsum(
        "aih,bjw->abijhw",
        row_transform.reshape(_TILE_SIZE, -1, h),
        column_transform.reshape(_TILE_SIZE, -1, w),
    ).reshape(-1, h * w)
    inverse = np.einsum(
        "hai,wbj->hwabij",
        row_inverse.reshape(h, _TILE_SIZE, -1),
        column_inverse.reshape(w, _TILE_SIZE, -1),
    ).reshape(h * w, -1)

    x = jnp.matmul(transform, x.transpose(1, 2, 0, 3).reshape(h * w, -1))
    y = x.reshape(_TILE_SIZE**2, -1, input_channels) @ transform_kernel(kernel)
    y = jnp.matmul(inverse, y.reshape(len(transform), -1))
    return y.reshape(h, w, n, -1).transpose(2, 0, 1, 3)


def transform_kernel[Kernel: (np.ndarray, Array)](kernel: Kernel) -> Kernel:
    """Returns a `(3, 3, i, o)` NumPy or JAX kernel evaluated at the 36 points: `(36, i, o)`."""
    values: Kernel = _build_tile_transform(_build_vandermonde(3)) @ kernel.reshape(9, -1)
    return values.reshape(_TILE_SIZE**2, *kernel.shape[2:])


def convolve_large(
    x: Float[Array, "n h w i"], filters: Float[Array, "36 i o"]
) -> Float[Array, "n h w o"]:
    """Equals `convolve` for the output of `transform_kernel`, for inference on whole video frames.

    It extracts tiles by slicing. The matrices that do so in `convolve` grow quadratically with the
    image's side.
    """
    n, h, w, input_channels = x.shape
    tile_rows = -(-h // _TILE_STRIDE)
    tile_columns = -(-w // _TILE_STRIDE)
    padding = [(0, 0), (1, -h % _TILE_STRIDE + 1), (1, -w % _TILE_STRIDE + 1), (0, 0)]
    x = lax.optimization_barrier(jnp.pad(x, padding))
    row_limit = (tile_rows - 1) * _TILE_STRIDE + 1
    column_limit = (tile_columns - 1) * _TILE_STRIDE + 1
    strides = (1, _TILE_STRIDE, _TILE_STRIDE, 1)
    slices = [
        lax.slice(x, (0, i, j, 0), (n, i + row_limit, j + column_limit, input_channels), strides)
        for i, j in np.ndindex(_TILE_SIZE, _TILE_SIZE)
    ]
    input_transform = _build_tile_transform(np.linalg.inv(_build_vandermonde(_TILE_SIZE)).T)
    output_transform = _build_tile_transform(_build_vandermonde(_TILE_STRIDE).T)

    x = input_transform @ jnp.stack(slices).reshape(_TILE_SIZE**2, -1)
    y = x.reshape(_TILE_SIZE**2, -1, input_channels) @ filters
    y = jnp.matmul(output_transform, y.reshape(_TILE_SIZE**2, -1))
    y = y.reshape(_TILE_STRIDE, _TILE_STRIDE, n, tile_rows, tile_columns, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(n, tile_rows * _TILE_STRIDE, tile_columns * _TILE_STRIDE, -1)[:, :h, :w]


def _build_tile_transform(matrix: np.ndarray) -> np.ndarray:
    """Returns the matrix that applies `matrix` to both axes of a flattened tile."""
    return np.kron(matrix, matrix).astype(np.float32)


def _transform_leading_axes(x: Array, first: np.ndarray, second: np.ndarray) -> Array:
    """Applies `first` to axis 0 and `second` to axis 1, and leaves those axes swapped."""
    x = (first @ x.reshape(len(x), -1)).reshape(len(first), x.shape[1], -1).swapaxes(0, 1)
    return jnp.matmul(second, x.reshape(len(x), -1))


def _build_vandermonde(coefficient_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    finite_rows = np.vander(_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


@functools.cache
def _build_axis_transforms(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix that pads, tiles and transforms one axis, and the output transform."""
    tile_count = -(-length // _TILE_STRIDE)
    forward = np.zeros((_TILE_SIZE, tile_count, tile_count * _TILE_STRIDE + 2), np.float32)
    inverse = np.zeros((tile_count * _TILE_STRIDE, _TILE_SIZE, tile_count), np.float32)
    input_transform = np.linalg.inv(_build_vandermonde(_TILE_SIZE)).T
    for tile, start in enumerate(range(0, length, _TILE_STRIDE)):
        forward[:, tile, start : start + _TILE_SIZE] = input_transform
        inverse[start : start + _TILE_STRIDE, :, tile] = _build_vandermonde(_TILE_STRIDE).T
    return forward[..., 1 : length + 1].reshape(-1, length), inverse[:length].reshape(length, -1)
