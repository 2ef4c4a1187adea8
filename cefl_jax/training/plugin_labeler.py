"""The base class of plug-in pseudo-labelers, which replace the clustering recipe's DBSCAN."""

import numpy as np

from cefl_jax import parallel
from cefl_jax.data.records import Crops
from reid_core.errors import require
from reid_core.settings import Settings


class PseudoLabeler(Settings):
    """Groups the training images into estimated identities, before each epoch."""

    def __call__(self, embeddings: np.ndarray, crops: Crops) -> np.ndarray:
        """Assigns pseudo-labels, on the host.

        Args:
            embeddings: `(n, d)` L2-normalised embeddings of the unaugmented training images.
            crops: The n images, with their cameras and tracks, and without identities.

        Returns:
            `(n,)` integers, equal within a cluster. A negative one marks an outlier.
        """
        raise NotImplementedError


def apply_labeler(labeler: PseudoLabeler, embeddings: np.ndarray, crops: Crops) -> np.ndarray:
    """Returns the lead host's `(n,)` labels, numbered from 0 without gaps; -1 for outliers."""
    labels = np.asarray(labeler(embeddings, crops.unlabelled()))
    require(
        labels.shape == (len(crops),) and np.issubdtype(labels.dtype, np.integer),
        f"{type(labeler).__name__} must return integers of shape ({len(crops)},), got "
        f"{labels.dtype} of shape {labels.shape}.",
    )
    renumbered = np.full(len(labels), -1, np.int32)
    renumbered[labels >= 0] = np.unique(labels[labels >= 0], return_inverse=True)[1]
    return parallel.from_lead_host(renumbered)
