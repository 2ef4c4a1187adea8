"""Persistence inside JAX transformations.

Every birth and death is the value of one vertex. The host finds those vertices, and JAX gathers
their values, so the gradient of a bar's end is 1 at its vertex and 0 elsewhere.
"""

import itertools
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from reid_core.errors import require
from topo_gait.topology.cell_complex import validate_volume
from topo_gait.topology.persistence import INFINITE_DEATH, compute_persistence
from topo_gait.topology.vertex_values import (
    IndexedComplex,
    build_indexed_complex,
    expand_value_shape,
)


class PaddedBarcodes(NamedTuple):
    """H0 and H1 barcodes of a fixed size: essential classes first, then the longest bars.

    Attributes:
        births: `(filtrations, 2, max_bars)`, indexed by homology dimension. Padding is 0.
        deaths: Likewise. An essential class dies at the largest vertex value, which keeps
            gradients finite.
        mask: Likewise, false for padding.
        is_essential: Likewise, true for the classes that `barcodes` lets die at infinity.
        counts: `(filtrations, 2)` numbers of bars before truncation to `max_bars`.
    """

    births: jax.Array
    deaths: jax.Array
    mask: jax.Array
    is_essential: jax.Array
    counts: jax.Array


def compute_differentiable_barcodes(
    volume: ArrayLike, values: ArrayLike, max_bars: int
) -> PaddedBarcodes:
    """Computes `barcodes(volume, values=values)` under `jax.jit`, `jax.vmap` and `jax.grad`.

    Where values are tied, the gradient is that of the order in which the earlier voxel is lower.

    Reference: Carrière et al., "Optimizing persistent homology based functions", ICML 2021.

    Args:
        volume: A boolean `(t, h, w)` array. To batch walks, pad them with empty frames.
        values: The filtrations, which broadcast to `(filtrations, t, h, w)`. They are several
            times faster with a time axis of 1. If a vertex's value is not finite, so are the bars.
        max_bars: The static number of bars per barcode. Shorter bars beyond it are dropped.

    Returns:
        The bars, which are differentiable in `values`.

    >>> def measure_second_bar(values):
    ...     bars = compute_differentiable_barcodes(jnp.ones((3, 3, 3), bool), values, max_bars=4)
    ...     return (bars.deaths - bars.births)[0, 0, 1]
    >>> jax.grad(measure_second_bar)(jnp.array([[1.0, 5.0, 2.0]])).tolist()
    [[0.0, 1.0, -1.0]]
    """
    require(
        isinstance(max_bars, int | np.integer) and max_bars > 0,
        f"max_bars must be a positive integer, and static under jit, got {max_bars!r}",
    )
    require(not callable(values), "values must be an array, got a function: call it on the volume")
    volume = jnp.asarray(validate_volume(volume))
    values = jnp.asarray(values)
    values = values.reshape(expand_value_shape(values.shape, volume.shape))
    shape = len(values), 2
    indices, counts, essential_counts = jax.pure_callback(
        partial(_pair_batch, max_bars=max_bars),
        (
            jax.ShapeDtypeStruct((*shape, max_bars, 2), np.int32),
            jax.ShapeDtypeStruct(shape, np.int32),
            jax.ShapeDtypeStruct(shape, np.int32),
        ),
        volume,
        jax.lax.stop_gradient(values),
        vmap_method="expand_dims",
    )
    mask = jnp.arange(max_bars) < counts[..., None]
    is_essential = jnp.arange(max_bars) < essential_counts[..., None]
    ends = jnp.where(mask[..., None], jax.vmap(jnp.take)(values, indices), 0)
    return PaddedBarcodes(ends[..., 0], ends[..., 1], mask, is_essential, counts)


def _pair_batch(
    volumes: np.ndarray, values: np.ndarray, max_bars: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runs on the host. Each `vmap` adds a leading axis, of size 1 if the argument is shared."""
    volumes = np.asarray(volumes)
    values = np.asarray(values)
    shape = np.broadcast_shapes((*volumes.shape[:-3], 1), values.shape[:-3])
    values = np.broadcast_to(values, shape + values.shape[-3:])
    indices = np.zeros((*shape, 2, max_bars, 2), np.int32)
    counts = np.zeros((*shape, 2), np.int32)
    essential_counts = np.zeros_like(counts)
    for volume_index in np.ndindex(volumes.shape[:-3]):
        indexed = build_indexed_complex(volumes[volume_index], values.shape[-3:])
        axis_indices = [
            [index] if size > 1 else range(batch_size)
            for index, size, batch_size in zip(volume_index, volumes.shape, shape, strict=False)
        ]
        for row in itertools.product(*axis_indices, range(shape[-1])):
            barcodes = _pair_vertices(indexed, values[row].astype(float).ravel())
            for dimension, (pairs, essential_count) in enumerate(barcodes):
                indices[*row, dimension, : len(pairs)] = pairs[:max_bars]
                counts[*row, dimension] = len(pairs)
                essential_counts[*row, dimension] = essential_count
    return indices, counts, essential_counts


def _pair_vertices(indexed: IndexedComplex, values: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Returns, for H0 and H1, the bars' `(n, 2)` indices into `values` and the essential count."""
    used_values = values[indexed.value_indices]
    if not np.isfinite(used_values).all():
        index = indexed.value_indices[np.isfinite(used_values).argmin()]
        return [(np.full((1, 2), index), 0)] * 2
    order = np.argsort(used_values, kind="stable")
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    barcodes = []
    for bars in compute_persistence(indexed.cells, ranks[indexed.vertex_indices], len(ranks)):
        pairs = indexed.value_indices[order[bars]]  # `INFINITE_DEATH` indexes the largest value.
        is_essential = bars[:, 1] == INFINITE_DEATH
        lengths = np.where(is_essential, np.inf, values[pairs[:, 1]] - values[pairs[:, 0]])
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        barcodes.append((pairs[longest_first], int(is_essential.sum())))
    return barcodes
