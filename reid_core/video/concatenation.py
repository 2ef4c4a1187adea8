"""Joins one camera's video files on one timeline, with the pauses between them."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from reid_core.video.discovery import parse_path_time
from reid_core.video.frame import Frame
from reid_core.video.video_file import ReportProblem, VideoFile

_START_TIME_TOLERANCE = 1.5  # Seconds. Names and tags state start times to the second.
_ASSUMED_PAUSE = 10.0  # Seconds, at a cut whose pause is not stated. No motion is followed across.
_CUT_CONTEXT_FRAMES = 4  # On each side of a file boundary, to measure the usual change per frame.
_CUT_THUMBNAIL_SIDE = 48  # Pixels. At this size, one frame of walking changes little.
_MIN_CUT_RATIO = 2.0  # The change across a cut, relative to the largest change in its context.
_NOISE_LEVEL = 8  # Grey levels of change that are attributed to compression.
_MIN_CUT_CHANGE = 0.25  # Mean squared change above the noise level.


def concatenate_videos(
    videos: Sequence[VideoFile],
    fps: float | None,
    report_problem: ReportProblem,
    allow_skipping: bool = False,
) -> Iterator[Frame]:
    """Yields the frames of all videos, with consecutive numbers and increasing times.

    A file starts at its stated time. If it has none, or that time overlaps the previous file, it
    follows without a pause, unless the image content jumps: then a pause is assumed and reported.

    Args:
        videos: One camera's files, in playback order.
        fps: If given, it replaces the timestamps within each file.
        report_problem: Receives a message for unreadable parts and assumed pauses.
        allow_skipping: As for `VideoFile.decode_frames`.
    """
    number = 0
    end_seconds = 0.0  # The time at which a next frame would follow without a pause.
    recent_frames: deque[Frame] = deque(maxlen=_CUT_CONTEXT_FRAMES)
    for video, stated_start in zip(videos, _get_start_offsets(videos, fps), strict=True):
        timed_frames = video.decode_frames(report_problem, allow_skipping)
        first_frames = list(itertools.islice(timed_frames, _CUT_CONTEXT_FRAMES))
        start_seconds = end_seconds
        if stated_start is not None and stated_start > end_seconds + _START_TIME_TOLERANCE:
            start_seconds = stated_start
        elif stated_start is None or stated_start < end_seconds - _START_TIME_TOLERANCE:
            transform = video.display_transform
            next_frames = [
                Frame(0, 0, videos[0].frame_shape, x, transform) for _, x in first_frames
            ]
            if _is_scene_cut(recent_frames, next_frames):
                start_seconds += _ASSUMED_PAUSE
                report_problem(
                    f"{videos[0].path.parent.name}: the image jumps between files whose pause is "
                    f"not stated, so {_ASSUMED_PAUSE:.0f} s is assumed at each jump. For true "
                    "times, put each file's start in its name, as in gate_20240131_120500.mp4."
                )
        for index, (offset, decoded) in enumerate(itertools.chain(first_frames, timed_frames)):
            number += 1
            seconds = start_seconds + (index / fps if fps else offset)
            frame = Frame(number, seconds, videos[0].frame_shape, decoded, video.display_transform)
            end_seconds = seconds + (1 / fps if fps else video.frame_interval)
            recent_frames.append(frame)
            yield frame


def _get_start_offsets(videos: Sequence[VideoFile], fps: float | None) -> Sequence[float | None]:
    """Returns each file's start in seconds after the first, from a clock that all files have."""
    # Paths come first, because an exporter sets the tag to the time of the export.
    clocks = [
        [parse_path_time(video.path) for video in videos],
        [video.start_time.timestamp() if video.start_time else None for video in videos],
    ]
    timestamps = [video.first_timestamp or 0.0 for video in videos]
    if not fps and (np.diff(timestamps) > 0).all():  # The recorder's clock runs across files.
        clocks.append([*timestamps])
    for clock in clocks:
        starts = [start for start in clock if start is not None]
        if len(starts) == len(videos):
            return [start - starts[0] for start in starts]
    return [None] * len(videos)


def _is_scene_cut(before: Sequence[Frame], after: Sequence[Frame]) -> bool:
    if len(before) < 2 or len(after) < 2:
        return False
    thumbnails = np.array([frame.grey(_CUT_THUMBNAIL_SIDE) for frame in (*before, *after)], float)
    differences = np.diff(thumbnails, axis=0)
    differences -= np.median(differences, axis=(1, 2), keepdims=True)  # Exposure changes.
    changes = np.square(np.maximum(np.abs(differences) - _NOISE_LEVEL, 0)).mean((1, 2))
    boundary_index = len(before) - 1
    context_change = np.delete(changes, boundary_index).max()
    return bool(changes[boundary_index] > _MIN_CUT_RATIO * context_change + _MIN_CUT_CHANGE)
