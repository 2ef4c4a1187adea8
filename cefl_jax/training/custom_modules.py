"""Validates and initialises the Flax module of `Learner(module=...)`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from cefl_jax import parallel
from cefl_jax.models.layers import Training
from cefl_jax.models.model import Model
from cefl_jax.models.network import Network
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.training.variable_packing import FlatVariables
from reid_core.errors import require
from reid_core.text import format_list

_EMBEDDING_TOLERANCE = 1e-3  # The largest accepted difference in a unit embedding's element.
_ADVICE = (
    "Clustering, evaluation and the saved model use the model's own network, so they would not use "
    "what is trained. Plug in a cefl_jax.Head or a cefl_jax.Backbone instead, or apply the added "
    "layers only if `training` is not None."
)


def check_inference_matches(module: nn.Module, model: Model, images: np.ndarray) -> None:
    """Raises `InputError` unless `module` computes the model's embeddings in inference mode.

    Args:
        module: The module that is trained in place of the model's `Network`.
        model: The initial model.
        images: `(n, h, w, 3)` uint8 images to compare the two on.
    """
    paths = flatten_dict(jax.eval_shape(module.init, jax.random.key(0), images))
    added_paths = paths.keys() - flatten_dict(model.variables).keys()
    added_names = sorted(".".join(path[1:]) for path in added_paths)
    require(
        not added_names,
        f"In inference, module uses variables that the model lacks: {format_list(added_names)}.",
        _ADVICE,
    )
    network = Network(model.architecture, getattr(module, "dtype", jnp.float32))
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(module.apply)(model.variables, images).embedding()
        expected = jax.jit(network.apply)(model.variables, images).embedding()
    require(
        actual.shape == expected.shape and np.allclose(actual, expected, atol=_EMBEDDING_TOLERANCE),
        "In inference, module computes other embeddings than the model.",
        _ADVICE,
    )


def initialize_module(module: nn.Module, images: np.ndarray, seed: int) -> FlatVariables:
    """Returns the initial variables of `module` in training mode, for `(n, h, w, 3)` images."""

    def initialize_variables(key: Array, images: Array) -> Variables:
        return dict(module.init(key, images, Training(len(images)), key))

    # Training mode uses collectives, which need the device axis.
    initialize = jax.vmap(
        initialize_variables, in_axes=None, out_axes=None, axis_name=parallel.AXIS, axis_size=1
    )
    variables: FlatVariables = flatten_dict(jax.jit(initialize)(jax.random.key(seed), images))
    return variables
