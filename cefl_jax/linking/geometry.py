"""The evidence that positions give about pairs of tracks, once cameras are known to overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cefl_jax.linking.calibration import CameraOverlap
from cefl_jax.linking.homography import compute_transfer_errors
from cefl_jax.linking.tracks import (
    TrackPairs,
    TrackTable,
    Values,
    build_symmetric_matrix,
    find_intersecting_intervals,
)
from cefl_jax.linking.trajectories import PointPairs, Trajectories

_IMPOSTOR_ERROR_SCALE = 0.5  # The number of people within a distance grows with its square.
_PAIRS_PER_CHUNK = 20_000  # Bounds the memory of scoring.
_MAX_GAP_DISTANCE = 8.0  # Box heights that a walker covers in the longest gap that is bridged.
_VELOCITY_WINDOW = 1.0  # Box heights that a walker covers while a velocity is measured.
_OWN_DRIFT = 0.2  # Median extrapolation error, for each box height that the person moves.
_IDLE_DRIFT = 0.04  # The same, for each box height that a typical walker would move.


class GeometryEvidence(NamedTuple):
    """Symmetric track-by-track matrices of squared log likelihood ratios."""

    support: csr_array
    """For concurrent tracks at the same position."""
    conflict: csr_array
    """For concurrent tracks at different positions."""
    continuity: csr_array
    """For a track that starts where another, which has just ended, was heading."""


def compute_geometry_evidence(
    table: TrackTable, trajectories: Trajectories | None, overlaps: Sequence[CameraOverlap]
) -> GeometryEvidence:
    """Scores the concurrent and the successive tracks of overlapping cameras.

    An overlap also shows that both cameras are fixed, so successive tracks within each are scored.
    """
    concurrent = []
    successive = []
    if trajectories:
        self_overlaps: dict[tuple[int, int], CameraOverlap] = {}
        for overlap in overlaps:
            first, second = map(table.camera_names.index, overlap[:2])
            concurrent.append(_score_concurrent_pairs(trajectories, (first, second), overlap))
            inverse = overlap.swap_cameras()
            successive.append(_score_successive_pairs(trajectories, (first, second), overlap))
            successive.append(_score_successive_pairs(trajectories, (second, first), inverse))
            identity = overlap._replace(offset=0.0, homography=np.eye(3))
            self_overlaps |= {(first, first): identity, (second, second): identity}
        successive += [_score_successive_pairs(trajectories, *x) for x in self_overlaps.items()]

    def build_matrix(parts: list[tuple[TrackPairs, Values]], sign: int) -> csr_array:
        pairs = [np.empty((0, 2), int), *(pairs[sign * x > 0] for pairs, x in parts)]
        scores = np.concatenate([np.empty(0), *(x[sign * x > 0] for _, x in parts)])
        return build_symmetric_matrix(np.concatenate(pairs), scores**2, len(table))

    return GeometryEvidence(
        build_matrix(concurrent, 1), build_matrix(concurrent, -1), build_matrix(successive, 1)
    )


def _score_concurrent_pairs(
    trajectories: Trajectories, cameras: tuple[int, int], overlap: CameraOverlap
) -> tuple[TrackPairs, Values]:
    pairs = trajectories.find_concurrent_pairs(cameras, overlap.offset)
    errors = [
        compute_transfer_errors(overlap.homography, trajectories.sample_points(x, overlap.offset))
        for x in np.array_split(pairs, len(pairs) // _PAIRS_PER_CHUNK + 1)
    ]
    return pairs, _compute_log_ratios(np.concatenate(errors), overlap.match_error, overlap)


def _score_successive_pairs(
    trajectories: Trajectories, cameras: tuple[int, int], overlap: CameraOverlap
) -> tuple[TrackPairs, Values]:
    """Extrapolates each track of the first camera to a later one of the second, and back."""
    earlier, later = (trajectories.camera_tracks[camera] for camera in cameras)
    speed = max(*map(trajectories.estimate_speed, cameras), 1e-9)
    ends = trajectories.intervals[earlier, 1:]
    starts = trajectories.intervals[later, :1] - overlap.offset
    windows = ends + np.array([0, _MAX_GAP_DISTANCE / speed])
    first, second = find_intersecting_intervals(windows, starts.repeat(2, axis=1)).T
    is_later = starts[second, 0] > ends[first, 0]
    first = first[is_later]
    second = second[is_later]
    gaps = starts[second] - ends[first]

    window = _VELOCITY_WINDOW / speed
    exits, exit_velocities = (x[first] for x in trajectories.estimate_motion(earlier, -window))
    entries, entry_velocities = (x[second] for x in trajectories.estimate_motion(later, window))
    # Extrapolating both to the middle would match someone who leaves with someone who enters.
    forward = PointPairs((exits + gaps * exit_velocities)[:, None], entries[:, None])
    backward = PointPairs(exits[:, None], (entries - gaps * entry_velocities)[:, None])
    errors = sum(compute_transfer_errors(overlap.homography, x) for x in (forward, backward)) / 2
    own_speeds = np.maximum(
        np.linalg.norm(exit_velocities, axis=1) / exits[:, 2],
        np.linalg.norm(entry_velocities, axis=1) / entries[:, 2],
    )
    drifts = gaps[:, 0] * (_OWN_DRIFT * own_speeds + _IDLE_DRIFT * speed)
    scores = _compute_log_ratios(np.asarray(errors), 2 * overlap.match_error + drifts, overlap)
    return np.stack([earlier[first], later[second]], axis=1)[scores > 0], scores[scores > 0]


def _compute_log_ratios(
    errors: Values, match_errors: Values | float, overlap: CameraOverlap
) -> Values:
    """The log error is logistic, with median `match_errors` for one person, and for two."""
    # Clipped to where the ratio of the two densities decreases.
    log_errors = np.log(np.minimum(np.maximum(errors, match_errors), overlap.impostor_error))

    def compute_density(medians: Values | float, scale: float) -> Values:
        return np.asarray(0.25 / scale / np.cosh((log_errors - np.log(medians)) / scale / 2) ** 2)

    ratios = compute_density(match_errors, overlap.match_error_scale)
    ratios /= compute_density(overlap.impostor_error, _IMPOSTOR_ERROR_SCALE)
    return np.asarray(np.log(overlap.outlier_rate + (1 - overlap.outlier_rate) * ratios))
