"""Groups near-duplicate crops, such as those of consecutive video frames, into tracks.

Ungrouped, they fill each other's nearest neighbours. Clustering then splits one person into many
clusters, and training learns to separate those.
"""

import dataclasses
import itertools

import numpy as np
from jaxtyping import Float
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cefl_jax.data.loading import Pixels
from cefl_jax.data.records import Crops
from cefl_jax.retrieval.features import normalise
from cefl_jax.retrieval.neighbours import top_k

_THUMBNAIL_SIZE = (16, 8)  # Height and width, in pixels.
_NEIGHBOUR_COUNT = 10  # The nearest embeddings whose thumbnails are compared.
# Between thumbnails. In Market-1501 and CUHK03, 99% of crops have no other person above 0.91.
_MIN_CORRELATION = 0.95


def group_near_duplicates(crops: Crops, embeddings: Float[np.ndarray, "images dim"]) -> Crops:
    """Returns the `crops` with a new track for each group of near-duplicates in one camera.

    Args:
        crops: Those that already have a track stay grouped as they are. All tracks are renumbered.
        embeddings: One for each crop.
    """
    indices = np.flatnonzero(crops.tracks == "")
    count = len(indices)
    if not count:
        return crops
    thumbnails = Pixels(crops, _THUMBNAIL_SIZE)[indices].reshape(count, -1).astype(np.float32)
    thumbnails = normalise(thumbnails - thumbnails.mean(1, keepdims=True))
    cameras = crops.camera_numbers()[indices]
    neighbours = top_k(embeddings[indices], embeddings[indices], _NEIGHBOUR_COUNT).indices
    correlations = np.stack(
        [np.einsum("nd,nd->n", thumbnails, thumbnails[column]) for column in neighbours.T], axis=1
    )
    is_duplicate = (correlations > _MIN_CORRELATION) & (cameras[neighbours] == cameras[:, None])
    rows, ranks = np.nonzero(is_duplicate)
    graph = coo_array((np.ones(len(rows)), (rows, neighbours[rows, ranks])), (count, count))
    components = connected_components(graph, directed=False)[1]
    has_duplicate = np.bincount(components)[components] > 1
    track_indices = crops.track_numbers()
    track_indices[indices] = np.where(has_duplicate, track_indices.max() + 1 + components, -1)
    tracks = np.where(track_indices >= 0, track_indices.astype(str), "")
    return dataclasses.replace(crops, tracks=tracks)


def assign_missing_tracks(crops: Crops, embeddings: np.ndarray) -> Crops:
    """Gives each crop without a track, or each run of near-duplicates, an unused track number.

    Args:
        crops: Some may have tracks, whose names are shortened where that is unambiguous.
        embeddings: Of the crops without a track.
    """
    crops = _shorten_track_names(crops)
    indices = np.flatnonzero(crops.tracks == "")
    if not len(indices):
        return crops
    runs = group_near_duplicates(crops[indices], embeddings).track_numbers()
    runs = np.where(runs >= 0, runs, len(indices) + np.arange(len(indices)))
    if crops.sightings is not None:
        runs = _split_at_gaps(runs, crops.camera_numbers()[indices], crops.sightings[indices, 0])
    used_names = {name.lstrip("0") for name in np.unique(crops.tracks).tolist()}
    free_names = (name for name in map(str, itertools.count(1)) if name not in used_names)
    name_by_run = dict(zip(dict.fromkeys(runs.tolist()), free_names, strict=False))
    tracks = crops.tracks.astype(object)
    tracks[indices] = [name_by_run[run] for run in runs.tolist()]
    return dataclasses.replace(crops, tracks=tracks.astype(str))


def _shorten_track_names(crops: Crops) -> Crops:
    """The directory `1/17` becomes track 17, since a spreadsheet would convert it to a date."""
    short = dataclasses.replace(crops, tracks=np.char.rpartition(crops.tracks, "/")[:, 2])
    return short if short.track_count() == crops.track_count() and not crops.tables else crops


def _split_at_gaps(runs: np.ndarray, cameras: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Splits a run where it skips a frame, or it would co-occur with the same person's crop."""
    camera_frames = np.stack([cameras, np.nan_to_num(frames, nan=-1)], axis=1)
    frame_ranks = np.unique(camera_frames, axis=0, return_inverse=True)[1].ravel()
    order = np.lexsort((frame_ranks, runs))
    is_start = (np.diff(runs[order]) != 0) | (np.diff(frame_ranks[order]) > 1)
    return np.concatenate([[0], np.cumsum(is_start)])[np.argsort(order)]
