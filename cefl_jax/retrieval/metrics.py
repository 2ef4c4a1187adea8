"""CMC, mAP and mINP under the standard re-identification protocol."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from cefl_jax.retrieval.features import (
    Features,
    IntVector,
    Labels,
    compute_squared_norms,
    encode_cameras,
    encode_label_pair,
    map_row_chunks,
    validate_features,
    validate_labels,
)
from reid_core.errors import InputError

Ranks = Int[np.ndarray, " matches"]
"""The ranks of a query's true matches, ascending from 1."""
MatchFilter = Callable[[int, IntVector], Bool[np.ndarray, " matches"]]
"""Maps a query index and the gallery indices of its identity to a mask of the valid matches."""

_JUNK_IDS = ("-1", "-1.0")
# Protocol descriptions are stored in metrics.json, and runs are compared by them.
_STANDARD_PROTOCOL = "standard: matches from the query's camera are dropped"
_SINGLE_CAMERA_PROTOCOL = "every match counts but the query's own picture"
_DUPLICATE_DISTANCE = 1e-4  # As a fraction of the gallery's root total variance.
_MAX_NUMPY_PRODUCTS = 1 << 31  # NumPy computes these in a fraction of JAX's import time.
_NUMPY_BLOCK_SIZE = 256  # Queries.


class Scores(NamedTuple):
    """Retrieval metrics, as fractions, averaged over the queries that have a valid match."""

    mean_ap: float
    """Mean average precision."""
    cmc: Float[np.ndarray, " gallery"]
    """The cumulative matching characteristic: `cmc[r]` is the rank-(r + 1) accuracy."""
    mean_inp: float
    """Mean inverse negative penalty."""
    skipped: int
    """The number of queries without a valid match."""
    protocol: str
    """A description of which matches were valid."""

    def rank(self, n: int) -> float:
        """Returns the rank-`n` accuracy: the fraction of queries with a match in the top `n`."""
        return float(self.cmc[:n][-1])

    def to_dict(self) -> dict[str, Any]:
        """Returns the metrics as a JSON object."""
        return {
            "mean_ap": self.mean_ap,
            **{f"rank{n}": self.rank(n) for n in (1, 5, 10)},
            "mean_inp": self.mean_inp,
            "skipped": self.skipped,
            "protocol": self.protocol,
            "cmc": self.cmc[:50].tolist(),
        }


class _Split(NamedTuple):
    features: Features
    ids: Labels
    cameras: Labels | None
    tracks: Labels | None


