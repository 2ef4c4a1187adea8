"""Open-set thresholds for same-view matching: the score below which a walk is unknown."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from reid_core.errors import require
from reid_core.text import format_count

MIN_CALIBRATION_PEOPLE = 10  # Per view. Fewer people cannot measure their own false-match rate.

# An impostor's top score against people in the same view, on CASIA-B's people 001 to 074.
_ONE_PERSON_PRIOR = NormalDist(0.603, 0.042)
_MULTI_PERSON_PRIOR = NormalDist(0.54, 0.063)
_RATE_SAFETY_FACTOR = 0.6  # Scales the target rate, to cover the least discriminative views.
_FOLD_MARGIN = 0.005  # Added to the score, because a fold has fewer similar people than a gallery.

# Mask noise limits how high an impostor can score. It is measured by the similarity between the
# halves of a walk: 0.46 to 0.63 in CASIA-B, depending on the view, and 0.7 to 0.95 if synthetic.
_NOISY_HALF_SIMILARITY = 0.64  # Up to this, `_NOISY_IMPOSTORS` applies.
_CLEAN_HALF_SIMILARITY = 0.72  # From this, `_CLEAN_MEANS` and `_CLEAN_STDEV` apply.
_NOISY_IMPOSTORS = NormalDist(0.54, 0.055)  # Top scores on CASIA-B's people 001 to 074.
# Fitted to the upper tail of the top scores on synthetic walks, which grows with the gallery.
_CLEAN_MEANS = {2: 0.58, 8: 0.62}  # By the number of people; interpolated between these.
_CLEAN_STDEV = 0.07
_PRIOR_PEOPLE = 5  # The weight of the means above against the enrolled people's median, in people.


class Threshold(NamedTuple):
    score: float
    basis: str  # How the score was estimated, as text for the user.


def check_false_match_rate(false_match_rate: float) -> None:
    """Raises `InputError` for a rate outside the range in which the thresholds were validated."""
    require(
        0.001 <= false_match_rate <= 0.5,
        f"the false-match rate must be from 0.001 to 0.5, got {false_match_rate}",
    )


def estimate_threshold(
    impostor_scores: np.ndarray, person_count: int, false_match_rate: float
) -> Threshold:
    """Estimates a view's threshold from a normal model of the impostors' top scores.

    The measured mean and variance are pooled with a prior, because a small gallery estimates them
    poorly.

    Args:
        impostor_scores: `(n,)` top scores of the enrolled walks, with their person held out. If
            it is empty, only the prior is used.
        person_count: The number of people enrolled in the view.
        false_match_rate: The fraction of impostors' walks that may reach the threshold.

    Returns:
        The threshold.
    """
    quantile = 1 - false_match_rate * _RATE_SAFETY_FACTOR
    prior = _ONE_PERSON_PRIOR if person_count == 1 else _MULTI_PERSON_PRIOR
    if len(impostor_scores) == 0:
        basis = (
            "taken from impostor scores in CASIA-B, not measured here: "
            f"this view has {person_count} of the {MIN_CALIBRATION_PEOPLE} people needed"
        )
        return Threshold(prior.inv_cdf(quantile), basis)
    parametric_score = _pool_with_prior(prior, impostor_scores, person_count).inv_cdf(quantile)
    empirical_score = float(np.quantile(impostor_scores, quantile))
    basis = (
        f"estimated from {len(impostor_scores)} walks of the {person_count} people enrolled in "
        "this view, held out as impostors, and from CASIA-B"
    )
    return Threshold(max(parametric_score + _FOLD_MARGIN, empirical_score), basis)


def raise_threshold(
    base: Threshold, impostor_medians: np.ndarray, half_similarity: float, false_match_rate: float
) -> Threshold:
    """Raises a threshold where impostors are expected to score higher than in CASIA-B.

    Args:
        base: From `estimate_threshold`. The result is never lower.
        impostor_medians: `(people,)`, each enrolled person's median score when held out.
        half_similarity: The median similarity between the two halves of an enrolled walk.
        false_match_rate: The fraction of impostors' walks that may reach the result.

    Returns:
        The higher of `base` and the bound from these measurements.
    """
    weight = np.interp(half_similarity, (_NOISY_HALF_SIMILARITY, _CLEAN_HALF_SIMILARITY), (0, 1))
    person_count = len(impostor_medians)
    clean_mean = np.interp(person_count, [*_CLEAN_MEANS], [*_CLEAN_MEANS.values()])
    mean = (1 - weight) * _NOISY_IMPOSTORS.mean + weight * clean_mean
    stdev = (1 - weight) * _NOISY_IMPOSTORS.stdev + weight * _CLEAN_STDEV
    if person_count:
        means = mean, float(np.median(impostor_medians))
        mean = max(mean, np.average(means, weights=(_PRIOR_PEOPLE, person_count)))
    quantile = 1 - false_match_rate * _RATE_SAFETY_FACTOR
    score = NormalDist(float(mean), float(stdev)).inv_cdf(quantile)
    if score <= base.score:
        return base
    basis = f"{base.basis}; then raised for the masks' noise level"
    if person_count:
        basis += f" and the held-out scores of {format_count(person_count, 'person', 'people')}"
    return Threshold(score, basis)


def _pool_with_prior(prior: NormalDist, scores: np.ndarray, person_count: int) -> NormalDist:
    """Weights the scores by `person_count`, and the prior as `MIN_CALIBRATION_PEOPLE` people."""
    weights = MIN_CALIBRATION_PEOPLE, person_count
    mean = np.average((prior.mean, scores.mean()), weights=weights)
    variance = np.average((prior.variance, scores.var()), weights=weights)
    return NormalDist(float(mean), float(variance) ** 0.5)
