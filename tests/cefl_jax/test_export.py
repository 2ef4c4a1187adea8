import dataclasses

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import yaml

import cefl_jax
from cefl_jax.cli import main
from cefl_jax.export import pytorch
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.model import Model
from cefl_jax.onnx_translation import jaxpr_to_onnx
from cefl_jax.recipes.instant import InstantRecipe, calibrate_model
from cefl_jax.weights.model_loading import read_model
from cefl_jax.weights.torch_files import read_checkpoint
from reid_core.dependencies import import_onnxruntime

onnxruntime = import_onnxruntime()


def assert_onnx_matches(embedder, images, path):
    cefl_jax.export_model(embedder, path)
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    np.testing.assert_allclose(exported, embedder.embed(images), atol=1e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture(
            "resnet_tiny", 64, 32, ibn=True, pooling="gem", head_width=8, erased_head="bfe"
        ),
        Architecture("osnet_x0_25", 64, 32, head_width=16, head_relu=True),
        pytest.param(Architecture("dinov2_small", 56, 28), marks=pytest.mark.long),
    ],
    ids=lambda architecture: architecture.backbone,
)
def test_onnx_export_accepts_any_batch_size(architecture, rng, tmp_path):
    images = rng.integers(256, size=(5, architecture.height, architecture.width, 3), dtype=np.uint8)
    embedder = cefl_jax.Embedder(Model.random(architecture), allow_onnxruntime=False)
    assert_onnx_matches(embedder, images, tmp_path / "m.onnx")


@pytest.fixture(scope="module")
def calibrated_embedder(model, embedder, dataset):
    fitted = calibrate_model(
        model, embedder.embed_crops(dataset.train), dataset.train, InstantRecipe()
    )
    maps = np.random.default_rng(0).normal(size=(4, 128, 128)).astype(np.float32)
    calibration = fitted.calibration._replace(camera_maps=maps)
    return cefl_jax.Embedder(dataclasses.replace(fitted, calibration=calibration))


@pytest.mark.parametrize("size", [(32, 16), (128, 64), (96, 27)])
def test_onnx_export_includes_resizing_and_calibration(calibrated_embedder, size, rng, tmp_path):
    images = rng.integers(256, size=(2, *size, 3), dtype=np.uint8)
    assert_onnx_matches(calibrated_embedder, images, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("target", "preprocess"),
    [
        ("boxmot", lambda x: (x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)),
        ("ultralytics", lambda x: x / 255),
        ("tensorrt", lambda x: x),
    ],
)
def test_target_export_matches_its_preprocessing_and_uses_basic_operators(
    calibrated_embedder, target, preprocess, rng, tmp_path
):
    cefl_jax.export_model(calibrated_embedder, path := tmp_path / "m.onnx", target)
    images = rng.integers(256, size=(5, 64, 32, 3), dtype=np.uint8)
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", 3, 64, 32]
    (embeddings,) = session.run(
        None, {"images": preprocess(images).transpose(0, 3, 1, 2).astype("f4")}
    )
    np.testing.assert_allclose(embeddings, calibrated_embedder.embed(images), atol=1e-4)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert not {x.op_type for x in graph.node} & {"Resize", "Einsum", "Shape", "Cast", "Transpose"}
    kernels = {x.input[1] for x in graph.node if x.op_type == "Conv"}
    assert kernels <= {x.name for x in graph.initializer}  # TensorRT 8 needs constant kernels.


def test_printed_opencv_code_reproduces_the_embeddings(calibrated_embedder, rng, tmp_path, capsys):
    calibrated_embedder.model.save(tmp_path)
    output_path = tmp_path / "it's {here}.onnx"
    main(["export", "--model", str(tmp_path), "--target", "opencv", "--out", str(output_path)])
    images = rng.integers(256, size=(3, 64, 32, 3), dtype=np.uint8)
    namespace = {"crops": [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in images]}
    exec(capsys.readouterr().out.partition("To use it:")[2], namespace)
    np.testing.assert_allclose(namespace["vectors"], calibrated_embedder.embed(images), atol=1e-4)


def test_pth_export_round_trips(calibrated_embedder, tmp_path):
    """Without the stored description, a head with no ReLU would be imported with one."""
    network = Model.random(Architecture("osnet_x0_25", 64, 32, head_width=512))
    model = dataclasses.replace(
        calibrated_embedder.model, architecture=network.architecture, variables=network.variables
    )
    (tmp_path / "m.pth").write_bytes(pytorch.serialize_checkpoint(model))
    assert "fc.1.running_var" in read_checkpoint((tmp_path / "m.pth").read_bytes())
    assert read_model(tmp_path / "m.pth").fingerprint() == model.fingerprint()


