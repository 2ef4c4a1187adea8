"""Validates, decodes and prefetches images while the device computes."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, UInt8
from PIL import Image

from cefl_jax import parallel
from cefl_jax.data.crop_identity import compute_checksum as compute_checksum
from cefl_jax.data.records import Crops
from reid_core import images, log, threads
from reid_core.errors import InputError
from reid_core.images import Size

UNREADABLE = -1  # The checksum of a file that cannot be read or decoded.
# A fixed batch size needs one compilation, and makes an image's result independent of the others.
CPU_BATCH_SIZE = 8  # Images per device or thread. A small batch stays in the CPU cache.
_ACCELERATOR_BATCH_SIZE = 128  # Images per device.
_VALIDATION_BATCH_SIZE = 256  # Images per thread task.
_MAX_PREFETCH_THREADS = 8


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yields `map(function, items)`, computed a few items ahead on a thread pool."""
    worker_count = min(2 * threads.count_usable_cores(), _MAX_PREFETCH_THREADS)
    with ThreadPoolExecutor(worker_count) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_image_batches(
    compute_batch: Callable[[Int[np.ndarray, " b"]], Array], image_count: int, description: str
) -> np.ndarray:
    """Maps a function over all images in fixed-size batches, sharded over hosts and devices.

    Args:
        compute_batch: Takes image indices, and returns the output of a `parallel.pmap` function.
        image_count: The number of images, at least 1.
        description: The label of the progress bar.

    Returns:
        The outputs, of shape `(image_count, ...)`, on every host.
    """
    batch_size = CPU_BATCH_SIZE if parallel.is_cpu_backend() else _ACCELERATOR_BATCH_SIZE
    batches = parallel.get_host_index_blocks(
        image_count, batch_size * parallel.get_local_device_count()
    )
    # The first batch compiles. Later batches overlap, including their decoding.
    outputs = itertools.chain(
        map(compute_batch, batches[:1]), map_with_prefetch(compute_batch, batches[1:])
    )
    return _gather_outputs(map(parallel.unshard, outputs), batches, description)[:image_count]


def map_image_batches_on_cores(
    compute_batch: Callable[[Int[np.ndarray, " b"]], np.ndarray], image_count: int, description: str
) -> np.ndarray:
    """Like `map_image_batches`, for a single-threaded function that returns `(b, ...)` NumPy."""
    batches = parallel.get_host_index_blocks(image_count, CPU_BATCH_SIZE)
    outputs = threads.map_in_threads(compute_batch, batches)
    return _gather_outputs(outputs, batches, description)[:image_count]


def _gather_outputs(
    outputs: Iterable[np.ndarray], batches: Int[np.ndarray, "batches b"], description: str
) -> np.ndarray:
    for batch_index, output in enumerate(log.track_progress(outputs, len(batches), description)):
        if batch_index == 0:
            results = np.empty((len(batches), *output.shape), output.dtype)
        results[batch_index] = output
    return parallel.gather_from_hosts(results.reshape(batches.size, *results.shape[2:]))


def open_image(crops: Crops, index: int) -> Image.Image:
    """Returns crop `index` as an RGB image, with its EXIF orientation applied."""
    return _read_image(crops, index)[1]


def _read_image(crops: Crops, index: int) -> tuple[bytes, Image.Image]:
    path = crops.paths[index]
    try:
        content = crops.read(path)
        return content, images.decode_image(content)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


class ValidatedCrops(NamedTuple):
    """The result of decoding every image once."""

    crops: Crops
    """The readable crops."""
    skipped: list[str]
    """The paths of the unreadable crops."""
    digest: str
    """A hash of each image's content, camera, identity and track, but not of its path."""
    checksums: Int[np.ndarray, " n"]
    """The checksum of each readable file."""


