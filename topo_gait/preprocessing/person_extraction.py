"""Extracts the person from each mask, and selects the frames that show the whole body."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_core.numba_kernels import compile_kernel
from topo_gait.errors import UnusableWalk
from topo_gait.kernels import create_union_find, find_root_key
from topo_gait.preprocessing.masks import FOREGROUND_THRESHOLD, normalize_masks

_MIN_FRAMES = 4
_MIN_BODY_HEIGHT = 16  # Pixels.
_MIN_COMPONENT_AREA = 0.02  # Of the largest component's. A smaller one cannot extend the box.
_MIN_SHADOW_WIDTH = 0.55  # Body heights. Two feet end to end span about 0.35.
_MAX_HEIGHT_DEVIATION = 0.15  # Relative to the running median of the height.
_MEDIAN_RADIUS = 10  # Frames on each side, for that running median.
_MIN_RELATIVE_AREA = 0.6  # Of the walk's median area, after scaling to equal height.
_MIN_SECOND_PERSON_HEIGHT = 0.3  # Body heights, for a component away from the body.
_MIN_ADJACENT_PERSON_HEIGHT = 0.7  # Body heights, next to the body. A detached limb is shorter.


class SilhouetteSequence(NamedTuple):
    """The usable frames of a walk, with everything except the person erased."""

    masks: np.ndarray  # (t, h, w) uint8.
    top: np.ndarray  # (t,): the body's first row.
    height: np.ndarray  # (t,): the body's height in rows.
    row_mass: np.ndarray  # (t, h): each row's sum of grey levels.
    row_moment: np.ndarray  # (t, h): each row's sum of grey level times x coordinate.
    dropped_frame_count: int  # Frames that were blank or showed part of a body.


def extract_person(frames: ArrayLike) -> SilhouetteSequence:
    """Removes noise, shadows and incomplete frames from a walk.

    Args:
        frames: Masks in any encoding that `normalize_masks` accepts.

    Returns:
        The cleaned silhouettes.

    Raises:
        UnusableWalk: If too few frames show a whole body, or if a second person is visible.
    """
    masks, boxes, row_mass, row_moment, second_boxes = _clean_masks(normalize_masks(frames))
    indices = _select_complete_frames(boxes, row_mass.sum(axis=1), frame_width=masks.shape[2])
    if len(indices) < _MIN_FRAMES:
        raise UnusableWalk(
            f"{len(indices)} of {len(masks)} frames show a whole body at least {_MIN_BODY_HEIGHT} "
            f"pixels tall; a walk needs at least {_MIN_FRAMES}"
        )
    if _has_second_person(second_boxes):
        raise UnusableWalk("the clip shows two people or more: trim or crop it to one")
    top, bottom = boxes[indices, :2].T
    return SilhouetteSequence(
        masks=masks[indices],
        top=top,
        height=bottom - top,
        row_mass=row_mass[indices],
        row_moment=row_moment[indices],
        dropped_frame_count=len(masks) - len(indices),
    )


def _has_second_person(second_boxes: np.ndarray) -> bool:
    """Returns whether a second component persists and moves, unlike noise or a static object."""
    detected = second_boxes[second_boxes[:, 0] > 0]
    if len(detected) < max(_MIN_FRAMES, 0.1 * len(second_boxes)):
        return False
    low, high = np.quantile(detected[:, 1:], [0.1, 0.9], axis=0)
    return bool((high - low).max() > 0.1 * np.median(detected[:, 0]))


def _select_complete_frames(boxes: np.ndarray, area: np.ndarray, frame_width: int) -> np.ndarray:
    top, bottom, left, right = boxes.T
    height = bottom - top
    indices: np.ndarray = np.flatnonzero(height >= _MIN_BODY_HEIGHT)
    if len(indices) == 0:
        return indices
    # In a tight crop, a long stride touches the sides although the person is fully visible.
    if frame_width > 1.2 * height.max():
        indices = indices[(left[indices] > 0) & (right[indices] < frame_width)]
    if len(indices) == 0:
        return indices
    indices = indices[height[indices] > 0.3 * height[indices[area[indices].argmax()]]]
    height_deviation = abs(height[indices] / _compute_running_median(height[indices]) - 1)
    indices = indices[height_deviation <= _MAX_HEIGHT_DEVIATION]
    if len(indices) > 0:
        scaled_area = area[indices] / height[indices] ** 2
        indices = indices[scaled_area >= _MIN_RELATIVE_AREA * np.median(scaled_area)]
    return np.asarray(indices)


def _compute_running_median(values: np.ndarray) -> np.ndarray:
    """Replaces SciPy's median filter, whose import would slow down every `identify` command."""
    if len(values) == 0:
        return values
    padded = np.pad(values, _MEDIAN_RADIUS, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MEDIAN_RADIUS + 1)
    medians: np.ndarray = np.median(windows, axis=1)
    return medians


