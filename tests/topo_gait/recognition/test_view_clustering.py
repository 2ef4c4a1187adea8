import numpy as np
from scipy.spatial.distance import pdist

from topo_gait.arrays import compute_class_means
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.descriptors import compute_descriptor
from topo_gait.recognition.view_clustering import (
    _MAX_SAME_VIEW_DISTANCE,
    cluster_views,
    compute_view_features,
)


def test_front_and_side_views_are_in_different_clusters(get_walk):
    walks = [get_walk(person, view=view) for view in (0, 90) for person in range(5)]
    descriptors = np.stack([compute_descriptor(preprocess_walk(walk)) for walk in walks])
    front, side = cluster_views(compute_view_features(descriptors)).reshape(2, 5)
    assert not {*front} & {*side}


def test_centroids_are_farther_apart_than_same_view_distance():
    for seed in range(40):
        features = 0.03 * np.random.default_rng(seed).standard_t(3, (60, 3))
        centroids = compute_class_means(features, cluster_views(features))
        assert (pdist(centroids) > _MAX_SAME_VIEW_DISTANCE).all()
