import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import cefl_jax
from cefl_jax import InputError, TrainingStopped
from cefl_jax.cli import main
from cefl_jax.config import Experiment
from cefl_jax.experiments import configs
from cefl_jax.experiments.registry import BUILTIN_COMPONENTS, resolve_config
from cefl_jax.recipes import cefl, instant
from cefl_jax.reports import plots
from reid_core.settings import apply_overrides, define_setting, flatten_config
from reid_core.workdir import Workdir


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["cefl_demo", pytest.param("cluster_demo", marks=pytest.mark.long)]
)
def test_demo_improves_map_and_writes_its_outputs(name, tmp_path, capsys):
    main(["run", "--config", name, "--config.data.people", "40", "--workdir", str(tmp_path)])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["initial"]["mean_ap"] + 0.15 < metrics["final"]["mean_ap"] <= 1
    assert json.loads((tmp_path / "config.json").read_text())["data"]["people"] == 40
    assert cefl_jax.load(tmp_path / "model").size == (64, 32)
    report = (tmp_path / "report.html").read_text()
    assert 'class="right"' in report and 'class="wrong"' in report
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', report))
    assert str(tmp_path / "report.html") in capsys.readouterr().out


def test_workdir_rejects_other_settings_data_and_files(config, market, tmp_path, monkeypatch):
    data = shutil.copytree(market, tmp_path / "data")
    workdir = tmp_path / "run"
    (unreadable := data / "bounding_box_train" / "0001_c1_<b>.jpg").touch()
    config.update(recipe="instant")
    config.data.root = str(data)
    metrics = cefl_jax.run(config, workdir)
    assert metrics["unreadable"] == [str(unreadable)] and metrics["images"] == 240
    assert metrics["final"]["without_cameras"]["mean_ap"] > metrics["initial"]["mean_ap"]
    assert "&lt;b&gt;" in (workdir / "report.html").read_text()

    before = read_all_files(workdir)
    monkeypatch.delattr(instant, "calibrate_model")
    assert cefl_jax.run(config, workdir) == metrics
    next((data / "query").iterdir()).unlink()
    with pytest.raises(InputError, match=r"query\.images was 40 and is now 39"):
        cefl_jax.run(config, workdir)
    config.seed = 1
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        cefl_jax.run(config, workdir)
    with pytest.raises(InputError, match="holds other files"):
        cefl_jax.run(config, data)
    assert read_all_files(workdir) == before


def test_run_stores_only_used_settings_and_prints_nothing(config, tmp_path, capsys):
    config.recipe = "instant"
    metrics = cefl_jax.run(config, tmp_path)
    assert not capsys.readouterr().out
    stored = json.loads((tmp_path / "config.json").read_text())
    assert {*stored} == {"task", "recipe", "seed", "trapezoid_map", "data", "model", "instant"}
    config.cefl.k = 3
    config.train.epochs = 9
    assert cefl_jax.run(config, tmp_path) == metrics


def test_resumed_run_keeps_its_original_default_and_accumulates_seconds(
    config, tmp_path, capsys, monkeypatch
):
    class NoOpTrainer(cefl_jax.Trainer):
        def init(self):
            return {"unused": np.zeros(1)}

        def batches(self, state, rng, steps):
            return np.zeros((steps, 32), int)

        def load(self, indices, draws):
            return draws

        def step(self, state, batch, progress):
            return state, {"loss": batch.mean()}

    class OldRecipe(cefl_jax.Recipe):
        margin: float = 0.3

        def trainer(self, run):
            return NoOpTrainer()

        def finish(self, run, trained):
            raise KeyboardInterrupt

    class NewRecipe(OldRecipe):
        margin: float = define_setting(0.5, was=0.3)

        def finish(self, run, trained):
            return cefl_jax.Outcome(run.start, {"margin": self.margin})

    with monkeypatch.context() as first_attempt, pytest.raises(KeyboardInterrupt):
        first_attempt.setattr(Workdir, "get_elapsed_seconds", lambda _: 1000)
        cefl_jax.run(cefl_jax.plug_in(config, custom=OldRecipe()), tmp_path)
    metrics = cefl_jax.run(cefl_jax.plug_in(config, custom=NewRecipe()), tmp_path)
    assert metrics["margin"] == 0.3 and metrics["seconds"] >= 1000
    assert "resuming from step 14." in capsys.readouterr().err


def test_changed_defaults_declare_their_0_1_0_value():
    """Without `was=` on the field, runs of 0.1.0 would be rejected on resume."""
    released = flatten_config(
        json.loads(Path(__file__).with_name("defaults_0_1_0.json").read_text())
    )
    defaults = Experiment().get_defaults()
    for name, cls in BUILTIN_COMPONENTS.items():
        defaults |= cls().get_defaults(f"{name}.")
    assert {name: defaults[name].earlier for name in released} == released


