"""Estimates and encodes the gait period, which does not depend on the view."""

import numpy as np

from topo_gait.arrays import normalize_l2

_MIN_OVERLAP_FRAMES = 6  # The number of frame pairs that the largest lag must leave.
_MAX_FRAMES = 400  # Later frames are not used.
_FIRST_LEG_ROW = 40  # Of 64.
_MIN_PEAK_RATIO = 0.6  # The first peak at this fraction of the highest is the step or the stride.
_KERNEL_BANDWIDTH = 0.072  # Octaves: about twice the variation between one person's walks.
_HARMONICS = np.arange(1, 7)
CADENCE_DIM = 2 * len(_HARMONICS)


def estimate_period(frames: np.ndarray) -> float:
    """Estimates the gait period from the autocorrelation of the legs.

    Args:
        frames: `(t, 64, 48)` silhouettes from `align_frames`.

    Returns:
        The length in frames of a stride, or of a step if no stride is detected. NaN if the motion
        is not periodic.
    """
    correlation = _compute_autocorrelation(frames[:_MAX_FRAMES, _FIRST_LEG_ROW:])
    inner = correlation[1:-1]
    peaks = 1 + np.flatnonzero(
        (inner > correlation[:-2]) & (inner >= correlation[2:]) & (inner > 0)
    )
    if not len(peaks):
        return np.nan
    lag = peaks[correlation[peaks] >= _MIN_PEAK_RATIO * correlation[peaks].max()][0]
    # A limp or an oblique view makes the two steps unequal, so twice the lag is preferred.
    double_lags = peaks[abs(peaks - 2 * lag) <= 0.25 * lag]
    if len(double_lags):
        lag = double_lags[correlation[double_lags].argmax()]
    before, peak, after = correlation[lag - 1 : lag + 2]
    return float(lag + (before - after) / (2 * (before - 2 * peak + after)))  # Parabolic fit.


def encode_cadence(periods: np.ndarray) -> np.ndarray:
    """Encodes periods as Fourier features of their base-2 logarithm.

    The dot product of two encodings decreases as the periods differ. Periods an octave apart have
    the same encoding, so a step matches a stride.

    Args:
        periods: `(n,)` periods in frames.

    Returns:
        `(n, CADENCE_DIM)` unit vectors, or zeros where the period is NaN.
    """
    angles = 2 * np.pi * np.log2(periods)[:, None] * _HARMONICS
    weights = normalize_l2(np.exp(-((np.pi * _KERNEL_BANDWIDTH * _HARMONICS) ** 2)))
    features = np.hstack([weights * np.cos(angles), weights * np.sin(angles)])
    return np.asarray(np.nan_to_num(features))


def _compute_autocorrelation(legs: np.ndarray) -> np.ndarray:
    """Returns the mean correlation at each lag. Quadratic detrending removes perspective change."""
    legs = legs[:, ::2].astype(np.float32) + legs[:, 1::2]
    legs = (legs[:, :, ::2] + legs[:, :, 1::2]).reshape(len(legs), -1)
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, len(legs), dtype=np.float32), 3))[0]
    detrended = normalize_l2(legs - basis.astype(np.float32) @ (basis.T.astype(np.float32) @ legs))
    correlations = detrended @ detrended.T
    lags = np.arange(max(min(len(legs) - _MIN_OVERLAP_FRAMES, 3 * len(legs) // 4), 0))
    sums = np.array([correlations.trace(lag) for lag in lags])
    return np.asarray(sums / (len(legs) - lags))
