"""Computes the recogniser's descriptor: histograms of several body parts, for each half of a walk.

The difference between the halves estimates the within-person variation, so one walk is enough to
enrol a person.
"""

from typing import NamedTuple

import numpy as np

from topo_gait.arrays import normalize_l2
from topo_gait.cross_view.encoder import Encoder
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.alignment import Band, align_band
from topo_gait.preprocessing.direction import preprocess_walk, split_crossings
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.preprocessing.walk_validation import get_rejection_reason
from topo_gait.recognition.descriptor_layout import PART_DIMS, merge_halves
from topo_gait.recognition.gradient_histograms import compute_gradient_histograms
from topo_gait.recognition.view_groups import is_confident_match
from topo_gait.settings import SignatureSettings
from topo_gait.topology.signatures import build_leg_volume, compute_volume_signature

# Bags and coats rarely cover the shins, and hoods rarely cover the crown.
_SHINS = Band(0.8125, 1.0)
_CROWN = Band(0.0, 0.09375, width=0.375)
_TORSO = Band(0.125, 0.5625, width=0.5)
_HEAD = Band(0.0, 0.15)
_BODY_ROWS = 64  # The body's height in pixels after scaling.
_TOPOLOGY_SETTINGS = SignatureSettings(planes=16, fixed_frame=True, root_of_rate=True)


class GaitFeatures(NamedTuple):
    """Everything that enrolment and identification need from one walk."""

    descriptor: np.ndarray  # (2, DESCRIPTOR_DIM).
    rejection_reason: str  # If it is not empty, the walk is neither enrolled nor accepted.
    embeddings: np.ndarray | None = None  # From `Encoder.embed_walk`, if there is a view metric.


def extract_gait_features(
    sequence: SilhouetteSequence, encoder: Encoder | None = None
) -> GaitFeatures:
    """Computes a walk's descriptor, and its embeddings if an `encoder` is given.

    Raises:
        UnusableWalk: If the clip has several crossings that are not confidently of one person.
    """
    crossings = split_crossings(sequence)
    if len(crossings) > 1 and not _is_same_person(crossings, encoder):
        raise UnusableWalk(
            f"the clip shows {len(crossings)} crossings, which may be of two people: trim it to one"
        )
    embeddings = encoder.embed_walk(sequence) if encoder else None
    return GaitFeatures(compute_descriptor(sequence), get_rejection_reason(sequence), embeddings)


def compute_descriptor(sequence: SilhouetteSequence, with_topology: bool = False) -> np.ndarray:
    """Computes the descriptor of each half of a walk.

    Args:
        sequence: The preprocessed walk.
        with_topology: Whether to append the topological signature as a further part.

    Returns:
        `(2, d)` float16. Each row concatenates one unit vector per part.
    """
    shins = _compute_half_histograms(sequence, _SHINS, centred_on=_SHINS, cell_shape=(2, 4))
    crown = _compute_half_histograms(sequence, _CROWN, centred_on=_CROWN, cell_shape=(2, 2))
    torso = _compute_half_histograms(sequence, _TORSO, centred_on=_HEAD, cell_shape=(4, 4))
    parts = {
        "shin motion": shins[:, 1:],
        "shin shape": shins[:, 0],
        "crown": crown[:, 0],
        "torso": torso[:, 0],
    }
    if with_topology:
        halves = np.array_split(build_leg_volume(sequence, _TOPOLOGY_SETTINGS), 2)
        signatures = [compute_volume_signature(half, _TOPOLOGY_SETTINGS) for half in halves]
        parts["topology"] = np.stack(signatures)
    # Normalisation removes the dependence on the frame count, and on the frame rate for motion.
    vectors = [normalize_l2(part.reshape(2, PART_DIMS[name])) for name, part in parts.items()]
    return np.concatenate(vectors, axis=1).astype(np.float16)


def _is_same_person(crossings: list[np.ndarray], encoder: Encoder | None) -> bool:
    sequences = [preprocess_walk(masks) for masks in crossings]
    descriptors = np.stack([compute_descriptor(sequence) for sequence in sequences])
    is_same_view_match = is_confident_match(merge_halves(descriptors[1:]), descriptors[:1]).all()
    return bool(is_same_view_match or (encoder and encoder.is_same_person(sequences)))


def _compute_half_histograms(
    sequence: SilhouetteSequence, band: Band, centred_on: Band, cell_shape: tuple[int, int]
) -> np.ndarray:
    halves = np.array_split(align_band(sequence, band, _BODY_ROWS, centred_on), 2)
    return np.sqrt(np.stack([compute_gradient_histograms(half, cell_shape) for half in halves]))
