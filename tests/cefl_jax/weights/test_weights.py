import collections
import dataclasses
import json
import os
import pickle
import pickletools
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import cefl_jax
from cefl_jax import InputError
from cefl_jax.experiments import registry, run_inputs
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.model import Model
from cefl_jax.models.tensor_conversion import get_tensor_shapes, to_tensors
from cefl_jax.weights.model_loading import read_model
from cefl_jax.weights.torch_files import read_checkpoint
from tests.cefl_jax.oracles import build_legacy_checkpoint


def create_torchreid_tensors(architecture):
    """Returns tensors of ones, under torchvision's and torchreid's names."""
    names = {"global_head.linear": "fc.0", "global_head.norm": "fc.1"}
    tensors = {}
    for name, shape in get_tensor_shapes(architecture).items():
        module, _, leaf = name.rpartition(".")
        if architecture.head_width or module not in names:
            tensors[f"{names.get(module, module)}.{leaf}"] = np.ones(shape, np.float16)
    return tensors


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("resnet18"),
        Architecture("resnet34", ibn=True),
        Architecture("resnet50", head_width=512, head_relu=True),
        Architecture("osnet_x0_75", head_width=512, head_relu=True),
        Architecture("osnet_ain_x0_25", head_width=512, head_relu=True),
    ],
    ids=lambda architecture: architecture.backbone,
)
def test_architecture_is_inferred_from_tensor_names_and_shapes(architecture, tmp_path):
    tensors = {f"module.{name}": x for name, x in create_torchreid_tensors(architecture).items()}
    tensors["module.fc.weight"] = np.ones((10, 8), ml_dtypes.bfloat16)
    safetensors.numpy.save_file(tensors, tmp_path / "weights-1.safetensors")
    assert read_model(tmp_path).architecture == architecture


def test_error_lists_every_mismatched_tensor(tmp_path):
    tensors = create_torchreid_tensors(Architecture("resnet18"))
    del tensors["layer2.1.bn1.bias"]
    tensors["layer9.weight"] = tensors["bn1.weight"] = np.ones(3)
    tensors["bn1.bias"] *= np.nan
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(InputError) as error:
        read_model(tmp_path / "w.safetensors")
    for line in (
        "missing: layer2.1.bn1.bias",
        "not used: layer9.weight",
        "wrong shape: bn1.weight is (3,), not (64,)",
        "not finite: bn1.bias",
    ):
        assert line in str(error.value)


# {"state_dict": {"w": a 3x2 transposed view of storage "0"}, "extra": a given pickle},
# in pickle protocol 0.
CHECKPOINT = (
    b"(dVstate_dict\n(dVw\nctorch._utils\n_rebuild_tensor_v2\n"
    b"((Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI7\ntQI%d\n(I3\nI2\nt(I1\nI3\ntI00\nNtRss"
    b"Vextra\n%ss."
)


def write_checkpoint(path, file_format, offset=1, extra=b"N"):
    content = CHECKPOINT % (offset, extra)
    storage = np.arange(7, dtype="<f4").tobytes()
    if file_format == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", content)
            archive.writestr("archive/data/0", storage)
    else:
        head = b"".join(map(pickle.dumps, (0x1950A86A20F9469CFC6C, 1001, {})))
        path.write_bytes(head + content + pickle.dumps(["0"]) + (7).to_bytes(8, "little") + storage)


@pytest.mark.parametrize("file_format", ["zip", "legacy"])
def test_reading_a_checkpoint_executes_no_pickled_code(file_format, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    extra = pickletools.optimize(pickle.dumps(CreatesDirectory(), 0)).removesuffix(b".")
    write_checkpoint(tmp_path / "w.pth", file_format, extra=extra)
    assert read_checkpoint((tmp_path / "w.pth").read_bytes())["w"].tolist() == [
        [1, 4],
        [2, 5],
        [3, 6],
    ]
    assert not (tmp_path / "ran").exists()


def test_checkpoint_with_numpy_keys_and_other_objects_is_read(tmp_path):
    extra = {np.int64(3): np.float32(0.5), "seen": {np.str_("a")}, "log": collections.deque([1])}
    write_checkpoint(tmp_path / "w.pth", "zip", extra=pickle.dumps(extra, 2)[2:-1])
    assert read_checkpoint((tmp_path / "w.pth").read_bytes())["w"].shape == (3, 2)


def test_tar_checkpoint_is_read():
    """test_against_pytorch.py checks that PyTorch reads the same values."""
    tensors = read_checkpoint(build_legacy_checkpoint())
    assert tensors["plain"].tolist() == tensors["parameter"].tolist() == [[2, 5], [3, 6]]


@pytest.mark.parametrize("file_format", ["zip", "legacy"])
def test_truncated_checkpoint_raises_input_error(file_format, tmp_path):
    write_checkpoint(path := tmp_path / "w.pth", file_format)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="truncated"):
        read_model(path)


