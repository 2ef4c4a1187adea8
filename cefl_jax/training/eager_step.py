"""The debug mode: runs a training step eagerly on one device, with concrete array values."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from cefl_jax import parallel
from cefl_jax.training import device_transfer
from cefl_jax.training.trainer import Metrics

StepFunction = Callable[..., tuple[PyTree, Metrics]]
"""Maps the state, the batch and further arguments to the new state and the metrics."""


def wrap_eagerly(
    step: StepFunction, template: PyTree, sharded_paths: Collection[str]
) -> StepFunction:
    """Returns an uncompiled replacement for `pmap(step)`, which runs the global batch at once.

    Args:
        step: The step of one device.
        template: A host state, which gives the lengths of the arrays without padding.
        sharded_paths: Dotted paths of the state's sharded subtrees.
    """
    # An axis of size 1 lets collectives run, and no array is mapped over it, so none is traced.
    single_device_step = jax.vmap(
        step, in_axes=None, out_axes=None, axis_name=parallel.AXIS, axis_size=1
    )

    def run_step(device_state: PyTree, shards: PyTree, *replicas: PyTree) -> tuple[PyTree, Metrics]:
        state = device_transfer.gather_state(device_state, template, sharded_paths)
        batch = jax.tree.map(parallel.unshard, shards)
        arguments = jax.tree.map(jnp.asarray, (state, batch, *parallel.unreplicate(replicas)))
        with _expose_primal_values():
            state, metrics = single_device_step(*arguments)
        return device_transfer.distribute_state(state, sharded_paths), parallel.replicate(metrics)

    return run_step


@contextlib.contextmanager
def _expose_primal_values() -> Iterator[None]:
    """Lets `np.asarray` and `float` read an array that eager `jax.grad` tracks.

    JAX has the value, and forbids the conversion because no gradient flows through the result.
    """

    def convert_to_numpy(tracer: Any, *arguments: Any, **keywords: Any) -> np.ndarray:
        value = tracer.to_concrete_value()
        if value is None:  # Inside a jitted function.
            raise jax.errors.TracerArrayConversionError(tracer)
        return np.asarray(value, *arguments, **keywords)

    with mock.patch.multiple(
        jax.core.Tracer,
        __array__=convert_to_numpy,
        __float__=lambda tracer: float(convert_to_numpy(tracer)),
    ):
        yield
