"""Estimates a walk's view, whether it is mirrored, and how degraded its masks are.

The estimates are soft, so a walk between two training views is interpolated from both.
"""

from typing import NamedTuple, Self

import numpy as np

from topo_gait.arrays import compute_class_means, normalize_l2
from topo_gait.cross_view.histograms import CUE_COLUMNS, PROFILE_ROWS, mirror_histograms
from topo_gait.lda import LDA

_BAND_COUNT = 4  # Horizontal bands into which a profile is pooled.
_VIEW_CUES = ("body_x", "speed")
_SHRINKAGE = 0.1  # Of both LDAs.
_NEIGHBOUR_LOG_ODDS = 3.0  # Of a view against the nearest other view, at the first one's mean.
_DIRECTION_LOG_ODDS = 2.0  # The prior that `preprocess_walk` chose the right direction.
_MAX_VIEW_COMPONENTS = 4  # Principal components of the views' mean features.
_COMPONENT_DECAY = 0.7  # The ratio between the scales of successive components.
_DEGRADATION_SCALE = 0.7  # The scale of the extra component for degradation.
_VIEW_KERNEL_WIDTH = 0.6  # The distance between mean features at which similarity is 1 / e.
_MAX_SAMPLES = 4000  # For fitting, over all views.
_MIN_SAMPLES_PER_VIEW = 50  # Overrides `_MAX_SAMPLES` when there are many views.
_CHUNK_SIZE = 500  # Profiles pooled at a time, to bound memory.


class ViewEstimate(NamedTuple):
    """The estimated recording conditions of `n` walks."""

    probabilities: np.ndarray  # (n, views).
    degradation: np.ndarray  # (n, 1): 0 for the training masks, and 1 for their degraded copies.

    @property
    def conditions(self) -> np.ndarray:
        """`(n, views + 1)`: both fields, concatenated."""
        return np.hstack(self)


class ViewEstimator(NamedTuple):
    """Affine functions of a profile's view features. Each has its bias in the last row."""

    logit_weights: np.ndarray  # (d + 1, 2 * views): the views, then their mirror images.
    degradation_weights: np.ndarray  # (d + 1, 1).
    view_basis: np.ndarray  # (views + 1, k): maps `ViewEstimate.conditions` to view coordinates.
    view_similarity: np.ndarray  # (views, views): from 0 to 1.

    @classmethod
    def fit(cls, profiles: np.ndarray, views: np.ndarray, is_degraded: np.ndarray) -> Self:
        """Fits the estimator on a random sample of each view.

        Args:
            profiles: `(n, PROFILE_ROWS, PROFILE_COLUMNS)`.
            views: `(n,)` consecutive view indices from 0.
            is_degraded: `(n,)` mask of the augmented samples.

        Returns:
            The fitted estimator.
        """
        view_count = views.max() + 1
        random_ranks = np.random.default_rng(0).random(len(views)) * np.bincount(views)[views]
        quota = max(_MAX_SAMPLES / view_count, _MIN_SAMPLES_PER_VIEW)
        indices = np.flatnonzero(random_ranks <= quota)
        profiles = profiles[indices]
        views = views[indices]
        features = _compute_view_features(profiles)
        mirrored_features = _compute_view_features(mirror_histograms(profiles))
        view_means = compute_class_means(features, views)
        return cls(
            logit_weights=_fit_view_classifier(
                np.vstack([features, mirrored_features]),
                np.concatenate([views, views + view_count]),
            ),
            degradation_weights=_fit_degradation_axis(features, is_degraded[indices]),
            view_basis=_compute_view_basis(view_means),
            view_similarity=_compute_view_similarity(view_means),
        )

    def estimate_views(self, profiles: np.ndarray) -> ViewEstimate:
        """Estimates the conditions of `n` profiles, assuming that they are not mirrored."""
        features = _compute_view_features(profiles)
        logits = np.split(_apply_affine(features, self.logit_weights), 2, axis=1)[0]
        degradation = np.clip(_apply_affine(features, self.degradation_weights), 0, 1)
        return ViewEstimate(_apply_softmax(logits), degradation)

    def estimate_mirror_probability(self, profiles: np.ndarray) -> np.ndarray:
        """Returns the `(n,)` probabilities of being mirrored. They are near 0.5 if symmetric."""
        logits = _apply_affine(_compute_view_features(profiles), self.logit_weights)
        logits = logits.reshape(len(profiles), 2, -1)
        logits[:, 0] += _DIRECTION_LOG_ODDS
        probabilities = _apply_softmax(logits.reshape(len(profiles), -1)).reshape(logits.shape)
        return np.asarray(probabilities[:, 1].sum(axis=1))