def test_out_of_bounds_tensor_view_is_rejected(tmp_path):
    write_checkpoint(tmp_path / "w.pth", "zip", offset=2)
    with pytest.raises(InputError, match="Cannot read weights"):
        read_model(tmp_path / "w.pth")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>Sign in to download</html>", "a web page"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "a Git LFS pointer",
        ),
    ],
)
def test_error_identifies_a_failed_download(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"Cannot read weights from .*{name}: it is {cause}"):
        read_model(tmp_path / name)


@pytest.mark.parametrize(
    "names",
    [("model.safetensors", "pytorch_model.bin", "training_args.bin"), ("w.safetensors", "w.bin")],
)
def test_safetensors_file_is_preferred_in_a_directory(names, model, tmp_path):
    for name in names:
        (tmp_path / name).touch()
    safetensors.numpy.save_file(to_tensors(model.variables), tmp_path / names[0])
    assert read_model(f"{tmp_path},height=64,width=32").fingerprint() == model.fingerprint()


def test_pixel_statistics_override_is_stored_and_changes_the_fingerprint(
    config, model, model_directory, tmp_path
):
    config.model.update(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    run_inputs.load_initial_model(registry.resolve_config(config)).rebuilt(pooling="average").save(
        tmp_path
    )
    stored = read_model(tmp_path)
    assert stored.architecture.definition.std == (0.5, 0.5, 0.5)
    assert stored.fingerprint() == read_model(f"{model_directory},statistics=half").fingerprint()
    assert stored.fingerprint() != model.fingerprint()
    assert read_model(f"{tmp_path},statistics=imagenet").fingerprint() == model.fingerprint()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("mean=124,116,104", "from 0 to 1"),
        ("std=0,1,1", "must be 3 numbers"),
        ("statistic=half", "Did you mean statistics"),
        ("height=tall", "height must be .*tall"),
        ("height=96", "no setting but"),
    ],
)
def test_invalid_weight_options_raise_input_error(model_directory, settings, message):
    with pytest.raises(InputError, match=message):
        read_model(f"{model_directory},{settings}")


@pytest.mark.parametrize("name", ["elsewhere/w.pth", "tests/net", "./a/b", "site/model"])
def test_missing_local_path_is_not_parsed_as_a_hub_name(name):
    with pytest.raises(InputError, match="No model at"):
        read_model(name)


def test_model_round_trips_and_a_newer_format_is_rejected(model, tmp_path):
    model.save(tmp_path)
    assert read_model(tmp_path).fingerprint() == model.fingerprint()
    assert Model.random(model.architecture, seed=1).fingerprint() != model.fingerprint()
    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({**description, "format": 2}))
    with pytest.raises(InputError, match="format 2"):
        read_model(tmp_path)


def test_origin_is_stored_and_does_not_change_the_fingerprint(model, tmp_path):
    dataclasses.replace(model, origin="reid").save(tmp_path)
    stored = read_model(tmp_path)
    assert stored.fingerprint() == model.fingerprint()
    assert stored.is_reid_trained and not model.is_reid_trained
    assert stored.rebuilt(height=96).uncalibrated().origin == "reid"


@pytest.mark.parametrize(
    ("head_width", "running_mean", "expected"), [(0, 0.0, False), (0, 0.1, True), (8, 0.0, True)]
)
def test_model_file_without_origin_is_classified_by_its_head(
    model, head_width, running_mean, expected, tmp_path
):
    model = model.with_new_heads(0, head_width=head_width)
    model.variables["stats"]["global_head"]["norm"]["running_mean"] += running_mean
    model.save(tmp_path)
    assert "origin" not in json.loads((tmp_path / "model.json").read_text())
    assert read_model(tmp_path).is_reid_trained == expected


def test_architecture_survives_a_json_round_trip():
    architecture = Architecture("resnet_tiny", options=(("stem_relu", False),), gem_power=2.0)
    assert Architecture.from_json(json.loads(json.dumps(architecture.to_json()))) == architecture


def test_copied_erased_head_preserves_cosine_similarities(model, embedder, rng):
    images = rng.integers(256, size=(4, 64, 32, 3), dtype=np.uint8)
    single_head = embedder.embed(images)
    two_heads = cefl_jax.Embedder(model.rebuilt(erased_head="copy")).embed(images)
    assert two_heads.shape[1] == 2 * single_head.shape[1]
    np.testing.assert_allclose(two_heads @ two_heads.T, single_head @ single_head.T, atol=1e-5)


def test_camera_numbers_match_alternative_spellings(model):
    calibrated = dataclasses.replace(model, cameras=("", "cam01", "2", "c2"))
    assert calibrated.camera_numbers(["1", "2", "c2", "", "3"]).tolist() == [1, 2, 3, -1, -1]


def test_new_heads_preserve_backbone_weights(model):
    original = to_tensors(model.variables)
    replaced = to_tensors(model.with_new_heads(1, head_width=8, erased_head="bfe").variables)
    np.testing.assert_array_equal(
        replaced["layer4.0.conv1.weight"], original["layer4.0.conv1.weight"]
    )
    assert replaced["erased_head.linear.weight"].shape == (8, 128)
