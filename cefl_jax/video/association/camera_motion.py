"""Camera motion between frames, from sparse optical flow on the background."""

import cv2
import numpy as np

MIN_CORNERS = 8
_FLOW_GRID_CELLS = 200  # At most one corner is tracked in each.
_MIN_CONTRAST = 6  # Grey levels between a corner and its surroundings.
_STATIC_FRACTION = 0.35  # Of the corners, which only a static camera leaves in position.
_FIT_ITERATIONS = 4  # Of iteratively reweighted least squares.


def estimate_camera_motion(
    previous: np.ndarray, current: np.ndarray, person_boxes: np.ndarray, static_tolerance: float
) -> np.ndarray:
    """Fits a translation and a zoom about the image centre to the background's optical flow.

    Args:
        previous: `(h, w)` uint8 greyscale frame.
        current: The later frame.
        person_boxes: `(n, 4)` boxes in `previous` to exclude from the background.
        static_tolerance: The displacement in pixels below which a corner counts as static.

    Returns:
        `(3,)`: the displacement of the image centre in x and y, in pixels, and the logarithm of
        the zoom factor. All are 0 for a static camera and for a background without texture.
    """
    background_mask = ~rasterise_boxes(previous.shape, person_boxes)
    corners = detect_grid_corners(previous, background_mask, _MIN_CONTRAST, _FLOW_GRID_CELLS)
    if len(corners) < MIN_CORNERS:
        return np.zeros(3)
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        previous, current, corners, corners.copy(), winSize=(16, 16), maxLevel=3
    )
    is_tracked = status.ravel() == 1
    flow = (tracked - corners)[is_tracked].astype(float)
    # Traffic can own most corners, so a majority of static ones is not required.
    if len(flow) < MIN_CORNERS or np.mean(np.hypot(*flow.T) < static_tolerance) > _STATIC_FRACTION:
        return np.zeros(3)
    positions = corners[is_tracked] - np.array(previous.shape[::-1]) / 2
    translation = np.median(flow, axis=0)
    expansion = 0.0
    for _ in range(_FIT_ITERATIONS):
        squared_errors = ((flow - translation - expansion * positions) ** 2).sum(1)
        weights = 1 / (1 + squared_errors / (np.median(squared_errors) + 1e-6)) ** 2
        weights /= weights.sum()
        centred = positions - weights @ positions
        expansion = weights @ (centred * flow).sum(1) / (weights @ (centred**2).sum(1) + 1e-6)
        translation = weights @ (flow - expansion * positions)
    return np.hstack([translation, np.log1p(np.clip(expansion, -0.5, 1))])


def detect_grid_corners(
    grey: np.ndarray, mask: np.ndarray, min_contrast: int, cell_count: int = 400
) -> np.ndarray:
    """Returns the `(n, 2)` positions of the strongest FAST corner under `mask` in each grid cell.

    The strongest corners of a whole frame would be those of a burnt-in caption, which does not
    move with the scene.
    """
    keypoints = cv2.FastFeatureDetector.create(min_contrast).detect(grey, mask.view(np.uint8))
    order = np.argsort([-keypoint.response for keypoint in keypoints], kind="stable")
    positions = np.reshape(cv2.KeyPoint.convert(keypoints), (-1, 2)).astype(np.float32)[order]
    cells = positions // np.sqrt(grey.size / cell_count)
    return positions[np.unique(cells @ [1, max(grey.shape)], return_index=True)[1]]


def rasterise_boxes(size: tuple[int, ...], boxes: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of height and width `size` that is true inside `boxes`."""
    mask = np.zeros(size[:2], bool)
    for left, top, right, bottom in np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]].clip(0):
        mask[int(top) : int(bottom), int(left) : int(right)] = True
    return mask
