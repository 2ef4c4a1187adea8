"""The scikit-learn steps from which the built-in methods are assembled."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reid_core.errors import InputError, require
from topo_gait.data.walks import Walk, load_frames
from topo_gait.estimators import Estimator
from topo_gait.experiments.features import FeatureExtractor
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.matching import Matcher


@dataclass(eq=False)
class SequenceFeature(Estimator):
    """A stateless transformer of preprocessed walks, so that a run preprocesses each only once.

    Args:
        key: The tensor's name in the cache. It includes every setting that affects the feature.
        extractor: Computes one walk's feature. It is `None` for the authors' stored signatures.
    """

    key: str
    extractor: FeatureExtractor | None

    def fit(self, walks: Iterable[Walk], y: object = None) -> Self:
        return self

    def transform(self, walks: Iterable[Walk]) -> np.ndarray:
        if self.extractor is None:
            raise InputError(f"the feature {self.key} is read from a file, and cannot be computed")
        return np.stack([self.extractor(preprocess_walk(load_frames(walk))) for walk in walks])

    def _is_stateless(self) -> bool:
        return True


@dataclass(eq=False)
class FeatureFlattener(Estimator):
    """Converts a pipeline's output to a finite `(n, d)` matrix, for the default matcher."""

    def fit(self, features: Any, y: object = None) -> Self:
        return self

    def transform(self, features: Any) -> np.ndarray:
        try:
            array = np.asarray(features.toarray() if hasattr(features, "toarray") else features)
            matrix = array.astype(np.result_type(array, np.float32)).reshape(len(array), -1)
        except (TypeError, ValueError) as error:
            raise InputError(
                "the last transformer must return a numeric array of the same shape for every "
                "walk: pool over time, or vectorise barcodes with PersistenceImage"
            ) from error
        invalid_count = (~np.isfinite(matrix.astype(float))).any(axis=1).sum()
        require(
            not invalid_count,
            f"the features of {invalid_count} of {len(matrix)} walks contain NaN or infinity",
        )
        require(matrix.shape[1], "the last transformer returned 0 features per walk")
        return matrix


@dataclass(eq=False)
class MatcherClassifier(Estimator):
    """A classifier whose metric is fitted on some people, and which can then enrol others.

    Labels are consecutive indices from 0.
    """

    matcher: Matcher

    def __post_init__(self) -> None:
        self.matcher_ = self.matcher  # It may need no fit.

    def fit(self, features: np.ndarray, classes: np.ndarray) -> Self:
        self.matcher_ = self.matcher.fit(features, classes)
        return self

    def enrol(self, features: np.ndarray, classes: np.ndarray) -> Self:
        """Replaces the gallery, and keeps the metric."""
        self.templates_ = self.matcher_.compute_templates(features, classes)
        return self

    def decision_function(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.matcher_.compute_scores(features, self.templates_))

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.matcher)  # It is immutable, and a view metric is too large to copy.
