"""Losses for supervised training with identity labels."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from cefl_jax.losses.mining import SQRT_EPSILON, squared_distances


@jax.jit
def identity_loss(
    logits: Float[Array, "m people"], labels: Int[Array, " m"], smoothing: float
) -> Float[Array, " m"]:
    """Computes the softmax cross-entropy with label smoothing (Szegedy et al., 2016).

    Args:
        logits: `(m, people)` classifier outputs.
        labels: `(m,)` identity indices.
        smoothing: The probability mass that is spread uniformly over all identities.

    Returns:
        `(m,)` losses.
    """
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), smoothing)
    losses: Array = optax.softmax_cross_entropy(logits, targets)
    return losses


@jax.jit
def batch_hard_triplet_loss(
    features: Float[Array, "m d"], labels: Int[Array, " m"], margin: float
) -> Float[Array, " m"]:
    """Computes the batch-hard triplet loss (Hermans et al., 2017).

    Args:
        features: `(m, d)` embeddings.
        labels: `(m,)` identity indices.
        margin: The triplet margin, as a Euclidean distance.

    Returns:
        `(m,)` hinge losses on each anchor's farthest positive and nearest negative.
    """
    distances = jnp.sqrt(jnp.maximum(squared_distances(features, features), SQRT_EPSILON))
    same_identity = labels[:, None] == labels
    hardest_positive = jnp.where(same_identity, distances, 0.0).max(1)
    hardest_negative = jnp.where(same_identity, jnp.inf, distances).min(1)
    return jax.nn.relu(hardest_positive - hardest_negative + margin)