def _compute_view_features(profiles: np.ndarray) -> np.ndarray:
    """Pools profiles coarsely, which preserves the view and removes most of the identity."""
    if len(profiles) > _CHUNK_SIZE:
        chunks = np.array_split(profiles, -(-len(profiles) // _CHUNK_SIZE))
        return np.vstack([_compute_view_features(chunk) for chunk in chunks])
    features = []
    for name in _VIEW_CUES:
        histograms = np.square(profiles[:, :, CUE_COLUMNS[name]], dtype=np.float32)
        bands = histograms.reshape(len(profiles), _BAND_COUNT, PROFILE_ROWS // _BAND_COUNT, -1)
        features.append(normalize_l2(np.sqrt(bands.sum(axis=2))).reshape(len(profiles), -1))
    return np.hstack(features)


def _fit_view_classifier(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Fits nearest-mean logits after LDA, with a temperature set by the spacing of the means."""
    lda = LDA(shrinkage=_SHRINKAGE).fit(features, classes)
    means = compute_class_means(lda.transform(features), classes)
    nearest_distances = np.sort(np.square(means[:, None] - means).sum(axis=2), axis=1)[:, 1]
    weights = 2 * lda.projection_ @ means.T
    biases = -lda.mean_ @ weights - np.square(means).sum(axis=1)
    temperature = max(float(np.median(nearest_distances)), 1.0)
    return np.asarray(np.vstack([weights, biases]) * _NEIGHBOUR_LOG_ODDS / temperature)


def _fit_degradation_axis(features: np.ndarray, is_degraded: np.ndarray) -> np.ndarray:
    """Fits an affine function that is 0 at the clean mean and 1 at the degraded mean."""
    if is_degraded.all() or not is_degraded.any():
        return np.zeros((features.shape[1] + 1, 1), np.float32)
    axis = LDA(shrinkage=_SHRINKAGE).fit(features, is_degraded).projection_
    clean_mean, degraded_mean = compute_class_means(features @ axis, is_degraded.astype(int))
    return np.asarray(np.vstack([axis, -clean_mean]) / (degraded_mean - clean_mean))


def _compute_view_basis(view_means: np.ndarray) -> np.ndarray:
    """Returns the principal components of the views' means, and one component for degradation."""
    view_count = len(view_means)
    rank = min(_MAX_VIEW_COMPONENTS, view_count - 1)
    axes = np.linalg.svd(view_means - view_means.mean(axis=0), full_matrices=False)[0][:, :rank]
    basis = np.zeros((view_count + 1, rank + 1), np.float32)
    basis[:-1, :-1] = axes * np.sqrt(view_count / 2) * _COMPONENT_DECAY ** np.arange(1, rank + 1)
    basis[-1, -1] = _DEGRADATION_SCALE
    return basis


def _compute_view_similarity(view_means: np.ndarray) -> np.ndarray:
    squared_distances = np.square(view_means[:, None] - view_means).sum(axis=2)
    return np.asarray(np.exp(-squared_distances / _VIEW_KERNEL_WIDTH**2))


def _apply_affine(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(features @ weights[:-1] + weights[-1])


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Replaces `scipy.special.softmax`, whose import would slow down every `identify` command."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))
