"""A scan's detections in the form that association uses: stabilised, timed and weighted."""

import dataclasses
import functools
from typing import Self

import numpy as np

from cefl_jax.video import boxes as box_ops
from cefl_jax.video.association.timeline import Timeline
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import Detections
from cefl_jax.video.scan import Scan

_PCA_SAMPLE_SIZE = 2000
_PROJECTION_BLOCK = 20_000  # Rows converted to float32 at once.
_HEIGHT_FIT_ITERATIONS = 5
_MIN_HEIGHT_SPREAD = 0.12  # Of the logarithm of people's heights on one ground plane.


@dataclasses.dataclass(frozen=True)
class Observations:
    """Parallel arrays with an entry for each of `n` detections, in order of time.

    Attributes:
        timeline: The frames' times and transforms.
        scan_rows: Indices into the scan's detections.
        detections: The boxes in image coordinates.
        keys: Indices into `timeline.keyframes`.
        seconds: Times on the timeline.
        boxes: `(n, 4)` boxes in stabilised coordinates.
        confidence: The detector's confidence, relative to that of its best boxes in this scan.
        confidence_rank: The fraction of the scan's boxes that are less confident.
        visibility: The fraction of the box that no other box covers.
        height_errors: The deviation from the ground plane's height, in robust standard deviations.
        crop_rows: `(m,)` ascending indices of the detections that have an embedding.
        embeddings: `(m, d)` float32 unit vectors.
    """

    timeline: Timeline
    scan_rows: np.ndarray
    detections: Detections
    keys: np.ndarray
    seconds: np.ndarray
    boxes: np.ndarray
    confidence: np.ndarray
    confidence_rank: np.ndarray
    visibility: np.ndarray
    height_errors: np.ndarray
    crop_rows: np.ndarray
    embeddings: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan, image_size: tuple[int, int], config: TrackerConfig) -> Self:
        """Prepares a scan that has at least one detection, without its body-part boxes."""
        timeline = Timeline.from_scan(scan, image_size, config)
        keep_mask = np.ones(len(scan.detections), bool)
        visibility = np.ones(len(scan.detections))
        for rows in scan.detections.iterate_frame_slices():
            boxes = scan.detections.boxes[rows]
            confidences = scan.detections.confidence[rows]
            keep_mask[rows] = mask = ~_find_part_duplicates(boxes, confidences, config)
            visibility[rows][mask] = _compute_visibility(boxes[mask], confidences[mask])
        detections = scan.detections[keep_mask]
        frame_indices = detections.frame - 1
        ordered = np.sort(detections.confidence)
        ranks = np.searchsorted(ordered, detections.confidence, "left")
        ranks += np.searchsorted(ordered, detections.confidence, "right")
        top_confidence = max(np.quantile(ordered, 0.95), config.min_top_confidence)
        confidence = np.clip(detections.confidence / top_confidence, 1e-3, 1)
        crop_mask = keep_mask[scan.has_crop]
        crop_rows = np.flatnonzero(scan.has_crop[keep_mask])
        is_confident = detections.confidence >= top_confidence / 2
        return cls(
            timeline=timeline,
            scan_rows=np.flatnonzero(keep_mask),
            detections=detections,
            keys=np.searchsorted(timeline.keyframes, frame_indices),
            seconds=timeline.seconds[frame_indices],
            boxes=timeline.stabilise_boxes(detections.boxes, frame_indices),
            confidence=confidence,
            confidence_rank=ranks / (2 * len(detections)),
            visibility=visibility[keep_mask],
            height_errors=_measure_height_errors(detections, confidence),
            crop_rows=crop_rows,
            embeddings=_project_embeddings(
                scan.embeddings[crop_mask],
                scan.is_greyscale[crop_mask],
                np.bincount(detections.frame, is_confident).max(),
                config,
            ),
        )

    def __len__(self) -> int:
        return len(self.keys)

    @functools.cached_property
    def quality(self) -> np.ndarray:
        """How much each box shows of its own person, from just above 0 to 1."""
        return np.asarray(self.visibility**2 * self.confidence + 1e-3)


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    """Returns unit vectors. A zero vector stays zero."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9))


def _find_part_duplicates(
    boxes: np.ndarray, confidences: np.ndarray, config: TrackerConfig
) -> np.ndarray:
    """Marks one of each pair of boxes around the upper body and the whole of one person.

    Such a pair shares its top and most of its width. A second person there would be hidden.
    """
    parts = boxes[:, None]
    inside = box_ops.compute_intersection_areas(parts, boxes) / box_ops.compute_areas(parts)
    is_part_of = (
        (inside > config.part_containment)
        & (parts[..., 2] > config.part_width_ratio * boxes[:, 2])
        & (parts[..., 3] < boxes[:, 3])
        & (np.abs(parts[..., 1] - boxes[:, 1]) < config.part_top_offset * boxes[:, 3])
    )
    keeps_whole = confidences >= config.whole_confidence_ratio * confidences[:, None]
    return np.asarray((is_part_of & keeps_whole).any(1) | (is_part_of & ~keeps_whole).any(0))


def _compute_visibility(boxes: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """A box occludes another in proportion to its confidence, up to the other's own."""
    opacities = np.minimum(confidences / np.maximum(confidences[:, None], 1e-6), 1)
    return box_ops.compute_visible_fractions(boxes, opacities)


def _measure_height_errors(detections: Detections, confidence: np.ndarray) -> np.ndarray:
    """Returns each box's deviation from the scene's ground plane, in robust standard deviations.

    On a plane, a person's height in the image is a linear function of the y of their feet. Where
    the scene has no single plane the deviations are all large, so their unit is too.
    """
    design = np.c_[detections.y + detections.h, np.ones(len(detections))] / detections.h[:, None]
    base_weights = confidence**4
    weights = base_weights
    errors = np.zeros(len(detections))
    for _ in range(_HEIGHT_FIT_ITERATIONS):
        roots = np.sqrt(weights)
        ratios = design @ np.linalg.lstsq(design * roots[:, None], roots)[0]
        errors = np.log(np.maximum(ratios, 0.05))
        median = np.quantile(np.abs(errors), 0.5, weights=base_weights, method="inverted_cdf")
        errors /= max(1.5 * median, _MIN_HEIGHT_SPREAD)
        weights = base_weights / (1 + errors**2)
    return errors


def _project_embeddings(
    embeddings: np.ndarray, is_greyscale: np.ndarray, person_count: float, config: TrackerConfig
) -> np.ndarray:
    """Removes what all people in the scene have in common, and keeps the principal components.

    Colour and greyscale crops are centred separately. The mean of a few people is mostly those
    people, so less of it is removed.
    """
    if not len(embeddings):
        return np.empty((0, 1), np.float32)
    modes = is_greyscale.astype(int)
    means = np.zeros((2, embeddings.shape[1]), np.float32)
    for mode in np.unique(modes):
        means[mode] = embeddings.mean(0, np.float32, where=(modes == mode)[:, None])
    means *= person_count / (person_count + 1)
    step = -(-len(embeddings) // _PCA_SAMPLE_SIZE)
    sample = embeddings[::step] - means[modes[::step]]
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, -config.embedding_components :]
    blocks = (slice(at, at + _PROJECTION_BLOCK) for at in range(0, len(modes), _PROJECTION_BLOCK))
    projected = [(embeddings[block] - means[modes[block]]) @ axes for block in blocks]
    return normalise_rows(np.concatenate(projected))
