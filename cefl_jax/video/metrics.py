"""HOTA, IDF1 and MOTA, under MOTChallenge's protocol.

References:
    Luiten et al., "HOTA: A Higher Order Metric for Evaluating Multi-Object Tracking", IJCV 2021.
    Ristani et al., "Performance Measures and a Data Set for Multi-Target, Multi-Camera Tracking",
    ECCV Workshops 2016.
    Bernardin and Stiefelhagen, "Evaluating Multiple Object Tracking Performance", 2008.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.detections import Detections

MATCH_IOU = 0.5
"""The IoU from which a box matches a true one, for IDF1, MOTA and distractors."""
_HOTA_THRESHOLDS = np.arange(0.05, 0.99, 0.05)
_EPSILON = np.finfo(float).eps
_CONTINUITY_BONUS = 1000  # Makes CLEAR's matching keep the previous frame's pairs.


@dataclasses.dataclass(frozen=True)
class GroundTruth:
    """The annotated boxes of one camera.

    Attributes:
        detections: All `n` annotations, with their true IDs as `track`.
        is_scored: `(n,)`, true for the pedestrians who must be found.
        is_distractor: `(n,)`, true where a matching box is neither rewarded nor penalised.
    """

    detections: Detections
    is_scored: np.ndarray
    is_distractor: np.ndarray


class TrackingScores(NamedTuple):
    """Fractions, of which 1 is best. MOTA can be negative."""

    hota: float
    detection_accuracy: float
    association_accuracy: float
    idf1: float
    mota: float
    id_switches: int
    false_positives: int
    false_negatives: int


class _FramePairs(NamedTuple):
    """One frame's true and predicted ID indices, and their `(true, predicted)` IoU."""

    true_ids: np.ndarray
    predicted_ids: np.ndarray
    iou: np.ndarray


def score_tracks(truth: GroundTruth, tracks: Detections) -> TrackingScores:
    """Scores one camera's tracks, as TrackEval does.

    Args:
        truth: The annotations.
        tracks: The tracker's boxes, with at most one of each track in a frame.

    Returns:
        The scores. All fractions are 0 if either side has no boxes.
    """
    frames = _pair_frames(truth, tracks)
    true_counts = np.bincount(np.concatenate([[], *(x.true_ids for x in frames)]).astype(int))
    predicted_counts = np.bincount(
        np.concatenate([[], *(x.predicted_ids for x in frames)]).astype(int)
    )
    true_total = int(true_counts.sum())
    predicted_total = int(predicted_counts.sum())
    if not true_total or not predicted_total:
        return TrackingScores(0.0, 0.0, 0.0, 0.0, 0.0, 0, predicted_total, true_total)
    frames = [frame for frame in frames if frame.iou.size]
    hota, detection_accuracy, association_accuracy = _compute_hota(
        frames, true_counts, predicted_counts
    )
    identity_matches = _count_identity_matches(frames, (len(true_counts), len(predicted_counts)))
    matches, id_switches = _count_clear_matches(frames, len(true_counts))
    return TrackingScores(
        hota=hota,
        detection_accuracy=detection_accuracy,
        association_accuracy=association_accuracy,
        idf1=2 * identity_matches / (true_total + predicted_total),
        mota=(2 * matches - predicted_total - id_switches) / true_total,
        id_switches=id_switches,
        false_positives=predicted_total - matches,
        false_negatives=true_total - matches,
    )


