"""Same-view matching against the enrolled walks of one view.

A score blends two terms. The LDA score is relative: it ranks the enrolled people. The descriptor
similarity is absolute and needs no training. It is needed because an impostor can have a high LDA
score in a small gallery, or from another view.
"""

from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from topo_gait.recognition.descriptor_layout import PART_WEIGHTS, get_part_columns, merge_halves
from topo_gait.recognition.open_set import (
    MIN_CALIBRATION_PEOPLE,
    Threshold,
    estimate_threshold,
    raise_threshold,
)
from topo_gait.recognition.score_fusion import FusionMatcher
from topo_gait.recognition.view_clustering import compute_view_features
from topo_gait.settings import DEFAULT_FALSE_MATCH_RATE

_LDA_SCORE_WEIGHTS = {2: 0.3, 5: 0.45}  # By the number of people; interpolated between these.
_ONE_PERSON_LDA_SCORE = 0.7  # One person has no LDA. This value keeps the false-match rate equal.
# In a small group, the LDA score is scaled from 0 to 1 over this range of similarity. Otherwise a
# group of a few outliers would rank first for every low-quality probe.
_SIMILARITY_RAMP = (0.5, 0.58)
# A coat lowers the torso's similarity, whereas the LDA score ignores it, so it has less weight.
_SIMILARITY_WEIGHTS = PART_WEIGHTS | {"torso": 0.1}
_DISTANCE_FLOOR = 0.003  # Added to each cosine distance. Smaller differences are noise.
_MAX_HALF_SCORE_GAP = (
    0.28  # Between the LDA scores of a walk's halves. The 99th percentile is 0.23.
)
_FOLD_COUNT = 5  # For impostor scores. A small group is held out one person at a time.


class DescriptorRows(Protocol):
    """A gallery's `(walks, 2, d)` descriptors: an array, or a file that is read row by row."""

    def __getitem__(self, row: int, /) -> np.ndarray: ...


