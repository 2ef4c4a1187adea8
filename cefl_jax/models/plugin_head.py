"""The base class of plug-in heads, which replace a network's global pooling."""

from typing import TYPE_CHECKING

from jax import Array

from reid_core.settings import Settings

if TYPE_CHECKING:
    import flax.linen as nn

    from cefl_jax.models.layers import Training

PLUGIN_SCOPE = "plugin"  # The Flax name of a head's layers. It is stored in model files.


class Head(Settings):
    """Maps feature maps to one vector per image. A subclass's settings are stored with each model.

    The network applies BatchNorm to its output, after a linear layer in the recipe `pretrain`.
    """

    def __call__(self, module: "nn.Module", maps: Array, training: "Training | None") -> Array:
        """Applies the head. Create layers inline, as in a compact Flax module.

        Args:
            module: The enclosing Flax module. `module.param(...)` declares a parameter.
            maps: The backbone's `(n, h, w, c)` output, in float32.
            training: `None` in inference. Pass it to `BatchNorm`.

        Returns:
            `(n, d)` features.
        """
        raise NotImplementedError
