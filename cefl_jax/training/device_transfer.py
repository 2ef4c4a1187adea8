"""Transfers a training state to the devices and back, sharding its largest arrays."""

from collections.abc import Collection

import jax
import numpy as np
from jax import Array

from cefl_jax import parallel

_KeyPath = tuple[object, ...]


def distribute_state[Tree](state: Tree, sharded_paths: Collection[str]) -> Tree:
    """Transfers a state to the devices.

    Args:
        state: A pytree of host arrays.
        sharded_paths: Dotted paths of the subtrees to shard by row. The last shards are padded with
            zeros. All other arrays are replicated.

    Returns:
        The state, with a leading device axis on every array.
    """

    def transfer_array(path: _KeyPath, array: np.ndarray) -> np.ndarray:
        if not _is_sharded(path, sharded_paths):
            return parallel.replicate(array)
        host_rows = (
            -(-len(array) // parallel.get_device_count()) * parallel.get_local_device_count()
        )
        start = jax.process_index() * host_rows
        return parallel.shard(parallel.slice_with_padding(np.asarray(array), start, host_rows))

    device_state: Tree = jax.tree.map_with_path(transfer_array, state)
    return device_state


def gather_state[Tree](device_state: Tree, template: Tree, sharded_paths: Collection[str]) -> Tree:
    """Transfers a state back to the hosts.

    Args:
        device_state: The state on the devices.
        template: A host state, which gives the lengths of the arrays without padding.
        sharded_paths: Dotted paths of the sharded subtrees.

    Returns:
        The state as whole NumPy arrays, on every host.
    """

    def gather_array(path: _KeyPath, array: Array, unpadded: np.ndarray) -> Array | np.ndarray:
        if not _is_sharded(path, sharded_paths):
            return parallel.unreplicate(array)
        return parallel.gather_from_hosts(np.array(parallel.unshard(array)))[: len(unpadded)]

    host_state: Tree = jax.tree.map_with_path(gather_array, device_state, template)
    return host_state


def _is_sharded(path: _KeyPath, sharded_paths: Collection[str]) -> bool:
    dotted_path = jax.tree_util.keystr(path, simple=True, separator=".")
    return any(f"{dotted_path}.".startswith(f"{prefix}.") for prefix in sharded_paths)
