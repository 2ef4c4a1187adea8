"""The re-ID network: a backbone with one or two embedding heads."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from cefl_jax.models.architecture import Architecture
from cefl_jax.models.backbone import ERASED_HEAD, GLOBAL_HEAD, STAGE_PREFIX
from cefl_jax.models.heads import EmbeddingHead, sample_erasing_mask
from cefl_jax.models.layers import Training, get_compile_target
from cefl_jax.models.stage import Stage
from cefl_jax.ops.normalization import l2_normalize
from reid_core.errors import InputError


class Features(NamedTuple):
    """The output of each head, before L2 normalisation."""

    whole: Array
    """The global head's output, `(n, d)`."""
    erased: Array | None
    """The feature-erasing head's output, `(n, d)`; `None` for a model without that head."""

    def heads(self) -> list[Array]:
        """Returns the outputs of the one or two heads."""
        return [head for head in self if head is not None]

    def embedding(self) -> Array:
        """Returns the L2-normalised concatenation of the L2-normalised heads: `(n, heads * d)`."""
        return l2_normalize(jnp.concatenate([l2_normalize(x) for x in self.heads()], axis=-1))


class Network(nn.Module):
    """The Flax module that maps `(n, h, w, 3)` RGB images, from 0 to 255, to `Features`.

    Call it as `apply(variables, images, training, erase_key)`. In training, BatchNorm updates the
    collection `stats`, and the PRNG key `erase_key` selects the band of the feature maps that is
    erased for the feature-erasing head.
    """

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    """The dtype of the backbone's activations."""
    frozen_stages: int = 0
    """The number of leading stages that use their running BatchNorm statistics in training."""
    takes_maps: bool = False
    """Whether the input is the output of the frozen stages, and not images."""

    def setup(self) -> None:
        architecture = self.architecture
        self.stages = [
            Stage(architecture, index, name=f"{STAGE_PREFIX}{index}")
            for index in range(architecture.definition.stages)
        ]
        self.global_head = EmbeddingHead(architecture, name=GLOBAL_HEAD)
        is_bfe = architecture.erased_head == "bfe"
        self.erased_head = EmbeddingHead(architecture, bfe=is_bfe, name=ERASED_HEAD)

    def __call__(
        self, images: Array, training: Training | None = None, erase_key: Array | None = None
    ) -> Features:
        return self.apply_heads(self.compute_feature_maps(images, training), training, erase_key)

    def compute_feature_maps(self, images: Array, training: Training | None = None) -> Array:
        x = images.astype(self.dtype) if self.takes_maps else self.compute_frozen_maps(images)
        for stage in self.stages[self.frozen_stages :]:
            x = stage(x, training)
        return x

    def compute_frozen_maps(self, images: Array) -> Array:
        x = self._standardize_images(images).astype(self.dtype)
        for stage in self.stages[: self.frozen_stages]:
            x = stage(x, None)
        return x

    def apply_heads(
        self, maps: Array, training: Training | None = None, erase_key: Array | None = None
    ) -> Features:
        if maps.ndim != 4:
            raise InputError(
                f"A backbone must end in (n, h, w, c) feature maps, got the shape {maps.shape}."
            )
        whole = self.global_head(maps, training)
        if self.architecture.erased_head == "none":
            return Features(whole, None)
        keep_mask = None if erase_key is None else sample_erasing_mask(erase_key, maps.shape[1])
        return Features(whole, self.erased_head(maps, training, keep_mask))

    def _standardize_images(self, images: Array) -> Array:
        mean = self.architecture.definition.mean
        std = self.architecture.definition.std
        # A CPU vectorises over a whole image row, but not over three channels.
        row_length = 1 if get_compile_target(self).backend == "portable" else images.shape[2]
        scale, shift = np.tile([1 / (255 * np.array(std)), np.divide(mean, std)], row_length)
        rows = images.reshape(*images.shape[:2], -1, 3 * row_length).astype(jnp.float32)
        standardized: Array = rows * scale.astype(np.float32) - shift.astype(np.float32)
        return standardized.reshape(images.shape)
