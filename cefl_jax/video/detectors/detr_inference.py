"""Compiled, thread-safe DETR inference."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from flax.linen.module import InterceptorContext
from jax import Array

from cefl_jax import parallel
from cefl_jax.models.layers import Conv
from cefl_jax.models.tensor_conversion import ParamPath, Variables
from cefl_jax.ops import winograd
from cefl_jax.video.detectors.detr_network import DetrConfig, DetrNetwork
from cefl_jax.video.detectors.detr_weights import DetrWeights

_ACCELERATOR_BATCH_SIZE = 4
_STRIDED_BLOCKS = ("layer2.0", "layer3.0", "layer4.0")  # Winograd convolution needs a stride of 1.


class CompiledDetr:
    """Maps `(h, w, 3)` uint8 images to the logits and boxes of `DetrNetwork`, one pair each."""

    def __init__(self, weights: DetrWeights) -> None:
        self.config = weights.config
        self.person_class = weights.person_class
        kernels = (
            _transform_winograd_kernels(weights.variables) if parallel.is_cpu_backend() else {}
        )
        self._device_arrays = jax.device_put((weights.variables, kernels))
        self._dispatch_lock = threading.Lock()

    def __call__(self, images: Iterable[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        batch_size = 1 if parallel.is_cpu_backend() else _ACCELERATOR_BATCH_SIZE
        batches = [
            batch
            for _, same_shape in itertools.groupby(images, np.shape)
            for batch in itertools.batched(same_shape, batch_size)
        ]
        # With CPU cores as devices, one call uses one core, and calls from several threads overlap.
        with ThreadPoolExecutor(max(2, parallel.get_local_device_count())) as pool:
            outputs = pool.map(functools.partial(self._run_batch, batch_size), batches)
            return list(itertools.chain.from_iterable(outputs))

    def _run_batch(
        self, batch_size: int, batch: tuple[np.ndarray, ...]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        padded = np.stack(batch + batch[:1] * (batch_size - len(batch)))  # Avoids recompilation.
        with self._dispatch_lock:  # One thread compiles a new shape while the others wait.
            outputs = _run_network(self.config, *self._device_arrays, padded)
        return list(zip(*jax.device_get(outputs), strict=True))[: len(batch)]


def _transform_winograd_kernels(variables: Variables) -> dict[ParamPath, np.ndarray]:
    """Done once, because in the last stage the transform is slower than the convolution."""
    return {
        path[:-1]: winograd.transform_kernel(kernel)
        for path, kernel in traverse_util.flatten_dict(variables["params"]).items()
        if kernel.ndim == 4 and len(kernel) == 3 and path[-3] not in _STRIDED_BLOCKS
    }


@functools.partial(jax.jit, static_argnums=0)
def _run_network(
    config: DetrConfig, variables: Variables, kernels: dict[ParamPath, Array], images: Array
) -> tuple[Array, Array]:
    def substitute_winograd(
        method: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> object:
        is_convolution = isinstance(context.module, Conv) and context.method_name == "__call__"
        if is_convolution and context.module.path in kernels:
            return _convolve_winograd(*args, kernels[context.module.path])
        return method(*args, **kwargs)

    with nn.intercept_methods(substitute_winograd), jax.default_matmul_precision("highest"):
        return cast("tuple[Array, Array]", DetrNetwork(config).apply(variables, images))


_convolve_winograd = jax.jit(winograd.convolve_large)  # Blocks repeat shapes; each is traced once.
