import functools
import hashlib
import http.server
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from cefl_jax import InputError, TrackerConfig
from cefl_jax.data.records import Crops, Record
from cefl_jax.search.query_detection import detect_query_people
from cefl_jax.video import sources
from cefl_jax.video.detectors import default_detector, onnx_model
from cefl_jax.video.detectors.onnx_detector import OnnxDetector

CELL_COUNT = 8 * 8 + 4 * 4 + 2 * 2  # Of a YOLO at 64 x 64 pixels.
NAMES = {"names": "{0: 'bicycle', 1: 'person'}", "task": "detect"}


def save_model(path, nodes, constants, output_shapes, metadata=None, has_size_input=False):
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 64, 64])]
    if has_size_input:
        inputs.append(helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, [1, 2]))
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in output_shapes.items()
    ]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "detector", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def save_yolox(path):
    """A fully convolutional YOLOX that detects each red cell of stride 32."""
    nodes = []
    constants = {"shape": np.array([1, 6, -1]), "bias": np.float32([0.5, 0.5, 0, 0, 0, 1])}
    for stride in 8, 16, 32:
        constants[f"kernel{stride}"] = np.zeros((6, 3, stride, stride), np.float32)
        inputs = ["images", f"kernel{stride}", "bias"]
        nodes.append(helper.make_node("Conv", inputs, [f"map{stride}"], strides=[stride] * 2))
        nodes.append(helper.make_node("Reshape", [f"map{stride}", "shape"], [f"cells{stride}"]))
    constants["kernel32"][4] = np.array([-1, 0, 1])[:, None, None] * 0.9 / (255 * 32**2)
    nodes.append(helper.make_node("Concat", ["cells8", "cells16", "cells32"], ["cells"], axis=2))
    nodes.append(helper.make_node("Transpose", ["cells"], ["output"], perm=[0, 2, 1]))
    return save_model(path, nodes, constants, {"output": [1, CELL_COUNT, 6]})


def save_constant_model(path, outputs, metadata=None):
    """The outputs are multiplied by the first input value: 1 for red, in RGB from 0 to 1."""
    constants = {f"{name}_value": np.float32(value)[None] for name, value in outputs.items()}
    nodes = [
        helper.make_node("Slice", ["images", "starts", "ends"], ["corner"]),
        helper.make_node("ReduceSum", ["corner"], ["scale"], keepdims=0),
        *(helper.make_node("Mul", [f"{name}_value", "scale"], [name]) for name in outputs),
    ]
    shapes = {name: constants[f"{name}_value"].shape for name in outputs}
    constants |= {"starts": np.zeros(4, np.int64), "ends": np.ones(4, np.int64)}
    return save_model(path, nodes, constants, shapes, metadata, has_size_input="labels" in outputs)


def pad_rows(rows, count):
    return np.pad(np.array(rows, float), [(0, count - len(rows)), (0, 0)])


@pytest.fixture(params=["onnxruntime", "opencv"])
def runtime(request, monkeypatch):
    if request.param == "opencv":
        monkeypatch.setattr(onnx_model, "_has_onnxruntime", lambda: False)
    elif not onnx_model._has_onnxruntime():
        pytest.skip("onnxruntime is not installed")


@pytest.mark.parametrize("size, side", [(64, 128), (256, 32)])
def test_fixed_size_yolox_runs_at_any_size(tmp_path, runtime, size, side):
    frame = np.zeros((128, 256, 3), np.uint8)
    frame[:side, 128 : 128 + side, 0] = 255
    detector = OnnxDetector(save_yolox(tmp_path / "yolox.onnx"))
    np.testing.assert_allclose(detector.with_size(size)(frame), [[128, 0, side, side, 0.9]], 1e-3)


