"""Deletes people from a result directory, and from the outputs that were derived from it.

Their tracks are first recorded in `forgotten.csv`, after which no reader returns them. Every later
step is derived from that file and is idempotent, so repeating an interrupted call completes it.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cefl_jax.data.crop_identity import read_checksums, resolve_parent_symlinks
from cefl_jax.data.discovery.crop_sources import Source, Sources, to_source_list
from cefl_jax.data.result_directory import CROPS_FILE, ResultDirectory, StoredCrop, Track
from cefl_jax.data.tombstones import TOMBSTONES_FILE, Tombstones
from cefl_jax.reports import people_report
from cefl_jax.results import correction_file, derived_cleanup, link_files
from cefl_jax.results.bystander_crops import find_bystander_crops
from cefl_jax.results.derived_cleanup import CleanupPlan
from cefl_jax.results.index_matching import IndexMatches, match_index_entries
from cefl_jax.results.writer import regenerate_report
from cefl_jax.retrieval import index
from reid_core import files
from reid_core.derived_outputs import DERIVED_FILE
from reid_core.errors import require
from reid_core.people_table import (
    PEOPLE_FILE,
    UNCORRECTED_FILE,
    get_camera_key,
    get_track_key,
    parse_person_name,
)
from reid_core.text import fold_name, format_count, format_list, get_natural_sort_key
from reid_core.workdir import CONFIG_FILE, METRICS_FILE, RUN_FILE

_METADATA_FILES = (
    CONFIG_FILE,
    RUN_FILE,
    METRICS_FILE,
    PEOPLE_FILE,
    UNCORRECTED_FILE,
    CROPS_FILE,
    TOMBSTONES_FILE,
    DERIVED_FILE,
)
_FILE_MANAGER_CACHES = (".DS_Store", "Thumbs.db", "desktop.ini")  # They can hold thumbnails.


class Forgotten(NamedTuple):
    """What `forget` deleted, and what remains for the user to delete."""

    tracks: int
    """The number of tracks that have been deleted under the given IDs and names."""
    deleted: dict[str, int]
    """The number of deleted files of each kind: `crop`, `walk` and `video`."""
    vectors: dict[str, int]
    """The number of embeddings that were removed from each index."""
    source_images: list[str]
    """Crops of the deleted people that are the user's own files, and were not deleted."""
    out_of_reach: list[str]
    """One sentence for each thing that may still contain them."""

    def describe(self) -> list[str]:
        """Returns a summary of all fields, as lines of text."""
        counts = [format_count(count, kind) for kind, count in self.deleted.items() if count]
        counts.insert(0, format_count(self.tracks, "track"))
        return [
            f"Forgot {', '.join(counts)}, and regenerated the report.",
            *(
                f"Removed {format_count(count, 'embedding')} from {path}."
                for path, count in self.vectors.items()
            ),
            "Not deleted, and your responsibility:",
            *(f"  {notice}" for notice in self.out_of_reach),
            *(f"    {path}" for path in self.source_images),
        ]


