"""The layout of a cross-view embedding, and the similarity between two embeddings.

An embedding concatenates a unit vector for each of `STRIPS`, a unit vector for the cadence, and
the probability of each training view.

Before a comparison, the strips are normalised against a cohort, which is the training people. All
strips reflect a few traits, such as the body's build, so the cohort's principal axes are partially
whitened. People with an extreme trait still resemble each other, so each embedding is also scaled
down by its impostor deviation: its root-mean-square similarity to the cohort.
"""

from typing import NamedTuple

import numpy as np

from topo_gait.arrays import normalize_l2
from topo_gait.cross_view.cadence import CADENCE_DIM, encode_cadence
from topo_gait.cross_view.strip_projection import STRIP_DIM
from topo_gait.lda import compute_principal_axes


class Strip(NamedTuple):
    """A horizontal strip of the body, and its weights in the similarity."""

    rows: slice  # Of a profile.
    same_view_weight: float  # Low for the torso, which a coat covers.
    cross_view_weight: float


_STRIP_ROWS = [slice(max(top, 0), top + 4) for top in range(-2, 31, 2)]  # From head to feet.
_SAME_VIEW_WEIGHTS = (15, 4, 2, 2, 2, 2, 1, 1, 2, 3, 3, 6, 7, 7, 9, 12, 15)
_CROSS_VIEW_WEIGHTS = (8, 5, 4, 3, 3, 2, 3, 4, 5, 5, 5, 5, 6, 6, 6, 6, 14)
_CADENCE_WEIGHTS = (7, 7)  # Same-view and cross-view.
STRIPS = list(map(Strip, _STRIP_ROWS, _SAME_VIEW_WEIGHTS, _CROSS_VIEW_WEIGHTS))
# (2, strips + 1): the same-view and the cross-view weights, each normalised to sum to 1.
_WEIGHTS = np.array(
    [*((x.same_view_weight, x.cross_view_weight) for x in STRIPS), _CADENCE_WEIGHTS], np.float32
).T
_WEIGHTS /= _WEIGHTS.sum(axis=1, keepdims=True)
_COLUMN_SCALES = np.sqrt(_WEIGHTS[1, :-1] / _WEIGHTS[1, :-1].sum()).repeat(STRIP_DIM)  # To norm 1.
_WHITENING_VARIANCE = 0.2  # Whitening halves the variance of a cohort axis that has this variance.
_TYPICAL_DEVIATION = 0.115  # The impostor deviation at which an embedding is not rescaled.
_MIN_DEVIATION = 0.06  # Bounds the scale of an embedding that is orthogonal to the cohort.
_DEVIATION_EXPONENT = 0.55
_MAX_COHORT_RANK = 256
CADENCE_OFFSET = len(STRIPS) * STRIP_DIM  # The number of columns that the strips occupy.
VIEW_OFFSET = CADENCE_OFFSET + CADENCE_DIM  # The column of the first view probability.


def assemble_embeddings(
    strip_embeddings: list[np.ndarray], periods: np.ndarray, view_probabilities: np.ndarray
) -> np.ndarray:
    """Concatenates the parts of `n` embeddings.

    Args:
        strip_embeddings: An `(n, STRIP_DIM)` array for each of `STRIPS`.
        periods: `(n,)` gait periods in frames.
        view_probabilities: `(n, views)`.

    Returns:
        `(n, VIEW_OFFSET + views)` float32 embeddings.
    """
    parts = [*strip_embeddings, encode_cadence(periods), view_probabilities]
    return np.hstack(parts, dtype=np.float32)


def get_view_probabilities(embeddings: np.ndarray) -> np.ndarray:
    return embeddings[..., VIEW_OFFSET:]


def average_embeddings(embeddings: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the weighted mean of one walk's `(n, d)` embeddings, with each strip renormalised."""
    mean: np.ndarray = (weights / weights.sum()).astype(np.float32) @ embeddings
    strips = mean[:CADENCE_OFFSET].reshape(len(STRIPS), -1)  # A view, updated in place.
    strips /= np.linalg.norm(strips, axis=1, keepdims=True) + 1e-9
    return mean


def compute_cohort_factor(person_embeddings: np.ndarray) -> np.ndarray:
    """Summarises a cohort by its second moments, so that no person's embedding is stored.

    Args:
        person_embeddings: `(people, strips, STRIP_DIM)` unit vectors.

    Returns:
        `(CADENCE_OFFSET, k)` principal axes, each scaled by its root-mean-square coordinate.
    """
    weighted = person_embeddings.reshape(-1, CADENCE_OFFSET) * _COLUMN_SCALES
    eigenvalues, eigenvectors = compute_principal_axes(weighted, _MAX_COHORT_RANK)
    return np.asarray(eigenvectors * np.sqrt(eigenvalues / len(weighted)), np.float32)


def compute_embedding_similarity(
    probes: np.ndarray, gallery: np.ndarray, view_similarity: np.ndarray, cohort_factor: np.ndarray
) -> np.ndarray:
    """Computes weighted means of the cosine similarities of the strips and the cadence.

    Args:
        probes: `(n, d)` embeddings.
        gallery: `(m, d)` embeddings.
        view_similarity: `(views, views)`, from 0 to 1. It interpolates between the cross-view and
            the same-view weights.
        cohort_factor: From `compute_cohort_factor`. Without columns, it has no effect.

    Returns:
        `(n, m)` similarities, clipped to the range from -1 to 1.
    """
    probes = _normalize_strips(probes, cohort_factor)
    gallery = _normalize_strips(gallery, cohort_factor)
    part_dims = np.diff([*range(0, CADENCE_OFFSET + 1, STRIP_DIM), VIEW_OFFSET, probes.shape[1]])
    weights = np.pad(_WEIGHTS, [(0, 0), (0, 1)]).repeat(part_dims, axis=1)
    same_view, cross_view = np.split(np.vstack(probes * weights[:, None]) @ gallery.T, 2)
    blend = get_view_probabilities(probes) @ view_similarity @ get_view_probabilities(gallery).T
    return np.asarray(np.clip(cross_view + (same_view - cross_view) * blend, -1, 1))


def _normalize_strips(embeddings: np.ndarray, cohort_factor: np.ndarray) -> np.ndarray:
    if not cohort_factor.size:
        return embeddings
    strips, remainder = np.split(embeddings, [CADENCE_OFFSET], axis=1)
    weighted = strips * _COLUMN_SCALES
    variances = np.square(cohort_factor).sum(axis=0)
    gains = np.sqrt(_WHITENING_VARIANCE / (_WHITENING_VARIANCE + variances))
    correction = (weighted @ cohort_factor * (gains - 1) / variances) @ cohort_factor.T
    whitened = normalize_l2(weighted + correction)
    deviations = np.linalg.norm(whitened @ cohort_factor * gains, axis=1, keepdims=True)
    scales = (_TYPICAL_DEVIATION / np.maximum(deviations, _MIN_DEVIATION)) ** _DEVIATION_EXPONENT
    return np.hstack([whitened * scales / _COLUMN_SCALES, remainder])
