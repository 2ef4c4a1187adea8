"""Replaces the clustering recipe's DBSCAN with scikit-learn's HDBSCAN.

cefl run --config examples/own_pseudo_labeler.py --config.hdbscan.min_cluster_size=3
"""

from sklearn.cluster import HDBSCAN

import cefl_jax
from cefl_jax.retrieval import features


class Hdbscan(cefl_jax.PseudoLabeler):
    min_cluster_size: int = cefl_jax.at_least(2, 4)
    """The minimum number of images in a cluster."""

    def __call__(self, embeddings, crops):
        # Without centring, the clusters would be cameras instead of people.
        centred = features.centre_by_camera(embeddings, crops.camera_numbers())
        clustering = HDBSCAN(self.min_cluster_size, cluster_selection_method="leaf", copy=True)
        return clustering.fit_predict(centred)  # -1 marks an outlier.


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, hdbscan=Hdbscan())
