"""Height filtrations: each vertex's distance to planes parallel to the time axis, as integers."""

from typing import NamedTuple

import numpy as np

PLANES = {
    "left": (1, 0),
    "right": (-1, 0),
    "top": (0, 1),
    "bottom": (0, -1),
    "top left": (1, 1),
    "bottom right": (-1, -1),
    "bottom left": (1, -1),
    "top right": (-1, 1),
}
"""The paper's eight filtration planes. Each key is the side or corner of the bounding box that the
plane touches, and each value is its normal as (x, y), with y pointing down."""
BARCODE_NAMES = [f"{plane} H{dimension}" for plane in PLANES for dimension in (0, 1)]
_INTERMEDIATE_NORMALS = [
    (x_sign * x, y_sign * y)
    for x, y in [(2, 1), (1, 2), (4, 1), (1, 4), (3, 2), (2, 3)]
    for x_sign in (1, -1)
    for y_sign in (1, -1)
]
PLANE_NORMALS = np.array([*PLANES.values(), *_INTERMEDIATE_NORMALS])
"""The first 8, the first 16 and all 32 normals are each spaced almost evenly in angle."""
PLANE_NAMES = [*PLANES, *(f"normal ({x}, {y})" for x, y in _INTERMEDIATE_NORMALS)]


class Filtrations(NamedTuple):
    """One filtration per plane, in exact integer levels."""

    levels: np.ndarray  # (planes, v): each vertex's level.
    max_level: np.ndarray  # (planes,): the level of the farthest vertex or frame corner.
    distance_per_level: np.ndarray  # (planes,)


def compute_filtrations(
    vertices: np.ndarray, normals: np.ndarray, frame_shape: tuple[int, ...] | None = None
) -> Filtrations:
    """Computes the vertices' distances to each plane, with both axes scaled to [0, 1].

    Args:
        vertices: `(v, 2)` integer rows and columns.
        normals: `(planes, 2)` integer normals, as (x, y).
        frame_shape: The (rows, columns) of the frame that is scaled to the unit square. `None`
            uses the vertices' bounding box.

    Returns:
        The filtrations.
    """
    y, x = vertices.T
    if len(vertices) == 0:
        extent = np.ones(2, int)
    elif frame_shape is None:
        y = y - y.min()
        x = x - x.min()
        extent = np.array([x.max(), y.max()], int)
    else:
        extent = np.array(frame_shape[::-1]) - 1
    weights = normals * extent[::-1]
    # Fewer distinct levels make the counting sort faster.
    divisor = np.gcd(*weights.T)
    weights = (weights // divisor[:, None]).astype(np.int32)
    nearest_corner = np.minimum(weights * extent, 0).sum(axis=1, dtype=np.int32)
    levels = weights[:, :1] * x + weights[:, 1:] * y - nearest_corner[:, None]
    max_level = levels.max(axis=1, initial=0) if frame_shape is None else abs(weights) @ extent
    distance_per_level = divisor / (extent.prod() * np.hypot(*normals.T))
    return Filtrations(levels, max_level.astype(int), distance_per_level)
