"""Computes L2-normalised appearance embeddings of images."""

import functools
import importlib.util
import os
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree
from PIL import Image

from cefl_jax import parallel
from cefl_jax.data.discovery import crop_sources
from cefl_jax.data.feature_files import Embedded
from cefl_jax.data.loading import (
    CPU_BATCH_SIZE,
    UNREADABLE,
    Pixels,
    ValidatingPixels,
    map_image_batches,
    map_image_batches_on_cores,
    validate_images,
)
from cefl_jax.data.records import Crops, Record
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.calibration import Calibration, apply_calibration, apply_calibration_batched
from cefl_jax.models.lazy import layers, network
from cefl_jax.models.model import Model
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.ops.compile_target import ONNXRUNTIME, CompileTarget
from cefl_jax.weights.model_loading import read_model
from reid_core import images as image_files
from reid_core.dependencies import import_onnxruntime
from reid_core.errors import InputError

Images = Sequence[str | os.PathLike[str]] | Sequence[np.ndarray] | np.ndarray


def compute_embeddings(
    architecture: Architecture,
    variables: Variables,
    calibration: Calibration | None,
    images: Array,
    cameras: Int[Array, " n"] | None,
    dtype: DTypeLike = np.float32,
    target: CompileTarget | None = None,
) -> Float[Array, "n d"]:
    """Returns the L2-normalised embeddings of a batch: the complete inference function.

    Args:
        architecture: The network's hyperparameters.
        variables: The network's variables.
        calibration: The model's calibration, if it has one.
        images: `(n, height, width, 3)` RGB values from 0 to 255, at the model's input size.
        cameras: Indices into the calibration's cameras; `None` to predict them.
        dtype: The dtype of the backbone's activations.
        target: The compile target; `None` for that of JAX's default backend.
    """
    with jax.default_matmul_precision("highest"):
        module = layers.bind_module(network.Network(architecture, dtype), variables, target)
        maps = module.compute_feature_maps(images)
        return embed_feature_maps(architecture, variables, calibration, maps, cameras, target)


def embed_feature_maps(
    architecture: Architecture,
    variables: Variables,
    calibration: Calibration | None,
    maps: Float[Array, "n h w c"],
    cameras: Int[Array, " n"] | None,
    target: CompileTarget | None = None,
) -> Float[Array, "n d"]:
    """Equals `compute_embeddings`, from the backbone's feature `maps` in place of images."""
    module = layers.bind_module(network.Network(architecture), variables, target)
    embeddings = module.apply_heads(maps).embedding()
    return apply_calibration(calibration, embeddings, cameras) if calibration else embeddings


@functools.cache  # Embedders of one architecture then share their compiled functions.
def _build_pmapped_inference(architecture: Architecture, dtype: DTypeLike) -> Callable[..., Array]:
    return parallel.pmap(functools.partial(compute_embeddings, architecture, dtype=dtype))


def _is_faster_in_onnxruntime(architecture: Architecture) -> bool:
    """onnxruntime is optional, and has no wheel for Python 3.15."""
    return (
        not architecture.has_plugins
        and architecture.definition.prefers_onnxruntime()
        and parallel.is_cpu_backend()
        and all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    )


@functools.cache  # Models of one architecture then share the trace.
def _build_onnx_translator(architecture: Architecture) -> Callable[[Variables], bytes]:
    from cefl_jax.onnx_translation.jaxpr_to_onnx import to_onnx_from_pixels

    @jax.jit
    def embed_images(variables: Variables, images: Array) -> Array:
        return compute_embeddings(architecture, variables, None, images, None, target=ONNXRUNTIME)

    shape = (*jax.export.symbolic_shape("batch"), *architecture.size, 3)
    example = jax.ShapeDtypeStruct(shape, np.uint8)

    def translate_network(variables: Variables) -> bytes:
        graph = to_onnx_from_pixels(functools.partial(embed_images, variables), example)
        return bytes(graph.SerializeToString())

    return translate_network


