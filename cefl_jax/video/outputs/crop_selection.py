"""Selects the crops that represent each track, and copies them out of the scan's chunks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cefl_jax.video.boxes import compute_visible_fractions
from cefl_jax.video.detections import NO_TRACK, Detections, group_indices
from cefl_jax.video.scan import list_chunk_paths, read_crops
from reid_core import files

_MAX_CROPS_PER_TRACK = 16
_MIN_RELATIVE_QUALITY = 0.6  # Of the upper quartile of the track's crops.
_BORDER_MARGIN = 2  # A box this many pixels from the image's edge is truncated.
_TRUNCATED_QUALITY = 0.5


def select_crops(
    detections: Detections, has_crop: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray:
    """Selects up to 16 crops of each track: the least occluded of each part of its duration.

    Args:
        detections: `n` boxes. Those without a track are never selected, but occlude others.
        has_crop: `(n,)`, true for the boxes that can be selected.
        image_size: The frames' height and width.

    Returns:
        Ascending indices into `detections`.
    """
    quality = detections.confidence + 1e-3
    for rows in detections.iterate_frame_slices():
        if has_crop[rows].any():
            quality[rows] *= compute_visible_fractions(detections.boxes[rows]) ** 2
    top_left = detections.boxes[:, :2]
    margins = np.minimum(top_left, image_size[::-1] - top_left - detections.boxes[:, 2:])
    quality[(margins < _BORDER_MARGIN).any(1)] *= _TRUNCATED_QUALITY
    candidates = np.flatnonzero(has_crop & (detections.track != NO_TRACK))
    selected = []
    for members in group_indices(detections.track[candidates]):
        indices = candidates[members]
        threshold = _MIN_RELATIVE_QUALITY * np.quantile(quality[indices], 0.75)
        indices = indices[quality[indices] >= threshold]
        parts = np.array_split(indices, min(_MAX_CROPS_PER_TRACK, len(indices)))
        selected += [part[quality[part].argmax()] for part in parts]
    return np.sort(np.array(selected, int))


def write_crops(scan_directory: Path, path_by_crop: Mapping[int, Path]) -> None:
    """Writes JPEG files of a scan. `path_by_crop` is keyed by index among all its crops."""
    chunks = map(read_crops, list_chunk_paths(scan_directory))
    for index, content in enumerate(crop for chunk in chunks for crop in chunk):
        if index in path_by_crop:
            files.write_bytes(path_by_crop[index], content, durable=False)
