"""The evidence for and against two groups of tracks being one person.

A distance means little by itself, since it depends on the model, the lighting and the crowd. The
features therefore include reference distances from the same data. `LinkWeights` defines each one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from cefl_jax.linking.geometry import GeometryEvidence
from cefl_jax.linking.groups import MIN_DISTANCE, NO_NEIGHBOUR, TrackGroups
from cefl_jax.linking.neighbours import compute_dot_products
from cefl_jax.linking.tracks import Indices, Mask, TrackPairs, Values
from cefl_jax.linking.transit import TransitScorer

# The features that are the product of two others.
_INTERACTIONS = (
    ("crop_distance", "similarity"),
    ("same_camera", "inverse_crop_count"),
    ("same_camera", "mean_size"),
    ("person_count", "recurrence"),
    ("person_count", "track_count"),
    ("mean_size", "track_count"),
)
# A neighbour that is nearer than these multiples of the crop distance is the same person, as with
# a regular or a poster. It is no reference for impostors, so reference distances are clipped there.
_MIN_NEAR_RATIO = 0.5
_MIN_FAR_RATIO = 1.25
_MAX_GROUP_SIZE = 8  # Tracks. More hardly reduce the noise of a centroid.
_MAX_TRACK_COUNT = 3000  # The largest site that the weights are fitted to.
_CAMERA_BITS = 64  # Cameras whose indices differ by a multiple of this share a bit of a bit set.
_GROUPS_PER_CHUNK = 2048  # Bounds the memory of the features.


class SiteEvidence(NamedTuple):
    """What is known about pairs of tracks, apart from their appearance."""

    cameras: Indices
    """Each track's camera."""
    cannot_link: csr_array
    """Symmetric, and positive for tracks that are certainly two people."""
    log_match_rates: Float[np.ndarray, "cameras cameras"]
    log_person_counts: Float[np.ndarray, "cameras cameras"]
    identity_sizes: Indices
    """The number of tracks in each track's provisional identity."""
    transit_scorer: TransitScorer
    geometry: GeometryEvidence


class CandidatePairs(NamedTuple):
    """Pairs of groups that no constraint keeps apart."""

    pairs: TrackPairs
    features: dict[str, Values]
    """Under the names of the fields of `LinkWeights`."""
    labels: Indices
    """Each track's group."""


