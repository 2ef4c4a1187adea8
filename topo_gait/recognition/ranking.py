"""Open-set identification: ranks the enrolled people, and accepts or rejects the top candidate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reid_core.errors import require
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.recognition.cross_view_matching import CrossViewMatcher
from topo_gait.recognition.descriptor_layout import merge_halves
from topo_gait.recognition.descriptors import GaitFeatures, extract_gait_features
from topo_gait.recognition.open_set import Threshold, check_false_match_rate
from topo_gait.recognition.view_clustering import compute_adjacency, is_enrolled_view
from topo_gait.recognition.view_groups import DescriptorRows, ViewGroup
from topo_gait.settings import DEFAULT_FALSE_MATCH_RATE

Label = str | int
_IDENTITY_SWITCH_REASON = "the walk's two halves show different people"
_UNENROLLED_VIEW_NOTE = (
    "; but the walk's view does not seem to be enrolled, and cross-view matching needs a metric"
)
_CROSS_VIEW_RATE_FRACTION = 0.5  # Of the false-match rate. Same-view matching gets the rest.
# The same for a probe whose view is not enrolled, which same-view matching almost never accepts.
_UNENROLLED_VIEW_RATE_FRACTION = 0.9


class Identification(NamedTuple):
    """The result of open-set identification for one walk.

    Attributes:
        label: The top candidate if their score reaches `threshold`, and otherwise `None`.
        candidates: The closest people as (label, score), best first. Scores are from 0 to 1.
        threshold: The score needed for a match. It depends on the walk's view.
        basis: How the threshold was estimated. If the walk was rejected regardless of its scores,
            it gives the reason, and all scores are 0.
    """

    label: Label | None
    candidates: list[tuple[Label, float]]
    threshold: float
    basis: str


class _MatchResult(NamedTuple):
    """One matcher's result for one probe."""

    people: np.ndarray  # Person indices, best first.
    scores: np.ndarray
    threshold: Threshold
    has_identity_switch: bool = False
    is_view_unenrolled: bool = False  # Set only by same-view matching, for a rejected probe.

    @property
    def is_accepted(self) -> bool:
        return bool(self.scores[0] >= self.threshold.score)


