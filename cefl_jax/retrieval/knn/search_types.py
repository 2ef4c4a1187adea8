"""The argument and result types that the CPU and accelerator searches share."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from cefl_jax.retrieval.features import Features, IntVector

PartialResult = tuple[Int[np.ndarray, "b k"], Float[np.ndarray, " b"]]
"""For part of the gallery: each query's unsorted keys, and its largest squared distance.

A key is an int64 with a float32 squared distance in the high bits and a gallery index in the low
bits. The smallest keys are therefore the nearest items, with ties in gallery order.
"""

EMPTY_KEY = int(np.float32(np.inf).view(np.int32)) << 32 | 0xFFFFFFFF  # Distance inf, index -1.
BLOCK_SIZES = (1, 4, 16, 64, 256)  # Queries per block. Few sizes mean few compilations.
# With very many queries, the host cannot dispatch small blocks as fast as devices finish them.
_LARGE_BLOCK_SIZE = 2048  # Queries per block.
_MAX_QUERIES_FOR_SMALL_BLOCKS = 1 << 18


class GalleryTile(NamedTuple):
    """A fixed-size slice of the gallery."""

    vectors: Float[Array | np.ndarray, "t d"]
    bias: Float[Array | np.ndarray, " t"]
    """Minus half of each vector's squared norm, or -inf for padding."""


class DeviceGallery(NamedTuple):
    """Validated gallery vectors."""

    vectors: Features
    squared_norms: Float[np.ndarray, " g"]
    tiles: tuple[GalleryTile, ...] = ()
    """The copy that stays on an accelerator between searches, if there is one."""


class ExclusionGroups(NamedTuple):
    """A group label for each query and gallery item. A query skips the items of its own group."""

    queries: IntVector
    gallery: IntVector


class KnnResult(NamedTuple):
    """Each query's nearest items, nearest first, and its largest squared distance."""

    squared_distances: Float[np.ndarray, "q k"]
    indices: Int[np.ndarray, "q k"]
    max_squared_distances: Float[np.ndarray, " q"]


def create_empty_result(query_count: int, k: int) -> KnnResult:
    """Returns a result in which every distance is inf and every index is -1."""
    return KnnResult(
        squared_distances=np.full((query_count, k), np.inf, np.float32),
        indices=np.full((query_count, k), -1, np.int32),
        max_squared_distances=np.zeros(query_count, np.float32),
    )


def choose_block_size(query_count: int) -> int:
    """Returns the number of queries to process together."""
    if query_count > _MAX_QUERIES_FOR_SMALL_BLOCKS:
        return _LARGE_BLOCK_SIZE
    return next((size for size in BLOCK_SIZES if size >= query_count), BLOCK_SIZES[-1])
