"""Stride-2 pooling of `(n, h, w, c)` arrays, between a backbone's stages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cefl_jax.ops.compile_target import CompileTarget
from cefl_jax.ops.convolution import extract_window_slices, pad_images


def max_pool(x: Array, ceil_mode: bool = False, *, target: CompileTarget) -> Array:
    """Returns the 3x3 max pooling of `x` at stride 2.

    Args:
        x: `(n, h, w, c)` feature maps.
        ceil_mode: Whether to pool as PyTorch does with `ceil_mode=True` and no padding. Otherwise
            the padding is 1.
        target: Selects the implementation.
    """
    if target.backend == "portable":
        spatial_padding = [(0, 1 - side % 2) if ceil_mode else (1, 1) for side in x.shape[1:3]]
        padding = [(0, 0), *spatial_padding, (0, 0)]
        maxima: Array = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        return maxima
    on_cpu = target.backend == "cpu"
    if ceil_mode:  # Equals padded pooling of an image that is shifted by one pixel.
        shifted = jnp.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])
        return _compute_window_maxima(shifted, on_cpu)[:, 1:, 1:]
    return _compute_window_maxima(x, on_cpu)


def average_pool(x: Array, *, target: CompileTarget) -> Array:
    """Returns the 2x2 average pooling of `x` at stride 2, in the implementation for `target`."""
    if target.backend == "portable":
        sums: Array = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return sums / 4
    n, h, w, c = x.shape
    slices = [
        lax.slice(x, (0, i, j, 0), (n, h // 2 * 2, w // 2 * 2, c), (1, 2, 2, 1))
        for i, j in np.ndindex(2, 2)
    ]
    return functools.reduce(jnp.add, slices) / 4


def _extract_pooling_slices(x: Array, on_cpu: bool) -> list[Array]:
    return extract_window_slices(pad_images(x, value=-np.inf, on_cpu=on_cpu), stride=2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _compute_window_maxima(x: Array, on_cpu: bool) -> Array:
    slices = _extract_pooling_slices(x, on_cpu)
    maxima: Array = lax.optimization_barrier(functools.reduce(jnp.maximum, slices))
    return maxima


def _compute_max_pool_forward(x: Array, on_cpu: bool) -> tuple[Array, tuple[Array, Array]]:
    slices = _extract_pooling_slices(x, on_cpu)
    maxima = functools.reduce(jnp.maximum, slices)
    argmax = jnp.zeros(maxima.shape, jnp.uint8)
    for index, values in reversed(list(enumerate(slices))):
        argmax = jnp.where(values == maxima, index, argmax)  # The lowest index wins a tie.
    maxima, argmax = lax.optimization_barrier((maxima, argmax))
    return maxima, (argmax, x[..., :0])  # The empty slice stores only the shape of `x`.


def _compute_max_pool_vjp(
    on_cpu: bool, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array]:
    """Each pixel gathers from the windows whose argmax it is, where XLA would scatter serially."""
    argmax, x = residuals
    n, h, w, c = cotangent.shape
    argmax = pad_images(argmax, on_cpu=on_cpu)
    cotangent = pad_images(cotangent, on_cpu=on_cpu)

    def select_cotangent(window_row: int, window_column: int) -> Array:
        top = 1 + (window_row == 0)
        left = 1 + (window_column == 0)
        region = np.s_[:, top : top + h, left : left + w]
        return jnp.where(argmax[region] == 3 * window_row + window_column, cotangent[region], 0)

    # An even row is at offset 1 of one window. An odd row is at 2 of that one, and 0 of the next.
    offsets_by_parity = ((1,), (2, 0))
    rows = []
    for row_offsets in offsets_by_parity:
        columns = [
            sum(select_cotangent(i, j) for i in row_offsets for j in column_offsets)
            for column_offsets in offsets_by_parity
        ]
        rows.append(jnp.stack(columns, axis=3))
    gradient = jnp.stack(rows, axis=2).reshape(n, 2 * h, 2 * w, c)
    return (gradient[:, : x.shape[1], : x.shape[2]],)


_compute_window_maxima.defvjp(_compute_max_pool_forward, _compute_max_pool_vjp)
