"""Lower-star filtrations from real values on the vertices, such as the distances to any plane.

Each vertex of the complex is a voxel, so a filtration is an array that broadcasts to the volume.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reid_core.errors import InputError, require
from topo_gait.arrays import Array, get_array_namespace
from topo_gait.settings import SignatureSettings
from topo_gait.topology.cell_complex import (
    CellComplex,
    build_collapsed_complex,
    build_full_complex,
    intersect_cube_corners,
    to_dense_indices,
    validate_volume,
)
from topo_gait.topology.filtrations import PLANE_NORMALS, PLANES

type VertexValues = ArrayLike | Callable[[np.ndarray], ArrayLike]
"""An array that broadcasts to `(filtrations, t, h, w)`, or a function from the volume to one."""

_PLANE_TIE_TOLERANCE = 1e-12  # Smaller differences between distances are rounding errors.


class IndexedComplex(NamedTuple):
    """A complex, and the position of each vertex's value in a flattened filtration."""

    cells: CellComplex
    value_indices: np.ndarray  # (u,): the distinct positions that the vertices read, ascending.
    vertex_indices: np.ndarray  # (v,): each vertex's index into `value_indices`.


class RankedFiltration(NamedTuple):
    """One filtration as consecutive integer levels, which the persistence kernels take."""

    vertex_levels: np.ndarray  # (v,)
    level_values: np.ndarray  # (levels,): the filtration value of each level, ascending.
    value_range: tuple[float, float]  # The interval that a signature divides into windows.


def compute_plane_distances(
    volume: Array, planes: Array = None, fixed_frame: bool = False
) -> Array:
    """Computes each voxel's distance to planes, with NumPy or, differentiably, with JAX.

    The bounding box of the volume's complex is scaled to the unit cube, and each plane touches it.

    Args:
        volume: A boolean `(t, h, w)` array.
        planes: `(p, 2)` normals as (x, y) with y pointing down, or `(p, 3)` as (x, y, time). Their
            lengths are ignored. `None` gives the paper's `PLANES`, and 8, 16 or 32 the planes of
            `SignatureSettings`.
        fixed_frame: Whether the array's borders replace the bounding box.

    Returns:
        `(p, 1, h, w)` distances, or `(p, t, h, w)` for normals with a time component.

    >>> compute_plane_distances(np.ones((2, 2, 3), bool), [(1, 0)])[0, 0].tolist()
    [[0.0, 0.5, 1.0], [0.0, 0.5, 1.0]]
    """
    xp = get_array_namespace(volume)
    if xp is np:
        xp = get_array_namespace(planes)
    normals = _validate_normals(xp, PLANES if planes is None else planes)
    normals = normals / xp.linalg.norm(normals, axis=1, keepdims=True)
    volume = xp.asarray(validate_volume(volume))
    is_full = intersect_cube_corners(volume)
    distances = -xp.minimum(normals, 0).sum(axis=1).reshape(-1, 1, 1, 1)
    for component, axis in zip(normals.T, (2, 1, 0), strict=False):
        size = volume.shape[axis]
        other_axes = tuple({0, 1, 2} - {axis})
        is_occupied = xp.pad(is_full.any(axis=other_axes), (0, 1))
        first = 0 if fixed_frame else is_occupied.argmax()
        last = size - 1 if fixed_frame else size - is_occupied[::-1].argmax()
        coordinates = (xp.arange(size) - first) / xp.maximum(last - first, 1)
        distances = distances + component.reshape(-1, 1, 1, 1) * xp.expand_dims(
            coordinates, other_axes
        )
    return distances


