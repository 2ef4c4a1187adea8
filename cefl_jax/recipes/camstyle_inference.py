"""Applies a trained CamStyle generator to a dataset, to evaluate it and to write its images."""

import io
from collections.abc import Callable, Iterator

import jax
import numpy as np
from etils import epath
from jaxtyping import Array, PyTree
from PIL import Image

from cefl_jax import parallel
from cefl_jax.data import camstyle_files
from cefl_jax.data.loading import Pixels, map_with_prefetch
from cefl_jax.embedder import Embedder
from cefl_jax.models.model import Model
from cefl_jax.recipes.instant import fit_camera_classifier
from cefl_jax.reports.rendering import Cell, encode_thumbnail
from cefl_jax.retrieval.features import compute_camera_means
from cefl_jax.retrieval.neighbours import top_k
from reid_core import files, log

_EVALUATION_IMAGE_COUNT = 3600  # The generated images that are evaluated, over all cameras.
_MAX_REPORT_ROWS = 8  # The originals that the report shows.
_CPU_BATCH_SIZE = 8  # Images per CPU device in one generator call.
_ACCELERATOR_BATCH_SIZE = 128  # The same for a GPU or TPU.
_JPEG_QUALITY = 95  # From 0 to 100.
_STRIPE_COUNT = 4  # Horizontal stripes per image, for the style features.


class StyleTransfer:
    """Transfers a dataset's images to each of its cameras' styles, on all hosts and devices.

    Args:
        pixels: The original images.
        generate: Maps the weights, uint8 images and one target camera index each to uint8 images.
        weights: The generator's weights.
    """

    def __init__(
        self, pixels: Pixels, generate: Callable[[PyTree, Array, Array], Array], weights: PyTree
    ) -> None:
        self._pixels = pixels
        self._cameras = pixels.crops.camera_numbers()
        self._camera_names = pixels.crops.camera_names()
        self._generate = parallel.pmap(jax.default_matmul_precision("highest")(generate))
        self._weights = parallel.replicate(weights)

    def evaluate_sample(self, reid_model: Model) -> tuple[dict[str, float], list[list[Cell]]]:
        """Returns `measure_quality` of an evenly spaced sample, and image rows for the report."""
        camera_count = len(self._camera_names)
        sample_size = _EVALUATION_IMAGE_COUNT // camera_count
        indices = np.unique(np.linspace(0, len(self._pixels) - 1, sample_size).astype(int))
        target_cameras = np.tile(np.arange(camera_count), len(indices))
        blocks = self._generate_blocks(indices.repeat(camera_count), target_cameras)
        padded = parallel.gather_from_hosts(np.concatenate([images for _, images in blocks]))
        generated = padded[: len(target_cameras)].reshape(-1, camera_count, *padded.shape[1:])
        originals = self._pixels[indices]
        report_rows = []
        for row in range(0, len(indices), -(-len(indices) // _MAX_REPORT_ROWS)):
            source_name = self._pixels.crops.cameras[indices[row]]
            captions = (f"as {name}" for name in self._camera_names)
            original_cell = _build_cell(originals[row], f"from {source_name}", "query")
            report_rows.append([original_cell, *map(_build_cell, generated[row], captions)])
        quality = measure_quality(
            Embedder(reid_model), originals, generated, self._cameras[indices]
        )
        return quality, report_rows

    def write_images(self, directory: epath.Path) -> None:
        """Writes every image in each other camera's style, as JPEG."""
        files.make_private_directory(directory)
        get_filename = camstyle_files.build_file_namer(self._pixels.crops)
        indices, cameras = np.nonzero(self._cameras[:, None] != np.arange(len(self._camera_names)))
        for positions, images in self._generate_blocks(indices, cameras):
            for position, image in zip(positions, images, strict=True):
                # Blocks are padded with the last pair, which only one host may write.
                if position < len(indices) - 1 or parallel.is_last_host():
                    buffer = io.BytesIO()
                    Image.fromarray(image).save(buffer, "JPEG", quality=_JPEG_QUALITY)
                    # No fsync is needed: an interrupted run writes all files again.
                    path = directory / get_filename(indices[position], cameras[position])
                    path.write_bytes(buffer.getvalue())
        parallel.wait_for_hosts("images written")

    def _generate_blocks(
        self, indices: np.ndarray, cameras: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields this host's blocks of (index, camera) pairs: their positions, and their images."""

        def load_block(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return parallel.shard((self._pixels[indices[positions]], cameras[positions]))

        batch_size = _CPU_BATCH_SIZE if parallel.is_cpu_backend() else _ACCELERATOR_BATCH_SIZE
        block_size = batch_size * parallel.get_local_device_count()
        blocks = parallel.get_host_index_blocks(len(indices), block_size)
        loaded_blocks = zip(blocks, map_with_prefetch(load_block, blocks), strict=True)
        for positions, batch in log.track_progress(
            loaded_blocks, len(blocks), "Transferring styles"
        ):
            yield positions, parallel.unshard(self._generate(self._weights, *batch))


def measure_quality(
    embedder: Embedder, originals: np.ndarray, generated: np.ndarray, cameras: np.ndarray
) -> dict[str, float]:
    """Measures whether style transfer preserves identity and reaches the target style.

    Args:
        embedder: A re-ID model.
        originals: `(n, h, w, 3)` images.
        generated: `(n, cameras, h, w, 3)` the same images in every camera's style.
        cameras: `(n,)` camera index of each original.

    Returns:
        Three fractions of the images that were transferred to another camera. `identity_kept`: the
        nearest original by embedding is their own. `style_reached`: a camera classifier that is
        fitted to the originals predicts the target camera. `style_before`: the same for the
        unchanged originals, as a baseline.
    """
    indices, target_cameras = np.nonzero(cameras[:, None] != np.arange(generated.shape[1]))
    fakes = generated[indices, target_cameras]
    nearest_originals = top_k(embedder.embed(fakes), embedder.embed(originals), 1).indices[:, 0]
    real_features = _compute_style_features(originals)
    sampled_cameras, classes = np.unique(cameras, return_inverse=True)
    class_means = compute_camera_means(real_features, classes, prior=0)
    weights, bias = fit_camera_classifier(real_features, classes, class_means)

    def compute_target_accuracy(features: np.ndarray) -> float:
        predicted_cameras = sampled_cameras[(features @ weights + bias).argmax(1)]
        return float((predicted_cameras == target_cameras).mean())

    return {
        "identity_kept": float((nearest_originals == indices).mean()),
        "style_reached": compute_target_accuracy(_compute_style_features(fakes)),
        "style_before": compute_target_accuracy(real_features[indices]),
    }


def _compute_style_features(images: np.ndarray) -> np.ndarray:
    """Returns each stripe's mean colour, contrast and sharpness, which differ between cameras."""
    features = []
    for image in images.reshape(len(images), _STRIPE_COUNT, -1, *images.shape[2:]):
        stripes = image.astype(np.float32)
        gradients = np.abs(np.diff(stripes, axis=2))
        features.append([stripes.mean((1, 2)), stripes.std((1, 2)), 4 * gradients.mean((1, 2))])
    return np.reshape(features, (len(images), -1))


def _build_cell(image: np.ndarray, caption: str, css_class: str = "") -> Cell:
    return Cell(encode_thumbnail(Image.fromarray(image)), caption, css_class, caption)
