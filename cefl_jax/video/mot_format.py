"""MOTChallenge text files: one row per box, with frame, track, x, y, width, height, confidence."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cefl_jax.video import boxes
from cefl_jax.video.mot_motion_check import check_motion_matches
from cefl_jax.video.mot_parser import normalise_class, parse_box_table
from reid_core import files
from reid_core.errors import require
from reid_core.text import format_list

if TYPE_CHECKING:  # Reading and writing files does not need the `video` extra.
    from reid_core.video import Footage

# The columns of an `(n, 7)` array of rows.
FRAME = 0
TRACK = 1
BOX = slice(2, 6)  # Left, top, width and height, in pixels.
SCORE = 6  # The detection's confidence.
NO_TRACK = -1
"""The track ID of a detection that belongs to no track."""

_MAX_OUTSIDE_FRACTION = 0.1  # Of the boxes, whose centres may lie outside the frame.
_MIN_ROWS_FOR_CORNER_CHECK = 10
_PERSON_CLASS_NAMES = ("person", "people", "pedestrian", "human")


def read_detections(
    path: Path, footage: "Footage", classes: Sequence[str | int] = ()
) -> np.ndarray:
    """Reads a camera's detections or tracks, and verifies that they belong to its footage.

    Args:
        path: A MOTChallenge text file, or a table with a header.
        footage: The camera's footage.
        classes: The values of the file's class column that are people.

    Returns:
        `(n, 7)` rows as from `read_mot_file`, in the footage's displayed pixels.
    """
    rows = read_mot_file(path, classes)
    rows[:, BOX] *= np.tile(footage.stretch, 2)
    frame_count = footage.expected_frames
    if len(rows) and rows[-1, FRAME] > frame_count:  # Headers can understate the length.
        frame_count = footage.count_frames()
    check_matches_footage(path, rows, footage.frame_shape, frame_count)
    check_motion_matches(path, rows[:, FRAME].astype(int), rows[:, BOX], rows[:, SCORE], footage)
    return rows


def read_mot_file(path: Path, classes: Sequence[str | int] = ()) -> np.ndarray:
    """Reads detections or tracks that another tool wrote.

    Args:
        path: A MOTChallenge text file, or a table with a header.
        classes: The values of the file's class column that are people. Required if the file has
            several classes, unless they are names and one of them is "person".

    Returns:
        `(n, 7)` rows sorted by frame, with frames from 1 and confidences in [0, 1]. Track IDs are
        `NO_TRACK` unless the file's IDs follow people from frame to frame.
    """
    rows, line_numbers, row_classes = parse_box_table(path)
    if not len(rows):
        return rows
    rows[:, FRAME] += rows[:, FRAME].min() == 0
    indices = np.arange(len(rows))
    if set(np.unique(rows[:, SCORE])) == {0, 1}:  # Ground truth flags ignored boxes with 0.
        indices = indices[rows[:, SCORE] == 1]
    indices = indices[_select_person_rows(path, row_classes[indices], classes)]
    indices = indices[np.sort(np.unique(rows[indices], axis=0, return_index=True)[1])]
    indices = indices[np.argsort(rows[indices, FRAME], kind="stable")]
    rows = rows[indices]
    rows[:, SCORE] = normalise_confidences(rows[:, SCORE])
    if _has_track_ids(rows):
        _check_unique_track_ids(path, rows, line_numbers[indices])
        rows = rows[rows[:, TRACK] != NO_TRACK]  # Trackers assign -1 to boxes that they reject.
    else:
        rows[:, TRACK] = NO_TRACK
    return np.asarray(rows)


def normalise_confidences(confidences: np.ndarray) -> np.ndarray:
    """Returns `(n,)` confidences in [0, 1]. Any other scale is mapped monotonically to [0.5, 1]."""
    if ((confidences >= 0) & (confidences <= 1)).all() and confidences.any():
        return confidences
    low, high = np.quantile(confidences, [0.05, 0.95])
    if low == high:
        return np.ones(len(confidences))
    return np.asarray(np.interp(confidences, [low, high], [0.5, 1]))


def check_matches_footage(
    path: Path, rows: np.ndarray, size: tuple[int, int], frame_count: int
) -> None:
    """Raises `InputError` if the rows cannot belong to the footage.

    Args:
        path: The rows' file, for messages.
        rows: `(n, 7)` rows sorted by frame.
        size: The footage's height and width.
        frame_count: The footage's approximate frame count.
    """
    if not len(rows):
        return
    height, width = size
    require(
        rows[:, BOX][:, 2:].max() > 2,
        f"{path}: no box exceeds 2 pixels. Give boxes in pixels, not as fractions of the frame.",
    )
    require(
        not _are_corner_pairs(rows[:, BOX], size),
        f"{path} seems to give two corners of each box, and not its width and height. "
        "If so, add a header such as frame,id,x1,y1,x2,y2,confidence.",
    )
    is_outside = (boxes.compute_centres(rows[:, BOX]) > (width, height)).any(1)
    require(
        is_outside.mean() <= _MAX_OUTSIDE_FRACTION,
        f"{path}: many boxes lie outside the footage's {width} x {height} pixels. "
        "Give one file per video, in the same order, at the video's resolution.",
    )
    require(
        rows[-1, FRAME] <= 1.5 * frame_count + 5,
        f"{path} reaches frame {rows[-1, FRAME]:,.0f}, and the footage has about {frame_count:,}. "
        "Give one file per video, in the same order.",
    )


def group_by_frame(rows: np.ndarray) -> Callable[[int], np.ndarray]:
    """Returns a lookup from a frame number to its rows. `rows` must be sorted by frame."""
    frame_numbers = rows[:, FRAME].astype(np.int64)
    return lambda frame: rows[slice(*np.searchsorted(frame_numbers, [frame, frame + 1]))]


def write_mot_file(path: Path, rows: np.ndarray) -> None:
    """Writes `(n, 7)` rows in MOTChallenge's ten columns."""
    with files.replace_atomically(path) as file:
        np.savetxt(file, rows, "%d,%d,%.2f,%.2f,%.2f,%.2f,%.3f,-1,-1,-1")


