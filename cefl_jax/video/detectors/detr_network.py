"""DETR (Carion et al., 2020): a ResNet backbone, and a transformer with one query per object."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cefl_jax.models.architecture import Architecture
from cefl_jax.models.backbone import NORM_EPSILON
from cefl_jax.models.layers import Conv, LayerNorm, Linear
from cefl_jax.models.network import Network

_POSITION_TEMPERATURE = 10_000  # The ratio of the longest to the shortest wavelength.


@dataclasses.dataclass(frozen=True)
class DetrConfig:
    """A DETR's dimensions. The defaults are those of `facebook/detr-resnet-50`."""

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    """Residual blocks in each backbone stage."""
    stem_channels: int = 64
    model_dim: int = 256
    feedforward_dim: int = 2048
    head_count: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    query_count: int = 100
    class_count: int = 91
    """Excludes the last logit, which is the "no object" class."""


class _Attention(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array) -> Array:
        model_dim = query.shape[-1]
        projections = [
            Linear(model_dim, name=f"{name}_proj")(x).reshape(*x.shape[:2], self.head_count, -1)
            for name, x in zip("qkv", (query, key, value), strict=True)
        ]
        attended = jax.nn.dot_product_attention(*projections).reshape(query.shape)
        return Linear(model_dim, name="out_proj")(attended)


class _TransformerLayer(nn.Module):
    """An encoder layer, or a decoder layer if `memory` holds the encoder's keys and values."""

    config: DetrConfig

    @nn.compact
    def __call__(
        self, x: Array, positions: Array, memory: tuple[Array, Array] | None = None
    ) -> Array:
        def add_and_normalise(residual: Array, name: str) -> Array:
            return LayerNorm(NORM_EPSILON, name=f"{name}_layer_norm")(x + residual)

        config = self.config
        attended = _Attention(config.head_count, name="self_attn")(x + positions, x + positions, x)
        x = add_and_normalise(attended, "self_attn")
        if memory is not None:
            attended = _Attention(config.head_count, name="encoder_attn")(x + positions, *memory)
            x = add_and_normalise(attended, "encoder_attn")
        hidden = nn.relu(Linear(config.feedforward_dim, name="fc1")(x))
        return add_and_normalise(Linear(config.model_dim, name="fc2")(hidden), "final")


class DetrNetwork(nn.Module):
    """The DETR network, with the parameter names of `transformers`."""

    config: DetrConfig = DetrConfig()

    @nn.compact
    def __call__(self, images: Array) -> tuple[Array, Array]:
        """Predicts a class and a box for each query.

        Args:
            images: `(n, h, w, 3)` RGB values from 0 to 255.

        Returns:
            `(n, query_count, class_count + 1)` logits, and `(n, query_count, 4)` boxes as centre x,
            centre y, width and height, in fractions of the image size.
        """
        config = self.config
        options = ("blocks", config.blocks), ("stem", config.stem_channels)
        resnet = Network(Architecture("resnet50", last_stride=2, options=options), name="backbone")
        projection = Conv(config.model_dim, bias=True, name="input_projection")
        feature_maps = projection(resnet.compute_feature_maps(images))
        positions = jnp.asarray(_compute_position_embeddings(*feature_maps.shape[1:]))
        tokens = feature_maps.reshape(len(images), -1, config.model_dim)
        for index in range(config.encoder_layers):
            tokens = _TransformerLayer(config, name=f"encoder.layers.{index}")(tokens, positions)

        # Stored like a linear layer's kernel, with the query axis last.
        shape = config.model_dim, config.query_count
        queries = self.param("query_position_embeddings.weight", nn.initializers.normal(1), shape).T
        x = jnp.zeros((len(images), *queries.shape))
        memory = tokens + positions, tokens
        for index in range(config.decoder_layers):
            x = _TransformerLayer(config, name=f"decoder.layers.{index}")(x, queries, memory)
        x = LayerNorm(NORM_EPSILON, name="decoder.layernorm")(x)

        logits = Linear(config.class_count + 1, name="class_labels_classifier")(x)
        for index in range(2):
            x = nn.relu(Linear(config.model_dim, name=f"bbox_predictor.layers.{index}")(x))
        return logits, nn.sigmoid(Linear(4, name="bbox_predictor.layers.2")(x))


def _compute_position_embeddings(height: int, width: int, channels: int) -> np.ndarray:
    """Returns `(height * width, channels)` sinusoids: the row's half, then the column's half."""
    wavelengths = _POSITION_TEMPERATURE ** np.linspace(0, 1, channels // 4, endpoint=False)

    def encode_axis(length: int) -> np.ndarray:
        angles = 2 * math.pi * np.arange(1, length + 1)[:, None] / length / wavelengths
        return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, -1)

    halves = np.broadcast_arrays(encode_axis(height)[:, None], encode_axis(width)[None])
    return np.concatenate(halves, axis=-1, dtype=np.float32).reshape(-1, channels)
