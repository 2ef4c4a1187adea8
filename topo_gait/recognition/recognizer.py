"""`Recognizer`, the recommended method, as a scikit-learn classifier of walks."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from reid_core.errors import require
from reid_core.text import fold_name
from reid_core.threads import map_in_threads
from topo_gait.cross_view.encoder import Encoder
from topo_gait.cross_view.metric import ViewMetric
from topo_gait.data.walks import Walk, load_frames
from topo_gait.errors import UnusableWalk
from topo_gait.estimators import Estimator
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.recognition.descriptors import GaitFeatures
from topo_gait.recognition.enrolment import Enrolment
from topo_gait.recognition.gallery_file import read_enrolment, read_ranker, write_gallery
from topo_gait.recognition.ranking import Identification, Label, Ranker
from topo_gait.recognition.score_fusion import DEFAULT_SHRINKAGE
from topo_gait.settings import DEFAULT_FALSE_MATCH_RATE


@dataclass(eq=False)
class Recognizer(Estimator):
    """Identifies enrolled people by their gait. One walk per person is enough.

    A walk is a `(t, h, w)` array of masks, or a path that `read_walk` accepts. After `add` or
    `remove`, the gallery is refitted in closed form when it is next used.

    Args:
        shrinkage: The shrinkage of each body part's `LDA`. The false-match rates were measured at
            the default.
        metric: A fitted `ViewMetric` or its file, for cross-view recognition. Without one, a
            person is recognised only from the views in which they are enrolled.

    >>> from topo_gait import generate_walk
    >>> recognizer = Recognizer().fit([generate_walk(0), generate_walk(1)], ["Ana", "Bo"])
    >>> recognizer.identify(generate_walk(1, take=1)).label
    'Bo'
    >>> recognizer.identify(generate_walk(25)).label is None
    True
    """

    shrinkage: float = DEFAULT_SHRINKAGE
    metric: ViewMetric | str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._set_gallery(Enrolment())

    @property
    def people(self) -> list[Label]:
        """The enrolled labels, in the order of enrolment."""
        return self._enrolment.people

    @property
    def classes_(self) -> np.ndarray:
        """The enrolled labels, sorted as scikit-learn expects."""
        return np.unique(self.people)

    def fit(self, walks: Iterable[Walk], labels: Iterable[Label]) -> Self:
        """Replaces the gallery. Unusable walks are skipped with a warning.

        Args:
            walks: The walks to enrol, of at least two people.
            labels: A string or integer for each walk.

        Returns:
            This recognizer.
        """
        enrolment = _enrol_walks(Enrolment().attach_encoder(self._load_encoder()), walks, labels)
        return self._set_gallery(enrolment, enrolment.fit_ranker(self.shrinkage))

    def add(self, walks: Iterable[Walk], labels: Iterable[Label]) -> Self:
        """Enrols more walks, of new or enrolled people, as `fit` does. Returns this recognizer."""
        enrolment = self._enrolment.attach_encoder(self._load_encoder())
        return self._set_gallery(_enrol_walks(enrolment, walks, labels))

    def remove(self, label: Label) -> Self:
        """Deletes a person's walks and everything fitted on them. Returns this recognizer."""
        return self._set_gallery(self._enrolment.remove_person(label))

    def predict(self, walks: Iterable[Walk]) -> np.ndarray:
        """Returns the `(n,)` closest enrolled labels, with no threshold (closed-set)."""
        ranker = self._get_ranker()
        results = [
            ranker.identify_walks([probe], top=1)[0] for probe in _extract_probes(walks, ranker)
        ]
        return np.array([result.candidates[0][0] for result in results])

    def decision_function(self, walks: Iterable[Walk]) -> np.ndarray:
        """Scores each walk against every enrolled person, for `top_k_accuracy_score`.

        Args:
            walks: `n` probes.

        Returns:
            `(n, people)` scores in the order of `classes_`, highest for the label of `predict`.
            With a metric, the scale depends on the matcher that scored the row. For two people,
            as in scikit-learn, it is the `(n,)` score of the second minus that of the first.
        """
        ranker = self._get_ranker()
        rows = [ranker.score_people(probe) for probe in _extract_probes(walks, ranker)]
        scores = np.reshape(rows, (len(rows), len(self.people)))[:, np.argsort(self.people)]
        return scores[:, 1] - scores[:, 0] if len(self.people) == 2 else scores

    def score(self, walks: Iterable[Walk], labels: Iterable[Label]) -> float:
        """Returns the rank-1 accuracy of `predict`, from 0 to 1."""
        pairs = zip(self.predict(walks), labels, strict=True)
        return float(np.mean([fold_name(actual) == fold_name(label) for actual, label in pairs]))

    def identify(
        self, walk: Walk, top: int = 5, false_match_rate: float = DEFAULT_FALSE_MATCH_RATE
    ) -> Identification:
        """Performs open-set identification.

        Args:
            walk: The probe.
            top: The maximum number of candidates.
            false_match_rate: The fraction of impostors' walks that may be accepted (the false
                positive identification rate, FPIR), from 0.001 to 0.5.

        Returns:
            The candidates, and the top one's label if its score reaches the threshold.
        """
        ranker = self._get_ranker()
        features = ranker.extract_features(preprocess_walk(load_frames(walk)))
        return ranker.identify_walks([features], top, false_match_rate)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a gallery file, for `load` and `topo-gait identify`."""
        ranker = self._get_ranker() if len(self.people) >= 2 else None
        write_gallery(Path(path), self._enrolment, self.shrinkage, ranker)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a gallery file, including its view metric."""
        enrolment, shrinkage = read_enrolment(Path(path))
        metric = ViewMetric.of(enrolment.encoder) if enrolment.encoder else None
        ranker = read_ranker(Path(path), enrolment) if len(enrolment.people) >= 2 else None
        return cls(shrinkage, metric)._set_gallery(enrolment, ranker)

    def __sklearn_clone__(self) -> Self:
        # The default implementation would replace `metric` with an unfitted clone.
        return type(self)(**self.get_params())

    def __sklearn_is_fitted__(self) -> bool:
        return len(self.people) >= 2

    def _set_gallery(self, enrolment: Enrolment, ranker: Ranker | None = None) -> Self:
        self._enrolment = enrolment
        self._ranker = ranker
        return self

    def _load_encoder(self) -> Encoder | None:
        if isinstance(self.metric, str | os.PathLike):
            return ViewMetric.load(self.metric).fitted()
        return self.metric.fitted() if self.metric else None

    def _get_ranker(self) -> Ranker:
        if self._ranker is None:
            self._ranker = self._enrolment.fit_ranker(self.shrinkage)
        return self._ranker


