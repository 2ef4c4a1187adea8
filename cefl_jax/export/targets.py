"""The target programs of an ONNX export: their preprocessing, and how to configure them."""

from typing import NamedTuple

import numpy as np
from jax import Array


class ExportTarget(NamedTuple):
    """A program whose model input is float `(n, 3, h, w)` RGB: `(pixel - offset) / divisor`."""

    offset: float | tuple[float, float, float]
    divisor: float | tuple[float, float, float]
    usage_template: str
    """A format string with the fields `path`, `height`, `width` and `embedding_dim`."""

    def preprocess_images(self, images: np.ndarray) -> np.ndarray:
        """Returns the program's model input for uint8 `(n, h, w, 3)` images."""
        values = (images - np.asarray(self.offset)) / self.divisor
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)

    def invert_preprocessing(self, inputs: Array) -> Array:
        """Recovers the images, so that the model can apply its own mean and std."""
        x = inputs.transpose(0, 2, 3, 1)
        x = x if np.all(np.equal(self.divisor, 1)) else x * np.asarray(self.divisor, np.float32)
        return x + np.asarray(self.offset, np.float32) if np.any(self.offset) else x


_BOXMOT_USAGE = """\
from boxmot.reid.core.runtime import ReID
from reid_core.dependencies import import_onnxruntime

import_onnxruntime()  # Disables its telemetry. Without cefl-jax, set ORT_DISABLE_TELEMETRY=1.
vectors = ReID({path})(frame, boxes=boxes)  # A BGR frame, and rows of x1, y1, x2, y2."""
_ULTRALYTICS_USAGE = """\
# Needs: pip install 'ultralytics>=8.4.190,<8.4.277'. Later releases ignore `model`.
# Run with ORT_DISABLE_TELEMETRY=1, which disables onnxruntime's telemetry.
# In a copy of botsort.yaml:
with_reid: True
model: {path}"""
_OPENCV_USAGE = """\
import cv2

net = cv2.dnn.readNetFromONNX({path})
net.setInput(cv2.dnn.blobFromImages(crops, size=({width}, {height}), swapRB=True))  # BGR crops.
vectors = net.forward()"""
_DEEPSTREAM_USAGE = """\
# In DeepStream's tracker config:
TrajectoryManagement:
  enableReAssoc: 1
ReID:
  reidType: 2  # Re-association, for NvDCF. Use 1 for NvDeepSORT. The default, 0, disables re-ID.
  onnxFile: {path}
  reidFeatureSize: {embedding_dim}
  inferDims: [3, {height}, {width}]
  networkMode: 0  # float32
  inputOrder: 0  # NCHW
  colorFormat: 0  # RGB
  offsets: [0.0, 0.0, 0.0]
  netScaleFactor: 1.0
  keepAspc: 0
  addFeatureNormalization: 0"""
TARGETS = {
    "boxmot": ExportTarget((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), _BOXMOT_USAGE),
    "ultralytics": ExportTarget(0, 255, _ULTRALYTICS_USAGE),
    "opencv": ExportTarget(0, 1, _OPENCV_USAGE),
    "tensorrt": ExportTarget(0, 1, _DEEPSTREAM_USAGE),
}
