"""Packs a network's variables into flat vectors.

OSNet has about 500 small arrays. With one vector, the optimiser compiles to a few loops, one
collective averages the gradient, and a checkpoint has a handful of files.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from cefl_jax.models.tensor_conversion import ParamPath, get_stage_index

_TRAINABLE_COLLECTIONS = ("params", "extra")

Vector = Float[Array | np.ndarray, " size"]
FlatVariables = dict[ParamPath, Array | np.ndarray]


class VectorLayout:
    """The offsets and shapes of a set of arrays within one vector.

    Arrays are concatenated in sorted path order. That order is part of the checkpoint format.
    The methods accept NumPy arrays on the host, without compiling, and JAX arrays in a step.
    """

    def __init__(self, arrays: FlatVariables) -> None:
        self._shapes = {path: arrays[path].shape for path in sorted(arrays)}
        self._end_offsets = np.cumsum([arrays[path].size for path in self._shapes], dtype=int)

    def pack_arrays(self, arrays: Mapping[ParamPath, Array | np.ndarray]) -> Vector | None:
        """Concatenates the layout's arrays, ignoring any others. An empty layout gives `None`."""
        if not self._shapes:
            return None
        segments = [arrays[path].ravel() for path in self._shapes]
        namespace: Any = segments[0].__array_namespace__()
        vector: Vector = namespace.concatenate(segments)
        return vector

    def unpack_vector(self, vector: Vector | None) -> FlatVariables:
        """Inverts `pack_arrays`."""
        if vector is None:
            return {}
        namespace: Any = vector.__array_namespace__()
        segments = namespace.split(vector, self._end_offsets[:-1])
        return {
            path: segment.reshape(shape)
            for (path, shape), segment in zip(self._shapes.items(), segments, strict=True)
        }


class VariablePacker:
    """Partitions variables into trainable parameters, mutable statistics and frozen variables.

    Args:
        variables: The initial variables, by path.
        frozen_stages: The number of leading backbone stages that are frozen.

    Attributes:
        weights: The layout of the trainable parameters.
        stats: The layout of the mutable collections, such as BatchNorm statistics.
        frozen: The layout of all variables of the frozen stages.
    """

    def __init__(self, variables: FlatVariables, frozen_stages: int) -> None:
        self._initial: FlatVariables = {}
        weights: FlatVariables = {}
        stats: FlatVariables = {}
        frozen: FlatVariables = {}
        for path, array in variables.items():
            stage = get_stage_index(path)
            if stage is not None and stage < frozen_stages:
                partition = frozen
            else:
                partition = weights if path[0] in _TRAINABLE_COLLECTIONS else stats
            self._initial[path] = np.asarray(array, np.float32)
            partition[path] = self._initial[path]
        self.weights = VectorLayout(weights)
        self.stats = VectorLayout(stats)
        self.frozen = VectorLayout(frozen)

    def pack_initial_variables(self) -> tuple[Vector, Vector | None, Vector | None]:
        """Returns the initial parameter, statistics and frozen vectors."""
        weights = self.weights.pack_arrays(self._initial)
        assert weights is not None, "The heads always have trainable parameters."
        return (
            weights,
            self.stats.pack_arrays(self._initial),
            self.frozen.pack_arrays(self._initial),
        )

    def unpack_variables(
        self, weights: Vector, stats: Vector | None, frozen: Vector | None
    ) -> FlatVariables:
        """Returns all variables by path."""
        return (
            self.weights.unpack_vector(weights)
            | self.stats.unpack_vector(stats)
            | self.frozen.unpack_vector(frozen)
        )
