"""Evaluates your own gait feature under every protocol, beside the paper's method.

python launch.py --config examples/own_gait_feature.py --config.widths.profile__bands=8

For CASIA-B, add --config.data.generated_people=0 --config.data.root=data/casia-b. Across views,
also add --config.data.views=all --config.protocols=cross_view.
"""

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import Pipeline, make_pipeline

import topo_gait


class WidthProfile(TransformerMixin, BaseEstimator):
    """Describes a walk by the quantiles, over time, of the body's width in horizontal bands."""

    def __init__(self, bands=16):
        self.bands = bands

    def fit(self, walks, labels=None):
        return self

    def transform(self, walks):
        return np.stack([self.describe_walk(walk) for walk in walks])

    def describe_walk(self, walk):
        widths = topo_gait.align_walk(walk).sum(axis=2)  # (frames, rows)
        bands = [rows.mean(axis=1) for rows in np.array_split(widths, self.bands, axis=1)]
        return np.quantile(bands, [0.1, 0.5, 0.9], axis=1).ravel()


def compute_occupancy(volume):
    """A filtration: each pixel's value is the fraction of frames in which the legs cover it."""
    return volume.mean(axis=0)


def get_config():
    config = topo_gait.default_config()
    config.data.generated_people = 10
    config.methods = "paper"
    widths = Pipeline([("profile", WidthProfile()), ("lda", topo_gait.LDA(shrinkage=0.5))])
    images = make_pipeline(
        topo_gait.BarcodeTransformer(values=compute_occupancy),
        topo_gait.PersistenceImage(resolution=(10, 10)),
        topo_gait.LDA(shrinkage=0.5),
    )
    return topo_gait.plug_in(config, widths=widths, images=images)
