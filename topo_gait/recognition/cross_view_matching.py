"""Cross-view matching against the enrolled walks' embeddings, with cohort score normalisation.

A domain shift from the metric's training data moves all embeddings in the same direction, so that
impostors score well above zero. Each score is therefore taken relative to the probe's mean score
against the other enrolled people.

The metric's own normalisation, against its training people, assumes that there is no shift: it
amplifies any direction in which those people do not vary. As the cohort mean rises, scores are
therefore capped at those of the metric without that normalisation.
"""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist

import numpy as np

from topo_gait.cross_view.embeddings import get_view_probabilities
from topo_gait.cross_view.encoder import Encoder
from topo_gait.recognition.open_set import MIN_CALIBRATION_PEOPLE, Threshold

# Each pair is interpolated by view similarity: its values are for 0 and for 1.
_PRIOR_COHORT_MEAN = (0.12, 0.3)  # The mean impostor score under a domain shift.
_SCORE_SCALE = (0.85, 1.0)  # Impostor scores vary less between dissimilar views.
_PRIOR_PEOPLE = 1.0  # The weight of `_PRIOR_COHORT_MEAN`, in people.
# Without a domain shift, a lower estimate of the cohort mean is mostly noise, which would raise an
# impostor's score.
_COHORT_MEAN_RANGE = (0.06, 0.99)
_SHIFT_RAMP = (0.08, 0.2)  # The cohort means at which the cap starts to apply, and applies in full.
_UNNORMALIZED_THRESHOLD_RATIO = 1.5  # The threshold without the metric's normalisation, to with it.
_MIN_COHORT_WEIGHT = 0.05  # The weight of a cohort member who is enrolled in a dissimilar view.
_MIN_IMPOSTOR_STD = 0.1
# Impostor scores have a heavier upper tail than a normal distribution. It is heavier still for a
# metric that has no cohort of training people, as in version 1 files.
_TAIL_FACTOR = 1.03
_TAIL_FACTOR_WITHOUT_COHORT = 1.13
_MIN_HALF_SCORE_RATIO = 0.45  # Of a walk's weaker half to its stronger, within one view.
_MAX_CALIBRATION_WALKS = 500