@dataclass(frozen=True)
class ViewGroup:
    """The enrolled walks of one view, and their matcher.

    Methods take the whole gallery's descriptors, and read only the rows that they need.

    Attributes:
        rows: `(n,)` indices into the gallery's descriptors.
        person_indices: `(n,)` person of each row.
        centroid: The mean view feature.
        matcher: The group's matcher, which is fitted unless there is only one person.
        templates: One row for each of `people`; empty if there is only one.
        impostor_scores: The walks' top scores with their person held out; empty in a small group.
        impostor_medians: The median impostor score of each person in this or an adjacent group,
            over all of those groups.
        half_similarity: `(1,)` median similarity between the halves of a walk, which is high for
            clean masks.
    """

    rows: np.ndarray
    person_indices: np.ndarray
    centroid: np.ndarray
    matcher: FusionMatcher
    templates: np.ndarray
    impostor_scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    impostor_medians: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    half_similarity: np.ndarray = field(default_factory=lambda: np.zeros(1, np.float32))

    @classmethod
    def fit(
        cls,
        descriptors: np.ndarray,
        rows: np.ndarray,
        person_indices: np.ndarray,
        matcher: FusionMatcher,
    ) -> Self:
        """Fits `matcher` on `descriptors[rows]`, and returns an uncalibrated group."""
        classes = np.unique(person_indices, return_inverse=True)[1]
        features = descriptors[rows]
        centroid = compute_view_features(features).mean(axis=0)
        if not classes.any():
            return cls(rows, person_indices, centroid, matcher, np.empty(0, np.float32))
        matcher = matcher.fit(features, classes)
        templates = matcher.compute_templates(features, classes)
        return cls(rows, person_indices, centroid, matcher, templates)

    @property
    def people(self) -> np.ndarray:
        return np.unique(self.person_indices)

    def rank_people(
        self, probes: np.ndarray, descriptors: DescriptorRows, top: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ranks this group's people by LDA score.

        Args:
            probes: `(n, d)` descriptors from `merge_halves`.
            descriptors: The whole gallery's.
            top: The maximum number `k` of candidates.

        Returns:
            `(n, k)` person indices, and their `(n, k)` blended scores in descending order.
        """
        lda_scores = np.full((len(probes), 1), _ONE_PERSON_LDA_SCORE)
        if self.templates.size:
            lda_scores = np.sqrt(self.matcher.score_walks(probes, self.templates))
        order = np.argsort(-lda_scores, axis=1, kind="stable")[:, :top]
        candidates = self.people[order]
        similarity = np.empty(order.shape)
        for person in np.unique(candidates):
            rows = self.rows[self.person_indices == person].tolist()
            enrolled = np.stack([descriptors[row] for row in rows])
            is_person = candidates == person
            similarity[is_person] = compute_descriptor_similarity(
                probes[is_person.any(axis=1)], enrolled
            )
        similarity = np.minimum.accumulate(similarity, axis=1)  # Keeps the scores in rank order.
        lda_scores = np.take_along_axis(lda_scores, order, axis=1)
        return candidates, _blend_scores(lda_scores, similarity, len(self.people))

    def has_identity_switch(self, descriptor: np.ndarray, person: int) -> bool:
        """Returns whether only one half of a walk matches `person`, as after a tracking error."""
        if not self.templates.size:
            return False
        template = self.templates[self.people == person]
        scores = np.sqrt(self.matcher.score_walks(descriptor.astype(np.float32), template)[:, 0])
        return bool(abs(scores[0] - scores[1]) > _MAX_HALF_SCORE_GAP)

    def compute_threshold(self, false_match_rate: float, group_rate: float) -> Threshold:
        """Returns the score that a match in this group needs.

        Args:
            false_match_rate: The rate allowed for this group and its adjacent ones together.
            group_rate: The part of it that is allowed for this group alone.
        """
        # A group of one person has no LDA, so the adjacent groups' scores do not apply to it.
        medians = self.impostor_medians if self.templates.size else np.empty(0)
        return raise_threshold(
            estimate_threshold(self.impostor_scores, len(self.people), group_rate),
            medians,
            self.half_similarity.item(),
            false_match_rate,
        )

    def compute_impostor_scores(
        self, descriptors: np.ndarray, rows: np.ndarray, person_indices: np.ndarray
    ) -> np.ndarray:
        """Scores enrolled walks against this group, refitted without each walk's own person.

        Args:
            descriptors: `(walks, 2, d)`, of the whole gallery.
            rows: `(n,)` indices of the walks to score.
            person_indices: `(n,)` person of each of those walks.

        Returns:
            `(n,)` top scores; NaN where the group has no other person.
        """
        people = self.people
        scores = np.full(len(rows), np.nan, np.float32)
        fold_count = _FOLD_COUNT if len(people) >= MIN_CALIBRATION_PEOPLE else len(people)
        folds = [people[fold::fold_count] for fold in range(fold_count)]
        for held_out in [*folds, np.setdiff1d(person_indices, people)]:
            keep_mask = ~np.isin(self.person_indices, held_out)
            probe_mask = np.isin(person_indices, held_out)
            if not keep_mask.any() or not probe_mask.any():
                continue
            group = self
            if not keep_mask.all():
                group = self.fit(
                    descriptors, self.rows[keep_mask], self.person_indices[keep_mask], self.matcher
                )
            probes = merge_halves(descriptors[rows[probe_mask]])
            scores[probe_mask] = group.rank_people(probes, descriptors, top=1)[1][:, 0]
        return scores


def is_confident_match(probes: np.ndarray, enrolled: np.ndarray) -> np.ndarray:
    """Returns an `(n,)` mask of the probes that a one-person gallery of `enrolled` would accept."""
    threshold = estimate_threshold(np.empty(0), 1, DEFAULT_FALSE_MATCH_RATE)
    similarity = compute_descriptor_similarity(probes, enrolled)
    return _blend_scores(_ONE_PERSON_LDA_SCORE, similarity, person_count=1) >= threshold.score


def compute_descriptor_similarity(probes: np.ndarray, enrolled: np.ndarray) -> np.ndarray:
    """Computes each probe's similarity to the nearest of one person's walks, or to their mean.

    It is a decreasing function of the weighted geometric mean of the parts' cosine distances, which
    is robust to one corrupted part. A change of view can only lower it.

    Args:
        probes: `(n, d)` descriptors from `merge_halves`.
        enrolled: `(m, 2, d)` descriptors of one person.

    Returns:
        `(n,)` similarities from 0 to 1.
    """
    mean = merge_halves(enrolled.reshape(1, -1, enrolled.shape[2]))
    references = np.vstack([merge_halves(enrolled), mean])
    log_distances = []
    for part, weight in _SIMILARITY_WEIGHTS.items():
        columns = get_part_columns(part)
        cosines = probes[:, columns] @ references[:, columns].T
        log_distances.append(weight * np.log(_DISTANCE_FLOOR + 1 - cosines))
    min_log_distance = sum(_SIMILARITY_WEIGHTS.values()) * np.log(_DISTANCE_FLOOR)
    return np.asarray(np.clip(np.min(sum(log_distances), axis=1) / min_log_distance, 0, 1))


def _blend_scores(
    lda_scores: np.ndarray | float, similarity: np.ndarray, person_count: int
) -> np.ndarray:
    if person_count < max(_LDA_SCORE_WEIGHTS):
        lda_scores = lda_scores * np.interp(similarity, _SIMILARITY_RAMP, (0, 1))
    weight = np.interp(person_count, [*_LDA_SCORE_WEIGHTS], [*_LDA_SCORE_WEIGHTS.values()])
    return np.asarray(weight * lda_scores + (1 - weight) * similarity)
