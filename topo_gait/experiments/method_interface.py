"""Runs any scikit-learn estimator of walks as a method: fits it, enrols a gallery, and scores."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags

from reid_core.errors import InputError, require
from topo_gait.errors import UnusableWalk
from topo_gait.experiments.estimator_steps import (
    FeatureFlattener,
    MatcherClassifier,
    SequenceFeature,
)
from topo_gait.experiments.features import WALKS_KEY, WalkTable
from topo_gait.experiments.lazy_walks import LazyWalks, stack_samples
from topo_gait.recognition.matching import (
    NearestMeanMatcher,
    compute_cosine_distances,
    compute_squared_distances,
)

_SCORE_METHODS = ("decision_function", "predict_proba", "predict")  # In order of preference.


class Method(NamedTuple):
    """One row of the result tables: a pipeline, split where its fitted steps start."""

    name: str
    stateless_steps: list[Any]  # They run once per walk.
    fitted_steps: list[Any]  # They are cloned for each split. The last is a classifier.

    @classmethod
    def from_estimator(cls, name: str, estimator: Any) -> Self:
        """Validates `estimator`. A transformer's output is matched to class means by cosine."""
        with describe_errors(name):
            steps = list(_iter_steps(estimator))
            require(steps, "the pipeline has no steps")
            for step in steps:
                _check_step(step, is_last=step is steps[-1])
        stateless_count = 0
        for step in steps[:-1] if _is_classifier(steps[-1]) else steps:
            tags = _get_tags(step)
            if not tags or tags.requires_fit:
                break
            stateless_count += 1
        if not _is_classifier(steps[-1]):
            matcher = NearestMeanMatcher(_compute_default_distances)
            steps += [FeatureFlattener(), MatcherClassifier(matcher)]
        return cls(name, steps[:stateless_count], steps[stateless_count:])

    @property
    def sequence_feature(self) -> SequenceFeature | None:
        """The stateless step, if it is a built-in feature."""
        match self.stateless_steps:
            case [SequenceFeature() as feature]:
                return feature
        return None

    @property
    def feature_key(self) -> str:
        """The key in `WalkTable.features` of the first fitted step's input."""
        if feature := self.sequence_feature:
            return feature.key
        return f"method {self.name}" if self.stateless_steps else WALKS_KEY


class FittedMethod(NamedTuple):
    """A method whose transformers, and whose classifier if it can `enrol`, have been fitted."""

    method: Method
    transformers: list[Any]
    classifier: Any

    @property
    def can_enrol(self) -> bool:
        return hasattr(self.classifier, "enrol")

    def transform_walks(self, walks: WalkTable, rows: np.ndarray) -> Any:
        """Returns the classifier's input for the walks that the mask or indices `rows` select."""
        with describe_errors(self.method.name):
            samples = _select_samples(self.method, walks, rows)
            for step in self.transformers:
                samples = _transform_samples(step, samples)
            return samples

    def score_probes(self, gallery: Any, classes: np.ndarray, probes: Any) -> np.ndarray:
        """Enrols a gallery, and scores probes against it.

        Args:
            gallery: From `transform_walks`.
            classes: The gallery's labels, which are consecutive indices from 0.
            probes: From `transform_walks`.

        Returns:
            `(probes, classes)` scores, which are higher for closer matches.
        """
        class_count = classes.max() + 1
        with describe_errors(self.method.name):
            if self.can_enrol:
                self.classifier.enrol(gallery, classes)
                scores = self.classifier.decision_function(probes)
                return _validate_scores(scores, _count_rows(probes), class_count)
            classifier = clone(self.classifier, safe=False)
            classifier.fit(gallery, classes)
            return _score_with_classifier(classifier, probes, class_count)


def fit_method(method: Method, walks: WalkTable, is_training: np.ndarray) -> FittedMethod:
    """Fits clones of the method's steps. A step gets the views if its `fit` has `views`."""
    people, classes = np.unique(walks.person[is_training], return_inverse=True)
    require(len(people) >= 2, f"the training split needs at least 2 people, got {len(people)}")
    *transformers, classifier = clone(method.fitted_steps, safe=False)
    fitted = FittedMethod(method, transformers, classifier)

    def get_fit_options(step: Any) -> dict[str, np.ndarray]:
        accepts_views = "views" in inspect.signature(step.fit).parameters
        return {"views": walks.view[is_training]} if accepts_views else {}

    with describe_errors(method.name):
        samples = _select_samples(method, walks, is_training)
        for step in transformers:
            if hasattr(step, "fit_transform") and not isinstance(samples, LazyWalks):
                samples = step.fit_transform(samples, classes, **get_fit_options(step))
            else:
                step.fit(samples, classes, **get_fit_options(step))
                samples = _transform_samples(step, samples)
            _check_row_count(step, samples, len(classes))
        if fitted.can_enrol:
            classifier.fit(samples, classes, **get_fit_options(classifier))
    return fitted


@contextlib.contextmanager
def describe_errors(method_name: str) -> Iterator[None]:
    """Adds the method's name to an error. An error in your own code keeps its traceback."""
    try:
        yield
    except InputError as error:
        raise error.add_prefix(f"method {method_name}: ") from error
    except Exception as error:
        error.add_note(f"In method {method_name}, whose input is a list of (t, h, w) mask arrays.")
        raise


