"""The person detector protocol, and its implementation with DETR."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
from PIL import Image
from scipy.special import softmax

from cefl_jax.video import boxes
from cefl_jax.video.detectors.detr_inference import CompiledDetr
from cefl_jax.video.detectors.detr_weights import read_detr
from reid_core import images
from reid_core.errors import require
from reid_core.images import Size

Detector = Callable[[np.ndarray], np.ndarray]
"""Maps an `(h, w, 3)` RGB uint8 frame to `(n, 5)` rows of x, y, w, h (pixels) and confidence."""

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
MIN_CONFIDENCE = 0.3  # Of a returned detection.

_NMS_IOU = 0.7  # Above it, the box with the lower confidence is a duplicate.
_PART_CONTAINMENT = 0.9  # The fraction of a body part's box that lies inside the body's box.
_MAX_PART_CONFIDENCE = 0.8  # From this confidence up, a contained box is a separate person.

_STRIDE = 32  # Of the backbone, in pixels.
# Aspect ratios are rounded to its powers, which include 4:3 and 16:9 and distort others by <= 7%.
_ASPECT_STEP = math.sqrt(4 / 3)
_MAX_INPUT_SIZE = 800, 1536  # Short and long side. DETR was trained at up to 800 x 1,333.
_TILE_OVERLAP = 192  # Pixels.
_TILE_BORDER = 4  # Pixels. A box this close to an interior tile edge is truncated.

_SHORT_SIDES = 320, 384, 480, 576, 672, 800, 1088, 1440, 2176  # The candidates of `sized_for`.
_PROBE_SHORT_SIDES = 480, 800, 1440  # At which `sized_for` measures people.
_MAX_PROBE_DOWNSCALE = 1.5
_MAX_UPSCALE = 1.25
_MIN_PROBE_CONFIDENCE = 0.95
_MIN_PROBE_DETECTIONS = 3
_MIN_PERSON_HEIGHT = 52  # In input pixels, at `_HEIGHT_QUANTILE` of the detections.
_HEIGHT_QUANTILE = 0.25


class Detr:
    """A `Detector` that runs DETR. It is thread-safe.

    It returns people with a confidence of at least 0.3, in order of decreasing confidence.

    Args:
        name: A Hugging Face Hub name, or a directory with `config.json` and `model.safetensors`.
        short_side: Frames are scaled to this many pixels on their short side. Above 800, they are
            split into overlapping tiles.

    References:
        Carion et al., "End-to-End Object Detection with Transformers", ECCV 2020.
    """

    def __init__(
        self, name: str | os.PathLike[str] = DEFAULT_DETECTOR, short_side: int = 480
    ) -> None:
        self.name = os.fspath(name)
        self.short_side = _validate_short_side(short_side)
        self._network = CompiledDetr(read_detr(name))

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        return self.each([frame])[0]

    def each(self, frames: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Detects people in several frames, across CPU cores or in accelerator batches.

        Args:
            frames: `(h, w, 3)` RGB uint8 arrays.

        Returns:
            For each frame, `(n, 5)` rows of x, y, width, height and confidence.
        """
        tilings = [_FrameTiling(frame, self.short_side) for frame in frames]
        results = iter(self._detect_people([view for tiling in tilings for view in tiling.views]))
        return [x.merge_detections([next(results) for _ in x.views]) for x in tilings]

    def at(self, short_side: int) -> Self:
        """Returns a detector with another `short_side`, which shares this one's weights.

        Each input shape is compiled once, which takes seconds, so use few sizes.
        """
        detector = copy.copy(self)
        detector.short_side = _validate_short_side(short_side)
        return detector

    def sized_for(self, frames: Iterable[np.ndarray]) -> Self:
        """Selects the smallest input size at which 75% of the people are at least 52 pixels tall.

        Args:
            frames: Sample frames. They are probed near their native resolution, so that small
                people count. With fewer than three detections, the probe's size is used.

        Returns:
            This detector at the selected size.
        """
        samples = list(frames)
        if not samples:
            return self
        native_side = min(samples[0].shape[:2])
        probe_sides = (x for x in _PROBE_SHORT_SIDES if x * _MAX_PROBE_DOWNSCALE >= native_side)
        required_side = probe_side = next(probe_sides, _PROBE_SHORT_SIDES[-1])
        detections = np.concatenate(self.at(probe_side).each(samples))
        heights = detections[detections[:, 4] >= _MIN_PROBE_CONFIDENCE, 3]
        if len(heights) >= _MIN_PROBE_DETECTIONS:
            small_height = np.quantile(heights, _HEIGHT_QUANTILE)
            required_side = native_side * _MIN_PERSON_HEIGHT / small_height
        sides = [x for x in _SHORT_SIDES if x <= native_side * _MAX_UPSCALE] or [_SHORT_SIDES[0]]
        return self.at(next((side for side in sides if side >= required_side), sides[-1]))

    def _detect_people(self, views: list[np.ndarray]) -> list[np.ndarray]:
        """Returns each view's `(n, 5)` detections, in that view's pixels."""
        detections = []
        for view, (logits, relative_boxes) in zip(views, self._network(views), strict=True):
            confidences = softmax(logits, axis=-1)[:, self._network.person_class]
            centres, sizes = np.split(relative_boxes * np.tile(view.shape[1::-1], 2), 2, axis=1)
            rows = np.c_[centres - sizes / 2, sizes, confidences]
            detections.append(rows[confidences >= MIN_CONFIDENCE])
        return detections


