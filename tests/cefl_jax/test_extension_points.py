"""What a plug-in trains is what is evaluated, and what a config sets is what the run uses."""

import csv
import sys
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import cefl_jax
from cefl_jax import InputError, parallel
from cefl_jax.experiments import registry
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.experiments.model_evaluation import evaluate_model
from cefl_jax.experiments.overrides import check_overrides_are_read
from cefl_jax.experiments.run_inputs import load_initial_model
from cefl_jax.models import architecture
from cefl_jax.models.layers import Conv
from cefl_jax.models.tensor_conversion import to_tensors
from cefl_jax.recipes.cluster import ClusterRecipe
from cefl_jax.training.plugin_labeler import apply_labeler
from cefl_jax.training.trainer import Progress

EXAMPLES = Path(__file__).parents[2] / "examples"


class Patches(cefl_jax.Backbone):
    """One linear layer, which compiles quickly."""

    def __call__(self, stage, x, training):
        return nn.Dense(8, name="mix")(x[:, ::8, ::8])


@pytest.fixture(autouse=True)
def restore_registry():
    yield
    architecture.HEADS.clear()
    for name in architecture.BACKBONES.keys() - architecture.BUILT_IN_BACKBONES.keys():
        del architecture.BACKBONES[name]


@pytest.fixture
def linear_config(config):
    config.recipe = "cluster"
    return cefl_jax.plug_in(config, patches=Patches())


def build_learner(config, learner_class=cefl_jax.Learner, **options):
    run = prepare_run(config, "unused")
    options["augmentation"] = lambda keys, images, colours: images  # It compiles faster.
    return learner_class(run.model(), run.pixels(), run.config, **options)


def run_one_step(learner):
    batch = learner.load(np.arange(32), np.zeros(32))
    step = jax.vmap(learner.step, None, None, axis_name=parallel.AXIS, axis_size=1)
    return jax.jit(step)(learner.init(), batch, Progress(5, 0.5, jax.random.key(0)))


def test_module_with_layers_that_the_model_lacks_is_rejected(linear_config):
    class PartHead(cefl_jax.Network):
        @nn.compact
        def __call__(self, images, training=None, erase_key=None):
            features = super().__call__(images, training, erase_key)
            residual = nn.Dense(8, kernel_init=nn.initializers.zeros, name="parts")
            return features._replace(whole=features.whole + residual(features.whole))

    module = PartHead(cefl_jax.Architecture("patches", 64, 32))
    with pytest.raises(InputError, match=r"(?s)lacks: parts\.bias.*cefl_jax\.Head"):
        build_learner(linear_config, module=module)


def test_module_that_pools_differently_is_rejected(linear_config):
    class UpperBody(cefl_jax.Network):
        def __call__(self, images, training=None, erase_key=None):
            return self.apply_heads(self.compute_feature_maps(images, training)[:, :4], training)

    with pytest.raises(InputError, match="other embeddings than the model"):
        build_learner(linear_config, module=UpperBody(cefl_jax.Architecture("patches", 64, 32)))


def test_metrics_are_logged_but_affect_neither_the_loss_nor_the_weights(linear_config):
    class LossOnly(cefl_jax.Learner):
        def losses(self, features, indices, memory, extra):
            return {"pull": features.embedding()[..., 0] ** 3}, memory

    class WithMetrics(LossOnly):
        def losses(self, features, indices, memory, extra):
            losses, _ = super().losses(features, indices, memory, extra)
            embeddings = parallel.gather(features.embedding())
            accuracy = (embeddings.argmax(-1) < 8).mean()
            peak = cefl_jax.Metric(embeddings.max(-1))
            return losses | {"accuracy": accuracy, "peak": peak}, memory

    expected_state, expected = run_one_step(build_learner(linear_config, LossOnly))
    state, metrics = run_one_step(build_learner(linear_config, WithMetrics))
    assert metrics["accuracy"] == 1 and metrics["peak"] > 0.1
    assert metrics["loss"] == metrics["pull"] == pytest.approx(float(expected["loss"]), abs=1e-6)
    np.testing.assert_allclose(state.weights, expected_state.weights, atol=1e-6)


