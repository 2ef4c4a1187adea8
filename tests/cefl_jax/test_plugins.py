"""Plug-ins that no example covers, written as docs/guides/extending.md describes."""

import dataclasses
import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import cefl_jax
from cefl_jax import InputError, parallel
from cefl_jax.cli import main
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.models import architecture
from cefl_jax.models.tensor_conversion import to_tensors
from cefl_jax.training.trainer import Progress

PLUGIN_SOURCE = """
import flax.linen as nn
import jax.numpy as jnp
import optax
import cefl_jax

class Plain(cefl_jax.Backbone):
    channels: int = cefl_jax.at_least(2, 8)
    stages = 2
    renames = {"^trunk[.]": ""}

    def __call__(self, stage, x, training):
        x = nn.Conv(self.channels, (3, 3), 2, kernel_dilation=stage.index + 1)(x)
        x = nn.gelu(nn.BatchNorm(use_running_average=training is None, momentum=0.5)(x))
        x = nn.Dropout(0.1, deterministic=training is None)(nn.LayerNorm()(x))
        return nn.avg_pool(x, (2, 2), (2, 2))

class CameraClassifier(cefl_jax.Loss):
    def initial_weights(self, width, cameras, images):
        return {"kernel": jnp.zeros((width, cameras))}

    def __call__(self, batch):
        logits = batch.embeddings @ batch.weights["kernel"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.cameras)

RATE_DIVISOR = 1

def scale_rate(rate):
    return rate / RATE_DIVISOR

class Lion(cefl_jax.Optimiser):
    b1: float = cefl_jax.between(0, 1, 0.9)

    def build(self, rate, decay):
        return optax.lion(scale_rate(rate), self.b1, weight_decay=decay)

def get_config():
    config = cefl_jax.load_config("cefl_demo")
    config.data.people = 6
    config.train.update(epochs=2, checkpoint_steps=1)
    loss = CameraClassifier(weight=2)
    return cefl_jax.plug_in(config, plain=Plain(), camera_id=loss, lion=Lion())
"""


