"""Exports reproduce the model's embeddings inside their target programs."""

import contextlib
import dataclasses
import importlib.metadata
import re
import types
from pathlib import Path
from unittest import mock

import cv2
import jax
import numpy as np
import pytest
import yaml

import cefl_jax
from benchmarks.speed.baseline_imports import load_torchreid_module
from cefl_jax import Architecture, Model
from cefl_jax.data import synthetic
from cefl_jax.data.loading import Pixels
from reid_core.dependencies import import_onnxruntime
from tests.cefl_jax.oracles import (
    TOOLKITS_DIRECTORY,
    generate_images,
    import_toolkit,
    simulate_training,
    standardize_images,
)

onnxruntime = import_onnxruntime()
pytestmark = pytest.mark.long
EXPORT_GUIDE = Path(__file__).parents[2] / "docs/guides/export.md"


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A torchreid checkpoint after `adapt`, and five images at its input size."""
    import torch

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("site")
    dataset = synthetic.generate(people=24)
    synthetic.write(dataset, directory / "data")
    images = Pixels(dataset.query, (256, 128))[np.arange(16)]
    network = load_torchreid_module("reid/models/osnet.py").osnet_x0_25(7, pretrained=False)
    torch.save(
        simulate_training(network, standardize_images(images)).state_dict(), directory / "w.pth"
    )
    cefl_jax.adapt(
        directory / "data/bounding_box_train", directory / "run", directory / "w.pth", 0.01
    )
    embedder = cefl_jax.load(directory / "run/adapted")
    assert embedder.model.calibration and not embedder.model.architecture.head_relu
    return embedder, images[:5]


def assert_embeddings_match(actual, embedder, images):
    expected = embedder.embed(images)
    assert np.linalg.norm(expected[0] - expected[-1]) > 0.02, (
        "the embeddings must differ between images"
    )
    print(f"Largest difference: {np.abs(np.asarray(actual) - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def build_frame(images):
    """Returns a BGR frame of the images in a row, with a margin, and each image's box."""
    height, width = images.shape[1:3]
    frame = np.pad(np.concatenate(images, axis=1)[..., ::-1], [(0, 20), (0, 20), (0, 0)])
    return frame, np.float32([[i * width, 0, (i + 1) * width, height] for i in range(len(images))])


def run_manual_snippet(heading, adapted, target, **namespace):
    """Exports site.onnx, and executes the manual's Python snippet under `heading`."""
    cefl_jax.export_model(adapted[0], "site.onnx", target)
    guide = EXPORT_GUIDE.read_text(encoding="utf-8")
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", guide, re.DOTALL)[1], namespace)
    return namespace["vectors"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_boxmot_reproduces_the_embeddings(adapted):
    frame, boxes = build_frame(adapted[1])
    with import_toolkit(without=("torchvision", "gdown", "pandas", "lap", "filterpy", "timm")):
        # It would install the one release of onnxruntime that it pins.
        checker = importlib.import_module("boxmot.utils.checks").RequirementsChecker
        with mock.patch.object(checker, "check_packages"):
            assert_embeddings_match(
                run_manual_snippet("BoxMOT", adapted, "boxmot", frame=frame, boxes=boxes), *adapted
            )


@contextlib.contextmanager
def create_botsort(package_directory, embedder, monkeypatch):
    """Yields the BoT-SORT of the Ultralytics in `package_directory`, with the printed settings."""
    for name, value in ("OFFLINE", "1"), ("AUTOINSTALL", "0"), ("CONFIG_DIR", str(Path.cwd())):
        monkeypatch.setenv(f"YOLO_{name}", value)
    version = importlib.metadata.version  # It asks for torchvision's.
    monkeypatch.setattr(importlib.metadata, "version", lambda x: version(x.removesuffix("vision")))
    defaults = (package_directory / "ultralytics/cfg/trackers/botsort.yaml").read_bytes()
    usage = cefl_jax.export_usage(embedder, "site.onnx", "ultralytics")
    settings = types.SimpleNamespace(**yaml.safe_load(defaults) | yaml.safe_load(usage))
    with import_toolkit(package_directory, without=("torchvision", "lap")):
        yield importlib.import_module("ultralytics.trackers.bot_sort").BOTSORT(settings)


def test_supported_ultralytics_tracks_with_the_export(adapted, monkeypatch):
    cefl_jax.export_model(adapted[0], "site.onnx", "ultralytics")
    with create_botsort(
        TOOLKITS_DIRECTORY / "ultralytics-reid", adapted[0], monkeypatch
    ) as tracker:
        # It widens each box before it crops, so the crops are injected.
        crops = [image[..., ::-1] for image in adapted[1]]
        with mock.patch.object(tracker.encoder, "_crop_detections", return_value=crops):
            assert_embeddings_match(np.stack(tracker.encoder(None, None)), *adapted)


def test_latest_ultralytics_ignores_the_export(embedder, monkeypatch):
    """If it loads `model` again, the missing file fails this test: widen the printed range then."""
    with create_botsort(TOOLKITS_DIRECTORY, embedder, monkeypatch) as tracker:
        assert tracker.args.with_reid
        assert not hasattr(tracker, "encoder")


def test_onnxruntime_reproduces_the_embeddings(adapted):
    assert_embeddings_match(
        run_manual_snippet("onnxruntime", adapted, "", images=adapted[1]), *adapted
    )


def test_opencv_reproduces_the_embeddings(adapted):
    crops = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in adapted[1]]
    assert_embeddings_match(run_manual_snippet("OpenCV", adapted, "opencv", crops=crops), *adapted)


