"""StarGAN (Choi et al., 2018): one generator for all cameras, and its WGAN critic.

Both take `(n, h, w, 3)` images with values from -1 to 1. Flax names the layers by class and order
of creation (`Conv_0`), and checkpoints store those names, so the order must not change.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cefl_jax.models.layers import Conv, InstanceNorm

_MAX_CRITIC_LAYERS = 6  # Stride-2 convolutions; small images have fewer.


class Generator(nn.Module):
    """Two downsampling layers, residual blocks, and two upsampling layers.

    It predicts a residual whose gain is initialised to zero. Training therefore starts from the
    identity mapping, which preserves each person's appearance.
    """

    channels: int
    """The channel count of the first layer."""
    blocks: int
    """The number of residual blocks."""

    @nn.compact
    def __call__(
        self, images: Float[Array, "n h w 3"], cameras: Float[Array, "n cameras"]
    ) -> Float[Array, "n h w 3"]:
        """Translates `images` to the style of the one-hot target `cameras`."""

        def apply_layer(x: Array, features: int, size: int = 3, stride: int = 1) -> Array:
            # The camera's embedding is added after InstanceNorm, which would remove a constant.
            normalised = InstanceNorm()(Conv(features, size, stride)(x))
            return normalised + nn.Dense(features, dtype=x.dtype)(cameras)[:, None, None]

        x = nn.relu(apply_layer(images, self.channels, 7))
        for factor in 2, 4:
            x = nn.relu(apply_layer(x, factor * self.channels, stride=2))
        for _ in range(self.blocks):
            x += apply_layer(nn.relu(apply_layer(x, x.shape[-1])), x.shape[-1])
        for factor in 2, 1:
            upsampled = x.repeat(2, axis=1).repeat(2, axis=2)
            x = nn.relu(apply_layer(upsampled, factor * self.channels))
        gain: Array = self.param("gain", nn.initializers.zeros, (3,)).astype(x.dtype)
        return images + gain * Conv(3, 3, bias=True)(x)


class Critic(nn.Module):
    """A PatchGAN critic with an auxiliary camera classifier."""

    channels: int
    """The channel count of the first layer. Each later layer doubles it."""
    cameras: int
    """The number of cameras."""

    @nn.compact
    def __call__(
        self, images: Float[Array, "n h w 3"]
    ) -> tuple[Float[Array, " n"], Float[Array, "n cameras"]]:
        """Returns each image's critic score, which is higher for real ones, and camera logits."""
        x = images
        for depth in range(min(_MAX_CRITIC_LAYERS, min(images.shape[1:3]).bit_length() - 2)):
            x = jax.nn.leaky_relu(Conv(self.channels << depth, 4, 2, bias=True, padding=1)(x))
        scores = Conv(1, 3)(x).astype(jnp.float32).mean((1, 2, 3))
        return scores, nn.Dense(self.cameras)(x.reshape(len(x), -1))
