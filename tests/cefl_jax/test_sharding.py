"""Compares losses on a sharded memory bank with an unsharded one. `vmap` simulates the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cefl_jax import memory, parallel
from cefl_jax.losses import proxies
from cefl_jax.losses.cefl import erased_loss
from cefl_jax.retrieval.features import normalise
from cefl_jax.sharding import Share

# The last shard is half padding, and every shard has fewer slots than k.
SLOT_COUNT = 45
DEVICE_COUNT = 8
RNG = np.random.default_rng(0)
BANK = normalise(RNG.normal(size=(SLOT_COUNT, 4)).astype(np.float32))
FEATURES = normalise(RNG.normal(size=(5, 4)).astype(np.float32))
INDICES = np.array([0, 44, 7, 7, 30])
CAMERAS = np.arange(SLOT_COUNT) % 4
NEIGHBOURS = np.array([[1, 44, 20], [0, 45, 45], [45, 45, 45], [8, 9, 41], [6, 5, 29]])
CLUSTERS = np.where(np.arange(SLOT_COUNT) % 11 == 9, -1, np.arange(SLOT_COUNT) // 4)
BANK_SHARDS = np.pad(BANK, [(0, -SLOT_COUNT % DEVICE_COUNT), (0, 0)]).reshape(DEVICE_COUNT, -1, 4)


def compute_nearest_loss(features, bank, shard):
    return erased_loss(features, INDICES, bank, 9, 3.0, None, CAMERAS, shard)


def compute_reciprocal_loss(features, bank, shard):
    return erased_loss(features, INDICES, bank, 3, 3.0, NEIGHBOURS, CAMERAS, shard)


def compute_online_loss(features, bank, shard):
    similarities, blended = proxies.compute_similarities(
        features, shard.take(bank, INDICES), bank, shard.own(CLUSTERS, -1)
    )
    mask = proxies.select_online_positives(blended, shard.own(CAMERAS, -1), 3, shard)
    return proxies.compute_contrastive_loss(features, bank, similarities, mask, 0.2, 4, 7, shard)


def map_over_shards(function):
    shard = Share(BANK_SHARDS.shape[1], of=SLOT_COUNT)
    return jax.vmap(lambda bank: function(bank, shard), axis_name=parallel.AXIS)(BANK_SHARDS)


@pytest.mark.parametrize(
    "loss", [compute_nearest_loss, compute_reciprocal_loss, compute_online_loss]
)
def test_sharded_loss_and_gradient_match_unsharded(loss):
    def compute_unsharded(features):
        return loss(features, jnp.asarray(BANK), Share(SLOT_COUNT)) @ np.arange(1, 6)

    def compute_sharded(features):
        losses = map_over_shards(lambda bank, shard: loss(features, bank, shard))
        return losses.mean(0) @ np.arange(1, 6)

    expected, expected_gradient = jax.jit(jax.value_and_grad(compute_unsharded))(FEATURES)
    actual, actual_gradient = jax.jit(jax.value_and_grad(compute_sharded))(FEATURES)
    assert float(actual) == pytest.approx(float(expected), rel=1e-5) and expected > 1
    np.testing.assert_allclose(actual_gradient, expected_gradient, atol=1e-4)


def test_each_device_updates_only_its_shard():
    def update_shard(bank, shard):
        return memory.update(memory.Bank(bank), shard.places(INDICES), FEATURES, 0.3).features

    actual = jax.jit(lambda: map_over_shards(update_shard))().reshape(-1, 4)
    expected = BANK.copy()
    expected[INDICES] = 0.7 * BANK[INDICES] + 0.3 * FEATURES
    expected[7] = 0.7 * BANK[7] + 0.3 * FEATURES[2:4].mean(0)
    np.testing.assert_allclose(actual[:SLOT_COUNT], expected, atol=1e-6)
    assert not actual[SLOT_COUNT:].any()
