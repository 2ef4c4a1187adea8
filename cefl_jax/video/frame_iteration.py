"""Iterates over footage outside the detection pass: with its boxes, or for its frame rate."""

import itertools
from collections.abc import Iterator

import numpy as np

from cefl_jax.video import mot_format
from reid_core import log
from reid_core.video import Footage, Frame

_RATE_SAMPLE_FRAMES = 30


def iter_frames_with_boxes(
    footage: Footage, rows: np.ndarray, description: str
) -> Iterator[tuple[Frame, np.ndarray]]:
    """Yields each frame with its `(k, 7)` rows, and shows a progress bar.

    Args:
        footage: The footage to decode.
        rows: `(n, 7)` MOT rows sorted by frame.
        description: The progress bar's label, before the camera's name.
    """
    get_rows = mot_format.group_by_frame(rows)
    label = f"{description} {footage.name}"
    for frame in log.track_progress(footage.frames(), footage.expected_frames, label):
        yield frame, get_rows(frame.number)


def estimate_frame_rate(footage: Footage) -> float:
    """Returns the median frame rate of the first frames, from their times and not the header."""
    times = [frame.seconds for frame in itertools.islice(footage.frames(), _RATE_SAMPLE_FRAMES)]
    return 1 / float(np.median(np.diff(times))) if len(times) > 1 else 1.0
