"""k-NN search on a CPU. Threads split the queries, or the gallery if there are few queries.

Each distance is summed separately, in an order that is independent of the pair's position, so the
result does not depend on how the work is split.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool

from cefl_jax.retrieval.features import Features, IntVector, compute_squared_norms
from cefl_jax.retrieval.knn.search_types import (
    BLOCK_SIZES,
    EMPTY_KEY,
    DeviceGallery,
    ExclusionGroups,
    KnnResult,
    PartialResult,
    create_empty_result,
)
from reid_core.threads import get_thread_count, map_in_threads, split_range

_Mask = Bool[np.ndarray, " g"] | None

# NumPy serves a few queries, which are memory-bound, and small jobs, which would wait for Numba.
_MAX_NUMPY_QUERIES = 4
_MAX_NUMPY_PAIRS = 1 << 16  # Queries times gallery items.
_QUERIES_PER_JOB = 512  # Each job quantises the gallery again, which costs as much as 20 queries.
_MIN_ITEMS_PER_THREAD = 4096
_ROUNDING_STEPS = 8  # In computing a distance, besides those of the dot product.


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
        gallery: The vectors to search.
        k: The number of neighbours, at most the gallery size.
        groups: The pairs to skip, if any.
        block_size: From `choose_block_size`. It selects the algorithm.

    Returns:
        Squared distances and indices of shape `(q, k)`.
    """
    result = create_empty_result(len(queries), k)
    is_small = (
        block_size < BLOCK_SIZES[-1] and block_size * len(gallery.vectors) <= _MAX_NUMPY_PAIRS
    )
    for group_indices, mask in _iter_query_groups(len(queries), groups):
        jobs: Iterable[tuple[IntVector, list[PartialResult]]]
        if block_size <= _MAX_NUMPY_QUERIES or is_small:
            jobs = [(group_indices, _search_with_numpy(queries[group_indices], gallery, k, mask))]
        else:
            jobs = _search_with_prefilter(queries, group_indices, gallery.vectors, k, mask)
        for query_indices, partial_results in jobs:
            partial_keys, partial_maxima = zip(*partial_results, strict=True)
            keys = np.sort(np.hstack(partial_keys))[:, :k]
            result.squared_distances[query_indices] = (keys >> 32).astype(np.int32).view(np.float32)
            result.indices[query_indices] = keys.astype(np.int32)
            result.max_squared_distances[query_indices] = np.max(partial_maxima, axis=0)
    return result


def _iter_query_groups(
    query_count: int, groups: ExclusionGroups | None
) -> Iterator[tuple[IntVector, _Mask]]:
    """Yields each group's query indices, and the mask of the gallery items that it may match."""
    if groups is None:
        yield np.arange(query_count), None
        return
    for group in np.unique(groups.queries):
        yield np.flatnonzero(groups.queries == group), groups.gallery != group


def _search_with_numpy(
    queries: Features, gallery: DeviceGallery, k: int, mask: _Mask
) -> list[PartialResult]:
    query_norms = compute_squared_norms(queries)[:, None]
    items = _select_candidates(queries, gallery, k, mask)
    # One product per item: in one large product, BLAS sums the last rows in another order.
    products = (queries @ gallery.vectors[items, :, None])[..., 0].T
    distances = np.maximum(query_norms - 2 * (products - gallery.squared_norms[items] / 2), 0)
    keys = distances.view(np.int32).astype(np.int64, "C") << 32 | items
    if mask is not None:
        keys = np.where(mask[items], keys, EMPTY_KEY)
    return [(np.partition(keys, k - 1)[:, :k], distances.max(axis=1))]


def _select_candidates(queries: Features, gallery: DeviceGallery, k: int, mask: _Mask) -> IntVector:
    """Returns at least `k` items, including all that may be a query's k nearest or farthest.

    One large product is the fastest, and differs from the per-item products only by rounding.
    """
    scores = gallery.squared_norms / 2 - queries @ gallery.vectors.T
    max_norms = compute_squared_norms(queries).max() + gallery.squared_norms.max()
    margin = (queries.shape[1] + _ROUNDING_STEPS) * 2 * np.finfo(np.float32).eps * max_norms
    margin += np.finfo(np.float32).tiny
    allowed_scores = scores if mask is None else np.where(mask, scores, np.inf)
    is_near = allowed_scores < np.partition(allowed_scores, k - 1)[:, k - 1, None] + margin
    is_near[:, :k] = True  # In case `mask` allows fewer than `k` items.
    is_far = scores >= scores.max(axis=1, keepdims=True) - margin
    return np.flatnonzero((is_near | is_far).any(axis=0))


def _search_with_prefilter(
    queries: Features, query_indices: IntVector, gallery: Features, k: int, mask: _Mask
) -> Iterator[tuple[IntVector, list[PartialResult]]]:
    from cefl_jax.retrieval.knn import int16_prefilter  # Imports Numba, which is slow.

    gallery_indices = np.arange(len(gallery)) if mask is None else np.flatnonzero(mask)
    block_count = -(-len(query_indices) // _QUERIES_PER_JOB)
    shard_count = min(
        get_thread_count() // block_count, len(gallery_indices) // _MIN_ITEMS_PER_THREAD
    )
    shards = split_range(len(gallery_indices), shard_count)
    block_count += -block_count % (get_thread_count() // len(shards))  # Equal jobs for each thread.
    block_count = min(block_count, -(-len(query_indices) // int16_prefilter.PANEL_QUERIES))
    blocks = [query_indices[block] for block in split_range(len(query_indices), block_count)]
    results = map_in_threads(
        lambda job: int16_prefilter.find_nearest_keys(queries[job[0]], gallery, job[1], k),
        [(block, gallery_indices[shard]) for block in blocks for shard in shards],
    )
    for block in blocks:
        yield block, [next(results) for _ in shards]
