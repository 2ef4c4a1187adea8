"""Compares the proxy losses with naive implementations."""

import numpy as np
from scipy.special import log_softmax

from cefl_jax.losses import proxies
from cefl_jax.sharding import Share


def test_contrastive_loss_uses_all_positives_and_only_the_hardest_negatives(rng):
    features = rng.normal(size=(3, 4)).astype(np.float32)
    bank = rng.normal(size=(20, 4)).astype(np.float32)
    positive_mask = np.arange(20) < np.array([[1], [2], [3]])
    clusters = 14 - np.arange(20)
    similarities, _ = proxies.compute_similarities(features, bank[:3], bank, clusters)
    for negative_count in 5, 50:
        expected = [
            -log_softmax([*row[mask], *np.sort(row[~mask])[-negative_count:]])[: mask.sum()].mean()
            for row, mask in zip(features @ bank[:15].T / 0.5, positive_mask[:, :15], strict=True)
        ]
        actual = proxies.compute_contrastive_loss(
            features, bank, similarities, positive_mask, 0.5, 3, negative_count, Share(20)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_online_positives_are_the_top_proxy_of_each_top_camera():
    angles = np.array([0.0, 0.1, 0.3, 0.2, 1.0, 0.05], np.float32)
    bank = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    clusters = np.array([0, 1, 2, 3, 4, -1])
    cameras = np.array([0, 0, 1, 1, 2, -1])
    _, blended = proxies.compute_similarities(bank[1:2], bank[:1], bank, clusters)
    for camera_count, expected in (2, [0, 3]), (5, [0, 3, 4]):
        mask = proxies.select_online_positives(blended, cameras, camera_count, Share(6))
        assert np.flatnonzero(mask[0]).tolist() == expected
