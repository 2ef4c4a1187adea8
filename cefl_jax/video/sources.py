"""The sources of a scan's boxes: a detector, or a file that another tool wrote."""

import collections
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import NO_TRACK, Detections
from cefl_jax.video.detectors.default_detector import fetch_default_detector
from cefl_jax.video.detectors.onnx_detector import OnnxDetector
from reid_core.errors import InputError, require

if TYPE_CHECKING:
    from cefl_jax.video.detector import Detector, Detr

type DetectorArgument = Detector | str | os.PathLike[str]
"""A function; an `.onnx` file; a DETR's directory or Hub name; or empty, for YOLOX-nano."""

_INPUT_SIZES = np.array([416, 512, 640, 768, 960, 1280, 1600, 1920, 2560])  # Long sides, in pixels.
_MAX_UPSCALE = 2
_MAX_FRAME_FRACTION = 2 / 3  # Finer detail than this is mostly blur and compression noise.
_HEIGHT_QUANTILE = 0.25
_EXPECTED_ROWS = (
    "detector must return (n, 5) rows of x, y, width, height and a confidence in [0, 1]"
)


class MotFileSource:
    """A `DetectionSource` of boxes that were read from a file.

    Attributes:
        detections: The boxes that intersect the image.
        has_tracks: Whether they have track IDs, so that they need no association.
    """

    runs_detector = False

    def __init__(self, detections: Detections, image_size: tuple[int, int]) -> None:
        self.detections = _select_visible(detections, image_size)
        self.has_tracks = bool((self.detections.track != NO_TRACK).any())

    def start_chunk(self) -> None:
        """Does nothing, because the source has no state."""

    def has_frame(self, frame_number: int) -> bool:
        """Returns whether the file has rows for this frame. It may cover only every fifth."""
        return len(self.detections.select_frame(frame_number)) > 0

    def detect_people(self, frame_number: int, get_pixels: Callable[[], np.ndarray]) -> Detections:
        """Returns the file's rows for this frame."""
        return self.detections.select_frame(frame_number)


class DetectorSource:
    """A `DetectionSource` that runs a detector, and validates what it returns."""

    runs_detector = True

    def __init__(self, detector: "Detector") -> None:
        self._detector = detector

    def start_chunk(self) -> None:
        """Does nothing, because the source has no state."""

    def has_frame(self, frame_number: int) -> bool:
        """Returns true, because any frame can be searched."""
        return True

    def detect_people(self, frame_number: int, get_pixels: Callable[[], np.ndarray]) -> Detections:
        """Returns the people in the frame."""
        pixels = get_pixels()
        rows = _validate_rows(self._run_detector(pixels))
        detections = Detections.from_columns(frame_number, rows[:, :4], rows[:, 4])
        return _select_visible(detections, pixels.shape[:2])

    def _run_detector(self, pixels: np.ndarray) -> object:
        return self._detector(pixels.copy())  # A user's detector may write to its argument.


class AdaptiveOnnxSource(DetectorSource):
    """Runs a resizable detector at the input size that the people of recent keyframes need.

    Each chunk starts with a probe at full resolution, which finds people too small for the rest.
    """

    def __init__(self, detector: OnnxDetector, config: TrackerConfig) -> None:
        super().__init__(detector)
        self._network = detector
        self._config = config
        self._heights: collections.deque[np.ndarray] = collections.deque(
            maxlen=config.sizing_window
        )

    def start_chunk(self) -> None:
        """Forgets the people's heights, so that the next keyframe is probed."""
        self._heights.clear()

    def _run_detector(self, pixels: np.ndarray) -> np.ndarray:
        long_side = max(pixels.shape[:2])
        if not self._heights:
            self._detect_at_size(pixels, int(np.clip(long_side, *_INPUT_SIZES[[0, -1]])))
        size = choose_input_size(np.concatenate(self._heights), long_side, self._config)
        return self._detect_at_size(pixels, size)

    def _detect_at_size(self, pixels: np.ndarray, size: int) -> np.ndarray:
        rows = self._network.with_size(size)(pixels)
        self._heights.append(rows[rows[:, 4] >= self._config.presence_confidence, 3])
        return rows


