"""Contour histograms for each image row, since vertical position is nearly view-invariant.

For each of `CUES`, a 2D histogram sums the contour's length by orientation and by the cue's value.
A walk's *profile* is the square root of these histograms, shaped `(PROFILE_ROWS, PROFILE_COLUMNS)`.
"""

from typing import NamedTuple

import numpy as np

from reid_core.numba_kernels import compile_kernel
from topo_gait.cross_view.contours import ContourPoints, find_contour_points
from topo_gait.preprocessing.alignment import BODY, align_band, build_triangle_filter
from topo_gait.preprocessing.person_extraction import SilhouetteSequence


class Cue(NamedTuple):
    """The bins of one 2D histogram."""

    value_bins: int
    orientation_bins: int
    is_antisymmetric: bool  # Whether mirroring the frames negates the value.


CUES = {
    "body_x": Cue(12, 12, True),  # x relative to the body's centroid.
    "row_x": Cue(16, 24, True),  # x relative to the centroid of the nearby rows.
    "speed": Cue(9, 12, False),
    "curvature": Cue(7, 12, False),
    "asymmetry": Cue(7, 12, True),
    "row_width": Cue(12, 12, False),  # The number of foreground pixels in the row.
}
_CUE_OFFSETS = np.cumsum([0, *(x.value_bins * x.orientation_bins for x in CUES.values())]).tolist()
CUE_COLUMNS = dict(zip(CUES, map(slice, _CUE_OFFSETS, _CUE_OFFSETS[1:]), strict=True))
PROFILE_ROWS = 32
PROFILE_COLUMNS = _CUE_OFFSETS[-1]
_FRAME_HEIGHT = 64  # Pixels.
_FRAME_WIDTH = 48  # Pixels.
_ROW_CENTROID_RADIUS = 6  # Rows.
_MIDDLE_ROW_WIDTH = 13  # Pixels, at the middle bin of the cue "row_width".
_MAX_RELATIVE_AREA = 1.3  # Of the walk's median area, for a frame to be an inlier.
_MAX_DEVIATION_RATIO = 2.5  # Of the median deviation of the upper body's widths, likewise.
_MIN_OUTLIER_DEVIATION = 0.8  # Pixels per row. A smaller deviation is never an outlier.


def align_frames(sequence: SilhouetteSequence) -> np.ndarray:
    """Returns the `(t, 64, 48)` silhouettes on which the histograms are computed."""
    band = BODY._replace(width=_FRAME_WIDTH / _FRAME_HEIGHT)
    return align_band(sequence, band, _FRAME_HEIGHT, centred_on=BODY)


def find_inlier_frames(frames: np.ndarray) -> np.ndarray:
    """Returns a `(t,)` mask that excludes frames mis-scaled by a missing head or missing feet."""
    widths = frames.sum(axis=2, dtype=np.int32) / 255
    upper_body_widths = widths[:, :20].reshape(-1, 5, 4).mean(axis=2)
    area = widths.sum(axis=1)
    deviation = abs(upper_body_widths - np.median(upper_body_widths, axis=0)).mean(axis=1)
    max_deviation = max(_MAX_DEVIATION_RATIO * np.median(deviation), _MIN_OUTLIER_DEVIATION)
    return np.asarray((deviation < max_deviation) & (area <= _MAX_RELATIVE_AREA * np.median(area)))


def compute_contour_histograms(frames: np.ndarray, segment_count: int = 1) -> np.ndarray:
    """Computes the histograms of each temporal segment of a walk.

    Args:
        frames: `(t, 64, 48)` silhouettes from `align_frames`.
        segment_count: The number of equal segments.

    Returns:
        `(segment_count, PROFILE_ROWS, PROFILE_COLUMNS)` contour lengths, divided by `t`.
    """
    points = find_contour_points(frames)
    histogram_indices = points.frame * segment_count // len(frames) * _FRAME_HEIGHT + points.row
    histograms = [
        _accumulate_histograms(
            histogram_indices,
            segment_count * _FRAME_HEIGHT,
            points.length,
            values,
            points.orientation,
            cue.value_bins,
            cue.orientation_bins,
        )
        for cue, values in zip(CUES.values(), _compute_cue_values(frames, points), strict=True)
    ]
    by_row = np.hstack([histogram.reshape(len(histogram), -1) for histogram in histograms])
    pooling = build_triangle_filter(np.arange(1, _FRAME_HEIGHT, 2), _FRAME_HEIGHT, radius=2)
    return np.asarray(pooling @ by_row.reshape(segment_count, _FRAME_HEIGHT, -1) / len(frames))


