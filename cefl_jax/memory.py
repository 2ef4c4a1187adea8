"""The memory bank as functional state, with one slot per image (CEFL) or per proxy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from cefl_jax.stored_keys import register_stored_keys

_MIN_NORM = 1e-12  # Lower bound of an L2 norm that is used as a divisor.


@register_stored_keys(features="features")
class Bank(NamedTuple):
    """A memory bank: one feature vector per slot."""

    features: Float[Array | np.ndarray, "n d"]
    """`(n, d)` float32: a JAX array inside a training step, and NumPy between epochs."""


def init(features: Float[ArrayLike, "n d"]) -> Bank:
    """Creates a memory bank (CEFL, Eq. 3).

    Args:
        features: `(n, d)` initial content of the slots.

    Returns:
        A bank with `(n, d)` float32 features.
    """
    return Bank(jnp.asarray(features, jnp.float32))


def update(
    bank: Bank,
    slots: Int[Array, " b"],
    features: Float[Array, "b d"],
    rate: float,
    unit_length: bool = False,
) -> Bank:
    """Applies the momentum update `slot = (1 - rate) * slot + rate * feature` (CEFL, Eq. 2).

    A slot that occurs several times is updated with the mean of its features, so the result does
    not depend on the order of writes.

    Args:
        bank: The bank before the update.
        slots: `(b,)` slot indices. Out-of-bounds indices, which belong to another device's shard,
            are ignored.
        features: `(b, d)` new features. No gradient flows through them.
        rate: The weight of the new feature, from 0 to 1.
        unit_length: Whether to L2-normalise the updated slots.

    Returns:
        The updated bank, with `(n, d)` features.

    >>> bank = init([[0.0, 0.0], [4.0, 4.0]])
    >>> update(bank, jnp.array([1]), jnp.array([[8.0, 0.0]]), rate=0.25).features.tolist()
    [[0.0, 0.0], [5.0, 3.0]]
    """
    stored = jnp.asarray(bank.features)
    same_slot = (slots[:, None] == slots).astype(features.dtype)
    means = jnp.matmul(same_slot, features, precision="highest") / same_slot.sum(1, keepdims=True)
    updated = (1 - rate) * stored[slots] + rate * jax.lax.stop_gradient(means)
    if unit_length:
        updated /= jnp.maximum(jnp.linalg.norm(updated, axis=1, keepdims=True), _MIN_NORM)
    return Bank(stored.at[slots].set(updated, mode="drop"))
