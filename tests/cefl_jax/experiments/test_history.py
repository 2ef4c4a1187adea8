"""`history.csv`, retained checkpoints, and extending a finished run."""

import csv
import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy.stats import entropy

import cefl_jax
from cefl_jax import InputError
from cefl_jax.experiments.pseudo_label_metrics import compute_clustering_metrics
from cefl_jax.recipes import cluster


def read_history(directory):
    with (directory / "history.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_fingerprint(path):
    return cefl_jax.load(path).model.fingerprint()


def compute_ari_from_pairs(first, second):
    pairs = itertools.combinations(range(len(first)), 2)
    counts = Counter((first[i] == first[j], second[i] == second[j]) for i, j in pairs)
    tp, fn, fp, tn = (counts[a, b] for a in (True, False) for b in (True, False))
    if fn == fp == 0:
        return 1.0
    return 2 * (tp * tn - fn * fp) / ((tp + fn) * (fn + tn) + (tp + fp) * (fp + tn))


def compute_nmi_from_entropies(first, second):
    joint = entropy([*Counter(zip(first, second, strict=True)).values()])
    marginal_sum = entropy([*Counter(first).values()]) + entropy([*Counter(second).values()])
    return 2 * (marginal_sum - joint) / marginal_sum if joint else 1.0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("identity_count", "cluster_count", "outlier_fraction"),
    [(9, 12, 0), (9, 5, 0.3), (1, 4, 0), (5, 1, 0), (1, 1, 0), (5, 5, 1), (10**6, 5, 1)],
)
def test_clustering_metrics_match_their_definitions(
    rng, identity_count, cluster_count, outlier_fraction
):
    identities = rng.integers(identity_count, size=60)
    labels = (identities + (rng.random(60) < 0.3) * rng.integers(9, size=60)) % cluster_count
    labels[rng.random(60) < outlier_fraction] = -1
    with_singletons = np.where(labels < 0, 100 + np.arange(60), labels)
    expected = {
        "ari": compute_ari_from_pairs(identities.tolist(), with_singletons.tolist()),
        "nmi": compute_nmi_from_entropies(identities, with_singletons),
    }
    if clusters := set(labels[labels >= 0]):
        majority_sizes = [max(Counter(identities[labels == x]).values()) for x in clusters]
        expected["purity"] = sum(majority_sizes) / (labels >= 0).sum()
    assert compute_clustering_metrics(identities.astype(str), labels) == pytest.approx(
        expected, abs=1e-9
    )


class DecayLearner(cefl_jax.Learner):
    """Compiles quickly: each step only scales the weights. Consecutive images share a label."""

    def step(self, state, batch, progress):
        return state._replace(weights=state.weights * 0.99), {"loss": 1.0 * progress.step}

    def labels(self, indices, memory):
        return indices // 2


class DecayRecipe(cefl_jax.Recipe):
    def trainer(self, run):
        return DecayLearner(run.model(), run.pixels(), run.config)


def test_extending_a_finished_run_preserves_its_results(config, tmp_path):
    cefl_jax.plug_in(config, decay=DecayRecipe())
    config.train.update(epochs=2, steps_per_epoch=3, keep_epochs=1, checkpoint_steps=99)
    first_metrics = cefl_jax.run(config, tmp_path)
    first_model = read_fingerprint(tmp_path)
    assert [(row["epoch"], row["step"], row["loss"]) for row in read_history(tmp_path)] == [
        ("1", "3", "1.0"),
        ("2", "6", "4.0"),
    ]
    assert [row["mAP"] for row in read_history(tmp_path)] == [
        "",
        str(100 * first_metrics["final"]["mean_ap"]),
    ]

    config.train.update(epochs=4, keep_epochs=0, score_epochs=2)
    assert cefl_jax.run(config, tmp_path)["steps"] == 12
    rows = read_history(tmp_path)
    assert [(row["loss"], bool(row["rank-1"]), row["purity"]) for row in rows] == [
        (str(3.0 * epoch + 1), epoch % 2 == 1, "1.0") for epoch in range(4)
    ]
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"3", "6", "12"}
    assert (
        read_fingerprint(tmp_path / "checkpoints/6")
        == read_fingerprint(tmp_path / "earlier/6")
        == first_model
    )
    assert (
        read_fingerprint(tmp_path / "checkpoints/12") == read_fingerprint(tmp_path) != first_model
    )
    assert json.loads((tmp_path / "earlier/6/metrics.json").read_text()) == first_metrics
    assert json.loads((tmp_path / "earlier/6/config.json").read_text())["train"]["epochs"] == 2

    config.train.epochs = 3
    with pytest.raises(InputError, match="epochs was 4 and is now 3"):
        cefl_jax.run(config, tmp_path)
    config.train.update(epochs=5, learning_rate=1.0)
    with pytest.raises(InputError, match="learning_rate was"):
        cefl_jax.run(config, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="12 is missing"):
        cefl_jax.run(config, tmp_path)
    assert (tmp_path / "metrics.json").exists()


@pytest.mark.long
def test_time_limited_run_is_extended_only_if_epochs_change(config, tmp_path):
    cefl_jax.plug_in(config, decay=DecayRecipe())
    config.train.update(epochs=1000, steps_per_epoch=50, minutes=0.001)
    steps = cefl_jax.run(config, tmp_path)["steps"]
    config.train.minutes = 0
    with pytest.raises(InputError, match="minutes was"):
        cefl_jax.run(config, tmp_path)
    config.train.epochs = steps // 50 + 2
    assert cefl_jax.run(config, tmp_path)["steps"] == 50 * config.train.epochs
    assert [int(row["step"]) for row in read_history(tmp_path)][-2:] == [
        50 * config.train.epochs - 50,
        50 * config.train.epochs,
    ]


@pytest.mark.long
def test_stage_cannot_be_extended_after_a_later_stage_used_its_model(config, tmp_path):
    cefl_jax.plug_in(config, decay=DecayRecipe())
    later = cefl_jax.load_config("cefl_demo")
    later.recipe = "instant"
    later.model.init = "@first"
    later.data.people = 8
    cefl_jax.run(cefl_jax.pipeline_config(first=config, later=later), tmp_path)
    config.train.epochs += 1
    with pytest.raises(InputError, match="later began from its model"):
        cefl_jax.run(cefl_jax.pipeline_config(first=config, later=later), tmp_path)


@pytest.mark.long
def test_extension_equals_one_long_run_at_a_constant_learning_rate(
    config, dataset, tmp_path, monkeypatch
):
    clusterings = []
    original = cluster.assign_pseudo_labels

    def record_clustering(features, crops, radius):
        assert {*crops.identities} == {""}
        clusterings.append(original(features, crops, radius))
        return clusterings[-1]

    monkeypatch.setattr(cluster, "assign_pseudo_labels", record_clustering)
    config.recipe = "cluster"
    config.train.update(schedule="constant", warmup=0, score_epochs=1)
    for directory, epochs in ("single", 2), ("extended", 1), ("extended", 2):
        config.train.epochs = epochs
        cefl_jax.run(config, tmp_path / directory)
    assert read_fingerprint(tmp_path / "single") == read_fingerprint(tmp_path / "extended")
    single_rows = [row | {"seconds": 0} for row in read_history(tmp_path / "single")]
    extended_rows = [row | {"seconds": 0} for row in read_history(tmp_path / "extended")]
    assert single_rows == extended_rows
    for row, clustering in zip(single_rows, clusterings[:2], strict=True):
        expected = compute_clustering_metrics(dataset.train.identities, clustering.labels)
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected)
