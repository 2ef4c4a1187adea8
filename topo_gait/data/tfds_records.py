"""Reads the TFDS records that `tfds.prepare` writes, as if their directory were an archive."""

import functools
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any

from reid_core.dependencies import require_module

type _Example = dict[str, Any]


def is_tfds_directory(directory: Path) -> bool:
    return (directory / "dataset_info.json").is_file() and (directory / "features.json").is_file()


def list_walks(directory: Path) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Yields each walk's name and file paths. A path starts with the index of its record."""
    for index in range(len(_open_data_source(directory))):
        example = _open_data_source(directory)[index]
        name = (example[key].decode() for key in ("person", "walk", "view"))
        yield tuple(filter(None, name)), tuple(_get_file_paths(index, example))


def read_files(directory: Path, files: Set[str]) -> Iterator[tuple[str, bytes]]:
    """Yields the path and content of every file in the records that contain one of `files`."""
    for index in {int(file.partition("/")[0]) for file in files}:
        example = _open_data_source(directory)[index]
        yield from zip(_get_file_paths(index, example), example["contents"], strict=True)


def _get_file_paths(index: int, example: _Example) -> list[str]:
    return [f"{index}/{file.decode()}" for file in example["files"]]


@functools.cache
def _open_data_source(directory: Path) -> Sequence[_Example]:
    require_module("tensorflow_datasets", "Reading TFDS records")
    import tensorflow_datasets as tfds  # Slow to import, and most runs do not need it.

    examples: Sequence[_Example] = tfds.builder_from_directory(directory).as_data_source("walks")
    return examples