def forget(
    folder: Source, people: Iterable[str | int] | str | int, indexes: Sources = ()
) -> Forgotten:
    """Deletes people from a result directory and from indexes.

    It deletes their tracks, crops, table rows, thumbnails and walks, and the rendered videos and
    other people's crops that show them. It also cleans the indexes and `adapt` runs that were
    derived from the directory. It never deletes the user's own files.

    Args:
        folder: The result directory.
        people: Global IDs or names, as they now are in `people.csv`. Pass none, or the same ones
            again, to clear another index of the people who were deleted earlier.
        indexes: Further index files to remove their embeddings from.

    Returns:
        What was deleted, and what was not. Its `describe()` returns that as lines of text.

    >>> from cefl_jax import people
    >>> _ = people("data/query", "who", "model")
    >>> forget("who", [1]).tracks > 0
    True
    """
    result = ResultDirectory(folder)
    names = _normalise_names([people] if isinstance(people, str | int) else people)
    with result.acquire_lock(), contextlib.ExitStack() as locks:
        result.upgrade_format()
        tombstones = result.read_tombstones()
        for track in _select_tracks(result, names, tombstones):
            tombstones.add_track(track.key, track.person)
        crops = _add_crop_tombstones(result, tombstones)
        cleanup = derived_cleanup.plan_cleanup(result)
        for directory in cleanup.adapt_runs:
            locks.enter_context(derived_cleanup.lock_adapt_run(directory))
        index_paths, source_images = _write_journal(result, indexes, cleanup.indexes, crops)

        tombstones.write(result.path / TOMBSTONES_FILE)  # The commit point.
        file_counts = _delete_files(result, crops, tombstones)
        for directory in cleanup.adapt_runs:
            derived_cleanup.clean_adapt_run(directory)
        matches = {path: _clear_index(path, tombstones) for path in index_paths}
        result.drop_deleted_rows()
        correction_file.drop_deleted_corrections(result, result.read_tracks())
        regenerate_report(result)
        result.deletion_journal_path.unlink()

        source_images += _find_moved_sources(matches.values(), tombstones)
        source_images = list(dict.fromkeys(source_images))
        notices = list(_describe_remaining_data(result, cleanup, matches, source_images))
    track_count = sum(map(tombstones.count_tracks, names))
    embedding_counts = {path: len(entries.deleted_crops) for path, entries in matches.items()}
    return Forgotten(track_count, file_counts, embedding_counts, source_images, notices)


def _normalise_names(people: Iterable[str | int]) -> list[str]:
    """Returns one spelling of each ID or name."""
    names = (parse_person_name(str(person)) for person in people)
    return list({fold_name(name): name for name in names}.values())


def _select_tracks(
    result: ResultDirectory, names: list[str], tombstones: Tombstones
) -> list[Track]:
    """Raises `InputError` for a name that is unknown, or that two people have had."""
    require(
        all(names) and (names or tombstones.count_entries("track")),
        "Name a person. Give an unknown track an ID or a name in people.csv first.",
    )
    tracks = result.read_tracks()
    current_names = {fold_name(track.person) for track in tracks}
    deleted_names = [name for name in names if tombstones.count_tracks(name)]
    unknown_names = [
        name for name in names if fold_name(name) not in current_names and name not in deleted_names
    ]
    available_names = sorted({track.person for track in tracks} - {""}, key=get_natural_sort_key)
    require(
        not unknown_names,
        f"{result.path / PEOPLE_FILE} has no person {format_list(map(repr, unknown_names))}. "
        "Nothing was deleted.",
        f"It has: {format_list(available_names, 20) or 'nobody'}.",
    )
    reused_names = [name for name in deleted_names if fold_name(name) in current_names]
    require(
        not reused_names,
        f"Person {format_list(map(repr, reused_names))} was forgotten earlier, and "
        f"{PEOPLE_FILE} now gives that ID or name to other tracks. Nothing was deleted.",
        "To clear an index of those forgotten earlier, name no person. To delete the other "
        "tracks, first give them an ID or name that nobody has had.",
    )
    selected_names = set(map(fold_name, names))
    return [track for track in tracks if fold_name(track.person) in selected_names]


def _add_crop_tombstones(result: ResultDirectory, tombstones: Tombstones) -> list[StoredCrop]:
    """Returns the crops to delete: those of the forgotten tracks, and others that show them."""
    crops = result.read_stored_crops()
    bystanders = set(find_bystander_crops(result, [crop.record for crop in crops], tombstones))
    selected_crops = [
        crop
        for crop in crops
        if crop.record in bystanders or result.is_deleted_crop(crop, tombstones)
    ]
    resolved_paths = resolve_parent_symlinks(crop.record.path for crop in selected_crops)
    for crop, real_path in zip(selected_crops, resolved_paths, strict=True):
        tombstones.add_crop(real_path, crop.checksums)
    return [crop for crop in crops if result.is_deleted_crop(crop, tombstones)]


