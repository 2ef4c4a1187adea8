import json

import pytest

import cefl_jax
from cefl_jax import InputError, TrainingStopped
from cefl_jax.experiments import sweep_grid
from cefl_jax.recipes import camstyle
from cefl_jax.reports import sweep_report


@pytest.fixture
def pipeline():
    config = cefl_jax.load_config("paper_demo")
    for stage in config.stages:
        config[stage].data.people = 12
        config[stage].train.epochs = 1
    return config


@pytest.mark.long
def test_stages_pass_on_their_outputs_and_finished_stages_are_reused(
    pipeline, tmp_path, monkeypatch, capsys
):
    metrics = cefl_jax.run(pipeline, tmp_path)
    assert len(list(tmp_path.glob("camstyle/*camstyle/*_fake_*to*.jpg"))) == 12 * 12 * 3
    assert "CamStyle: 432 images, for 144 of 144" in capsys.readouterr().err
    source = cefl_jax.load(tmp_path / "source/model").model
    assert source.architecture.erased_head == "bfe"
    assert (
        json.loads((tmp_path / "adapt/run.json").read_text())["inputs"]["model"]
        == source.fingerprint()
    )
    assert metrics["final"] == metrics["stages"]["adapt"]["final"]
    assert cefl_jax.load(tmp_path / "model").model.fingerprint() != source.fingerprint()
    monkeypatch.delattr(cefl_jax.Run, "train")
    assert cefl_jax.run(pipeline, tmp_path) == metrics


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("positives.folder", "@source", r"positives\.folder is @source"),
        ("positives.folder", "mistyped", "mistyped has no CamStyle images"),
        ("model.init", "mistyped", "No model at mistyped"),
    ],
)
def test_invalid_later_stage_is_rejected_before_the_first_starts(
    pipeline, tmp_path, setting, value, message
):
    pipeline.adapt.update_from_flattened_dict({setting: value})
    with pytest.raises(InputError, match=f"stage adapt: {message}"):
        cefl_jax.run(pipeline, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("vary", "points", "message"),
    [
        ("losses", (), "cluster run does not read cefl.erased_weight"),
        ("model.backbone", ("resnet18",), "does not read model.backbone"),
        ("augment.jitter", (0, 0.2), "does not read augment.jitter"),
        ("cluster.temperatur", (1,), "Did you mean cluster.temperature"),
        ("cluster.temperature", (0.1, 0), "cluster.temperature is 0.0"),
        ("cluster.temperature", (0.1, 0.1), "different values"),
        ("train.epochs", (1, 2.5), "wrong type"),
        (("seed", "train.epochs"), (1, 2), "its own points"),
        (("seed", "seed"), ((1,), (2,)), "twice"),
        ({"seed": range(101), "train.epochs": range(100)}, (), "10,100 runs"),
    ],
)
def test_invalid_sweep_is_rejected_before_writing(config, tmp_path, vary, points, message):
    config.recipe = "cluster"
    config.train.update(frozen_stages=2, cache_frozen=True)
    with pytest.raises(InputError, match=message):
        cefl_jax.run(cefl_jax.sweep_config(config, vary, points), tmp_path)
    assert not list(tmp_path.iterdir())


def test_loss_ablation_keeps_configured_weights(config):
    config.cefl.update(global_weight=3.0, erased_weight=0.5, joint_weight=0.0)
    points = sweep_grid.expand_grid(cefl_jax.sweep_config(config, "losses", ()))
    weights = {point.name: [*point.overrides.values()] for point in points}
    assert weights == {
        "global": [3, 0, 0],
        "erased": [0, 0.5, 0],
        "both": [3, 0.5, 0],
        "all": [3, 0.5, 1],
    }


