"""Infers cameras and tracks from file and directory names. An ambiguous layout is an error."""

import os
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path

from cefl_jax.cameras import get_camera_key
from cefl_jax.data.discovery.appearance_heuristics import (
    DirectoryContent,
    EmbedFunction,
    classify_directories,
    is_outer_level_camera,
)
from cefl_jax.data.discovery.name_patterns import (
    find_person_class,
    is_functional_dependency,
    is_session_directory,
    parse_benchmark_labels,
    parse_camera_numbers,
)
from cefl_jax.data.records import Record
from reid_core.errors import InputError
from reid_core.text import format_list

# Fewer single-person directories than this could equally be cameras with little traffic.
_MIN_TRACK_DIRECTORIES = 5


class _DirectoryTree:
    """The directories between each image and the common root. Level 0 is directly below it."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        parents, self.file_names = zip(*map(os.path.split, paths), strict=True)
        self.root = Path(os.path.commonpath(set(parents)))
        parts = {parent: Path(parent).relative_to(self.root).parts for parent in set(parents)}
        self.image_directories = [parts[parent] for parent in parents]
        self.unique_directories = sorted(parts.values())
        self.depth = max(map(len, self.unique_directories))

    def get_level_names(self, level: int) -> list[str]:
        """Returns each image's directory name at `level`, or "" for an image above that level."""
        return [parts[level] if level < len(parts) else "" for parts in self.image_directories]

    def group_paths[Key: Hashable](self, keys: Iterable[Key]) -> dict[Key, list[str]]:
        groups: dict[Key, list[str]] = {}
        for key, path in zip(keys, self.paths, strict=True):
            groups.setdefault(key, []).append(path)
        return groups

    def group_by_directory(self, level: int) -> list[list[str]]:
        """Returns the image paths below each directory at `level`."""
        groups = self.group_paths(parts[: level + 1] for parts in self.image_directories)
        return [paths for parts, paths in groups.items() if len(parts) > level]

    def find_camera_levels(self) -> list[int]:
        """Returns the levels that could be cameras: with several names, not dates or batches."""
        levels: list[int] = []
        for level in range(self.depth):
            prefixes = {
                parts[: level + 1] for parts in self.unique_directories if len(parts) > level
            }
            subdivides = not levels or len(prefixes) > len({parts[:-1] for parts in prefixes})
            has_several_names = level == 0 or len({parts[-1] for parts in prefixes}) > 1
            are_sessions = all(is_session_directory(self.root.parts + parts) for parts in prefixes)
            if subdivides and has_several_names and not are_sessions:
                levels.append(level)
        return levels

    def format_pattern_option(self, field_by_level: dict[int, str]) -> str:
        """Returns the `--pattern` option that reads each given level as its field."""
        parts = [
            f"{{{field_by_level[level]}}}" if level in field_by_level else "*"
            for level in range(min(field_by_level), self.depth)
        ]
        return f"--pattern '{'/'.join(parts)}/*'"

    def format_example_names(self, level: int) -> str:
        return format_list(sorted(set(self.get_level_names(level)) - {""}), 3)


def infer_records(
    paths: list[str],
    sources: list[Path],
    embed: EmbedFunction | None,
    known_cameras: Collection[str],
) -> list[Record]:
    """Infers each image's camera, identity and track from the directory layout.

    Args:
        paths: The absolute image paths.
        sources: The files and directories in which they were found.
        embed: Computes re-ID embeddings of sampled images. Without it, clothing colour is used.
        known_cameras: A directory with one of these names is that camera.

    Returns:
        One record per path.

    Raises:
        InputError: If the layout is ambiguous. The message gives a `--pattern` for each reading.
    """
    tree = _DirectoryTree(paths)
    _reject_detector_classes(tree)
    levels = tree.find_camera_levels()
    empty_labels = [""] * len(paths)
    named_cameras, identities = zip(*map(parse_benchmark_labels, tree.file_names), strict=True)
    if all(named_cameras):
        directories = tree.get_level_names(levels[0]) if levels else empty_labels
        if (
            not levels
            or is_functional_dependency(directories, identities)
            or not is_functional_dependency(directories, named_cameras)
        ):
            return list(map(Record, paths, named_cameras, identities))
        if is_functional_dependency(named_cameras, directories):
            return list(map(Record, paths, directories, identities))
    cameras = _infer_cameras(tree, levels, embed, known_cameras)
    cameras = _rename_cameras_after_sources(tree, cameras, sources)
    # If file names hold identities, per-person directories as tracks would leak them to training.
    tracks = empty_labels if all(identities) else _infer_tracks(tree, cameras, embed)
    return list(map(Record, paths, cameras, identities, tracks))


def _rename_cameras_after_sources(
    tree: _DirectoryTree, cameras: list[str], sources: list[Path]
) -> list[str]:
    """Names the cameras gate and yard if the sources are `disk1/gate` and `disk2/yard`."""
    source_by_camera = {
        source.parts[len(tree.root.parts)]: source
        for source in sources
        if tree.root in source.parents and source.is_dir()
    }
    source_names = {source.name for source in source_by_camera.values()}
    if source_by_camera.keys() != set(cameras) or len(source_names) != len(sources):
        return cameras
    new_names = {
        camera: camera if is_session_directory(source.parts) else source.name
        for camera, source in source_by_camera.items()
    }
    return [new_names[camera] for camera in cameras]