@pytest.mark.parametrize("name", ["m.pth", ".", "m.pth,statistics=half"])
def test_export_does_not_overwrite_its_input_file(name, tmp_path, monkeypatch):
    content = pytorch.serialize_checkpoint(Model.random(Architecture("resnet18", 64, 32)))
    (tmp_path / "m.pth").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    embedder = cefl_jax.load(name)
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(cefl_jax.InputError, match="is the input model"):
        cefl_jax.export_model(embedder, tmp_path / "m.pth")
    assert (tmp_path / "m.pth").read_bytes() == content


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("m.pth", "", "torchreid has no network like this resnet_tiny"),
        ("m.pth", "boxmot", "must end in .onnx"),
        ("m.onnx", "coreml", "must be one of boxmot"),
    ],
)
def test_unsupported_format_or_target_raises_and_writes_nothing(
    embedder, name, target, message, tmp_path
):
    with pytest.raises(cefl_jax.InputError, match=message):
        cefl_jax.export_model(embedder, tmp_path / name, target)
    assert not list(tmp_path.iterdir())


IMAGES = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 4, 6, 3), np.float32)
KERNEL = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 3, 2)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: nn.leaky_relu(x) + nn.gelu(x, approximate=False),
        lambda x: jnp.einsum("nhwc,nhvc->nwv", x, x[:, :, 1:4]) * x[:, 2, :, 1:2],
        lambda x: jnp.concatenate([x.swapaxes(1, 3), jnp.ones((x.shape[0], 1, 6, 4))], axis=1),
        lambda x: jax.lax.conv(
            x.transpose(0, 3, 1, 2), KERNEL.transpose(3, 2, 0, 1), (2, 1), "SAME"
        ),
        lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME").max(1),
    ],
)
def test_onnx_translation_of_common_operations_matches_jax(layer, rng):
    def embed_images(x):
        return layer(x).reshape(x.shape[0], -1)

    session = onnxruntime.InferenceSession(
        jaxpr_to_onnx.to_onnx(embed_images, IMAGES).SerializeToString()
    )
    x = rng.normal(size=(5, 4, 6, 3)).astype(np.float32)
    np.testing.assert_allclose(
        session.run(None, {"images": x})[0], jax.jit(embed_images)(x), atol=1e-5
    )


@pytest.mark.parametrize(
    ("layer", "operation"),
    [
        (lambda x: jnp.sort(x), "JAX's sort"),
        (lambda x: jax.lax.scan(lambda y, _: (y * y, None), x, length=2)[0], "JAX's scan"),
        (lambda x: jax.lax.conv_transpose(x, KERNEL, (2, 2), "SAME"), "a transposed convolution"),
    ],
)
def test_error_names_the_unsupported_operation(layer, operation):
    with pytest.raises(cefl_jax.InputError, match=f"(?s)uses {operation}.*stablehlo"):
        jaxpr_to_onnx.to_onnx(layer, IMAGES)


def test_stablehlo_export_accepts_any_batch_size(embedder, rng, tmp_path):
    cefl_jax.export_model(embedder, tmp_path / "m.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes()))
    images = rng.integers(256, size=(7, 64, 32, 3), dtype=np.uint8)
    np.testing.assert_allclose(exported.call(images), embedder.embed(images), atol=1e-4)


def test_export_that_fails_verification_is_not_saved(embedder, tmp_path, monkeypatch):
    monkeypatch.setitem(jaxpr_to_onnx._ELEMENTWISE_OPERATORS, "sub", "Add")
    with pytest.raises(cefl_jax.InputError, match="differs from the model"):
        cefl_jax.export_model(embedder, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_deepstream_settings_enable_reid(embedder):
    settings = yaml.safe_load(cefl_jax.export_usage(embedder, "site.onnx", "tensorrt"))
    assert settings["ReID"]["reidType"] == 2
    assert settings["TrajectoryManagement"]["enableReAssoc"] == 1


@pytest.mark.parametrize("target", ["boxmot", "ultralytics"])
def test_usage_disables_telemetry_for_targets_that_run_onnxruntime(embedder, target):
    assert "ORT_DISABLE_TELEMETRY=1" in cefl_jax.export_usage(embedder, "site.onnx", target)