class DerivedRecipe(ClusterRecipe):
    rate = 0.3
    sharpness: float = 1.0


def test_recipe_subclass_inherits_the_settings_that_it_does_not_set(config):
    config.cluster.update(temperature=0.2, rate=0.5, instances=8, hard_negatives=7)
    cefl_jax.plug_in(config, mine=DerivedRecipe(instances=ClusterRecipe().instances))
    config.cluster.online_positives = 1
    config.mine.hard_negatives = 9
    assert registry.resolve_config(config).parts["mine"] == DerivedRecipe(
        temperature=0.2, rate=0.3, instances=4, hard_negatives=9, online_positives=1
    )
    assert config.cluster.hard_negatives == 7


def test_override_of_a_parent_section_is_accepted_only_if_it_is_inherited(config):
    cefl_jax.plug_in(config, mine=DerivedRecipe())
    check_overrides_are_read(config, {"cluster.temperature": 0.3, "mine.sharpness": 2.0})
    with pytest.raises(InputError, match=r"does not read cluster\.rate"):
        check_overrides_are_read(config, {"cluster.rate": 0.1})
    with pytest.raises(InputError, match=r"does not read cluster\.temperature"):
        check_overrides_are_read(config, {"cluster.temperature": 0.3, "mine.temperature": 0.4})


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cefl_demo", ["--config.cluster.temperature=0.2"]),
        ("cefl_demo", ["--config.cluster.temperature=0.2", "--seeds=2"]),
        ("sweep_k", ["--config.cluster.temperature=0.2"]),
        ("paper_demo", ["--config.source.cefl.k=3"]),
        ("cefl_market", ["--config.model.backbone=resnet18"]),
    ],
)
def test_unread_override_is_rejected_before_writing(name, arguments, cefl, refused, tmp_path):
    with refused(f"does not read {arguments[0].removeprefix('--config.').split('=')[0]}"):
        cefl("run", "--config", name, *arguments, "--workdir", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cefl_demo", ["--config.cluster.temperature=0.2", "--vary=recipe=cefl,cluster"]),
        ("sweep_k", ["--config.train.epochs=2", "--config.points=3,4"]),
        ("paper_market", ["--config.data.root=elsewhere", "--config.source.pretrain.margin=0.1"]),
    ],
)
def test_override_that_some_run_reads_is_accepted(name, arguments, cefl, monkeypatch, tmp_path):
    def stop_at_launch(config, workdir):
        raise NotImplementedError

    monkeypatch.setattr("cefl_jax.experiments.launcher.run", stop_at_launch)
    with pytest.raises(NotImplementedError):
        cefl("run", "--config", name, *arguments, "--workdir", tmp_path)


TINY_BACKBONE = cefl_jax.Architecture("resnet_tiny").definition


class WithAdapter(cefl_jax.Backbone):
    stages = TINY_BACKBONE.stages

    def __call__(self, stage, x, training):
        x = TINY_BACKBONE(stage, x, training)
        if stage.index < self.stages - 1:
            return x
        return x + nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="adapter")(x)


def load_start(config, init, partial_init=True, **backbone):
    cefl_jax.plug_in(config, **backbone)
    config.model.update(init=str(init), partial_init=partial_init)
    return load_initial_model(registry.resolve_config(config))


def test_partial_init_keeps_pretrained_tensors_and_lists_new_ones(
    config, model, model_directory, capsys
):
    with pytest.raises(InputError, match=r"model\.partial_init"):
        load_start(config, model_directory, partial_init=False, adapted=WithAdapter())
    tensors = to_tensors(load_start(config, model_directory, adapted=WithAdapter()).variables)
    assert "New tensors: adapter.bias, adapter.kernel.\nUnused tensors: none." in (
        capsys.readouterr().err
    )
    assert not tensors.pop("adapter.kernel").any() and not tensors.pop("adapter.bias").any()
    np.testing.assert_equal(tensors, to_tensors(model.variables))


