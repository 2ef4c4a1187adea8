"""Finds the track segments in which a person walks in a straight line, unoccluded."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.ndimage import uniform_filter1d

from cefl_jax.video import boxes
from cefl_jax.video.mot_format import BOX, FRAME, TRACK

_MIN_SECONDS = 1.5  # Of a segment.
_MAX_SECONDS = 6  # A longer segment is split.
_MIN_FRAMES = 8  # Of a segment, whatever the frame rate.
_MIN_HEIGHT = 32  # Of a box, in pixels.
_MAX_OCCLUSION = 0.05  # The fraction of a box's area that other boxes may overlap.
_MIN_SPEED = 0.25  # Body heights per second.
_MIN_DISTANCE = 1.0  # Body heights. One stride is about 0.8.
_MAX_DEVIATION = 0.2  # From a straight line, in body heights.


def find_gait_segments(rows: np.ndarray, size: tuple[int, int], fps: float) -> list[np.ndarray]:
    """Selects the parts of tracks that are usable for gait recognition.

    Args:
        rows: `(n, 7)` MOT rows sorted by frame. The confidence column is optional.
        size: The footage's height and width.
        fps: The footage's frame rate.

    Returns:
        Each segment's rows, which have one track and consecutive frames, sorted by first frame.
    """
    visible = rows[_is_fully_visible(rows, size)]
    visible = visible[np.argsort(visible[:, TRACK], kind="stable")]
    is_break = (np.diff(visible[:, FRAME]) != 1) | (np.diff(visible[:, TRACK]) != 0)
    min_frames = max(_MIN_FRAMES, round(_MIN_SECONDS * fps))
    segments = [
        run[frame_slice]
        for run in np.split(visible, np.flatnonzero(is_break) + 1)
        if len(run) >= min_frames
        # A typical lens has a focal length of about the frame's long side.
        for frame_slice in _find_walking_slices(run[:, BOX], max(size), fps, min_frames)
    ]
    return sorted(segments, key=lambda segment: segment[0, FRAME])


def _is_fully_visible(rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    xywh = rows[:, BOX]
    is_unoccluded = []
    for frame_boxes in np.split(xywh, np.flatnonzero(np.diff(rows[:, FRAME])) + 1):
        overlap = boxes.compute_intersection_areas(frame_boxes[:, None], frame_boxes)
        np.fill_diagonal(overlap, 0)
        is_unoccluded.append(overlap.sum(1) <= _MAX_OCCLUSION * boxes.compute_areas(frame_boxes))
    is_inside = (xywh[:, :2] >= 1) & (xywh[:, :2] + xywh[:, 2:] <= np.subtract(size[::-1], 1))
    conditions = np.concatenate(is_unoccluded), is_inside.all(1), xywh[:, 3] >= _MIN_HEIGHT
    return np.all(conditions, axis=0)


def _find_walking_slices(
    xywh: np.ndarray, focal_length: float, fps: float, min_frames: int
) -> Iterator[slice]:
    smoothed = uniform_filter1d(xywh, 2 * round(fps / 2) + 1, axis=0, mode="nearest")
    centres = boxes.compute_centres(smoothed)
    heights = smoothed[:, 3]
    # In body heights per frame. The third axis is depth, from the change in the box's height.
    velocities = np.c_[
        np.gradient(centres, axis=0) / heights[:, None], np.gradient(focal_length / heights)
    ]
    is_moving = np.linalg.norm(velocities, axis=1) * fps >= _MIN_SPEED
    moving_ranges = np.flatnonzero(np.diff(is_moving, prepend=False, append=False)).reshape(-1, 2)
    for first, stop in moving_ranges:
        for start, end in _split_at_turns(centres, heights, (first, stop), min_frames):
            count = math.ceil((end - start) / max(2 * min_frames, _MAX_SECONDS * fps))
            for indices in np.array_split(np.arange(start, end), count):
                if np.linalg.norm(velocities[indices].sum(0)) >= _MIN_DISTANCE:
                    yield slice(indices[0], indices[-1] + 1)


def _split_at_turns(
    centres: np.ndarray, heights: np.ndarray, index_range: tuple[int, int], min_frames: int
) -> Iterator[tuple[int, int]]:
    """Yields the straight index ranges of a path, by the Ramer-Douglas-Peucker algorithm."""
    stack = [index_range]
    while stack:
        start, end = stack.pop()
        if end - start < min_frames:
            continue
        path = centres[start:end] - centres[start]
        progress = np.clip(path @ path[-1] / max(path[-1] @ path[-1], 1e-9), 0, 1)
        offsets = path - progress[:, None] * path[-1]
        deviations = np.linalg.norm(offsets, axis=1) / heights[start:end]
        if deviations.max() <= _MAX_DEVIATION:
            yield start, end
        else:
            turn_index = start + int(deviations.argmax())
            stack += [(start, turn_index), (turn_index, end)]
