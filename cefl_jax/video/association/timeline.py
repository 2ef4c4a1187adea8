"""The clock and the coordinate system in which people's motion is smooth."""

import dataclasses
import itertools
from typing import Self

import numpy as np

from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.scan import Scan, estimate_walking_speed


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Each frame's time, and its transform from image to stabilised coordinates.

    Attributes:
        seconds: `(frames,)` times, corrected for a wrong frame rate.
        scales: `(frames,)`. A point's stabilised position is `scale * position + offset`.
        offsets: `(frames, 2)`.
        camera_travel: `(frames,)` cumulative motion of the background, in image heights.
        keyframes: `(keyframes,)` indices into the frames.
        keyframe_interval: The median time between keyframes.
        image_size: The frames' height and width.
    """

    seconds: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    camera_travel: np.ndarray
    keyframes: np.ndarray
    keyframe_interval: float
    image_size: tuple[int, int]

    @classmethod
    def from_scan(cls, scan: Scan, image_size: tuple[int, int], config: TrackerConfig) -> Self:
        """Builds the timeline of a scan that has at least one keyframe."""
        seconds = scan.seconds * estimate_time_scale(scan, config)
        scales, offsets = _integrate_camera_motion(scan.camera_motion, image_size, config)
        keyframes = np.flatnonzero(scan.is_keyframe)
        intervals = np.diff(seconds[keyframes])
        interval = float(np.median(intervals)) if len(intervals) else 1.0
        relative_motion = scan.camera_motion / [image_size[0], image_size[0], 1]
        travel = np.cumsum(np.linalg.norm(relative_motion, axis=1))
        return cls(seconds, scales, offsets, travel, keyframes, interval, image_size)

    def stabilise_boxes(self, boxes: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
        """Maps `(n, 4)` boxes from the images of these frames to stabilised coordinates."""
        stabilised = boxes * self.scales[frame_indices, None]
        stabilised[:, :2] += self.offsets[frame_indices]
        return np.asarray(stabilised)

    def project_boxes(self, boxes: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
        """Inverts `stabilise_boxes`."""
        shifted = np.c_[boxes[:, :2] - self.offsets[frame_indices], boxes[:, 2:]]
        return np.asarray(shifted / self.scales[frame_indices, None])


def estimate_time_scale(scan: Scan, config: TrackerConfig) -> float:
    """Returns how many times faster than walkers people move, or 1 if their speed is plausible."""
    speed = estimate_walking_speed(scan.speeds)
    return speed / config.walking_speed if speed > config.running_speed else 1.0


def _integrate_camera_motion(
    motion: np.ndarray, image_size: tuple[int, int], config: TrackerConfig
) -> tuple[np.ndarray, np.ndarray]:
    """The zoom decays, or the scale of a camera that moves forward for hours would overflow."""
    decay = 1 - 1 / config.zoom_memory_frames
    totals = itertools.accumulate(motion[:, 2].tolist(), lambda total, step: decay * total + step)
    log_zooms = np.fromiter(totals, float)
    scales = np.exp(-log_zooms)
    centre = np.array(image_size[::-1]) / 2
    centre_positions = centre - np.cumsum(scales[:, None] * motion[:, :2], axis=0)
    return scales, centre_positions - scales[:, None] * centre
