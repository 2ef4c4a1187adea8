"""Persistent homology in dimensions 0 and 1 over GF(2), in near-linear time.

H0 uses union-find on the vertices. H1 reduces the edges' coboundaries from the last edge to the
first, which is union-find on the faces wherever an edge has only two cofaces.
"""

from typing import NamedTuple

import numpy as np

from reid_core.numba_kernels import compile_kernel
from topo_gait.kernels import create_union_find, find_root_key, sort_by_counting
from topo_gait.topology.cell_complex import CellComplex, build_collapsed_complex
from topo_gait.topology.filtrations import PLANE_NORMALS, compute_filtrations

INFINITE_DEATH = -1  # The death level of an essential class.


class Bars(NamedTuple):
    """The persistence intervals of all barcodes, in integer levels, sorted by barcode."""

    barcode_index: np.ndarray  # (n,): 2 * plane index + homology dimension.
    birth: np.ndarray  # (n,)
    death: np.ndarray  # (n,)
    max_level: np.ndarray  # (planes,), as in `Filtrations`.
    distance_per_level: np.ndarray  # (planes,), as in `Filtrations`.


def compute_bars(volume: np.ndarray, planes: int = 8, fixed_frame: bool = False) -> Bars:
    """Computes the bars of a volume for every plane.

    Args:
        volume: A boolean `(t, h, w)` array.
        planes: The number of planes: 8, 16 or 32.
        fixed_frame: Whether the planes touch the array's borders, instead of the bounding box.

    Returns:
        The bars of non-zero length, including the essential classes.
    """
    cells = build_collapsed_complex(volume)
    frame_shape = volume.shape[1:] if fixed_frame else None
    filtrations = compute_filtrations(cells.vertices, PLANE_NORMALS[:planes], frame_shape)
    intervals: list[np.ndarray] = []
    for levels, max_level in zip(filtrations.levels, filtrations.max_level, strict=True):
        intervals += compute_persistence(cells, levels, max_level)
    return concatenate_barcodes(intervals, filtrations.max_level, filtrations.distance_per_level)


def concatenate_barcodes(
    intervals: list[np.ndarray], max_level: np.ndarray, distance_per_level: np.ndarray
) -> Bars:
    """Combines one `(n, 2)` array of birth and death levels per barcode."""
    barcode_index = np.repeat(np.arange(len(intervals)), [len(bars) for bars in intervals])
    birth, death = np.concatenate(intervals).T
    return Bars(barcode_index, birth, death, max_level, distance_per_level)


@compile_kernel
def compute_persistence(
    cells: CellComplex, vertex_levels: np.ndarray, max_level: int
) -> tuple[np.ndarray, np.ndarray]:
    """Computes the persistence of one lower-star filtration.

    Args:
        cells: The complex.
        vertex_levels: `(v,)` integer levels. Each cell enters with the last of its vertices.
        max_level: An upper bound on `vertex_levels`.

    Returns:
        The H0 and the H1 bars, each as `(n, 2)` birth and death levels.
    """
    edge_levels = _compute_cell_levels(vertex_levels, cells.edges)
    face_levels = _compute_cell_levels(edge_levels, cells.faces)
    edge_order = sort_by_counting(edge_levels, max_level + 1)[0]
    h0_bars, cycle_edges = _compute_h0_bars(cells.edges, edge_order, vertex_levels, edge_levels)
    return h0_bars, _compute_h1_bars(cells, cycle_edges, edge_levels, face_levels)