@pytest.fixture
def plugin_file(tmp_path, monkeypatch):
    """Writes a user's plug-in file to the working directory, and unregisters its backbone after."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PLUGIN_SOURCE)
    yield "parts.py"
    architecture.BACKBONES.pop("plain", None)


@pytest.mark.long
def test_plugins_train_resume_and_export(plugin_file, tmp_path, refused, capsys):
    command = [
        "run",
        "--config",
        plugin_file,
        "--config.plain.channels=6",
        "--config.camera_id.weight=0.5",
    ]
    main(command)
    run = tmp_path / "runs/parts"
    stored = json.loads((run / "config.json").read_text())
    assert (stored["plain"]["channels"], stored["camera_id"], stored["lion"]) == (
        6,
        {"weight": 0.5},
        {"b1": 0.9},
    )
    metadata = json.loads((run / "checkpoints/4/notes/metadata").read_text())
    (_, first), *_, (_, last) = metadata["curves"]["camera_id loss"]
    assert last != first == pytest.approx(0.5 * np.log(4))
    fingerprint = cefl_jax.load(run).model.fingerprint()

    (run / "metrics.json").unlink()
    main(command)
    assert "resuming from step 4." in capsys.readouterr().err
    with refused("lion.b1 was 0.9 and is now 0.5"):
        main([*command, "--config.lion.b1=0.5"])
    edited = tmp_path / "edited.py"
    edited.write_text(
        PLUGIN_SOURCE.replace("    stages = 2", "    stages = 2  # A comment.") + "UNUSED = 1"
    )
    main([*command, "--config", str(edited), "--workdir", str(run)])
    assert "finished already" in capsys.readouterr().err
    edited.write_text(PLUGIN_SOURCE.replace("RATE_DIVISOR = 1", "RATE_DIVISOR = 2"))
    with refused(r"results of other code:\n  lion was \S+ and is now \S+\nChoose"):
        main([*command, "--config", str(edited), "--workdir", str(run)])
    with refused("plain.channels is 1, and must be at least 2"):
        main([*command, "--config.plain.channels=1"])

    del architecture.BACKBONES["plain"]
    export = ["export", "--model", str(run), "--out", "model.onnx"]
    with refused("(?s)backbone 'plain' is not registered.*--plugin FILE"):
        main(export)
    main([*export, "--plugin", plugin_file])
    model = cefl_jax.load(run).model  # It stores 6 channels; the file's default is 8.
    assert (model.width, model.fingerprint()) == (2 * 6, fingerprint)


def test_weights_file_is_matched_to_a_plugin_backbone_by_tensor_names(plugin_file):
    cefl_jax.load_config(plugin_file)
    model = cefl_jax.Model.random(cefl_jax.Architecture("plain"))
    tensors = {f"trunk.{name}": x for name, x in to_tensors(model.variables).items()}
    safetensors.numpy.save_file(tensors, "w.safetensors")
    assert cefl_jax.load("w.safetensors").model.fingerprint() == model.fingerprint()


def test_plugin_backbone_that_conflicts_with_model_init_is_rejected(
    plugin_file, model_directory, tmp_path
):
    config = cefl_jax.load_config(plugin_file)
    config.model.init = str(model_directory)
    with pytest.raises(InputError, match=r"model\.backbone is plain, but .* holds resnet_tiny"):
        cefl_jax.run(config, tmp_path / "run")


def test_every_architecture_field_has_a_stored_key():
    """A field without one would be missing from `model.json` and from the fingerprint."""
    stored_fields = architecture._BASE_FIELDS | architecture._OPTIONAL_FIELDS
    fields = {field.name for field in dataclasses.fields(cefl_jax.Architecture) if field.init}
    assert fields == set(stored_fields.values())


def test_new_architecture_field_changes_only_fingerprints_that_use_it(model, monkeypatch):
    original_values = model.architecture.to_json()
    original_fingerprint = model.fingerprint()

    @dataclasses.dataclass(frozen=True)
    class ExtendedArchitecture(cefl_jax.Architecture):
        non_local: bool = False

    monkeypatch.setattr(architecture, "Architecture", ExtendedArchitecture)
    monkeypatch.setitem(architecture._OPTIONAL_FIELDS, "non_local", "non_local")

    def compute_fingerprint(**fields):
        extended = ExtendedArchitecture(**original_values, **fields)
        return dataclasses.replace(model, architecture=extended).fingerprint()

    assert compute_fingerprint() == original_fingerprint != compute_fingerprint(non_local=True)


class ZeroLossLearner(cefl_jax.Learner):
    def losses(self, features, indices, memory, extra):
        return {}, memory


def run_one_step(config, devices=1, **learner_options):
    """Returns the model's tensors before and after one step. `vmap` simulates the devices."""
    run = prepare_run(config, "run")
    learner = ZeroLossLearner(run.model(), run.pixels(), run.config, **learner_options)
    state = learner.init()
    batch = learner.load(np.arange(32), np.zeros(32))
    shards = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
    step = jax.vmap(learner.step, (None, 0, None), axis_name=parallel.AXIS)
    after, _ = jax.jit(step)(state, shards, Progress(0, 0.5, jax.random.key(0)))
    after = jax.tree.map(lambda x: np.asarray(x[-1]), after)
    return [to_tensors(learner.model(x).variables) for x in (state, after)]


@pytest.mark.long
def test_plugin_loss_gradient_is_independent_of_device_count(plugin_file):
    class Linear(cefl_jax.Backbone):
        def __call__(self, stage, x, training):
            return nn.Dense(8)(x[:, ::8, ::8])

    class Neighbours(cefl_jax.Loss):
        def __call__(self, batch):
            return (batch.embeddings * jnp.roll(batch.embeddings, 5, 0)).sum(1) * batch.cameras

    config = cefl_jax.plug_in(
        cefl_jax.load_config(plugin_file), plain=Linear(), camera_id=Neighbours()
    )
    config.train.update(optimiser="sgd", learning_rate=1.0, weight_decay=0.0)
    old, one_device = run_one_step(config)
    _, four_devices = run_one_step(config, devices=4)
    assert np.abs(one_device["Dense_0.kernel"] - old["Dense_0.kernel"]).max() > 1e-3
    np.testing.assert_allclose(
        four_devices["Dense_0.kernel"], one_device["Dense_0.kernel"], atol=1e-5
    )


