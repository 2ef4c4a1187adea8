"""Normalises the walking direction, and splits a walk where the direction reverses."""

import numpy as np
from numpy.typing import ArrayLike

from topo_gait.preprocessing.alignment import BODY, Band, align_band, compute_centroids
from topo_gait.preprocessing.person_extraction import SilhouetteSequence, extract_person

_MIN_DISPLACEMENT = 0.5  # Body heights. Below it, the direction is inferred from the feet.
_MIN_SOLE_FLOW = 0.1  # A correlation. A walk towards the camera is below it, and is not mirrored.
_MIN_CROSSING_FRAMES = 12  # Shorter segments are segmentation errors.
_SOLES = Band(0.9375, 1.0)


def preprocess_walk(frames: ArrayLike) -> SilhouetteSequence:
    """Extracts the person from `frames`, and mirrors a rightward walk so that it goes left."""
    sequence = extract_person(frames)
    if not _is_walking_right(sequence):
        return sequence
    return sequence._replace(
        masks=np.ascontiguousarray(sequence.masks[:, :, ::-1]),
        row_moment=sequence.row_mass * sequence.masks.shape[2] - sequence.row_moment,
    )


def split_crossings(sequence: SilhouetteSequence) -> list[np.ndarray]:
    """Splits the masks wherever the person turns back, or the position jumps backwards."""
    positions = compute_centroids(sequence, BODY) / np.median(sequence.height)
    starts = [0]
    while (reversal := _find_first_reversal(positions[starts[-1] :])) is not None:
        starts.append(starts[-1] + reversal + 1)
    segments = np.split(sequence.masks, starts[1:])
    return [masks for masks in segments if len(masks) >= _MIN_CROSSING_FRAMES]


def _find_first_reversal(positions: np.ndarray) -> int | None:
    """Returns the first extremum with over one body height of travel both before and after it."""
    reversals = []
    for progress in positions, -positions:
        farthest = np.maximum.accumulate(progress)
        is_reversed = (farthest - progress > 1) & (farthest - progress[0] > 1)
        reversals += [int(progress[:end].argmax()) for end in np.flatnonzero(is_reversed)[:1]]
    return min(reversals, default=None)


def _is_walking_right(sequence: SilhouetteSequence) -> bool:
    positions = compute_centroids(sequence, BODY)
    displacement = np.median(np.diff(positions)) * len(positions) / np.median(sequence.height)
    if abs(displacement) > _MIN_DISPLACEMENT:
        return bool(displacement > 0)
    return _estimate_leftward_sole_flow(sequence) > _MIN_SOLE_FLOW


def _estimate_leftward_sole_flow(sequence: SilhouetteSequence) -> float:
    """Correlates the soles' temporal and spatial gradients. The stance foot moves backwards."""
    soles = align_band(sequence, _SOLES, 32, centred_on=BODY).mean(axis=1)
    temporal = np.diff(soles[:, 1:] + soles[:, :-1], axis=0)
    spatial = np.diff(soles[1:] + soles[:-1], axis=1)
    norm = np.linalg.norm(temporal) * np.linalg.norm(spatial)
    return float(np.vdot(temporal, spatial) / (norm + 1))
