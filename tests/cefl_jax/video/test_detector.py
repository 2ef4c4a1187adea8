import json
from concurrent.futures import ThreadPoolExecutor

import cv2
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

from cefl_jax import InputError, parallel
from cefl_jax.ops import winograd
from cefl_jax.video import detector
from cefl_jax.video.detector import Detr, suppress_duplicates
from cefl_jax.video.detectors import detr_inference
from cefl_jax.video.detectors.detr_network import DetrConfig, DetrNetwork
from cefl_jax.video.detectors.detr_weights import get_tensor_name, read_detr

TINY = DetrConfig(
    (1, 1, 1, 1), 4, 16, 24, 2, encoder_layers=1, decoder_layers=1, query_count=5, class_count=2
)
CONFIG = {
    "d_model": 16,
    "encoder_ffn_dim": 24,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "num_queries": 5,
    "id2label": {"0": "cat", "1": "Person"},
}


@pytest.fixture(scope="module")
def tensors():
    rng = np.random.default_rng(0)
    image = np.zeros((1, 32, 32, 3), np.uint8)
    template = jax.eval_shape(DetrNetwork(TINY).init, jax.random.key(0), image)

    def sample_tensor(shape):
        if len(shape) == 1:
            return rng.uniform(0.3, 1, shape)
        values = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        return values.transpose(3, 2, 0, 1) if len(shape) == 4 else values.T

    return {
        "model." + get_tensor_name(path): np.ascontiguousarray(sample_tensor(x.shape), np.float32)
        for path, x in traverse_util.flatten_dict(template).items()
    }


def write_checkpoint(checkpoint_directory, tensors, **changes):
    safetensors.numpy.save_file(tensors, checkpoint_directory / "model.safetensors")
    (checkpoint_directory / "config.json").write_text(json.dumps(CONFIG | changes))
    return checkpoint_directory


@pytest.fixture(scope="module")
def checkpoint_directory(tensors, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("detr"), tensors)


@pytest.mark.long
def test_compiled_detr_matches_network_across_threads(checkpoint_directory, rng):
    weights = read_detr(checkpoint_directory)
    frames = rng.integers(256, size=(3, 96, 128, 3), dtype=np.uint8)
    assert (weights.config, weights.person_class) == (TINY, 1)
    logits, relative_boxes = jax.jit(DetrNetwork(TINY).apply)(weights.variables, frames)
    network = detr_inference.CompiledDetr(weights)
    with ThreadPoolExecutor(3) as pool:
        actual = [each[0] for each in pool.map(network, frames[:, None])]
    assert np.ptp(logits, axis=0).max() > 1e-3
    np.testing.assert_allclose([x[0] for x in actual], logits, atol=2e-5)
    np.testing.assert_allclose([x[1] for x in actual], relative_boxes, atol=2e-5)