def _reject_detector_classes(tree: _DirectoryTree) -> None:
    children: dict[tuple[str, ...], set[str]] = {}
    for parts in tree.unique_directories:
        for level, name in enumerate(parts):
            children.setdefault(parts[:level], set()).add(name)
    for parent, names in children.items():
        if person_class := find_person_class(names):
            person_glob = tree.root.joinpath(*"*" * len(parent), person_class)
            raise InputError(
                f"The directories {format_list(sorted(names), 4)} in {tree.root.joinpath(*parent)} "
                "are named like a detector's classes.",
                f"Pass only the person class: {person_glob}",
                f"If they are cameras, pass {tree.format_pattern_option({len(parent): 'camera'})}.",
            )


def _infer_cameras(
    tree: _DirectoryTree,
    levels: list[int],
    embed: EmbedFunction | None,
    known_cameras: Collection[str],
) -> list[str]:
    innermost_first = [
        "/".join((file_name, *parts[:0:-1]))
        for file_name, parts in zip(tree.file_names, tree.image_directories, strict=True)
    ]
    numbers = parse_camera_numbers(innermost_first)
    known_keys = set(map(get_camera_key, known_cameras))
    empty_labels = [""] * len(tree.paths)
    if not numbers and get_camera_key(tree.root.name) in known_keys:
        return [tree.root.name] * len(tree.paths)
    if not levels:
        return numbers or empty_labels
    level = levels[0]
    directories = tree.get_level_names(level)
    unique_names = sorted(set(directories) - {""})
    # Two directories may each contain a "cam1", so numbers win only if they subdivide a directory.
    if numbers and not is_functional_dependency(directories, numbers):
        return numbers
    if parse_camera_numbers(unique_names):
        return (
            numbers
            if numbers and level and is_functional_dependency(numbers, directories)
            else directories
        )
    groups = tree.group_by_directory(level)
    content = classify_directories(groups, embed)
    are_known = all(
        get_camera_key(name) in known_keys and not name.isdecimal() for name in unique_names
    )
    # A directory of one person seen by many cameras would contain several camera numbers.
    if (
        content is DirectoryContent.SEVERAL_PEOPLE
        or are_known
        or (numbers and content is DirectoryContent.PROBABLY_SEVERAL_PEOPLE)
    ):
        if len(levels) > 1 and not (numbers or are_known):
            _reject_ambiguous_camera_level(tree, level, levels[1], embed)
        return directories
    if numbers:
        return numbers
    are_tracks = content is DirectoryContent.ONE_PERSON and len(groups) >= _MIN_TRACK_DIRECTORIES
    if are_tracks and levels == [tree.depth - 1]:
        return empty_labels
    track_fields = {level: "track"} | dict.fromkeys(levels[1:2], "camera")
    raise InputError(
        f"The directories {tree.format_example_names(level)} in {tree.root} could be people, "
        "tracks or cameras, and a sample of their images is inconclusive.",
        f"If each is one person, pass {tree.format_pattern_option(track_fields)}.",
        f"If each is a camera, pass {tree.format_pattern_option({level: 'camera'})}.",
    )


def _reject_ambiguous_camera_level(
    tree: _DirectoryTree, outer_level: int, inner_level: int, embed: EmbedFunction | None
) -> None:
    content = classify_directories(tree.group_by_directory(inner_level), embed)
    inner_names = tree.get_level_names(inner_level)
    are_numbered = all(name[-1].isdecimal() for name in set(inner_names) - {""})
    if content is DirectoryContent.ONE_PERSON or (
        content is DirectoryContent.UNKNOWN and are_numbered
    ):
        return  # The inner directories are tracks, whose backgrounds are uninformative.
    groups = tree.group_paths(zip(tree.get_level_names(outer_level), inner_names, strict=True))
    if not is_outer_level_camera(groups):
        raise InputError(
            f"Either of two directory levels in {tree.root} could be the cameras.",
            *(
                f"For {tree.format_example_names(level)}, "
                f"pass {tree.format_pattern_option({level: 'camera'})}."
                for level in (outer_level, inner_level)
            ),
        )


def _infer_tracks(
    tree: _DirectoryTree, cameras: list[str], embed: EmbedFunction | None
) -> list[str]:
    """Returns the leaf directories, if they subdivide a camera and each shows one person."""
    pairs = list(zip(cameras, tree.image_directories, strict=True))
    directory_counts = Counter(camera for camera, _ in set(pairs))
    parents = {parts[:level] for parts in tree.unique_directories for level in range(len(parts))}
    tracks = [
        "/".join(parts) if directory_counts[camera] > 1 and parts not in parents else ""
        for camera, parts in pairs
    ]
    groups = [paths for track, paths in tree.group_paths(tracks).items() if track]
    if len(groups) > 1 and classify_directories(groups, embed) is DirectoryContent.ONE_PERSON:
        return tracks
    return [""] * len(tracks)
