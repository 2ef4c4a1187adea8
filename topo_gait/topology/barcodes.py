"""The persistence barcodes of a silhouette volume, for the paper's or any other filtration."""

import numpy as np
from numpy.typing import ArrayLike

from topo_gait.topology.cell_complex import validate_volume
from topo_gait.topology.persistence import INFINITE_DEATH, compute_bars, compute_persistence
from topo_gait.topology.vertex_values import VertexValues, rank_filtrations


def barcodes(
    volume: np.ndarray, *, planes: ArrayLike | None = None, values: VertexValues | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Computes the persistence barcodes of a volume's boundary surface.

    Each cell enters a filtration with the last of its vertices. By default, the filtrations are
    the distances to the paper's `PLANES`.

    Args:
        volume: A boolean `(t, h, w)` array, such as the result of `leg_volume`.
        planes: The normals of other planes, as for `compute_plane_distances`.
        values: Instead of planes, a value at each voxel, of which the vertices are a subset: an
            array that broadcasts to `(filtrations, t, h, w)`, or a function from `volume` to one.

    Returns:
        The H0 and H1 barcodes of each filtration. A barcode is an `(n, 2)` array of births and
        deaths. Essential classes die at infinity, and zero-length bars are omitted.

    >>> cube = np.ones((3, 3, 3), bool)
    >>> components, tunnels = barcodes(cube)[0]
    >>> components.tolist(), tunnels.tolist()
    ([[0.0, inf]], [])
    >>> barcodes(cube, values=[[1, 5, 2]])[0][0].tolist()
    [[2.0, 5.0], [1.0, inf]]
    """
    volume = validate_volume(np.asarray(volume))
    if planes is None and values is None:
        intervals = _compute_paper_intervals(volume)
    else:
        cells, filtrations = rank_filtrations(volume, planes, values)
        intervals = [
            np.append(level_values, np.inf)[bars]  # `INFINITE_DEATH` indexes the last entry.
            for vertex_levels, level_values, _ in filtrations
            for bars in compute_persistence(cells, vertex_levels, len(level_values))
        ]
    return list(zip(intervals[::2], intervals[1::2], strict=True))


def _compute_paper_intervals(volume: np.ndarray) -> list[np.ndarray]:
    """Uses integer levels, which need no sort."""
    bars = compute_bars(volume)
    death = np.where(bars.death == INFINITE_DEATH, np.inf, bars.death)
    levels = np.stack([bars.birth, death], axis=1)
    distances = levels * bars.distance_per_level[bars.barcode_index // 2, None]
    starts = np.searchsorted(bars.barcode_index, range(1, 2 * len(bars.max_level)))
    return np.split(distances, starts)
