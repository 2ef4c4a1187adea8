"""Degrades masks, so that a metric learns to be invariant to poor segmentation."""

import numpy as np

from topo_gait.preprocessing.alignment import BODY, align_band
from topo_gait.preprocessing.person_extraction import SilhouetteSequence, extract_person

_HEIGHT_RANGE = (28, 64)  # Pixels.
_THRESHOLD_RANGE = (40, 215)  # Grey levels. A low threshold dilates the body; a high one erodes it.
_FRAME_STRIDES = (1, 1, 2, 3)  # Sampled uniformly.
_MIN_FRAMES = 16  # After temporal subsampling.
_MAX_HOLES_PER_FRAME = 3
_HOLE_SIZE = 0.06  # Body heights.


def degrade_masks(sequence: SilhouetteSequence, rng: np.random.Generator) -> SilhouetteSequence:
    """Applies random downscaling, temporal subsampling, erosion or dilation, and erasing."""
    height = int(rng.integers(*_HEIGHT_RANGE))
    stride = min(int(rng.choice(_FRAME_STRIDES)), max(len(sequence.masks) // _MIN_FRAMES, 1))
    frames = align_band(sequence, BODY, height, centred_on=BODY)[::stride]
    masks = frames > rng.integers(*_THRESHOLD_RANGE)
    hole_size = round(_HOLE_SIZE * height)
    hole_count = rng.integers(_MAX_HOLES_PER_FRAME + 1) * len(masks)
    corners = rng.integers(
        (0, hole_size, height // 3), (len(masks), height, 2 * height // 3), (hole_count, 3)
    )
    for t, y, x in corners.tolist():
        masks[t, y : y + hole_size, x : x + hole_size] = False
    return extract_person(masks)
