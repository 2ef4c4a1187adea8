"""The paths of the tracks' foot points, interpolated at any time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from cefl_jax.linking.tracks import (
    Indices,
    TrackBoxes,
    TrackPairs,
    TrackTable,
    find_intersecting_intervals,
)

SAMPLES_PER_PAIR = 7  # Times at which two concurrent tracks are compared.
_BOTTOM_MARGIN = 0.01  # Fraction of the frame height within which a box counts as truncated.
_MAX_SPEED_SAMPLES = 500  # Tracks from which a camera's walking speed is estimated.


class PointPairs(NamedTuple):
    """Simultaneous foot points of pairs of tracks, as x, y and box height in pixels."""

    first: Float[np.ndarray, "pairs samples 3"]
    second: Float[np.ndarray, "pairs samples 3"]

    def select(self, indices: np.ndarray | slice) -> "PointPairs":
        """Returns the pairs at `indices`."""
        return PointPairs(self.first[indices], self.second[indices])


class Trajectories:
    """Foot points of all tracks.

    Boxes that the frame's bottom edge truncates are left out, unless a track has no others.

    Attributes:
        intervals: The first and last time at which each track has a foot point, or NaN.
        camera_tracks: For each camera, the tracks that have foot points.
    """

    def __init__(self, table: TrackTable, boxes: TrackBoxes) -> None:
        left, top, width, height = boxes.boxes.T
        bottom = top + height
        # The frame size is not always known, so the lowest box stands for the frame's edge.
        frame_bottoms = np.zeros(len(table.camera_names))
        np.maximum.at(frame_bottoms, table.cameras[boxes.tracks], bottom)
        is_whole = bottom < (1 - _BOTTOM_MARGIN) * frame_bottoms[table.cameras[boxes.tracks]]
        # A slightly wrong foot point is better than none.
        is_whole |= np.bincount(boxes.tracks, is_whole)[boxes.tracks] == 0
        order = np.lexsort((boxes.times, boxes.tracks))
        order = order[(is_whole & (height > 0))[order]]
        tracks = boxes.tracks[order]
        times = boxes.times[order]
        self._points = np.stack([left + width / 2, bottom, height], axis=1)[order]

        self.intervals = np.full((len(table), 2), np.nan)
        np.fmin.at(self.intervals[:, 0], tracks, times)
        np.fmax.at(self.intervals[:, 1], tracks, times)
        has_points = ~np.isnan(self.intervals[:, 0])
        cameras = range(len(table.camera_names))
        self.camera_tracks = [np.flatnonzero(has_points & (table.cameras == x)) for x in cameras]
        # With the tracks laid end to end on one axis, one interpolation serves all of them.
        lengths = np.nan_to_num(self.intervals[:, 1] - self.intervals[:, 0]) + 1
        self._axis_starts = np.cumsum(lengths) - lengths
        self._axis = self._axis_starts[tracks] + (times - self.intervals[tracks, 0])

    def interpolate_points(
        self, tracks: Indices, times: Float[np.ndarray, "n samples"]
    ) -> Float[np.ndarray, "n samples 3"]:
        """Returns x, y and box height at `times`, which are clipped to each track's interval."""
        starts, ends = self.intervals[tracks].T[:, :, None]
        positions = self._axis_starts[tracks, None] + (np.clip(times, starts, ends) - starts)
        lower = np.maximum(np.searchsorted(self._axis, positions, "right") - 1, 0)
        upper = np.minimum(lower + 1, len(self._axis) - 1)
        steps = np.maximum(self._axis[upper] - self._axis[lower], 1e-9)
        fractions = ((positions - self._axis[lower]) / steps)[..., None]
        return np.asarray(
            self._points[lower] + fractions * (self._points[upper] - self._points[lower])
        )

    def find_concurrent_pairs(self, cameras: tuple[int, int], offset: float) -> TrackPairs:
        """Returns the pairs of tracks that two cameras see at once.

        Args:
            cameras: The first and the second camera.
            offset: The second camera's clock minus the first's.
        """
        first, second = (self.camera_tracks[camera] for camera in cameras)
        pairs = find_intersecting_intervals(self.intervals[first], self.intervals[second] - offset)
        return np.stack([first[pairs[:, 0]], second[pairs[:, 1]]], axis=1)

    def get_shared_intervals(
        self, pairs: TrackPairs, offset: float
    ) -> Float[np.ndarray, "pairs 2"]:
        """Returns when both tracks are visible, on the first clock. It is reversed if never."""
        first = self.intervals[pairs[:, 0]]
        second = self.intervals[pairs[:, 1]] - offset
        starts = np.maximum(first[:, 0], second[:, 0])
        return np.stack([starts, np.minimum(first[:, 1], second[:, 1])], axis=1)

    def sample_times(self, pairs: TrackPairs, offset: float) -> Float[np.ndarray, "pairs samples"]:
        """Returns evenly spaced times within each pair's shared interval, on the first clock."""
        starts, ends = self.get_shared_intervals(pairs, offset).T[:, :, None]
        return np.asarray(
            starts + (ends - starts) * (np.arange(SAMPLES_PER_PAIR) + 0.5) / SAMPLES_PER_PAIR
        )

    def sample_points(self, pairs: TrackPairs, offset: float) -> PointPairs:
        """Returns both tracks' foot points at `sample_times`."""
        times = self.sample_times(pairs, offset)
        first = self.interpolate_points(pairs[:, 0], times)
        return PointPairs(first, self.interpolate_points(pairs[:, 1], times + offset))

    def estimate_motion(
        self, tracks: Indices, window: float
    ) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 3"]]:
        """Returns the first points and the velocities over the first `window` time units.

        A negative `window` gives the last ones. The box height is taken as constant.
        """
        intervals = self.intervals[tracks]
        times = intervals[:, [int(window < 0)]] + np.array([0, window])
        times = times.clip(intervals[:, :1], intervals[:, 1:])
        points = self.interpolate_points(tracks, times)
        durations = np.diff(times, axis=1)
        velocities = (points[:, 1] - points[:, 0]) / np.where(durations == 0, np.inf, durations)
        return points[:, 0], velocities * np.array([1, 1, 0])

    def estimate_speed(self, camera: int) -> float:
        """Returns a walker's speed in the image, in box heights per time unit, or 0."""
        tracks = self.camera_tracks[camera]
        tracks = tracks[self.intervals[tracks, 1] > self.intervals[tracks, 0]]
        if not len(tracks):
            return 0.0
        tracks = tracks[:: len(tracks) // _MAX_SPEED_SAMPLES + 1]
        times = np.linspace(
            self.intervals[tracks, 0], self.intervals[tracks, 1], SAMPLES_PER_PAIR, axis=1
        )
        points = self.interpolate_points(tracks, times)
        steps = np.linalg.norm(np.diff(points[..., :2], axis=1), axis=-1) / points[:, 1:, 2]
        return float(np.quantile(steps / np.diff(times, axis=1), 0.75))
