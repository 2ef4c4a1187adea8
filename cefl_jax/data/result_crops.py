"""Result directories as a source of images.

Track names and global IDs are local to a directory. Where several directories are read together,
each gets its directory as a prefix, as in `monday/17`. A person's name is valid in all of them.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cefl_jax.data.records import Crops, IdentityTable, Record
from cefl_jax.data.result_directory import ResultDirectory, Track, is_result_directory
from reid_core import log
from reid_core.people_table import UNCORRECTED_FILE, TrackKey
from reid_core.text import format_count


def separate_result_crops(
    result_directories: list[Path],
    image_paths: list[str],
    sources: list[Path],
    search_ancestors: bool,
) -> tuple[list[str], list[Record], tuple[IdentityTable, ...]]:
    """Separates the crops of result directories from other images.

    Args:
        result_directories: Those that the user named. Each supplies all its crops.
        image_paths: The images that were found in the `sources`.
        sources: The user's other files and directories.
        look_around: Whether to also find result directories among the ancestors of the
            `image_paths`. One that is below a source supplies all its crops, and no other image.
            Any other supplies only the crops that are among the `image_paths`.

    Returns:
        The paths that belong to no result directory, the records of the crops that do, and the
        table of each result directory.
    """
    parents = _find_parent_results(image_paths) if search_ancestors else [None] * len(image_paths)
    discovered = [parent for parent in dict.fromkeys(parents) if parent]
    source_set = set(sources)
    image_path_set = set(image_paths)
    fully_included = {
        *result_directories,
        *(directory for directory in discovered if not source_set.isdisjoint(directory.parents)),
    }
    directories = list(dict.fromkeys([*result_directories, *discovered]))
    records = []
    tables = []
    for directory, prefix in zip(directories, get_directory_prefixes(directories), strict=True):
        result = ResultDirectory(directory)
        result.warn_if_deletion_unfinished()
        tracks = result.read_tracks()
        tables.append(IdentityTable(str(directory), tracks != result.read_uncorrected_tracks()))
        for record in result.read_records(tracks):
            if directory in fully_included or record.path in image_path_set:
                identity = (prefix if record.identity.isdecimal() else "") + record.identity
                records.append(record._replace(identity=identity, track=prefix + record.track))
    crop_paths = {record.path for record in records}
    other_paths = [
        path
        for path, parent in zip(image_paths, parents, strict=True)
        if parent not in fully_included and path not in crop_paths
    ]
    return other_paths, records, tuple(tables)


def find_result_directories(
    paths: Iterable[str], tables: Iterable[IdentityTable] = ()
) -> list[str]:
    """Returns the result directories that supplied the `tables`, or contain any of the `paths`."""
    parents = (str(parent) for parent in _find_parent_results(list(paths)) if parent)
    return list(dict.fromkeys([*(table.directory for table in tables), *parents]))


def get_directory_prefixes(directories: Sequence[Path | str]) -> list[str]:
    """Returns the prefix of each directory's tracks and IDs, which is empty if it is alone."""
    if len(directories) < 2:
        return [""] * len(directories)
    root = os.path.commonpath(directories)
    return [f"{Path(directory).relative_to(root).as_posix()}/" for directory in directories]


def qualify_local_ids(query: Crops, gallery: Crops) -> tuple[Crops, Crops]:
    """Returns both sets, with tracks and global IDs that are equal only within one directory."""
    if not (query.tables and gallery.tables):
        return query, gallery
    return _prepend_common_root(query), _prepend_common_root(gallery)


def get_identified_mask(crops: Crops) -> np.ndarray:
    """Returns an `(n,)` mask that excludes the crops whose person a table marks as unknown."""
    mask: np.ndarray = (crops.identities != "") | (not crops.tables)
    if not mask.all():
        log.info(f"Excluded {format_count(int((~mask).sum()), 'crop')} of unknown people.")
    return mask


def select_identified(crops: Crops) -> Crops:
    """Returns the `crops` without those whose person a table marks as unknown."""
    return crops[get_identified_mask(crops)]


def list_tracks(crops: Crops) -> list[Track]:
    """Returns the tracks of the `crops`, without people, in the order of their track indices.

    A result directory stores only a few crops of each track, so frames and times come from its
    table. For other sources, they are those of the track's first and last crop.
    """
    track_indices = crops.track_numbers()
    indices = np.flatnonzero(track_indices >= 0)
    _, first_indices, inverse = np.unique(
        track_indices[indices], return_index=True, return_inverse=True
    )
    starts = np.full((len(first_indices), 2), np.nan)  # Columns: frame, seconds.
    ends = starts.copy()
    if crops.sightings is not None:
        np.fmin.at(starts, inverse, crops.sightings[indices, :2])
        np.fmax.at(ends, inverse, crops.sightings[indices, :2])
    stored_tracks = _read_prefixed_tracks([table.directory for table in crops.tables])
    tracks = []
    for index, span in zip(indices[first_indices], np.hstack([starts, ends]).tolist(), strict=True):
        first_frame, start_seconds, last_frame, end_seconds = (
            None if np.isnan(value) else value for value in span
        )
        camera = str(crops.cameras[index])
        track = Track(
            camera=camera,
            track=str(crops.tracks[index]),
            first_frame=None if first_frame is None else int(first_frame),
            last_frame=None if last_frame is None else int(last_frame),
            start_seconds=start_seconds,
            end_seconds=end_seconds,
        )
        if stored_tracks:
            track = stored_tracks.get(track.key, track)._replace(camera=camera, person="")
        tracks.append(track)
    return tracks


def _prepend_common_root(crops: Crops) -> Crops:
    directories = [table.directory for table in crops.tables]
    root = f"{Path(os.path.commonpath(directories)).as_posix()}/"
    prefix_set = set(get_directory_prefixes(directories))
    is_global_id = [
        identity.rstrip("0123456789") in prefix_set and identity not in prefix_set
        for identity in crops.identities
    ]
    identities = np.where(is_global_id, np.char.add(root, crops.identities), crops.identities)
    tracks = np.where(crops.tracks == "", "", np.char.add(root, crops.tracks))
    return dataclasses.replace(crops, identities=identities, tracks=tracks)


def _read_prefixed_tracks(directories: list[str]) -> dict[TrackKey, Track]:
    tracks = (
        track._replace(track=prefix + track.track)
        for directory, prefix in zip(directories, get_directory_prefixes(directories), strict=True)
        for track in ResultDirectory(directory).read_uncorrected_tracks()
    )
    return {track.key: track for track in tracks}


def _find_parent_results(paths: list[str]) -> list[Path | None]:
    """Returns the finished result directory that contains each file, if any."""

    @functools.cache
    def find_result(name: str) -> Path | None:
        directory = Path(name)
        if (directory / UNCORRECTED_FILE).exists() and is_result_directory(directory):
            return directory
        return None if directory.parent == directory else find_result(str(directory.parent))

    return [find_result(os.path.dirname(path)) for path in paths]  # noqa: PTH120
