"""Verifies a detections file against the footage's pixels.

When a person leaves a box, the pixels in it change. Boxes of another video, resolution or frame
numbering leave regions that stay unchanged. A moving camera changes all pixels, and passes.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cefl_jax.video import boxes
from reid_core.errors import require

if TYPE_CHECKING:
    from reid_core.video import Footage, Frame

_MAX_FRAME = 3000  # Later boxes are not probed, which bounds the decoding time.
_PROBE_LAGS = 12, 45  # Between a probe's two frames, counted in frames that have boxes.
_PROBE_STRIDE = 3  # Between probed frames, counted likewise.
_VACANT_FRAMES = 3  # A region must have no box for this long, so that a miss does not count.
_MAX_VACANT_IOU = 0.1
_MAX_PROBES_PER_FRAME = 3
_MIN_PROBES = 10
_MAX_PROBES = 60
_MIN_DISTINCT_REGIONS = 4  # Of unchanged probes. A flickering false positive repeats one region.
_MIN_RELATIVE_CONFIDENCE = 0.8  # Of the 95th percentile. It excludes most false positives.
_IMAGE_SIDE = 480  # Frames are compared at this long side, in pixels.
_MIN_PIXEL_CHANGE = 8  # Grey levels.
_LOW_CONTRAST_CHANGE = 0.15  # Of the frame's standard deviation. It applies if it is smaller.
_MIN_CHANGED_FRACTION = 0.1  # Of a vacated box's pixels.
_MAX_UNCHANGED_PROBES = 0.1  # Fraction. Matching files of MOT15 and MOT17 stay below 0.05.


class _Probe(NamedTuple):
    """A box that is occupied in one frame and vacant in a later one."""

    occupied_frame: int
    vacant_frame: int
    box: np.ndarray


def check_motion_matches(
    path: Path, frames: np.ndarray, xywh: np.ndarray, confidences: np.ndarray, footage: "Footage"
) -> None:
    """Raises `InputError` if the boxes move where the footage does not change.

    Args:
        path: The boxes' file, for the message.
        frames: `(n,)` sorted frame numbers.
        xywh: `(n, 4)` boxes in the footage's pixels.
        confidences: `(n,)`. Only the most confident boxes are probed.
        footage: The footage, of which only the probed range is decoded.
    """
    probes = list(itertools.islice(_iter_probes(frames, xywh, confidences), _MAX_PROBES))
    if len(probes) < _MIN_PROBES:
        return
    is_unchanged = _measure_changed_fractions(probes, footage) < _MIN_CHANGED_FRACTION
    unchanged_probes = list(itertools.compress(probes, is_unchanged))
    height, width = footage.frame_shape
    require(
        len(unchanged_probes) <= _MAX_UNCHANGED_PROBES * len(probes)
        or _count_distinct_regions(unchanged_probes) < _MIN_DISTINCT_REGIONS,
        f"{path} does not match the footage of {footage.name}: under {is_unchanged.sum()} of "
        f"{len(probes)} moving boxes, the image does not change.",
        f"Check that the file is for this video, that its boxes are for {width} x {height} pixels, "
        "and that its frame numbers count every frame (1, 6, 11 for every fifth, not 1, 2, 3).",
    )


def _iter_probes(frames: np.ndarray, xywh: np.ndarray, confidences: np.ndarray) -> Iterator[_Probe]:
    if not len(frames):
        return
    is_confident = confidences >= max(
        0.5, _MIN_RELATIVE_CONFIDENCE * np.quantile(confidences, 0.95)
    )
    numbers, starts = np.unique(frames, return_index=True)
    bounds = np.append(starts, len(frames))
    frame_count = np.sum(numbers <= _MAX_FRAME)
    for index, lag in itertools.product(range(0, frame_count, _PROBE_STRIDE), _PROBE_LAGS):
        if (later_index := index + lag) >= frame_count:
            continue
        rows = slice(bounds[index], bounds[index + 1])
        candidates = xywh[rows][is_confident[rows]]
        later_boxes = xywh[bounds[later_index + 1 - _VACANT_FRAMES] : bounds[later_index + 1]]
        is_vacated = boxes.compute_iou(candidates[:, None], later_boxes).max(1) < _MAX_VACANT_IOU
        for box in candidates[is_vacated][:_MAX_PROBES_PER_FRAME]:
            yield _Probe(int(numbers[index]), int(numbers[later_index]), box)


def _count_distinct_regions(probes: list[_Probe]) -> int:
    regions = [probes[0].box]
    for probe in probes:
        if boxes.compute_iou(np.array(regions), probe.box).max() < 0.5:
            regions.append(probe.box)
    return len(regions)


def _measure_changed_fractions(probes: list[_Probe], footage: "Footage") -> np.ndarray:
    """Returns each probe's fraction of changed pixels, or NaN if its frames do not exist."""
    numbers = {number for probe in probes for number in probe[:2]}
    frames: Iterator[Frame]
    if footage.is_seekable:
        frames = (x for n in sorted(numbers) for x in itertools.islice(footage.frames(n), 1))
    else:
        frames = itertools.islice(footage.frames(), max(numbers))
    images = {frame.number: frame.grey(_IMAGE_SIDE) for frame in frames if frame.number in numbers}
    scale = min(1, _IMAGE_SIDE / max(footage.frame_shape))
    fractions = np.full(len(probes), np.nan)
    for index, probe in enumerate(probes):
        if probe.vacant_frame in images:
            before, after = (boxes.crop_box(images[n], probe.box * scale) for n in probe[:2])
            contrast = float(images[probe.vacant_frame].std())
            threshold = min(_MIN_PIXEL_CHANGE, _LOW_CONTRAST_CHANGE * contrast)
            fractions[index] = np.mean(np.abs(before.astype(int) - after) > threshold)
    return fractions