def test_partial_init_rejects_other_statistics_and_unrelated_weights(config, model_directory):
    with pytest.raises(InputError, match=r"adapted\.mean is \(0\.5, 0\.5, 0\.5\), but"):
        load_start(config, model_directory, adapted=WithAdapter(mean=(0.5, 0.5, 0.5)))
    with pytest.raises(InputError, match=r"No tensor of .* a tensor of patches"):
        load_start(config, model_directory, patches=Patches())


@pytest.mark.parametrize("name", ["model", "weights/earlier.safetensors"])
def test_partial_init_reads_an_earlier_version_of_a_plugin(linear_config, tmp_path, name):
    class Deeper(Patches):
        def __call__(self, stage, x, training):
            return Conv(8, name="added")(super().__call__(stage, x, training))

    earlier = cefl_jax.Model.random(cefl_jax.Architecture("patches"), seed=3)
    earlier.save(tmp_path / "model")
    (tmp_path / "weights").mkdir()
    expected = to_tensors(earlier.variables)
    safetensors.numpy.save_file(expected, tmp_path / "weights/earlier.safetensors")
    tensors = to_tensors(load_start(linear_config, tmp_path / name, patches=Deeper()).variables)
    assert tensors.pop("added.weight").any()
    np.testing.assert_equal(tensors, expected)


def load_example(name):
    """Returns the class of the one plug-in in `examples/NAME.py`."""
    (cls,) = cefl_jax.load_config(EXAMPLES / f"{name}.py").plugins.values()
    return cls


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock(spec=["init", "log", "finish"])
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


@pytest.mark.long
def test_head_labeler_teacher_and_callback_work_in_one_run(linear_config, wandb, tmp_path):
    config = cefl_jax.plug_in(
        linear_config,
        stripes=load_example("own_head")(count=2, features=3),
        hdbscan=load_example("own_pseudo_labeler")(),
        distil=load_example("own_teacher")(),
        tracker=load_example("own_callback")(),
    )
    config.train.update(epochs=1, steps_per_epoch=3, average=1.0)
    config.augment.update(erase=0.0, jitter=0.0, shift=0.0)
    metrics = cefl_jax.run(config, tmp_path)

    run = prepare_run(config, tmp_path)
    model = cefl_jax.load(tmp_path).model
    assert model.width == 8 + 2 * 3
    name = "global_head.plugin.stripe1.weight"
    assert np.any(to_tensors(model.variables)[name] != to_tensors(run.model().variables)[name])
    assert evaluate_model(model, run.dataset).summary["mean_ap"] == metrics["final"]["mean_ap"]

    assert wandb.init.call_args.kwargs["config"]["stripes"] == {"count": 2, "features": 3}
    logged = [(call.kwargs["step"], call.args[0]) for call in wandb.log.call_args_list]
    assert [step for step, values in logged if values.get("distil loss", 0) > 0] == [0, 1, 2]
    assert logged[-1] == (3, {**logged[-1][1], "mAP": 100 * metrics["final"]["mean_ap"]})
    assert [values.keys() for _, values in logged if "clusters" in values] == [
        {"clusters", "outliers"}  # DBSCAN would add its radius.
    ]
    wandb.finish.assert_called_once_with(exit_code=0)

    config.train.callbacks = ()
    assert cefl_jax.run(config, tmp_path) == metrics
    del architecture.HEADS["stripes"]
    with pytest.raises(InputError, match=r"(?s)head 'stripes' is not registered.*--plugin"):
        cefl_jax.load(tmp_path)


def test_callback_is_told_of_a_failed_run(linear_config, wandb, tmp_path):
    class OneCluster(cefl_jax.PseudoLabeler):
        def __call__(self, embeddings, crops):
            return np.zeros(len(crops), int)

    cefl_jax.plug_in(linear_config, single=OneCluster(), tracker=load_example("own_callback")())
    with pytest.raises(cefl_jax.TrainingStopped, match="collapsed"):
        cefl_jax.run(linear_config, tmp_path)
    wandb.finish.assert_called_once_with(exit_code=1)