class _TolerantReader:
    """Reads images, and logs one warning for each unreadable image."""

    def __init__(self, crops: Crops) -> None:
        self._crops = crops
        self._reported_indices: set[int] = set()

    def read_image(self, index: int) -> tuple[int, Image.Image | None]:
        """Returns the checksum and the image, or `UNREADABLE` and None."""
        try:
            content, image = _read_image(self._crops, index)
        except InputError as error:
            if index not in self._reported_indices:
                self._reported_indices.add(index)
                log.warn(f"{error}. Skipped.")
            return UNREADABLE, None
        return compute_checksum(content), image


def validate_images(crops: Crops) -> ValidatedCrops:
    """Decodes every image once, sharded over hosts, and logs those that are unreadable."""
    reader = _TolerantReader(crops)

    def compute_checksums(indices: Int[np.ndarray, " b"]) -> Int[np.ndarray, " b"]:
        unique_indices, inverse = np.unique(indices, return_inverse=True)  # Padding repeats one.
        values = [reader.read_image(index)[0] for index in unique_indices.tolist()]
        return np.array(values, np.int32)[inverse]

    batches = parallel.get_host_index_blocks(len(crops), _VALIDATION_BATCH_SIZE)
    results = log.track_progress(
        map_with_prefetch(compute_checksums, batches), len(batches), "Checking images"
    )
    checksums = parallel.gather_from_hosts(np.array(list(results), np.int32).ravel())[: len(crops)]
    is_readable = checksums != UNREADABLE
    readable_crops = crops[is_readable]
    digest = hashlib.sha256(checksums[is_readable].tobytes())
    for column in readable_crops.cameras, readable_crops.identities, readable_crops.tracks:
        digest.update("\0".join(column.tolist()).encode(errors="surrogateescape"))
    skipped_paths = crops.paths[~is_readable].tolist()
    return ValidatedCrops(
        readable_crops, skipped_paths, digest.hexdigest()[:16], checksums[is_readable]
    )


class Pixels:
    """Decodes and resizes crops on demand: `pixels[indices]` is uint8, of shape `(n, h, w, 3)`.

    Args:
        crops: The images.
        size: The output height and width, in pixels.
        cache_gb: The memory for decoded images, in GiB. Images that fit are decoded only once.
    """

    def __init__(self, crops: Crops, size: Size, cache_gb: float = 0.0) -> None:
        self.crops = crops
        self.size = size
        self._cache_capacity = int(cache_gb * 2**30) // (size[0] * size[1] * 3)
        self._cache: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, indices: Int[np.ndarray, " n"]) -> UInt8[np.ndarray, "n h w 3"]:
        return np.stack([self._load_image(index) for index in indices.tolist()])

    def _load_image(self, index: int) -> UInt8[np.ndarray, "h w 3"]:
        if index in self._cache:
            return self._cache[index]
        pixels = images.resize_image(open_image(self.crops, index), self.size)
        if index < self._cache_capacity:
            self._cache[index] = pixels
        return pixels


class ValidatingPixels:
    """A single-pass `Pixels` that also records checksums. An unreadable image is all zeros."""

    def __init__(self, crops: Crops, size: Size) -> None:
        self._reader = _TolerantReader(crops)
        self._size = size
        self._checksums = np.full(len(crops), UNREADABLE, np.int32)

    def __getitem__(self, indices: Int[np.ndarray, " n"]) -> UInt8[np.ndarray, "n h w 3"]:
        unique_indices, inverse = np.unique(indices, return_inverse=True)  # Padding repeats one.
        pixels = np.zeros((len(unique_indices), *self._size, 3), np.uint8)
        for position, index in enumerate(unique_indices.tolist()):
            self._checksums[index], image = self._reader.read_image(index)
            if image:
                pixels[position] = images.resize_image(image, self._size)
        return pixels[inverse]

    def gather_checksums(self) -> Int[np.ndarray, " n"]:
        """Returns each file's checksum, or `UNREADABLE`. Some host must have read each index."""
        return np.asarray(parallel.gather_from_hosts(self._checksums[None]).max(axis=0))
