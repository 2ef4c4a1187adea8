"""The parts of a gait descriptor: their columns, and their weights in the score."""

import numpy as np

from topo_gait.arrays import normalize_l2

ORIENTATION_BINS = 12
DESCRIPTOR_VERSION = 1  # Galleries store no footage, so their descriptors cannot be recomputed.
# The part names are stored keys in gallery files, and this order is the order of the columns.
PART_DIMS = {"shin motion": 2304, "shin shape": 1152, "crown": 432, "torso": 672, "topology": 1536}
PART_WEIGHTS = {"shin motion": 0.6, "shin shape": 0.4, "crown": 0.4, "torso": 0.3}
# Topology does not improve accuracy, so only the experiments compute it.
PART_WEIGHTS_WITH_TOPOLOGY = PART_WEIGHTS | {"topology": 0.2}
DESCRIPTOR_DIM = sum(PART_DIMS[part] for part in PART_WEIGHTS)


def get_part_columns(part: str) -> slice:
    preceding_parts = list(PART_DIMS)[: list(PART_DIMS).index(part)]
    start = sum(PART_DIMS[name] for name in preceding_parts)
    return slice(start, start + PART_DIMS[part])


def merge_halves(descriptors: np.ndarray) -> np.ndarray:
    """Combines the half-walk descriptors. Entries are square roots, so their squares are summed.

    Args:
        descriptors: `(n, 2, d)`.

    Returns:
        `(n, d)` whole-walk descriptors, with each part L2-normalised.
    """
    parts = []
    for part in PART_DIMS:
        squares = np.square(descriptors[:, :, get_part_columns(part)], dtype=np.float32)
        parts.append(normalize_l2(np.sqrt(squares.sum(axis=1))))
    return np.hstack(parts)
