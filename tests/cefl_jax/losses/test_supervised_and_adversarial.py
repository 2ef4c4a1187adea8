"""Compares the supervised losses and the gradient penalty with their definitions."""

import numpy as np
from numpy.linalg import norm
from scipy.special import log_softmax

from cefl_jax.losses.adversarial import compute_gradient_penalty
from cefl_jax.losses.supervised import batch_hard_triplet_loss, identity_loss


def test_identity_loss_applies_uniform_label_smoothing(rng):
    logits = rng.normal(size=(4, 5)).astype(np.float32)
    labels = np.array([0, 2, 2, 4])
    log_probabilities = log_softmax(logits, axis=1)
    expected = -0.9 * log_probabilities[np.arange(4), labels] - 0.1 * log_probabilities.mean(1)
    np.testing.assert_allclose(identity_loss(logits, labels, 0.1), expected, atol=1e-5)


def test_triplet_loss_uses_the_hardest_triplet_of_each_anchor(rng):
    features = rng.normal(size=(9, 3)).astype(np.float32)
    labels = np.arange(9) // 3
    expected = [
        max(
            max(norm(anchor - positive) - norm(anchor - negative) + 0.3, 0)
            for positive in features[labels == label]
            for negative in features[labels != label]
        )
        for anchor, label in zip(features, labels, strict=True)
    ]
    np.testing.assert_allclose(batch_hard_triplet_loss(features, labels, 0.3), expected, atol=1e-4)


def test_gradient_penalty_matches_the_closed_form_for_a_quadratic_critic(rng):
    real, fake = rng.normal(size=(2, 2, 3, 3, 1)).astype(np.float32)
    interpolates = [0.25 * real[0] + 0.75 * fake[0], real[1]]
    actual = compute_gradient_penalty(
        lambda images: (images**2).sum((1, 2, 3)) / 2, real, fake, np.array([0.25, 1])
    )
    np.testing.assert_allclose(actual, [(norm(x) - 1) ** 2 for x in interpolates], rtol=1e-5)
