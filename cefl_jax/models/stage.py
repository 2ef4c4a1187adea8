"""The Flax module that runs one stage of a `Backbone`."""

import flax.linen as nn
from jax import Array

from cefl_jax.models.architecture import Architecture
from cefl_jax.models.layers import Training


class Stage(nn.Module):
    """The Flax module that owns one stage's layers. `stage.param(...)` declares a parameter."""

    architecture: Architecture
    """The network's hyperparameters, such as `height`, `width` and `last_stride`."""
    index: int
    """The stage's index, from 0."""

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        return self.architecture.definition(self, x, training)
