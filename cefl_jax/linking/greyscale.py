"""Detects greyscale crops, as cameras give at night, and converts the others to match."""

import dataclasses
import io

import numpy as np

from cefl_jax.data import loading
from cefl_jax.data.records import Crops
from cefl_jax.linking.tracks import Mask
from reid_core import images

_MAX_GREY_CHROMA = 1.5  # RMS, in levels of 255. Compression leaves this much in greyscale video.
_CROPS_PER_TASK = 256


def detect_colour(crops: Crops) -> Mask:
    """Returns whether each of `crops` has colour."""

    def detect_batch(start: int) -> list[bool]:
        indices = range(start, min(start + _CROPS_PER_TASK, len(crops)))
        pixels = (np.asarray(loading.open_image(crops, x).convert("YCbCr")) for x in indices)
        return [np.mean((x[::2, ::2, 1:] - 128.0) ** 2) > _MAX_GREY_CHROMA**2 for x in pixels]

    batches = loading.map_with_prefetch(detect_batch, range(0, len(crops), _CROPS_PER_TASK))
    return np.array([flag for batch in batches for flag in batch], bool)


def convert_to_greyscale(crops: Crops) -> Crops:
    """Returns crops that are converted to greyscale as they are read."""

    def read_greyscale(path: str) -> bytes:
        file = io.BytesIO()
        images.decode_image(crops.read(path)).convert("L").save(file, "PNG", compress_level=0)
        return file.getvalue()

    return dataclasses.replace(crops, read=read_greyscale)
