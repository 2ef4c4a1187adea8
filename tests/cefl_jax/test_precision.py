"""GPUs and TPUs multiply float32 at reduced precision, unless an operation requests HIGHEST.

Each test checks that request in the StableHLO of the accelerator code path.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cefl_jax import parallel
from cefl_jax.embedder import compute_embeddings
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.models.calibration import Calibration, apply_calibration
from cefl_jax.recipes.camstyle_inference import StyleTransfer
from cefl_jax.reports import saliency
from cefl_jax.retrieval.metrics import evaluate
from cefl_jax.training.loop import build_parallel_step, build_step_control
from cefl_jax.video.detectors import detr_inference
from cefl_jax.video.detectors.detr_network import DetrConfig, DetrNetwork
from topo_gait import LDA
from topo_gait.recognition.matching import compute_cosine_distances, compute_squared_distances


@pytest.fixture(autouse=True)
def accelerator_code_path(monkeypatch):
    monkeypatch.setattr(parallel, "is_cpu_backend", lambda: False)


@pytest.fixture
def read_ir(tmp_path):
    """Returns a reader of the IR that the test compiles. Use unusual shapes to avoid cache hits."""
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield lambda: "\n".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    jax.config.update("jax_dump_ir_to", "")


def assert_highest_precision(program, min_matmuls):
    op_names = "stablehlo.dot_general", "stablehlo.convolution"
    matmuls = [
        line for line in program.splitlines() if any(op_name in line for op_name in op_names)
    ]
    assert len(matmuls) >= min_matmuls
    assert not [line for line in matmuls if line.count("HIGHEST") != 2]


def make_calibration(embedding_dim):
    shapes = (3, embedding_dim), (embedding_dim, 3), (3,), (embedding_dim, 8), (3, 8, 8)
    return Calibration(*(np.ones(shape, np.float32) for shape in shapes))


def test_calibration_uses_highest_precision():
    program = jax.jit(apply_calibration).lower(make_calibration(16), np.ones((2, 16), "f"), None)
    assert_highest_precision(program.as_text(), 4)


def test_embedding_and_saliency_use_highest_precision(model):
    model_inputs = model.architecture, model.variables, make_calibration(model.width)
    image = np.zeros((*model.architecture.size, 3), np.uint8)
    assert_highest_precision(
        jax.jit(compute_embeddings, static_argnums=0)
        .lower(*model_inputs, image[None], None)
        .as_text(),
        8,
    )
    assert_highest_precision(
        saliency._compute_contributions.lower(*model_inputs, image, np.ones(8, "f")).as_text(), 12
    )


@pytest.mark.long
def test_detector_uses_highest_precision():
    shape = DetrConfig(
        (1, 1, 1, 1), 4, 16, 24, 2, encoder_layers=1, decoder_layers=1, query_count=5, class_count=2
    )
    images = np.zeros((1, 32, 32, 3), np.uint8)
    variables = jax.eval_shape(DetrNetwork(shape).init, jax.random.key(0), images)
    assert_highest_precision(
        detr_inference._run_network.lower(shape, variables, {}, images).as_text(), 30
    )


@pytest.mark.parametrize("recipe", ["cefl", pytest.param("cluster", marks=pytest.mark.long)])
def test_training_step_uses_highest_precision(config, recipe, tmp_path):
    config.recipe = recipe
    config.train.precision = "float32"
    config.train.frozen_stages = 4
    run = prepare_run(config, tmp_path)
    learner = run.config.parts[recipe].trainer(run)
    state = parallel.replicate(learner.init())
    step_info = parallel.replicate((0, 1, np.zeros(2, np.uint32)))
    batch = parallel.shard(learner.load(np.arange(32), np.zeros(32)))
    with mock.patch.object(parallel, "pmap_train_step", parallel.pmap):
        assert_highest_precision(
            build_parallel_step(learner)
            .lower(state, batch, step_info, build_step_control())
            .as_text(),
            15,
        )


def test_style_transfer_uses_highest_precision(dataset):
    class Pixels:
        crops = dataset.train

    transfer = StyleTransfer(
        Pixels, lambda weights, images, _: images @ weights, np.eye(3, dtype="f")
    )
    images = np.ones((parallel.get_local_device_count(), 2, 3), "f")
    assert_highest_precision(transfer._generate.lower(transfer._weights, images, None).as_text(), 1)


def test_retrieval_uses_highest_precision(rng, read_ir):
    query, gallery = rng.normal(size=(2, 30, 37))
    evaluate(query, range(30), None, gallery, range(30), None, rerank=True)
    assert_highest_precision(read_ir(), 2)


@pytest.mark.long
@pytest.mark.parametrize("samples", [21, 63])
def test_gait_on_jax_arrays_uses_highest_precision(rng, read_ir, samples):
    x = jnp.asarray(rng.normal(size=(samples, 37)), np.float32)
    projected = LDA(11).fit_transform(x, np.arange(samples) % 7)
    compute_squared_distances(projected, projected[:5])
    compute_cosine_distances(x, np.asarray(x[:3]))
    assert_highest_precision(read_ir(), 9)
