"""Builds the boundary of a silhouette volume as a cell complex.

The paper's complex consists of the squares between a full unit cube and an empty one. Each of its
filtration planes is parallel to the time axis, so cells that differ only in time have the same
filtration value. Each such run of vertices or edges is therefore collapsed to one cell, and the
squares between them are omitted. The barcodes are unchanged, and all planes share the complex.
"""

from typing import NamedTuple

import numpy as np

from reid_core.errors import InputError
from reid_core.numba_kernels import compile_kernel
from topo_gait.arrays import Array, get_array_namespace
from topo_gait.kernels import sort_by_counting


class CellComplex(NamedTuple):
    """A two-dimensional cell complex in which each edge has an even number of cofaces."""

    vertices: np.ndarray  # (v, 3): time, row and column. A collapsed complex omits the time.
    edges: np.ndarray  # (e, 2): vertex indices.
    faces: np.ndarray  # (f, 4): edge indices. The first two are opposite sides.
    cofaces: np.ndarray  # The faces of edge i are cofaces[coface_starts[i] : coface_starts[i + 1]].
    coface_starts: np.ndarray


def create_complex(vertices: np.ndarray, edges: np.ndarray, faces: np.ndarray) -> CellComplex:
    """Returns the complex with these cells, and an index of each edge's cofaces."""
    sides, coface_starts = sort_by_counting(faces.ravel(), len(edges))
    return CellComplex(vertices, edges, faces, sides // 4, coface_starts)


def validate_volume(volume: Array) -> Array:
    """Returns `volume` as a boolean `(t, h, w)` array of its own library."""
    xp = get_array_namespace(volume)
    volume = xp.asarray(volume)
    if volume.ndim != 3:
        raise InputError(f"volume must have the shape (time, height, width), got {volume.shape}")
    if xp is np and volume.dtype.kind == "f" and np.isnan(volume).any():
        raise InputError("volume must not contain NaN")
    return xp.asarray(volume, dtype=bool)


def intersect_cube_corners(volume: Array) -> Array:
    """Marks the `(t - 1, h - 1, w - 1)` unit cubes whose eight corners are in `volume`."""
    is_full = volume[1:] & volume[:-1]
    is_full = is_full[:, 1:] & is_full[:, :-1]
    return is_full[:, :, 1:] & is_full[:, :, :-1]


def find_full_cubes(volume: np.ndarray) -> np.ndarray:
    """Returns `intersect_cube_corners`, padded with an empty layer."""
    volume = validate_volume(volume)
    padded = np.zeros([max(size, 1) + 1 for size in volume.shape], bool)
    padded[1:-1, 1:-1, 1:-1] = intersect_cube_corners(volume)
    return padded


def build_collapsed_complex(volume: np.ndarray) -> CellComplex:
    """Returns the boundary complex of a boolean `(t, h, w)` volume, collapsed along time."""
    cubes = find_full_cubes(np.asarray(volume, bool))
    cells = _build_cells(cubes, np.flatnonzero(cubes[1:] != cubes[:-1]))
    return create_complex(*_sort_cells_by_position(*cells, *cubes.shape[1:]))


def build_full_complex(volume: np.ndarray) -> CellComplex:
    """Includes every square between a full and an empty cube. Vertices are in C order."""
    cubes = find_full_cubes(np.asarray(volume, bool))
    grid_shape = tuple(size + 1 for size in cubes.shape)
    strides = np.array([grid_shape[1] * grid_shape[2], grid_shape[2], 1])
    squares = []
    for axis, (u, v) in enumerate([(1, 2), (0, 2), (0, 1)]):
        corners = np.argwhere(np.diff(cubes, axis=axis)) @ strides + strides[axis]
        # An edge's ID is 3 times its first vertex's ID, plus its axis.
        starts = corners[:, None] + [0, strides[v], 0, strides[u]]
        squares.append(3 * starts + [u, u, v, v])
    edge_ids, faces = to_dense_indices(np.concatenate(squares), 3 * np.prod(grid_shape))
    endpoints = np.stack([edge_ids // 3, edge_ids // 3 + strides[edge_ids % 3]], axis=1)
    vertex_ids, edges = to_dense_indices(endpoints, np.prod(grid_shape))
    vertices = np.stack(np.unravel_index(vertex_ids, grid_shape), axis=1, dtype=np.int32) - 1
    return create_complex(vertices, edges, faces)


def to_dense_indices(ids: np.ndarray, id_count: np.integer) -> tuple[np.ndarray, np.ndarray]:
    """Equals `np.unique(ids, return_inverse=True)`, without sorting."""
    is_used = np.zeros(id_count, bool)
    is_used[ids] = True
    unique_ids = np.flatnonzero(is_used)
    indices = np.empty(id_count, np.uint32)
    indices[unique_ids] = np.arange(len(unique_ids))
    return unique_ids, indices[ids]


@compile_kernel
def _build_cells(
    cubes: np.ndarray, change_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Creates a face, with its vertices and edges, wherever a cube differs from the next in time.

    A face reuses the latest vertex or edge at its position if another face created that cell in
    the same time step, or if the cell lies on the boundary of the previous step's cubes.
    """
    _, height, width = cubes.shape
    vertices = np.empty((4 * len(change_indices), 2), np.int32)
    edges = np.empty((2 * len(change_indices), 2), np.uint32)
    faces = np.empty((len(change_indices), 4), np.uint32)
    # The last axis is the cell type: the vertex, the edge to its right, and the edge below it.
    latest_cell = np.empty((height, width, 3), np.int32)
    latest_time = np.full((height, width, 3), -1, np.int32)
    vertex_count = 0
    edge_count = 0
    for face, flat_index in enumerate(change_indices):
        t, position = divmod(flat_index, height * width)
        row, column = divmod(position, width)
        before = cubes[t]
        for y in (row - 1, row):
            for x in (column - 1, column):
                full_count = (
                    before[y, x] + before[y, x + 1] + before[y + 1, x] + before[y + 1, x + 1]
                )
                if (full_count == 0 or full_count == 4) and latest_time[y, x, 0] != t:
                    latest_cell[y, x, 0] = vertex_count
                    latest_time[y, x, 0] = t
                    vertices[vertex_count, 0] = y
                    vertices[vertex_count, 1] = x
                    vertex_count += 1
        for side in range(4):
            dy = side // 2
            dx = 1 - dy
            side_offset = side % 2
            y = row - 1 + side_offset * dx
            x = column - 1 + side_offset * dy
            cell_type = 1 + dy
            is_on_boundary = before[y + dy, x + dx] != before[y + 1, x + 1]
            if not is_on_boundary and latest_time[y, x, cell_type] != t:
                latest_cell[y, x, cell_type] = edge_count
                latest_time[y, x, cell_type] = t
                edges[edge_count, 0] = latest_cell[y, x, 0]
                edges[edge_count, 1] = latest_cell[y + dy, x + dx, 0]
                edge_count += 1
            faces[face, side] = latest_cell[y, x, cell_type]
    return vertices[:vertex_count], edges[:edge_count], faces


@compile_kernel
def _sort_cells_by_position(
    vertices: np.ndarray, edges: np.ndarray, faces: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reorders cells from time order to spatial order, in which a filtration visits them.

    In time order, a long walk exceeds the CPU cache and takes twice as long per frame.
    """
    keys = vertices[:, 0] * width + vertices[:, 1]
    vertices, vertex_indices = _sort_rows(vertices, keys, height * width)
    keys = 2 * keys[edges[:, 0]] + (keys[edges[:, 1]] > keys[edges[:, 0]] + 1)
    edges, edge_indices = _sort_rows(_map_indices(edges, vertex_indices), keys, 2 * height * width)
    faces, _ = _sort_rows(_map_indices(faces, edge_indices), keys[faces[:, 0]], 2 * height * width)
    return vertices, edges, faces


@compile_kernel
def _sort_rows(rows: np.ndarray, keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `rows` sorted by `keys`, and each original row's new index."""
    sorted_rows = np.empty_like(rows)
    new_indices = np.empty(len(rows), np.uint32)
    for new_index, old_index in enumerate(sort_by_counting(keys, key_count)[0]):
        new_indices[old_index] = new_index
        for column in range(rows.shape[1]):
            sorted_rows[new_index, column] = rows[old_index, column]
    return sorted_rows, new_indices


@compile_kernel
def _map_indices(boundaries: np.ndarray, new_indices: np.ndarray) -> np.ndarray:
    mapped: np.ndarray = new_indices[boundaries.ravel()]
    return mapped.reshape(boundaries.shape)