class AdaptiveDetrSource(DetectorSource):
    """Runs DETR at `long_side` pixels, or else at the size that each chunk's first frame needs."""

    def __init__(self, detector: "Detr", long_side: int | None) -> None:
        super().__init__(detector)
        self._network = detector
        self._long_side = long_side
        self._resized: Detr | None = None

    def start_chunk(self) -> None:
        """Forgets the input size."""
        self._resized = None

    def _run_detector(self, pixels: np.ndarray) -> np.ndarray:
        if self._long_side:
            aspect_ratio = min(pixels.shape[:2]) / max(pixels.shape[:2])
            return self._network.at(round(self._long_side * aspect_ratio))(pixels)
        self._resized = self._resized or self._network.sized_for([pixels])
        return self._resized(pixels)


def load_detector_source(detector: DetectorArgument, config: TrackerConfig) -> DetectorSource:
    """Returns the source for the `detector` argument of `track`.

    Args:
        detector: The detector, or where to load it from.
        config: Supplies `detector_size`, and the settings of ONNX detectors.

    Raises:
        InputError: If the detector cannot be loaded, or cannot run at `config.detector_size`.
    """
    size = config.detector_size
    if callable(detector):
        require(size is None, f"detector_size={size} cannot resize a detector that is a function.")
        return DetectorSource(detector)
    path = Path(detector).expanduser() if detector else fetch_default_detector()
    if path.suffix.lower() != ".onnx" and not path.is_file():
        from cefl_jax.video.detector import Detr  # Imports Flax, which takes a second.

        return AdaptiveDetrSource(Detr(detector), size)
    network = OnnxDetector(path, config)
    if size is None and network.is_resizable:
        return AdaptiveOnnxSource(network, config)
    return DetectorSource(network.with_size(size or network.size))


def describe_detector(detector: DetectorArgument) -> str:
    """Returns the name under which a run records its detector."""
    if not callable(detector):
        return str(detector)
    from cefl_jax.video.detector import Detr

    if isinstance(detector, Detr):
        return f"{detector.name} at {detector.short_side}"
    return "a function"


def choose_input_size(heights: np.ndarray, long_side: int, config: TrackerConfig) -> int:
    """Returns the long side of the detector's input, in pixels.

    Args:
        heights: The heights of people in recent frames, in the frames' pixels.
        long_side: Of the frames.
        config: The target height and the limits.
    """
    size = float(config.empty_scene_size)
    if len(heights):
        size = long_side * config.target_person_height / np.quantile(heights, _HEIGHT_QUANTILE)
    limit = max(config.max_detector_size, _MAX_FRAME_FRACTION * long_side)
    size = min(size, limit, _MAX_UPSCALE * long_side)
    return int(_INPUT_SIZES[np.abs(np.log(_INPUT_SIZES / size)).argmin()])


def _validate_rows(result: object) -> np.ndarray:
    try:
        rows = np.asarray(result, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{_EXPECTED_ROWS}: {error}") from error
    rows = rows if rows.size else np.empty((0, 5))
    require(rows.ndim == 2 and rows.shape[1] == 5, f"{_EXPECTED_ROWS}, got shape {rows.shape}.")
    is_valid = np.isfinite(rows).all(1) & (rows[:, 2:] >= 0).all(1) & (rows[:, 4] <= 1)
    require(is_valid.all(), f"{_EXPECTED_ROWS}, got {rows[~is_valid][:1].tolist()}.")
    return rows


def _select_visible(detections: Detections, image_size: tuple[int, ...]) -> Detections:
    """Returns the boxes of which at least one pixel is inside the image."""
    top_left = detections.boxes[:, :2]
    bottom_right = np.minimum(top_left + detections.boxes[:, 2:], image_size[::-1])
    return detections[(bottom_right - np.maximum(top_left, 0) >= 1).all(1)]
