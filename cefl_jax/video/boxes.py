"""Geometry of boxes. The last axis of a box array holds x, y, width and height, in pixels."""

import numpy as np


def compute_centres(boxes: np.ndarray) -> np.ndarray:
    """Returns the `(..., 2)` centres of `(..., 4)` boxes."""
    return np.asarray(boxes[..., :2] + boxes[..., 2:] / 2)


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Returns the `(...)` areas of `(..., 4)` boxes."""
    return np.asarray(boxes[..., 2] * boxes[..., 3])


def compute_intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection areas of two box arrays, which are broadcast together."""
    sides = [
        np.minimum(
            first[..., axis] + first[..., axis + 2], second[..., axis] + second[..., axis + 2]
        )
        - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    ]
    return np.asarray(np.maximum(sides[0], 0) * np.maximum(sides[1], 0))


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of two box arrays, which are broadcast together."""
    intersections = compute_intersection_areas(first, second)
    unions = compute_areas(first) + compute_areas(second) - intersections
    return np.asarray(intersections / np.maximum(unions, np.finfo(np.float32).tiny))


def compute_visible_fractions(boxes: np.ndarray, opacities: np.ndarray | float = 1.0) -> np.ndarray:
    """Estimates the fraction of each box of one frame that shows only its own person.

    The person whose feet are lower in the image is in front. A box behind counts half, because it
    adds clutter but hides nothing.

    Args:
        boxes: `(n, 4)`.
        opacities: `(n, n)` weights with which the box of a column occludes that of a row.

    Returns:
        `(n,)` fractions from 0 to 1.
    """
    covered = compute_intersection_areas(boxes[:, None], boxes) / compute_areas(boxes)[:, None]
    np.fill_diagonal(covered, 0)
    bottoms = boxes[:, 1] + boxes[:, 3]
    is_behind = bottoms < bottoms[:, None] - 0.05 * boxes[:, 3:]
    return np.asarray((1 - opacities * np.where(is_behind, covered / 2, covered)).prod(1))


def suppress_duplicates(boxes: np.ndarray, confidences: np.ndarray, max_iou: float) -> np.ndarray:
    """Applies greedy non-maximum suppression (NMS) to the boxes of one frame.

    Args:
        boxes: `(n, 4)`.
        confidences: `(n,)`.
        max_iou: A box is removed if its IoU with a retained, more confident box exceeds this.

    Returns:
        The indices of the retained boxes, by descending confidence.
    """
    remaining = np.argsort(-confidences, kind="stable")
    retained = []
    while len(remaining):
        retained.append(remaining[0])
        remaining = remaining[1:][compute_iou(boxes[remaining[0]], boxes[remaining[1:]]) <= max_iou]
    return np.array(retained, int)


def crop_box(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Returns a copy of the pixels in `box`, which must intersect `image`."""
    last_pixel = np.array(image.shape[1::-1]) - 1
    left, top = np.clip(np.round(box[:2]), 0, last_pixel).astype(int)
    right, bottom = np.maximum(np.round(box[:2] + box[2:]), (left + 1, top + 1)).astype(int)
    return image[top:bottom, left:right].copy()
