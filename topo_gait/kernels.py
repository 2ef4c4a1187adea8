"""Counting sort and union-find, for the Numba kernels.

The kernels use unsigned indices, so that Numba omits its check for negative indices.
"""

import numba
import numpy as np

from reid_core.numba_kernels import compile_kernel


@compile_kernel
def sort_by_counting(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Computes a stable argsort of small integers in linear time.

    Args:
        keys: `(n,)` integers from 0 to `key_count - 1`.
        key_count: The number of possible keys.

    Returns:
        The `(n,)` sorting order, and the `(key_count + 1,)` start of each key's run in it.
    """
    starts = np.zeros(key_count + 2, np.uint32)
    for key in keys:
        starts[key + 2] += 1
    for key in range(2, key_count + 2):
        starts[key] += starts[key - 1]
    order = np.empty(len(keys), np.uint32)
    for index, key in enumerate(keys):
        order[starts[key + 1]] = index
        starts[key + 1] += 1
    return order, starts[:-1]


@compile_kernel
def create_union_find(levels: np.ndarray) -> np.ndarray:
    """Returns the parent array of a union-find forest in which every cell is a root.

    Each entry is the parent's key: its filtration level in the high 32 bits, and its index in the
    low 32 bits. Comparing keys orders cells without ties, and `np.uint32(key)` is the index.
    """
    parents = np.empty(len(levels), np.int64)
    for cell in range(len(levels)):
        parents[cell] = (np.int64(levels[cell]) << 32) + cell
    return parents


@numba.njit(inline="always")
def find_root_key(parents: np.ndarray, cell: int | np.integer) -> int:
    """Returns the key of the root of `cell`, and shortens the path to it."""
    # Branch mispredictions dominate the cost, so the first three hops are unconditional.
    key: int = parents[np.uint32(parents[np.uint32(parents[cell])])]
    while parents[np.uint32(key)] != key:
        grandparent = parents[np.uint32(parents[np.uint32(key)])]
        parents[np.uint32(key)] = grandparent
        key = grandparent
    parents[cell] = key
    return key
