"""DBSCAN (Ester et al., 1996) on a sparse distance graph."""

import numpy as np
from jaxtyping import Float
from scipy.sparse import coo_array

from cefl_jax.retrieval.features import IntVector
from reid_core.numba_kernels import compile_kernel

OUTLIER = -1  # The label of a point that is in no cluster.


def run_dbscan(graph: coo_array, eps: float, min_samples: int) -> IntVector:
    """Clusters the points of a distance graph.

    Unlike in scikit-learn, a border point joins its nearest core point, whatever the point order.

    Args:
        graph: Distances of shape `(n, n)`, including the diagonal. A missing pair is distant.
        eps: The largest distance between neighbours.
        min_samples: The number of neighbours of a core point, including itself.

    Returns:
        Labels of shape `(n,)`, numbered in the order of each cluster's first core point.
    """
    typed_eps = graph.dtype.type(eps)
    labels: IntVector = _assign_labels(
        graph.row, graph.col, graph.data, graph.shape[0], typed_eps, min_samples
    )
    return labels


@compile_kernel
def _assign_labels(
    rows: IntVector,
    columns: IntVector,
    distances: Float[np.ndarray, " edges"],
    point_count: int,
    eps: float,
    min_samples: int,
) -> IntVector:
    neighbour_counts = np.zeros(point_count, np.int32)
    for edge, row in enumerate(rows):
        neighbour_counts[row] += distances[edge] <= eps
    parents = np.arange(point_count)  # A union-find forest.
    nearest_core_distances = np.full(point_count, np.inf)
    for edge, row in enumerate(rows):
        column = columns[edge]
        distance = distances[edge]
        if distance > eps or neighbour_counts[column] < min_samples:
            continue
        if neighbour_counts[row] < min_samples:
            if distance < nearest_core_distances[row]:
                parents[row] = column
                nearest_core_distances[row] = distance
        elif parents[row] != parents[column]:
            row_root = _find_root(parents, row)
            column_root = _find_root(parents, column)
            parents[max(row_root, column_root)] = min(row_root, column_root)
    labels = np.full(point_count, OUTLIER, np.int32)
    cluster_count = 0
    for point in range(point_count):
        if neighbour_counts[point] >= min_samples and parents[point] == point:
            labels[point] = cluster_count
            cluster_count += 1
    for point in range(point_count):
        labels[point] = labels[_find_root(parents, point)]
    return labels


@compile_kernel
def _find_root(parents: IntVector, point: int) -> int:
    while parents[point] != point:
        parents[point] = parents[parents[point]]
        point = parents[point]
    return point