def _load_into_onnxruntime(
    model: Model, cache: ExecutableCache | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a single-threaded, thread-safe function from a batch to uncalibrated embeddings."""

    def translate_model() -> bytes:
        return _build_onnx_translator(model.architecture)(model.variables)

    if cache:
        name = f"ONNX graph of {model.architecture} with {model.fingerprint()}"
        graph = cache.get_or_compute(name, translate_model, bytes, bytes)
    else:
        graph = translate_model()
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # One batch per core is faster, and overlaps the decoding.
    # With static shapes, it fuses each residual addition into a convolution.
    options.add_free_dimension_override_by_name("batch", CPU_BATCH_SIZE)
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


class Embedder:
    """A model that is compiled for inference. `size` is its input's `(height, width)`."""

    def __init__(
        self,
        model: Model,
        dtype: DTypeLike = np.float32,
        *,
        cache: ExecutableCache | None = None,
        allow_onnxruntime: bool = True,
    ) -> None:
        """Wraps a model. It is compiled when the first image is embedded.

        Args:
            model: The model, which stays available as the attribute `model`.
            dtype: The dtype of the activations. Only float32 gives the same embeddings on every
                device.
            cache: The command line's cache of compiled networks.
            allow_onnxruntime: Whether a CPU runs OSNet and ResNet-50 to 152 in onnxruntime, if that
                is installed. It is faster, and the embeddings differ only by float32 rounding.
        """
        self.model = model
        self.size = model.architecture.size
        self._dtype = np.dtype(dtype)
        self._cache = cache
        self._inference: Callable[..., Array] | None = None
        self._uses_onnxruntime = (
            allow_onnxruntime
            and self._dtype == np.float32
            and _is_faster_in_onnxruntime(model.architecture)
        )
        if not self._uses_onnxruntime:
            self._weights = parallel.replicate((model.variables, model.calibration))

    def embed(
        self, images: Images, cameras: Sequence[object] | np.ndarray | None = None
    ) -> np.ndarray:
        """Computes the embeddings of images.

        Args:
            images: `n` file paths, or `n` uint8 RGB arrays of any size.
            cameras: `n` camera names. Only a calibrated model uses them, and it predicts the
                camera where a name is absent or unknown.

        Returns:
            L2-normalised float32 embeddings, `(n, d)`.

        >>> embedder = Embedder(Model.random(Architecture("resnet_tiny", 64, 32)))
        >>> embeddings = embedder.embed(np.full((2, 100, 40, 3), 200, np.uint8))
        >>> embeddings.shape, round(float(embeddings[0] @ embeddings[1]), 3)
        ((2, 128), 1.0)
        """
        if isinstance(images, str | os.PathLike):
            raise InputError(f"images must be a list of images, got the path {images}. Use [path].")
        if cameras is not None and len(cameras) != len(images):
            raise InputError(
                f"cameras must have one name per image, got {len(images)} images but "
                f"{len(cameras)} cameras."
            )
        names = [""] * len(images) if cameras is None else [str(camera) for camera in cameras]
        if all(isinstance(image, str | os.PathLike) for image in images):
            return self.embed_crops(Crops.of(map(Record, map(str, images), names)))
        return self._embed_batches(
            lambda indices: np.stack([self._resize_image(images[i]) for i in indices]), names
        )

    def find_crops(
        self, images: crop_sources.Sources, pattern: str = "", known_cameras: Collection[str] = ()
    ) -> Crops:
        """Discovers images, and infers their cameras and tracks from the directory layout.

        An ambiguous layout raises `InputError`, which suggests a `pattern`. Embeddings help to
        resolve it only if the model was trained for re-ID: with ImageNet or random weights, all
        people in one camera are similar.

        Args:
            images: Image files, directories and CSV manifests.
            pattern: The layout of the paths, if it should not be inferred.
            known_cameras: Camera names that are already in use, such as an index's.

        Returns:
            The images, with their cameras and tracks.
        """
        embed = self.embed if self.model.is_reid_trained else None
        return crop_sources.find_crops(images, pattern, embed, known_cameras)

    def embed_readable(self, crops: Crops, if_any_fail: str = "") -> tuple[Embedded, int]:
        """Embeds the readable crops, without camera IDs.

        Args:
            crops: The images.
            if_any_fail: If not empty, an unreadable image raises `InputError` with this message.

        Returns:
            The readable crops with their `(n, d)` embeddings, and the number of unreadable crops.
        """
        if if_any_fail and validate_images(crops).skipped:  # Fails before the slow inference.
            raise InputError(if_any_fail)
        embeddings, checksums = self.embed_checked(crops)
        readable = checksums != UNREADABLE
        if if_any_fail and not readable.all():
            raise InputError(if_any_fail)
        if not readable.any():
            raise InputError("None of the images can be read.")
        fingerprint = self.model.fingerprint()
        embedded = Embedded(embeddings[readable], crops[readable], fingerprint, checksums[readable])
        return embedded, int((~readable).sum())

    def embed_checked(self, crops: Crops) -> tuple[np.ndarray, np.ndarray]:
        """Embeds crops without camera IDs, and tolerates unreadable images.

        Args:
            crops: `n` images.

        Returns:
            `(n, d)` embeddings, and `(n,)` file checksums, which are -1 for unreadable images.
        """
        pixels = ValidatingPixels(crops, self.size)
        return self._embed_batches(pixels.__getitem__, [""] * len(crops)), pixels.gather_checksums()

    def embed_crops(self, crops: Crops) -> np.ndarray:
        """Returns the `(n, d)` embeddings of `crops`. A calibrated model uses their camera IDs."""
        return self.embed_pixels(Pixels(crops, self.size))

    def embed_pixels(self, pixels: Pixels) -> np.ndarray:
        """Equals `embed_crops(pixels.crops)`, and reuses the images that `pixels` has decoded."""
        return self._embed_batches(pixels.__getitem__, pixels.crops.cameras.tolist())

    def _resize_image(self, image: object) -> np.ndarray:
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
            raise InputError(
                "images must be paths, or uint8 RGB arrays of shape (n, height, width, 3); "
                f"one image is {array.dtype} with shape {array.shape}."
            )
        if array.shape[:2] == self.size:
            return array
        return image_files.resize_image(Image.fromarray(array), self.size)

    def _compile_inference(self, arguments: tuple[PyTree, ...]) -> Callable[..., Array]:
        architecture = self.model.architecture
        function = _build_pmapped_inference(architecture, self._dtype)
        if self._cache is None or architecture.has_plugins:
            return function
        return self._cache.load_or_compile(f"{architecture} in {self._dtype}", function, *arguments)

    @functools.cached_property
    def _run_onnx_graph(self) -> Callable[[np.ndarray], np.ndarray]:
        return _load_into_onnxruntime(self.model, self._cache)

    def _embed_with_onnxruntime(
        self, load_images: Callable[[np.ndarray], np.ndarray], camera_indices: np.ndarray
    ) -> np.ndarray:
        run_graph = self._run_onnx_graph
        calibration = jax.device_put(self.model.calibration)

        def embed_batch(indices: np.ndarray) -> np.ndarray:
            embeddings = run_graph(load_images(indices))
            if not calibration:
                return embeddings
            return apply_calibration_batched(calibration, embeddings, camera_indices[indices])

        return map_image_batches_on_cores(embed_batch, len(camera_indices), "Embedding")

    def _embed_batches(
        self, load_images: Callable[[np.ndarray], np.ndarray], cameras: list[str]
    ) -> np.ndarray:
        if not cameras:
            return np.empty((0, self.model.width), np.float32)
        camera_indices = self.model.camera_numbers(cameras)
        if self._uses_onnxruntime:
            return self._embed_with_onnxruntime(load_images, camera_indices)

        def embed_batch(indices: np.ndarray) -> Array:
            batch = parallel.shard((load_images(indices), camera_indices[indices]))
            arguments = (*self._weights, *batch)
            self._inference = self._inference or self._compile_inference(arguments)
            return self._inference(*arguments)

        return map_image_batches(embed_batch, len(cameras), "Embedding")


def load(model: str | os.PathLike[str], *, cache: ExecutableCache | None = None) -> Embedder:
    """Loads a model for inference.

    Args:
        model: A model directory, a weights file, a short name such as `osnet_x0_25_msmt17`, or a
            Hugging Face name.
        cache: The command line's cache of compiled networks.

    Returns:
        An `Embedder` of the model.

    >>> Model.random(Architecture("resnet_tiny", 64, 32)).save("model")
    >>> load("model").size
    (64, 32)
    """
    return Embedder(read_model(model, cache=cache), cache=cache)