class Ranker(NamedTuple):
    """A fitted gallery. Each view has its own LDAs, so enrolling one view cannot harm another."""

    people: list[Label]
    descriptors: DescriptorRows
    groups: list[ViewGroup]
    cross_view_matcher: CrossViewMatcher | None = None

    def extract_features(self, sequence: SilhouetteSequence) -> GaitFeatures:
        """Returns a probe's features, for `identify_walks`."""
        encoder = self.cross_view_matcher.encoder if self.cross_view_matcher else None
        return extract_gait_features(sequence, encoder)

    def identify_walks(
        self,
        probes: Sequence[GaitFeatures],
        top: int,
        false_match_rate: float = DEFAULT_FALSE_MATCH_RATE,
    ) -> list[Identification]:
        """Identifies each probe.

        Args:
            probes: From `extract_features`.
            top: The maximum number of candidates per probe.
            false_match_rate: The fraction of impostors' walks that may be accepted.

        Returns:
            One result per probe.
        """
        require(top >= 1, f"top must be at least 1, got {top}")
        check_false_match_rate(false_match_rate)
        results = self._match_walks(probes, top, false_match_rate)
        return [
            self._to_identification(result, probe.rejection_reason)
            for result, probe in zip(results, probes, strict=True)
        ]

    def score_people(self, probe: GaitFeatures) -> np.ndarray:
        """Returns a score for each of `people`, which ranks them as `identify_walks` does.

        No score is clipped or reset to 0, so the ranking of a rejected probe is kept.
        """
        result = self._match_walks([probe], len(self.people), DEFAULT_FALSE_MATCH_RATE)[0]
        # The metric cannot score a person who was enrolled before it was added.
        scores = np.full(len(self.people), result.scores.min() - 1, float)
        scores[result.people] = result.scores
        return scores

    def _match_walks(
        self, probes: Sequence[GaitFeatures], top: int, false_match_rate: float
    ) -> list[_MatchResult]:
        descriptors = np.stack([probe.descriptor for probe in probes])
        matcher = self.cross_view_matcher
        same_view_rate = false_match_rate * (1 - _CROSS_VIEW_RATE_FRACTION if matcher else 1)
        results = self._match_same_view(descriptors, top, same_view_rate)
        if matcher:
            enrolled_view_threshold, unenrolled_view_threshold = (
                matcher.compute_threshold(false_match_rate * fraction)
                for fraction in (_CROSS_VIEW_RATE_FRACTION, _UNENROLLED_VIEW_RATE_FRACTION)
            )
            thresholds = [
                unenrolled_view_threshold if result.is_view_unenrolled else enrolled_view_threshold
                for result in results
            ]
            cross_view_results = _match_cross_view(matcher, probes, top, thresholds)
            results = [
                _choose_result(same_view, cross_view, matcher.people)
                for same_view, cross_view in zip(results, cross_view_results, strict=True)
            ]
        return results

    def _match_same_view(
        self, descriptors: np.ndarray, top: int, false_match_rate: float
    ) -> list[_MatchResult]:
        centroids = np.stack([group.centroid for group in self.groups])
        # An impostor can also be accepted in each adjacent view, which counts as half a trial.
        adjacent_counts = compute_adjacency(centroids).sum(axis=1) - 1
        group_rates = false_match_rate / (1 + adjacent_counts / 2)
        thresholds = [
            group.compute_threshold(false_match_rate, group_rate)
            for group, group_rate in zip(self.groups, group_rates.tolist(), strict=True)
        ]
        probes = merge_halves(descriptors)
        rankings = [group.rank_people(probes, self.descriptors, top) for group in self.groups]
        people = np.hstack([group_people for group_people, _ in rankings])
        scores = np.hstack([group_scores for _, group_scores in rankings])
        best_groups = np.argmax([group_scores[:, 0] for _, group_scores in rankings], axis=0)
        is_enrolled = is_enrolled_view(descriptors, centroids)
        results = []
        for index, group_index in enumerate(best_groups):
            candidates = _select_top_people(people[index], scores[index], top)
            result = _MatchResult(*candidates, thresholds[group_index])
            if result.is_accepted:
                group = self.groups[group_index]
                has_switch = group.has_identity_switch(descriptors[index], result.people[0])
                results.append(result._replace(has_identity_switch=has_switch))
            else:
                results.append(result._replace(is_view_unenrolled=not is_enrolled[index]))
        return results

    def _to_identification(self, result: _MatchResult, rejection_reason: str) -> Identification:
        labels = [self.people[person] for person in result.people]
        threshold, basis = result.threshold
        if rejection_reason or result.has_identity_switch:
            basis = f"not applied, since {rejection_reason or _IDENTITY_SWITCH_REASON}"
            return Identification(None, [(label, 0.0) for label in labels], threshold, basis)
        if result.is_view_unenrolled:
            basis += _UNENROLLED_VIEW_NOTE
        candidates = [*zip(labels, np.maximum(result.scores, 0).tolist(), strict=True)]
        label = labels[0] if result.is_accepted else None
        return Identification(label, candidates, threshold, basis)


def _match_cross_view(
    matcher: CrossViewMatcher, probes: Sequence[GaitFeatures], top: int, thresholds: list[Threshold]
) -> list[_MatchResult]:
    embeddings = np.array([probe.embeddings for probe in probes])
    all_scores = matcher.compute_scores(embeddings[:, 0])
    results = []
    for halves, scores, threshold in zip(embeddings[:, 1:], all_scores, thresholds, strict=True):
        result = _MatchResult(*_select_top_people(matcher.people, scores, top), threshold)
        has_switch = result.is_accepted and matcher.has_identity_switch(halves, result.people[0])
        results.append(result._replace(has_identity_switch=has_switch))
    return results


def _choose_result(
    same_view: _MatchResult, cross_view: _MatchResult, people_with_embeddings: np.ndarray
) -> _MatchResult:
    """Prefers a same-view match, which is more reliable, and otherwise the cross-view result."""
    if same_view.is_accepted:
        return same_view
    if cross_view.is_accepted or same_view.is_view_unenrolled:
        return cross_view
    # The metric cannot rank a person who was enrolled before it was added.
    return cross_view if same_view.people[0] in people_with_embeddings else same_view


def _select_top_people(
    people: np.ndarray, scores: np.ndarray, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `top` distinct people and their best scores, in descending order."""
    order = np.argsort(-scores, kind="stable")
    indices = order[np.sort(np.unique(people[order], return_index=True)[1])[:top]]
    return people[indices], scores[indices]