def _try_extract_features(
    walks: Iterable[Walk], extract_features: Callable[[SilhouetteSequence], GaitFeatures]
) -> Iterator[GaitFeatures | UnusableWalk]:
    """Yields each walk's features, or the exception that it raised, in order."""

    def process_walk(walk: Walk) -> GaitFeatures | UnusableWalk:
        try:
            return extract_features(preprocess_walk(load_frames(walk)))
        except UnusableWalk as error:
            return error

    return map_in_threads(process_walk, walks)


def _extract_probes(walks: Iterable[Walk], ranker: Ranker) -> Iterator[GaitFeatures]:
    """Yields each walk's features. Raises `UnusableWalk` with the index of an unusable one."""
    for index, features in enumerate(_try_extract_features(walks, ranker.extract_features)):
        if isinstance(features, UnusableWalk):
            raise features.add_prefix(f"walk {index}: ")
        yield features


def _enrol_walks(enrolment: Enrolment, walks: Iterable[Walk], labels: Iterable[Label]) -> Enrolment:
    walks = list(walks)
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    require(
        len(walks) == len(labels),
        f"walks and labels must have equal lengths, got {len(walks)} and {len(labels)}",
    )
    for label in labels:
        require(isinstance(label, Label), f"labels must be strings or integers, got {label!r}")
    usable_features = []
    usable_labels = []
    for index, result in enumerate(_try_extract_features(walks, enrolment.extract_features)):
        if isinstance(result, GaitFeatures) and not result.rejection_reason:
            usable_features.append(result)
            usable_labels.append(labels[index])
        else:
            reason = result.rejection_reason if isinstance(result, GaitFeatures) else result
            warnings.warn(f"skipped walk {index} of {labels[index]!r}: {reason}", stacklevel=3)
    return enrolment.add_walks(usable_features, usable_labels)
