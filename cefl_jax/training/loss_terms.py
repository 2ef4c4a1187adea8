"""Separates the terms of the training loss from the values that are only logged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike


class Metric(NamedTuple):
    """Marks a value from `Learner.losses` that is logged, but is not part of the loss."""

    value: ArrayLike
    """A scalar, or an array that is then averaged."""


def reduce_loss_terms(terms: Mapping[str, Array | Metric]) -> tuple[Array, dict[str, Array]]:
    """Averages each term, and sums those that are losses. Call it inside `jax.grad`.

    A term without a gradient, such as an accuracy, cannot be a loss, even if it is not a `Metric`.

    Args:
        terms: Scalars or arrays, by name.

    Returns:
        The total loss, and the mean of every term by name.
    """
    total = jnp.zeros(())
    means = {}
    for name, term in terms.items():
        means[name] = jnp.mean(term.value if isinstance(term, Metric) else term)
        if not isinstance(term, Metric) and _has_gradient(means[name]):
            total += means[name]
    return total, means


def _has_gradient(value: Array) -> bool:
    """Returns whether the enclosing `jax.grad` can have a nonzero tangent at `value`."""
    observed_tangents: list[object] = []
    identity = jax.custom_jvp(lambda x: x)

    def record_tangent(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
        observed_tangents.extend(tangents)
        return primals[0], tangents[0]

    identity.defjvp(record_tangent, symbolic_zeros=True)
    identity(value)
    return any(not isinstance(tangent, SymbolicZero) for tangent in observed_tangents)
