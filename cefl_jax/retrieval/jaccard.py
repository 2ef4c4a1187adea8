"""The sparse k-reciprocal Jaccard distance (Zhong et al., 2017), plain and camera-aware.

Each image is encoded as weights, summing to 1, on its k-reciprocal nearest neighbours. The distance
between two images is 1 - sum(min) / sum(max) over their encodings.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cefl_jax.retrieval.features import (
    Features,
    map_row_chunks,
    normalise,
    validate_features,
    validate_labels,
)
from cefl_jax.retrieval.neighbours import Neighbours, top_k, top_k_by_camera
from reid_core.numba_kernels import compile_kernel
from reid_core.threads import map_row_slices

Ranking = Int[np.ndarray, "n k"]
"""The indices of each image's nearest neighbours, padded with -1."""
PairAffinity = Callable[[Int[np.ndarray, " m"], Int[np.ndarray, " m"]], Float[np.ndarray, " m"]]
"""Maps the indices of m pairs to evidence beside their features. It is subtracted from their
distance, in units of the spread of the distances to an image's candidate neighbours."""
_CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The `data`, `indices` and `indptr` of a CSR matrix, which Numba accepts."""


class NeighbourhoodSizes(NamedTuple):
    """Neighbourhood sizes. The camera-aware ones are those of CA-Jaccard (Chen et al., 2024)."""

    k1: int = 30
    """The k of the k-reciprocal neighbourhood."""
    k2: int = 6
    """The number of neighbours whose encodings are averaged (local query expansion)."""
    k1_same: int = 5
    """`k1` within the image's own camera."""
    k2_same: int = 2
    """`k2` within the image's own camera."""
    k1_other: int = 20
    """`k1` over the other cameras."""
    k2_other: int = 4
    """`k2` over the other cameras."""


class Rankings(NamedTuple):
    """Each image's nearest neighbours."""

    intra_camera: Ranking
    """In its own camera, starting with itself."""
    inter_camera: Ranking | None
    """In the other cameras, or None if there is only one camera."""


PUBLISHED_SIZES = NeighbourhoodSizes()
MAX_NEIGHBOURS = 128  # Per row. Without a limit, many duplicates would make the graph dense.
_MIN_ROWS_PER_THREAD = 256
_CANDIDATES_PER_NEIGHBOUR = 4  # With an affinity, this many times more neighbours are re-ranked.


def jaccard_graph(
    features: ArrayLike,
    cameras: ArrayLike | None = None,
    sizes: NeighbourhoodSizes = PUBLISHED_SIZES,
    max_distance: float = 0.9,
    max_neighbours: int = MAX_NEIGHBOURS,
    *,
    across_hosts: bool = False,
    affinity: PairAffinity | None = None,
) -> csr_array:
    """Computes the smallest Jaccard distances of each image.

    Args:
        features: Vectors of shape `(n, d)`. They are L2-normalised first.
        cameras: Camera labels of shape `(n,)`. With several cameras, the distance is camera-aware.
        sizes: The neighbourhood sizes.
        max_distance: The largest distance to store.
        max_neighbours: The largest number of distances to store per row.
        across_hosts: As for `top_k`.
        affinity: Re-ranks each image's nearest neighbours.

    Returns:
        A sparse matrix of shape `(n, n)`. Zeros and the diagonal are stored explicitly, so a
        missing pair is distant, not at distance 0.
    """
    vectors = normalise(validate_features(features))
    rankings = rank_neighbours(vectors, cameras, sizes, across_hosts, affinity)
    encoding = encode_neighbourhoods(vectors, rankings, sizes)
    return build_distance_graph(encoding, max_distance, max_neighbours)


