"""The configs that run the CEFL paper's method, and how a run names its method."""

import csv
import dataclasses
import shutil

import numpy as np
import optax
import pytest

import cefl_jax
from cefl_jax import InputError
from cefl_jax.data.camstyle_files import CAMSTYLE_DIRECTORY
from cefl_jax.experiments import registry, sweep_grid
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.experiments.overrides import check_overrides_are_read, override_config
from cefl_jax.recipes.cefl_departures import identify_method

PAPER_NETWORK = cefl_jax.Architecture("resnet50", 384, 128, head_width=512, erased_head="bfe")


def identify_config(config):
    return identify_method(registry.resolve_config(config), PAPER_NETWORK, "camstyle", True)


@pytest.mark.parametrize("dataset_name", ["market", "duke"])
def test_published_config_has_the_values_of_the_paper(dataset_name):
    config = cefl_jax.load_config(f"published_{dataset_name}")
    source, camstyle, adapt = (registry.resolve_config(config[name]) for name in config.stages)
    assert (source.recipe, source.data.name) == ("pretrain", "msmt")
    assert "resnet50" in source.model.init
    assert (camstyle.recipe, camstyle.data.name) == ("camstyle", dataset_name)
    assert (adapt.data.name, adapt.model.height, adapt.model.width) == (dataset_name, 384, 128)
    assert (adapt.train.batch_size, adapt.train.learning_rate, adapt.train.epochs) == (40, 1e-3, 60)
    cefl = adapt.parts["cefl"]
    assert (cefl.t, cefl.rate, cefl.k, cefl.margin, cefl.pair_margin) == (10, 0.1, 25, 0.2, 0.1)
    assert not cefl.substitutes
    assert identify_config(config.adapt) == ("CEFL", {})


def test_default_method_is_named_cefl_plus_with_every_changed_setting():
    config = cefl_jax.load_config("cefl_market")
    name, departures = identify_config(config)
    literal = cefl_jax.load_config("cefl_literal").cefl
    changed = {f"cefl.{key}" for key, value in config.cefl.items() if value != literal[key]}
    assert (name, departures.keys()) == ("CEFL+", changed | {"train.learning_rate"})
    assert departures["cefl.scale"] == ("0.5", "10.0")


@pytest.mark.parametrize(
    ("vary", "points", "departure_counts"),
    [
        ("adapt.losses", (), [2, 2, 1, 0]),
        ("adapt.t", (5, 10), [1, 0]),
        ("adapt.k", (25, 5), [0, 1]),
    ],
)
def test_ablations_of_the_paper_remain_cefl(vary, points, departure_counts):
    base = cefl_jax.load_config("published_market")
    methods = []
    for point in sweep_grid.expand_grid(cefl_jax.sweep_config(base, vary, points)):
        check_overrides_are_read(base, point.overrides)
        methods.append(identify_config(override_config(base, point.overrides).adapt))
    assert {method.name for method in methods} == {"CEFL"}
    assert [len(method.departures) for method in methods] == departure_counts


def build_trainer(config):
    run = prepare_run(config, "unused")
    return run.config.parts["cefl"].trainer(run)


def test_substitutes_are_logged_as_departures(config, capsys):
    config.cefl = cefl_jax.load_config("cefl_literal").cefl
    build_trainer(config)
    output = capsys.readouterr().err
    assert "Method: CEFL, with these departures" in output
    assert "erased head: copy (paper: bfe)" in output
    assert "positives: colour (paper: camstyle)" in output


def test_missing_part_is_an_error_without_substitutes(config, model, market, tmp_path):
    config.cefl.substitutes = False
    with pytest.raises(InputError, match="must be 'camstyle', got 'auto'"):
        build_trainer(config)
    config.positives.source = "camstyle"
    with pytest.raises(InputError, match="needs BFENet's erased head"):
        build_trainer(config)
    two_heads = dataclasses.replace(model.architecture, head_width=8, erased_head="bfe")
    cefl_jax.Model.random(two_heads).save(tmp_path / "source")
    config.model.init = str(tmp_path / "source")
    with pytest.raises(InputError, match=f"has no {CAMSTYLE_DIRECTORY}"):
        build_trainer(config)
    image = min((market / "bounding_box_train").iterdir())
    (tmp_path / "styles").mkdir()
    shutil.copy(image, tmp_path / f"styles/{image.stem}_fake_2.jpg")
    config.positives.folder = str(tmp_path / "styles")
    with pytest.raises(InputError, match="239 of 240 have none"):
        build_trainer(config)


@pytest.mark.parametrize("is_recipe_output", [False, True])
def test_stargan_images_are_logged_as_a_departure(
    config, market, tmp_path, capsys, is_recipe_output
):
    styles = tmp_path / "camstyle" / CAMSTYLE_DIRECTORY
    styles.mkdir(parents=True)
    image = min((market / "bounding_box_train").iterdir())
    shutil.copy(image, styles / f"{image.stem}_fake_2.jpg")
    if is_recipe_output:
        (styles.parent / "metrics.json").write_text('{"identity_kept": 0.9}')
    config.positives.folder = str(styles)
    build_trainer(config)
    assert ("positives: camstyle from one StarGAN" in capsys.readouterr().err) == is_recipe_output


@pytest.mark.long
def test_published_pipeline_trains_every_loss_at_toy_size(tmp_path):
    config = cefl_jax.load_config("published_market")
    demo = cefl_jax.load_config("paper_demo")
    for stage in config.stages:
        config[stage].data.update(source="generated", people=12)
        config[stage].model.update(height=64, width=32)
        config[stage].train.epochs = 2
    config.source.update(model=demo.source.model, pretrain=demo.source.pretrain, seed=1)
    config.camstyle.update(camstyle=demo.camstyle.camstyle)
    metrics = cefl_jax.run(cefl_jax.sweep_config(config, "adapt.losses", ["all"]), tmp_path)
    result = metrics["runs"]["all"]
    assert (result["method"], result["positives"]) == ("CEFL", "camstyle")
    assert result["departures"].keys() == {"backbone", "input size", "train.epochs", "positives"}
    with (tmp_path / "all/adapt/history.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name in "global loss", "erased loss", "joint loss":
        assert max(float(row[name]) for row in rows) > 0
    assert "CEFL on" in (tmp_path / "all/report.html").read_text()
    assert "CEFL: varying adapt.losses" in (tmp_path / "report.html").read_text()


def test_adam_l2_adds_the_decay_to_the_gradient(config, rng):
    config.train.optimiser = "adam_l2"
    optimiser = registry.resolve_config(config).parts["adam_l2"].build(0.1, 0.5)
    weights = rng.normal(size=5).astype(np.float32)
    expected = weights.copy()
    first_moment = np.zeros(5)
    second_moment = np.zeros(5)
    state = optimiser.init(weights)
    for step, gradient in enumerate(rng.normal(size=(3, 5)).astype(np.float32), start=1):
        updates, state = optimiser.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
        decayed = gradient + 0.5 * expected
        first_moment = 0.9 * first_moment + 0.1 * decayed
        second_moment = 0.999 * second_moment + 0.001 * decayed**2
        scale = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
        expected = expected - 0.1 * first_moment / (1 - 0.9**step) / scale
    np.testing.assert_allclose(weights, expected, atol=1e-5)
