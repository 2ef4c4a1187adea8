"""Estimates the difference in mAP between two models, with or without identity labels.

Without labels, each model's clusters serve in turn as the ground truth. Each favours the model that
produced it, so the true gain lies between the two estimates. It is nearer the baseline's, because a
model that was trained on pseudo-labels forms tight clusters whether or not they are correct.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr, stdtrit

from cefl_jax.data.records import Crops
from cefl_jax.retrieval.metrics import compute_average_precisions
from cefl_jax.training.pseudo_labels import assign_pseudo_labels

MIN_IDENTITIES = 5  # With fewer, their variance gives no usable standard error.
DEFAULT_CANDIDATE_WEIGHT = 0.3  # The weight of the estimate from the candidate's own clusters.

Embeddings = Float[np.ndarray, "images embedding_dim"]
Labels = Int[np.ndarray, " images"]
Mask = Bool[np.ndarray, " images"]


class Gain(NamedTuple):
    """A change in mAP, as a fraction."""

    mean_ap: float
    standard_error: float
    """Computed over identities. It is widened for few, and infinite for too few."""

    def add_gain(self, other: "Gain") -> "Gain":
        """Returns the sum of two gains whose errors are independent."""
        error = math.hypot(self.standard_error, other.standard_error)
        return Gain(self.mean_ap + other.mean_ap, error)

    def describe(self) -> str:
        """Returns the gain in percentage points, plus or minus two standard errors."""
        if self.standard_error == math.inf:
            return "too few people to compare on"
        return f"{100 * self.mean_ap:+.1f} ± {200 * self.standard_error:.1f} mAP"


UNKNOWN_GAIN = Gain(0.0, math.inf)  # There are too few identities.
ZERO_GAIN = Gain(0.0, 0.0)  # Both models score the same on every query.


@dataclasses.dataclass(frozen=True)
class EvaluatedEmbeddings:
    """One model's embeddings of the images on which models are compared."""

    embeddings: Embeddings
    crops: Crops

    @functools.cached_property
    def labels(self) -> Labels:
        """The identities as integers or, without any, the pseudo-labels, with -1 for outliers."""
        if self.is_labelled:
            return encode_identities(self.crops)
        return assign_pseudo_labels(self.embeddings, self.crops).labels

    @property
    def is_labelled(self) -> bool:
        """Whether every crop has an identity."""
        return bool((self.crops.identities != "").all())


def encode_identities(crops: Crops) -> Labels:
    """Returns the index of each crop's identity among the sorted identities."""
    return np.unique(crops.identities, return_inverse=True)[1]


def estimate_gain(
    baseline: EvaluatedEmbeddings,
    candidate: EvaluatedEmbeddings,
    query_mask: Mask,
    max_candidate_weight: float = DEFAULT_CANDIDATE_WEIGHT,
) -> Gain:
    """Returns the gain of the `candidate` over the `baseline`.

    Args:
        baseline: The embeddings of the model to improve on.
        candidate: Another model's embeddings of the same images.
        query_mask: Selects the queries. The gallery of each is all the other images.
        max_candidate_weight: The upper limit on the weight of the candidate's clusters. That weight
            rises above the default where the baseline has a low mAP even on its own clusters.
    """
    lower_gain, baseline_map = _compute_gain(baseline.labels, baseline, candidate, query_mask)
    if baseline.is_labelled:
        return lower_gain
    upper_gain, _ = _compute_gain(candidate.labels, baseline, candidate, query_mask)
    if UNKNOWN_GAIN in (lower_gain, upper_gain):
        return UNKNOWN_GAIN
    weight = min(max(DEFAULT_CANDIDATE_WEIGHT, 1 - baseline_map), max_candidate_weight)
    average = np.average([lower_gain, upper_gain], axis=0, weights=(1 - weight, weight))
    return Gain(*average.tolist())


def find_matchable_labels(
    labels: Labels, crops: Crops, query_mask: Mask
) -> tuple[Labels, Int[np.ndarray, " matchable"]]:
    """Finds the query identities that have a valid match.

    A match must come from another source. Sources are cameras if those share `MIN_IDENTITIES`
    identities, and otherwise tracks.

    Args:
        labels: The identity of each crop, or -1.
        crops: Supplies cameras and tracks.
        query_mask: Selects the queries.

    Returns:
        The source of each image, and the query labels that occur in several sources.
    """
    track_indices = crops.track_numbers()
    track_sources = np.where(track_indices >= 0, len(crops) + track_indices, np.arange(len(crops)))
    for sources in crops.camera_numbers(), track_sources:
        # Sorted, with each label repeated once for each of its sources.
        pair_labels = np.unique(np.stack([labels, sources])[:, labels >= 0], axis=1)[0]
        repeated_labels = pair_labels[1:][pair_labels[1:] == pair_labels[:-1]]
        matchable_labels = np.intersect1d(repeated_labels, labels[query_mask])
        if len(matchable_labels) >= MIN_IDENTITIES:
            break
    return sources, matchable_labels


def _compute_gain(
    labels: Labels, baseline: EvaluatedEmbeddings, candidate: EvaluatedEmbeddings, query_mask: Mask
) -> tuple[Gain, float]:
    """Returns the gain and the baseline's mAP, with `labels` as the ground truth."""
    sources, matchable_labels = find_matchable_labels(labels, baseline.crops, query_mask)
    identity_count = len(matchable_labels)
    if identity_count < MIN_IDENTITIES:
        return UNKNOWN_GAIN, 0.0
    valid_queries = query_mask & np.isin(labels, matchable_labels)
    baseline_aps = compute_average_precisions(baseline.embeddings, labels, sources, valid_queries)
    candidate_aps = compute_average_precisions(candidate.embeddings, labels, sources, valid_queries)
    differences = candidate_aps - baseline_aps
    # A cluster-robust standard error, since the queries of one identity are correlated.
    residual_sums = np.bincount(labels[valid_queries], differences - differences.mean())
    variance = residual_sums @ residual_sums * identity_count / (identity_count - 1)
    student_t_factor = stdtrit(identity_count - 1, ndtr(2)) / 2
    error = student_t_factor * math.sqrt(variance) / len(differences)
    return Gain(float(differences.mean()), float(error)), float(baseline_aps.mean())
