"""Crops, scales and centres a horizontal band of the silhouette in every frame."""

from typing import NamedTuple

import numpy as np

from reid_core.numba_kernels import compile_kernel
from topo_gait.preprocessing.person_extraction import SilhouetteSequence


class Band(NamedTuple):
    """A horizontal band of the body. Units are body heights, from the top of the head."""

    top: float
    bottom: float
    width: float = 1.0


BODY = Band(0.0, 1.0)
LEGS = Band(0.75, 1.0)


def compute_centroids(sequence: SilhouetteSequence, band: Band) -> np.ndarray:
    """Returns the `(t,)` x coordinates of the band's centroid, or the body's if it is empty."""
    rows = np.arange(sequence.masks.shape[1]) - sequence.top[:, None]
    start = band.top * sequence.height[:, None]
    end = band.bottom * sequence.height[:, None]
    row_weights = np.clip(np.minimum(rows + 1, end) - np.maximum(rows, start), 1e-9, None)
    mass = (row_weights * sequence.row_mass).sum(axis=1)
    centroids: np.ndarray = (row_weights * sequence.row_moment).sum(axis=1) / mass
    return centroids


def align_band(
    sequence: SilhouetteSequence, band: Band, body_rows: int, centred_on: Band
) -> np.ndarray:
    """Crops a band from every frame, at a fixed scale.

    Args:
        sequence: The walk.
        band: The region to crop.
        body_rows: The height of the whole body after scaling, in pixels.
        centred_on: The region whose centroid is placed at the horizontal centre.

    Returns:
        `(t, rows, columns)` uint8 crops.
    """
    scale = sequence.height / body_rows
    top = sequence.top + band.top * sequence.height
    left = compute_centroids(sequence, centred_on) - band.width / 2 * sequence.height
    row_count = round((band.bottom - band.top) * body_rows)
    column_count = round(band.width * body_rows)
    crops: np.ndarray = _resize_crops(
        sequence.masks, sequence.top, sequence.height, top, left, scale, row_count, column_count
    )
    return crops


def build_triangle_filter(centres: np.ndarray, size: int, radius: int) -> np.ndarray:
    """Builds a matrix that averages a 1D signal under triangular windows.

    Args:
        centres: `(n,)` window centres, in pixels.
        size: The signal's length.
        radius: The windows' half-width, in pixels.

    Returns:
        `(n, size)` float32 weights. Each row sums to 1.
    """
    weights = np.maximum(0, radius - abs(np.arange(size) + 0.5 - centres[:, None]))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@compile_kernel
def _resize_crops(
    masks: np.ndarray,
    body_top: np.ndarray,
    body_height: np.ndarray,
    top: np.ndarray,
    left: np.ndarray,
    scale: np.ndarray,
    row_count: int,
    column_count: int,
) -> np.ndarray:
    """Resamples each frame from the subpixel corner (`top`, `left`), with anti-aliasing.

    The result equals Pillow's bilinear resize, which takes six times as long frame by frame.
    """
    crops = np.empty((len(masks), row_count, column_count), np.uint8)
    width = masks.shape[2]
    for t in range(len(masks)):
        body = masks[t, body_top[t] : body_top[t] + body_height[t]]
        first_row, row_weights = _compute_filter_taps(top[t] - body_top[t], scale[t], row_count)
        first_column, column_weights = _compute_filter_taps(left[t], scale[t], column_count)
        offset = first_column[0]
        line = np.empty(first_column[-1] + column_weights.shape[1] - offset, np.float32)
        start = max(offset, 0)
        end = min(offset + len(line), width)
        line_in_frame = line[start - offset : end - offset]
        for y in range(row_count):
            line[:] = 0
            for tap in range(row_weights.shape[1]):
                source = body[min(max(first_row[y] + tap, 0), len(body) - 1), start:end]
                for x in range(len(source)):
                    line_in_frame[x] += row_weights[y, tap] * source[x]
            for x in range(column_count):
                value = np.float32(0.5)
                for tap in range(column_weights.shape[1]):
                    value += (
                        column_weights[x, tap] * line[np.uint32(first_column[x] - offset + tap)]
                    )
                crops[t, y, x] = value
    return crops


@compile_kernel
def _compute_filter_taps(
    origin: float, scale: float, output_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each output pixel's first source pixel, and its triangle filter's weights."""
    radius = max(scale, 1.0)
    starts = np.empty(output_size, np.int64)
    weights = np.empty((output_size, int(np.ceil(2 * radius))), np.float32)
    for index in range(output_size):
        centre = origin + (index + 0.5) * scale - 0.5
        starts[index] = np.floor(centre - radius) + 1
        total = 0.0
        for tap in range(weights.shape[1]):
            weights[index, tap] = max(0.0, radius - abs(starts[index] + tap - centre))
            total += weights[index, tap]
        for tap in range(weights.shape[1]):
            weights[index, tap] /= total
    return starts, weights
