"""Rematerialisation: a second forward pass in place of activations stored for the gradient."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree


def call_with_remat[Aux](
    function: Callable[..., tuple[Array, Aux]], *inputs: PyTree
) -> tuple[Array, Aux]:
    """Returns `function(*inputs)`, and stores only `inputs` for the backward pass.

    `jax.checkpoint` saves no memory on a CPU, where XLA removes its optimisation barrier and then
    schedules the second pass as early as the first.

    Args:
        function: Returns an array and an auxiliary output. No gradient flows through the latter.
        inputs: The differentiable arguments of `function`.
    """

    def compute_vjp(inputs: PyTree, cotangents: tuple[Array, Aux]) -> PyTree:
        # XLA cannot prove that this is zero, so the recomputation depends on the cotangent.
        dependent_zero = 0 * cotangents[0].ravel()[0]
        inputs = jax.tree.map(lambda x: x + dependent_zero.astype(x.dtype), inputs)
        return jax.vjp(function, *inputs, has_aux=True)[1](cotangents[0])

    rematerialized = jax.custom_vjp(function)
    rematerialized.defvjp(lambda *inputs: (function(*inputs), inputs), compute_vjp)
    return rematerialized(*inputs)
