"""Translates the traced inference function to ONNX, one JAX primitive at a time.

The converters on PyPI pin old releases of JAX's libraries, and inference uses few primitives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from numpy.typing import DTypeLike

from cefl_jax.onnx_translation.onnx_graph import (
    CHANNELS_FIRST,
    INPUT_NAME,
    GraphBuilder,
    Shape,
    Tensor,
    UnsupportedOperationError,
    Value,
    choose_axis_order,
    create_tensor,
    transpose_value,
)

_RESIZE_OPSET = 18  # The first with antialiased Resize.
_COMPATIBLE_OPSET = 13  # Supported by TensorRT 8 and OpenCV 4.
_ROUNDING_OFFSET = (
    0.501  # Added before Floor. Pillow rounds ties up, and float32 can fall just below one.
)
# JAX primitive to ONNX operator.
_ELEMENTWISE_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_CALL_PRIMITIVES = {
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
}
_IDENTITY_PRIMITIVES = {"copy", "name", "stop_gradient"}
_ONE = np.ones((), np.float32)


def to_onnx(
    embed: Callable[[jax.Array], jax.Array], example: jax.ShapeDtypeStruct
) -> onnx.ModelProto:
    """Translates `embed` to a graph that takes float batches shaped like `example`."""
    graph = GraphBuilder(_COMPATIBLE_OPSET)
    (result,) = _translate_jaxpr(
        graph, jax.make_jaxpr(embed)(example), [create_tensor(INPUT_NAME, example.shape)]
    )
    return graph.build_model(result, np.float32, ("batch", *example.shape[1:]))


def to_onnx_from_pixels(
    embed: Callable[[jax.Array], jax.Array], example: jax.ShapeDtypeStruct
) -> onnx.ModelProto:
    """Translates `embed` to a graph that takes uint8 `(n, h, w, 3)` batches like `example`."""
    graph = GraphBuilder(_COMPATIBLE_OPSET)
    # Transposed first, because arithmetic along an axis of three channels is not vectorised.
    x = Tensor(
        graph.add_node("Transpose", INPUT_NAME, perm=CHANNELS_FIRST), example.shape, CHANNELS_FIRST
    )
    (result,) = _translate_jaxpr(graph, jax.make_jaxpr(embed)(example), [x])
    return graph.build_model(result, np.uint8, ("batch", *example.shape[1:]))


def to_onnx_with_resize(
    embed: Callable[[jax.Array], jax.Array], example: jax.ShapeDtypeStruct
) -> onnx.ModelProto:
    """Translates `embed` to a graph that resizes uint8 images to the size of `example`."""
    graph = GraphBuilder(_RESIZE_OPSET)
    x = graph.add_node("Transpose", graph.add_cast(INPUT_NAME, np.float32), perm=CHANNELS_FIRST)
    for axis in 3, 2:  # Like Pillow: width, then height, with rounding after each.
        leading_sizes = graph.add_node("Shape", x, end=axis)
        trailing_sizes = graph.add_node("Shape", x, start=axis + 1)
        new_size = graph.add_constant([example.shape[axis - 1]])
        sizes = graph.add_node("Concat", leading_sizes, new_size, trailing_sizes, axis=0)
        x = graph.add_node(
            "Resize", x, "", "", sizes, mode="linear", antialias=1, exclude_outside=1
        )
        x = graph.add_node(
            "Floor", graph.add_node("Add", x, graph.add_constant(_ROUNDING_OFFSET, np.float32))
        )
    traced = jax.make_jaxpr(embed)(jax.ShapeDtypeStruct(example.shape, np.float32))
    (result,) = _translate_jaxpr(graph, traced, [Tensor(x, example.shape, CHANNELS_FIRST)])
    return graph.build_model(result, np.uint8, ("batch", "height", "width", 3))


def _translate_jaxpr(graph: GraphBuilder, traced: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        values[variable] = np.asarray(constant, variable.aval.dtype)

    def read_value(x: Any) -> Value:
        return np.asarray(x.val, x.aval.dtype) if isinstance(x, core.Literal) else values[x]  # type: ignore[attr-defined]

    for equation in jaxpr.eqns:
        outputs = _translate_equation(graph, equation, [read_value(x) for x in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_value(x) for x in jaxpr.outvars]


def _translate_equation(graph: GraphBuilder, equation: Any, inputs: list[Value]) -> list[Value]:
    primitive = equation.primitive
    params = equation.params
    output_shape = equation.outvars[0].aval.shape
    if primitive.name in _CALL_PRIMITIVES:
        return _translate_jaxpr(graph, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if primitive.name in _IDENTITY_PRIMITIVES:
        return inputs
    is_constant = all(isinstance(x, np.ndarray) for x in inputs)
    has_static_shape = all(isinstance(size, int) for size in output_shape)
    if is_constant and has_static_shape and primitive.name != "dim_as_value":
        results = primitive.bind(*inputs, **params)  # Constant folding, as of BatchNorm's scale.
        return [np.asarray(x) for x in (results if primitive.multiple_results else [results])]
    translator = _PrimitiveTranslator(graph, output_shape)
    if primitive.name in _ELEMENTWISE_OPERATORS:
        return [translator.add_elementwise(_ELEMENTWISE_OPERATORS[primitive.name], *inputs)]
    translate = getattr(translator, f"translate_{primitive.name}", None)
    if translate is None:
        raise UnsupportedOperationError(f"JAX's {primitive.name}")
    results = translate(*inputs, **params)
    return results if primitive.multiple_results else [results]


class _PrimitiveTranslator:
    """`translate_NAME` translates the JAX primitive `NAME`, whose output has `output_shape`."""

    def __init__(self, graph: GraphBuilder, output_shape: Shape) -> None:
        self._graph = graph
        self._output_shape = output_shape

    def add_elementwise(self, operator: str, *inputs: Value) -> Tensor:
        axis_order = choose_axis_order(inputs)
        names = [self._add_operand(x, axis_order) for x in inputs]
        return Tensor(self._graph.add_node(operator, *names), self._output_shape, axis_order)

    def _add_operand(self, x: Value, axis_order: Sequence[int]) -> str:
        """A bias along the last axis becomes a vector, which OpenCV requires after a MatMul."""
        if isinstance(x, np.ndarray) and x.ndim and x.size == x.shape[axis_order[-1]]:
            return self._graph.materialize_value(x.ravel())
        return self._graph.materialize_value(x, axis_order)

    def translate_max(self, x: Value, y: Value, **_: object) -> Value:
        is_relu = isinstance(y, np.ndarray) and not y.ndim and y == 0
        return self.add_elementwise("Relu", x) if is_relu else self.add_elementwise("Max", x, y)

    def translate_select_n(self, condition: Value, *cases: Value, **_: object) -> Value:
        if len(cases) != 2:
            raise UnsupportedOperationError("select_n with more than two cases")
        return self.add_elementwise("Where", condition, *reversed(cases))

    def translate_square(self, x: Value, **_: object) -> Value:
        return self.add_elementwise("Mul", x, x)

    def translate_integer_pow(self, x: Value, y: int, **_: object) -> Value:
        return self.add_elementwise("Pow", x, np.asarray(y, np.float32))

    def translate_rsqrt(self, x: Value, **_: object) -> Value:
        return self.add_elementwise("Pow", x, np.asarray(-0.5, np.float32))

    def translate_erfc(self, x: Value, **_: object) -> Value:
        return self.add_elementwise(
            "Add",
            self.add_elementwise("Erf", self.add_elementwise("Mul", x, np.asarray(-_ONE))),
            _ONE,
        )

    def translate_convert_element_type(self, x: Tensor, new_dtype: DTypeLike, **_: object) -> Value:
        return x._replace(name=self._graph.add_cast(x.name, new_dtype))

    def translate_reshape(
        self, x: Value, *_: object, dimensions: Sequence[int] | None = None, **__: object
    ) -> Value:
        return self._graph.reshape_value(
            transpose_value(x, dimensions) if dimensions else x, self._output_shape
        )

    def translate_squeeze(self, x: Value, **_: object) -> Value:
        return self._graph.reshape_value(x, self._output_shape)

    def translate_transpose(self, x: Value, permutation: Sequence[int], **_: object) -> Value:
        return transpose_value(x, permutation)

    def translate_broadcast_in_dim(
        self, x: Value, broadcast_dimensions: Sequence[int], **_: object
    ) -> Value:
        graph = self._graph
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = graph.reshape_value(x, [sizes.get(axis, 1) for axis in range(len(self._output_shape))])
        factors = [
            new if new != old else 1 for old, new in zip(x.shape, self._output_shape, strict=True)
        ]
        if x.shape == self._output_shape:
            return x
        if all(isinstance(factor, int) for factor in factors):
            return create_tensor(
                graph.add_node("Expand", graph.materialize_value(x), graph.add_constant(factors)),
                self._output_shape,
            )
        batch = graph.add_node(
            "Gather", graph.add_node("Shape", INPUT_NAME), graph.add_constant([0])
        )
        parts = [graph.add_constant([size]) if isinstance(size, int) else batch for size in factors]
        shape = graph.add_node("Concat", *parts, axis=0)
        return create_tensor(
            graph.add_node("Expand", graph.materialize_value(x), shape), self._output_shape
        )

    def translate_concatenate(self, *parts: Value, dimension: int, **_: object) -> Value:
        if len(parts) == 1:
            return parts[0]
        axis_order = choose_axis_order(parts)
        names = [self._graph.materialize_value(x, axis_order) for x in parts]
        return Tensor(
            self._graph.add_node("Concat", *names, axis=axis_order.index(dimension)),
            self._output_shape,
            axis_order,
        )

    def translate_slice(
        self,
        x: Tensor,
        start_indices: Shape,
        limit_indices: Shape,
        strides: Sequence[int] | None,
        **_: object,
    ) -> Value:
        bounds_by_axis = zip(
            start_indices, limit_indices, strides or [1] * len(x.shape), strict=True
        )
        for axis, (start, end, step) in enumerate(bounds_by_axis):
            if (start, end, step) != (0, x.shape[axis], 1):
                x = self._add_slice(x, axis, start, end, step)
        return x

    def translate_gather(
        self, x: Tensor, starts: Value, slice_sizes: Shape, **params: Any
    ) -> Value:
        """With a symbolic batch size, JAX lowers a plain slice to this primitive."""
        if not isinstance(starts, np.ndarray) or starts.ndim != 1:
            raise UnsupportedOperationError("indexing by an array or with a step")
        start_by_axis = dict(
            zip(params["dimension_numbers"].start_index_map, starts.tolist(), strict=True)
        )
        for axis, size in enumerate(slice_sizes):
            if size != x.shape[axis]:
                x = self._add_slice(
                    x, axis, start_by_axis.get(axis, 0), start_by_axis.get(axis, 0) + size
                )
        return self._graph.reshape_value(x, self._output_shape)

    def translate_split(
        self, x: Tensor, sizes: Sequence[int], axis: int, **_: object
    ) -> list[Value]:
        ends = [sum(sizes[: index + 1]) for index in range(len(sizes))]
        return [
            self._add_slice(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)
        ]

    def _add_slice(self, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        if not isinstance(x.shape[axis], int):
            raise UnsupportedOperationError("a slice along the batch axis")
        bounds = (
            self._graph.add_constant([i]) for i in (start, end, x.axis_order.index(axis), step)
        )
        shape = (*x.shape[:axis], len(range(start, end, step)), *x.shape[axis + 1 :])
        return Tensor(self._graph.add_node("Slice", x.name, *bounds), shape, x.axis_order)

    def translate_pad(
        self, x: Tensor, value: Value, padding_config: Sequence[tuple[int, int, int]], **_: object
    ) -> Value:
        before, after, interior = np.transpose([padding_config[axis] for axis in x.axis_order])
        if interior.any():
            raise UnsupportedOperationError("interior padding")
        pads = self._graph.add_constant([*before, *after])
        return Tensor(
            self._graph.add_node("Pad", x.name, pads, self._graph.materialize_value(value)),
            self._output_shape,
            x.axis_order,
        )

    def translate_reduce_sum(self, x: Tensor, axes: Sequence[int], **_: object) -> Value:
        if x.axis_order != CHANNELS_FIRST or tuple(axes) != (1, 2):
            return self._add_reduction("ReduceSum", x, axes, has_axes_input=True)
        # Runtimes pool in their convolutions' blocked layout, but convert it for a ReduceSum.
        n, h, w, c = x.shape
        mean = Tensor(self._graph.add_node("GlobalAveragePool", x.name), (n, 1, 1, c), x.axis_order)
        mean_rows = self._graph.reshape_value(mean, self._output_shape)
        return self.add_elementwise("Mul", mean_rows, np.asarray(h * w, np.float32))

    def translate_reduce_max(self, x: Tensor, axes: Sequence[int], **_: object) -> Value:
        return self._add_reduction("ReduceMax", x, axes, self._graph.opset >= _RESIZE_OPSET)

    def _add_reduction(
        self, operator: str, x: Tensor, axes: Sequence[int], has_axes_input: bool
    ) -> Value:
        if not axes:
            return x
        graph = self._graph
        onnx_axes = sorted(x.axis_order.index(axis) for axis in axes)
        if has_axes_input:
            name = graph.add_node(operator, x.name, graph.add_constant(onnx_axes), keepdims=1)
        else:
            name = graph.add_node(operator, x.name, axes=onnx_axes, keepdims=1)
        keepdims_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return graph.reshape_value(Tensor(name, keepdims_shape, x.axis_order), self._output_shape)

    def translate_dot_general(
        self, a: Value, b: Value, dimension_numbers: jax.lax.DotDimensionNumbers, **_: object
    ) -> Value:
        """Uses one MatMul, because many runtimes have no Einsum."""
        (contracted_a, contracted_b), (batch_a, batch_b) = dimension_numbers
        free_a = [axis for axis in range(len(a.shape)) if axis not in (*contracted_a, *batch_a)]
        free_b = [axis for axis in range(len(b.shape)) if axis not in (*contracted_b, *batch_b)]
        rows = [[axis] for axis in free_a] if free_a and not batch_a else [free_a]
        left = self._merge_axes(a, [*([axis] for axis in batch_a), *rows, contracted_a])
        right = self._merge_axes(b, [*([axis] for axis in batch_b), contracted_b, free_b])
        name = self._graph.add_node(
            "MatMul", self._graph.materialize_value(left), self._graph.materialize_value(right)
        )
        return self._graph.reshape_value(
            create_tensor(name, (*left.shape[:-1], right.shape[-1])), self._output_shape
        )

    def _merge_axes(self, x: Value, groups: Sequence[Sequence[int]]) -> Value:
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return self._graph.reshape_value(
            transpose_value(x, [axis for group in groups for axis in group]), shape
        )

    def translate_conv_general_dilated(self, x: Value, kernel: Value, **params: Any) -> Value:
        if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
            raise UnsupportedOperationError("a transposed convolution")
        x_order, kernel_order, output_order = params["dimension_numbers"]
        name = self._graph.add_node(
            "Conv",
            self._graph.materialize_value(x, x_order),
            self._graph.materialize_value(kernel, kernel_order),
            kernel_shape=[kernel.shape[axis] for axis in kernel_order[2:]],
            strides=params["window_strides"],
            pads=np.transpose(params["padding"]).ravel().tolist(),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return Tensor(name, self._output_shape, tuple(output_order))

    def translate_reduce_window_max(self, x: Value, **window: Any) -> Value:
        return self._add_pooling("MaxPool", x, window)

    def translate_reduce_window_sum(self, x: Value, **window: Any) -> Value:
        mean = self._add_pooling("AveragePool", x, window, count_include_pad=1)
        return self.add_elementwise(
            "Mul", mean, np.asarray(math.prod(window["window_dimensions"]), np.float32)
        )

    def _add_pooling(
        self, operator: str, x: Value, window: dict[str, Any], **extra_attributes: int
    ) -> Value:
        sizes = window["window_dimensions"]
        strides = window["window_strides"]
        ones = {*sizes[::3], *strides[::3], *window["base_dilation"], *window["window_dilation"]}
        if len(sizes) != 4 or ones != {1}:
            raise UnsupportedOperationError("a dilated or non-spatial pooling window")
        pads = np.transpose(window["padding"][1:3]).ravel().tolist()
        window_attributes = {"kernel_shape": sizes[1:3], "strides": strides[1:3], "pads": pads}
        name = self._graph.add_node(
            operator,
            self._graph.materialize_value(x, CHANNELS_FIRST),
            **window_attributes,
            **extra_attributes,
        )
        return Tensor(name, self._output_shape, CHANNELS_FIRST)