def evaluate(
    query: ArrayLike,
    query_ids: ArrayLike,
    query_cameras: ArrayLike | None,
    gallery: ArrayLike,
    gallery_ids: ArrayLike,
    gallery_cameras: ArrayLike | None,
    rerank: bool = False,
    *,
    trapezoid: bool = False,
    query_tracks: ArrayLike | None = None,
    gallery_tracks: ArrayLike | None = None,
) -> Scores:
    """Computes mAP, CMC and mINP for a ranking by Euclidean distance, with ties in gallery order.

    A query's matches from its own camera are excluded. Without cameras, or with only one, just
    the query's own image and its own track are excluded.

    Args:
        query: Embeddings of shape `(q, d)`.
        query_ids: Identities of shape `(q,)`. Images with identity -1 are junk, and are dropped.
        query_cameras: Camera labels of shape `(q,)`, or None.
        gallery: Embeddings of shape `(g, d)`.
        gallery_ids: Identities of shape `(g,)`, with -1 for junk.
        gallery_cameras: Camera labels of shape `(g,)`, or None.
        rerank: Whether to apply k-reciprocal re-ranking.
        trapezoid: Whether to integrate precision by the trapezoid rule, as Market-1501's own
            evaluation code does. It gives a slightly lower mAP.
        query_tracks: Track labels of shape `(q,)`, with "" for an unknown track.
        gallery_tracks: Track labels of shape `(g,)`.

    Returns:
        `Scores`, with `mean_ap`, `cmc`, `mean_inp`, `rank(n)`, the number of `skipped` queries
        and the `protocol`.

    Raises:
        InputError: If an array is invalid, or no query has a valid match.

    References:
        Zheng et al., "Scalable Person Re-identification: A Benchmark", ICCV 2015.
        Ye et al., "Deep Learning for Person Re-identification: A Survey and Outlook", 2021 (mINP).

    >>> gallery = [[0.0, 1.0], [1.0, 0.1], [0.8, 0.6]]
    >>> scores = evaluate([[1.0, 0.0]], ["ana"], [1], gallery, ["cy", "ben", "ana"], [2, 2, 2])
    >>> scores.mean_ap, scores.rank(1), scores.rank(5)
    (0.5, 0.0, 1.0)
    """
    query_split = _validate_split("query", query, query_ids, query_cameras, query_tracks)
    embedding_dim = query_split.features.shape[1]
    gallery_split = _validate_split(
        "gallery", gallery, gallery_ids, gallery_cameras, gallery_tracks, embedding_dim
    )
    query_codes, gallery_codes = encode_label_pair(query_split.ids, gallery_split.ids)
    match_filter, protocol = select_match_filter(
        query_split.features,
        query_split.cameras,
        gallery_split.features,
        gallery_split.cameras,
        (query_split.tracks, gallery_split.tracks),
    )
    blocks = _iter_distance_blocks(query_split.features, gallery_split.features, rerank)
    all_ranks = _iter_match_ranks(blocks, query_codes, gallery_codes, match_filter)
    query_ranks = [ranks for ranks in all_ranks if len(ranks)]
    if not query_ranks:
        raise InputError(_describe_missing_matches(query_codes, gallery_codes, protocol))
    first_hits = np.bincount([ranks[0] - 1 for ranks in query_ranks], minlength=len(gallery_codes))
    precisions = [_compute_average_precision(ranks, trapezoid) for ranks in query_ranks]
    return Scores(
        mean_ap=float(np.mean(precisions)),
        cmc=np.cumsum(first_hits) / len(query_ranks),
        mean_inp=float(np.mean([len(ranks) / ranks[-1] for ranks in query_ranks])),
        skipped=np.size(query_ids) - len(query_ranks),
        protocol=protocol + "; re-ranked" * rerank + "; trapezoid mAP" * trapezoid,
    )


def compute_average_precisions(
    features: Features, ids: IntVector, cameras: IntVector, query_mask: Bool[np.ndarray, " n"]
) -> Float[np.ndarray, " q"]:
    """Computes the average precision of some images as queries against all the images.

    Args:
        features: Embeddings of shape `(n, d)`.
        ids: Identity indices of shape `(n,)`.
        cameras: Camera indices of shape `(n,)`.
        query_mask: Selects the queries. Each must have a match in another camera.

    Returns:
        One value per query, of shape `(q,)`.
    """
    blocks = _iter_distance_blocks(features[query_mask], features, rerank=False)
    match_filter, _ = _build_cross_camera_filter(cameras[query_mask], cameras)
    all_ranks = _iter_match_ranks(blocks, ids[query_mask], ids, match_filter)
    return np.array([_compute_average_precision(ranks, trapezoid=False) for ranks in all_ranks])


def select_match_filter(
    query: Features,
    query_cameras: Labels | None,
    gallery: Features,
    gallery_cameras: Labels | None,
    tracks: tuple[Labels | None, Labels | None] = (None, None),
) -> tuple[MatchFilter, str]:
    """Selects the evaluation protocol that the available labels allow.

    Args:
        query: Embeddings of shape `(q, d)`.
        query_cameras: Camera labels of shape `(q,)`, or None.
        gallery: Embeddings of shape `(g, d)`.
        gallery_cameras: Camera labels of shape `(g,)`, or None.
        tracks: The query and gallery track labels. A track lies within one camera, so they are
            used only if the query's whole camera cannot be excluded.

    Returns:
        The filter of valid matches, and its description.
    """
    condition = "no cameras"
    if query_cameras is not None and gallery_cameras is not None:
        query_codes, gallery_codes = encode_cameras(query_cameras, gallery_cameras)
        if min(query_codes.max(), gallery_codes.max()) >= 0:
            if max(query_codes.max(), gallery_codes.max()) > 0:
                return _build_cross_camera_filter(query_codes, gallery_codes)
            condition = "one camera"
    match_filter = _build_duplicate_filter(query, gallery)
    protocol = f"{condition}: {_SINGLE_CAMERA_PROTOCOL}"
    track_labels = [labels.astype(str) for labels in tracks if labels is not None]
    if len(track_labels) < 2 or not all((labels != "").any() for labels in track_labels):
        return match_filter, protocol
    return _add_track_filter(match_filter, *track_labels), f"{protocol} and track"


