"""Saliency feature_maps, which show the regions of an image that make it similar to a query."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cefl_jax.embedder import Embedder, embed_feature_maps
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.calibration import Calibration
from cefl_jax.models.network import Network
from cefl_jax.models.tensor_conversion import Variables


def compute_saliency_map(
    embedder: Embedder, image: np.ndarray, query_embedding: np.ndarray
) -> np.ndarray:
    """Returns how much each location of an image contributes to its similarity to a query.

    This is gradient times activation on the last feature map, as in HiResCAM (Draelos and Carin,
    2020).

    Args:
        embedder: The model.
        image: `(height, width, 3)` uint8, at the model's input size.
        query_embedding: `(embedding_dim,)`.

    Returns:
        `(map_height, map_width)`, scaled to the range from 0 to 1.
    """
    model = embedder.model
    saliency = np.asarray(
        _compute_contributions(
            model.architecture, model.variables, model.calibration, image, query_embedding
        )
    )
    return np.asarray((saliency - saliency.min()) / max(np.ptp(saliency), 1e-12))


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")  # type: ignore[untyped-decorator]
def _compute_contributions(
    architecture: Architecture,
    variables: Variables,
    calibration: Calibration | None,
    image: Array,
    query_embedding: Array,
) -> Array:
    feature_maps = Network(architecture).apply(
        variables, image[None], method=Network.compute_feature_maps
    )
    assert isinstance(feature_maps, Array)

    def compute_similarity(feature_maps: Array) -> Array:
        return (
            embed_feature_maps(architecture, variables, calibration, feature_maps, None)[0]
            @ query_embedding
        )

    gradients: Array = jax.grad(compute_similarity)(feature_maps)
    return jnp.sum(gradients * feature_maps, axis=-1)[0]
