"""Turns a track's detections into a box for every frame."""

import numpy as np
from scipy.linalg import solveh_banded

from cefl_jax.video.association.observations import Observations
from cefl_jax.video.boxes import compute_centres
from cefl_jax.video.config import TrackerConfig

_MIN_KNOT_SPACING = 1e-3  # Seconds. Closer knots would make the system ill-conditioned.
_FIT_ITERATIONS = 3  # Of iteratively reweighted least squares.
_TIME_TOLERANCE = 1e-6  # Seconds.


def smooth_track(
    observations: Observations, rows: np.ndarray, config: TrackerConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Smooths a track, interpolates across its gaps, and extends it halfway to the next keyframes.

    Args:
        observations: All detections.
        rows: The track's detections, at most one a keyframe, in order of time.
        config: The smoothing times and weights.

    Returns:
        `(f,)` consecutive frame indices from 0, and their `(f, 4)` boxes in image coordinates.
    """
    timeline = observations.timeline
    seconds = observations.seconds[rows]
    states = _fit_states(observations, rows, config)
    margin = min(timeline.keyframe_interval, config.idle_keyframe_interval) / 2
    bounds = np.array([seconds[0] - margin, seconds[-1] + margin]) + _TIME_TOLERANCE
    frame_indices = np.arange(*np.searchsorted(timeline.seconds, bounds))
    frame_seconds = timeline.seconds[frame_indices]
    dense = np.stack([np.interp(frame_seconds, seconds, column) for column in states.T], axis=1)
    if len(rows) > 1:
        velocities = np.diff(states[:, :2], axis=0) / np.diff(seconds)[:, None]
        dense[:, :2] += np.minimum(frame_seconds - seconds[0], 0)[:, None] * velocities[0]
        dense[:, :2] += np.maximum(frame_seconds - seconds[-1], 0)[:, None] * velocities[-1]
    sizes = np.exp(dense[:, 2:])
    boxes = np.c_[dense[:, :2] - sizes / 2, sizes]
    return frame_indices, timeline.project_boxes(boxes, frame_indices)


def _fit_states(observations: Observations, rows: np.ndarray, config: TrackerConfig) -> np.ndarray:
    """Returns the `(n, 4)` smoothed centres and logarithmic sizes, discounting outliers.

    It fits the top edge and not the centre, because an occluded person's box lacks the legs.
    """
    boxes = observations.boxes[rows]
    states = np.c_[compute_centres(boxes)[:, 0], boxes[:, 1], np.log(boxes[:, 2:])]
    fitted = states
    base_weights = config.min_smoothing_weight + observations.quality[rows]
    base_weights *= observations.timeline.keyframe_interval
    weights = np.tile(base_weights, (4, 1))
    times = (config.horizontal_smoothing, config.vertical_smoothing, *[config.size_smoothing] * 2)
    seconds = observations.seconds[rows]
    for _ in range(_FIT_ITERATIONS if len(rows) >= 3 else 0):
        columns = zip(states.T[..., None], weights, times, strict=True)
        fitted = np.hstack([fit_spline(seconds, *column) for column in columns])
        residuals = states - fitted
        errors = np.c_[residuals[:, :2] / np.exp(fitted[:, 3:]), residuals[:, 3]]
        weights[:] = base_weights / (1 + (errors**2).sum(1) / config.outlier_distance**2)
        weights[2, residuals[:, 2:].sum(1) < 0] *= config.small_box_weight
        weights[3, residuals[:, 3] < 0] *= config.short_box_weight
    fitted[:, 1] += np.exp(fitted[:, 3]) / 2
    return np.asarray(fitted)


def fit_spline(
    seconds: np.ndarray, values: np.ndarray, weights: np.ndarray, time_constant: float
) -> np.ndarray:
    """Minimises the weighted squared error plus `time_constant**4` times the squared acceleration.

    This is the Whittaker smoother on uneven knots (Eilers, 2003).

    Args:
        seconds: `(n,)` ascending knots, with `n >= 3`.
        values: `(n, d)`.
        weights: `(n,)` positive weights, in seconds.
        time_constant: Variation faster than this many seconds is removed.

    Returns:
        The `(n, d)` smoothed values.
    """
    steps = np.maximum(np.diff(seconds), _MIN_KNOT_SPACING)
    before = 1 / steps[:-1]
    after = 1 / steps[1:]
    stencil = (before, -before - after, after)
    stiffness = 2 * time_constant**4 / (steps[:-1] + steps[1:])
    bands = np.zeros((3, len(seconds)))
    bands[0] = weights
    for row in range(3):
        for column in range(row + 1):
            products = stiffness * stencil[row] * stencil[column]
            bands[row - column, column : column + len(products)] += products
    origin = values[0]
    return np.asarray(
        origin + solveh_banded(bands, (values - origin) * weights[:, None], lower=True)
    )
