"""Splits tracks where they may have changed person, so that those links are scored again."""

import numpy as np

from cefl_jax.video.association import link_features
from cefl_jax.video.association.observations import Observations, normalise_rows
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import group_indices

_MIN_CROPS_TO_SPLIT = 4


def split_tracks(
    observations: Observations, labels: np.ndarray, min_contrast: float, config: TrackerConfig
) -> np.ndarray:
    """Splits tracks at gaps, and where their appearance changes.

    The boxes around such a change often contain both people, so each becomes its own tracklet.

    Args:
        observations: The `n` detections.
        labels: `(n,)` track indices.
        min_contrast: The cosine distance between two parts of a track from which it is split.
        config: Supplies `split_gap` and `split_margin`.

    Returns:
        `(n,)` consecutive tracklet indices from 0.
    """
    seconds = observations.seconds
    crop_indices = np.full(len(labels), -1)
    crop_indices[observations.crop_rows] = np.arange(len(observations.crop_rows))
    quality = observations.quality.astype(np.float32)
    max_step = config.split_gap + observations.timeline.keyframe_interval
    pieces = len(labels) + np.arange(len(labels))
    pending = group_indices(labels)
    while pending:
        rows = pending.pop()
        cropped = rows[crop_indices[rows] >= 0]
        contrast = _measure_contrast(
            observations.embeddings[crop_indices[cropped]], quality[cropped]
        )
        if contrast.max(initial=0) > min_contrast:
            before, after = seconds[cropped[contrast.argmax() :][:2]]
            margin = max(config.split_margin - (after - before) / 2, 0)
            parts = (
                rows[seconds[rows] <= before - margin],
                rows[seconds[rows] > after + margin - 1e-9],
            )
            pending += [part for part in parts if 0 < len(part) < len(rows)]
        elif len(rows) > 1:
            for part in np.split(rows, np.flatnonzero(np.diff(seconds[rows]) > max_step) + 1):
                pieces[part] = part[0]
    return np.unique(pieces, return_inverse=True)[1]


def detach_overlapping_boxes(
    observations: Observations, labels: np.ndarray, max_iou: float, config: TrackerConfig
) -> np.ndarray:
    """Splits tracks where they cross, so that the links are decided by the boxes on either side.

    Args:
        observations: The `n` detections.
        labels: `(n,)` track indices.
        max_iou: A box with a higher IoU with an established track's box becomes its own tracklet.
        config: Supplies `established_support`.

    Returns:
        `(n,)` consecutive tracklet indices from 0.
    """
    if max_iou >= 1:
        return labels
    boxes = observations.boxes
    support = np.bincount(labels, observations.confidence) * observations.timeline.keyframe_interval
    is_detached = np.zeros(len(labels), bool)
    for owners, rows in link_features.pair_with_detections(observations, boxes, observations.keys):
        is_other = labels[owners] != labels[rows]
        is_other &= support[labels[rows]] > config.established_support
        is_detached[owners[is_other & (compute_iou(boxes[owners], boxes[rows]) > max_iou)]] = True
    order = np.argsort(labels, kind="stable")
    is_start = (np.diff(labels[order]) != 0) | is_detached[order[1:]] | is_detached[order[:-1]]
    pieces = np.zeros(len(labels), int)
    pieces[order[1:]] = np.cumsum(is_start)
    return pieces


def _measure_contrast(embeddings: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the cosine distance between the crops up to and after each but the last one.

    It is discounted where either side has few good crops.
    """
    if len(weights) < _MIN_CROPS_TO_SPLIT:
        return np.empty(0)
    sums = np.cumsum(embeddings * weights[:, None], axis=0)
    totals = np.cumsum(weights)
    similarity = np.vecdot(normalise_rows(sums[:-1]), normalise_rows(sums[-1] - sums[:-1]))
    smaller = np.minimum(totals[:-1], totals[-1] - totals[:-1])
    return np.asarray((1 - similarity) * smaller / (smaller + 1))
