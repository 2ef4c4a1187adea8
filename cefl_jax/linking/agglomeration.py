"""Greedy agglomerative clustering of tracks by the log odds of being one person."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cefl_jax.linking.features import CandidatePairs, FeatureExtractor
from cefl_jax.linking.groups import TrackGroups
from cefl_jax.linking.neighbours import compute_dot_products, find_mutual_best
from cefl_jax.linking.tracks import TrackPairs, Values

PairScorer = Callable[[CandidatePairs], Values]
"""Returns the log odds that each candidate pair is one person."""

_FIRST_THRESHOLD = 4.0  # Log odds above the final threshold that the first round requires.
_THRESHOLD_STEP = 0.75  # By which each round lowers it.
_MIN_LOG_ODDS = -4.6  # A probability of 1%. Less probable pairs are not kept as runners-up.


class ScoredPairs(NamedTuple):
    """Pairs of tracks or groups with their log odds."""

    pairs: TrackPairs
    log_odds: Values

    def select(self, indices: np.ndarray) -> "ScoredPairs":
        """Returns the rows at `indices`."""
        return ScoredPairs(self.pairs[indices], self.log_odds[indices])

    @classmethod
    def concatenate(cls, parts: "list[ScoredPairs]") -> "ScoredPairs":
        """Returns the rows of all `parts`, which may be none."""
        pairs = np.concatenate([np.empty((0, 2), int), *(part.pairs for part in parts)])
        return cls(pairs, np.concatenate([np.empty(0), *(part.log_odds for part in parts)]))


def merge_groups(
    groups: TrackGroups, extractor: FeatureExtractor, score_pairs: PairScorer, min_log_odds: float
) -> tuple[ScoredPairs, ScoredPairs]:
    """Merges mutually best pairs of `groups` in place, in rounds, the most probable first.

    Args:
        groups: The starting partition.
        extractor: Proposes pairs of `groups`.
        score_pairs: The model.
        min_log_odds: The threshold for a merge.

    Returns:
        The merges, and the pairs of final groups that stay apart. Each is represented by its most
        similar pair of tracks.
    """
    candidates = ScoredPairs.concatenate([])
    merges: list[ScoredPairs] = []
    changed = groups.get_indices()
    threshold = min_log_odds + _FIRST_THRESHOLD
    while True:
        parts = [candidates]
        for chunk in extractor.extract_pairs(changed):
            scored = ScoredPairs(chunk.pairs, score_pairs(chunk))
            parts.append(scored.select(scored.log_odds > min(_MIN_LOG_ODDS, min_log_odds)))
        candidates = ScoredPairs.concatenate(parts)
        best_log_odds = candidates.log_odds.max(initial=-np.inf)
        if best_log_odds <= min_log_odds:
            return ScoredPairs.concatenate(merges), _select_representatives(groups, candidates)

        threshold = max(min(threshold, best_log_odds) - _THRESHOLD_STEP, min_log_odds)
        accepted = candidates.select(candidates.log_odds > threshold)
        first, second = accepted.pairs.T
        accepted = accepted.select(find_mutual_best(first, second, accepted.log_odds))
        merges.append(_select_representatives(groups, accepted))
        changed = groups.merge(*accepted.pairs.T)
        is_stale = np.isin(candidates.pairs, accepted.pairs).any(1)
        candidates = candidates.select(~(is_stale | np.isin(candidates.pairs[:, 0], changed)))


def _select_representatives(groups: TrackGroups, scored: ScoredPairs) -> ScoredPairs:
    """Replaces each distinct pair of groups by its most similar pair of tracks."""
    pairs, rows = np.unique(np.sort(scored.pairs, axis=1), axis=0, return_index=True)
    indices, tracks = groups.sample_track_pairs(*pairs.T)
    similarities = compute_dot_products(groups.appearance.embeddings, *tracks.T)
    order = np.lexsort((-similarities, indices))
    best = order[np.diff(indices, prepend=-1) > 0]
    return ScoredPairs(tracks[best], scored.log_odds[rows])