def _validate_split(
    name: str,
    features: ArrayLike,
    ids: ArrayLike,
    cameras: ArrayLike | None,
    tracks: ArrayLike | None,
    embedding_dim: int | None = None,
) -> _Split:
    """Validates the query or gallery arrays, and drops the junk images."""
    vectors = validate_features(features, f"{name} features", embedding_dim)
    identities = validate_labels(ids, len(vectors), f"{name} ids")
    keep_mask = ~np.isin(identities.astype(str), _JUNK_IDS)
    if not keep_mask.any():
        raise InputError(f"The {name} set has no images, apart from any with the id -1.")

    def filter_labels(labels: ArrayLike | None, kind: str) -> Labels | None:
        if labels is None:
            return None
        return validate_labels(labels, len(vectors), f"{name} {kind}")[keep_mask]

    return _Split(
        vectors[keep_mask],
        identities[keep_mask],
        filter_labels(cameras, "cameras"),
        filter_labels(tracks, "tracks"),
    )


def _add_track_filter(
    base_filter: MatchFilter, query_tracks: Labels, gallery_tracks: Labels
) -> MatchFilter:
    def filter_matches(query_index: int, matches: IntVector) -> Bool[np.ndarray, " matches"]:
        track = query_tracks[query_index]
        is_other_track = (gallery_tracks[matches] != track) | (track == "")
        return np.asarray(base_filter(query_index, matches) & is_other_track)

    return filter_matches


def _build_cross_camera_filter(
    query_cameras: IntVector, gallery_cameras: IntVector
) -> tuple[MatchFilter, str]:
    """An image with an unknown camera (-1) is excluded too, as it may be from the query's."""

    def filter_matches(query_index: int, matches: IntVector) -> Bool[np.ndarray, " matches"]:
        camera = query_cameras[query_index]
        match_cameras = gallery_cameras[matches]
        return np.asarray((match_cameras != camera) & (np.minimum(match_cameras, camera) >= 0))

    protocol = _STANDARD_PROTOCOL
    unknown_count = np.count_nonzero(query_cameras < 0) + np.count_nonzero(gallery_cameras < 0)
    if unknown_count:
        protocol += f", as are those of images without a camera ({unknown_count:,})"
    if not np.isin(query_cameras[query_cameras >= 0], gallery_cameras).any():
        protocol += "; the gallery has none of the queries' cameras"
    return filter_matches, protocol


def _build_duplicate_filter(query: Features, gallery: Features) -> MatchFilter:
    """Excludes matches with the query's own embedding: the same file, a link or a copy.

    Integer-valued features are exempt, because they are also equal by chance.
    """
    are_integers = all((features % 1 == 0).all() for features in (query, gallery))
    total_variance = gallery.var(axis=0).sum()

    def filter_matches(query_index: int, matches: IntVector) -> Bool[np.ndarray, " matches"]:
        distances = compute_squared_norms(gallery[matches] - query[query_index])
        return np.asarray((distances > _DUPLICATE_DISTANCE**2 * total_variance) | are_integers)

    return filter_matches