def test_openvino_reproduces_the_embeddings(adapted, openvino):
    assert_embeddings_match(
        run_manual_snippet("OpenVINO", adapted, "opencv", images=adapted[1]), *adapted
    )


@pytest.fixture(scope="module")
def openvino():
    with import_toolkit():
        yield importlib.import_module("openvino")


def create_perturbed_model(architecture):
    """Returns a random model in which no normalisation or bias is the identity."""
    rng = np.random.default_rng(0)
    model = Model.random(architecture)

    def perturb_vector(x):
        return x + rng.uniform(0, 0.1, x.shape).astype(x.dtype) if x.ndim == 1 else x

    return dataclasses.replace(model, variables=jax.tree.map(perturb_vector, model.variables))


SBS = {"non_local": ((), (1,), (4,), ()), "stem_pooling": "ceil", "stem_relu": False}
REID_VIT = {"depth": 1, "conv_stem": True, "part_tokens": 3, "readout": "token_and_parts"}


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("osnet_ain_x0_25", 64, 32, head_width=512),
        Architecture("resnet_tiny", 64, 32, ibn=True, pooling="gem", options=SBS),
        Architecture("vit_tiny", 64, 32, options=REID_VIT),
        Architecture("vit_tiny", 64, 40, options={"depth": 1, "overlap": 4, "readout": "jigsaw"}),
    ],
    ids=["ain", "sbs", "pass", "transreid"],
)
def test_other_architectures_match_in_onnxruntime_openvino_and_opencv(architecture, openvino):
    embedder = cefl_jax.Embedder(create_perturbed_model(architecture))
    images = generate_images(architecture.size, 3)
    cefl_jax.export_model(embedder, "m.onnx", "opencv")
    blob = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    assert_embeddings_match(
        onnxruntime.InferenceSession("m.onnx").run(None, {"images": blob})[0], embedder, images
    )
    compiled = openvino.Core().compile_model("m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_embeddings_match(compiled(blob)[0], embedder, images)
    (net := cv2.dnn.readNetFromONNX("m.onnx")).setInput(blob)
    assert_embeddings_match(net.forward(), embedder, images)


def embed_with_pytorch(embedder, images):
    """Executes the code that `cefl export` prints for a .pth file."""

    def build_model(name, **settings):
        files = "osnet_ain", "osnet", "resnet"
        file = "resnet_ibn_a" if "ibn_a" in name else next(filter(name.startswith, files))
        return getattr(load_torchreid_module(f"reid/models/{file}.py"), name)(**settings)

    cefl_jax.export_model(embedder, "site.pth")
    # The package itself needs torchvision, to read data sets.
    namespace = {
        "torchreid": types.SimpleNamespace(models=types.SimpleNamespace(build_model=build_model))
    }
    exec(cefl_jax.export_usage(embedder, "site.pth").replace("import torchreid\n", ""), namespace)
    return namespace["embed"](standardize_images(images, 0, 1)).detach().numpy()


def test_pytorch_reproduces_the_embeddings(adapted):
    assert_embeddings_match(embed_with_pytorch(*adapted), *adapted)


STEM = {"stem_relu": False, "stem_pooling": "ceil", "mean": (0.3, 0.4, 0.5)}


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("osnet_ain_x0_25", 64, 32, head_width=64, head_relu=True, erased_head="copy"),
        Architecture("resnet18", 64, 32, pooling="gem", gem_power=2.5, options=STEM),
        Architecture("resnet50", 64, 32, head_width=512, erased_head="bfe"),
        Architecture("resnet50", 64, 32, ibn=True),
    ],
    ids=["copied head", "gem and another stem", "bfe", "ibn"],
)
def test_printed_pytorch_code_adapts_torchreid_to_the_architecture(architecture):
    embedder = cefl_jax.Embedder(create_perturbed_model(architecture))
    images = generate_images((64, 32), 3)
    assert_embeddings_match(embed_with_pytorch(embedder, images), embedder, images)
