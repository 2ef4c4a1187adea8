"""Rejects moving shapes that are clearly not a walking person."""

import numpy as np

from topo_gait.preprocessing.alignment import BODY, align_band
from topo_gait.preprocessing.person_extraction import SilhouetteSequence

_BODY_ROWS = 32  # The scale at which the constants below apply.
_KNEE_ROW = 22
# Temporal variance, summed over a row. Legs give 0.1 or more even from behind; a rigid shape 0.02.
_MIN_LEG_VARIANCE = 0.04
_MIN_CONCAVITY = 0.3  # Pixels by which some row is narrower than the rows around it.


def get_rejection_reason(sequence: SilhouetteSequence) -> str:
    """Returns why the shape is not a walking person, or an empty string if it may be one."""
    frames = align_band(sequence, BODY, _BODY_ROWS, centred_on=BODY) / np.float32(255)
    if frames[:, _KNEE_ROW:].var(axis=0).sum(axis=1).mean() < _MIN_LEG_VARIANCE:
        return "the shape does not walk: it has no leg motion"
    if np.median(_compute_max_concavity(frames.sum(axis=2))) < _MIN_CONCAVITY:
        return "the shape is not a person: it has no neck, waist or knees"
    return ""


def _compute_max_concavity(row_widths: np.ndarray) -> np.ndarray:
    """Maps `(t, rows)` widths to each frame's largest concavity, which is 0 for a convex shape."""
    concavities = [
        (row_widths[:, : -2 * step] + row_widths[:, 2 * step :]) / 2 - row_widths[:, step:-step]
        for step in (2, 4, 8)
    ]
    return np.asarray(np.hstack(concavities).max(axis=1))
