"""Distances, and hard negative mining within an unlabelled batch (CEFL, section 3.2)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

MASKED_LOGIT = -1e9  # Finite, so that a fully masked row has a zero gradient instead of NaN.
SQRT_EPSILON = 1e-12  # Keeps the gradient of a square root finite at 0.


class Negatives(NamedTuple):
    """The two hardest negatives of each anchor."""

    indices: Int[Array, "m 2"]
    """Batch indices of the nearest and the second-nearest negative."""
    found: Bool[Array, "m 2"]
    """Whether each entry of `indices` is valid."""


def compute_distance(a: Float[Array, "... d"], b: Float[Array, "... d"]) -> Float[Array, "..."]:
    """Returns the Euclidean distance between corresponding vectors, with a finite gradient."""
    return jnp.sqrt(jnp.square(a - b).sum(-1) + SQRT_EPSILON)


def squared_distances(a: Float[Array, "m d"], b: Float[Array, "n d"]) -> Float[Array, "m n"]:
    """Computes pairwise squared Euclidean distances.

    Args:
        a: `(m, d)` vectors.
        b: `(n, d)` vectors.

    Returns:
        `(m, n)` squared distances from each row of `a` to each row of `b`.
    """
    dot_products = jnp.einsum("md,nd->mn", a, b, precision="highest")
    return jnp.square(a).sum(1)[:, None] + jnp.square(b).sum(1) - 2 * dot_products


@jax.jit
def mine_negatives(
    features: Float[Array, "m d"], t: int, related: Bool[Array, "m m"] | None = None
) -> Negatives:
    """Selects each anchor's two hardest negatives by reciprocal ranking (CEFL, section 3.2).

    Image j is a negative of anchor i only if i is not among j's `t` nearest neighbours.

    Args:
        features: `(m, d)` features of the batch.
        t: The rank threshold.
        related: `(m, m)` mask of pairs that are never negatives, applied in both directions.

    Returns:
        The negatives' `(m, 2)` batch `indices`, nearest first, and the `(m, 2)` mask `found`.

    >>> mine_negatives(jnp.array([[0.0], [1.0], [5.0], [7.0]]), t=1).indices[0].tolist()
    [2, 3]
    """
    features = jax.lax.stop_gradient(features)
    is_diagonal = jnp.eye(len(features), dtype=bool)
    distances = jnp.where(is_diagonal, jnp.inf, squared_distances(features, features))
    ranks = distances.argsort(axis=1).argsort(axis=1)
    is_candidate = t <= ranks.T
    if related is not None:
        is_candidate &= ~(related | related.T)
    negated_distances, indices = jax.lax.top_k(-jnp.where(is_candidate, distances, jnp.inf), 2)
    return Negatives(indices, jnp.isfinite(negated_distances))
