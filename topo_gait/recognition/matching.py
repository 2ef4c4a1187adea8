"""Nearest-class-mean matching, on NumPy or JAX arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from topo_gait.arrays import (
    Array,
    compute_class_means,
    get_array_namespace,
    multiply_matrices,
    normalize_l2,
)
from topo_gait.lda import LDA


class Matcher(Protocol):
    """Scores features against one template per person. `classes` are consecutive indices from 0."""

    def fit(self, features: Array, classes: np.ndarray) -> Self:
        """Returns a fitted copy of this matcher."""

    def compute_templates(self, features: Array, classes: np.ndarray) -> Array:
        """Returns one template per class."""

    def compute_scores(self, features: Array, templates: Array) -> Array:
        """Returns `(n, templates)` scores, which are higher for closer matches."""


def compute_angular_distances(probes: Array, templates: Array) -> Array:
    """Sums the angles between corresponding rows of signatures.

    Args:
        probes: `(n, rows, d)` signatures, or `(n, d)` vectors, which count as one row.
        templates: `(m, rows, d)` or `(m, d)`.

    Returns:
        `(n, m)` distances in radians.
    """
    xp = get_array_namespace(probes)
    row_cosines = _compute_row_cosines(probes, templates)
    return sum(xp.arccos(xp.clip(cosines, -1, 1)) for cosines in row_cosines)


def compute_cosine_distances(probes: Array, templates: Array) -> Array:
    """Sums `1 - cosine` over the rows. The shapes are those of `compute_angular_distances`."""
    return sum(1 - cosines for cosines in _compute_row_cosines(probes, templates))


def compute_squared_distances(probes: Array, templates: Array) -> Array:
    """Returns the `(n, m)` squared Euclidean distances of `(n, d)` and `(m, d)` vectors."""
    squared_norms = (probes**2).sum(axis=1)[:, None] + (templates**2).sum(axis=1)
    return squared_norms - 2 * multiply_matrices(probes, templates.T)


@dataclass(frozen=True)
class NearestMeanMatcher:
    """The paper's `Matcher`: the distance to each person's mean, optionally after LDA."""

    distance: Callable[[Array, Array], Array]
    lda: LDA | None = None

    def fit(self, features: Array, classes: np.ndarray) -> Self:
        if self.lda is None:
            return self
        return replace(self, lda=replace(self.lda).fit(_flatten_samples(features), classes))

    def compute_templates(self, features: Array, classes: np.ndarray) -> Array:
        projected = self._project_features(features)
        means = compute_class_means(_flatten_samples(projected), classes)
        return means.reshape(-1, *projected.shape[1:])

    def compute_scores(self, features: Array, templates: Array) -> Array:
        return -self.distance(self._project_features(features), templates)

    def _project_features(self, features: Array) -> Array:
        return features if self.lda is None else self.lda.transform(_flatten_samples(features))


def _compute_row_cosines(probes: Array, templates: Array) -> list[Array]:
    probes = normalize_l2(probes.reshape(len(probes), -1, probes.shape[-1]))
    templates = normalize_l2(templates.reshape(len(templates), -1, templates.shape[-1]))
    rows = range(probes.shape[1])
    return [multiply_matrices(probes[:, row], templates[:, row].T) for row in rows]


def _flatten_samples(features: Array) -> Array:
    return features.reshape(len(features), -1)
