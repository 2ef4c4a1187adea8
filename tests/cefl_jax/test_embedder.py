import dataclasses

import numpy as np
import pytest
from PIL import Image

import cefl_jax
from cefl_jax import Architecture, Embedder, InputError, Model
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.calibration import Calibration


def test_embedding_is_unit_norm_and_independent_of_batch_and_input_type(model_directory, market):
    embedder = cefl_jax.load(model_directory)
    paths = sorted((market / "query").iterdir())[:11]
    embeddings = embedder.embed(paths)
    assert embeddings.shape == (11, 128) and embeddings.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(embedder.embed([str(paths[9])])[0], embeddings[9], atol=1e-6)
    arrays = np.stack([np.asarray(Image.open(path)) for path in paths])
    np.testing.assert_array_equal(embedder.embed(arrays), embeddings)
    assert embedder.embed([]).shape == (0, 128)


def test_onnxruntime_matches_jax_for_each_cached_model(rng, tmp_path):
    pytest.importorskip("onnxruntime")
    architecture = Architecture("resnet_tiny", 32, 16).with_options(stem=8, bottleneck=True)
    shapes = (2, 256), (256, 2), (2,), (256, 8), (2, 8, 8)
    calibration = Calibration(*(rng.standard_normal(shape, "f") for shape in shapes))
    images = rng.integers(256, size=(11, 32, 16, 3), dtype=np.uint8)
    cameras = rng.choice(["gate", "hall", "unknown"], len(images))
    for seed in 0, 1, 0:
        model = Model.random(architecture, seed)
        model = dataclasses.replace(model, calibration=calibration, cameras=("gate", "hall"))
        actual = Embedder(model, cache=ExecutableCache(tmp_path)).embed(images, cameras)
        expected = Embedder(model, allow_onnxruntime=False).embed(images, cameras)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert len(list(tmp_path.iterdir())) == 2  # One ONNX graph for each set of weights.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.jpg"], "a list of images"),
        ([["missing.jpg"]], "missing.jpg: No such file"),
        ([np.zeros((1, 64, 32, 3))], "float64"),
        ([np.zeros((1, 3, 64, 32), np.uint8)], r"shape \(3, 64, 32\)"),
        ([np.zeros((64, 32, 3), np.uint8)], r"shape \(32, 3\)"),
        ([["a.jpg"], [1, 2]], "1 images but 2 cameras"),
    ],
)
def test_invalid_input_raises_input_error(embedder, arguments, message):
    with pytest.raises(InputError, match=message):
        embedder.embed(*arguments)
