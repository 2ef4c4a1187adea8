"""The three losses of Cross-camera Erased Feature Learning (CEFL), on L2-normalised features.

Equation numbers refer to the CEFL paper.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cefl_jax.losses.mining import MASKED_LOGIT, Negatives, compute_distance, squared_distances
from cefl_jax.sharding import Share


@jax.jit
def joint_loss(
    whole: Float[Array, "m d"], erased: Float[Array, "m d"], negatives: Negatives, margin: float
) -> Float[Array, " m"]:
    """Computes the joint loss (CEFL, Eq. 5): a triplet loss with the erased feature as positive.

    Args:
        whole: `(m, d)` global features of the anchors.
        erased: `(m, d)` erased features of the same images.
        negatives: The result of `mine_negatives(whole, ...)`. The hardest negative is used.
        margin: The triplet margin, g1.

    Returns:
        `(m,)` losses; 0 for an anchor without a negative.
    """
    hardest = whole[negatives.indices[:, 0]]
    hinge = jax.nn.relu(compute_distance(whole, erased) - compute_distance(whole, hardest) + margin)
    return hinge * negatives.found[:, 0]


@jax.jit
def global_loss(
    whole: Float[Array, "m d"],
    positives: Float[Array, "m d"],
    negatives: Negatives,
    margin: float,
    pair_margin: float,
) -> Float[Array, " m"]:
    """Computes the global loss (CEFL, Eq. 1), a quadruplet loss.

    It adds a triplet hinge on the hardest negative, and a hinge that keeps the distance to the
    positive below the distance between the two negatives.

    Args:
        whole: `(m, d)` global features of the anchors.
        positives: `(m, d)` global features of their positives.
        negatives: The result of `mine_negatives(whole, ...)`.
        margin: The margin of the triplet hinge, g1.
        pair_margin: The margin of the hinge on the negative pair, g2.

    Returns:
        `(m,)` losses. A hinge whose negatives are missing contributes 0.
    """
    first, second = whole[negatives.indices.T]
    pair_hinge = jax.nn.relu(
        compute_distance(whole, positives) - compute_distance(first, second) + pair_margin
    )
    triplet_hinge: Array = joint_loss(whole, positives, negatives, margin)
    return triplet_hinge + pair_hinge * negatives.found[:, 1]


@functools.partial(jax.jit, static_argnames=("k", "share"))
def erased_loss(
    erased: Float[Array, "m d"],
    slots: Int[Array, " m"],
    bank: Float[Array, "n d"],
    k: int,
    scale: float,
    neighbours: Int[Array, "m k"] | None = None,
    cameras: Int[Array, " n"] | None = None,
    share: Share | None = None,
) -> Float[Array, " m"]:
    """Computes the erased loss (CEFL, Eq. 4): -log of the neighbours' softmax mass in the bank.

    Without the optional arguments, this is the equation as published.

    Args:
        erased: `(m, d)` erased features of the batch.
        slots: `(m,)` bank index of each image. Its own slot is excluded from the softmax.
        bank: `(n, d)` memory bank features. No gradient flows through them.
        k: The number of nearest neighbours.
        scale: The factor of the squared distances in the exponent.
        neighbours: `(m, k)` bank indices, padded with n, that replace the k nearest neighbours.
        cameras: `(n,)` camera index of each slot. If given, the loss is computed for each camera's
            neighbours and averaged, so that same-camera near-duplicates cannot minimise it alone.
        share: The shard, if `bank` holds only this device's slots.

    Returns:
        `(m,)` losses; 0 for an image without neighbours.
    """
    share = share or Share(len(bank))
    batch_indices = jnp.arange(len(erased))[:, None]
    local_slots = share.slots()
    logits = -scale * squared_distances(erased, jax.lax.stop_gradient(bank))
    is_self_or_padding = (slots[:, None] == local_slots) | (local_slots >= share.total)
    logits = jnp.where(is_self_or_padding, MASKED_LOGIT, logits)
    if neighbours is None:
        top_logits, top_indices = jax.lax.top_k(jax.lax.stop_gradient(logits), min(k, share.size))
        neighbours = share.best(top_logits, local_slots[top_indices], min(k, share.total - 1))[1]
    is_valid = neighbours < share.total
    neighbour_entries = logits.at[batch_indices, share.places(neighbours)]
    neighbour_logits = share.sum(neighbour_entries.get(mode="fill", fill_value=0))
    negative_logits = neighbour_entries.set(MASKED_LOGIT, mode="drop")
    local_logsumexp = jax.nn.logsumexp(negative_logits, axis=1, keepdims=True)
    negative_logsumexp = jax.nn.logsumexp(share.join(local_logsumexp), axis=1)
    groups = jnp.zeros_like(neighbours) if cameras is None else cameras[neighbours]
    return _average_group_losses(neighbour_logits, negative_logsumexp, groups, is_valid)


def _average_group_losses(
    neighbour_logits: Float[Array, "m k"],
    negative_logsumexp: Float[Array, " m"],
    groups: Int[Array, "m k"],
    is_valid: Bool[Array, "m k"],
) -> Float[Array, " m"]:
    """Averages `-log(group_sum / (group_sum + negative_sum))` over groups, in log space."""
    same_group = (groups[:, :, None] == groups[:, None, :]) & is_valid[:, None, :]
    group_logits = jnp.where(same_group, neighbour_logits[:, None, :], MASKED_LOGIT)
    group_logsumexp = jax.nn.logsumexp(group_logits, axis=2)
    weights = is_valid / jnp.maximum(same_group.sum(2), 1)
    group_losses = jax.nn.softplus(negative_logsumexp[:, None] - group_logsumexp)
    return (weights * jnp.where(is_valid, group_losses, 0.0)).sum(1) / jnp.maximum(
        weights.sum(1), 1
    )
