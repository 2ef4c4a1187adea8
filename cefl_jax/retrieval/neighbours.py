"""Exact Euclidean k-NN search: validates the input, shards it over hosts and picks a backend."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from cefl_jax import parallel
from cefl_jax.retrieval.features import (
    Features,
    encode_label_pair,
    gather_rows,
    validate_features,
    validate_features_with_norms,
    validate_labels,
)
from cefl_jax.retrieval.knn import accelerator, cpu
from cefl_jax.retrieval.knn.search_types import (
    DeviceGallery,
    ExclusionGroups,
    KnnResult,
    choose_block_size,
    create_empty_result,
)
from reid_core.errors import InputError


class Neighbours(NamedTuple):
    """Each query's neighbours, nearest first. A missing one has index -1 and distance inf."""

    distances: Float[np.ndarray, "q k"]
    indices: Int[np.ndarray, "q k"]


def place(gallery: ArrayLike) -> DeviceGallery:
    """Validates a gallery once and keeps it on the first device, for repeated searches.

    Args:
        gallery: Vectors of shape `(g, d)`. On a CPU, they are not copied.

    Returns:
        The value to pass to `top_k` as `gallery`.
    """
    validated = _validate_gallery(gallery)
    return validated if parallel.is_cpu_backend() else accelerator.upload_gallery(validated)


def top_k(
    queries: ArrayLike,
    gallery: ArrayLike | DeviceGallery,
    k: int,
    *,
    mask: Bool[np.ndarray, " g"] | None = None,
    across_hosts: bool = False,
) -> Neighbours:
    """Finds each query's exact nearest neighbours by Euclidean distance.

    Args:
        queries: Vectors of shape `(q, d)`. They are sharded over this host's devices.
        gallery: Vectors of shape `(g, d)`, or the result of `place`.
        k: The number of neighbours, at least 1.
        mask: Of shape `(g,)`. Only the items where it is true are searched.
        across_hosts: Whether to shard the queries over all hosts. Every host must then make the
            same call.

    Returns:
        `distances` and `indices` of shape `(q, min(k, g))`, nearest first, with ties in gallery
        order. If `mask` leaves too few items, the rest have index -1 and distance inf.
    """
    gallery = _validate_gallery(gallery)
    vectors = validate_features(queries, "query features", gallery.vectors.shape[1])
    groups = None
    if mask is not None:
        is_allowed = validate_labels(mask, len(gallery.vectors), "mask values").astype(bool)
        groups = ExclusionGroups(np.zeros(len(vectors), np.int32), is_allowed.astype(np.int32))
    return _to_neighbours(_dispatch_search(vectors, gallery, k, groups, across_hosts))


def top_k_by_camera(
    queries: ArrayLike,
    query_cameras: ArrayLike,
    gallery: ArrayLike,
    gallery_cameras: ArrayLike,
    k: int,
    *,
    same: bool,
    across_hosts: bool = False,
) -> Neighbours:
    """Finds each query's nearest neighbours in its own camera, or in the other cameras.

    Args:
        queries: Vectors of shape `(q, d)`.
        query_cameras: Camera labels of shape `(q,)`.
        gallery: Vectors of shape `(g, d)`.
        gallery_cameras: Camera labels of shape `(g,)`.
        k: The number of neighbours, at least 1.
        same: True to search the query's own camera, and False to search all the others.
        across_hosts: As for `top_k`.

    Returns:
        `distances` and `indices` of shape `(q, min(k, g))`, as for `top_k`.
    """
    items = _validate_gallery(gallery)
    vectors = validate_features(queries, "query features", items.vectors.shape[1])
    query_codes, gallery_codes = encode_label_pair(
        validate_labels(query_cameras, len(vectors), "query cameras"),
        validate_labels(gallery_cameras, len(items.vectors), "gallery cameras"),
    )
    if not same:
        groups = ExclusionGroups(query_codes.astype(np.int32), gallery_codes.astype(np.int32))
        return _to_neighbours(_dispatch_search(vectors, items, k, groups, across_hosts))
    result = create_empty_result(len(vectors), _clamp_k(k, items))
    for camera in np.unique(query_codes):
        query_indices = np.flatnonzero(query_codes == camera)
        gallery_indices = np.flatnonzero(gallery_codes == camera)
        camera_gallery = DeviceGallery(
            gather_rows(items.vectors, gallery_indices), items.squared_norms[gallery_indices]
        )
        distances, indices, _ = _dispatch_search(
            gather_rows(vectors, query_indices), camera_gallery, k, None, across_hosts
        )
        result.squared_distances[query_indices, : indices.shape[1]] = distances
        result.indices[query_indices, : indices.shape[1]] = gallery_indices[indices]
    return _to_neighbours(result)


def find_neighbours_and_max_distances(
    features: Features, k: int
) -> tuple[Neighbours, Float[np.ndarray, " n"]]:
    """Returns each row's `k` nearest rows and, from the same pass, its largest distance."""
    result = _dispatch_search(features, _validate_gallery(features), k, None, across_hosts=False)
    return _to_neighbours(result), np.sqrt(result.max_squared_distances)


def _validate_gallery(gallery: ArrayLike | DeviceGallery) -> DeviceGallery:
    if isinstance(gallery, DeviceGallery):
        return gallery
    return DeviceGallery(*validate_features_with_norms(gallery, "gallery features"))


def _dispatch_search(
    queries: Features,
    gallery: DeviceGallery,
    k: int,
    groups: ExclusionGroups | None,
    across_hosts: bool,
) -> KnnResult:
    query_count = len(queries)
    k = _clamp_k(k, gallery)
    if not (query_count and k):
        return create_empty_result(query_count, k)
    # Chosen from the total query count, so that the result does not depend on the host count.
    block_size = choose_block_size(query_count)
    search_gallery = cpu.search_gallery if parallel.is_cpu_backend() else accelerator.search_gallery
    if not across_hosts or query_count <= block_size or parallel.get_host_count() == 1:
        return search_gallery(queries, gallery, k, groups, block_size)
    host_indices = parallel.get_host_index_blocks(query_count, block_size).ravel()
    host_groups = groups and groups._replace(queries=groups.queries[host_indices])
    result = search_gallery(gather_rows(queries, host_indices), gallery, k, host_groups, block_size)
    return KnnResult(*(parallel.gather_from_hosts(field)[:query_count] for field in result))


def _clamp_k(k: int, gallery: DeviceGallery) -> int:
    if k < 1:
        raise InputError(f"k, the number of neighbours, must be at least 1, got {k}.")
    return min(k, len(gallery.vectors))


def _to_neighbours(result: KnnResult) -> Neighbours:
    return Neighbours(np.sqrt(result.squared_distances), result.indices)
