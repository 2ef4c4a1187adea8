"""A person detector from an ONNX export of YOLOX, Ultralytics' models, RT-DETR or D-FINE."""

import contextlib
import copy
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import onnx

from cefl_jax.video.boxes import compute_iou, suppress_duplicates
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detectors import layouts, onnx_model
from reid_core.errors import InputError, require

_STRIDE = layouts.STRIDES[-1]
_PADDING_VALUE = 114
_DEFAULT_SIZE = 640  # For an export whose input size is dynamic, in pixels.
_COCO_CLASS_COUNT = 80
_MAX_CANDIDATES = 5000  # Boxes that enter NMS, which takes quadratic time.
_PERSON_NAMES = ("person", "pedestrian", "people", "human")
_SUPPORTED = "detector accepts ONNX exports of YOLOX, Ultralytics' models, RT-DETR and D-FINE."


class OnnxDetector:
    """A `Detector` that runs an ONNX file. Threads may share one.

    Attributes:
        path: The ONNX file.
        size: The long side of the network's input, in pixels.
        is_resizable: Whether `with_size` is supported. Most exports have a fixed size.
    """

    def __init__(self, path: str | os.PathLike[str], config: TrackerConfig | None = None) -> None:
        """Loads the model, and identifies its layout by running it on a blank image.

        Args:
            path: The ONNX file.
            config: Supplies `min_detection_confidence` and `nms_iou`.

        Raises:
            InputError: If the file is unreadable, or its inputs, outputs or classes are unknown.
        """
        self.path = Path(path)
        self._config = config or TrackerConfig()
        model = onnx_model.read_onnx_model(self.path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._inspect_inputs(model)
        self.size = max(self._export_size)
        try:
            self._infer = onnx_model.compile_model(model)
            outputs = self._run_blank_image(self._export_size)
        except Exception as error:  # The runtimes' errors share no base class.
            raise InputError(f"Cannot run the detector {self.path}: {error}", _SUPPORTED) from error
        layout = layouts.identify_layout(outputs, self._export_size, metadata)
        if layout is None:
            shapes = ", ".join(f"{name} {value.shape}" for name, value in outputs.items())
            raise InputError(f"{self.path} has an unknown output layout: {shapes}.", _SUPPORTED)
        self._layout = layout
        self._person_index = self._find_person_index(metadata)
        self.is_resizable &= not layout.is_stretched
        if layout.name == "YOLOX" and not self.is_resizable:
            self._try_dynamic_size(model)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Detects people.

        Args:
            frame: `(h, w, 3)` uint8 RGB.

        Returns:
            `(n, 5)` rows of x, y, width, height and confidence, by descending confidence.
        """
        require(
            frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3 and frame.size,
            f"frame must be (height, width, 3) uint8, got {frame.shape} {frame.dtype}.",
        )
        content_size, input_size = self._plan_input(frame.shape[:2])
        outputs = self._run_image(_resize_image(frame, content_size), input_size)
        boxes, confidences = self._layout.decode(outputs, input_size, self._person_index)
        candidates = np.flatnonzero(confidences >= self._config.min_detection_confidence)
        candidates = candidates[np.argsort(-confidences[candidates])[:_MAX_CANDIDATES]]
        scale = np.divide(frame.shape[:2], content_size)[::-1]
        boxes = _clip_boxes(boxes[candidates] * np.tile(scale, 2), frame.shape[:2])
        is_valid = boxes[:, 2:].min(1) >= 1
        return _merge_duplicates(
            boxes[is_valid], confidences[candidates][is_valid].clip(max=1), self._config.nms_iou
        )

    def with_size(self, size: int) -> Self:
        """Returns a detector that shares this one's network, with a long side of `size` pixels.

        Raises:
            InputError: If the export has another, fixed size.
        """
        require(
            self.is_resizable or size == self.size,
            f"{self.path} runs only at a long side of {self.size}, got detector_size={size}.",
        )
        resized = copy.copy(self)
        resized.size = size
        return resized

    def _inspect_inputs(self, model: onnx.ModelProto) -> None:
        shapes = onnx_model.get_input_shapes(model)
        self._has_size_input = shapes.pop("orig_target_sizes", None) is not None
        self._input_name, shape = next(iter(shapes.items()), ("", ()))
        require(
            len(shapes) == 1 and len(shape) == 4 and shape[0] <= 1 and shape[1] in (0, 3),
            f"{self.path} must take one image of shape (1, 3, height, width), got {shapes}.",
            _SUPPORTED,
        )
        value = next(value for value in model.graph.input if value.name == self._input_name)
        is_half = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        self._input_dtype = np.float16 if is_half else np.float32
        self._export_size = (shape[2] or _DEFAULT_SIZE, shape[3] or _DEFAULT_SIZE)
        self.is_resizable = not any(shape[2:])

    def _find_person_index(self, metadata: Mapping[str, str]) -> int:
        """Reads Ultralytics' `names`. Without them, the classes must be COCO's, or just one."""
        if classes := re.findall(r"""(\d+)['"]?\s*:\s*['"]([^'"]*)""", metadata.get("names", "")):
            indices = [int(index) for index, name in classes if name.lower() in _PERSON_NAMES]
            require(indices, f"{self.path} has no class named any of {', '.join(_PERSON_NAMES)}.")
            return indices[0]
        require(
            self._layout.class_count in (None, 1, _COCO_CLASS_COUNT),
            f"{self.path} has {self._layout.class_count} unnamed classes, so the person class is "
            f"unknown. Export it with COCO's {_COCO_CLASS_COUNT} classes, or with only that one.",
        )
        return 0

    def _try_dynamic_size(self, model: onnx.ModelProto) -> None:
        """YOLOX is fully convolutional, unless its export has the grid of one size built in."""
        fixed_inference = self._infer
        other_size = (_STRIDE * 2, _STRIDE * 3)
        with contextlib.suppress(Exception):  # The runtimes' errors share no base class.
            dynamic_model = onnx_model.make_size_dynamic(model, self._input_name)
            self._infer = onnx_model.compile_model(dynamic_model)
            outputs = self._run_blank_image(other_size)
            self.is_resizable = layouts.identify_layout(outputs, other_size, {}) == self._layout
        if not self.is_resizable:
            self._infer = fixed_inference

    def _plan_input(self, frame_size: layouts.Size) -> tuple[layouts.Size, layouts.Size]:
        """Returns the size of the resized frame, and the input size that it is padded to."""
        if self._layout.is_stretched:
            return self._export_size, self._export_size
        bounds = (self.size, self.size) if self.is_resizable else self._export_size
        scale = min(np.divide(bounds, frame_size))
        height, width = (max(1, round(side * scale)) for side in frame_size)
        padded = (_STRIDE * math.ceil(height / _STRIDE), _STRIDE * math.ceil(width / _STRIDE))
        return (height, width), padded if self.is_resizable else self._export_size

    def _run_image(self, image: np.ndarray, input_size: layouts.Size) -> dict[str, np.ndarray]:
        tensor = np.full((1, 3, *input_size), _PADDING_VALUE, self._input_dtype)
        channels = cv2.split(image)[:: -1 if self._layout.is_bgr_255 else 1]
        for plane, channel in zip(tensor[0], channels, strict=True):
            plane[: image.shape[0], : image.shape[1]] = channel
        return self._run_tensor(tensor if self._layout.is_bgr_255 else tensor / 255)

    def _run_blank_image(self, size: layouts.Size) -> dict[str, np.ndarray]:
        return self._run_tensor(np.zeros((1, 3, *size), self._input_dtype))

    def _run_tensor(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        inputs = {self._input_name: tensor}
        if self._has_size_input:
            inputs["orig_target_sizes"] = np.array([tensor.shape[:1:-1]], np.int64)
        outputs = self._infer(inputs)
        return {name: value.astype(np.float32, copy=False) for name, value in outputs.items()}


def _resize_image(image: np.ndarray, size: layouts.Size) -> np.ndarray:
    """Halves by averaging first, because bilinear reduction by more than 2 aliases."""
    while image.shape[0] >= 2 * size[0] and image.shape[1] >= 2 * size[1]:
        half_size = (image.shape[1] // 2, image.shape[0] // 2)
        image = cv2.resize(image, half_size, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def _clip_boxes(boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    top_left = np.clip(boxes[:, :2], 0, size[::-1])
    bottom_right = np.clip(boxes[:, :2] + boxes[:, 2:], 0, size[::-1])
    return np.column_stack([top_left, bottom_right - top_left])


def _merge_duplicates(boxes: np.ndarray, confidences: np.ndarray, max_iou: float) -> np.ndarray:
    """Applies NMS with box voting (Gidaris and Komodakis, 2015), and returns `(n, 5)` rows."""
    retained = suppress_duplicates(boxes, confidences, max_iou)
    weights = (compute_iou(boxes[retained, None], boxes) >= max_iou) * confidences**2
    return np.column_stack([weights @ boxes / weights.sum(1, keepdims=True), confidences[retained]])
