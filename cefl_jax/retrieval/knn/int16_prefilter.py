"""Exact k-NN search on a CPU, with an int16 prefilter, in Numba.

BLAS multiplies float32 at the processor's peak rate, so only cheaper arithmetic can be faster. An
x86 core multiplies twice as many int16 values per cycle. Quantising the vectors to int16 gives
each distance to within a known error, and only the pairs that may be among the nearest are then
computed in float32. docs/methods/retrieval.md compares it with BLAS and with plain Numba loops.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from cefl_jax.retrieval.features import Features, IntVector
from cefl_jax.retrieval.knn.search_types import EMPTY_KEY, PartialResult
from reid_core.numba_kernels import compile_kernel

# The micro-kernel's 6 by 16 accumulators fill 12 of AVX2's 16 registers.
PANEL_QUERIES = 16  # Queries per micro-kernel call.
_KERNEL_ITEMS = 6  # Gallery items per micro-kernel call.
_TILE_ITEMS = 8 * _KERNEL_ITEMS  # Gallery items that are quantised together.
_QUANTISED_NORM = 32_000  # No entry overflows int16, and no dot product overflows int32.
_MIN_SQUARED_NORM = 1e-24  # Keeps the scales from underflowing.


class _QuantisedVectors(NamedTuple):
    """Each vector is approximately `origin + values * scale`."""

    values: Int[np.ndarray, "..."]
    scales: Float[np.ndarray, " n"]
    squared_norms: Float[np.ndarray, " n"]  # Relative to `origin`.


def find_nearest_keys(
    queries: Features, gallery: Features, gallery_indices: IntVector, k: int
) -> PartialResult:
    """Searches part of a gallery on the calling thread.

    Args:
        queries: Vectors of shape `(b, d)`.
        gallery: Vectors of shape `(g, d)`.
        gallery_indices: The items to search, in ascending order.
        k: The number of neighbours.

    Returns:
        Each query's k smallest keys, `(b, k)`, and its largest squared distance, `(b,)`.
    """
    queries = _view_read_only(queries)
    gallery = _view_read_only(gallery)
    # The error grows with the norms, so vectors are centred on the mean of a gallery sample.
    origin = gallery[:: len(gallery) // 64 + 1].mean(axis=0, keepdims=True)
    query_count, dim = queries.shape
    padded_count = query_count + -query_count % PANEL_QUERIES
    quantised = _allocate_quantised(padded_count, dim)
    _quantize_vectors(queries, np.arange(query_count), origin, quantised)
    pairs = quantised.values.view(np.int32).reshape(
        padded_count // PANEL_QUERIES, PANEL_QUERIES, -1
    )
    panels = quantised._replace(values=np.ascontiguousarray(pairs.transpose(0, 2, 1)))
    tile_buffer = _allocate_quantised(_TILE_ITEMS, dim)
    heaps = np.full((query_count, k), EMPTY_KEY)
    maxima = np.zeros(padded_count, np.float32)
    _scan_gallery(queries, panels, gallery, gallery_indices, tile_buffer, origin, heaps, maxima)
    return heaps, maxima[:query_count]


def _view_read_only(vectors: Features) -> Features:
    """An index's arrays are read-only, and Numba would compile again for writable ones."""
    view = vectors.view()
    view.flags.writeable = False
    return view


def _allocate_quantised(count: int, dim: int) -> _QuantisedVectors:
    values = np.zeros((count, dim + dim % 2), np.int16)
    return _QuantisedVectors(values, np.zeros(count, np.float32), np.zeros(count, np.float32))


@functools.partial(compile_kernel, fastmath={"reassoc", "contract"})
def _compute_squared_distance(
    first: Features, first_index: int, second: Features, second_index: int
) -> np.float32:
    total = np.float32(0)
    for axis in range(first.shape[1]):
        difference = first[first_index, axis] - second[second_index, axis]
        total += difference * difference
    return total


@compile_kernel
def _quantize_vectors(
    vectors: Features, indices: IntVector, origin: Features, output: _QuantisedVectors
) -> None:
    values, scales, norms = output
    for row, index in enumerate(indices):
        norms[row] = max(_compute_squared_distance(vectors, index, origin, 0), _MIN_SQUARED_NORM)
        scales[row] = np.sqrt(norms[row]) / _QUANTISED_NORM
        factor = np.float32(1) / scales[row]
        for axis in range(vectors.shape[1]):
            values[row, axis] = np.int32(np.rint((vectors[index, axis] - origin[0, axis]) * factor))


