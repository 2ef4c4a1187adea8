"""Builds an ONNX graph in which each tensor keeps the axis order that its last operator produced.

JAX's layout is channels-last and ONNX's is channels-first. Transposing only on demand leaves a
convolutional network without any transposes, which small runtimes and TensorRT's fusions expect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from reid_core.errors import InputError

INPUT_NAME = "images"
OUTPUT_NAME = "embeddings"
CHANNELS_FIRST = (0, 3, 1, 2)  # The axis order NCHW, of an NHWC array.
Shape = tuple[Any, ...]
"""A dimension that is not an `int` is one of JAX's symbolic multiples of the batch size."""


class UnsupportedOperationError(InputError):
    """An operation, or a variant of one, that has no ONNX translation."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"The model uses {operation}, which has no ONNX translation.",
            "Export to .stablehlo instead, which supports every operation.",
        )


class Tensor(NamedTuple):
    """An ONNX tensor that depends on the graph's input."""

    name: str
    shape: Shape
    """The shape in JAX's axis order."""
    axis_order: tuple[int, ...]
    """For each axis of the ONNX tensor, the index of the corresponding JAX axis."""


Value = Tensor | np.ndarray
"""A tensor, or a constant."""


class GraphBuilder:
    """Collects the nodes and initialisers of a graph for one opset version."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Adds an operator with one output, and returns that output's name."""
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def add_constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        """Adds an initialiser, and returns its name."""
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_cast(self, name: str, dtype: DTypeLike) -> str:
        """Adds a conversion of the tensor `name` to `dtype`, and returns the output's name."""
        return self.add_node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def materialize_value(self, x: Value, axis_order: Sequence[int] | None = None) -> str:
        """Returns the name of a tensor that holds `x` in `axis_order`; by default, in JAX's."""
        order = tuple(range(len(x.shape)) if axis_order is None or not x.shape else axis_order)
        if isinstance(x, np.ndarray):
            return self.add_constant(x.transpose(order), x.dtype)
        if order == x.axis_order:
            return x.name
        if _drop_singleton_axes(x.shape, order) == _drop_singleton_axes(x.shape, x.axis_order):
            return self.add_node("Reshape", x.name, self._add_shape([x.shape[i] for i in order]))
        return self.add_node("Transpose", x.name, perm=[x.axis_order.index(i) for i in order])

    def reshape_value(self, x: Value, shape: Sequence[Any]) -> Value:
        """Returns `x` reshaped to `shape`. It adds a transpose only if the data must move."""
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        if x.shape == tuple(shape):
            return x
        axes = _drop_singleton_axes(x.shape, x.axis_order)
        name = x.name if axes == sorted(axes) else self.materialize_value(x)
        return create_tensor(self.add_node("Reshape", name, self._add_shape(shape)), shape)

    def build_model(
        self, output: Value, input_dtype: DTypeLike, input_shape: Shape
    ) -> onnx.ModelProto:
        """Returns the complete model, with one input and the `(batch, d)` float `output`."""
        identity_inputs = [self.materialize_value(output)]
        self._nodes.append(
            helper.make_node("Identity", identity_inputs, [OUTPUT_NAME], OUTPUT_NAME)
        )
        input_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
        images = helper.make_tensor_value_info(INPUT_NAME, input_type, input_shape)
        embeddings = helper.make_tensor_value_info(
            OUTPUT_NAME, onnx.TensorProto.FLOAT, ["batch", output.shape[1]]
        )
        graph = helper.make_graph(self._nodes, "embed", [images], [embeddings], self._constants)
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)

    def _add_shape(self, shape: Sequence[Any]) -> str:
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        if sizes.count(-1) > 1:
            raise UnsupportedOperationError("an array with two axes that depend on the batch size")
        return self.add_constant(sizes)


def create_tensor(name: str, shape: Sequence[Any]) -> Tensor:
    """Returns the `Tensor` for an ONNX tensor whose axes are in JAX's order."""
    return Tensor(name, tuple(shape), tuple(range(len(shape))))


def transpose_value(x: Value, permutation: Sequence[int]) -> Value:
    """Returns `x` transposed. For a tensor it only records the axis order, and adds no operator."""
    if isinstance(x, np.ndarray):
        return x.transpose(permutation)
    shape = tuple(x.shape[axis] for axis in permutation)
    return Tensor(x.name, shape, tuple(permutation.index(axis) for axis in x.axis_order))


def choose_axis_order(values: Sequence[Value]) -> tuple[int, ...]:
    """Returns the axis order of the largest tensor, so that only smaller ones are transposed."""

    def count_axes(x: Tensor) -> tuple[int, int]:
        return len(x.shape), len(_drop_singleton_axes(x.shape, x.axis_order))

    return max((x for x in values if isinstance(x, Tensor)), key=count_axes).axis_order


def _drop_singleton_axes(shape: Shape, axis_order: Sequence[int]) -> list[int]:
    return [axis for axis in axis_order if shape[axis] != 1]
