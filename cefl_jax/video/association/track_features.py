"""The features by which the track model tells people from clutter and duplicates."""

import numpy as np

from cefl_jax.video import boxes as box_ops
from cefl_jax.video.association.link_features import (
    Features,
    Links,
    compute_dot_products,
    pair_with_detections,
)
from cefl_jax.video.association.observations import Observations
from cefl_jax.video.association.tracklets import Tracklets
from cefl_jax.video.config import TrackerConfig

_PERSON_ASPECT_RATIO = 0.38  # Width over height.
_MAX_ASPECT_ERROR = 0.5  # A logarithm. Seated people exceed it, and must not be penalised further.
_STATIC_TRAVEL = 0.1  # The spread of a static object's boxes, in body heights.
_BORDER_DISTANCE = 0.3  # Within which a person can enter or leave the image, in body heights.
_BRIEF_DURATION = 1.0  # Seconds.


def compute_track_features(
    observations: Observations, labels: np.ndarray, config: TrackerConfig
) -> Features:
    """Returns a `(t,)` array for each named feature of the tracks that `(n,)` `labels` define."""
    counts = np.bincount(labels)
    tracks = Tracklets.from_labels(observations, labels, config)
    boxes = observations.boxes
    confidence = observations.detections.confidence

    def average_by_track(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels, values) / counts

    key_spans = observations.keys[tracks.tails.rows] - observations.keys[tracks.heads.rows] + 1
    peak_confidence = np.zeros(len(counts))
    np.maximum.at(peak_confidence, labels, confidence)
    heights = average_by_track(boxes[:, 3])
    centres = box_ops.compute_centres(boxes)
    spreads = [
        average_by_track((column - average_by_track(column)[labels]) ** 2) for column in centres.T
    ]
    travel = np.sqrt(spreads[0] + spreads[1]) / heights
    iou, containment, similarity = _compare_with_stronger(observations, tracks)
    aspect_errors = average_by_track(np.log(boxes[:, 2] / boxes[:, 3] / _PERSON_ASPECT_RATIO))
    interval = observations.timeline.keyframe_interval
    brevity = np.exp(-counts * interval / _BRIEF_DURATION)
    interior_ends = _measure_interior_end(observations, tracks.heads.rows, -1)
    interior_ends += _measure_interior_end(observations, tracks.tails.rows, 1)
    return {
        "mean_confidence": average_by_track(confidence),
        "peak_confidence": peak_confidence,
        "relative_confidence": tracks.confidence,
        "visibility": average_by_track(observations.visibility),
        "duration": np.log(np.clip(counts * interval, 0.1, 3)),
        "count": np.log(np.minimum(counts, 8)),
        "detection_rate": np.minimum((counts + 1) / (key_spans + 2), 1),
        "travel": np.log1p(np.minimum(travel, 1) / _STATIC_TRAVEL),
        # An object that is mistaken for a person persists, without moving or scoring well.
        "static_clutter": np.exp(-travel / _STATIC_TRAVEL)
        * (1 - peak_confidence)
        * np.log1p(np.minimum(key_spans * interval, 10)),
        "aspect_error": np.minimum(np.abs(aspect_errors), _MAX_ASPECT_ERROR),
        "height_error": np.minimum(np.abs(average_by_track(observations.height_errors)), 4),
        "stronger_iou": average_by_track(iou),
        "stronger_containment": average_by_track(containment),
        "stronger_similarity": average_by_track(similarity),
        # A brief track that appears and vanishes amid other people is a fragment of one of them.
        "brevity": brevity,
        "brief_interior_ends": brevity * interior_ends,
        "brief_containment": brevity * average_by_track(np.sqrt(containment)),
        "brief_low_rank": brevity * (1 - tracks.confidence_rank),
    }


def _compare_with_stronger(observations: Observations, tracks: Tracklets) -> np.ndarray:
    """Compares each box with the boxes of stronger tracks that it touches.

    Returns:
        `(3, n)`: the largest squared IoU, squared fraction inside, and cosine similarity of tracks.
    """
    boxes = observations.boxes
    labels = tracks.labels
    maxima = np.zeros((3, len(boxes)))
    for owners, rows in pair_with_detections(observations, boxes, observations.keys):
        is_stronger = tracks.support[labels[rows]] > tracks.support[labels[owners]]
        owners = owners[is_stronger]
        rows = rows[is_stronger]
        own = boxes[owners]
        inside = box_ops.compute_intersection_areas(own, boxes[rows]) / box_ops.compute_areas(own)
        pairs = Links(labels[owners], labels[rows])
        similarity = compute_dot_products(tracks.embeddings, tracks.embeddings, pairs)
        values = box_ops.compute_iou(own, boxes[rows]) ** 2, inside**2, similarity
        for maximum, value in zip(maxima, values, strict=True):
            np.maximum.at(maximum, owners, value.astype(float))
    return maxima


def _measure_interior_end(
    observations: Observations, rows: np.ndarray, direction: int
) -> np.ndarray:
    """Returns 0 for an end at the image's border, or at a limit of the footage, and up to 1 else.

    Args:
        observations: All detections.
        rows: The tracks' first or last detections.
        direction: -1 for the first, and 1 for the last.
    """
    timeline = observations.timeline
    boxes = observations.detections.boxes[rows]
    margins = np.minimum(boxes[:, :2], timeline.image_size[::-1] - boxes[:, :2] - boxes[:, 2:])
    distances = np.clip(margins.min(1) / (_BORDER_DISTANCE * boxes[:, 3]), 0, 1)
    is_limit = np.isin(observations.keys[rows] + direction, (-1, len(timeline.keyframes)))
    return np.where(is_limit, 0, distances)