@dataclass(frozen=True)
class CrossViewMatcher:
    """The enrolled walks' embeddings.

    Attributes:
        encoder: The fitted view metric.
        embeddings: `(walks, d)` float32, sorted by person.
        person_indices: `(walks,)`, ascending.
        impostor_statistics: `(n, 2)`, from `compute_impostor_statistics`.
    """

    encoder: Encoder
    embeddings: np.ndarray
    person_indices: np.ndarray
    impostor_statistics: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.float32))

    @cached_property
    def people(self) -> np.ndarray:
        return np.unique(self.person_indices)

    def compute_scores(
        self, probes: np.ndarray, excluded_people: np.ndarray | None = None
    ) -> np.ndarray:
        """Scores each probe against each person's nearest walk.

        Args:
            probes: `(n, d)` embeddings.
            excluded_people: `(n,)`, for each probe a person to omit from the gallery.

        Returns:
            `(n, people)` normalised scores of at most 1.
        """
        scores, cohort_means = self._score_walks(self.encoder, probes, excluded_people)
        if self.encoder.cohort_factor.size:
            unnormalized = self.encoder._replace(cohort_factor=np.empty((0, 0), np.float32))
            cap = self._score_walks(unnormalized, probes, excluded_people)[0]
            excess = np.maximum(scores - cap / _UNNORMALIZED_THRESHOLD_RATIO, 0)
            scores -= excess * self._compute_cap_weights(probes, cohort_means)
        return np.asarray(np.minimum(np.maximum.reduceat(scores, self._person_starts, axis=1), 1))

    def has_identity_switch(self, half_embeddings: np.ndarray, person: int) -> bool:
        """Returns whether only one half of a walk matches `person`, as after a tracking error."""
        scores = self.compute_scores(half_embeddings)[:, self.people == person]
        weaker, stronger = np.sort(scores.ravel())
        views = get_view_probabilities(half_embeddings).astype(np.float32)
        view_similarity = views[0] @ self._view_similarity @ views[1]
        # The required ratio is halved if the person turns between the halves.
        return bool(
            weaker < _MIN_HALF_SCORE_RATIO * stronger * (1 + min(view_similarity / 0.5, 1)) / 2
        )

    def compute_impostor_statistics(self) -> np.ndarray:
        """Scores a sample of the enrolled walks, each with its own person held out.

        Returns:
            `(n, 2)`: each walk's top score, and the standard deviation of its scores. `n` is 0 if
            fewer than `MIN_CALIBRATION_PEOPLE` are enrolled.
        """
        if len(self.people) < MIN_CALIBRATION_PEOPLE:
            return np.empty((0, 2), np.float32)
        rows = np.random.default_rng(0).permutation(len(self.embeddings))[:_MAX_CALIBRATION_WALKS]
        scores = self.compute_scores(self.embeddings[rows], self.person_indices[rows])
        scores = scores[self.people != self.person_indices[rows, None]].reshape(len(rows), -1)
        return np.stack([scores.max(axis=1), scores.std(axis=1)], axis=1, dtype=np.float32)

    def compute_threshold(self, false_match_rate: float) -> Threshold:
        """Returns the score that at most `false_match_rate` of impostors' walks should reach."""
        person_count = len(self.people)
        std = max(self.encoder.held_out.impostor_std, _MIN_IMPOSTOR_STD)
        empirical_score = 0.0
        basis = "estimated across views, from the metric's training people"
        if len(self.impostor_statistics):
            top_scores, stds = self.impostor_statistics.T
            variances = std**2, np.square(stds).mean()
            std = np.average(variances, weights=(MIN_CALIBRATION_PEOPLE, person_count)) ** 0.5
            empirical_score = float(np.quantile(top_scores, 1 - false_match_rate))
            basis += f", and from the {person_count} enrolled people, held out as impostors"
        else:
            basis += (
                f", not measured here: {person_count} of the {MIN_CALIBRATION_PEOPLE} people needed"
            )
        # A Bonferroni correction. One person's walks are correlated, so n count as sqrt(n).
        comparison_count = np.sqrt(np.bincount(self.person_indices)).sum()
        z_score = NormalDist().inv_cdf(1 - false_match_rate / (1 + comparison_count))
        has_cohort = self.encoder.cohort_factor.size > 0
        tail_factor = _TAIL_FACTOR if has_cohort else _TAIL_FACTOR_WITHOUT_COHORT
        return Threshold(max(float(tail_factor * std * z_score), empirical_score), basis)

    def _score_walks(
        self, encoder: Encoder, probes: np.ndarray, excluded_people: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `(n, walks)` scores, and the cohort mean that was subtracted from each."""
        similarity = encoder.compute_similarity(probes, self.embeddings)
        excluded = -1 if excluded_people is None else excluded_people[:, None]
        is_included = self.person_indices != excluded
        similarity = np.where(is_included, similarity, -1)
        top_person = self.person_indices[similarity.argmax(axis=1), None]
        is_cohort = is_included & (self.person_indices != top_person)
        view_similarity = get_view_probabilities(probes) @ self._view_similarity
        cohort_means = self._estimate_cohort_means(
            view_similarity, similarity, is_cohort * self._walk_weights
        )[:, self._walk_views]
        view_scales = np.interp(view_similarity, (0, 1), _SCORE_SCALE)[:, self._walk_views]
        return (similarity - cohort_means) / ((1 - cohort_means) * view_scales), cohort_means

    def _compute_cap_weights(self, probes: np.ndarray, cohort_means: np.ndarray) -> np.ndarray:
        """Returns `(n, walks)` weights, from 0 without a domain shift to 1 with one.

        A shift is largest within one view. A small cohort cannot exclude it, so it is assumed.
        """
        weights: np.ndarray = np.interp(cohort_means, _SHIFT_RAMP, (0, 1))
        if len(self.people) >= MIN_CALIBRATION_PEOPLE:
            return weights
        view_similarity = get_view_probabilities(probes) @ self._view_similarity
        return np.asarray(np.maximum(weights, view_similarity[:, self._walk_views] ** 2))

    def _estimate_cohort_means(
        self, view_similarity: np.ndarray, similarity: np.ndarray, cohort_weights: np.ndarray
    ) -> np.ndarray:
        """Returns `(probes, views)`: the expected similarity to an impostor in each view."""
        view_weights = np.maximum(self._view_similarity, _MIN_COHORT_WEIGHT)[self._walk_views]
        prior = np.interp(view_similarity, (0, 1), _PRIOR_COHORT_MEAN)
        total = (similarity * cohort_weights) @ view_weights + _PRIOR_PEOPLE * prior
        means = total / (cohort_weights @ view_weights + _PRIOR_PEOPLE)
        return np.asarray(np.clip(means, *_COHORT_MEAN_RANGE))

    @property
    def _view_similarity(self) -> np.ndarray:
        return self.encoder.view_estimator.view_similarity

    @cached_property
    def _walk_views(self) -> np.ndarray:
        return np.asarray(get_view_probabilities(self.embeddings).argmax(axis=1))

    @cached_property
    def _walk_weights(self) -> np.ndarray:
        """Each person's weights sum to 1."""
        walk_counts = np.bincount(self.person_indices)[self.person_indices]
        return np.asarray(1 / walk_counts, np.float32)

    @cached_property
    def _person_starts(self) -> np.ndarray:
        return np.searchsorted(self.person_indices, self.people)
