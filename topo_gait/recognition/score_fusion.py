"""The recogniser's matcher: one LDA per descriptor part, and a weighted sum of their scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from topo_gait.arrays import compute_class_means, normalize_l2
from topo_gait.lda import LDA
from topo_gait.recognition.descriptor_layout import PART_WEIGHTS, get_part_columns, merge_halves

DEFAULT_SHRINKAGE = 0.7
_MAX_DISCRIMINANTS = 128  # Per part.
_MAX_TRAINING_PEOPLE = 1000  # A larger gallery is subsampled evenly to fit the LDAs.


class PartProjection(NamedTuple):
    """The LDA of one descriptor part."""

    mean: np.ndarray  # (d,).
    projection: np.ndarray  # (d, k).
    outlier_penalty: np.ndarray  # (1,): the weight of the squared distance from `mean` in the norm.

    def embed_part(self, x: np.ndarray) -> np.ndarray:
        """Maps `(n, d)` vectors to `(n, k)` embeddings with norm up to 1, and less for outliers.

        A small gallery spans so few directions that, at unit norm, any impostor would be aligned
        with one of its people.
        """
        centred = x - self.mean
        projected = centred @ self.projection
        squared_norm = (projected**2).sum(axis=1) + self.outlier_penalty * (centred**2).sum(axis=1)
        return np.asarray(projected / np.sqrt(squared_norm + 1e-12)[:, None])


@dataclass(frozen=True)
class FusionMatcher:
    """A `Matcher` for `(n, 2, d)` descriptors, with scores from 0 to 1.

    Each part contributes its squared, non-negative cosine similarity. A part that is hidden by a
    coat or a bag therefore contributes almost nothing, instead of a penalty.
    """

    weights: dict[str, float] = field(default_factory=PART_WEIGHTS.copy)  # By part.
    shrinkage: float = DEFAULT_SHRINKAGE
    projections: dict[str, PartProjection] = field(default_factory=dict, compare=False)

    def fit(self, features: np.ndarray, classes: np.ndarray) -> Self:
        is_sampled = classes % (classes.max() // _MAX_TRAINING_PEOPLE + 1) == 0
        halves = features[is_sampled]
        walks = merge_halves(halves)
        projections = {}
        for part in self.weights:
            columns = get_part_columns(part)
            projections[part] = _fit_part_projection(
                walks[:, columns], halves[:, :, columns], classes[is_sampled], self.shrinkage
            )
        return replace(self, projections=projections)

    def compute_templates(self, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        parts = self._embed_parts(merge_halves(features))
        return np.hstack([normalize_l2(compute_class_means(x, classes)) for _, x in parts])

    def compute_scores(self, features: np.ndarray, templates: np.ndarray) -> np.ndarray:
        return self.score_walks(merge_halves(features), templates)

    def score_walks(self, walks: np.ndarray, templates: np.ndarray) -> np.ndarray:
        """Returns the `(n, people)` scores of `(n, d)` descriptors from `merge_halves`."""
        total = np.zeros((len(walks), len(templates)), np.float32)
        start = 0
        for part, embeddings in self._embed_parts(walks):
            cosines = embeddings @ templates[:, start : start + embeddings.shape[1]].T
            total += self.weights[part] * np.maximum(cosines, 0) ** 2
            start += embeddings.shape[1]
        return total / sum(self.weights.values())

    def _embed_parts(self, walks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        for part in self.weights:
            yield part, self.projections[part].embed_part(walks[:, get_part_columns(part)])


def _fit_part_projection(
    walks: np.ndarray, halves: np.ndarray, classes: np.ndarray, shrinkage: float
) -> PartProjection:
    if (walks == walks[0]).all():  # The part is constant, so it must score 0.
        zero_projection = np.zeros((walks.shape[1], 1), np.float32)
        return PartProjection(walks[0].copy(), zero_projection, np.ones(1, np.float32))
    deviation = np.subtract(halves[:, 0], halves[:, 1], dtype=np.float32) / 2
    samples = np.vstack([walks + deviation, walks - deviation])
    lda = LDA(shrinkage=shrinkage).fit(samples, np.tile(classes, 2))
    projection = np.ascontiguousarray(lda.projection_[:, :_MAX_DISCRIMINANTS])
    mean_gain = (projection**2).sum(axis=0).mean(keepdims=True)
    relative_penalty = min(0.1, 0.5 / len(np.unique(classes)))
    return PartProjection(lda.mean_, projection, mean_gain * relative_penalty)
