"""Caches the frozen stages' activations for every training image (`train.cache_frozen`)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data.augment import apply_colour_map
from cefl_jax.data.loading import Pixels, map_image_batches
from cefl_jax.data.records import Crops
from cefl_jax.models.model import Model
from cefl_jax.models.network import Network
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.training.camera_styles import CameraStyle, OriginalStyle
from reid_core import log
from reid_core.errors import require

_STORAGE_DTYPE = np.float16  # Halves the cache's memory.
_MEAN_SAMPLE_SIZE = 256  # The maximum number of images that the mean activation is taken over.


def can_cache_activations(model: Model, image_count: int, config: Experiment) -> bool:
    """Returns whether the frozen stages' feature maps fit in `data.cache_gb`, and logs why not."""
    network = Network(model.architecture, frozen_stages=config.train.frozen_stages)
    image = np.zeros((1, *model.architecture.size, 3), np.uint8)
    apply_frozen_stages = functools.partial(network.apply, method=Network.compute_frozen_maps)
    output = jax.eval_shape(apply_frozen_stages, model.variables, image)
    value_count = image_count * (1 + config.augment.flip) * output.size
    required_gb = value_count * np.dtype(_STORAGE_DTYPE).itemsize / 2**30
    if output.ndim != 4:
        reason = "their output is not a feature map"
    elif required_gb > config.data.cache_gb:
        reason = (
            f"their activations need {required_gb:.2g} GB, "
            f"and data.cache_gb is {config.data.cache_gb:g}"
        )
    else:
        return True
    log.info(f"The frozen stages will run in every step, since {reason}.")
    return False


class ActivationCache:
    """The frozen stages' output for every image in one style, and for its horizontal flip.

    The style's target camera is drawn once per image, and is then fixed for the run.

    Attributes:
        mean_activation: `(channels,)` float32, the fill value of random erasing.
    """

    def __init__(
        self, style: CameraStyle, model: Model, image_count: int, config: Experiment
    ) -> None:
        self._network = Network(model.architecture, frozen_stages=config.train.frozen_stages)
        draws = np.random.default_rng([config.seed, 2]).random(image_count)
        column_strides = (1, -1) if config.augment.flip else (1,)
        variables = parallel.replicate(model.variables)

        def compute_block(indices: np.ndarray) -> Any:
            images, transforms = parallel.shard(style.load_images(indices, draws[indices]))
            return _apply_frozen_stages(
                self._network, column_strides, variables, images, transforms
            )

        # The shape is (images, flips, height, width, channels).
        self._activations = map_image_batches(
            compute_block, image_count, "Running the frozen stages"
        )
        require(
            all(np.isfinite(activations).all() for activations in self._activations),
            "The frozen stages' activations overflow float16.",
            "Set train.cache_frozen to false.",
        )
        sample = self._activations[:: -(-image_count // _MEAN_SAMPLE_SIZE)]
        self.mean_activation = sample.mean((0, 1, 2, 3), np.float32)

    def get_activations(self, indices: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Returns `(n, h, w, c)` activations. A uniform draw >= 0.5 selects the flipped image's."""
        flip_indices = (draws * self._activations.shape[1]).astype(int)
        activations: np.ndarray = self._activations[indices, flip_indices]
        return activations

    def compute_embeddings(self, model: Model, dtype: DTypeLike) -> np.ndarray:
        """Returns all images' `(n, d)` embeddings. `model` must have the same frozen stages."""
        network = self._network.clone(dtype=dtype, takes_maps=True)
        variables = parallel.replicate(model.variables)

        def compute_block(indices: np.ndarray) -> Any:
            activations = parallel.shard(self._activations[indices, 0])
            return _embed_activations(network, variables, activations)

        return map_image_batches(compute_block, len(self._activations), "Embedding")


class ActivationStore:
    """Holds the latest cache of original images, so that the next run of a sweep can reuse it."""

    def __init__(self) -> None:
        self._caches: dict[object, ActivationCache] = {}

    def get_or_compute(self, model: Model, pixels: Pixels, config: Experiment) -> ActivationCache:
        """Returns the held cache if it has the same inputs, and otherwise replaces it."""
        key = (
            model.architecture,
            model.fingerprint(),
            config.train.frozen_stages,
            config.augment.flip,
            tuple(pixels.crops.paths),
        )
        if key not in self._caches:
            self._caches.clear()  # Frees the old cache before the new one is allocated.
            self._caches[key] = _compute_original_cache(model, pixels, config)
        return self._caches[key]


class TrainingImages(Pixels):
    """A run's training images, with the store that caches their activations across runs."""

    def __init__(
        self, crops: Crops, size: tuple[int, int], cache_gb: float, store: ActivationStore
    ) -> None:
        super().__init__(crops, size, cache_gb)
        self.activation_store = store


def get_original_cache(model: Model, pixels: Pixels, config: Experiment) -> ActivationCache:
    """Returns the activations of the original images, from their store if possible."""
    # The store identifies images by path, which is valid only for files on disk.
    if isinstance(pixels, TrainingImages) and config.data.source == "folder":
        return pixels.activation_store.get_or_compute(model, pixels, config)
    return _compute_original_cache(model, pixels, config)


def _compute_original_cache(model: Model, pixels: Pixels, config: Experiment) -> ActivationCache:
    uncached_pixels = Pixels(pixels.crops, pixels.size)  # Each image is decoded only once.
    return ActivationCache(OriginalStyle(uncached_pixels), model, len(pixels), config)


@functools.partial(jax.pmap, axis_name=parallel.AXIS, static_broadcasted_argnums=(0, 1))
def _apply_frozen_stages(
    network: Network,
    column_strides: tuple[int, ...],
    variables: Variables,
    images: Array,
    colour_transforms: Array,
) -> Array:
    with jax.default_matmul_precision("highest"):
        images = jax.vmap(apply_colour_map)(images, colour_transforms)
        flips = jnp.stack([images[:, :, ::stride] for stride in column_strides])
        apply_network: Any = functools.partial(
            network.apply, variables, method=Network.compute_frozen_maps
        )
        activations: Array = jax.lax.map(apply_network, flips)
    return activations.swapaxes(0, 1).astype(_STORAGE_DTYPE)


@functools.partial(jax.pmap, axis_name=parallel.AXIS, static_broadcasted_argnums=0)
def _embed_activations(network: Network, variables: Variables, activations: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        features: Any = network.apply(variables, activations)
        embeddings: Array = features.embedding()
    return embeddings