def mirror_histograms(histograms: np.ndarray) -> np.ndarray:
    """Permutes histograms or profiles into those of the horizontally mirrored frames."""
    permutation = []
    for name, (value_bins, orientation_bins, is_antisymmetric) in CUES.items():
        columns = np.arange(value_bins * orientation_bins).reshape(value_bins, -1)
        columns += CUE_COLUMNS[name].start
        orientations = (orientation_bins // 2 - np.arange(orientation_bins)) % orientation_bins
        permutation.append(columns[:: -1 if is_antisymmetric else 1, orientations].ravel())
    return histograms[..., np.concatenate(permutation)]


def _compute_cue_values(frames: np.ndarray, points: ContourPoints) -> list[np.ndarray]:
    """Returns each point's value for each of `CUES`, in bin widths from the middle bin."""
    column_x = np.arange(_FRAME_WIDTH, dtype=np.float32) - (_FRAME_WIDTH - 1) / 2
    row_centres = np.arange(_FRAME_HEIGHT) + 0.5
    smoothing = build_triangle_filter(row_centres, _FRAME_HEIGHT, _ROW_CENTROID_RADIUS).T
    rows = frames.reshape(-1, _FRAME_WIDTH).astype(np.float32)
    row_mass = (rows @ np.ones_like(column_x)).reshape(-1, _FRAME_HEIGHT)
    moment = (rows @ column_x).reshape(-1, _FRAME_HEIGHT) @ smoothing
    row_indices = points.frame * _FRAME_HEIGHT + points.row
    row_centroid = (moment / (row_mass @ smoothing + 1)).take(row_indices)
    width = (row_mass / 255 - _MIDDLE_ROW_WIDTH).take(row_indices)
    x = column_x.take(points.column)
    speed = np.arcsinh(1.5 * points.speed) / 0.6
    row_x = x - row_centroid
    return [x / 4, row_x / 2, speed, 3 * points.curvature, 3 * points.asymmetry, width / 2]


@compile_kernel
def _accumulate_histograms(
    histogram_indices: np.ndarray,
    histogram_count: int,
    lengths: np.ndarray,
    values: np.ndarray,
    orientations: np.ndarray,
    value_bins: int,
    orientation_bins: int,
) -> np.ndarray:
    """Adds each point's length to its histogram, with bilinear interpolation between bins."""
    sums = np.zeros((histogram_count, value_bins + 1, orientation_bins + 1), np.float32)
    for point in range(len(histogram_indices)):
        index = np.uint32(histogram_indices[point])
        value = min(max(values[point] + (value_bins - 1) / 2, 0.0), value_bins - 1.0)
        angle = orientations[point] * orientation_bins
        value_bin = np.uint32(value)
        angle_bin = np.uint32(min(angle, orientation_bins - 1))
        upper_length = lengths[point] * (value - value_bin)
        lower_length = lengths[point] - upper_length
        angle_weight = angle - angle_bin
        sums[index, value_bin, angle_bin] += lower_length * (1 - angle_weight)
        sums[index, value_bin, angle_bin + 1] += lower_length * angle_weight
        sums[index, value_bin + 1, angle_bin] += upper_length * (1 - angle_weight)
        sums[index, value_bin + 1, angle_bin + 1] += upper_length * angle_weight
    sums[:, :, 0] += sums[:, :, orientation_bins]  # Orientation is periodic.
    return sums[:, :value_bins, :orientation_bins]