def rank_neighbours(
    features: Features,
    cameras: ArrayLike | None,
    sizes: NeighbourhoodSizes,
    across_hosts: bool,
    affinity: PairAffinity | None = None,
) -> Rankings:
    """Runs the k-NN searches that `encode_neighbourhoods` needs for `sizes` or smaller sizes."""

    def rank(search: Callable[[int], Neighbours], k: int) -> Ranking:
        if affinity is None:
            return search(k).indices
        return _rank_with_affinity(search(_CANDIDATES_PER_NEIGHBOUR * k), affinity)[:, :k]

    if cameras is None or len(np.unique(validate_labels(cameras, len(features), "cameras"))) < 2:
        search = functools.partial(top_k, features, features, across_hosts=across_hosts)
        return Rankings(move_self_to_front(rank(search, sizes.k1 + 1)), None)
    search = functools.partial(
        top_k_by_camera, features, cameras, features, cameras, across_hosts=across_hosts
    )
    return Rankings(
        move_self_to_front(rank(functools.partial(search, same=True), sizes.k1_same + 1)),
        rank(functools.partial(search, same=False), sizes.k1_other + 1),
    )


def _rank_with_affinity(candidates: Neighbours, affinity: PairAffinity) -> Ranking:
    indices = candidates.indices
    is_pair = (indices >= 0) & (indices != np.arange(len(indices))[:, None])
    distances = np.where(indices >= 0, candidates.distances, np.inf)
    if is_pair.any():
        spread = distances[is_pair].std()
        distances[is_pair] -= spread * affinity(np.nonzero(is_pair)[0], indices[is_pair])
    return np.take_along_axis(indices, np.argsort(distances, axis=1, kind="stable"), axis=1)


def move_self_to_front(ranking: Ranking) -> Ranking:
    """Returns `ranking` with each image first in its own row, ahead of any duplicate."""
    self_indices = np.arange(len(ranking), dtype=ranking.dtype)[:, None]
    self_last_order = np.argsort(ranking == self_indices, axis=1, kind="stable")
    return np.hstack([self_indices, np.take_along_axis(ranking, self_last_order, axis=1)[:, :-1]])


def encode_neighbourhoods(
    features: Features, rankings: Rankings, sizes: NeighbourhoodSizes
) -> csr_array:
    """Returns the `(n, n)` k-reciprocal encoding, camera-aware if there are several cameras."""
    intra_camera, inter_camera = rankings
    scales = np.ones(len(features), np.float32)
    if inter_camera is None:
        return encode_without_cameras(features, intra_camera, sizes.k1, sizes.k2, scales)
    members = _find_reciprocal_pairs(intra_camera, sizes.k1_same)
    members = members + _find_reciprocal_pairs(inter_camera, sizes.k1_other)
    nearest = np.hstack([intra_camera[:, : sizes.k2_same], inter_camera[:, : sizes.k2_other]])
    return _normalise_rows(_build_adjacency(nearest)) @ _compute_weights(features, members, scales)


def encode_without_cameras(
    features: Features, ranking: Ranking, k1: int, k2: int, scales: Float[np.ndarray, " n"]
) -> csr_array:
    """Computes the k-reciprocal encoding of Zhong et al. (2017).

    Args:
        features: Vectors of shape `(n, d)`.
        ranking: Each image's nearest neighbours, starting with itself.
        k1: See `Sizes.k1`.
        k2: See `Sizes.k2`.
        scales: The divisor of each row's squared distances, of shape `(n,)`.

    Returns:
        Sparse weights of shape `(n, n)`. Each row sums to 1.
    """
    members = _expand_neighbourhoods(
        _find_reciprocal_pairs(ranking, k1), _find_reciprocal_pairs(ranking, round(k1 / 2))
    )
    averaging = _normalise_rows(_build_adjacency(ranking[:, :k2]))
    return averaging @ _compute_weights(features, members, scales)


