"""The input conventions and output layouts of the usual ONNX exports of object detectors."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import expit

Outputs = Mapping[str, np.ndarray]
Size = tuple[int, int]
"""Height and width."""

STRIDES = (8, 16, 32)
"""Of the feature maps of every supported YOLO."""
_MAX_RAW_OFFSET = 16  # YOLOX's undecoded centres are offsets of a few cells.
_MAX_NORMALISED_COORDINATE = 2


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to feed one family of exports, and how to read its outputs.

    Attributes:
        name: The family's name.
        decode: Maps the outputs, the input size and the index of the person class to `(n, 4)`
            boxes in input pixels and `(n,)` confidences.
        class_count: The number of classes, or `None` if the outputs do not show it.
        is_bgr_255: Whether the input is BGR from 0 to 255. Otherwise it is RGB from 0 to 1.
        is_stretched: Whether the frame is stretched to the input size. Otherwise it is padded.
    """

    name: str
    decode: Callable[[Outputs, Size, int], tuple[np.ndarray, np.ndarray]]
    class_count: int | None
    is_bgr_255: bool = False
    is_stretched: bool = False


def identify_layout(outputs: Outputs, size: Size, metadata: Mapping[str, str]) -> Layout | None:
    """Identifies an export by the outputs that it gave for an image.

    Args:
        outputs: The graph's outputs by name, in the graph's order.
        size: The height and width of the image.
        metadata: The model's `metadata_props`.

    Returns:
        The layout, or `None` if it is unknown.
    """
    if set(outputs) == {"labels", "boxes", "scores"}:
        return Layout("RT-DETR or D-FINE", _decode_labelled_boxes, None, is_stretched=True)
    if {"logits", "pred_boxes"} <= set(outputs):
        class_count = outputs["logits"].shape[-1]
        return Layout("RT-DETR or D-FINE", _decode_logits, class_count, is_stretched=True)
    task = metadata.get("task", "detect")
    output = _get_first_output(outputs)
    if output.ndim != 2 or task not in ("detect", "segment", "pose"):
        return None
    if len(outputs) > 1 and task != "segment":
        return None
    row_count, column_count = output.shape
    cell_count = len(_make_grid(size))
    if row_count == cell_count and column_count > 5:
        is_decoded = output[:, :2].max() > _MAX_RAW_OFFSET
        decode = _decode_objectness_rows if is_decoded else _decode_yolox_grid
        return Layout("YOLOX", decode, column_count - 5, is_bgr_255=True)
    if row_count == 3 * cell_count and column_count > 5:
        return Layout("YOLOv5", _decode_objectness_rows, column_count - 5)
    if column_count == cell_count and row_count > 4:
        return Layout("Ultralytics YOLO", _decode_class_columns, row_count - 4)
    if "names" not in metadata:  # The remaining shapes are too common to identify an exporter.
        return None
    if "RT-DETR" in metadata.get("description", "").upper().replace("RTDETR", "RT-DETR"):
        is_normalised = np.abs(output[:, :4]).max() < _MAX_NORMALISED_COORDINATE
        if is_normalised and column_count > 4:
            return Layout("Ultralytics RT-DETR", _decode_queries, None, is_stretched=True)
        return None
    if column_count == 6 or task != "detect":
        return Layout("Ultralytics end-to-end YOLO", _decode_selected_rows, None)
    return None


def _get_first_output(outputs: Outputs) -> np.ndarray:
    """Returns the first output without its batch axis."""
    return np.asarray(next(iter(outputs.values()))[0])


@functools.lru_cache(maxsize=16)
def _make_grid(size: Size) -> np.ndarray:
    """Returns the `(cells, 3)` column, row and stride of every cell of the feature maps."""
    levels = []
    for stride in STRIDES:
        rows, columns = np.indices((size[0] // stride, size[1] // stride)).reshape(2, -1)
        levels.append(np.c_[columns, rows, np.full(len(rows), stride)])
    return np.concatenate(levels).astype(np.float32)


def _convert_centre_boxes(boxes: np.ndarray) -> np.ndarray:
    return np.column_stack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, 2:4]])


def _convert_corner_boxes(boxes: np.ndarray) -> np.ndarray:
    return np.column_stack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]])


def _decode_yolox_grid(outputs: Outputs, size: Size, person: int) -> tuple[np.ndarray, np.ndarray]:
    rows = _get_first_output(outputs)
    grid = _make_grid(size)
    boxes = np.c_[rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4])] * grid[:, 2:]
    return _convert_centre_boxes(boxes), rows[:, 4] * rows[:, 5 + person]


def _decode_objectness_rows(
    outputs: Outputs, size: Size, person: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = _get_first_output(outputs)
    return _convert_centre_boxes(rows), rows[:, 4] * rows[:, 5 + person]


def _decode_class_columns(
    outputs: Outputs, size: Size, person: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = _get_first_output(outputs).T
    return _convert_centre_boxes(rows), rows[:, 4 + person]


def _decode_selected_rows(
    outputs: Outputs, size: Size, person: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = _get_first_output(outputs)
    return _convert_corner_boxes(rows), rows[:, 4] * (rows[:, 5] == person)


def _decode_queries(outputs: Outputs, size: Size, person: int) -> tuple[np.ndarray, np.ndarray]:
    """A row has a box and either a confidence for each class, or one confidence and a class."""
    rows = _get_first_output(outputs)
    has_labels = rows.shape[1] == 6 and (rows[:, 5] % 1 == 0).all()
    confidences = rows[:, 4] * (rows[:, 5] == person) if has_labels else rows[:, 4 + person]
    return _convert_centre_boxes(rows) * np.tile(size[::-1], 2), confidences


def _decode_labelled_boxes(
    outputs: Outputs, size: Size, person: int
) -> tuple[np.ndarray, np.ndarray]:
    confidences = outputs["scores"][0] * (outputs["labels"][0] == person)
    return _convert_corner_boxes(outputs["boxes"][0]), confidences


def _decode_logits(outputs: Outputs, size: Size, person: int) -> tuple[np.ndarray, np.ndarray]:
    boxes = _convert_centre_boxes(outputs["pred_boxes"][0]) * np.tile(size[::-1], 2)
    return boxes, expit(outputs["logits"][0, :, person])
