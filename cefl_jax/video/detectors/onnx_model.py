"""Runs an ONNX graph with onnxruntime, or with OpenCV where onnxruntime is not installed."""

import importlib.util
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np
import onnx

from reid_core.dependencies import import_onnxruntime
from reid_core.errors import InputError
from reid_core.threads import get_thread_count

Inference = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]
"""Maps a graph's inputs to its outputs, both by name."""

_GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "DmlExecutionProvider")


def read_onnx_model(path: Path) -> onnx.ModelProto:
    """Parses an ONNX file.

    Raises:
        InputError: If `path` cannot be read, or holds no ONNX graph.
    """
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # Protobuf's errors share no base class with onnx's.
        raise InputError(f"Cannot read the detector {path} as an ONNX file: {error}") from error
    if not model.graph.node:
        raise InputError(f"Cannot read the detector {path} as an ONNX file: it has no graph.")
    return model


def get_input_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each input that is not a weight, with 0 for a dynamic dimension."""
    weight_names = {weight.name for weight in model.graph.initializer}
    return {
        value.name: tuple(max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim)
        for value in model.graph.input
        if value.name not in weight_names
    }


def make_size_dynamic(model: onnx.ModelProto, input_name: str) -> onnx.ModelProto:
    """Returns a copy of a fully convolutional `model` that accepts any height and width."""
    dynamic = onnx.ModelProto()
    dynamic.CopyFrom(model)
    image = next(value for value in dynamic.graph.input if value.name == input_name)
    image.type.tensor_type.shape.dim[2].dim_param = "height"
    image.type.tensor_type.shape.dim[3].dim_param = "width"
    dynamic.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "anchors"
    del dynamic.graph.value_info[:]
    return dynamic


def compile_model(model: onnx.ModelProto) -> Inference:
    """Returns the graph as a thread-safe function, on a GPU if onnxruntime supports one here."""
    output_names = [value.name for value in model.graph.output]
    if _has_onnxruntime():
        return _compile_with_onnxruntime(model.SerializeToString(), output_names)
    return _compile_with_opencv(model.SerializeToString(), output_names)


def _has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def _compile_with_onnxruntime(graph: bytes, output_names: list[str]) -> Inference:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    options.log_severity_level = 4  # Errors are raised, so they need not be printed too.
    # Spinning threads would take the cores from decoding and embedding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(graph, options, [*providers, "CPUExecutionProvider"])
    return lambda inputs: dict(zip(output_names, session.run(None, inputs), strict=True))


def _compile_with_opencv(graph: bytes, output_names: list[str]) -> Inference:
    network = cv2.dnn.readNetFromONNX(np.frombuffer(graph, np.uint8))
    lock = threading.Lock()

    def run_network(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with lock:
            for name, tensor in inputs.items():
                network.setInput(tensor, name)
            return dict(
                zip(output_names, map(np.array, network.forward(output_names)), strict=True)
            )

    return run_network