def match_boxes(iou: np.ndarray, min_iou: float = MATCH_IOU) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and columns of the one-to-one matching with the largest total `iou`."""
    gated = np.where(iou >= min_iou - _EPSILON, iou, 0)
    rows, columns = linear_sum_assignment(-gated)
    is_match = gated[rows, columns] > _EPSILON
    return rows[is_match], columns[is_match]


def _pair_frames(truth: GroundTruth, tracks: Detections) -> list[_FramePairs]:
    """Removes the boxes that match distractors, and the annotations that are not scored."""
    annotations = truth.detections
    true_ids = np.unique(annotations.track, return_inverse=True)[1]
    predicted_ids = np.unique(tracks.track, return_inverse=True)[1]
    numbers = np.union1d(annotations.frame, tracks.frame)
    true_bounds = np.searchsorted(annotations.frame, [numbers, numbers + 1]).T
    predicted_bounds = np.searchsorted(tracks.frame, [numbers, numbers + 1]).T
    frames = []
    for true_bound, predicted_bound in zip(true_bounds, predicted_bounds, strict=True):
        true_rows = slice(*true_bound)
        predicted_rows = slice(*predicted_bound)
        iou = compute_iou(annotations.boxes[true_rows, None], tracks.boxes[predicted_rows])
        keep_mask = np.ones(iou.shape[1], bool)
        if (is_distractor := truth.is_distractor[true_rows]).any():
            rows, columns = match_boxes(iou)
            keep_mask[columns[is_distractor[rows]]] = False
        is_scored = truth.is_scored[true_rows]
        frames.append(
            _FramePairs(
                true_ids[true_rows][is_scored],
                predicted_ids[predicted_rows][keep_mask],
                iou[is_scored][:, keep_mask],
            )
        )
    return frames


def _compute_hota(
    frames: list[_FramePairs], true_counts: np.ndarray, predicted_counts: np.ndarray
) -> tuple[float, float, float]:
    """Returns HOTA, DetA and AssA, each averaged over the IoU thresholds."""
    pair_totals = true_counts[:, None] + predicted_counts
    soft_matches = np.zeros(pair_totals.shape)
    for true_ids, predicted_ids, iou in frames:
        unions = iou.sum(0) + iou.sum(1, keepdims=True) - iou
        soft_matches[true_ids[:, None], predicted_ids] += iou / np.maximum(unions, _EPSILON)
    alignment = soft_matches / np.maximum(pair_totals - soft_matches, _EPSILON)
    matched_pairs = [np.empty(0, int)]
    matched_iou = [np.empty(0)]
    for true_ids, predicted_ids, iou in frames:
        rows, columns = linear_sum_assignment(-alignment[true_ids[:, None], predicted_ids] * iou)
        matched_pairs.append(true_ids[rows] * len(predicted_counts) + predicted_ids[columns])
        matched_iou.append(iou[rows, columns])
    pairs, pair_indices = np.unique(np.concatenate(matched_pairs), return_inverse=True)
    is_match = np.concatenate(matched_iou) >= _HOTA_THRESHOLDS[:, None] - _EPSILON
    counts = np.stack([np.bincount(pair_indices, row, len(pairs)) for row in is_match])
    matches = counts.sum(1)
    pair_scores = counts / np.maximum(pair_totals.ravel()[pairs] - counts, 1)
    association = (counts * pair_scores).sum(1) / np.maximum(matches, 1)
    detection = matches / (true_counts.sum() + predicted_counts.sum() - matches)
    hota = np.sqrt(association * detection)
    return float(hota.mean()), float(detection.mean()), float(association.mean())


def _count_identity_matches(frames: list[_FramePairs], shape: tuple[int, int]) -> int:
    """Returns IDTP: the matching boxes under the best one-to-one mapping of IDs."""
    counts = np.zeros(shape, int)
    for true_ids, predicted_ids, iou in frames:
        counts[true_ids[:, None], predicted_ids] += iou >= MATCH_IOU
    return int(counts[linear_sum_assignment(-counts)].sum())


def _count_clear_matches(frames: list[_FramePairs], true_id_count: int) -> tuple[int, int]:
    """Returns CLEAR's true positives and ID switches."""
    last_match = np.full(true_id_count, -1)
    previous_frame_match = np.full(true_id_count, -1)
    matches = 0
    id_switches = 0
    for true_ids, predicted_ids, iou in frames:
        continues = predicted_ids == previous_frame_match[true_ids, None]
        scores = np.where(iou >= MATCH_IOU - _EPSILON, iou + _CONTINUITY_BONUS * continues, 0)
        rows, columns = match_boxes(scores)
        earlier = last_match[true_ids[rows]]
        id_switches += int(((earlier >= 0) & (earlier != predicted_ids[columns])).sum())
        matches += len(rows)
        previous_frame_match[:] = -1
        previous_frame_match[true_ids[rows]] = predicted_ids[columns]
        last_match[true_ids[rows]] = predicted_ids[columns]
    return matches, id_switches