@compile_kernel
def _scan_gallery(
    queries: Features,
    quantised_queries: _QuantisedVectors,
    gallery: Features,
    gallery_indices: IntVector,
    tile: _QuantisedVectors,
    origin: Features,
    heaps: Int[np.ndarray, "b k"],
    max_distances: Float[np.ndarray, " padded"],
) -> None:
    """Updates each query's max-heap of keys and largest distance. All distances are squared."""
    panels, query_scales, query_norms = quantised_queries
    query_count, dim = queries.shape
    padded_count = len(query_norms)
    # Quantisation moves a vector by at most sqrt(dim) / 2. `relative_error` bounds the change in
    # a squared distance, over the sum of the two squared norms. Its last term is float32 rounding.
    displacement = 0.51 * np.sqrt(dim) / _QUANTISED_NORM
    relative_error = np.float32(2 * displacement + displacement**2 + (dim + 16) / 2**21)
    absolute_error = np.float32(8 * _MIN_SQUARED_NORM)
    tile_pairs = tile.values.view(np.int32)
    products = np.empty((_TILE_ITEMS, padded_count), np.int32)
    kth_distances = np.full(padded_count, np.inf, np.float32)
    is_candidate = np.zeros(padded_count, np.uint8)
    candidate_words = is_candidate.view(np.uint64)  # Tests eight queries at once.
    for start in range(0, len(gallery_indices), _TILE_ITEMS):
        tile_indices = gallery_indices[start : start + _TILE_ITEMS]
        _quantize_vectors(gallery, tile_indices, origin, tile)
        for panel in range(len(panels)):
            for row in range(0, len(tile_indices), _KERNEL_ITEMS):
                # Numba supplies the typing context, and passes these arguments' types.
                _multiply_panel(tile_pairs, row, panels, panel, products)  # type: ignore[call-arg, arg-type]
        for row, item in enumerate(tile_indices):
            scale = np.float32(2) * tile.scales[row]
            item_norm = tile.squared_norms[row]
            for query in range(query_count):
                norm_sum = query_norms[query] + item_norm
                estimate = norm_sum - np.float32(products[row, query]) * scale * query_scales[query]
                error = relative_error * norm_sum + absolute_error
                may_be_near = (estimate - error < kth_distances[query]) & (kth_distances[query] > 0)
                is_candidate[query] = may_be_near | (estimate + error > max_distances[query])
            for word in range(len(candidate_words)):
                if not candidate_words[word]:
                    continue
                for query in range(8 * word, 8 * word + 8):
                    if not is_candidate[query]:
                        continue
                    distance = np.float32(_compute_squared_distance(queries, query, gallery, item))
                    max_distances[query] = max(max_distances[query], distance)
                    if distance < kth_distances[query]:
                        key = np.int64(distance.view(np.int32)) << 32 | item
                        kth_key = _replace_heap_root(heaps, query, key)
                        kth_distances[query] = np.int32(kth_key >> 32).view(np.float32)


@compile_kernel
def _replace_heap_root(heaps: Int[np.ndarray, "b k"], row: int, key: np.int64) -> np.int64:
    """Replaces the largest key of max-heap `row` with `key`, and returns the new largest."""
    node = np.int64(0)
    size = heaps.shape[1]
    while 2 * node + 1 < size:
        child = 2 * node + 1
        child += np.int64(heaps[row, min(child + 1, size - 1)] > heaps[row, child])
        if heaps[row, child] <= key:
            break
        heaps[row, node] = heaps[row, child]
        node = child
    heaps[row, node] = key
    return np.int64(heaps[row, 0])


@intrinsic
def _multiply_panel(
    typing_context: object,
    tile_pairs: types.Type,
    first_row: types.Type,
    panels: types.Type,
    panel: types.Type,
    products: types.Type,
) -> tuple[Signature, Callable[..., None]]:
    """Stores the dot products of `_KERNEL_ITEMS` items with one panel of queries in `products`.

    Each int32 of `tile_pairs` and `panels` packs two int16 values. Numba cannot be told to keep
    accumulators in registers, so this emits portable LLVM vector code: `vpmaddwd` on x86.
    """
    int32 = ir.IntType(32)
    int32_vector = ir.VectorType(int32, PANEL_QUERIES)
    int16_vector = ir.VectorType(ir.IntType(16), 2 * PANEL_QUERIES)
    widened_vector = ir.VectorType(int32, 2 * PANEL_QUERIES)

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> None:
        tile_argument = 0
        panels_argument = 2
        products_argument = 4
        arrays = {
            position: context.make_array(signature.args[position])(  # type: ignore[no-untyped-call]
                context, builder, arguments[position]
            )
            for position in (tile_argument, panels_argument, products_argument)
        }
        row_value = arguments[1]
        panel_value = arguments[3]

        def get_pointer(position: int, pointee: ir.Type, *indices: ir.Value) -> ir.Value:
            pointer = cgutils.get_item_pointer(  # type: ignore[no-untyped-call]
                context, builder, signature.args[position], arrays[position], indices
            )
            return builder.bitcast(pointer, pointee.as_pointer())

        def select_lanes(vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
            return builder.shuffle_vector(vector, vector, int32_vector(list(map(int32, lanes))))

        def unpack_pairs(vector: ir.Value) -> ir.Value:
            return builder.sext(builder.bitcast(vector, int16_vector), widened_vector)

        rows = [builder.add(row_value, row_value.type(offset)) for offset in range(_KERNEL_ITEMS)]
        accumulators = [
            cgutils.alloca_once_value(builder, int32_vector(None))  # type: ignore[no-untyped-call]
            for _ in rows
        ]
        pair_count = builder.extract_value(arrays[tile_argument].shape, 1)
        with cgutils.for_range(builder, pair_count) as loop:
            query_pointer = get_pointer(
                panels_argument, int32_vector, panel_value, loop.index, row_value.type(0)
            )
            query_values = unpack_pairs(builder.load(query_pointer, align=4))
            for row, accumulator in zip(rows, accumulators, strict=True):
                pair = builder.load(get_pointer(tile_argument, int32, row, loop.index))
                in_first_lane = builder.insert_element(int32_vector(None), pair, int32(0))
                broadcast = select_lanes(in_first_lane, [0] * PANEL_QUERIES)
                terms = builder.mul(unpack_pairs(broadcast), query_values)
                even_terms = select_lanes(terms, range(0, 2 * PANEL_QUERIES, 2))
                odd_terms = select_lanes(terms, range(1, 2 * PANEL_QUERIES, 2))
                total = builder.add(builder.load(accumulator), builder.add(even_terms, odd_terms))
                builder.store(total, accumulator)
        column = builder.mul(panel_value, panel_value.type(PANEL_QUERIES))
        for row, accumulator in zip(rows, accumulators, strict=True):
            output_pointer = get_pointer(products_argument, int32_vector, row, column)
            builder.store(builder.load(accumulator), output_pointer, align=4)

    return types.void(tile_pairs, types.intp, panels, types.intp, products), generate_code
