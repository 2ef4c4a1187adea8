"""Vision transformers: ViT (Dosovitskiy et al., 2021), DINOv2, and their re-ID variants.

The variants are TransReID's overlapping patches and jigsaw branch (He et al., 2021),
TransReID-SSL's convolutional stem (Luo et al., 2021) and PASS's part tokens (Zhu et al., 2022).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cefl_jax.models.backbone import Backbone, Size, Tensors, get_numbered_tensors
from cefl_jax.models.lazy import layers
from reid_core.settings import one_of

if TYPE_CHECKING:
    from cefl_jax.models.stage import Stage

_STEM_CHANNELS = 64  # Of each layer of the convolutional stem.
_JIGSAW_SHIFT = 5  # The token index at which the jigsaw branch's shifted sequence starts.
_JIGSAW_GROUPS = 4  # The number of groups that it splits the patches into.


class ViT(Backbone):
    """A patch embedding and four stages of transformer blocks.

    The last stage returns a feature map with one position per patch, whose mean is the `readout`.
    The field names are keys in stored models.
    """

    features: int = 384
    """The hidden dimension."""
    patch: int = 16
    """The side of a patch, in pixels."""
    layer_scale: bool = False
    """Whether each residual branch has a learnt per-channel scale, as in DINOv2."""
    epsilon: float = 1e-12
    """LayerNorm's epsilon."""
    depth: int = 12
    """The number of transformer blocks."""
    features_a_head: int = 64
    """The dimension of each attention head."""
    mlp_ratio: int = 4
    """The MLP's hidden dimension, as a multiple of `features`."""
    overlap: int = 0
    """The overlap of adjacent patches, in pixels."""
    conv_stem: bool = False
    """Whether a convolutional stem of stride 2 precedes the patch embedding."""
    part_tokens: int = 0
    """The number of PASS's part tokens, which follow the class token."""
    readout: str = one_of(
        "token_and_patches", "token", "token_and_parts", "token_plus_parts", "jigsaw"
    )
    """The class token: concatenated with the mean patch token, alone, concatenated or averaged with
    the mean part token, or concatenated with the jigsaw branch's four local features."""
    stages = 5
    he_initialised = True

    def __call__(self, stage: Stage, x: Array, training: layers.Training | None) -> Array:
        index = stage.index
        last_index = self.stages - 1
        if index == 0:
            return self._embed_patches(stage, x, training)
        first_block = (index - 1) * self.depth // last_index
        for block_index in range(first_block, index * self.depth // last_index):
            block_input = x
            x = layers.Block(self._apply_block, name=f"blocks.{block_index}")(x)
        if index < last_index:
            return x
        x = layers.LayerNorm(self.epsilon, name="norm")(x)
        class_token = x[:, :1]
        patches = x[:, 1 + self.part_tokens :]
        if self.readout == "token_and_patches":
            parts = [jnp.broadcast_to(class_token, patches.shape), patches]
        else:
            # Adding the centred patch tokens keeps the mean, and gives saliency maps and feature
            # erasing a spatial signal.
            first, *others = self._compute_readouts(x, block_input)
            parts = [first + patches - patches.mean(1, keepdims=True)]
            parts += [jnp.broadcast_to(other, patches.shape) for other in others]
        grid = self.compute_patch_grid(stage.architecture.size)
        return jnp.concatenate(parts, axis=-1).reshape(x.shape[0], *grid, -1)

    def recognise(self, tensors: Tensors) -> dict[str, Any] | None:
        patch_kernel = tensors.get("patches.weight")
        mlp_kernels = get_numbered_tensors(tensors, "blocks.{}.mlp.fc1.weight")
        has_embeddings = {"positions", "class_token"} <= tensors.keys()
        if patch_kernel is None or not mlp_kernels or not has_embeddings:
            return None
        if (len(patch_kernel), "blocks.0.scale1" in tensors) != (self.features, self.layer_scale):
            return None
        has_stem = "stem.0.weight" in tensors
        options = {
            "patch": patch_kernel.shape[-1] * (2 if has_stem else 1),
            "depth": len(mlp_kernels),
            "mlp_ratio": len(mlp_kernels[0]) // self.features,
            "conv_stem": has_stem,
            "part_tokens": tensors["class_token"].size // self.features - 1,
        }
        return {"options": options}

    def resized(self, tensors: Tensors, old: Size | None, new: Size) -> Tensors:
        """Interpolates the `(1, tokens + patches, d)` position embeddings, as transformers does."""
        positions = tensors["positions"].astype(np.float32)
        token_positions, patch_positions = np.split(positions, [1 + self.part_tokens], axis=1)
        patch_count = patch_positions.shape[1]
        old_grid = self.compute_patch_grid(old) if old else (math.isqrt(patch_count),) * 2
        if math.prod(old_grid) != patch_count:
            return tensors  # Shape validation then reports the mismatch.
        new_shape = (*self.compute_patch_grid(new), self.features)
        resized = jax.image.resize(
            patch_positions.reshape(*old_grid, -1), new_shape, "cubic-pytorch", antialias=False
        )
        patch_positions = np.reshape(resized, (1, -1, self.features))
        return tensors | {"positions": np.concatenate([token_positions, patch_positions], axis=1)}

    def compute_patch_grid(self, size: Size) -> tuple[int, int]:
        """Returns the number of patch rows and columns for an input of `size`."""
        sides = [side + side % 2 if self.conv_stem else side for side in size]
        rows, columns = ((side - self.overlap) // (self.patch - self.overlap) for side in sides)
        return rows, columns

    def _embed_patches(self, stage: Stage, x: Array, training: layers.Training | None) -> Array:
        patch_size = self.patch
        if self.conv_stem:
            x = _apply_conv_stem(x, training)
            patch_size //= 2
        stride = patch_size - self.overlap
        x = layers.Conv(self.features, patch_size, stride, bias=True, padding=0, name="patches")(x)
        patches = x.reshape(x.shape[0], -1, self.features)
        token_count = 1 + self.part_tokens
        initializer = jax.nn.initializers.normal(0.02)
        tokens = stage.param("class_token", initializer, (1, token_count, self.features))
        # Padding and adding concatenates without the batch size, which is symbolic in an export.
        sequence = jnp.pad(patches, [(0, 0), (token_count, 0), (0, 0)])
        sequence += jnp.pad(tokens, [(0, 0), (0, patches.shape[1]), (0, 0)])
        sequence += stage.param("positions", initializer, (1, *sequence.shape[1:]))
        return sequence.astype(x.dtype)

    def _apply_block(self, block: layers.Block, x: Array) -> Array:
        features = x.shape[-1]

        def apply_layer_scale(y: Array, name: str) -> Array:
            if not self.layer_scale:
                return y
            scale: Array = block.param(name, jax.nn.initializers.ones, (features,))
            return y * scale.astype(y.dtype)

        y = layers.LayerNorm(self.epsilon, name="norm1")(x)
        query, key, value = (
            layers.Linear(features, name=name)(y).reshape(*y.shape[:2], -1, self.features_a_head)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(query, key, value).reshape(y.shape)
        x += apply_layer_scale(layers.Linear(features, name="mix")(y), "scale1")
        y = layers.LayerNorm(self.epsilon, name="norm2")(x)
        y = layers.Linear(self.mlp_ratio * features, name="mlp.fc1")(y)
        y = layers.Linear(features, name="mlp.fc2")(jax.nn.gelu(y, approximate=False))
        return x + apply_layer_scale(y, "scale2")

    def _compute_readouts(self, x: Array, last_block_input: Array) -> list[Array]:
        class_token = x[:, :1]
        if self.readout == "token":
            return [class_token]
        if self.readout == "jigsaw":
            block = layers.Block(self._apply_block, name="jigsaw")
            norm = layers.LayerNorm(self.epsilon, name="jigsaw_norm")
            groups = _split_jigsaw_groups(last_block_input)
            return [class_token, *(norm(block(group)[:, :1]) / _JIGSAW_GROUPS for group in groups)]
        part_mean = x[:, 1 : 1 + self.part_tokens].mean(1, keepdims=True)
        if self.readout == "token_and_parts":
            return [class_token, part_mean]
        return [(class_token + part_mean) / 2]


def _apply_conv_stem(x: Array, training: layers.Training | None) -> Array:
    for index, size, stride in (0, 7, 2), (3, 3, 1), (6, 3, 1):
        x = layers.Conv(_STEM_CHANNELS, size, stride, name=f"stem.{index}")(x)
        norm_class = layers.BatchNorm if index == 6 else layers.InstanceBatchNorm
        x = jax.nn.relu(norm_class(name=f"stem.{index + 1}")(x, training))
    return x


def _split_jigsaw_groups(x: Array) -> list[Array]:
    """Shifts the patches, interleaves their halves, and prepends the class token to each group."""
    class_token = x[:, :1]
    patch_count = x.shape[1] - 1
    patches = jnp.concatenate([x[:, _JIGSAW_SHIFT:], x[:, 1:_JIGSAW_SHIFT]], axis=1)
    # For an odd count the first half is longer, and its last patch falls into no group.
    pair_count = patch_count // 2
    halves = [patches[:, :pair_count], patches[:, patch_count - pair_count :]]
    shuffled = jnp.concatenate(halves, axis=-1).reshape(x.shape[0], 2 * pair_count, x.shape[-1])
    group_size = patch_count // _JIGSAW_GROUPS
    return [
        jnp.concatenate([class_token, shuffled[:, start : start + group_size]], axis=1)
        for start in range(0, _JIGSAW_GROUPS * group_size, group_size)
    ]


_HALF = (0.5, 0.5, 0.5)  # The input mean and standard deviation of Google's ViTs.
VARIANTS = {
    "vit_tiny": ViT(mean=_HALF, std=_HALF, features=192),
    "vit_small": ViT(mean=_HALF, std=_HALF, features=384),
    "vit_base": ViT(mean=_HALF, std=_HALF, features=768),
    "vit_large": ViT(mean=_HALF, std=_HALF, features=1024, depth=24),
    "dinov2_small": ViT(patch=14, layer_scale=True, epsilon=1e-6),
    "dinov2_base": ViT(features=768, patch=14, layer_scale=True, epsilon=1e-6),
}