@pytest.mark.long
def test_plugin_optimiser_supports_masked_decay_and_per_stage_rates(plugin_file):
    class DecayOnly(cefl_jax.Optimiser):
        def build(self, rate, decay):
            def build_decay(fraction):
                decay = optax.add_decayed_weights(
                    -fraction, mask=lambda tree: jax.tree.map(lambda x: jnp.ndim(x) > 1, tree)
                )
                return optax.chain(optax.scale(0), decay)

            transforms = {"stages_0": build_decay(0.5), "stages_1": build_decay(0.25)}
            label_params = lambda tree: {x: x if x in transforms else "rest" for x in tree}  # noqa: E731
            return optax.partition(transforms | {"rest": optax.set_to_zero()}, label_params)

    old, new = run_one_step(cefl_jax.plug_in(cefl_jax.load_config(plugin_file), decay=DecayOnly()))
    for name, fraction in (
        ("0.Conv_0.kernel", 0.5),
        ("1.Conv_0.kernel", 0.75),
        ("0.BatchNorm_0.scale", 1),
    ):
        np.testing.assert_allclose(new[f"stages_{name}"], fraction * old[f"stages_{name}"], 1e-6)
    assert new["stages_0.BatchNorm_0.mean"].any() and not old["stages_0.BatchNorm_0.mean"].any()


@pytest.mark.long
def test_learner_uses_a_custom_module_augmentation_and_optimiser(plugin_file):
    input_shapes = []

    class Projected(cefl_jax.Network):
        @nn.compact
        def __call__(self, images, training=None, erase_key=None):
            input_shapes.append(images.shape)
            features = super().__call__(images, training, erase_key)
            if training is None:
                return features
            return features._replace(whole=nn.Dense(features.whole.shape[-1])(features.whole))

    config = cefl_jax.load_config(plugin_file)
    learner_options = {
        "module": Projected(cefl_jax.Architecture("plain", 64, 32)),
        "augmentation": lambda keys, images, colours: images[:, :48],
        "optimiser": optax.stateless(lambda gradient, _: jax.tree.map(jnp.ones_like, gradient)),
    }
    old, new = run_one_step(config, **learner_options)
    assert input_shapes[-1] == (32, 48, 32, 3) and not any("Dense" in name for name in new)
    np.testing.assert_allclose(new["global_head.norm.weight"], old["global_head.norm.weight"] + 1)


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({"train": cefl_jax.Loss()}, "name train is reserved"),
        ({"mine": cefl_jax.Loss}, "must be an instance of one of Recipe, Loss"),
        ({"resnet18": cefl_jax.Backbone()}, "built in"),
    ],
)
def test_invalid_plugin_is_rejected(config, plugins, message):
    with pytest.raises(InputError, match=message):
        cefl_jax.plug_in(config, **plugins)


def test_extra_loss_is_rejected_by_a_recipe_without_steps(config, tmp_path):
    config.recipe = "instant"
    with pytest.raises(InputError, match="instant takes no extra_losses"):
        cefl_jax.run(cefl_jax.plug_in(config, mine=cefl_jax.Loss()), tmp_path)


def test_config_imports_sibling_modules_and_errors_name_the_line(plugin_file, tmp_path):
    (tmp_path / "variant.py").write_text("from parts import Lion\n\nLion(b1=2)\n")
    with pytest.raises(InputError) as error:
        cefl_jax.load_config(tmp_path / "variant.py")
    assert re.search(r"variant\.py, line 3: .*b1 is 2", str(error.value))
