"""Classifies a query image as a crop or a whole frame, and detects the people in frames."""

import functools
import importlib.util
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from PIL import Image

from cefl_jax.data import image_regions, loading
from cefl_jax.data.records import Crops, Record
from reid_core import log
from reid_core.errors import InputError, require
from reid_core.text import format_count, format_list

if TYPE_CHECKING:
    from cefl_jax.video.detector import Detector

ImageKind = Literal["auto", "crops", "frames"]

_MIN_CONFIDENCE = 0.5  # Higher than for tracking, since every detection becomes a query.
_MIN_FRAME_SIDE = 300  # Pixels, on the longer side. Crops are often stored at 224 or 256 square.
_MIN_CROP_ASPECT = 1.4  # Height divided by width.
_MIN_FRAME_ASPECT = 1.2  # Width divided by height.
_MIN_VERTICAL_FRAME_HEIGHT = 640  # Pixels.
_VERTICAL_FRAME_ASPECTS = (3 / 2, 16 / 9, 19.5 / 9, 20 / 9)  # Photographs, video, phone screens.
_ASPECT_TOLERANCE = 0.005  # Relative.


def classify_query_image(width: int, height: int) -> ImageKind:
    """Returns the kind of image that has this size in pixels, or `auto` if that is ambiguous.

    >>> [classify_query_image(*size) for size in [(64, 128), (1920, 1080), (1080, 1920)]]
    ['crops', 'frames', 'auto']
    """
    may_be_vertical_frame = height >= _MIN_VERTICAL_FRAME_HEIGHT and any(
        abs(height / width / aspect - 1) < _ASPECT_TOLERANCE for aspect in _VERTICAL_FRAME_ASPECTS
    )
    is_tall = height >= _MIN_CROP_ASPECT * width
    if max(width, height) < _MIN_FRAME_SIDE or (is_tall and not may_be_vertical_frame):
        return "crops"
    return "frames" if width >= _MIN_FRAME_ASPECT * height else "auto"


def detect_query_people(
    images: Crops, kind: ImageKind, detector: "Detector | None", only_if_ambiguous: bool = False
) -> Crops:
    """Returns the `images`, with each whole frame replaced by the people who are detected in it.

    Args:
        images: Crops and frames.
        kind: The kind of all the images, or `auto` to classify each by its size.
        detector: Defaults to YOLOX-nano.
        only_if_ambiguous: Whether `kind` applies only to images of an ambiguous size.
    """
    require(kind in get_args(ImageKind), f"pictures must be auto, crops or frames, got {kind!r}.")
    kinds = [kind] * len(images)
    if kind == "auto" or only_if_ambiguous:
        inferred = loading.map_with_prefetch(
            functools.partial(_classify_image, images), range(len(images))
        )
        kinds = [kind if inferred_kind == "auto" else inferred_kind for inferred_kind in inferred]
    ambiguous_paths = [images.paths[index] for index, kind in enumerate(kinds) if kind == "auto"]
    require(
        not ambiguous_paths,
        "By its size, this may be a crop of one person or a whole frame: "
        f"{format_list(ambiguous_paths, 3)}",
        "Pass --pictures crops or --pictures frames (in Python, pictures=).",
    )
    if "frames" not in kinds:
        return images
    detector = detector or _load_default_detector()
    names = []
    for index, image_kind in log.track_progress(enumerate(kinds), len(kinds), "Detecting people"):
        if image_kind == "frames":
            names += _detect_regions(images, index, detector)
        else:
            names.append(images.paths[index])
    require(names, "No person was detected. If the image is one person, pass --pictures crops.")
    read_region = functools.partial(image_regions.read_region, read=images.read)
    return Crops.of(map(Record, dict.fromkeys(names)), read_region)


def _try_open_image(images: Crops, index: int) -> Image.Image | None:
    """Unreadable images are reported later, when they are embedded."""
    try:
        return loading.open_image(images, index)
    except InputError:
        return None


def _classify_image(images: Crops, index: int) -> ImageKind:
    has_box = images.sightings is not None and not np.isnan(images.sightings[index, 2:]).any()
    image = _try_open_image(images, index)
    if image is None or (has_box and images.tables):
        return "crops"
    return classify_query_image(*image.size)


def _detect_regions(images: Crops, index: int, detector: "Detector") -> list[str]:
    """Returns a name of the form `PATH#xywh=X,Y,W,H` for each person, from left to right."""
    path = images.paths[index]
    image = _try_open_image(images, index)
    if image is None:
        return [path]
    detections = np.asarray(detector(np.asarray(image)), float).reshape(-1, 5)
    top_left = np.clip(detections[:, :2].round(), 0, image.size)
    bottom_right = np.clip((detections[:, :2] + detections[:, 2:4]).round(), 0, image.size)
    has_area = (bottom_right > top_left).all(axis=1)
    boxes = np.hstack([top_left, bottom_right - top_left])[has_area].astype(int)
    log_message = log.info if len(boxes) else log.warn
    log_message(
        f"{path} is read as a whole frame, with {format_count(len(boxes), 'person', 'people')}."
    )
    return [image_regions.format_region(path, box) for box in sorted(boxes.tolist())]


def _load_default_detector() -> "Detector":
    require(
        all(map(importlib.util.find_spec, ("cv2", "onnx"))),
        "Search by a whole frame needs OpenCV and ONNX: pip install '.[video]'",
    )
    from cefl_jax.video.config import TrackerConfig
    from cefl_jax.video.sources import load_detector_source

    source = load_detector_source("", TrackerConfig())

    def detect_people(frame: np.ndarray) -> np.ndarray:
        source.start_chunk()  # Each frame gets the input size that its own people need.
        detections = source.detect_people(1, lambda: frame)
        confident = detections[detections.confidence >= _MIN_CONFIDENCE]
        return np.column_stack([confident.boxes, confident.confidence])

    return detect_people
