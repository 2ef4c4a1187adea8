"""The paper's barcodes computed by GUDHI: the tests' oracle, and the speed baseline.

It is independent of `topo_gait`. The complex is built with array operations and inserted in
batches, which is the fastest way through GUDHI's Python interface.
"""

import gudhi
import numpy as np

PLANE_NORMALS = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1)]


def find_boundary_squares(volume):
    """Returns the `(n, 4, 3)` corners, in cyclic order, of squares between full and empty cubes."""
    cubes = np.lib.stride_tricks.sliding_window_view(np.pad(volume, 1), (2, 2, 2))
    cubes = np.logical_and.reduce([cubes[..., i, j, k] for i, j, k in np.ndindex(2, 2, 2)])
    squares = []
    for axis in range(3):
        u, v = np.delete(np.eye(3, dtype=int), axis, axis=0)
        origins = np.argwhere(np.diff(cubes, axis=axis)) - u - v
        squares.append(origins[:, None] + np.array([0 * u, u, u + v, v]))
    return np.concatenate(squares)


def compute_plane_distances(points):
    """Yields the distances of `(n, 3)` points to each plane. Ties are exact in floating point."""
    y, x = (points[:, 1:] - points[:, 1:].min(axis=0)).T
    height = y.max()
    width = x.max()
    for a, b in PLANE_NORMALS:
        level = a * x * height + b * y * width - (min(a, 0) + min(b, 0)) * height * width
        yield level / (height * width * np.hypot(a, b))


def compute_simplex_tree_barcodes(volume):
    """Returns what `topo_gait.barcodes` does, from the triangulated boundary."""
    tree, points = _build_simplex_tree(volume)
    return [
        _compute_barcodes(_assign_filtration(tree, distances))
        for distances in compute_plane_distances(points)
    ]


def compute_time_ordered_barcodes(volume):
    """Yields each barcode's finite bars, with ties broken by time, then row, then column."""
    tree, points = _build_simplex_tree(volume)
    for distances in compute_plane_distances(points):
        order = np.argsort(distances, kind="stable")
        for bars in _compute_barcodes(_assign_filtration(tree, np.argsort(order))):
            yield distances[order[bars[np.isfinite(bars[:, 1])].astype(int)]]


def compute_cubical_barcodes(volume, values=None):
    """Returns the same barcodes from a cubical complex, or those of `(k, t, h, w)` `values`.

    GUDHI accepts only full grids, so each vertex, edge and square becomes a vertex of a finer grid.
    """
    squares = find_boundary_squares(volume)
    corners = squares.reshape(-1, 3)
    filtrations = compute_plane_distances(corners) if values is None else values[:, *corners.T]
    squares = squares - squares.min(axis=(0, 1))
    barcodes = []
    for distances in filtrations:
        distances = distances.reshape(-1, 4)
        grid = np.full(2 * squares.max(axis=(0, 1)) + 1, np.inf)
        for i, j in [(0, 0), (1, 1), (2, 2), (3, 3), (0, 1), (1, 2), (2, 3), (3, 0)]:
            grid[*(squares[:, i] + squares[:, j]).T] = np.maximum(distances[:, i], distances[:, j])
        grid[*(squares[:, 0] + squares[:, 2]).T] = distances.max(axis=1)
        barcodes.append(_compute_barcodes(gudhi.CubicalComplex(vertices=grid)))
    return barcodes


def assert_same_barcodes(actual, expected):
    """Compares barcodes by plane and dimension, ignoring the order of the bars."""
    for actual_plane, expected_plane in zip(actual, expected, strict=True):
        for actual_bars, expected_bars in zip(actual_plane, expected_plane, strict=True):
            np.testing.assert_allclose(
                _sort_bars(actual_bars), _sort_bars(expected_bars), atol=1e-12
            )


def _sort_bars(bars):
    return bars[np.lexsort(bars.round(9).T)]


def _build_simplex_tree(volume):
    squares = find_boundary_squares(volume)
    flat_indices = np.ravel_multi_index(tuple(np.moveaxis(squares, -1, 0)), volume.shape)
    vertices, corners = np.unique(flat_indices, return_inverse=True)
    triangles = np.concatenate([corners[:, [0, 1, 2]], corners[:, [0, 2, 3]]]).T
    tree = gudhi.SimplexTree()
    tree.insert_batch(triangles, np.zeros(triangles.shape[1]))
    return tree, np.stack(np.unravel_index(vertices, volume.shape), axis=1)


def _assign_filtration(tree, vertex_values):
    filtered = tree.copy()
    for vertex, value in enumerate(vertex_values.tolist()):
        filtered.assign_filtration([vertex], value)
    filtered.make_filtration_non_decreasing()
    return filtered


def _compute_barcodes(filtered):
    filtered.compute_persistence(homology_coeff_field=2)
    barcodes = [filtered.persistence_intervals_in_dimension(d).reshape(-1, 2) for d in (0, 1)]
    return tuple(bars[np.isfinite(bars[:, 0])] for bars in barcodes)
