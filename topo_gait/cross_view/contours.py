"""Finds the silhouettes' contour points, with their orientation, normal speed and curvature."""

from typing import NamedTuple

import numba
import numpy as np

from reid_core.numba_kernels import compile_kernel

_WHITE = 16 * 255  # The maximum value after `_blur_frames`.
_CONTOUR_MARGIN = 0.1  # A pixel within this fraction of black or white is not on the contour.
_EDGE_WIDTH = 2.4  # Pixels over which a blurred edge goes from black to white.
_CURVATURE_RADIUS = 3  # Pixels along the tangent at which curvature is sampled.
_ASYMMETRY_RADIUS = 4  # The same for the curvature's asymmetry.


class ContourPoints(NamedTuple):
    """`(n,)` arrays with one entry per contour point, in frame order."""

    frame: np.ndarray
    row: np.ndarray
    column: np.ndarray
    length: np.ndarray  # The arc length that the point represents.
    orientation: np.ndarray  # The inward normal's angle, in turns from 0 to 1.
    speed: np.ndarray  # Along the outward normal, in pixels per frame.
    curvature: np.ndarray  # From -1 (convex) to 1 (concave).
    asymmetry: np.ndarray  # From -1 to 1: the difference in curvature between the two sides.


def find_contour_points(frames: np.ndarray) -> ContourPoints:
    """Returns the contour points of `(t, h, w)` uint8 silhouettes."""
    blurred = _blur_frames(frames)
    coordinates = _find_contour_pixels(blurred)
    return ContourPoints(*coordinates, *_compute_point_features(blurred, coordinates))


@compile_kernel
def _blur_frames(frames: np.ndarray) -> np.ndarray:
    """Applies an unnormalised 3 x 3 binomial filter. The result has a one-pixel border."""
    frame_count, height, width = frames.shape
    blurred = np.empty((frame_count, height + 2, width + 2), np.int16)
    padded = np.zeros((height + 4, width + 4), np.int16)
    rows = np.empty((height + 4, width + 2), np.int16)
    for t in range(frame_count):
        for y in range(height):
            for x in range(width):
                padded[y + 2, x + 2] = frames[t, y, x]
        for y in range(height + 4):
            for x in range(width + 2):
                rows[y, x] = padded[y, x] + 2 * padded[y, x + 1] + padded[y, x + 2]
        for y in range(height + 2):
            for x in range(width + 2):
                blurred[t, y, x] = rows[y, x] + 2 * rows[y + 1, x] + rows[y + 2, x]
    return blurred


@compile_kernel
def _find_contour_pixels(blurred: np.ndarray) -> np.ndarray:
    """Returns the `(3, n)` frame, row and column of every grey pixel."""
    low = int(_CONTOUR_MARGIN * _WHITE)
    high = int((1 - _CONTOUR_MARGIN) * _WHITE)
    coordinates = np.empty((3, ((blurred > low) & (blurred < high)).sum() + 1), np.int32)
    count = 0
    for t in range(len(blurred)):
        for y in range(blurred.shape[1] - 2):
            line = blurred[t, y + 1, 1:-1]
            for x in range(len(line)):
                if low < line[x] < high:
                    coordinates[0, count] = t
                    coordinates[1, count] = y
                    coordinates[2, count] = x
                    count += 1
    return coordinates[:, :count].copy()


@compile_kernel
def _compute_point_features(blurred: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Returns the `(5, n)` fields of `ContourPoints` from `length` to `asymmetry`."""
    features = np.empty((5, coordinates.shape[1]), np.float32)
    for point in range(coordinates.shape[1]):
        t = coordinates[0, point]
        y = coordinates[1, point] + 1
        x = coordinates[2, point] + 1
        grey = blurred[t, y, x] / _WHITE
        dx = (blurred[t, y, x + 1] - blurred[t, y, x - 1]) / _WHITE
        dy = (blurred[t, y + 1, x] - blurred[t, y - 1, x]) / _WHITE
        dt = (blurred[min(t + 1, len(blurred) - 1), y, x] - blurred[max(t - 1, 0), y, x]) / _WHITE
        magnitude = np.sqrt(dx**2 + dy**2) + 1e-6
        normal_x = dx / magnitude
        normal_y = dy / magnitude
        edge_y = y + (0.5 - grey) * _EDGE_WIDTH * normal_y
        edge_x = x + (0.5 - grey) * _EDGE_WIDTH * normal_x
        near = _sample_tangent(blurred, t, edge_y, edge_x, normal_y, normal_x, _CURVATURE_RADIUS)
        far = _sample_tangent(blurred, t, edge_y, edge_x, normal_y, normal_x, _ASYMMETRY_RADIUS)
        taper = min((0.5 - abs(grey - 0.5) - _CONTOUR_MARGIN) / (2 * _CONTOUR_MARGIN), 1)
        features[0, point] = magnitude * taper
        features[1, point] = _compute_angle_in_turns(normal_y, normal_x)
        features[2, point] = dt / magnitude
        features[3, point] = near[0] + near[1] - 1
        features[4, point] = far[0] - far[1]
    return features


@numba.njit(inline="always")
def _sample_tangent(
    blurred: np.ndarray, t: int, y: float, x: float, normal_y: float, normal_x: float, radius: int
) -> tuple[float, float]:
    """Returns the grey levels `radius` pixels from (`y`, `x`) in both tangent directions."""
    dy = radius * normal_x
    dx = -radius * normal_y
    forward = _sample_bilinear(blurred, t, y + dy, x + dx)
    backward = _sample_bilinear(blurred, t, y - dy, x - dx)
    return forward, backward


@numba.njit(inline="always")
def _sample_bilinear(blurred: np.ndarray, t: int, y: float, x: float) -> float:
    """Returns a grey level from 0 to 1, or 0 outside the frame."""
    if not (0 <= y < blurred.shape[1] - 1 and 0 <= x < blurred.shape[2] - 1):
        return 0.0
    top = np.uint32(y)
    left = np.uint32(x)
    y_weight = y - top
    x_weight = x - left
    above = blurred[t, top, left] * (1 - x_weight) + blurred[t, top, left + 1] * x_weight
    below = blurred[t, top + 1, left] * (1 - x_weight) + blurred[t, top + 1, left + 1] * x_weight
    grey: float = (above * (1 - y_weight) + below * y_weight) * (1 / _WHITE)
    return grey


@numba.njit(inline="always")
def _compute_angle_in_turns(y: float, x: float) -> float:
    """A fast approximation of `arctan2`, in turns, accurate to a quarter of a degree."""
    ratio = min(abs(y), abs(x)) / (max(abs(y), abs(x)) + 1e-9)
    turns = ratio * (0.125 + 0.0434 * (1 - ratio))
    turns = 0.25 - turns if abs(y) > abs(x) else turns
    turns = 0.5 - turns if x < 0 else turns
    return 1 - turns if y < 0 else turns