def test_sweep_varies_model_init_for_the_instant_recipe(config, model, model_directory, tmp_path):
    config.recipe = "instant"
    cefl_jax.Model.random(model.architecture, seed=1).save(tmp_path / "other")
    config = cefl_jax.sweep_config(
        config, "model.init", map(str, (model_directory, tmp_path / "other"))
    )
    header, first, second = cefl_jax.run(config, tmp_path / "sweep")["table"]
    assert header == ["", "mAP", "Rank-1", "Starting mAP"] and first[3] != second[3]
    assert len(list(tmp_path.glob("sweep/*/metrics.json"))) == 2


def test_sweep_table_shows_paper_scores_input_sizes_and_recipe_metrics():
    def make_metrics(height):
        sizes = {"initial": [64, 32], "final": [height, 32]}
        return {key: {"mean_ap": 0.5, "rank1": 0.25, "size": size} for key, size in sizes.items()}

    assert sweep_report.build_sweep_table(
        {"all": sweep_report.Variant({}, [make_metrics(32)])}
    ) == [
        ["", "mAP", "Rank-1", "Input", "Paper, Market mAP", "Paper, Duke mAP"],
        ["starting model", "50.0", "25.0", "64x32", "", ""],
        ["all", "50.0", "25.0", "32x32", "47.6", "55.4"],
    ]
    camstyle_metrics = {"steps": 9, "identity_kept": 0.9, "seconds": 1.5}
    variants = {"blocks=1": sweep_report.Variant({"blocks": 1}, [camstyle_metrics])}
    assert sweep_report.build_sweep_table(variants) == [["", "identity_kept"], ["blocks=1", "90.0"]]
    assert b"identity_kept" in sweep_report.render_sweep_report(variants, {})


def test_supervised_stage_on_the_target_dataset_is_rejected(pipeline, market, tmp_path):
    for data in pipeline.source.data, pipeline.data:
        data.update(source="folder", root=str(market))
    with pytest.raises(InputError, match="trains on the identities"):
        cefl_jax.run(pipeline, tmp_path)


@pytest.mark.long
def test_camstyle_stops_if_identity_is_not_preserved(
    pipeline, model_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        camstyle.StarGanTrainer, "generate_images", lambda _, weights, images, cameras: 255 - images
    )
    pipeline.camstyle.model.init = str(model_directory)
    with pytest.raises(TrainingStopped, match="still nearest to their original"):
        cefl_jax.run(pipeline.camstyle, tmp_path)
    assert (tmp_path / "report.html").exists() and not list(tmp_path.glob("*camstyle"))


@pytest.mark.long
def test_sweep_reuses_finished_points_when_points_are_added(config, tmp_path):
    config.train.epochs = 1
    cefl_jax.run(cefl_jax.sweep_config(config, "k", (3,)), tmp_path)
    modified_time = (tmp_path / "k=3/metrics.json").stat().st_mtime_ns
    metrics = cefl_jax.run(cefl_jax.sweep_config(config, "k", (3, 9)), tmp_path)
    assert [row[0] for row in metrics["table"]] == ["", "starting model", "k=3", "k=9"]
    assert json.loads((tmp_path / "k=9/config.json").read_text())["cefl"]["k"] == 9
    assert (tmp_path / "k=3/metrics.json").stat().st_mtime_ns == modified_time


@pytest.mark.long
def test_ablation_table_includes_the_paper_scores(config, tmp_path):
    table = cefl_jax.run(cefl_jax.sweep_config(config, "losses"), tmp_path)["table"]
    assert [(row[0], row[3]) for row in table[2:]] == [
        ("global", "20.2"),
        ("erased", "23.5"),
        ("both", "39.7"),
        ("all", "47.6"),
    ]
    assert len({row[1] for row in table[2:]}) > 2


@pytest.mark.long
def test_paper_demo_improves_on_its_source_model(tmp_path):
    metrics = cefl_jax.run(cefl_jax.load_config("paper_demo"), tmp_path)
    for scores in metrics, metrics["stages"]["source"]:
        assert scores["final"]["mean_ap"] > scores["initial"]["mean_ap"]
