"""k-NN search on accelerators: the queries are sharded, and gallery tiles are streamed to all.

Items are ordered by the score q.g - |g|^2 / 2, which takes one matrix multiplication and decreases
with the distance. A device always multiplies one block of queries by one tile, whose shapes do not
depend on the device count. Neither, therefore, do the sums or the order of ties.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cefl_jax import parallel
from cefl_jax.parallel import slice_with_padding
from cefl_jax.retrieval.features import Features, compute_squared_norms
from cefl_jax.retrieval.knn.search_types import (
    BLOCK_SIZES,
    DeviceGallery,
    ExclusionGroups,
    GalleryTile,
    KnnResult,
    choose_block_size,
)

_TILE_SIZE_STEP = 1024  # Gallery items. Tile sizes are multiples of it, to limit compilations.
MAX_TILE_SIZE = 16 * _TILE_SIZE_STEP  # Gallery items.
_CHUNK_SIZE = 16  # Scores that one maximum represents in the shortlist.


class _RunningTopK(NamedTuple):
    scores: Float[Array | np.ndarray, "b k"]
    indices: Int[Array | np.ndarray, "b k"]
    min_scores: Float[Array | np.ndarray, " b"]


def upload_gallery(gallery: DeviceGallery) -> DeviceGallery:
    """Returns `gallery` with a copy of its tiles on the first device."""
    return gallery._replace(
        tiles=tuple(map(parallel.LocalDevices(1).replicate_arrays, _iter_tiles(gallery)))
    )


def search_gallery(
    queries: Features,
    gallery: DeviceGallery,
    k: int,
    groups: ExclusionGroups | None,
    block_size: int,
) -> KnnResult:
    """Finds each query's nearest gallery items.

    Args:
        queries: Vectors of shape `(q, d)`.
        gallery: The vectors to search. An uploaded gallery is searched on its own device.
        k: The number of neighbours, at most the gallery size.
        groups: The pairs to skip, if any.
        block_size: The number of queries per device and call.

    Returns:
        Squared distances and indices of shape `(q, k)`.
    """
    max_device_count = 1 if gallery.tiles else -(-len(queries) // block_size)
    devices = parallel.LocalDevices(min(max_device_count, parallel.get_local_device_count()))
    merge_tile = devices.compile_shard_map(_merge_tile)
    batch_size = block_size * devices.size
    query_arrays = (queries, groups and groups.queries)
    batches = [
        devices.shard_rows(
            jax.tree.map(partial(slice_with_padding, start=start, rows=batch_size), query_arrays)
        )
        for start in range(0, len(queries), batch_size)
    ]
    states = [devices.shard_rows(_init_top_k(batch_size, k))] * len(batches)
    offset = 0
    for tile in gallery.tiles or _iter_tiles(gallery):
        tile_groups = groups and slice_with_padding(groups.gallery, offset, len(tile.bias))
        replicated = devices.replicate_arrays((tile, tile_groups, np.int32(offset)))
        # Without this wait, tiles accumulate in device memory.
        jax.block_until_ready(states)
        for index, batch in enumerate(batches):
            states[index] = merge_tile((states[index], *batch), replicated)
        offset += len(tile.bias)
    fields = zip(*jax.device_get(states), strict=True)
    scores, indices, min_scores = (np.concatenate(field)[: len(queries)] for field in fields)
    query_norms = compute_squared_norms(queries)
    return KnnResult(
        squared_distances=np.maximum(query_norms[:, None] - 2 * scores, 0),
        indices=indices,
        max_squared_distances=np.maximum(query_norms - 2 * min_scores, 0),
    )


def iter_squared_distances(
    queries: Features, gallery: Features
) -> Iterator[Float[np.ndarray, "b g"]]:
    """Yields the squared distance matrix, in consecutive blocks of query rows, on any backend."""
    tiles = jax.device_put([*_iter_tiles(DeviceGallery(gallery, compute_squared_norms(gallery)))])
    block_size = min(choose_block_size(len(queries)), BLOCK_SIZES[-1])
    concatenate = np.concatenate if parallel.is_cpu_backend() else jnp.concatenate
    for start in range(0, len(queries), block_size):
        block = jax.device_put(slice_with_padding(queries, start, block_size))
        parts = [_compute_squared_distances(block, tile) for tile in tiles]
        distances = np.asarray(concatenate(parts, axis=1) if len(parts) > 1 else parts[0])
        yield distances[: len(queries) - start, : len(gallery)]


def _iter_tiles(gallery: DeviceGallery) -> Iterator[GalleryTile]:
    gallery_size = len(gallery.vectors)
    bias = -gallery.squared_norms / 2
    tile_count = max(1, -(-gallery_size // MAX_TILE_SIZE))
    tile_size = max(1, -(-gallery_size // (tile_count * _TILE_SIZE_STEP))) * _TILE_SIZE_STEP
    for start in range(0, gallery_size, tile_size):
        vectors = slice_with_padding(gallery.vectors, start, tile_size)
        yield GalleryTile(vectors, slice_with_padding(bias, start, tile_size, -np.inf))


def _init_top_k(query_count: int, k: int) -> _RunningTopK:
    return _RunningTopK(
        scores=np.full((query_count, k), -np.inf, np.float32),
        indices=np.full((query_count, k), -1, np.int32),
        min_scores=np.full(query_count, np.inf, np.float32),
    )


def _compute_scores(queries: Float[Array, "b d"], tile: GalleryTile) -> Float[Array, "b t"]:
    return jnp.einsum("bd,td->bt", queries, tile.vectors, precision="highest") + tile.bias


@jax.jit
def _compute_squared_distances(
    queries: Float[Array, "b d"], tile: GalleryTile
) -> Float[Array, "b t"]:
    return jnp.sum(queries * queries, axis=1, keepdims=True) - 2 * _compute_scores(queries, tile)


def _merge_tile(
    sharded: tuple[_RunningTopK, Array, Array | None],
    replicated: tuple[GalleryTile, Array | None, Array],
) -> _RunningTopK:
    """Merges one tile into the running top k. `lax.top_k` prefers the earlier of equal values."""
    state, queries, query_groups = sharded
    tile, tile_groups, offset = replicated
    k = state.scores.shape[1]
    scores = _compute_scores(queries, tile)
    if query_groups is not None:
        scores = jnp.where(query_groups[:, None] == tile_groups, -jnp.inf, scores)
    shortlist, columns = _select_best_chunks(scores.reshape(len(scores), -1, _CHUNK_SIZE), k)
    top_scores, positions = jax.lax.top_k(jnp.concatenate([state.scores, shortlist], axis=1), k)
    indices = jnp.concatenate([state.indices, offset + columns], axis=1)
    min_scores = jnp.min(scores, axis=1, where=scores > -jnp.inf, initial=jnp.inf)
    return _RunningTopK(
        scores=top_scores,
        indices=jnp.take_along_axis(indices, positions, axis=1),
        min_scores=jnp.minimum(state.min_scores, min_scores),
    )


def _select_best_chunks(chunks: Float[Array, "b c chunk"], k: int) -> tuple[Array, Array]:
    """Returns the scores and columns of the k chunks with the highest maxima.

    They contain the k best scores, and a maximum costs a twentieth as much as `lax.top_k`.
    """
    _, chunk_indices = jax.lax.top_k(chunks.max(axis=2), min(k, chunks.shape[1]))
    chunk_indices = jnp.sort(chunk_indices, axis=1)[..., None]
    scores = jnp.take_along_axis(chunks, chunk_indices, axis=1)
    columns = chunk_indices * _CHUNK_SIZE + jnp.arange(_CHUNK_SIZE, dtype=jnp.int32)
    return scores.reshape(len(chunks), -1), columns.reshape(len(chunks), -1)