class FeatureExtractor:
    """Proposes pairs of groups, by appearance and by geometry, and computes their features."""

    def __init__(self, groups: TrackGroups, evidence: SiteEvidence, is_eligible: Mask) -> None:
        """Measures the cameras' reference distances.

        Args:
            groups: One for each track at this time. Later merges are followed.
            evidence: Constraints, priors, times and geometry.
            is_eligible: A pair is proposed only if one of its groups consists of these tracks.
        """
        self._groups = groups
        self._evidence = evidence
        self._is_eligible = is_eligible
        crop_distances = groups.appearance.crop_distances
        has_crops = groups.appearance.has_crops
        nearest_distances = np.ones(len(has_crops))
        recurrences = np.zeros(len(has_crops))
        for camera in np.unique(evidence.cameras[has_crops]):
            is_member = (evidence.cameras == camera) & has_crops
            sizes = evidence.identity_sizes[is_member]
            weights = 1 / sizes  # A regular counts once.
            nearest_distances[is_member] = np.quantile(
                groups.distances[is_member, 0], 0.25, method="inverted_cdf", weights=weights
            )
            recurrences[is_member] = np.log(min(len(sizes) / weights.sum(), _MAX_GROUP_SIZE))
        track_count = min(has_crops.sum(), _MAX_TRACK_COUNT)
        self._track_features = {
            "bias": np.ones(len(has_crops)),
            "track_count": np.full(len(has_crops), np.log(track_count)),
            "recurrence": recurrences,
            "crop_distance": np.log(crop_distances),
            "camera_nearest_distance": np.log(
                nearest_distances.clip(_MIN_NEAR_RATIO * crop_distances)
            ),
            "track_knn20_distance": np.log(
                groups.distances[:, 19].clip(_MIN_FAR_RATIO * crop_distances)
            ),
        }

    def extract_pairs(self, rows: Indices) -> Iterator[CandidatePairs]:
        """Yields the candidates of the groups `rows`, in chunks."""
        groups = self._groups
        group_features = self._compute_group_features()
        is_eligible = groups.average_tracks(self._is_eligible.astype(float)) == 1
        camera_sets = np.zeros(len(groups.labels) + 1, np.int64)  # The last is NO_NEIGHBOUR's.
        np.bitwise_or.at(camera_sets, groups.labels, 1 << self._evidence.cameras % _CAMERA_BITS)
        for start in range(0, len(rows), _GROUPS_PER_CHUNK):
            chunk = rows[start : start + _GROUPS_PER_CHUNK]
            first, second, features = self._propose_pairs(chunk, is_eligible)
            features |= {name: (x[first] + x[second]) / 2 for name, x in group_features.items()}
            features |= self._compute_appearance_features(first, second, camera_sets)
            features |= self._compute_camera_features(first, second)
            features |= {f"{x}_by_{y}": features[x] * features[y] for x, y in _INTERACTIONS}
            yield CandidatePairs(np.stack([first, second], axis=1), features, groups.labels)

    def _compute_group_features(self) -> dict[str, Values]:
        groups = self._groups
        crop_counts = np.bincount(groups.labels, groups.appearance.crop_counts, len(groups.labels))
        crop_distances = groups.average_tracks(groups.appearance.crop_distances)
        return {
            **{name: groups.average_tracks(x) for name, x in self._track_features.items()},
            "knn3_distance": np.log(groups.distances[:, 2].clip(_MIN_NEAR_RATIO * crop_distances)),
            "inverse_crop_count": 1 / np.maximum(crop_counts, 1),
            "mean_size": np.log(groups.embedded_counts.clip(1, _MAX_GROUP_SIZE)),
        }

    def _propose_pairs(
        self, rows: Indices, is_eligible: Mask
    ) -> tuple[Indices, Indices, dict[str, Values]]:
        """Returns the first groups, the second groups, and the geometry features."""
        groups = self._groups
        column_count = len(groups.labels)

        # A pair's key is its flat index in a matrix of `rows` by all groups.
        def aggregate_entries(track_matrix: csr_array) -> tuple[Indices, Values]:
            if not track_matrix.nnz:
                return np.empty(0, int), np.empty(0)
            entries = groups.aggregate_matrix(track_matrix, rows).sorted_indices().tocoo()
            return entries.row.astype(int) * column_count + entries.col, entries.data

        def look_up_entries(entries: tuple[Indices, Values], keys: Indices) -> Values:
            positions = np.searchsorted(entries[0], keys)
            is_stored = np.append(entries[0], -1)[positions] == keys
            return np.where(is_stored, np.append(entries[1], 0)[positions], 0)

        support, conflict, continuity = map(aggregate_entries, self._evidence.geometry)
        neighbours = groups.neighbours[rows]
        keys = np.arange(len(rows))[:, None] * column_count + neighbours
        keys = np.sort(
            np.concatenate([keys[neighbours != NO_NEIGHBOUR], support[0], continuity[0]])
        )
        first = rows[keys // column_count]
        second = keys % column_count
        is_allowed = (np.diff(keys, prepend=-1) > 0) & (first != second)
        is_allowed &= look_up_entries(aggregate_entries(self._evidence.cannot_link), keys) == 0
        is_allowed &= (groups.embedded_counts[second] > 0) & (
            is_eligible[first] | is_eligible[second]
        )
        keys = keys[is_allowed]
        features = {
            "geometry_support": np.sqrt(look_up_entries(support, keys)),
            "geometry_conflict": np.sqrt(look_up_entries(conflict, keys)),
            "geometry_continuity": np.sqrt(look_up_entries(continuity, keys)),
        }
        return first[is_allowed], second[is_allowed], features

    def _compute_appearance_features(
        self, first: Indices, second: Indices, camera_sets: Indices
    ) -> dict[str, Values]:
        groups = self._groups
        similarities = compute_dot_products(groups.centroids, first, second)
        distances = (1 - similarities).clip(MIN_DISTANCE)
        ranks = []
        for own, other in (first, second), (second, first):
            neighbours = groups.neighbours[own]
            is_nearer = (groups.distances[own] < distances[:, None]) & (
                neighbours != other[:, None]
            )
            is_nearer &= (camera_sets[neighbours] & camera_sets[other, None]) != 0
            ranks.append(1 + is_nearer.sum(1))
        sizes = np.minimum(groups.embedded_counts[first], groups.embedded_counts[second])
        return {
            "similarity": similarities,
            "distance": np.log(distances),
            "camera_rank": np.log(ranks).mean(0),
            "smaller_size": np.log(sizes.clip(max=_MAX_GROUP_SIZE)),
        }

    def _compute_camera_features(self, first: Indices, second: Indices) -> dict[str, Values]:
        evidence = self._evidence
        indices, tracks = self._groups.sample_track_pairs(first, second)
        counts = np.bincount(indices, minlength=len(first))
        starts = np.cumsum(counts) - counts
        cameras = evidence.cameras[tracks[:, 0]], evidence.cameras[tracks[:, 1]]
        transit_scores = evidence.transit_scorer.score_pairs(tracks[:, 0], tracks[:, 1])
        averaged = {
            "same_camera": cameras[0] == cameras[1],
            "person_count": evidence.log_person_counts[cameras],
            "mean_transit": transit_scores,
        }
        return {
            **{name: np.bincount(indices, x, len(first)) / counts for name, x in averaged.items()},
            "match_rate": np.minimum.reduceat(evidence.log_match_rates[cameras], starts),
            "max_transit": np.maximum.reduceat(transit_scores, starts),
        }
