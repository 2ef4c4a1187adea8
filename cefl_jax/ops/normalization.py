"""L2 normalisation of JAX arrays."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_EPSILON = 1e-12  # Added to the squared norm, so that the gradient at zero is finite.


def l2_normalize(vectors: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """Returns `vectors` scaled to unit L2 norm along the last axis. Zero vectors stay zero."""
    return vectors * lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + _EPSILON)
