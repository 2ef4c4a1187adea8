"""Groups of tracks with their nearest neighbours, kept up to date while they merge."""

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from cefl_jax.linking.appearance import TrackAppearance
from cefl_jax.linking.neighbours import Embeddings, compute_dot_products, find_nearest
from cefl_jax.linking.tracks import Indices, TrackPairs, Values, expand_ranges
from cefl_jax.retrieval.features import normalise, sums_by_label

Neighbours = Int[np.ndarray, "n k"]

NO_NEIGHBOUR = -1
MIN_DISTANCE = 0.01  # Cosine distances are clipped to it, since their logarithm is used.
_NEIGHBOUR_COUNT = 20  # Candidates that appearance proposes for each group.
_MAX_EXACT_GROUPS = 2048  # Up to this many, every changed neighbour list is searched for again.
_SEARCH_SHRINKAGE = 0.5  # Above it, all are when this fraction of the groups is left.
_MAX_EXACT_TRACKS = 20_000  # With more, known neighbours are re-ranked, in linear time.
_MAX_SAMPLED_MEMBERS = 6  # Of a group, for statistics over pairs of tracks.


class TrackGroups:
    """A partition of the tracks. A group's index is that of one of its tracks, and never changes.

    Attributes:
        labels: Each track's group.
        sizes: The number of tracks in each group; 0 at indices that are no group.
        embedded_counts: The number of those that have an embedding.
        sums: The sum of each group's track embeddings.
        centroids: The same, L2-normalised.
        neighbours: Each group's nearest other groups, the nearest first, or `NO_NEIGHBOUR`.
        distances: Their cosine distances. Unknown ones are a lower bound, or 1.
    """

    labels: Indices
    sizes: Indices
    embedded_counts: Indices
    sums: Embeddings
    centroids: Embeddings
    neighbours: Neighbours
    distances: Float[np.ndarray, "n k"]
    _searched_count: int

    def __init__(self, appearance: TrackAppearance, candidates: Neighbours | None = None) -> None:
        """Starts with one group for each track.

        Args:
            appearance: The tracks.
            candidates: Their neighbours in a similar embedding space. Among many tracks, these
                replace the search, whose time is quadratic.
        """
        self.appearance = appearance
        track_count = len(appearance.embeddings)
        self._build(np.arange(track_count), candidates if track_count > _MAX_EXACT_TRACKS else None)

    def assign_labels(self, labels: Indices) -> None:
        """Replaces the partition. Each label must be the index of a track that has it."""
        if not np.array_equal(labels, self.labels):
            self._build(labels)

    def get_indices(self) -> Indices:
        """Returns the groups that have an embedding."""
        return np.flatnonzero(self.embedded_counts)

    def merge(self, first: Indices, second: Indices) -> Indices:
        """Moves each group of `second` into that of `first`. No group may occur twice.

        Returns:
            The groups whose tracks or neighbours changed.
        """
        targets = np.append(np.arange(len(self.labels)), NO_NEIGHBOUR)
        targets[second] = first
        self.labels = targets[self.labels]
        self.sums[first] += self.sums[second]
        self.centroids[first] = normalise(self.sums[first])
        self._index_members()
        indices = self.get_indices()
        if _MAX_EXACT_GROUPS < len(indices) <= _SEARCH_SHRINKAGE * self._searched_count:
            self._searched_count = len(indices)
            self._search_neighbours(indices)
            return indices

        is_merged = np.zeros(len(targets), bool)
        is_merged[first] = True
        self.neighbours = targets[self.neighbours]
        changed = indices[is_merged[indices] | is_merged[self.neighbours[indices]].any(1)]
        if len(indices) <= _MAX_EXACT_GROUPS:
            self._search_neighbours(changed)
        else:
            unmerged = changed[~is_merged[changed]]
            self._rank_neighbours(unmerged, self.neighbours[unmerged], self.distances[unmerged, -1])
            candidates = np.concatenate([self.neighbours[first], self.neighbours[second]], axis=1)
            horizons = np.maximum(self.distances[first, -1], self.distances[second, -1])
            self._rank_neighbours(first, candidates, horizons)
        return np.asarray(changed)

    def aggregate_matrix(self, track_matrix: csr_array, rows: Indices) -> csr_array:
        """Sums a track-by-track matrix over groups, for the groups `rows` against all groups."""
        return self._membership[rows] @ track_matrix @ self._transposed_membership

    def sample_track_pairs(self, first: Indices, second: Indices) -> tuple[Indices, TrackPairs]:
        """Returns pairs of tracks for pairs of groups: all, or a regular sample if they are many.

        Returns:
            For each pair of tracks, the index of its pair of groups, ascending; and the tracks.
        """
        first_counts = np.minimum(self.sizes[first], _MAX_SAMPLED_MEMBERS)
        second_counts = np.minimum(self.sizes[second], _MAX_SAMPLED_MEMBERS)
        indices, positions = expand_ranges(np.zeros_like(first), first_counts * second_counts)
        tracks = [
            self._membership.indices[
                self._membership.indptr[groups][indices]
                + ranks * self.sizes[groups][indices] // counts[indices]
            ]
            for groups, counts, ranks in zip(
                (first, second),
                (first_counts, second_counts),
                np.divmod(positions, second_counts[indices]),
                strict=True,
            )
        ]
        return indices, np.stack(tracks, axis=1)

    def average_tracks(self, values: Values) -> Values:
        """Returns the mean of the tracks' `values` in each group."""
        sums = np.bincount(self.labels, values, len(self.labels))
        return np.asarray(sums / np.maximum(self.sizes, 1))

    def _build(self, labels: Indices, candidates: Neighbours | None = None) -> None:
        self.labels = labels
        self.sums = sums_by_label(self.appearance.embeddings, labels, len(labels))
        self.centroids = normalise(self.sums)
        self.neighbours = np.full((len(labels), _NEIGHBOUR_COUNT), NO_NEIGHBOUR)
        self.distances = np.ones((len(labels), _NEIGHBOUR_COUNT), np.float32)
        self._index_members()
        indices = self.get_indices()
        self._searched_count = len(indices)
        if candidates is None:
            self._search_neighbours(indices)
        else:
            self._rank_neighbours(indices, candidates[indices], np.ones(len(indices)))

    def _index_members(self) -> None:
        count = len(self.labels)
        entries = np.ones(count, np.float32), (self.labels, np.arange(count))
        self._membership = csr_array(entries, (count, count))
        self._transposed_membership = self._membership.T.tocsr()
        self.sizes = np.bincount(self.labels, minlength=count)
        self.embedded_counts = np.bincount(self.labels[self.appearance.has_crops], minlength=count)

    def _search_neighbours(self, rows: Indices) -> None:
        indices = self.get_indices()
        count = self.neighbours.shape[1] + 1
        nearest = find_nearest(self.centroids[rows], self.centroids[indices], count)
        self._rank_neighbours(rows, indices[nearest], np.ones(len(rows)))

    def _rank_neighbours(
        self, rows: Indices, candidates: Int[np.ndarray, "rows k"], horizons: Values
    ) -> None:
        """Keeps each row's nearest distinct candidates, and pads the distances with `horizons`."""
        count = self.neighbours.shape[1]
        padding = [(0, 0), (0, max(count - candidates.shape[1], 0))]
        candidates = np.sort(np.pad(candidates, padding, constant_values=NO_NEIGHBOUR), axis=1)
        is_valid = (np.diff(candidates, axis=1, prepend=NO_NEIGHBOUR) > 0) & (
            candidates != rows[:, None]
        )
        distances = np.full(candidates.shape, np.inf, np.float32)
        sources = np.repeat(rows, is_valid.sum(1))
        distances[is_valid] = 1 - compute_dot_products(
            self.centroids, sources, candidates[is_valid]
        )
        order = np.argsort(distances, axis=1)[:, :count]
        distances = np.take_along_axis(distances, order, 1)
        is_valid = np.isfinite(distances)
        self.neighbours[rows] = np.where(
            is_valid, np.take_along_axis(candidates, order, 1), NO_NEIGHBOUR
        )
        self.distances[rows] = np.where(is_valid, distances, horizons[:, None]).clip(MIN_DISTANCE)
