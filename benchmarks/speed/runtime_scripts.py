"""The embedding baselines that run `cefl export --target opencv` in onnxruntime and OpenVINO."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.timing import Workload
from reid_core.dependencies import import_onnxruntime

_BATCH_SIZE = 8


def iter_batches(crops: Path) -> Iterator[np.ndarray]:
    for paths in itertools.batched(sorted(crops.iterdir()), _BATCH_SIZE):
        images = [
            Image.open(path).convert("RGB").resize((128, 256), Image.Resampling.BILINEAR)
            for path in paths
        ]
        yield np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32)


def prepare_onnxruntime_embedding(export: Path, crops: Path) -> Workload:
    """Uses the default session, which splits each operator over the cores."""
    session = import_onnxruntime().InferenceSession(export)
    return lambda: np.concatenate(
        [session.run(None, {"images": batch})[0] for batch in iter_batches(crops)]
    )


def prepare_openvino_embedding(export: Path, crops: Path) -> Workload:
    """Uses the throughput mode, which runs a batch per core and overlaps the decoding."""
    sys.path.append(f"{sys.prefix}/peers")  # Where `make bench` installs it.
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.

    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "THROUGHPUT"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(export, "CPU", settings))
    outputs = {}
    queue.set_callback(
        lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()})
    )

    def embed_files() -> np.ndarray:
        for index, batch in enumerate(iter_batches(crops)):
            queue.start_async(batch, index)
        queue.wait_all()
        return np.concatenate([outputs[index] for index in range(len(outputs))])

    return embed_files
