import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import DBSCAN
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.random_projection import GaussianRandomProjection

from topo_gait import (
    LDA,
    BarcodeTransformer,
    InputError,
    SignatureTransformer,
    UnusableWalk,
    check_experiment,
    default_config,
    plug_in,
    run_experiment,
)
from topo_gait.data.layout import find_records
from topo_gait.data.sources import read_source
from topo_gait.experiments import lazy_walks, methods
from topo_gait.experiments.cache import hash_contents
from topo_gait.experiments.plugins import resolve_config
from topo_gait.reports import html

PEOPLE = range(6)  # The first four are the development people.
WALK_NAMES = ("nm-01", "nm-02", "nm-05")
TAG_ROWS = slice(0, len(PEOPLE) * 2, 2)


def read_tags(walks):
    """Returns each walk's one-hot person, which `dataset` draws as a pixel in the first frame."""
    return np.array([walk[0, TAG_ROWS, 0] > 0 for walk in walks], float)


class TagPredictor:
    """A classifier with only `predict`, and no scikit-learn base class."""

    def fit(self, walks, labels):
        self.label_by_person = dict(zip(read_tags(walks).argmax(axis=1), labels, strict=True))

    def predict(self, walks):
        return [self.label_by_person[person] for person in read_tags(walks).argmax(axis=1)]


class InconsistentClassifier(TagPredictor):
    """Its scores disagree with `predict`, as those of `NearestCentroid` can."""

    def decision_function(self, walks):
        return -np.eye(len(self.label_by_person))[self.predict(walks)]


class TrainingPeopleMask(TransformerMixin, BaseEstimator):
    """Erases the tags of the people whom `fit` did not see."""

    def fit(self, walks, labels, views):
        assert len(views) == len(labels) == len(walks)
        self.mask_ = read_tags(walks).max(axis=0)
        return self

    def transform(self, walks):
        return read_tags(walks) * self.mask_


class TagMetric(BaseEstimator):
    def fit(self, tags, labels):
        return self

    def enrol(self, tags, labels):
        self.templates_ = np.eye(labels.max() + 1)[labels].T @ tags

    def decision_function(self, tags):
        return tags @ self.templates_.T


class ConstantPredictor(BaseEstimator):
    def __init__(self, output=None):
        self.output = output

    def fit(self, walks, labels):
        return self

    def predict(self, walks):
        return [self.output] * len(walks)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, get_short_walk, save_walks):
    root = tmp_path_factory.mktemp("tagged")
    for person, take, view in np.ndindex(len(PEOPLE), len(WALK_NAMES), 2):
        frames = get_short_walk(person, 90, take)[view:].copy()
        frames[0, 2 * person, 0] = 255
        save_walks(root, {f"01{person}/{WALK_NAMES[take]}/{('090', '108')[view]}": frames})
    return root


@pytest.fixture
def run_methods(dataset, tmp_path, monkeypatch):
    """Runs estimators without the slow baselines and report. All runs share one cache."""
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    legs_baseline = methods._build_baseline_methods()[1:2]
    monkeypatch.setattr(methods, "_build_baseline_methods", lambda: legs_baseline)

    def run_estimators(settings=(), workdir="run", **estimators):
        config = default_config()
        config.update(methods="", protocols="fixed", cache=str(tmp_path / "cache"))
        config.data.root = str(dataset)
        plug_in(config, **estimators).update_from_flattened_dict(dict(settings))
        (tmp_path / workdir / "report.html").unlink(missing_ok=True)
        return run_experiment(config, tmp_path / workdir)

    return run_estimators


def get_rank_one(metrics, table_key, method):
    return metrics["tables"][table_key]["rows"][method]["normal"]["mean"]


def test_every_kind_of_estimator_runs_every_protocol(run_methods):
    tags = FunctionTransformer(read_tags)
    estimators = {
        "transformer": tags,
        "pipeline": make_pipeline(tags, "passthrough", KNeighborsClassifier(1)),
        "scalar": FunctionTransformer(lambda walks: read_tags(walks).argmax(axis=1) + 1),
        "predictor": TagPredictor(),
        "inconsistent": InconsistentClassifier(),
        "metric_learner": make_pipeline(tags, TagMetric()),
    }
    settings = {"protocols": "fixed,repeated,unseen,cross_view", "data.views": "all", "repeats": 1}
    metrics = run_methods(settings, masked=TrainingPeopleMask(), **estimators)
    for key in "090/fixed", "108/experiment_1", "090/unseen", "cross_view":
        assert [get_rank_one(metrics, key, name) for name in estimators] == [100] * 6
        # It can recognise only the people on whom it was fitted.
        expected = 0 if key in ("090/unseen", "cross_view") else 100
        assert get_rank_one(metrics, key, "masked") == expected


def test_plugged_in_paper_pipeline_equals_built_in_method(run_methods):
    pipeline = make_pipeline(
        SignatureTransformer(body_rows=16, windows=1), LDA(200), NearestCentroid()
    )
    settings = {"methods": "paper,mine", "signature.counting": "text", "signature.body_rows": 16}
    settings["signature.windows"] = 1
    metrics = run_methods(settings, mine=pipeline)
    expected = get_rank_one(metrics, "090/fixed", "Paper, PCA + LDA")
    assert get_rank_one(metrics, "090/fixed", "mine") == expected < 100


