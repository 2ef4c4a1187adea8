"""Histograms of oriented gradients (HOG; Dalal and Triggs, 2005) of a contour and its motion.

The topological signature counts the critical points of the surface that a walk sweeps out. These
histograms describe the same surface by its normals, and preserve their positions.
"""

from functools import cache

import numpy as np

from reid_core.numba_kernels import compile_kernel
from topo_gait.preprocessing.alignment import build_triangle_filter
from topo_gait.recognition.descriptor_layout import ORIENTATION_BINS

_MIN_GRADIENT = 5  # Grey levels per pixel.


def compute_gradient_histograms(frames: np.ndarray, cell_shape: tuple[int, int]) -> np.ndarray:
    """Sums gradient histograms over time.

    Args:
        frames: `(t, h, w)` masks with grey levels from 0 to 255.
        cell_shape: The height and width of a pooling cell, in pixels.

    Returns:
        `(3, cell rows, cell columns, ORIENTATION_BINS)` sums. The three channels are the contour's
        length, the area that the silhouette gains, and the area that it loses.
    """
    _, height, width = frames.shape
    blurred = _build_blur_matrix(height) @ frames.astype(np.float32) @ _build_blur_matrix(width).T
    dt, dy, dx = np.gradient(blurred)
    turns = np.arctan2(dy, dx) / np.float32(2 * np.pi) + 1
    by_pixel = _accumulate_orientations(np.sqrt(dy**2 + dx**2), dt, turns * ORIENTATION_BINS)
    by_column = _build_pooling_matrix(width, cell_shape[1]) @ by_pixel
    by_cell: np.ndarray = _build_pooling_matrix(height, cell_shape[0]) @ np.moveaxis(
        by_column, 1, 2
    )
    return np.moveaxis(by_cell, 2, 1)


@compile_kernel
def _accumulate_orientations(
    magnitude: np.ndarray, temporal_gradient: np.ndarray, orientation: np.ndarray
) -> np.ndarray:
    """Interpolates each edge pixel linearly between its two nearest orientation bins."""
    frame_count, height, width = magnitude.shape
    sums = np.zeros((3, height, width, ORIENTATION_BINS), np.float32)
    for t, y, x in np.ndindex(frame_count, height, width):
        if magnitude[t, y, x] < _MIN_GRADIENT:
            continue
        lower_bin = int(orientation[t, y, x])
        upper_weight = orientation[t, y, x] - lower_bin
        channel = 1 if temporal_gradient[t, y, x] > 0 else 2
        change = abs(temporal_gradient[t, y, x])
        for index, weight in ((lower_bin, 1 - upper_weight), (lower_bin + 1, upper_weight)):
            sums[0, y, x, index % ORIENTATION_BINS] += weight * magnitude[t, y, x]
            sums[channel, y, x, index % ORIENTATION_BINS] += weight * change
    return sums


@cache
def _build_blur_matrix(size: int) -> np.ndarray:
    return build_triangle_filter(np.arange(size) + 0.5, size, radius=2)


@cache
def _build_pooling_matrix(size: int, cell_size: int) -> np.ndarray:
    return build_triangle_filter(np.arange(cell_size / 2, size, cell_size), size, radius=cell_size)
