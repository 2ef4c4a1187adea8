"""A `Learner`'s input pipeline, which loads either images or cached activations."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from cefl_jax.config import Experiment
from cefl_jax.data.augment import augment, augment_feature_maps
from cefl_jax.data.loading import Pixels
from cefl_jax.embedder import Embedder
from cefl_jax.models.model import Model
from cefl_jax.training import activation_cache
from cefl_jax.training.activation_cache import ActivationCache
from cefl_jax.training.camera_styles import CameraStyle, OriginalStyle

Augmentation = Callable[[Array, Array, Array], Array]
"""Maps one PRNG key per example and a batch's second and third fields to the network's input."""


class ImageBatch(NamedTuple):
    """All views of n images."""

    indices: Int[Array | np.ndarray, " n"]
    images: UInt8[Array | np.ndarray, "n views h w 3"]
    colour_transforms: Float[Array | np.ndarray, "n views 4 3"]


class ActivationBatch(NamedTuple):
    """The frozen stages' output for all views of n images."""

    indices: Int[Array | np.ndarray, " n"]
    activations: Float[Array | np.ndarray, "n views h w c"]
    erase_values: Float[Array | np.ndarray, "n views c"]
    """What random erasing fills a position with."""


Batch = ImageBatch | ActivationBatch


class InputPipeline(Protocol):
    """Loads batches on the host, and augments them inside the training step."""

    augmentation: Augmentation

    def prepare_inputs(self) -> None:
        """Does any one-off computation. Call it before loader threads call `load_batch`."""

    def load_batch(self, indices: np.ndarray, draws: np.ndarray) -> Batch:
        """Loads all views of the images at `indices`, given one uniform draw per image."""

    def compute_embeddings(self, model: Model, dtype: DTypeLike) -> np.ndarray:
        """Returns the `(n, d)` embeddings of all training images, without augmentation."""


class ImagePipeline:
    """Loads images, so that every step runs the whole network."""

    def __init__(
        self, pixels: Pixels, styles: Sequence[CameraStyle], augmentation: Augmentation
    ) -> None:
        self._pixels = pixels
        self._styles = styles
        self.augmentation = augmentation

    def prepare_inputs(self) -> None:
        pass

    def load_batch(self, indices: np.ndarray, draws: np.ndarray) -> ImageBatch:
        views = [style.load_images(indices, draws) for style in self._styles]
        images, transforms = zip(*views, strict=True)
        return ImageBatch(indices, np.stack(images, axis=1), np.stack(transforms, axis=1))

    def compute_embeddings(self, model: Model, dtype: DTypeLike) -> np.ndarray:
        return Embedder(model, dtype).embed_pixels(self._pixels)


class ActivationPipeline:
    """Loads cached activations. They are computed on first use, so a finished run computes none."""

    def __init__(
        self, pixels: Pixels, styles: Sequence[CameraStyle], model: Model, config: Experiment
    ) -> None:
        self._pixels = pixels
        self._styles = styles
        self._model = model
        self._config = config
        self.augmentation: Augmentation = functools.partial(
            augment_feature_maps, settings=config.augment
        )

    def prepare_inputs(self) -> None:
        _ = self.view_caches

    def load_batch(self, indices: np.ndarray, draws: np.ndarray) -> ActivationBatch:
        # Each view uses the next binary digit of the draw, so that views are flipped independently.
        activations = [
            cache.get_activations(indices, draws * 2**view % 1)
            for view, cache in enumerate(self.view_caches)
        ]
        means = np.stack([cache.mean_activation for cache in self.view_caches])
        erase_values = np.tile(means, (len(indices), 1, 1))
        return ActivationBatch(indices, np.stack(activations, axis=1), erase_values)

    def compute_embeddings(self, model: Model, dtype: DTypeLike) -> np.ndarray:
        return self._original_cache.compute_embeddings(model, dtype)

    @functools.cached_property
    def view_caches(self) -> list[ActivationCache]:
        """One cache per view. All views in the original style share one."""
        return [
            self._original_cache
            if isinstance(style, OriginalStyle)
            else ActivationCache(style, self._model, len(self._pixels), self._config)
            for style in self._styles
        ]

    @functools.cached_property
    def _original_cache(self) -> ActivationCache:
        return activation_cache.get_original_cache(self._model, self._pixels, self._config)


def build_input_pipeline(
    model: Model,
    pixels: Pixels,
    styles: Sequence[CameraStyle],
    config: Experiment,
    *,
    has_custom_module: bool,
    augmentation: Augmentation | None,
) -> InputPipeline:
    """Decides between images and cached activations.

    Args:
        model: The initial model.
        pixels: The training images.
        styles: The style of each view.
        config: The run's settings.
        has_custom_module: Whether a user's Flax module is trained. It takes images.
        augmentation: A user's augmentation, if any. It takes images.

    Returns:
        An `ActivationPipeline` if `train.cache_frozen` is set, the activations fit in memory and
        nothing needs images. Otherwise an `ImagePipeline`.
    """
    needs_images = has_custom_module or augmentation is not None
    if config.train.cache_frozen and config.train.frozen_stages and not needs_images:
        cache_count = 1 + sum(not isinstance(style, OriginalStyle) for style in styles)
        if activation_cache.can_cache_activations(model, cache_count * len(pixels), config):
            return ActivationPipeline(pixels, styles, model, config)
    default_augmentation = functools.partial(augment, settings=config.augment)
    return ImagePipeline(pixels, styles, augmentation or default_augmentation)
