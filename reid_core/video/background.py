"""Background subtraction for a fixed camera."""

from collections.abc import Callable

import cv2
import numpy as np

_OCCLUDED_VALUE = 256  # Sorts after every uint8 value.


def estimate_background(samples: np.ndarray, occluded: np.ndarray | None = None) -> np.ndarray:
    """Estimates the background as the temporal median, so no sample needs to be free of people.

    Args:
        samples: `(n, h, w, 3)` uint8 frames.
        occluded: `(n, h, w)` mask of pixels to exclude. A pixel that is occluded in every sample
            uses all samples.

    Returns:
        The `(h, w, 3)` uint8 background.
    """
    if occluded is None:
        occluded = np.zeros(samples.shape[:3], bool)
    occluded = occluded & ~occluded.all(0)
    values = np.sort(np.where(occluded[..., None], np.int16(_OCCLUDED_VALUE), samples), axis=0)
    median_indices = (len(samples) - occluded.sum(0)) // 2
    medians = np.take_along_axis(values, median_indices[None, ..., None], axis=0)
    return medians.squeeze(0).astype(np.uint8)


def make_background_subtractor(background: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Builds a MOG2 subtractor (Zivkovic, 2004) with a fixed background.

    Args:
        background: `(h, w, 3)` uint8 image.

    Returns:
        A function from a frame of that shape to an `(h, w)` uint8 mask: 255 for foreground, and 0
        for background and shadows.
    """
    model = cv2.createBackgroundSubtractorMOG2(varThreshold=36, detectShadows=True)
    model.setShadowValue(0)
    model.apply(background, learningRate=1)
    return lambda frame: cv2.medianBlur(model.apply(frame, learningRate=0), 3)
