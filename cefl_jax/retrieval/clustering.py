"""Pseudo-labels: DBSCAN on the Jaccard distance, with parameters selected from the data."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array

from cefl_jax.retrieval import jaccard
from cefl_jax.retrieval.dbscan import OUTLIER, run_dbscan
from cefl_jax.retrieval.features import (
    Features,
    IntVector,
    encode_cameras,
    normalise,
    sums_by_label,
    validate_features,
    validate_labels,
)
from cefl_jax.retrieval.jaccard import PUBLISHED_SIZES, NeighbourhoodSizes
from reid_core.errors import InputError, require
from reid_core.numba_kernels import compile_kernel
from reid_core.threads import map_in_threads


class _Scale(NamedTuple):
    sizes: NeighbourhoodSizes
    min_samples: int  # Of DBSCAN.


# For about 4 to 20 or more crops per person, in increasing order.
_CROP_SCALES = (
    _Scale(NeighbourhoodSizes(k1=5, k2=2, k1_same=2, k2_same=2, k1_other=3, k2_other=1), 2),
    _Scale(NeighbourhoodSizes(k1=12, k2=4, k1_same=3, k2_same=2, k1_other=8, k2_other=2), 3),
    _Scale(NeighbourhoodSizes(k1=22, k2=5, k1_same=4, k2_same=2, k1_other=16, k2_other=3), 4),
    _Scale(PUBLISHED_SIZES, 4),
)
# A person has few tracks, and the nearest track in the same camera is often another person.
_TRACK_SCALES = (
    _Scale(NeighbourhoodSizes(k1=2, k2=1, k1_same=0, k2_same=1, k1_other=1, k2_other=1), 2),
    _Scale(NeighbourhoodSizes(k1=3, k2=2, k1_same=0, k2_same=1, k1_other=2, k2_other=1), 2),
    _Scale(NeighbourhoodSizes(k1=5, k2=2, k1_same=1, k2_same=1, k1_other=4, k2_other=2), 2),
    _Scale(NeighbourhoodSizes(k1=12, k2=4, k1_same=1, k2_same=1, k1_other=8, k2_other=3), 2),
)
_EPS_CANDIDATES = (0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65)  # Jaccard distances.
_CLOSE_PAIR_DISTANCE = 0.7  # Pairs within it share nearly half of their neighbourhoods.
# Small neighbourhoods also fit the fragments of one identity, so near-ties favour larger clusters.
_CLUSTER_SIZE_EXPONENT = 0.07
# Below this many points the exponent shrinks, because large neighbourhoods overfit similar people.
_FULL_EXPONENT_POINT_COUNT = 2000
_MERGE_COST = 1.5  # Relative to a split. Training recovers from splits, but reinforces merges.
# A neighbourhood that covers much of the dataset makes every pair close.
_MIN_POINTS_PER_K1 = 5
_MISSING_TRACK = re.compile(r"|None|nan|-[\d.]+")


class Clustering(NamedTuple):
    """The result of `cluster`."""

    labels: IntVector
    """Of shape `(n,)`: from 0 to `count - 1`, or -1 for an outlier."""
    radius: float
    """The DBSCAN eps that was used."""
    count: int  # type: ignore[assignment]  # Shadows tuple.count.
    """The number of clusters."""


class _Candidate(NamedTuple):
    labels: IntVector
    eps: float
    f_score: float
    pairs_per_point: float  # The mean number of other points in a point's cluster.


def cluster(
    features: ArrayLike,
    cameras: ArrayLike | None = None,
    radius: float | None = None,
    tracks: ArrayLike | None = None,
    *,
    across_hosts: bool = False,
    affinity: jaccard.PairAffinity | None = None,
) -> Clustering:
    """Clusters features into identities, with DBSCAN on the k-reciprocal Jaccard distance.

    Args:
        features: Vectors of shape `(n, d)`. They are L2-normalised first.
        cameras: Camera labels of shape `(n,)`. With several cameras, the distance is camera-aware.
        radius: The DBSCAN eps, between 0 and 1, used with the published neighbourhood sizes and
            `min_samples=4`. By default, all three are selected from the data.
        tracks: Of shape `(n,)`: globally unique numbers, or strings that are unique within a
            camera. A negative number, "", None or NaN means no track. A track's crops are pooled
            into one point, which is never an outlier.
        across_hosts: Whether to shard the search over all hosts. Every host must then make the
            same call.
        affinity: Maps two `(m,)` arrays of row indices to `(m,)` evidence beside appearance, such
            as times. It re-ranks the nearest neighbours: 1 offsets one standard deviation of their
            distances. It cannot be combined with `tracks`.

    Returns:
        `labels` of shape `(n,)`, with -1 for outliers; the `radius` used; and the cluster `count`.

    References:
        Zhong et al., "Re-ranking Person Re-identification with k-reciprocal Encoding", CVPR 2017.
        Chen et al., "CA-Jaccard: Camera-aware Jaccard Distance", CVPR 2024.

    >>> people = np.repeat(np.eye(8), 6, axis=0)
    >>> cluster(people + np.random.default_rng(0).normal(0, 0.01, people.shape)).count
    8
    """
    if radius is not None and not 0 < radius < 1:
        raise InputError(f"radius is a Jaccard distance, and must be in (0, 1), got {radius}.")
    vectors = normalise(validate_features(features))
    if not len(vectors):
        raise InputError("There are no features to cluster.")
    camera_labels = np.zeros(len(vectors)) if cameras is None else cameras
    (camera_codes,) = encode_cameras(validate_labels(camera_labels, len(vectors), "cameras"))
    first_crops, point_indices = _group_crops_by_track(tracks, camera_codes)
    is_track = np.bincount(point_indices) > 1
    require(
        affinity is None or not is_track.any(), "affinity scores crops, so tracks must be None."
    )
    # Without pooling, a long track would fill its own crops' neighbourhoods.
    if is_track.any():
        vectors = normalise(sums_by_label(vectors, point_indices, len(first_crops)))
    point_cameras = None if cameras is None else camera_codes[first_crops]
    if radius is None:
        scales = _TRACK_SCALES if is_track.mean() > 0.5 else _CROP_SCALES
        rankings = jaccard.rank_neighbours(
            vectors, point_cameras, scales[-1].sizes, across_hosts, affinity
        )
        exponent = _CLUSTER_SIZE_EXPONENT * min(len(vectors) / _FULL_EXPONENT_POINT_COUNT, 1)
        best = max(
            _select_eps_per_scale(vectors, rankings, scales),
            key=lambda candidate: candidate.f_score * candidate.pairs_per_point**exponent,
        )
        labels = best.labels
        radius = best.eps
    else:
        graph = jaccard.jaccard_graph(
            vectors,
            point_cameras,
            max_distance=radius,
            across_hosts=across_hosts,
            affinity=affinity,
        )
        labels = run_dbscan(graph.tocoo(), radius, _CROP_SCALES[-1].min_samples)
    singleton_labels = len(labels) + np.arange(len(labels))
    labels = _make_consecutive(np.where((labels == OUTLIER) & is_track, singleton_labels, labels))
    return Clustering(labels[point_indices], radius, int(labels.max()) + 1)


def _select_eps_per_scale(
    features: Features, rankings: jaccard.Rankings, scales: Sequence[_Scale]
) -> Iterator[_Candidate]:
    def select_eps(scale: _Scale) -> _Candidate:
        encoding = jaccard.encode_neighbourhoods(features, rankings, scale.sizes)
        graph = jaccard.build_distance_graph(encoding, _CLOSE_PAIR_DISTANCE, jaccard.MAX_NEIGHBOURS)
        edges = graph.tocoo()
        candidates = map_in_threads(
            lambda eps: _evaluate_eps(edges, eps, scale.min_samples), _EPS_CANDIDATES
        )
        return max(candidates, key=lambda candidate: candidate.f_score)

    usable = [scale for scale in scales if _MIN_POINTS_PER_K1 * scale.sizes.k1 <= len(features)]
    return map_in_threads(select_eps, usable or scales[:1])


def _evaluate_eps(edges: coo_array, eps: float, min_samples: int) -> _Candidate:
    """Runs DBSCAN, and computes the F-score of the same-cluster pairs against the close pairs.

    Too small an `eps` separates close pairs. Too large an `eps` chains points that are not close.
    """
    labels = run_dbscan(edges, eps, min_samples)
    cluster_pairs, close_pairs, common_pairs = _count_pairs(edges.row, edges.col, labels)
    f_score = (1 + _MERGE_COST) * common_pairs / max(_MERGE_COST * cluster_pairs + close_pairs, 1)
    return _Candidate(labels, eps, f_score, cluster_pairs / len(labels))


@compile_kernel
def _count_pairs(rows: IntVector, columns: IntVector, labels: IntVector) -> tuple[int, int, int]:
    """Counts the ordered pairs that share a cluster, that have an edge, and that do both."""
    cluster_sizes = np.zeros(len(labels), np.int64)
    cluster_pairs = 0
    close_pairs = 0
    common_pairs = 0
    for label in labels:
        if label != OUTLIER:
            cluster_pairs += 2 * int(cluster_sizes[label])
            cluster_sizes[label] += 1
    for edge, row in enumerate(rows):
        is_pair = row != columns[edge]
        label = labels[row]
        close_pairs += is_pair
        common_pairs += is_pair & (label == labels[columns[edge]]) & (label != OUTLIER)
    return cluster_pairs, close_pairs, common_pairs


def _group_crops_by_track(
    tracks: ArrayLike | None, cameras: IntVector
) -> tuple[IntVector, IntVector]:
    """Returns each point's first crop and each crop's point: a track, or a crop without one."""
    keys = np.arange(len(cameras))
    if tracks is not None:
        labels = np.asarray(tracks)
        require(labels.shape == keys.shape, f"Expected {len(keys)} tracks, got {labels.shape}.")
        comparable = labels.astype(str) if labels.dtype == object else labels
        names, codes = np.unique(comparable, return_inverse=True)
        is_missing = np.array([bool(_MISSING_TRACK.fullmatch(str(name))) for name in names])
        is_per_camera = any(isinstance(name, str) for name in labels.tolist())
        track_keys = codes * (cameras.max() + 2) + (cameras + 1) * is_per_camera
        keys = np.where(is_missing[codes], keys, -1 - track_keys)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _make_consecutive(labels: IntVector) -> IntVector:
    is_clustered = labels != OUTLIER
    consecutive = np.full(len(labels), OUTLIER, np.int32)
    consecutive[is_clustered] = np.unique(labels[is_clustered], return_inverse=True)[1]
    return consecutive