def rank_filtrations(
    volume: np.ndarray,
    planes: ArrayLike | None,
    values: VertexValues | None,
    fixed_frame: bool = False,
    keep_all_cells: bool = False,
) -> tuple[CellComplex, list[RankedFiltration]]:
    """Builds a volume's complex, and ranks its vertices in each filtration.

    Args:
        volume: A boolean `(t, h, w)` array.
        planes: Normals, as for `compute_plane_distances`.
        values: The filtrations' values, if `planes` is `None`.
        fixed_frame: Whether planes and value ranges refer to the whole array, not the complex.
        keep_all_cells: Whether to build the full complex even if it could be collapsed in time.

    Returns:
        The complex and its filtrations.
    """
    require(planes is None or values is None, "pass either planes or values, not both")
    is_planar = values is None
    if is_planar:
        if get_array_namespace(planes) is not np:  # JAX would compute in float32.
            planes = _to_real_array("planes", planes)
        grids = compute_plane_distances(volume, planes, fixed_frame)
    else:
        grids = _to_real_array("values", values(volume.copy()) if callable(values) else values)
    grids = np.asarray(grids, float).reshape(expand_value_shape(grids.shape, volume.shape))
    indexed = build_indexed_complex(volume, grids.shape[1:], keep_all_cells)
    filtrations = []
    for index, grid in enumerate(grids):
        used_values = grid.ravel()[indexed.value_indices]
        spanned_values = grid if fixed_frame else used_values
        require(
            np.isfinite(spanned_values).all(),
            f"values must be finite, but filtration {index} contains NaN or infinity",
        )
        level_values, levels = np.unique(used_values, return_inverse=True)
        if is_planar:
            is_distinct = np.diff(level_values, prepend=-np.inf) > _PLANE_TIE_TOLERANCE
            levels = (np.cumsum(is_distinct) - 1)[levels]
            level_values = level_values[is_distinct]
        low = 0.0 if is_planar else spanned_values.min(initial=np.inf)
        value_range = low, spanned_values.max(initial=-np.inf)
        vertex_levels = levels.astype(np.int32)[indexed.vertex_indices]
        filtrations.append(RankedFiltration(vertex_levels, level_values, value_range))
    return indexed.cells, filtrations


def expand_value_shape(shape: tuple[int, ...], volume_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Pads `shape` to four axes. Raises `InputError` unless it broadcasts to the volume."""
    expanded = (1,) * (4 - len(shape)) + shape
    require(
        2 <= len(shape) <= 4
        and expanded[0] > 0
        and all(size in (1, full) for size, full in zip(expanded[1:], volume_shape, strict=True)),
        f"values must have the shape (h, w), (t, h, w) or (filtrations, t, h, w), where (t, h, w) "
        f"is the volume's shape {volume_shape} and an axis may be 1; got {shape}",
    )
    return expanded


def build_indexed_complex(
    volume: np.ndarray, value_shape: tuple[int, ...], keep_all_cells: bool = False
) -> IndexedComplex:
    """Builds the complex for filtrations of `value_shape`, collapsed if they ignore time."""
    if value_shape[0] == 1 and not keep_all_cells:
        cells = build_collapsed_complex(volume)
        voxels = (np.zeros(len(cells.vertices), int), *cells.vertices.T)
    else:
        cells = build_full_complex(volume)
        voxels = tuple(cells.vertices.T)
    # Clipping maps every coordinate of a broadcast axis to 0.
    positions = np.ravel_multi_index(voxels, np.maximum(value_shape, 1), mode="clip")
    return IndexedComplex(cells, *to_dense_indices(positions, np.prod(value_shape)))


def _validate_normals(xp: Array, planes: Array) -> Array:
    message = "planes must be (p, 2) normals as (x, y), or (p, 3) as (x, y, time)"
    if isinstance(planes, int | np.integer):
        planes = PLANE_NORMALS[: SignatureSettings(planes=int(planes)).planes]
    try:
        normals = xp.asarray([*planes.values()] if isinstance(planes, dict) else planes, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{message}, got {planes!r}") from error
    require(
        normals.shape[1:] in ((2,), (3,)) and len(normals),
        f"{message}, got the shape {normals.shape}",
    )
    if xp is np:  # A traced array's values are unknown, and give NaN distances.
        is_valid = np.isfinite(normals).all(axis=1) & normals.any(axis=1)
        require(
            is_valid.all(),
            f"each normal in planes must be finite and non-zero, got {normals[~is_valid].tolist()}",
        )
    return normals


def _to_real_array(name: str, values: object) -> np.ndarray:
    try:
        array = np.asarray(values)
    except TypeError as error:
        message = f"{name} must be concrete; under jit or grad, use compute_differentiable_barcodes"
        raise InputError(message) from error
    except ValueError as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from error
    require(array.dtype.kind in "buif", f"{name} must be real numbers, got the dtype {array.dtype}")
    return array