def test_cache_is_reused_until_code_or_parameters_change(run_methods, monkeypatch):
    decode_spy = Mock(wraps=lazy_walks.decode_walk)
    monkeypatch.setattr(lazy_walks, "decode_walk", decode_spy)

    def run_scaled(workdir, scale, settings=()):
        decode_spy.reset_mock()
        transformer = FunctionTransformer(lambda walks: scale * read_tags(walks))
        metrics = run_methods(settings, workdir, mine=transformer)
        return get_rank_one(metrics, "090/fixed", "mine"), decode_spy.call_count

    assert run_scaled("first", 1) == (100, 18)
    assert run_scaled("first", 1) == run_scaled("other seed", 1, {"seed": 1}) == (100, 0)
    assert run_scaled("edited", 0) == (0, 18)
    assert run_scaled("override", 1, {"mine.accept_sparse": True})[1] == 18
    with pytest.raises(InputError, match="results of other code"):
        run_scaled("first", 0)


def test_cached_barcodes_equal_computed_ones(dataset, tmp_path):
    source = find_records(dataset)[0].source
    walks = lazy_walks.LazyWalks([(source, hash_contents(read_source(source)))], tmp_path)
    transformer = BarcodeTransformer(planes=[(1, 2)])
    walks.transform_each([transformer])
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1
    np.testing.assert_equal(walks.transform_each([transformer]), transformer.transform(walks))


def test_unhashable_estimator_is_never_cached(run_methods, tmp_path):
    lock = threading.Lock()
    metrics = run_methods(mine=FunctionTransformer(lambda walks: lock and read_tags(walks)))
    assert get_rank_one(metrics, "090/fixed", "mine") == 100
    assert not (tmp_path / "cache/transformers").exists()


def test_seed_and_overrides_reach_clones():
    pipeline = make_pipeline(*(GaussianRandomProjection(2, random_state=x) for x in (None, 7)))
    config = plug_in(default_config(), mine=pipeline)
    config.seed = 3
    config.mine["gaussianrandomprojection-1__n_components"] = 5
    resolved = resolve_config(config)
    first, second, *_ = resolved.plugin_methods[0].fitted_steps
    assert (first.random_state, first.n_components, second.random_state) == (3, 5, 7)
    assert (pipeline[0].random_state, pipeline[0].n_components) == (None, 2)
    assert resolved.stored_settings["mine"] == config.mine.to_dict()


def test_walk_rejected_by_stateless_step_is_reported(run_methods):
    def reject_first_person(walks):
        if read_tags(walks)[0, 0]:
            raise UnusableWalk("too short")
        return read_tags(walks)

    metrics = run_methods(mine=FunctionTransformer(reject_first_person))
    assert metrics["left_out"] == {f"010/{x}/090": "method mine: too short" for x in WALK_NAMES}
    assert (metrics["people"], get_rank_one(metrics, "090/fixed", "mine")) == (5, 100)


@pytest.mark.parametrize(
    ("estimators", "message"),
    [
        ({"mine": lambda walk: walk}, "method mine: .*FunctionTransformer"),
        ({"mine": LDA}, r"instance, such as LDA\(\)"),
        ({"mine": "paper"}, "str has no fit"),
        ({"mine": BaseEstimator()}, "BaseEstimator has no fit"),
        ({"mine": DBSCAN()}, "DBSCAN must have transform, or be a classifier"),
        ({"mine": make_pipeline(SignatureTransformer(), Ridge())}, "Ridge must have transform"),
        ({"mine": make_pipeline(NearestCentroid(), LDA())}, "must be the last step"),
        ({"mine": SimpleNamespace(fit=lambda walks: None)}, "samples and their labels"),
        ({"paper": LDA()}, "reserved"),
        ({"a,b": LDA()}, "identifier"),
    ],
)
def test_plug_in_rejects_invalid_estimator(estimators, message):
    with pytest.raises(InputError, match=message):
        plug_in(default_config(), **estimators)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (FunctionTransformer(lambda x: read_tags(x) * np.nan), "12 of 12 walks contain NaN"),
        (FunctionTransformer(lambda x: read_tags(x)[0]), r"row per walk; .* shape \(6,\)"),
        (FunctionTransformer(lambda x: None), "row per walk"),
        (FunctionTransformer(lambda x: ["text"]), "real arrays"),
        (FunctionTransformer(lambda x: [np.ones(read_tags(x).argmax() + 1)]), "same shape"),
        (BarcodeTransformer(body_rows=32), "PersistenceImage"),
        (ConstantPredictor("Ana"), "predict must give 6 of the labels"),
    ],
)
def test_invalid_output_raises_input_error(run_methods, estimator, message):
    with pytest.raises(InputError, match=f"method mine: .*{message}"):
        run_methods(mine=estimator)


def test_function_is_rejected_as_setting(tmp_path):
    config = plug_in(default_config(), mine=FunctionTransformer())
    config.mine.func = lambda walks: walks
    with pytest.raises(InputError, match="setting func must be a finite number"):
        check_experiment(config, tmp_path)


def test_unknown_method_error_lists_plugins(tmp_path):
    config = plug_in(default_config(), mine=LDA())
    config.methods = "mien"
    with pytest.raises(InputError, match="baselines, mine, got 'mien'"):
        check_experiment(config, tmp_path)