# In a 256 x 128 frame, each has a person at (64, 32, 32, 64), and another class elsewhere.
EXPORTS = {
    "yolov8": (
        {"output0": pad_rows([[20, 16, 8, 16, 0, 0.8], [50, 9, 8, 8, 0.9, 0]], CELL_COUNT).T},
        NAMES,
    ),
    "yolov5": (
        {"output0": pad_rows([[20, 16, 8, 16, 1, 0, 0.8], [50, 9, 8, 8, 1, 1, 0]], 3 * CELL_COUNT)},
        NAMES,
    ),
    "end_to_end": (
        {"output0": pad_rows([[16, 8, 24, 24, 0.8, 1], [40, 0, 50, 9, 0.9, 0]], 300)},
        NAMES,
    ),
    "ultralytics_rtdetr": (
        {"output0": pad_rows([[5 / 16, 0.5, 1 / 8, 0.5, 0.01, 0.8], [0.8] * 5 + [0.02]], 300)},
        NAMES | {"description": "Ultralytics rtdetr-l model"},
    ),
    "dfine": (
        {"labels": [0, 2], "boxes": [[16, 16, 24, 48], [40, 0, 50, 9]], "scores": [0.8, 0.9]},
        {},
    ),
    "transformers": (
        {
            "logits": [[np.log(4)] + [-9] * 79, [-9] + [3] * 79],
            "pred_boxes": [[5 / 16, 0.5, 1 / 8, 0.5], [0.8] * 4],
        },
        {},
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_layouts_give_the_person_in_frame_pixels(tmp_path, name):
    detector = OnnxDetector(save_constant_model(tmp_path / "model.onnx", *EXPORTS[name]))
    frame = np.full((128, 256, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(detector(frame), [[64, 32, 32, 64, 0.8]], 1e-4)
    with pytest.raises(InputError, match="only at a long side of 64, got detector_size=128"):
        detector.with_size(128)


@pytest.mark.parametrize(
    "outputs, metadata, message",
    [
        ({"embedding": np.ones(512)}, {}, r"unknown output layout: embedding \(1, 512\)"),
        ({"output": np.ones((300, 6))}, {}, "unknown output layout"),
        ({"output": np.ones((7, CELL_COUNT))}, {}, "3 unnamed classes"),
        ({"output": np.ones((5, CELL_COUNT))}, {"names": "{0: 'helmet'}"}, "no class named"),
    ],
)
def test_unknown_layout_or_classes_are_refused(tmp_path, outputs, metadata, message):
    with pytest.raises(InputError, match=message):
        OnnxDetector(save_constant_model(tmp_path / "model.onnx", outputs, metadata))


@pytest.mark.parametrize("name", ["missing.onnx", "yolov8n.pt"])
def test_file_that_is_not_onnx_is_refused(tmp_path, name):
    (tmp_path / "yolov8n.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=f"{name} as an ONNX file"):
        sources.load_detector_source(tmp_path / name, TrackerConfig())


@pytest.mark.parametrize(
    "heights, long_side, expected",
    [([], 1920, 512), ([600], 1920, 416), ([128], 1920, 960), ([30], 1920, 1280), ([9], 320, 640)],
)
def test_input_size_follows_the_height_of_people(heights, long_side, expected):
    assert sources.choose_input_size(np.array(heights), long_side, TrackerConfig()) == expected


def test_full_resolution_probe_finds_people_too_small_for_the_default_size(tmp_path):
    frame = np.zeros((640, 1280, 3), np.uint8)
    frame[64:96, 128:160, 0] = 255
    path = save_yolox(tmp_path / "yolox.onnx")
    assert OnnxDetector(path).with_size(512)(frame)[:, 4].max(initial=0) < 0.2
    detections = sources.load_detector_source(path, TrackerConfig()).detect_people(1, lambda: frame)
    np.testing.assert_allclose(detections.boxes, [[128, 64, 32, 32]], 1e-3)


def test_search_detects_the_people_of_a_query_frame_with_the_default_detector(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "fetch_default_detector", lambda: save_yolox(tmp_path / "a.onnx"))
    frame = np.zeros((640, 1280, 3), np.uint8)
    frame[64:96, 128:160, 0] = 255
    Image.fromarray(frame).save(path := tmp_path / "frame.png")
    people = detect_query_people(Crops.of([Record(str(path))]), "auto", None)
    assert list(people.paths) == [f"{path}#xywh=128,64,32,32"]


@pytest.fixture
def release_server(tmp_path, monkeypatch):
    """Serves `tmp_path/release` on the loopback address, in place of YOLOX's release page."""
    directory = tmp_path / "release"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/yolox_nano.onnx"
        monkeypatch.setattr(default_detector, "URL", url)
        monkeypatch.setattr(default_detector, "SHA256", hashlib.sha256(b"weights").hexdigest())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory / "yolox_nano.onnx"
        server.shutdown()


def test_default_detector_is_downloaded_once_and_verified_on_every_use(release_server):
    release_server.write_bytes(b"weights")
    path = default_detector.fetch_default_detector()
    release_server.unlink()
    assert default_detector.fetch_default_detector().read_bytes() == b"weights"
    path.write_bytes(b"damaged")
    with pytest.raises(InputError, match="not the published YOLOX-nano"):
        default_detector.fetch_default_detector()


@pytest.mark.parametrize("content", [None, b"<html>A proxy's login page</html>"])
def test_failed_download_names_the_url_and_the_destination(release_server, tmp_path, content):
    if content:
        release_server.write_bytes(content)
    with pytest.raises(InputError) as error:
        default_detector.fetch_default_detector()
    destination = tmp_path / "cache/cefl_jax/detectors/yolox_nano.onnx"
    assert default_detector.URL in str(error.value)
    assert str(destination) in str(error.value)
    assert not destination.exists()