def _select_person_rows(
    path: Path, row_classes: np.ndarray, classes: Sequence[str | int]
) -> np.ndarray:
    """Returns an `(n,)` mask. `row_classes` is `(n, k)` text, with one column per class column."""
    requested = [classes] if isinstance(classes, str | int) else classes
    selected = [normalise_class(str(value)) for value in requested]
    if not row_classes.shape[1]:
        require(not selected, f"{path} has no class column, so --classes cannot select its rows.")
        return np.ones(len(row_classes), bool)
    values, counts = np.unique(row_classes[:, 0], return_counts=True)
    mask = np.isin(row_classes, selected or _PERSON_CLASS_NAMES).any(1)
    if mask.any():
        return np.asarray(mask)
    summary = format_list(f"{x} ({count:,} rows)" for x, count in zip(values, counts, strict=True))
    require(not selected, f"{path} has no row of --classes {' '.join(selected)}, only: {summary}.")
    require(
        len(values) == 1 and not any(value.isalpha() for value in row_classes[0]),
        f"{path} has the classes {summary}. Pass --classes with the values that are people.",
    )
    return np.ones(len(row_classes), bool)


def _are_corner_pairs(xywh: np.ndarray, size: tuple[int, int]) -> bool:
    """Returns whether the last two columns are the bottom right corner, and not the size.

    Aspect ratio alone is no evidence, because a seated person's box is as wide as it is tall.
    """
    origins, sizes = np.split(xywh, 2, axis=1)
    if len(xywh) < _MIN_ROWS_FOR_CORNER_CHECK or not (sizes > origins).all():
        return False
    ends_far_outside = (origins + 0.75 * sizes > size[::-1]).any(1).mean() > 0.5
    # A corner moves with the origin, so the difference between them varies less than either.
    spreads = origins.std(0)
    follows_origin = (spreads > 0.02 * max(size)) & ((sizes - origins).std(0) < 0.5 * spreads)
    return bool(ends_far_outside or follows_origin.any())


def _check_unique_track_ids(path: Path, rows: np.ndarray, line_numbers: np.ndarray) -> None:
    first_indices = np.unique(rows[:, : TRACK + 1], axis=0, return_index=True)[1]
    for index in np.setdiff1d(np.arange(len(rows)), first_indices):
        require(
            rows[index, TRACK] == NO_TRACK,
            f"{path}, line {line_numbers[index]}: track {rows[index, TRACK]:.0f} is in this frame "
            "twice. If the second column is not a track ID, set it to -1.",
        )


def _has_track_ids(rows: np.ndarray) -> bool:
    """Detectors fill the column with a constant, or with a per-file or per-frame box index."""
    track_ids = rows[:, TRACK]
    frames = rows[:, FRAME]
    is_single_track = (np.diff(frames) > 0).all() and track_ids[0] > 0
    if len(np.unique(track_ids)) == len(rows) or (np.ptp(track_ids) == 0 and not is_single_track):
        return False
    indices_in_frame = np.arange(len(rows)) - np.searchsorted(frames, frames)
    is_box_index = np.ptp(track_ids[np.lexsort((track_ids, frames))] - indices_in_frame) == 0
    by_track = rows[np.argsort(track_ids, kind="stable")]
    is_jump = boxes.compute_iou(by_track[1:, BOX], by_track[:-1, BOX]) == 0
    return not (is_box_index and (is_jump & (np.diff(by_track[:, TRACK]) == 0)).any())
