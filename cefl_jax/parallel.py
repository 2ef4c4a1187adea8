"""Data parallelism over hosts and devices, with `pmap`.

A training step is written for one device, and communicates through the collectives at the end of
this module. Replicated and sharded arrays have a leading axis with one entry per local device.
"""

import functools
import ipaddress
import itertools
import json
import re
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from cefl_jax import runtime
from cefl_jax.sharding import AXIS as AXIS
from cefl_jax.sharding import get_device_index
from reid_core.errors import InputError, require

# The maximum size of one all-gather between hosts, in bytes: it passes through every device.
_MAX_GATHER_BYTES = 1 << 26


def initialize_distributed(
    coordinator: str = "", count: int | None = None, rank: int | None = None
) -> None:
    """Connects this process to a multi-host run. TPU pods and Slurm need no arguments.

    Args:
        coordinator: The lead host's address, as `HOST:PORT`.
        count: The number of hosts.
        rank: This host's index, from 0.
    """
    # The preemption service would intercept SIGTERM, on which the loop saves a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    if not coordinator:
        jax.distributed.initialize()
        return
    jax.distributed.initialize(
        coordinator,
        count,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_resolve_bind_address(coordinator) if rank == 0 else None,
    )


def _resolve_bind_address(coordinator: str) -> str:
    """Returns `coordinator`, or the wildcard address if its host name resolves to the loopback.

    Debian maps a host's own name to 127.0.1.1, where no other host could connect.
    """
    host, _, port = coordinator.rpartition(":")
    require(host and port.isdecimal(), f"The coordinator must be HOST:PORT, got {coordinator!r}.")
    if host.lower() == "localhost" or re.fullmatch(r"[\d.]+|\[.*\]", host):
        return coordinator
    addresses = (ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, port))
    return f"[::]:{port}" if any(address.is_loopback for address in addresses) else coordinator


def is_cpu_backend() -> bool:
    """Returns whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def get_device_count() -> int:
    """Returns the number of devices on all hosts."""
    return jax.device_count()


def get_local_device_count() -> int:
    """Returns the number of devices on this host."""
    return jax.local_device_count()


def get_host_count() -> int:
    """Returns the number of hosts."""
    return int(jax.process_count())


def is_lead_host() -> bool:
    """Returns whether this is host 0, which writes the output files."""
    return jax.process_index() == 0


def is_last_host() -> bool:
    """Returns whether this host has the highest index."""
    return jax.process_index() == get_host_count() - 1


def check_batch_size(batch_size: int, image_count: int | None = None) -> None:
    """Raises `InputError` unless `batch_size` is a multiple of the device count.

    Args:
        batch_size: The global batch size.
        image_count: If given, the size of the training set, which must fill one batch.
    """
    count = get_device_count()
    if batch_size % count:
        nearest_multiples = batch_size - batch_size % count, batch_size + -batch_size % count
        raise InputError(
            f"train.batch_size is {batch_size}, and must be a multiple of the device count, "
            f"{count}. Set it to {' or '.join(str(size) for size in nearest_multiples if size)}."
        )
    if image_count is not None and image_count < batch_size:
        raise InputError(
            f"train.batch_size is {batch_size}, but there are only {image_count} training images."
        )


def describe_devices() -> dict[str, Any]:
    """Returns the device kind, the device count and the host count, as `run.json` stores them."""
    kind = jax.devices()[0].device_kind
    return {"kind": kind, "count": jax.device_count(), "hosts": jax.process_count()}


def pmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `jax.pmap(function)` over the axis that this module's collectives use."""
    mapped: Callable[..., Any] = jax.pmap(function, axis_name=AXIS)
    return mapped


def pmap_train_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `pmap(step)` for a function that runs many times and donates its first argument."""
    mapped_step = jax.pmap(step, axis_name=AXIS, donate_argnums=0)
    call_counter = itertools.count()

    def run_step(*arguments: PyTree) -> PyTree:
        result = mapped_step(*arguments)
        # Compilation leaves about 1 GB of freed heap, and the first steps each allocate new
        # scratch memory. Trim the heap after calls 0, 1, 2, 4, 8 and so on.
        if next(call_counter).bit_count() <= 1:
            runtime.release_freed_memory()
        return result

    return run_step


def replicate[Tree](tree: Tree) -> Tree:
    """Copies each array to every local device, adding a leading device axis."""
    count = get_local_device_count()
    copies = jax.tree.map(lambda array: np.broadcast_to(array, (count, *np.shape(array))), tree)
    replicated: Tree = LocalDevices(count).shard_rows(copies)
    return replicated


def unreplicate[Tree](tree: Tree) -> Tree:
    """Returns the first device's copy of each array, in NumPy, which outlives a donated buffer."""
    host_tree: Tree = jax.tree.map(lambda array: np.array(array.addressable_data(0))[0], tree)
    return host_tree


def shard[Tree](tree: Tree) -> Tree:
    """Splits each `(n, ...)` array over the local devices, as `(devices, n / devices, ...)`."""
    count = get_local_device_count()
    shards = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), tree)
    sharded: Tree = LocalDevices(count).shard_rows(shards)
    return sharded


def unshard(shards: Array) -> np.ndarray:
    """Inverts `shard` for one array, and returns it as `(n, ...)` NumPy."""
    return np.asarray(shards).reshape(-1, *shards.shape[2:])