def _write_journal(
    result: ResultDirectory, indexes: Sources, recorded_indexes: list[str], crops: list[StoredCrop]
) -> tuple[list[str], list[str]]:
    """Stores and returns the indexes to clear and the user's images to list.

    Both include those of an interrupted call.
    """
    journal_path = result.deletion_journal_path
    previous_journal = files.read_json(journal_path) if journal_path.exists() else {}
    paths = [str(files.make_absolute(path)) for path in to_source_list(indexes)]
    for path in paths:
        _check_index(path, result, crops)
    paths += [path for path in previous_journal.get("indexes", ()) if Path(path).exists()]
    paths += recorded_indexes
    paths = list({os.path.realpath(path): path for path in reversed(paths)}.values())[::-1]
    sources = list(previous_journal.get("sources", ()))
    if not result.is_from_footage():
        sources += [crop.record.path for crop in crops if not _is_replaced(crop)]
    files.write_json(journal_path, {"indexes": paths, "sources": list(dict.fromkeys(sources))})
    return paths, sources


def _is_replaced(crop: StoredCrop) -> bool:
    """Returns whether a different file is now at the crop's path."""
    return read_checksums(crop.record.path).sha256 not in ("", crop.checksums.sha256)


def _check_index(path: str, result: ResultDirectory, crops: list[StoredCrop]) -> None:
    """Raises `InputError` if the index is unreadable, or may hold crops that cannot be matched."""
    names = index.Index(path).names
    unverified_paths = [crop.record.path for crop in crops if not crop.checksums.sha256]
    if not unverified_paths:
        return
    unmatched_paths = set(resolve_parent_symlinks(unverified_paths)) - set(
        resolve_parent_symlinks(names)
    )
    file_names = {Path(unmatched_path).name for unmatched_path in unmatched_paths}
    candidates = [name for name in names if Path(name).name in file_names]
    require(
        not candidates,
        f"The crops of {result.path} moved before their checksums were recorded, and {path} may "
        f"hold them as {format_list(candidates, 3)}. Nothing was deleted.",
        f"First run the original `cefl people` command with their new location and --out "
        f"{result.path}.",
    )


def _clear_index(path: str, tombstones: Tombstones) -> IndexMatches:
    matches = match_index_entries(index.Index(path, mapped=False), tombstones)
    if matches.deleted_crops:
        index.remove(path, matches.deleted_crops)
    return matches


def _find_moved_sources(matches: Iterable[IndexMatches], tombstones: Tombstones) -> list[str]:
    """Returns the existing copies of deleted crops among the matched index entries."""
    paths = (path for entries in matches for path in entries.deleted_crops)
    return [path for path in paths if tombstones.contains("sha256", read_checksums(path).sha256)]


def _delete_files(
    result: ResultDirectory, crops: list[StoredCrop], tombstones: Tombstones
) -> dict[str, int]:
    """Returns the number of deleted files of each kind."""
    if not result.is_from_footage():  # Only `cefl track` creates image files.
        return {}
    crop_paths = [
        Path(crop.record.path)
        for crop in crops
        if Path(crop.record.path).is_relative_to(result.path / "crops") and not _is_replaced(crop)
    ]
    crop_paths = list({*crop_paths, *_find_restored_crops(result, tombstones)})
    walk_paths = [
        path for path, key in result.iter_walk_files() if tombstones.contains("track", *key)
    ]
    cameras = [
        camera
        for camera in result.list_cameras()
        if tombstones.contains("camera", get_camera_key(camera))
    ]
    video_paths = [
        result.get_video_path(camera) for camera in cameras if result.has_rendered_video(camera)
    ]
    directories = {*(path.parent for path in crop_paths), *result.walks_directory.glob("*/")}
    for directory in *directories, result.path / "videos", result.path / "tracks":
        files.delete_partial_files(directory)
    paths_by_kind = {"crop": crop_paths, "walk": walk_paths, "video": video_paths}
    counts = {kind: _unlink_files(paths) for kind, paths in paths_by_kind.items()}
    for directory in directories:
        _delete_empty_directory(directory)
    for camera in cameras:
        _drop_boxes(result.get_boxes_path(camera), camera, tombstones)
    return counts