def build_distance_graph(
    encoding: csr_array, max_distance: float, max_neighbours: int
) -> csr_array:
    """Returns each row's `max_neighbours` smallest Jaccard distances, up to `max_distance`."""
    inverted_index = _get_csr_arrays(encoding.T.tocsr())

    def process_chunk(rows: slice) -> _CsrArrays:
        chunk = _get_csr_arrays(encoding, rows)
        distances, columns, counts = _find_smallest_distances(
            chunk, inverted_index, max_distance, max_neighbours
        )
        return distances, columns, counts

    chunks = map_row_slices(process_chunk, encoding.shape[0], _MIN_ROWS_PER_THREAD)
    distances, columns, counts = map(np.concatenate, zip(*chunks, strict=True))
    return csr_array((distances, columns, _build_indptr(counts)), shape=encoding.shape)


def blend_distances(
    query_encoding: csr_array,
    inverted_index: csr_array,
    original_distances: Float[np.ndarray, "b g"],
    original_weights: Float[np.ndarray, " b"],
    jaccard_weight: float,
) -> Float[np.ndarray, "b g"]:
    """Computes a weighted sum of the original distances and the Jaccard distances.

    Args:
        query_encoding: The encoding of `b` queries, of shape `(b, n)`.
        inverted_index: The transposed encoding of the gallery, of shape `(n, g)`.
        original_distances: Of shape `(b, g)`.
        original_weights: The weight of each row of `original_distances`, of shape `(b,)`.
        jaccard_weight: The weight of the Jaccard distances.

    Returns:
        float32 distances of shape `(b, g)`.
    """
    output = np.empty(original_distances.shape, np.float32)

    def process_chunk(rows: slice) -> None:
        _blend_rows(
            _get_csr_arrays(query_encoding, rows),
            _get_csr_arrays(inverted_index),
            original_distances[rows],
            original_weights[rows],
            np.float32(jaccard_weight),
            output[rows],
        )

    map_row_chunks(process_chunk, output)
    return output


def _find_reciprocal_pairs(ranking: Ranking, k: int) -> csr_array:
    """Returns ones for the pairs that are among each other's first k + 1 neighbours."""
    adjacency = _build_adjacency(ranking[:, : k + 1])
    return adjacency.multiply(adjacency.T).tocsr()