def _compute_default_distances(probes: np.ndarray, templates: np.ndarray) -> Any:
    """The cosine of one-dimensional features is only their sign, so they use the distance."""
    is_scalar = probes.shape[1] == 1
    return (compute_squared_distances if is_scalar else compute_cosine_distances)(probes, templates)


def _iter_steps(estimator: Any) -> Iterator[Any]:
    if type(estimator) is Pipeline:
        for _, step in estimator.steps:
            if step not in (None, "passthrough"):
                yield from _iter_steps(step)
    else:
        yield estimator


def _get_tags(step: Any) -> Tags | None:
    return get_tags(step) if hasattr(step, "__sklearn_tags__") else None


def _is_classifier(step: Any) -> bool:
    """A regressor's or a clusterer's `predict` does not return labels."""
    tags = _get_tags(step)
    is_other_type = tags is not None and tags.estimator_type not in (None, "classifier")
    return not is_other_type and any(hasattr(step, name) for name in _SCORE_METHODS)


def _check_step(step: Any, is_last: bool) -> None:
    if isinstance(step, type):
        raise InputError(f"expected an instance, such as {step.__name__}(), got the class")
    require(
        hasattr(step, "fit") or not callable(step),
        "expected an estimator, got a function. Wrap a function from a list of walks to their "
        "features in sklearn.preprocessing.FunctionTransformer",
    )
    name = type(step).__name__
    require(hasattr(step, "fit"), f"expected an estimator, but {name} has no fit method")
    try:
        inspect.signature(step.fit).bind_partial("walks", "labels")
    except TypeError:
        raise InputError(f"{name}.fit must accept the samples and their labels") from None
    if is_last and hasattr(step, "enrol"):
        require(hasattr(step, "decision_function"), f"{name} has enrol, but no decision_function")
    if not hasattr(step, "transform"):
        require(is_last, f"{name} has no transform method, so it must be the last step")
        require(
            _is_classifier(step),
            f"{name} must have transform, or be a classifier with {', '.join(_SCORE_METHODS[:-1])} "
            "or predict",
        )


def _select_samples(method: Method, walks: WalkTable, rows: np.ndarray) -> Any:
    """Returns a copy, which a step may modify in place."""
    samples = walks.features[method.feature_key][rows]
    is_ragged = isinstance(samples, np.ndarray) and samples.dtype == object
    return copy.deepcopy(list(samples)) if is_ragged else samples


def _transform_samples(step: Any, samples: Any) -> Any:
    if not isinstance(samples, LazyWalks):
        transformed = step.transform(samples)
        _check_row_count(step, transformed, _count_rows(samples))
        return transformed
    outputs = []
    for output in samples.transform_each([step]):
        if isinstance(output, UnusableWalk):
            raise output
        outputs.append(output)
    stacked = stack_samples(outputs)
    return outputs if stacked.dtype == object else stacked


def _count_rows(samples: Any) -> int:
    """A sparse matrix has no `len`, and a ragged list no `shape`."""
    shape = getattr(samples, "shape", None)
    return int(shape[0]) if shape else len(samples) if isinstance(samples, Sized) else 0


def _check_row_count(step: Any, samples: Any, expected_count: int) -> None:
    require(
        _count_rows(samples) == expected_count,
        f"{type(step).__name__}.transform must return one row for each of {expected_count} walks, "
        f"got {_count_rows(samples)}",
    )


def _score_with_classifier(classifier: Any, probes: Any, class_count: int) -> np.ndarray:
    """Ranks the label of `predict` first: it can differ from the top score, or break a tie."""
    probe_count = _count_rows(probes)
    score_method = next(name for name in _SCORE_METHODS if hasattr(classifier, name))
    scores = np.zeros((probe_count, class_count))
    if score_method != "predict":
        # A classifier may have skipped all walks of a person.
        columns = getattr(classifier, "classes_", np.arange(class_count))
        columns = _validate_labels(columns, len(columns), class_count, "classes_")
        output = getattr(classifier, score_method)(probes)
        scores[:] = -np.inf
        scores[:, columns] = _validate_scores(output, probe_count, len(columns))
    if hasattr(classifier, "predict"):
        labels = _validate_labels(classifier.predict(probes), probe_count, class_count, "predict")
        scores[np.arange(probe_count), labels] = np.nextafter(scores.max(axis=1), np.inf)
    return scores


def _validate_labels(labels: Any, count: int, class_count: int, name: str) -> np.ndarray:
    array = np.asarray(labels)
    require(
        array.shape == (count,) and np.isin(array, np.arange(class_count)).all(),
        f"{name} must give {count} of the labels that fit received, from 0 to {class_count - 1}; "
        f"got the shape {array.shape}, starting with {array.ravel()[:3].tolist()}",
    )
    return array.astype(int)


def _validate_scores(output: Any, probe_count: int, class_count: int) -> np.ndarray:
    scores = np.asarray(output, float)
    if scores.ndim == 1 and class_count == 2:  # scikit-learn's convention for two classes.
        scores = np.stack([-scores, scores], axis=1)
    require(
        scores.shape == (probe_count, class_count),
        f"the scores must have the shape (probes, classes) = {(probe_count, class_count)}, got "
        f"{scores.shape}",
    )
    require((scores < np.inf).all(), "the scores must not contain NaN or +infinity")
    return scores