@compile_kernel
def _clean_masks(masks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Keeps only the body in each frame.

    It works on run-length encodings, and takes under a third of the time of `scipy.ndimage.label`.

    Returns:
        The cleaned masks; `(t, 4)` body boxes as (top, bottom, left, right); `(t, h)` row masses;
        `(t, h)` row moments; and the `(t, 4)` results of `_find_second_person`.
    """
    frame_count, height, width = masks.shape
    cleaned = np.zeros_like(masks)
    body_boxes = np.zeros((frame_count, 4), np.int64)
    row_mass = np.zeros((frame_count, height))
    row_moment = np.zeros((frame_count, height))
    second_boxes = np.zeros((frame_count, 4), np.int64)
    run_buffer = np.empty((height * (width // 2 + 1), 3), np.int64)
    for t in range(frame_count):
        runs = _encode_runs(masks[t], run_buffer)
        if len(runs) == 0:
            continue
        labels = _label_components(runs)
        areas, boxes = _measure_components(runs, labels)
        is_body = _select_body_components(areas, boxes)
        second_boxes[t] = _find_second_person(areas, boxes, is_body)
        runs = _remove_shadow(runs[is_body[labels]])
        top = runs[0, 0]
        bottom = runs[-1, 0] + 1
        left = runs[:, 1].min()
        right = runs[:, 2].max()
        body_boxes[t] = top, bottom, left, right
        for run in range(len(runs)):  # A one-pixel margin preserves the anti-aliased edge.
            for y in range(max(runs[run, 0] - 1, top), min(runs[run, 0] + 2, bottom)):
                for x in range(max(runs[run, 1] - 1, 0), min(runs[run, 2] + 1, width)):
                    cleaned[t, y, x] = masks[t, y, x]
        for y in range(top, bottom):
            mass = 0
            moment = 0
            for x in range(max(left - 1, 0), min(right + 1, width)):
                mass += cleaned[t, y, x]
                moment += cleaned[t, y, x] * x
            row_mass[t, y] = mass
            row_moment[t, y] = moment + mass / 2  # Pixel centres are at x + 0.5.
    return cleaned, body_boxes, row_mass, row_moment, second_boxes


@compile_kernel
def _encode_runs(mask: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """Returns each horizontal foreground run as (row, start column, exclusive end column)."""
    run_count = 0
    height, width = mask.shape
    for y in range(height):
        row_bits = np.uint8(0)
        for x in range(width):
            row_bits |= mask[y, x]
        x = 0 if row_bits > FOREGROUND_THRESHOLD else width
        while x < width:
            start = x
            while x < width and mask[y, x] > FOREGROUND_THRESHOLD:
                x += 1
            if x > start:
                buffer[run_count, 0] = y
                buffer[run_count, 1] = start
                buffer[run_count, 2] = x
                run_count += 1
            x += 1
    return buffer[:run_count]


@compile_kernel
def _label_components(runs: np.ndarray) -> np.ndarray:
    """Labels each run with the index of the first run in its 8-connected component."""
    parents = create_union_find(np.zeros(len(runs), np.uint32))
    first_above = 0
    for run in range(len(runs)):
        row = runs[run, 0]
        start = runs[run, 1]
        end = runs[run, 2]
        while runs[first_above, 0] < row - 1 or (
            runs[first_above, 0] < row and runs[first_above, 2] < start
        ):
            first_above += 1
        above = first_above
        while runs[above, 0] < row and runs[above, 1] <= end:
            root = find_root_key(parents, run)
            root_above = find_root_key(parents, above)
            parents[max(root, root_above)] = min(root, root_above)
            above += 1
    return np.array([find_root_key(parents, run) for run in range(len(runs))])


@compile_kernel
def _measure_components(runs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the components' areas and (top, bottom, left, right) boxes, indexed by label."""
    areas = np.zeros(len(runs), np.int64)
    boxes = np.empty((len(runs), 4), np.int64)
    for run, label in enumerate(labels):
        row = runs[run, 0]
        start = runs[run, 1]
        end = runs[run, 2]
        if label == run:
            boxes[label] = row, row, start, end
        areas[label] += end - start
        boxes[label, 1] = row + 1
        boxes[label, 2] = min(boxes[label, 2], start)
        boxes[label, 3] = max(boxes[label, 3], end)
    return areas, boxes


@compile_kernel
def _select_body_components(areas: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Marks the largest component, and those near enough to be fragments of the same body.

    The allowed gap grows with a component's size. A head therefore joins the legs across a missing
    torso, but a speck joins only if it is inside the body's box.
    """
    is_body = np.zeros(len(areas), np.bool_)
    largest = areas.argmax()
    top, bottom, left, right = boxes[largest]
    for _ in range(3):  # Extending the box can bring another component within range.
        for label in np.flatnonzero(areas):
            y0, y1, x0, x1 = boxes[label]
            size = np.sqrt(areas[label])
            is_near = max(y0 - bottom, top - y1) <= 4 * size and max(x0 - right, left - x1) <= size
            if is_near and areas[label] >= _MIN_COMPONENT_AREA * areas[largest]:
                top = min(top, y0)
                bottom = max(bottom, y1)
                left = min(left, x0)
                right = max(right, x1)
            is_body[label] = top <= y0 and y1 <= bottom and left <= x0 and x1 <= right
    return is_body


@compile_kernel
def _find_second_person(
    areas: np.ndarray, boxes: np.ndarray, is_body: np.ndarray
) -> tuple[int, ...]:
    """Returns (height, width, left, bottom) of another person-shaped component, or zeros."""
    largest = areas.argmax()
    body_boxes = boxes[is_body]
    body_height = body_boxes[:, 1].max() - body_boxes[:, 0].min()
    for label in np.flatnonzero(areas):
        top, bottom, left, right = boxes[label]
        height = bottom - top
        width = right - left
        min_ratio = _MIN_ADJACENT_PERSON_HEIGHT if is_body[label] else _MIN_SECOND_PERSON_HEIGHT
        min_height = max(_MIN_BODY_HEIGHT, body_height * min_ratio)
        is_person_shaped = height >= max(min_height, width) and areas[label] >= 0.08 * height**2
        if label != largest and is_person_shaped:
            return height, width, left, bottom
    return 0, 0, 0, 0


@compile_kernel
def _remove_shadow(runs: np.ndarray) -> np.ndarray:
    """Truncates the body at the first row near the ground with a run too wide to be feet."""
    top = runs[0, 0]
    height = runs[-1, 0] + 1 - top
    for run in range(len(runs)):
        row = runs[run, 0]
        if row > top + 0.85 * height and runs[run, 2] - runs[run, 1] > _MIN_SHADOW_WIDTH * height:
            runs_above_shadow: np.ndarray = runs[runs[:, 0] < row]
            return runs_above_shadow
    return runs
