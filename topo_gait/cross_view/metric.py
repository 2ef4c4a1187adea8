"""`ViewMetric`, the public estimator for cross-view gait recognition."""

import itertools
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Self

import numpy as np

from reid_core.errors import require
from reid_core.threads import map_in_threads
from topo_gait.cross_view.encoder import Encoder
from topo_gait.cross_view.fitting import (
    WalkFeatures,
    check_training_labels,
    extract_training_features,
    fit_encoder,
)
from topo_gait.cross_view.metric_file import read_metric, write_metric
from topo_gait.data.layout import Record
from topo_gait.data.parallel_loading import map_walks
from topo_gait.data.sources import WalkSource
from topo_gait.data.walks import Walk, load_frames
from topo_gait.errors import UnusableWalk
from topo_gait.estimators import Estimator
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence


@dataclass(eq=False)
class ViewMetric(Estimator):
    """A view-invariant gait metric, with which a `Recognizer` identifies people from any view.

    It is fitted once, in closed form. The training people need not be those who are enrolled later.
    It stores projections and per-view means, and no names or individual walks.

    Args:
        shrinkage: The ridge on each LDA's within-class covariance, as a fraction of its mean
            variance.
        seed: The seed of the mask augmentation and of the randomised PCAs.

    Attributes:
        encoder_: The fitted parameters. Its `views` are the training views' names, and its
            `held_out.rank_one` is the cross-validated cross-view rank-1 accuracy.

    >>> from topo_gait import generate_walk
    >>> people, views = zip(*[(person, view) for person in range(6) for view in (45, 90)])
    >>> walks = [generate_walk(p, view=v, strides=1) for p, v in zip(people, views)]
    >>> metric = ViewMetric().fit(walks, people, views)
    >>> metric.similarity(walks[:1], walks).shape
    (1, 12)
    """

    shrinkage: float = 0.05
    seed: int = 0

    def fit(
        self, walks: Iterable[Walk], people: Iterable[Hashable], views: Iterable[Hashable]
    ) -> Self:
        """Fits the metric. Unusable walks are skipped with a warning.

        Args:
            walks: `(t, h, w)` masks, or paths that `read_walk` accepts.
            people: Each walk's person. At least 6 people must have two views or more, and 30 are
                recommended.
            views: Each walk's view, as an angle or any other name.

        Returns:
            This metric.
        """
        walks = list(walks)
        people = list(people)
        views = list(views)
        require(
            len(walks) == len(people) == len(views),
            f"walks, people and views must have equal lengths, got {len(walks)}, {len(people)} "
            f"and {len(views)}",
        )

        def extract_features(index: int) -> list[WalkFeatures]:
            try:
                sequence = preprocess_walk(load_frames(walks[index]))
                return extract_training_features(index, sequence, len(walks), self.seed)
            except UnusableWalk as error:
                warnings.warn(f"skipped walk {index} of {people[index]!r}: {error}", stacklevel=1)
                return []

        return self._fit_features(
            map_in_threads(extract_features, range(len(walks))), people, views
        )

    def fit_records(self, records: Sequence[Record]) -> Self:
        """Fits the metric on a dataset's `records`, as `topo-gait fit` does, and returns it."""
        index_by_source = {record.source: index for index, record in enumerate(records)}

        def extract_features(
            source: WalkSource, sequence: SilhouetteSequence
        ) -> list[WalkFeatures]:
            index = index_by_source[source]
            return extract_training_features(index, sequence, len(records), self.seed)

        return self._fit_features(
            (features for _, features in map_walks(index_by_source, extract_features)),
            [record.person for record in records],
            [record.view for record in records],
        )

    def similarity(self, walks: Iterable[Walk], others: Iterable[Walk]) -> np.ndarray:
        """Compares walks from any views.

        Args:
            walks: `n` walks, each as masks or a path.
            others: `m` walks, likewise.

        Returns:
            `(n, m)` similarities from -1 to 1. They are normalised against the training people,
            so the similarity of a walk to itself can be below 1.
        """
        encoder = self.fitted()

        def embed_walk(walk: Walk) -> np.ndarray:
            return encoder.embed_walk(preprocess_walk(load_frames(walk)))[0, :]

        probes = np.stack([*map_in_threads(embed_walk, walks)])
        gallery = np.stack([*map_in_threads(embed_walk, others)])
        return encoder.compute_similarity(probes, gallery)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a metric file, for `load` and `topo-gait enrol --metric`."""
        write_metric(Path(path), self.fitted())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a metric file."""
        return cls.of(read_metric(Path(path)))

    @classmethod
    def of(cls, encoder: Encoder) -> Self:
        """Creates a fitted metric from another metric's `encoder_`."""
        metric = cls()
        metric.encoder_ = encoder
        return metric

    def fitted(self) -> Encoder:
        """Returns `encoder_`. Raises `InputError` if the metric is not fitted."""
        require(hasattr(self, "encoder_"), "this ViewMetric is not fitted yet: call fit first")
        return self.encoder_

    def _fit_features(
        self,
        features: Iterator[list[WalkFeatures]],
        people: Sequence[Hashable],
        views: Sequence[Hashable],
    ) -> Self:
        # `features` is lazy, so these checks run before any walk is read.
        require(self.shrinkage > 0, f"shrinkage must be positive, got {self.shrinkage}")
        require(
            isinstance(self.seed, Integral) and self.seed >= 0,
            f"seed must be a non-negative integer, got {self.seed!r}",
        )
        check_training_labels(people, views)
        samples = itertools.chain.from_iterable(features)
        self.encoder_: Encoder = fit_encoder(samples, people, views, self.shrinkage, self.seed)
        return self
