"""Compares each CEFL loss with a naive implementation of its equation."""

import jax
import numpy as np
import pytest
from numpy.linalg import norm

from cefl_jax import memory
from cefl_jax.losses.cefl import erased_loss, global_loss, joint_loss
from cefl_jax.losses.mining import mine_negatives

parametrize_seeds = pytest.mark.parametrize("seed", range(3))


def sample_unit_vectors(rng, *shape):
    vectors = rng.normal(size=shape).astype(np.float32)
    return vectors / norm(vectors, axis=-1, keepdims=True)


def mine_negatives_naively(features, t):
    indices = range(len(features))

    def rank_neighbours(i):
        return sorted((j for j in indices if j != i), key=lambda j: norm(features[i] - features[j]))

    return [[j for j in rank_neighbours(i) if i not in rank_neighbours(j)[:t]][:2] for i in indices]


@parametrize_seeds
@pytest.mark.parametrize("t", [1, 5, 10, 11])
def test_negative_mining_matches_naive_reciprocal_ranking(seed, t):
    features = sample_unit_vectors(np.random.default_rng(seed), 12, 4)
    indices, valid_masks = map(np.asarray, mine_negatives(features, t))
    actual = [row[mask].tolist() for row, mask in zip(indices, valid_masks, strict=True)]
    assert actual == mine_negatives_naively(features, t)


def test_related_pairs_are_excluded_from_negatives():
    features = np.array([[0.0], [1], [3], [7], [15]])
    assert mine_negatives(features, 1).indices[:3:2, 0].tolist() == [2, 1]
    related = np.zeros((5, 5), bool)
    related[:2, 2] = True
    assert mine_negatives(features, 1, related).indices[:3:2, 0].tolist() == [3, 4]


@parametrize_seeds
@pytest.mark.parametrize("t", [3, 9])
def test_global_and_joint_losses_match_equations_1_and_5(seed, t):
    anchors, positives, erased = sample_unit_vectors(np.random.default_rng(seed), 3, 12, 4)
    expected_global = np.zeros(12)
    expected_joint = np.zeros(12)
    for i, indices in enumerate(mine_negatives_naively(anchors, t)):
        positive_distance = norm(anchors[i] - positives[i])
        if indices:
            negative_distance = norm(anchors[i] - anchors[indices[0]])
            expected_global[i] = max(positive_distance - negative_distance + 0.2, 0)
            expected_joint[i] = max(norm(anchors[i] - erased[i]) - negative_distance + 0.2, 0)
        if len(indices) == 2:
            pair_distance = norm(anchors[indices[0]] - anchors[indices[1]])
            expected_global[i] += max(positive_distance - pair_distance + 0.1, 0)
    negatives = mine_negatives(anchors, t)
    actual_global = global_loss(anchors, positives, negatives, 0.2, 0.1)
    actual_joint = joint_loss(anchors, erased, negatives, 0.2)
    np.testing.assert_allclose(actual_global, expected_global, atol=1e-5)
    np.testing.assert_allclose(actual_joint, expected_joint, atol=1e-5)


@parametrize_seeds
@pytest.mark.parametrize(("k", "scale"), [(5, 0.5), (5, 15.0), (99, 0.5)])
def test_erased_loss_matches_equation_4(seed, k, scale):
    rng = np.random.default_rng(seed)
    erased = sample_unit_vectors(rng, 6, 4)
    slots = rng.permutation(30)[:6]
    bank = sample_unit_vectors(rng, 30, 4) * rng.uniform(0.7, 1, (30, 1)).astype(np.float32)
    expected = []
    for feature, slot in zip(erased, slots, strict=True):
        terms = [np.exp(-scale * norm(feature - row) ** 2.0) for row in np.delete(bank, slot, 0)]
        expected.append(-np.log(sum(sorted(terms)[-k:]) / sum(terms)))
    np.testing.assert_allclose(erased_loss(erased, slots, bank, k, scale), expected, atol=1e-4)


def test_per_camera_erased_loss_averages_equation_4_over_cameras(rng):
    erased = sample_unit_vectors(rng, 2, 4)
    bank = sample_unit_vectors(rng, 9, 4)
    cameras = np.arange(9) % 2
    neighbours = np.array([[2, 3, 4, 9], [9, 9, 9, 9]])
    terms = np.exp(-3 * norm(erased[0] - bank, axis=1) ** 2)
    negative_sum = terms[[1, 5, 6, 7, 8]].sum()
    camera_sums = np.array([terms[2] + terms[4], terms[3]])
    expected = [np.mean(-np.log(camera_sums / (camera_sums + negative_sum))), 0]
    actual = erased_loss(erased, np.array([0, 1]), bank, 4, 3.0, neighbours, cameras)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gradients_are_finite_for_identical_features_and_zero_for_the_bank(rng):
    features = np.tile(sample_unit_vectors(rng, 1, 4), (8, 1))
    bank = sample_unit_vectors(rng, 8, 4)
    empty_neighbours = np.full((8, 3), 8)

    def compute_loss(features, bank):
        losses = erased_loss(features, np.arange(8), bank, 3, 10.0)
        losses += erased_loss(features, np.arange(8), bank, 3, 10.0, empty_neighbours)
        losses += global_loss(features, features, mine_negatives(features, 2), 0.2, 0.1)
        return losses.sum()

    feature_gradient, bank_gradient = jax.grad(compute_loss, (0, 1))(features, bank)
    assert np.isfinite(feature_gradient).all() and np.any(feature_gradient)
    assert not np.any(bank_gradient)


def test_bank_update_matches_equation_2_and_averages_duplicate_slots(rng):
    initial = sample_unit_vectors(rng, 5, 4)
    features = sample_unit_vectors(rng, 3, 4)
    expected = initial.copy()
    expected[4] = 0.9 * initial[4] + 0.1 * features[0]
    expected[1] = 0.9 * initial[1] + 0.1 * features[1:].mean(0)
    arguments = memory.init(initial), np.array([4, 1, 1]), features, 0.1
    np.testing.assert_allclose(memory.update(*arguments).features, expected, atol=1e-6)
    normalised = expected / norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(memory.update(*arguments, True).features, normalised, atol=1e-6)
