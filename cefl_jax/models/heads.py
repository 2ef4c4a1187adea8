"""The global embedding head, and the feature-erasing head of BFENet (Dai et al., 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cefl_jax.models.architecture import Architecture
from cefl_jax.models.backbones.resnet import BOTTLENECK_EXPANSION, build_residual_block
from cefl_jax.models.layers import BatchNorm, Block, Linear, Training
from cefl_jax.models.plugin_head import PLUGIN_SCOPE
from cefl_jax.ops.normalization import l2_normalize
from reid_core.errors import require

_MIN_GEM_INPUT = 1e-6  # GeM pooling clamps activations to this, so that the power is defined.


def unit(vectors: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """L2-normalises vectors, with a finite gradient at zero.

    Args:
        vectors: An array of shape `(..., d)`.

    Returns:
        An array of the same shape, with unit norm along the last axis.
    """
    return l2_normalize(vectors)


def sample_erasing_mask(key: Array, height: int) -> Bool[Array, "height 1 1"]:
    """Samples the horizontal band that the feature-erasing head does not see.

    Args:
        key: A PRNG key.
        height: The height of the feature maps. The band covers a third of it.

    Returns:
        A `(height, 1, 1)` keep mask, which is false on the band.
    """
    band_height = round(height / 3)
    offset = jnp.arange(height) - jax.random.randint(key, (), 0, height - band_height + 1)
    return ((offset < 0) | (offset >= band_height))[:, None, None]


def pool_globally(
    feature_maps: Float[Array, "n h w c"],
    pooling: str,
    keep_mask: Array | None = None,
    gem_power: float = 3.0,
) -> Float[Array, "n c"]:
    """Pools feature maps over both spatial axes, in float32.

    Args:
        feature_maps: The input.
        pooling: `max`, `gem` or `average`.
        keep_mask: False at the positions to erase.
        gem_power: The exponent of GeM pooling.
    """
    x = feature_maps.astype(jnp.float32)
    if pooling == "max":
        return (x if keep_mask is None else x * keep_mask).max((1, 2))
    if pooling == "gem":
        powers = jnp.maximum(x, _MIN_GEM_INPUT) ** gem_power
        return powers.mean((1, 2), where=keep_mask) ** (1 / gem_power)
    return x.mean((1, 2), where=keep_mask)


class EmbeddingHead(nn.Module):
    """Global pooling or a plug-in `Head`, an optional linear layer, and BatchNorm."""

    architecture: Architecture
    bfe: bool = False
    """Whether this is BFENet's head, which starts with a bottleneck block and uses max pooling."""

    @nn.compact
    def __call__(
        self, feature_maps: Array, training: Training | None, keep_mask: Array | None = None
    ) -> Array:
        if self.bfe:
            channels = feature_maps.shape[-1] // BOTTLENECK_EXPANSION
            block = build_residual_block(channels, bottleneck=True, name="block")
            feature_maps = block(feature_maps, training)
            x = pool_globally(feature_maps, "max", keep_mask)
        elif head := self.architecture.head_definition:
            x = feature_maps.astype(jnp.float32)
            x = Block(head, name=PLUGIN_SCOPE)(x if keep_mask is None else x * keep_mask, training)
            require(x.ndim == 2, f"A head must return (n, d) features, got the shape {x.shape}.")
        else:
            architecture = self.architecture
            x = pool_globally(feature_maps, architecture.pooling, keep_mask, architecture.gem_power)
        if self.architecture.head_width:
            x = Linear(self.architecture.head_width, name="linear")(x)
        x = BatchNorm(name="norm")(x, training)
        return nn.relu(x) if self.architecture.head_relu else x