@pytest.mark.long
def test_changed_input_size_is_reported_and_plotted_at_step_zero(
    model_directory, tmp_path, capsys, monkeypatch
):
    plotted = {}
    monkeypatch.setattr(plots, "plot_training_curves", lambda series: plotted.update(series) or {})
    settings = {"data.people": 8, "model.init": model_directory, "model.height": 32}
    settings |= {"train.epochs": 2, "train.score_epochs": 1, "train.frozen_stages": 5}
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    main(["run", "--config", "cluster_demo", *overrides, "--workdir", str(tmp_path)])
    assert re.search("Before.* at 64x32\nAfter.* at 32x32\n.*size changed", capsys.readouterr().out)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    initial = metrics["initial"]
    final = metrics["final"]
    assert (initial["size"], final["size"]) == ([64, 32], [32, 32])
    assert re.search(
        "(?s)>64x32<.*>32x32<.*different input sizes", (tmp_path / "report.html").read_text()
    )
    steps, scores = zip(*plotted["mAP"], strict=True)
    assert steps == (0, 0, 3, 6)
    assert (
        scores[1] != scores[0] == 100 * initial["mean_ap"] and scores[-1] == 100 * final["mean_ap"]
    )


def test_unsupervised_training_receives_no_identities(config, tmp_path, monkeypatch):
    def raise_with_identities(model, pixels, *_, **__):
        raise TrainingStopped(set(pixels.crops.identities))

    monkeypatch.setattr(cefl, "CeflLearner", raise_with_identities)
    with pytest.raises(TrainingStopped) as error:
        cefl_jax.run(config, tmp_path)
    assert error.value.args[0] == {""}


@pytest.mark.long
def test_paper_equations_run_with_one_camera(config, market, tmp_path):
    data = shutil.copytree(market, tmp_path / "data", ignore=shutil.ignore_patterns("*_c[234]_*"))
    config.data.root = str(data)
    config.cefl.update(scale=0.5, neighbours="nearest", per_camera=False, unit_bank=False, k=100)
    config.cefl.refresh_bank = False
    metrics = cefl_jax.run(config, tmp_path / "run")
    assert metrics["cameras"] == 1 and "camera" in metrics["final"]["protocol"]
    assert np.isfinite(metrics["final"]["mean_ap"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "nothing"], "no config nothing.*cefl_demo"),
        (["--config.train.learnig_rate=1"], "Did you mean train.learning_rate"),
        (["--config.train.epochs=1.5"], "must be an integer"),
        (["--config.train.epochs"], "needs a value"),
        (["--config.train.learning_rate=nan"], "at least 0"),
        (["--config.train.optimiser=lion"], "one of 'adam', 'adam_l2', 'sgd'"),
        (["--config.train.norm_group=5"], "can be 2, 4, 8, 16, 32"),
        (["--config.cefl.t=30"], "batch_size at least 33"),
        (["--config.train.batch_size=64"], "only 48 training images"),
        (["--config.positives.source=camstyle"], "has no bounding_box_train_camstyle"),
        (["--config.positives.folder=gone"], "no CamStyle images"),
        (["--config.model.init=gone.pth"], "No model at gone.pth"),
        (["--epochs=3"], "Unknown argument"),
    ],
)
def test_invalid_argument_is_rejected_before_writing(refused, arguments, message, tmp_path):
    run = ["run", "--config", "cefl_demo", "--config.data.people=4"]
    with refused(message):
        main([*run, "--workdir", str(tmp_path / "run"), *arguments])
    assert not list(tmp_path.iterdir())


def test_cefl_duke_reports_missing_inputs_and_uses_default_paths(
    refused, market, model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with refused(r"(?s)No duke data at data.*models/source.*ImageNet"):
        main(["run", "--config", "cefl_duke"])
    shutil.copytree(market, "data/DukeMTMC-reID")
    model.save("models/source")
    overrides = ["--config.train.epochs=1", "--config.model.height=64", "--config.model.width=32"]
    main(["run", "--config", "cefl_duke", *overrides])
    assert json.loads((tmp_path / "runs/cefl_duke/metrics.json").read_text())["steps"] == 6


@pytest.mark.parametrize(
    "name", [name for name in configs.list_bundled_configs() if "gait" not in name]
)
def test_every_bundled_config_is_valid_and_accepts_data_root(name):
    config = cefl_jax.load_config(name)
    apply_overrides(config, ["--config.data.root=/datasets"])
    experiments = {"reid": [config], "sweep": [config.get("experiment")]}.get(config.task)
    for stage_config in experiments or [config[stage] for stage in config.stages]:
        data = resolve_config(stage_config).data
        assert data.root == "/datasets" or data.source == "generated"


def test_every_config_key_of_0_2_0_is_still_stored_under_its_name():
    """A setting's field name is its key in `config.json`, so renaming one would break resuming."""
    released = Path(__file__).with_name("config_keys_0_2_0.txt").read_text().split()
    assert set(released) - flatten_config(cefl_jax.default_config()).keys() == set()