class LocalDevices(NamedTuple):
    """The first `size` devices of this host, for computations that involve no other host."""

    size: int

    def shard_rows[Tree](self, tree: Tree) -> Tree:
        """Shards each array's first axis equally over the devices."""
        sharded: Tree = jax.device_put(tree, NamedSharding(self._build_mesh(), PartitionSpec(AXIS)))
        return sharded

    def replicate_arrays[Tree](self, tree: Tree) -> Tree:
        """Replicates each array on every device."""
        replicated: Tree = jax.device_put(tree, NamedSharding(self._build_mesh(), PartitionSpec()))
        return replicated

    @functools.cache  # noqa: B019  # There are few sizes, and each function is traced only once.
    def compile_shard_map(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiles `function(sharded, replicated)` so that each device processes its own shard."""
        row_spec = PartitionSpec(AXIS)
        in_specs = row_spec, PartitionSpec()
        mesh = self._build_mesh()
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=row_spec))

    def _build_mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()[: self.size]), (AXIS,))


def slice_with_padding(values: np.ndarray, start: int, rows: int, fill: float = 0) -> np.ndarray:
    """Returns `values[start : start + rows]`, padded with `fill` to exactly that length."""
    block = values[start : start + rows]
    if len(block) == rows:
        return block
    padding = np.full((rows - len(block), *block.shape[1:]), fill, block.dtype)
    return np.concatenate([block, padding])


def get_host_shard(batch: np.ndarray) -> np.ndarray:
    """Returns this host's consecutive rows of a global batch."""
    return np.split(batch, jax.process_count())[jax.process_index()]


def get_host_index_blocks(total: int, block_size: int) -> np.ndarray:
    """Returns this host's shard of `range(total)` as `(blocks, block_size)` indices.

    The last index is repeated as padding, so that all hosts have the same number of blocks.
    """
    padded_total = total + -total % (block_size * jax.process_count())
    return get_host_shard(np.minimum(np.arange(padded_total), total - 1)).reshape(-1, block_size)


def gather_from_hosts(results: np.ndarray) -> np.ndarray:
    """Concatenates all hosts' `(n, ...)` results in host order, which puts the padding last."""
    if jax.process_count() == 1 or not len(results):
        return results
    gathered = np.empty((jax.process_count(), *results.shape), results.dtype)
    chunk_size = max(1, _MAX_GATHER_BYTES // max(1, gathered[:, 0].nbytes))
    for start in range(0, len(results), chunk_size):
        chunk = slice(start, start + chunk_size)
        gathered[:, chunk] = multihost_utils.process_allgather(results[chunk])
    return gathered.reshape(-1, *results.shape[1:])


def from_lead_host[Tree](tree: Tree) -> Tree:
    """Broadcasts the lead host's arrays to all hosts. Call it outside a training step.

    Args:
        tree: A pytree that every host has computed, with the same shapes.

    Returns:
        The lead host's pytree.
    """
    if jax.process_count() == 1:
        return tree
    lead_tree: Tree = jax.tree.map(np.asarray, multihost_utils.broadcast_one_to_all(tree))
    return lead_tree


def run_on_lead_host(function: Callable[[], Any]) -> Any:
    """Calls `function` on the lead host only, and returns its JSON-serialisable result on all.

    With several hosts, its `InputError` or `OSError` is raised on all of them, as `InputError`.
    """
    if jax.process_count() == 1:
        return function()
    try:
        outcome = {"value": function() if is_lead_host() else None}
    except (InputError, OSError) as error:
        outcome = {"error": str(error).splitlines()}
    payload = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    buffer = np.resize(payload, int(from_lead_host(len(payload))))
    outcome = json.loads(from_lead_host(buffer).astype(np.uint8).tobytes())
    if "error" in outcome:
        raise InputError(*outcome["error"])
    return outcome["value"]


def is_true_on_any_host(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all hosts."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def wait_for_hosts(barrier_name: str) -> None:
    """Blocks until all hosts have reached the barrier of this name."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)


# Collectives, for use inside a pmapped function.


def gather[Tree](tree: Tree) -> Tree:
    """All-gathers the global batch. Call it inside a training step.

    Args:
        tree: A pytree of this device's `(n, ...)` arrays.

    Returns:
        The same pytree of `(devices * n, ...)` arrays, in device order.
    """
    gathered: Tree = lax.all_gather(tree, AXIS, tiled=True)
    return gathered


def mean[Tree](tree: Tree) -> Tree:
    """Averages over all devices. Call it inside a training step.

    Args:
        tree: A pytree of this device's arrays.

    Returns:
        The elementwise means, with unchanged shapes.
    """
    means: Tree = lax.pmean(tree, AXIS)
    return means


def get_global_batch_size(device_batch_size: int) -> int:
    """Returns the batch size of all devices together."""
    return device_batch_size * lax.axis_size(AXIS)


def get_device_shard(batch: Array) -> Array:
    """Returns this device's rows of a global batch, which inverts `gather`."""
    shard_size = len(batch) // lax.axis_size(AXIS)
    return lax.dynamic_slice_in_dim(batch, get_device_index() * shard_size, shard_size)


def split_key_per_example(key: Array, device_batch_size: int) -> Array:
    """Returns one PRNG key per local example, determined by its index in the global batch."""
    return get_device_shard(jax.random.split(key, get_global_batch_size(device_batch_size)))


def compute_group_mean(batch: Array, group_size: int) -> Array:
    """Replaces each row by the mean of its group of consecutive rows in the global batch."""

    def average_groups(rows: Array) -> Array:
        means = rows.reshape(-1, group_size, *rows.shape[1:]).mean(1)
        return jnp.repeat(means, group_size, axis=0)

    if len(batch) % group_size == 0:
        return average_groups(batch)
    return get_device_shard(average_groups(gather(batch)))
