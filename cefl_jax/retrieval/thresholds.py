"""Calibrates the match threshold for a false-positive identification rate (FPIR) per search.

A search for an absent person is a false match if its best similarity exceeds the threshold. The
threshold is therefore a quantile of impostors' best similarities in this gallery. Unlike a
threshold for a rate per image pair, it grows with the gallery.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cefl_jax.retrieval.features import Features, to_cosine_similarity
from cefl_jax.retrieval.knn.accelerator import iter_squared_distances
from reid_core.errors import require

# Two impostors are near-duplicates below this fraction of their squared distance to the gallery.
_MAX_DUPLICATE_DISTANCE_RATIO = 2 / 3
_ROUNDING_TOLERANCE = 1e-9  # In samples.


class Threshold(NamedTuple):
    """A calibrated match threshold."""

    similarity: float
    """A cosine similarity above this is a match."""
    false_match_rate: float
    """The FPIR: the fraction of searches for absent people that return a match."""
    basis: str
    """A description of the calibration data."""
    searched: int | None = None
    """The number of gallery images in the calibration. The rate does not hold for more."""
    cameras: frozenset[str] | None = None
    """The cameras of those images, or None for all."""

    def describe(self) -> str:
        """Returns the threshold and its basis as a sentence."""
        return (
            f"A match needs a similarity above {self.similarity:.4f}, for a false-match rate of "
            f"{100 * self.false_match_rate:g}% per search, {self.basis}."
        )


def check_false_match_rate(false_match_rate: float, impostor_count: int) -> None:
    """Raises `InputError` unless `impostor_count` images can calibrate `false_match_rate`."""
    require(
        0 < false_match_rate < 1, f"The false-match rate must be in (0, 1), got {false_match_rate}."
    )
    require(
        false_match_rate * (impostor_count + 1) + _ROUNDING_TOLERANCE >= 1,
        f"A false-match rate of {false_match_rate} needs at least "
        f"{_compute_min_sample_size(false_match_rate)} images of strangers, got {impostor_count}.",
        "Pass --strangers (in Python, strangers=): people from these cameras who are not indexed.",
    )


def calibrate_threshold(
    impostors: Features, distances: Float[np.ndarray, " n"], false_match_rate: float
) -> Threshold:
    """Computes the threshold as a conformal quantile, which allows for the finite sample.

    Many frames of one impostor are little more evidence than one frame, so near-duplicates share
    one unit of weight.

    Args:
        impostors: Unit embeddings of people who are not in the gallery, of shape `(n, d)`.
        distances: Each one's distance to its nearest gallery item, of shape `(n,)`.
        false_match_rate: The target FPIR.

    Returns:
        The threshold.

    Raises:
        InputError: If the effective sample size is too small for `false_match_rate`.
    """
    check_false_match_rate(false_match_rate, len(impostors))
    weights = 1 / _count_near_duplicates(impostors, distances**2)
    effective_count = math.floor(weights.sum() + _ROUNDING_TOLERANCE)
    require(
        false_match_rate * (weights.sum() + 1) + _ROUNDING_TOLERANCE >= 1,
        f"The {len(impostors):,} images of strangers are so similar that they count as "
        f"{effective_count}, and a false-match rate of {false_match_rate} needs "
        f"{_compute_min_sample_size(false_match_rate)}.",
        "Add other people to the strangers, or request a higher rate.",
    )
    order = np.argsort(distances)
    # The rate must hold whether searches are distributed per person or per image.
    allowed_count = min(
        _count_allowed_matches(weights[order], false_match_rate),
        _count_allowed_matches(np.ones(len(order)), false_match_rate),
    )
    similarity = float(to_cosine_similarity(distances[order[allowed_count]]))
    basis = (
        f"measured on {len(impostors):,} images of strangers, which count as {effective_count:,}"
    )
    return Threshold(similarity, false_match_rate, basis)


def _compute_min_sample_size(false_match_rate: float) -> int:
    return math.ceil(1 / false_match_rate - _ROUNDING_TOLERANCE) - 1


def _count_allowed_matches(sorted_weights: Float[np.ndarray, " n"], false_match_rate: float) -> int:
    """Returns how many of the nearest impostors may match, with weight 1 left for a new query."""
    budget = false_match_rate * (sorted_weights.sum() + 1) - 1 + _ROUNDING_TOLERANCE
    count = int(np.searchsorted(sorted_weights.cumsum(), budget, "right"))
    return min(count, len(sorted_weights) - 1)


def _count_near_duplicates(
    impostors: Features, squared_gallery_distances: Float[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    counts: list[int] = []
    for block in iter_squared_distances(impostors, impostors):
        block_distances = squared_gallery_distances[len(counts) : len(counts) + len(block), None]
        limits = np.minimum(block_distances, squared_gallery_distances)
        counts.extend((block < _MAX_DUPLICATE_DISTANCE_RATIO * limits).sum(1))
    return np.maximum(counts, 1)