def _build_indptr(row_counts: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n+1"]:
    return np.concatenate([[0], np.cumsum(row_counts)]).astype(np.int32)


def _build_adjacency(ranking: Ranking) -> csr_array:
    is_valid = ranking >= 0
    indptr = _build_indptr(is_valid.sum(axis=1))
    ones = np.ones(indptr[-1], np.float32)
    return csr_array((ones, ranking[is_valid], indptr), shape=(len(ranking), len(ranking)))


def _expand_neighbourhoods(members: csr_array, half_members: csr_array) -> csr_array:
    """Adds each member's k1/2-reciprocal neighbours, if over 2/3 of them are already members."""
    overlaps = (members @ half_members).multiply(members).tocsr()  # `half_members` is symmetric.
    half_sizes = np.diff(half_members.indptr)[overlaps.indices]
    overlaps.data = (3 * overlaps.data > 2 * half_sizes).astype(np.float32)
    overlaps.eliminate_zeros()
    return members + overlaps @ half_members


def _compute_weights(
    features: Features, members: csr_array, scales: Float[np.ndarray, " n"]
) -> csr_array:
    weights = members.copy()

    def process_chunk(rows: slice) -> None:
        _set_gaussian_weights(
            _get_csr_arrays(weights, rows), features[rows], features, scales[rows]
        )

    map_row_chunks(process_chunk, features)
    return _normalise_rows(weights)


def _normalise_rows(matrix: csr_array) -> csr_array:
    """Returns `matrix` with each row divided by its sum."""
    data = matrix.data / np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    return csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def _get_csr_arrays(matrix: csr_array, rows: slice | None = None) -> _CsrArrays:
    indptr = matrix.indptr if rows is None else matrix.indptr[rows.start : rows.stop + 1]
    return matrix.data, matrix.indices, indptr


@functools.partial(compile_kernel, fastmath=True)
def _set_gaussian_weights(
    matrix: _CsrArrays, row_features: Features, features: Features, scales: Float[np.ndarray, " n"]
) -> None:
    weights, columns, indptr = matrix
    for row in range(len(row_features)):
        for entry in range(indptr[row], indptr[row + 1]):
            first = row_features[row]
            second = features[columns[entry]]
            squared_distance = np.float32(0)
            for axis in range(len(first)):
                squared_distance += (first[axis] - second[axis]) ** 2
            weights[entry] = np.exp(-squared_distance / scales[row])


@compile_kernel
def _compute_row_distances(
    row: int,
    encoding: _CsrArrays,
    inverted_index: _CsrArrays,
    intersections: Float[np.ndarray, " g"],
    index_buffer: Int[np.ndarray, " g+1"],
) -> tuple[Int[np.ndarray, " m"], Float[np.ndarray, " m"]]:
    """Returns the images that share a neighbour with image `row`, and their Jaccard distances.

    The last two arguments are scratch space. `intersections` is all zeros before and after.
    """
    weights, neighbours, indptr = encoding
    posting_weights, posting_images, posting_indptr = inverted_index
    count = 0
    for entry in range(indptr[row], indptr[row + 1]):
        weight = weights[entry]
        neighbour = neighbours[entry]
        # Unsigned indices let Numba omit its check for negative indices.
        for posting in range(
            np.uint64(posting_indptr[neighbour]), np.uint64(posting_indptr[neighbour + 1])
        ):
            other_image = np.uint32(posting_images[posting])
            overlap = min(weight, posting_weights[posting])
            previous = intersections[other_image]
            index_buffer[np.uint64(count)] = other_image
            intersections[other_image] = previous + overlap
            count += (previous == 0) & (overlap > 0)
    images = index_buffer[:count]
    distances = np.empty(count, np.float32)
    for position, image in enumerate(images):
        distances[position] = max(1 - intersections[image] / (2 - intersections[image]), 0)
        intersections[image] = 0
    return images, distances


@compile_kernel
def _blend_rows(
    encoding: _CsrArrays,
    inverted_index: _CsrArrays,
    original: Float[np.ndarray, "b g"],
    original_weights: Float[np.ndarray, " b"],
    jaccard_weight: np.float32,
    output: Float[np.ndarray, "b g"],
) -> None:
    row_count, gallery_size = output.shape
    intersections = np.zeros(gallery_size, np.float32)
    index_buffer = np.empty(gallery_size + 1, np.int32)
    for row in range(row_count):
        weight = original_weights[row]
        for image in range(gallery_size):  # Without a shared neighbour, the Jaccard distance is 1.
            output[row, image] = jaccard_weight + original[row, image] * weight
        images, distances = _compute_row_distances(
            row, encoding, inverted_index, intersections, index_buffer
        )
        for position, image in enumerate(images):
            output[row, image] = (
                jaccard_weight * distances[position] + original[row, image] * weight
            )


@compile_kernel
def _find_smallest_distances(
    encoding: _CsrArrays, inverted_index: _CsrArrays, max_distance: float, max_neighbours: int
) -> _CsrArrays:
    """Returns the retained distances, their columns, and their number in each row."""
    row_count = len(encoding[2]) - 1
    image_count = len(inverted_index[2]) - 1
    intersections = np.zeros(image_count, np.float32)
    index_buffer = np.empty(image_count + 1, np.int32)
    values = np.empty(row_count * max_neighbours, np.float32)
    columns = np.empty(row_count * max_neighbours, np.int32)
    counts = np.empty(row_count, np.int32)
    size = 0
    for row in range(row_count):
        images, distances = _compute_row_distances(
            row, encoding, inverted_index, intersections, index_buffer
        )
        positions = np.flatnonzero(distances <= max_distance)
        if len(positions) > max_neighbours:
            order = np.argsort(distances[positions], kind="mergesort")
            positions = positions[order[:max_neighbours]]
        for position in positions:
            values[size] = distances[position]
            columns[size] = images[position]
            size += 1
        counts[row] = len(positions)
    return values[:size], columns[:size], counts
