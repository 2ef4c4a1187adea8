"""Builds the linker's track table from crops, and from the result directories that hold them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cefl_jax.data import result_crops
from cefl_jax.data.records import Crops
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.linking.neighbours import Embeddings
from cefl_jax.linking.tracks import CropEmbeddings, Indices, Mask, TrackBoxes, TrackTable
from reid_core.text import get_natural_sort_key


class GreyscaleEmbeddings(NamedTuple):
    """For crops of which some have colour and some do not."""

    has_colour: Mask
    embeddings: Embeddings
    """Of every crop, converted to greyscale."""


def name_recordings(tracks: Sequence[Track], directories: Sequence[str]) -> list[str]:
    """Returns each track's node in the camera graph.

    That is its camera's name. A camera that occurs in several result `directories` has another
    clock in each, so it gets the directory as a prefix, as in `monday/gate`.
    """
    prefixes = _get_track_prefixes(tracks, directories)
    pairs = list(zip(prefixes, (track.camera for track in tracks), strict=True))
    directory_counts = collections.Counter(camera for _, camera in set(pairs))
    return [prefix + camera if directory_counts[camera] > 1 else camera for prefix, camera in pairs]


def get_track_indices(crops: Crops, tracks: Sequence[Track]) -> Indices:
    """Returns each crop's index into `tracks`, or -1."""
    indices = {(track.camera, track.track): index for index, track in enumerate(tracks)}
    keys = zip(crops.cameras.tolist(), crops.tracks.tolist(), strict=True)
    return np.array([indices.get(key, -1) for key in keys], int)


def list_unsampled_tracks(crops: Crops) -> list[Track]:
    """Returns the tracks of `crops`, with the frames and times that they had before sampling."""
    tracks = result_crops.list_tracks(crops)
    if crops.unsampled is None:
        return tracks
    complete_tracks = {track[:2]: track for track in result_crops.list_tracks(crops.unsampled)}
    return [complete_tracks.get(track[:2], track) for track in tracks]


def build_track_table(
    crops: Crops,
    embeddings: Embeddings,
    tracks: Sequence[Track],
    directories: Sequence[str],
    greyscale: GreyscaleEmbeddings | None = None,
) -> TrackTable:
    """Returns the linker's input, with one row for each of `tracks`.

    Args:
        crops: At least one of each track. Those of other tracks are ignored.
        embeddings: Of `crops`, L2-normalised.
        tracks: With their frames and times.
        directories: The result directories that the tracks come from. Their box files have every
            frame. Other tracks get the boxes of their crops, before any sampling.
        greyscale: Needed if only some of `crops` have colour.
    """
    recordings = name_recordings(tracks, directories)
    names = tuple(sorted(set(recordings), key=lambda name: (get_natural_sort_key(name), name)))
    camera_indices = {name: index for index, name in enumerate(names)}
    spans = np.array([track[2:6] for track in tracks], float).reshape(-1, 4)
    track_indices = get_track_indices(crops, tracks)

    def select_embeddings(values: Embeddings, mask: Mask) -> CropEmbeddings:
        return CropEmbeddings(track_indices[mask], values if mask.all() else values[mask])

    is_used = track_indices >= 0
    has_colour = greyscale.has_colour if greyscale else True
    return TrackTable(
        camera_names=names,
        cameras=np.array([camera_indices[name] for name in recordings], int),
        crops=select_embeddings(embeddings, is_used & has_colour),
        frames=spans[:, :2],
        seconds=spans[:, 2:],
        boxes=_collect_boxes(crops.unsampled or crops, tracks, spans, directories),
        greyscale_crops=select_embeddings(greyscale.embeddings, is_used) if greyscale else None,
    )


def _get_track_prefixes(tracks: Sequence[Track], directories: Sequence[str]) -> list[str]:
    prefixes = sorted(result_crops.get_directory_prefixes(directories), key=len, reverse=True)
    return [next(filter(track.track.startswith, prefixes), "") for track in tracks]


def _collect_boxes(
    crops: Crops, tracks: Sequence[Track], spans: np.ndarray, directories: Sequence[str]
) -> TrackBoxes | None:
    if crops.sightings is None:
        return None
    # Columns: track index, frame, seconds, x, y, w, h.
    crop_rows = np.column_stack([get_track_indices(crops, tracks), crops.sightings])
    crop_rows = crop_rows[crop_rows[:, 0] >= 0]
    track_ids: dict[tuple[str, str], dict[int, int]] = collections.defaultdict(dict)
    for index, prefix in enumerate(_get_track_prefixes(tracks, directories)):
        if (name := tracks[index].track.removeprefix(prefix)).isdecimal():
            track_ids[prefix, tracks[index].camera][int(name)] = index

    prefixes = result_crops.get_directory_prefixes(directories)
    results = dict(zip(prefixes, map(ResultDirectory, directories), strict=True))
    file_rows = [np.empty((0, crop_rows.shape[1]))]
    for (prefix, camera), index_by_id in track_ids.items():
        if prefix not in results or not results[prefix].get_boxes_path(camera).is_file():
            continue
        boxes = results[prefix].read_boxes(camera)
        indices = np.array([index_by_id.get(x, -1) for x in boxes[:, 1].astype(int).tolist()], int)
        # Box files have no times, so those are interpolated between the crops and the tracks' ends.
        own_indices = list(index_by_id.values())
        stamps = crop_rows[np.isin(crop_rows[:, 0], own_indices), 1:3]
        stamps = np.concatenate([stamps, spans[own_indices][:, [0, 2, 1, 3]].reshape(-1, 2)])
        seconds = np.interp(boxes[:, 0], *stamps[np.argsort(stamps[:, 0])].T)
        rows = np.column_stack([indices, boxes[:, 0], seconds, boxes[:, 2:6]])
        file_rows.append(rows[indices >= 0])

    rows = np.concatenate(file_rows)
    rows = np.concatenate([rows, crop_rows[~np.isin(crop_rows[:, 0], rows[:, 0])]])
    times = rows[:, 1 if np.isnan(spans[:, 2:]).all() else 2]
    is_known = np.isfinite(times) & np.isfinite(rows[:, 3:]).all(1)
    return TrackBoxes(rows[is_known, 0].astype(int), times[is_known], rows[is_known, 3:])
