"""Finds a user's crops in image files, directories, manifests and result directories."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from cefl_jax.cameras import unify_camera_names
from cefl_jax.data import result_crops
from cefl_jax.data.discovery.appearance_heuristics import EmbedFunction
from cefl_jax.data.discovery.image_listing import list_images
from cefl_jax.data.discovery.layout_inference import infer_records
from cefl_jax.data.manifests import read_manifest
from cefl_jax.data.records import UNKNOWN_LOCATION, Crops, Record
from cefl_jax.data.result_directory import is_result_directory, resolve_table_to_directory
from reid_core import files, images
from reid_core.errors import InputError, require
from reid_core.text import format_list

Source = str | os.PathLike[str]
Sources = Source | Iterable[Source]
NO_LABELS = "*"
"""The pattern that extracts no labels from paths."""
_PATTERN_FIELDS = ("camera", "identity", "track")
_ACCEPTED_SOURCES = (
    "Expected a directory of images with the camera in each name (c3_0001.jpg), a directory for "
    "each camera, or a CSV file with a 'path' column."
)


def to_source_list(sources: Sources) -> list[Source]:
    """Returns one or several paths as a list.

    Raises:
        InputError: If a path is blank, which would otherwise mean the working directory.
    """
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    require(all(str(path).strip() for path in paths), "A path is empty.")
    return paths


def is_manifest(source: Source) -> bool:
    """Returns whether `source` names a table of images."""
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt") and not Path(source).is_dir()


def find_crops(
    sources: Sources,
    pattern: str = "",
    embed: EmbedFunction | None = None,
    known_cameras: Collection[str] = (),
) -> Crops:
    """Finds images and their labels.

    Args:
        sources: Image files, directories, manifests and result directories.
        pattern: Matches the end of each path: `{camera}_{track}_*.jpg`, or a regular expression
            with groups of those names. By default, labels are inferred from the layout.
        embed: Computes re-ID embeddings for layout inference. `Embedder.find_crops` supplies it.
        known_cameras: Camera names whose spelling takes precedence.

    Returns:
        The crops, with absolute paths.

    Raises:
        InputError: If a source has no images, or the layout is ambiguous.
    """
    source_paths = [
        resolve_table_to_directory(files.make_absolute(source))
        for source in to_source_list(sources)
    ]
    for source in source_paths:
        require(source.exists(), f"{source} does not exist. {_ACCEPTED_SOURCES}")
    manifest_records = [
        record for source in filter(is_manifest, source_paths) for record in read_manifest(source)
    ]
    result_directories = list(filter(is_result_directory, source_paths))
    source_paths = [source for source in source_paths if source not in result_directories]
    # Sources are processed together, so that `crops/*` has the same cameras as `crops`.
    paths = _list_source_images([source for source in source_paths if not is_manifest(source)])
    paths, result_records, tables = result_crops.separate_result_crops(
        result_directories, paths, source_paths, search_ancestors=not pattern
    )
    if pattern == NO_LABELS or not paths:
        path_records = list(map(Record, paths))
    elif pattern:
        path_records = _match_pattern(paths, pattern)
    else:
        path_records = infer_records(paths, source_paths, embed, known_cameras)
    all_records = path_records + manifest_records + result_records
    records = {record.path: record for record in all_records}.values()
    cameras = unify_camera_names((record.camera for record in records), known_cameras)
    crops = Crops.of(
        record._replace(camera=camera) for record, camera in zip(records, cameras, strict=True)
    )
    require(
        crops or not tables,
        f"There are no crops in {format_list(table.directory for table in tables)}.",
    )
    return dataclasses.replace(crops, tables=tables)


def _list_source_images(sources: list[Path]) -> list[str]:
    directories = [source for source in sources if source.is_dir()]
    file_paths = [str(source) for source in sources if not source.is_dir()]
    for path in file_paths:
        is_image = path.lower().endswith(images.IMAGE_SUFFIXES)
        require(is_image, f"{path} is not an image or a CSV file. {_ACCEPTED_SOURCES}")
    paths = file_paths + list_images(directories)
    parents = map(Path, set(map(os.path.dirname, paths)))
    ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
    for directory in directories:
        if directory not in ancestors and not list_images([directory]):
            names = [entry.name for entry in directory.iterdir()]
            contents = format_list(sorted(name for name in names if not files.is_system_file(name)))
            raise InputError(
                f"No images in {directory}, only: {contents or 'nothing'}. {_ACCEPTED_SOURCES}"
            )
    return list(dict.fromkeys(paths))


def _match_pattern(paths: list[str], pattern: str) -> list[Record]:
    regex = _compile_pattern(pattern)
    records = []
    for path in paths:
        match = regex.search(Path(path).as_posix())
        if not match:
            raise InputError(f"{path} does not match the pattern {pattern}")
        records.append(Record(path, sighting=UNKNOWN_LOCATION, **match.groupdict("")))
    return records


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    if "(?P<" in pattern:
        anchored = pattern.replace("^", "(?<=/)", 1) if pattern[0] == "^" else pattern
        expression = f"(?:{anchored})[^/]*$"
    else:
        expression = re.escape(pattern.replace("\\", "/")).replace(r"\*", "[^/]*")
        expression = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+?)", expression)
        expression = f"(?i)/{expression}(?:\\.[a-z]+)*$"
    try:
        regex = re.compile(expression)
    except re.error as error:
        raise InputError(f"The pattern {pattern} is invalid: {error}") from error
    if not regex.groupindex or not set(regex.groupindex) <= set(_PATTERN_FIELDS):
        raise InputError(
            f"The pattern {pattern} must name {{camera}}, {{identity}} or {{track}}, and no other "
            "field. For example: {camera}_{track}_*.jpg"
        )
    return regex
