"""Camera style transfer for positives: from CamStyle's image files, or by colour transfer."""

import functools
from pathlib import Path
from typing import Protocol

import numpy as np
from etils import epath

from cefl_jax.config import Positives
from cefl_jax.data import augment, camstyle_files, loading
from cefl_jax.data.loading import Pixels
from reid_core import files, log
from reid_core.errors import InputError

_MAX_IMAGES_PER_CAMERA = 256  # The sample size for a camera's colour statistics.


class CameraStyle(Protocol):
    """The source of one view of each training image."""

    name: str
    """The value of `positives.source` that selects it. It is stored in `run.json`."""
    digest: str
    """A checksum of its own image files; empty if it has none."""

    def load_images(self, indices: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Loads images in this style.

        Args:
            indices: `(n,)` indices into the training set.
            draws: `(n,)` uniform random numbers, which select each image's target camera.

        Returns:
            `(n, h, w, 3)` uint8 images, and the `(n, 4, 3)` affine colour transforms to apply.
        """


class OriginalStyle:
    """The images as their own camera recorded them."""

    name = "none"
    digest = ""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels

    def load_images(self, indices: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._pixels[indices], np.tile(augment.IDENTITY_COLOUR_MAP, (len(indices), 1, 1))


class ColourTransferStyle:
    """An affine RGB transform that matches another camera's colour mean and covariance."""

    name = "colour"
    digest = ""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self._cameras = pixels.crops.camera_numbers()
        statistics = []
        for camera in np.unique(self._cameras):
            indices = np.flatnonzero(self._cameras == camera)
            stride = -(-len(indices) // _MAX_IMAGES_PER_CAMERA)
            statistics.append(augment.compute_colour_statistics(pixels[indices[::stride]]))
        self._camera_count = len(statistics)
        self._get_transform = functools.cache(
            lambda source, target: augment.fit_colour_transfer(
                statistics[source], statistics[target]
            )
        )

    def load_images(self, indices: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sources = self._cameras[indices]
        offsets = 1 + (draws * (self._camera_count - 1)).astype(int)
        targets = (sources + offsets) % self._camera_count
        transforms = list(map(self._get_transform, sources.tolist(), targets.tolist()))
        return self._pixels[indices], np.stack(transforms)


class CamStyleFiles:
    """Images that CamStyle generated. An image without a generated file is loaded unchanged."""

    name = "camstyle"

    def __init__(self, pixels: Pixels, directory: epath.Path) -> None:
        self._originals = OriginalStyle(pixels)
        generated, _, self.digest, _ = loading.validate_images(
            camstyle_files.find_camstyle_images(directory, pixels.crops)
        )
        original_indices = generated.tracks.astype(int)
        order = np.argsort(original_indices, kind="stable")
        self._generated = Pixels(generated[order], pixels.size)
        self._counts = np.bincount(original_indices, minlength=len(pixels))
        self._offsets = np.cumsum(self._counts) - self._counts
        self.is_from_stargan = camstyle_files.is_recipe_output(directory)
        self.missing_count = np.count_nonzero(self._counts == 0)
        log.info(
            f"CamStyle: {len(generated):,} images, for {np.count_nonzero(self._counts):,} "
            f"of {len(pixels):,} originals."
        )

    def load_images(self, indices: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, transforms = self._originals.load_images(indices, draws)
        file_indices = self._offsets[indices] + (draws * self._counts[indices]).astype(int)
        has_file = self._counts[indices] > 0
        if has_file.any():
            images[has_file] = self._generated[file_indices[has_file]]
        return images, transforms


def select_positive_style(
    settings: Positives, pixels: Pixels, dataset_directory: Path | None, *, is_required: bool
) -> CameraStyle | None:
    """Selects the style of each image's positive view.

    Args:
        settings: The `positives` section of the config.
        pixels: The training images.
        dataset_directory: Where CamStyle's default directory is looked for.
        is_required: Whether the recipe has no other source of positives.

    Returns:
        The style, or `None` if a batch needs no second view.
    """
    if settings.source == "none":
        return OriginalStyle(pixels) if is_required else None
    if settings.source == "colour":
        return ColourTransferStyle(pixels)
    if settings.folder:
        return CamStyleFiles(pixels, files.parse_path(settings.folder))
    if dataset_directory and (dataset_directory / camstyle_files.CAMSTYLE_DIRECTORY).is_dir():
        return CamStyleFiles(
            pixels, files.parse_path(dataset_directory / camstyle_files.CAMSTYLE_DIRECTORY)
        )
    if settings.source == "camstyle":
        raise InputError(
            "positives.source is 'camstyle', but the dataset has no "
            f"{camstyle_files.CAMSTYLE_DIRECTORY}. "
            "Set positives.folder to a directory of CamStyle images."
        )
    if not is_required:
        return None
    log.info("There are no CamStyle images, so positives come from colour transfer.")
    return ColourTransferStyle(pixels)