def test_winograd_matches_direct_convolution(rng):
    x = rng.normal(size=(2, 7, 12, 3))
    kernel = rng.normal(size=(3, 3, 3, 5))
    windows = np.lib.stride_tricks.sliding_window_view
    patches = windows(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    actual = jax.jit(winograd.convolve_large)(x, winograd.transform_kernel(kernel))
    np.testing.assert_allclose(actual, np.einsum("nhwiab,abio->nhwo", patches, kernel), atol=1e-4)


def test_rejects_incompatible_checkpoint(tensors, tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        Detr(tmp_path)
    with pytest.raises(InputError, match="not a directory"):
        Detr(tmp_path / "missing")
    for changes, message in [
        ({"dilation": True}, "dilation must be False"),
        ({"id2label": {"0": "cat", "1": "dog"}}, "no class called person"),
        ({"encoder_layers": 2}, "missing: encoder.layers.1"),
    ]:
        with pytest.raises(InputError, match=message):
            Detr(write_checkpoint(tmp_path, tensors, **changes))


@pytest.fixture
def stub_detector(checkpoint_directory, monkeypatch):
    """A `Detr` whose network detects white blobs of >= 20 rows, and records input shapes."""

    def detect_blobs(view):
        boxes = cv2.connectedComponentsWithStats((view[..., 0] > 127).astype(np.uint8))[2][1:, :4]
        boxes = boxes[boxes[:, 3] >= 20]
        relative_boxes = np.c_[boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]] / np.tile(
            view.shape[1::-1], 2
        )
        padding = [(0, 8 - len(boxes)), (0, 0)]
        logits = np.pad(np.tile([0, 9.0, 0], (len(boxes), 1)), padding) + np.array([0, 0, 3])
        return logits, np.pad(relative_boxes, padding)

    def run_network(config, variables, kernels, images):
        stub.shapes.add(images.shape)
        return tuple(map(np.stack, zip(*map(detect_blobs, images), strict=True)))

    stub = Detr(checkpoint_directory)
    stub.shapes = set()
    monkeypatch.setattr(detr_inference, "_run_network", run_network)
    return stub


def draw_frame(size, people):
    frame = np.zeros((*size, 3), np.uint8)
    for x, y, width, height in people:
        frame[y : y + height, x : x + width] = 255
    return frame


def assert_boxes_close(rows, people, tolerance=2):
    np.testing.assert_allclose(rows[rows[:, 0].argsort(), :4], people, atol=tolerance)


@pytest.mark.parametrize("size", [(576, 768), (370, 1224), (700, 300), (200, 3000)])
def test_boxes_use_frame_coordinates(stub_detector, size):
    people = [(0, 10, 30, 80), (200, 100, 40, 100)]
    assert_boxes_close(stub_detector(draw_frame(size, people)), people)
    assert stub_detector(draw_frame(size, [])).shape == (0, 5)


def test_tiling_neither_duplicates_nor_truncates_boxes(stub_detector):
    people = [(100, 100, 16, 40), (500, 200, 250, 1100), (1275, 700, 16, 40), (1370, 790, 16, 40)]
    frame = draw_frame((1440, 2560), people)
    assert len(stub_detector(frame)) == 1
    stub_detector.shapes.clear()
    assert_boxes_close(stub_detector.at(1440)(frame), people, tolerance=3)
    assert len(stub_detector.shapes) == 1 and stub_detector.short_side == 480


def test_input_shape_count_is_bounded(stub_detector, rng):
    stub_detector.at(64).each([draw_frame(size, []) for size in rng.integers(100, 200, (60, 2))])
    assert len(stub_detector.shapes) <= 9


@pytest.mark.parametrize(
    ("size", "height", "side"),
    [
        ((576, 768), 70, 480),
        ((576, 768), 300, 320),
        ((240, 320), 20, 320),
        ((1080, 1920), 400, 320),
        ((1080, 1920), 54, 1088),
        ((1080, 1920), 0, 800),
    ],
)
def test_input_size_depends_on_person_height(stub_detector, size, height, side):
    frame = draw_frame(size, [(x, 50, 20, height) for x in (10, 100, 200)])
    assert stub_detector.sized_for([frame]).short_side == side


def test_accelerator_batches_are_padded(stub_detector, monkeypatch):
    monkeypatch.setattr(parallel, "is_cpu_backend", lambda: False)
    people = [[(5 * index, 5, 10, 40)] for index in range(11)]
    actual = stub_detector.at(96).each([draw_frame((96, 128), each) for each in people])
    np.testing.assert_allclose([rows[:, :4] for rows in actual], people, atol=1e-6)
    assert stub_detector.shapes == {(4, 96, 128, 3)}


def test_nms_removes_duplicates_and_keeps_neighbours():
    person = [0, 0, 40, 100, 0.99]
    duplicate = [2, 1, 40, 100, 0.9]
    legs = [5, 50, 30, 50, 0.4]
    child = [5, 40, 30, 55, 0.85]
    neighbour = [20, 0, 40, 100, 0.35]
    rows = suppress_duplicates(np.array([legs, neighbour, duplicate, child, person]))
    assert rows.tolist() == [person, child, neighbour]


def test_rejects_invalid_frame_and_short_side(stub_detector):
    with pytest.raises(InputError, match="uint8"):
        stub_detector(np.zeros((50, 50, 3)))
    with pytest.raises(InputError, match="side must be"):
        stub_detector.at(0)


@pytest.mark.long
def test_pretrained_detr_matches_transformers(rng):
    from benchmarks.video import baseline

    pixels = cv2.resize(rng.integers(256, size=(12, 16, 3), dtype=np.uint8), (416, 288))
    expected = baseline.outputs(baseline.transformers_detr(), pixels)
    ((logits, relative_boxes),) = detr_inference.CompiledDetr(read_detr(detector.DEFAULT_DETECTOR))(
        [pixels]
    )
    np.testing.assert_allclose(logits, expected.logits[0], atol=2e-3)
    np.testing.assert_allclose(relative_boxes, expected.pred_boxes[0], atol=2e-4)