def _find_restored_crops(result: ResultDirectory, tombstones: Tombstones) -> Iterator[Path]:
    """When version 0.2.0 tracked again, it restored deleted crops, but not to `crops.csv`."""
    for directory in result.path.glob("crops/*/*/"):
        if tombstones.contains("track", *get_track_key(directory.parent.name, directory.name)):
            for path in directory.glob("*.jpg"):
                if tombstones.contains("picture", path.name, read_checksums(str(path)).crc):
                    yield path


def _drop_boxes(path: Path, camera: str, tombstones: Tombstones) -> None:
    @functools.cache
    def is_deleted(track: bytes) -> bool:
        return tombstones.contains("track", *get_track_key(camera, track.decode(errors="replace")))

    if path.exists():
        with files.replace_atomically(path) as output, path.open("rb") as lines:
            for line in lines:
                track_cell = line.partition(b",")[2].partition(b",")[0]
                if not is_deleted(track_cell):
                    output.write(line)


def _unlink_files(paths: Iterable[Path]) -> int:
    """Returns the number of deleted files. A symbolic link is deleted, and never its target."""
    existing_paths = [path for path in paths if os.path.lexists(path)]
    for path in existing_paths:
        path.unlink()
    return len(existing_paths)


def _delete_empty_directory(directory: Path) -> None:
    """Even an empty walk directory must be deleted, since it is named after its person."""
    if not directory.is_dir() or directory.is_symlink():
        return
    entries = list(directory.iterdir())
    if all(entry.name in _FILE_MANAGER_CACHES for entry in entries):
        _unlink_files(entries)
        directory.rmdir()


def _find_added_files(result: ResultDirectory, known_paths: Sequence[Path]) -> Iterator[str]:
    """Yields the relative paths of the files that are neither outputs nor among `known_paths`."""
    output_paths = {*known_paths, *(result.path / name for name in _METADATA_FILES)}
    output_paths.update(people_report.find_pages(result.path))
    output_paths.update(link_files.list_link_files(result))
    if correction_file.has_corrections_file(result):
        output_paths.add(result.path / correction_file.CORRECTIONS_FILE)
    if result.is_from_footage():
        cameras = result.list_cameras()
        output_paths.update(Path(crop.record.path) for crop in result.read_stored_crops())
        output_paths.update(path for path, _ in result.iter_walk_files())
        output_paths.update(map(result.get_boxes_path, cameras))
        output_paths.update(map(result.get_video_path, filter(result.has_rendered_video, cameras)))
    for directory, subdirectories, names in result.path.walk():
        subdirectories[:] = [
            name for name in subdirectories if directory / name not in output_paths
        ]
        for name in names:
            if directory / name not in output_paths and not files.is_system_file(name):
                yield (directory / name).relative_to(result.path).as_posix()


def _describe_remaining_data(
    result: ResultDirectory,
    cleanup: CleanupPlan,
    matches: dict[str, IndexMatches],
    sources: list[str],
) -> Iterator[str]:
    yield "The footage itself."
    yield (
        "Their tracks that people.csv assigns to someone else, and others' crops that show a small "
        "part of them, or show them in a frame where they have no box."
    )
    for directory in cleanup.adapt_runs:
        yield f"The models in {directory}, which were trained on them. Delete it to remove them."
    yield from cleanup.notices
    yield (
        "Backups, and whatever was made from the source images or by version 0.2.0: indexes (name "
        "each with --index), adapt runs and their reports, features, galleries and pages."
    )
    if count := result.read_tombstones().count_entries("unverified_path"):
        yield (
            f"Index entries of {format_count(count, 'crop')} under any new path: the files were "
            "missing before their checksums were recorded."
        )
    for path, entries in matches.items():
        if entries.reused_paths:
            yield (
                f"Entries of {path} with the path of a deleted crop and other content: "
                f"{format_list(entries.reused_paths)}. If they show a deleted person, use "
                "`cefl index --remove`."
            )
    if names := sorted(_find_added_files(result, [*cleanup.adapt_runs, *map(Path, matches)])):
        yield f"Other files in {result.path}: {format_list(names)}."
    if sources:
        yield f"Your own {format_count(len(sources), 'image')} of them:"