class _FrameTiling:
    """A frame's network inputs, all of one shape: the tiles, then an overview if it is tiled."""

    def __init__(self, frame: np.ndarray, short_side: int) -> None:
        require(
            frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3 and frame.size,
            f"frame must be (height, width, 3) uint8, got {frame.shape} {frame.dtype}.",
        )
        self.frame_size = frame.shape[:2]
        self.input_size = _compute_input_size(frame.shape[:2], short_side)
        limits = _MAX_INPUT_SIZE if frame.shape[0] <= frame.shape[1] else _MAX_INPUT_SIZE[::-1]
        (height, tops), (width, lefts) = map(_split_axis_into_tiles, self.input_size, limits)
        image = Image.fromarray(frame)
        pixels = images.resize_image(image, self.input_size)
        self.tile_origins = list(itertools.product(lefts, tops))
        self.views = [pixels[y : y + height, x : x + width] for x, y in self.tile_origins]
        if len(self.views) > 1:  # An overview finds the people who fit in no tile.
            self.overview_scale = min(height / self.input_size[0], width / self.input_size[1])
            rows, columns = (max(1, round(side * self.overview_scale)) for side in self.input_size)
            padding = [(0, height - rows), (0, width - columns), (0, 0)]
            self.views.append(np.pad(images.resize_image(image, (rows, columns)), padding))

    def merge_detections(self, detections: list[np.ndarray]) -> np.ndarray:
        """Maps the views' detections to the frame's pixels, and applies NMS."""
        if len(detections) > 1:
            overview = detections[-1] / [*[self.overview_scale] * 4, 1]
            large = overview[overview[:, 2:4].max(1) > _TILE_OVERLAP - 4 * _TILE_BORDER]
            detections = [*map(self._drop_truncated_boxes, detections, self.tile_origins), large]
        rows = np.concatenate(detections)
        scale = np.divide(self.frame_size, self.input_size)[::-1]
        top_left = np.clip(rows[:, :2] * scale, 0, self.frame_size[::-1])
        bottom_right = np.clip((rows[:, :2] + rows[:, 2:4]) * scale, 0, self.frame_size[::-1])
        sizes = bottom_right - top_left
        return suppress_duplicates(np.c_[top_left, sizes, rows[:, 4]][sizes.min(1) >= 1])

    def _drop_truncated_boxes(self, rows: np.ndarray, tile_origin: tuple[int, int]) -> np.ndarray:
        """Drops boxes on a tile's interior edges, and maps the others to input pixels."""
        origin = np.array(tile_origin)
        tile_size = np.array(self.views[0].shape[1::-1])
        touches_start = (rows[:, :2] < _TILE_BORDER) & (origin > 0)
        touches_end = (rows[:, :2] + rows[:, 2:4] > tile_size - _TILE_BORDER) & (
            origin + tile_size < self.input_size[::-1]
        )
        intact = rows[~(touches_start | touches_end).any(1)]
        return np.hstack([intact[:, :2] + origin, intact[:, 2:]])


def suppress_duplicates(detections: np.ndarray) -> np.ndarray:
    """Applies greedy non-maximum suppression (NMS), which also removes boxes on body parts.

    Args:
        detections: `(n, 5)` rows of x, y, width, height and confidence.

    Returns:
        The remaining `(k, 5)` rows, in order of decreasing confidence.
    """
    detections = detections[np.argsort(-detections[:, 4], kind="stable")]
    xywh = detections[:, :4]
    intersections = boxes.compute_intersection_areas(xywh[:, None], xywh)
    is_contained = intersections > _PART_CONTAINMENT * boxes.compute_areas(xywh)[:, None]
    is_duplicate = boxes.compute_iou(xywh[:, None], xywh) > _NMS_IOU
    is_duplicate |= is_contained & (detections[:, 4:] < _MAX_PART_CONFIDENCE)
    keep_indices: list[int] = []
    for index in range(len(detections)):
        if not is_duplicate[index, keep_indices].any():
            keep_indices.append(index)
    return detections[keep_indices]


def _validate_short_side(short_side: int) -> int:
    require(
        _STRIDE <= short_side <= _SHORT_SIDES[-1],
        f"short_side must be from {_STRIDE} to {_SHORT_SIDES[-1]}, got {short_side!r}.",
    )
    return int(short_side)


def _compute_input_size(size: Size, short_side: int) -> Size:
    """Rounds to multiples of the stride and to few aspect ratios, since each shape is compiled."""
    aspect = _ASPECT_STEP ** round(math.log(max(size) / min(size), _ASPECT_STEP))
    short, long = (_STRIDE * round(side / _STRIDE) for side in (short_side, short_side * aspect))
    return (short, long) if size[0] <= size[1] else (long, short)


def _split_axis_into_tiles(length: int, max_length: int) -> tuple[int, list[int]]:
    """Returns the length and the offsets of the fewest overlapping tiles that cover one axis."""
    count = max(1, math.ceil((length - _TILE_OVERLAP) / (max_length - _TILE_OVERLAP)))
    tile_length = _STRIDE * math.ceil((length + (count - 1) * _TILE_OVERLAP) / count / _STRIDE)
    return tile_length, np.linspace(0, length - tile_length, count).round().astype(int).tolist()