@compile_kernel
def _compute_cell_levels(boundary_levels: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Takes the maximum over each cell's first two boundary cells, which cover its vertices."""
    levels = np.empty(len(boundaries), np.uint32)
    for cell in range(len(boundaries)):
        levels[cell] = max(
            boundary_levels[boundaries[cell, 0]], boundary_levels[boundaries[cell, 1]]
        )
    return levels


@compile_kernel
def _compute_h0_bars(
    edges: np.ndarray, edge_order: np.ndarray, vertex_levels: np.ndarray, edge_levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the H0 bars by the elder rule, and the edges that close a cycle, in order."""
    parents = create_union_find(vertex_levels)
    bars = np.empty((len(parents), 2), np.int32)
    cycle_edges = np.empty_like(edge_order)
    bar_count = 0
    cycle_count = 0
    for edge in edge_order:
        first_root = find_root_key(parents, edges[edge, 0])
        second_root = find_root_key(parents, edges[edge, 1])
        elder = min(first_root, second_root)
        younger = max(first_root, second_root)
        parents[np.uint32(younger)] = elder
        # Branchless: each output is always written, and kept only if its count advances.
        cycle_edges[cycle_count] = edge
        cycle_count += elder == younger
        bars[bar_count, 0] = younger >> 32
        bars[bar_count, 1] = edge_levels[edge]
        bar_count += (elder != younger) & (younger >> 32 != edge_levels[edge])
    for vertex, key in enumerate(parents):
        if np.uint32(key) == vertex:
            bars[bar_count, 0] = key >> 32
            bars[bar_count, 1] = INFINITE_DEATH
            bar_count += 1
    return bars[:bar_count], cycle_edges[:cycle_count]


@compile_kernel
def _compute_h1_bars(
    cells: CellComplex, cycle_edges: np.ndarray, edge_levels: np.ndarray, face_levels: np.ndarray
) -> np.ndarray:
    """Returns the H1 bars. A cycle dies at the pivot: the earliest face of its reduced coboundary.

    A reduced column of two faces is stored as a union-find link from the pivot to the other face.
    Any other column is stored in `columns`, at `column_by_pivot[pivot]`.
    """
    cofaces = cells.cofaces
    coface_starts = cells.coface_starts
    parents = create_union_find(face_levels)
    column_by_pivot = np.full(len(parents), -1, np.int32)
    columns = [np.empty(0, np.int64) for _ in range(0)]  # An empty list that Numba can type.
    bars = np.empty((len(cycle_edges), 2), np.int32)
    bar_count = 0
    for edge in cycle_edges[::-1]:
        start = coface_starts[edge]
        end = coface_starts[edge + 1]
        first_root = find_root_key(parents, cofaces[start])
        second_root = find_root_key(parents, cofaces[start + 1])
        earlier = min(first_root, second_root)
        later = max(first_root, second_root)
        if end - start == 2 and earlier != later and column_by_pivot[np.uint32(earlier)] < 0:
            parents[np.uint32(earlier)] = later
            death = earlier >> 32
        else:
            column = cofaces[start:end].astype(np.int64)
            death = _reduce_column(column, parents, column_by_pivot, columns)
        bars[bar_count, 0] = edge_levels[edge]
        bars[bar_count, 1] = death
        bar_count += death != edge_levels[edge]
    return bars[:bar_count]


@compile_kernel
def _reduce_column(
    column: np.ndarray, parents: np.ndarray, column_by_pivot: np.ndarray, columns: list[np.ndarray]
) -> int:
    """Reduces a coboundary by the stored columns, stores it, and returns its pivot's level."""
    while True:
        column = _sum_roots_mod_2(column, parents)
        if len(column) == 0:
            return INFINITE_DEATH
        pivot = np.uint32(column[0])
        if column_by_pivot[pivot] < 0:
            break
        column = np.concatenate((column, columns[column_by_pivot[pivot]]))
    if len(column) == 2:
        parents[pivot] = column[1]
    else:
        column_by_pivot[pivot] = len(columns)
        columns.append(column)
    pivot_level: int = column[0] >> 32
    return pivot_level


@compile_kernel
def _sum_roots_mod_2(column: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Overwrites `column` with the sorted keys of the roots that occur an odd number of times."""
    size = 0
    for entry in column:
        root = find_root_key(parents, np.uint32(entry))
        position = size
        while position > 0 and column[position - 1] > root:
            position -= 1
        if position > 0 and column[position - 1] == root:
            size -= 1
            for index in range(position - 1, size):
                column[index] = column[index + 1]
        else:
            for index in range(size, position, -1):
                column[index] = column[index - 1]
            column[position] = root
            size += 1
    return column[:size]
