"""Array operations that accept NumPy and JAX arrays, without importing JAX."""

from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

type Array = Any
"""A NumPy or JAX array, as the array API standard defines no common type for the two."""


def get_array_namespace(x: Array) -> ModuleType:
    """Returns `jax.numpy` for a JAX array, and `numpy` for a NumPy array or a list."""
    namespace: ModuleType = x.__array_namespace__() if hasattr(x, "__array_namespace__") else np
    return namespace


def multiply_matrices(left: Array, right: Array) -> Array:
    """Returns `left @ right` at full precision. Accelerators default to a lower precision."""
    for xp in map(get_array_namespace, (left, right)):
        if xp is not np:
            return xp.matmul(left, right, precision="highest")
    return left @ right


def normalize_l2[ArrayT: Array](x: ArrayT) -> ArrayT:
    """Scales the last axis to unit L2 norm. A zero vector stays zero."""
    xp = get_array_namespace(x)
    norm = xp.linalg.norm(x, axis=-1, keepdims=True)
    normalized: ArrayT = x / xp.where(norm > 0, norm, 1)
    return normalized


def encode_labels(labels: Sequence[Hashable]) -> np.ndarray:
    """Returns each label's class index. Classes are numbered in order of first occurrence."""
    index_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return np.array([index_by_label[label] for label in labels], int)


def compute_class_means(x: Array, classes: np.ndarray) -> Array:
    """Averages the rows of each class.

    Args:
        x: `(n, d)` samples.
        classes: `(n,)` class indices, which must include every integer from 0 to `c - 1`.

    Returns:
        `(c, d)` means.
    """
    xp = get_array_namespace(x)
    class_sizes = np.bincount(classes)
    if xp is np:
        starts = np.cumsum(class_sizes) - class_sizes
        order = np.argsort(classes, kind="stable")
        return np.stack([x[indices].mean(axis=0) for indices in np.split(order, starts[1:])])
    sums = xp.zeros((len(class_sizes), x.shape[1]), x.dtype).at[classes].add(x)
    return sums / class_sizes[:, None]
