"""Persistence with ties broken in time order: the closest match to the authors' signatures.

Essential classes are omitted. Vertices at the same distance from a plane enter one at a time, so a
bar can be born and die at the same distance, and such bars are counted. Cells that differ only in
time can then no longer be collapsed, so the full complex is built.
"""

import numpy as np

from topo_gait.kernels import sort_by_counting
from topo_gait.topology.cell_complex import CellComplex, build_full_complex
from topo_gait.topology.filtrations import PLANE_NORMALS, compute_filtrations
from topo_gait.topology.persistence import (
    INFINITE_DEATH,
    Bars,
    compute_persistence,
    concatenate_barcodes,
)


def compute_time_ordered_bars(
    volume: np.ndarray, planes: int = 8, fixed_frame: bool = False
) -> Bars:
    """Computes the finite bars of a volume, with ties broken by time, then row, then column.

    The arguments are those of `persistence.compute_bars`.
    """
    cells = build_full_complex(volume)
    frame_shape = volume.shape[1:] if fixed_frame else None
    filtrations = compute_filtrations(cells.vertices[:, 1:], PLANE_NORMALS[:planes], frame_shape)
    intervals = []
    for levels, max_level in zip(filtrations.levels, filtrations.max_level, strict=True):
        intervals += compute_time_ordered_persistence(cells, levels, max_level)
    return concatenate_barcodes(intervals, filtrations.max_level, filtrations.distance_per_level)


def compute_time_ordered_persistence(
    cells: CellComplex, levels: np.ndarray, max_level: int
) -> list[np.ndarray]:
    """Returns the finite H0 and H1 bars of the full complex, as `compute_persistence` does."""
    order = sort_by_counting(levels, max_level + 1)[0]
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return [
        levels[order[bars[bars[:, 1] != INFINITE_DEATH]]]
        for bars in compute_persistence(cells, ranks, len(ranks))
    ]
