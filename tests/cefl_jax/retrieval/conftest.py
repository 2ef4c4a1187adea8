from typing import NamedTuple

import numpy as np
import pytest


class SyntheticCrops(NamedTuple):
    features: np.ndarray
    ids: np.ndarray
    cameras: np.ndarray


def _generate_crops(
    people=40, crops=12, cameras=3, noise=0.5, camera_bias=0.0, seed=0, embedding_dim=32
):
    """Returns shuffled unit features: an identity centre, plus a camera bias, plus noise."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(people * crops)
    ids = order // crops
    camera_ids = order % crops % cameras
    features = rng.normal(size=(people, embedding_dim))[ids] + noise * rng.normal(
        size=(len(ids), embedding_dim)
    )
    features += camera_bias * rng.normal(size=(cameras, embedding_dim))[camera_ids]
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    return SyntheticCrops(features.astype(np.float32), ids, camera_ids)


@pytest.fixture
def generate_crops():
    return _generate_crops
