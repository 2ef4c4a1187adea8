"""Contrastive losses on camera-aware proxies, after O2CAP (Wang et al., 2022).

A proxy is the centroid of one cluster's images from one camera. Unused slots have cluster -1. In
the shapes below, p is the size of this device's shard of the bank, and m the global batch size.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cefl_jax.losses.mining import MASKED_LOGIT
from cefl_jax.sharding import Share

# The weight of an image's feature against its less noisy proxy, when selecting online positives.
_INSTANCE_WEIGHT = 0.15


def compute_similarities(
    features: Float[Array, "m d"],
    assigned_proxies: Float[Array, "m d"],
    proxies: Float[Array, "p d"],
    proxy_clusters: Int[Array, " p"],
) -> tuple[Float[Array, "m p"], Float[Array, "m p"]]:
    """Computes similarities to all proxies, without gradients. A step does this only once.

    Args:
        features: `(m, d)` L2-normalised embeddings.
        assigned_proxies: `(m, d)` the proxy that each image is assigned to.
        proxies: `(p, d)` this device's proxies.
        proxy_clusters: `(p,)` cluster of each proxy. Unused slots are masked.

    Returns:
        The `(m, p)` similarities of the features, and the `(m, p)` similarities of each feature
        blended with its assigned proxy.
    """
    blended = _INSTANCE_WEIGHT * features + (1 - _INSTANCE_WEIGHT) * assigned_proxies
    dot_products = jnp.einsum("md,pd->mp", jnp.concatenate([features, blended]), proxies)
    scores = jax.lax.stop_gradient(jnp.where(proxy_clusters >= 0, dot_products, MASKED_LOGIT))
    return scores[: len(features)], scores[len(features) :]


@functools.partial(jax.jit, static_argnames=("max_positives", "negative_count", "shard"))
def compute_contrastive_loss(
    features: Float[Array, "m d"],
    proxies: Float[Array, "p d"],
    similarities: Float[Array, "m p"],
    positive_mask: Bool[Array, "m p"],
    temperature: float,
    max_positives: int,
    negative_count: int,
    shard: Share,
) -> Float[Array, " m"]:
    """Computes the positives' mean cross-entropy, in a softmax over them and the hard negatives.

    Args:
        features: `(m, d)` L2-normalised embeddings.
        proxies: `(p, d)` this device's proxies.
        similarities: `(m, p)` from `compute_similarities`, which rank the negatives.
        positive_mask: `(m, p)` the positive proxies of each image.
        temperature: The softmax temperature.
        max_positives: An upper bound on the number of positives per image.
        negative_count: The number of hard negatives per image.
        shard: This device's shard of the bank.

    Returns:
        `(m,)` losses; 0 for an image without positives.
    """
    candidate_count = max_positives + negative_count
    priorities = jnp.where(positive_mask, -MASKED_LOGIT, similarities)
    priorities, indices = jax.lax.top_k(priorities, min(candidate_count, shard.size))
    logits = (features[:, None] * jax.lax.stop_gradient(proxies[indices])).sum(-1) / temperature
    priorities, logits = shard.best(priorities, logits, candidate_count)
    is_positive = priorities == -MASKED_LOGIT
    positive_counts = is_positive.sum(1, keepdims=True)
    is_in_range = jnp.arange(logits.shape[1]) < positive_counts + negative_count
    keep_mask = is_in_range & (priorities > MASKED_LOGIT)
    losses = -jax.nn.log_softmax(jnp.where(keep_mask, logits, MASKED_LOGIT))
    return jnp.where(is_positive, losses, 0.0).sum(1) / jnp.maximum(positive_counts[:, 0], 1)


@functools.partial(jax.jit, static_argnames=("camera_count", "shard"))
def select_online_positives(
    similarities: Float[Array, "m p"],
    proxy_cameras: Int[Array, " p"],
    camera_count: int,
    shard: Share,
) -> Bool[Array, "m p"]:
    """Selects the most similar proxy of each top-ranked camera, regardless of cluster labels.

    Args:
        similarities: `(m, p)` blended similarities from `compute_similarities`.
        proxy_cameras: `(p,)` camera index of each proxy.
        camera_count: The number of cameras to select per image.
        shard: This device's shard of the bank.

    Returns:
        `(m, p)` mask of the positives.
    """
    slots = shard.slots()
    # Every globally selected proxy is also selected within its own shard.
    local_candidates = _select_top_per_camera(
        camera_count,
        similarities,
        jnp.broadcast_to(proxy_cameras, similarities.shape),
        jnp.broadcast_to(slots, similarities.shape),
    )
    top_scores, _, top_slots = _select_top_per_camera(camera_count, *shard.join(local_candidates))
    return ((top_slots[..., None] == slots) & (top_scores[..., None] > MASKED_LOGIT)).any(1)


def _select_top_per_camera(count: int, scores: Array, cameras: Array, slots: Array) -> list[Array]:
    """Returns `(m, count)` scores, cameras and slots: each row's top entries, one per camera."""
    selections = []
    for _ in range(count):
        top_score, top_index = jax.lax.top_k(scores, 1)  # Several times faster than CPU argmax.
        camera = jnp.take_along_axis(cameras, top_index, axis=1)
        slot = jnp.take_along_axis(slots, top_index, axis=1)
        selections.append((top_score, camera, slot))
        scores = jnp.where(cameras == camera, MASKED_LOGIT, scores)
    return [jnp.hstack(columns) for columns in zip(*selections, strict=True)]
