"""Converts a file's raw timestamps to strictly increasing frame times."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av

MAX_JITTER_SECONDS = 0.5
"""The largest timestamp error that is attributed to rounding."""
_MAX_BURST_GAP = 0.008  # Seconds. Frames closer than this were received together.
_MAX_BURST_PERIOD = 2.0  # Seconds. A longer interval between bursts is a pause.
_MAX_BURST_FRAMES = 64  # Bounds the memory for high-speed footage, which is one endless burst.


class SkippedFrame(NamedTuple):
    """A frame that was not decoded."""

    timestamp: float
    """The raw timestamp, in seconds."""
    substitute: av.VideoFrame
    """The latest decoded frame."""


SourceFrame = av.VideoFrame | SkippedFrame
TimedFrame = tuple[float, SourceFrame]
"""A frame, with its time in seconds."""


def assign_frame_times(
    frames: Iterable[SourceFrame], frame_interval: float
) -> Iterator[TimedFrame]:
    """Assigns strictly increasing times from 0.

    A pause in the recording is preserved. After a clock restart, times continue without a gap.

    Args:
        frames: One file's decoded frames, in presentation order.
        frame_interval: Seconds between frames, used where a timestamp is missing or invalid.
    """
    seconds = -frame_interval
    origin = None
    for frame, next_frame in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame is not None
        timestamp = get_timestamp(frame)
        next_timestamp = get_timestamp(next_frame)
        if timestamp is None:
            seconds += frame_interval
        elif origin is None or timestamp - origin < seconds - MAX_JITTER_SECONDS:
            seconds += frame_interval
            origin = timestamp - seconds
        elif next_timestamp is not None and seconds < next_timestamp - origin < timestamp - origin:
            seconds = (seconds + next_timestamp - origin) / 2  # This timestamp is an outlier.
        elif timestamp - origin > seconds:
            seconds = timestamp - origin
        else:
            seconds += frame_interval / 2
        yield seconds, frame


def smooth_bursts(frames: Iterable[TimedFrame], frame_interval: float) -> Iterator[TimedFrame]:
    """Spreads each burst of frames evenly over the interval since the previous frame.

    A recorder that stamps frames on arrival from the network gives several frames almost the same
    time, although they were captured at a regular rate. Frames outside bursts keep their spacing.

    Args:
        frames: Frames with strictly increasing times from 0.
        frame_interval: Seconds between frames, for a burst next to a pause at the file's start.
    """
    previous_end = None
    shift = 0.0  # Spreading the first burst delays all later frames, since times start at 0.
    step = frame_interval
    for burst, next_start in _group_bursts(frames):
        start = burst[0][0]
        end = burst[-1][0]
        period = next_start - start if previous_end is None else end - previous_end
        if period <= _MAX_BURST_PERIOD:
            step = period / len(burst)
        step = min(step, _MAX_BURST_PERIOD / len(burst))
        if previous_end is None:
            shift = step * (len(burst) - 1) - end
        for index, (_, frame) in enumerate(burst):
            yield max(0.0, end + shift - step * (len(burst) - 1 - index)), frame
        previous_end = end


def _group_bursts(frames: Iterable[TimedFrame]) -> Iterator[tuple[list[TimedFrame], float]]:
    """Yields each burst or single frame with the next frame's time (infinite at the end)."""
    burst: list[TimedFrame] = []
    for seconds, frame in frames:
        if burst and (seconds - burst[-1][0] > _MAX_BURST_GAP or len(burst) == _MAX_BURST_FRAMES):
            yield burst, seconds
            burst = []
        burst.append((seconds, frame))
    if burst:
        yield burst, math.inf


def get_timestamp(frame: SourceFrame | None) -> float | None:
    """Returns a frame's raw timestamp in seconds, or `None` if it has none."""
    if isinstance(frame, SkippedFrame):
        return frame.timestamp
    if frame is None or frame.best_effort_timestamp is None or not frame.time_base:
        return None
    return frame.best_effort_timestamp * float(frame.time_base)