def test_labels_are_renumbered_and_validated_and_identities_are_hidden(dataset):
    crops = dataset.train[np.arange(5)]
    embeddings = np.zeros((5, 2))
    labeler = mock.Mock(return_value=[70, -3, 2, 70, -1])
    assert apply_labeler(labeler, embeddings, crops).tolist() == [1, -1, 0, 1, -1]
    assert set(labeler.call_args.args[1].identities) == {""}
    for labels in [0, 1], np.zeros(5):
        with pytest.raises(InputError, match=r"integers of shape \(5,\)"):
            apply_labeler(mock.Mock(return_value=labels), embeddings, crops)


@pytest.mark.parametrize(
    ("recipe", "plugin", "message"),
    [
        ("cefl", cefl_jax.PseudoLabeler(), "cefl takes no cluster.labeler"),
        ("instant", cefl_jax.Head(), "instant trains no model.head"),
    ],
)
def test_plugin_that_the_recipe_would_ignore_is_rejected(config, recipe, plugin, message):
    config.recipe = recipe
    with pytest.raises(InputError, match=message):
        registry.resolve_config(cefl_jax.plug_in(config, mine=plugin))


def test_teacher_is_the_moving_average_and_has_no_gradient(linear_config):
    class TeacherMean(cefl_jax.Loss):
        uses_teacher = True

        def __call__(self, batch):
            return batch.teacher.whole**2

    class Pull(cefl_jax.Learner):
        def losses(self, features, indices, memory, extra):
            return {"pull": features.embedding()[..., 0] ** 3}, memory

        def init(self):
            state = super().init()
            return state._replace(average=(0.5 * state.weights, state.stats))

    cefl_jax.plug_in(linear_config, teacher=TeacherMean())
    with pytest.raises(InputError, match=r"train\.average must be above 0"):
        build_learner(linear_config, Pull)
    linear_config.train.update(average=1.0, average_decay=0.6)
    learner = build_learner(linear_config, Pull)
    before = learner.init()
    after, metrics = run_one_step(learner)
    teacher = learner.model(before)
    network = cefl_jax.Network(teacher.architecture)
    expected = jax.jit(network.apply)(teacher.variables, learner.pixels[np.arange(32)]).whole
    assert metrics["teacher loss"] == pytest.approx(np.square(expected).mean(), rel=1e-4)
    assert metrics["loss"] == metrics["pull"]
    expected_average = 0.6 * before.average[0] + 0.4 * np.asarray(after.weights)
    np.testing.assert_allclose(after.average[0], expected_average, atol=1e-6)


@pytest.mark.long
def test_debug_mode_gives_concrete_values_and_the_same_losses(linear_config, tmp_path):
    observed = []

    class Spread(cefl_jax.Loss):
        inspects: bool = False

        def __call__(self, batch):
            loss = ((batch.embeddings @ batch.embeddings.T) ** 2).mean()
            if self.inspects:
                observed.append((np.asarray(batch.embeddings).shape, float(loss)))
            return loss

    linear_config.train.update(epochs=1, steps_per_epoch=3)
    histories = []
    for debug in False, True:
        linear_config.train.debug = debug
        cefl_jax.plug_in(linear_config, spread=Spread(inspects=debug))
        cefl_jax.run(linear_config, tmp_path / str(debug))
        with (tmp_path / f"{debug}/history.csv").open() as file:
            (row,) = csv.DictReader(file)
        histories.append({name: float(row[name]) for name in ("loss", "spread loss")})
    shapes, losses = zip(*observed, strict=True)
    assert shapes == ((32, 8),) * 3
    assert histories[1] == pytest.approx(histories[0], rel=1e-3)
    assert np.mean(losses) == pytest.approx(histories[0]["spread loss"], rel=1e-3)
    with pytest.raises(jax.errors.TracerArrayConversionError):
        jax.grad(np.asarray)(1.0)