def _iter_distance_blocks(
    query: Features, gallery: Features, rerank: bool
) -> Iterator[Float[np.ndarray, "b g"]]:
    # Far from the origin, float32 dot products lose the distances to cancellation. Subtracting
    # values that occur in the data keeps integer features integral, and so their ties exact.
    sample = gallery[:: len(gallery) // 64 + 1]
    origin = np.quantile(sample, 0.5, axis=0, method="lower")
    query = query - origin
    gallery = gallery - origin
    if not rerank and len(query) * gallery.size <= _MAX_NUMPY_PRODUCTS:
        return _iter_squared_distances_with_numpy(query, gallery)

    # These import JAX and Numba, which is slow.
    if rerank:
        from cefl_jax.retrieval.rerank import reranked_distances

        return reranked_distances(query, gallery)

    from cefl_jax.retrieval.knn.accelerator import iter_squared_distances

    return iter_squared_distances(query, gallery)


def _iter_squared_distances_with_numpy(
    query: Features, gallery: Features
) -> Iterator[Float[np.ndarray, "b g"]]:
    """BLAS sums some rows in another order. Rounding from float64 keeps duplicates tied."""
    gallery = gallery.astype(np.float64)
    gallery_norms = compute_squared_norms(gallery)
    for start in range(0, len(query), _NUMPY_BLOCK_SIZE):
        block = query[start : start + _NUMPY_BLOCK_SIZE].astype(np.float64)
        distances = compute_squared_norms(block)[:, None] + gallery_norms - 2 * block @ gallery.T
        yield distances.astype(np.float32)


def _iter_match_ranks(
    distance_blocks: Iterable[Float[np.ndarray, "b g"]],
    query_ids: IntVector,
    gallery_ids: IntVector,
    match_filter: MatchFilter,
) -> Iterator[Ranks]:
    def rank_query(query_index: int, distances: Float[np.ndarray, " g"]) -> Ranks:
        is_same_identity = gallery_ids == query_ids[query_index]
        matches = np.flatnonzero(is_same_identity)
        matches = matches[match_filter(query_index, matches)]
        matches = matches[np.argsort(distances[matches], kind="stable")]
        return _compute_ranks(distances, matches, is_same_identity) if len(matches) else matches

    def rank_chunk(block: Float[np.ndarray, "b g"], offset: int, rows: slice) -> list[Ranks]:
        return list(map(rank_query, count(offset + rows.start), block[rows]))

    offset = 0
    for block in distance_blocks:
        yield from chain.from_iterable(map_row_chunks(partial(rank_chunk, block, offset), block))
        offset += len(block)


def _compute_ranks(
    distances: Float[np.ndarray, " g"],
    matches: Int[np.ndarray, " matches"],
    is_same_identity: Bool[np.ndarray, " g"],
) -> Ranks:
    """Counts the negatives ahead of each of the sorted `matches`."""
    match_distances = distances[matches]
    is_candidate = (distances <= match_distances[-1]) & ~is_same_identity
    negatives = np.sort(distances[is_candidate])
    negative_counts = negatives.searchsorted(match_distances, "left")
    has_tie = negatives.searchsorted(match_distances, "right") > negative_counts
    for distance in np.unique(match_distances[has_tie]) if has_tie.any() else ():
        is_tied = match_distances == distance
        tied_negatives = np.flatnonzero(is_candidate & (distances == distance))
        negative_counts[is_tied] += tied_negatives.searchsorted(matches[is_tied])
    return np.asarray(negative_counts + np.arange(1, len(matches) + 1))


def _compute_average_precision(ranks: Ranks, trapezoid: bool) -> float:
    hit_counts = np.arange(1, len(ranks) + 1)
    precisions = hit_counts / ranks
    if trapezoid:
        previous_precisions = np.where(ranks > 1, (hit_counts - 1) / np.maximum(ranks - 1, 1), 1)
        precisions = (precisions + previous_precisions) / 2
    return float(precisions.mean())


def _describe_missing_matches(query_ids: IntVector, gallery_ids: IntVector, protocol: str) -> str:
    if not np.isin(query_ids, gallery_ids).any():
        return "No query can be scored: none of the query ids occurs in the gallery."
    if not protocol.startswith(_STANDARD_PROTOCOL):
        reason = "from the query's own track" if "track" in protocol else "the query's own image"
        return f"No query can be scored: every true match is {reason}."
    return (
        "No query can be scored: every true match is from the query's own camera, which the "
        "standard protocol excludes. Include a person seen by two cameras, or omit the cameras."
    )
