"""Clusters walks by view, from their descriptors alone and without a trained model.

The view feature is the shin contour's histogram over position, averaged over the walk. It is wide
and asymmetric from the side, narrow and symmetric from the front, and slanted in between. It
depends much less on identity, bags and coats than on the view.
"""

import numpy as np

from topo_gait.arrays import compute_class_means
from topo_gait.recognition.descriptor_layout import ORIENTATION_BINS, get_part_columns

# Euclidean distances between view features. Within one view of CASIA-B, the median distance to the
# mean is 0.06, and the 90th percentile is 0.13. Views 18 degrees apart are at 0.2, or at 0.09 next
# to the side view.
_MAX_SAME_VIEW_DISTANCE = 0.17
_MAX_ADJACENT_VIEW_DISTANCE = 0.3
_KMEANS_ITERATIONS = 10


def compute_view_features(descriptors: np.ndarray) -> np.ndarray:
    """Maps `(n, 2, d)` descriptors to `(n, cells)` unit vectors, which are close within a view."""
    shin_shape = descriptors[:, :, get_part_columns("shin shape")]
    lengths = np.square(shin_shape, dtype=np.float32).mean(axis=1)
    return np.asarray(np.sqrt(lengths.reshape(len(lengths), -1, ORIENTATION_BINS).sum(axis=2)))


def is_enrolled_view(descriptors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Returns an `(n,)` mask of the walks whose view feature is close to one of `centroids`."""
    distances = np.linalg.norm(compute_view_features(descriptors)[:, None] - centroids, axis=2)
    return np.asarray(distances.min(axis=1) <= _MAX_SAME_VIEW_DISTANCE)


def compute_adjacency(centroids: np.ndarray) -> np.ndarray:
    """Returns an `(n, n)` mask of which of `n` view centroids are equal or adjacent views."""
    distances = np.linalg.norm(centroids[:, None] - centroids, axis=2)
    return np.asarray(distances < _MAX_ADJACENT_VIEW_DISTANCE)


def cluster_views(features: np.ndarray) -> np.ndarray:
    """Clusters view features by bisecting k-means, until all clusters are distinct views.

    Args:
        features: `(n, cells)`, from `compute_view_features`.

    Returns:
        `(n,)` consecutive cluster indices from 0.
    """
    centroids = np.array(_split_recursively(features))
    while True:
        clusters = _run_kmeans(features, centroids)
        centroids = compute_class_means(features, clusters)
        # k-means can pull an outlier's centroid into another view, and so split that view in two.
        distances = np.linalg.norm(centroids[:, None] - centroids, axis=2) + np.eye(len(centroids))
        if distances.min() > _MAX_SAME_VIEW_DISTANCE:
            return clusters
        centroids = np.delete(centroids, distances.min(axis=1).argmin(), axis=0)


def _split_recursively(features: np.ndarray) -> list[np.ndarray]:
    """Bisects `features` while the two halves are distinct views, and returns the centroids."""
    mean = features.mean(axis=0)
    farthest = features[np.linalg.norm(features - mean, axis=1).argmax()]
    mask = _run_kmeans(features, np.array([mean, farthest])) == 1
    if mask.any():
        distance = np.linalg.norm(features[mask].mean(0) - features[~mask].mean(0))
        if distance > _MAX_SAME_VIEW_DISTANCE:
            return _split_recursively(features[mask]) + _split_recursively(features[~mask])
    return [mean]


def _run_kmeans(features: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Returns consecutive cluster indices after Lloyd's algorithm from the initial `centroids`.

    An empty cluster is removed. SciPy's `kmeans2` would keep its centroid, and could refill it.
    """
    for _ in range(_KMEANS_ITERATIONS):
        nearest = ((centroids**2).sum(axis=1) - 2 * features @ centroids.T).argmin(axis=1)
        clusters: np.ndarray = np.unique(nearest, return_inverse=True)[1]
        centroids = compute_class_means(features, clusters)
    return clusters
