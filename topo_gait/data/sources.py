"""Finds and reads the files of each walk, in directories, archives and TFDS records."""

import os
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from reid_core.errors import InputError, require
from reid_core.text import get_natural_sort_key
from topo_gait.data import tfds_records

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".pbm")
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
_ARRAY_SUFFIXES = (".npy", ".pkl")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_FILE_BYTES = 2**31
_BATCHES_PER_ZIP = 8
# zipfile raises RuntimeError for an encrypted member.
_READ_ERRORS = (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class WalkSource(NamedTuple):
    """The files of one walk: a directory's images in natural order, or one array or video."""

    name: tuple[str, ...]  # The path's parts below the root, without the suffix.
    container: Path  # A directory or an archive.
    files: tuple[str, ...]  # Paths relative to `container`.

    @property
    def location(self) -> str:
        """The path of the walk's file, or of its image directory."""
        path = self.container / self.files[0]
        return str(path.parent if has_suffix(path.name, IMAGE_SUFFIXES) else path)


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes)


def find_sources(root: Path) -> list[WalkSource]:
    """Lists every walk at or below `root`, in natural order. Other files are ignored."""
    require(root.exists(), f"{root} does not exist")
    if tfds_records.is_tfds_directory(root):
        walks = tfds_records.list_walks(root)
        return _sort_sources(WalkSource(name, root, files) for name, files in walks)
    directory = root if root.is_dir() else root.parent
    files = list(_list_files(root)) if root.is_dir() else [root.name]
    sources = list(_group_files(directory, files))
    for file in files:
        if has_suffix(file, _ARCHIVE_SUFFIXES):
            sources += _find_archive_sources(directory, PurePosixPath(file))
    return _sort_sources(sources)


def group_into_batches(sources: Iterable[WalkSource]) -> list[list[WalkSource]]:
    """Groups walks for `read_batch`, so that each archive is opened only a few times.

    A compressed tar can only be read sequentially, and opening a zip reads its whole index.
    """
    batches = defaultdict(list)
    for index, source in enumerate(sources):
        if source.container.is_file():
            index %= 1 if _is_tar(source.container) else _BATCHES_PER_ZIP
        batches[source.container, index].append(source)
    return list(batches.values())


def read_batch(batch: list[WalkSource]) -> Iterator[tuple[WalkSource, list[bytes]]]:
    """Yields each walk of `batch` with its files' contents, as soon as all of them are read."""
    source_by_file = {file: source for source in batch for file in source.files}
    pending: dict[str, dict[str, bytes]] = defaultdict(dict)
    for file, content in _read_files(batch[0].container, source_by_file.keys()):
        source = source_by_file[file]
        contents = pending[source.files[0]]
        contents[file] = content
        if len(contents) == len(source.files):
            yield source, [contents.pop(name) for name in source.files]


def read_source(source: WalkSource) -> list[bytes]:
    """Returns the contents of one walk's files."""
    return next(read_batch([source]))[1]


def _sort_sources(sources: Iterable[WalkSource]) -> list[WalkSource]:
    return sorted(sources, key=lambda source: get_natural_sort_key("/".join(source.name)))


def _list_files(root: Path) -> Iterator[str]:
    visited = set()
    for directory_name, subdirectories, files in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        visited.add(directory.resolve())
        subdirectories[:] = [
            name
            for name in subdirectories
            if _is_visible(name) and (directory / name).resolve() not in visited
        ]
        prefix = directory.relative_to(root).as_posix()
        yield from (f"{prefix}/{file}" for file in files if _is_visible(file))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _is_tar(container: Path) -> bool:
    return container.is_file() and not has_suffix(container.name, (".zip",))


def _group_files(container: Path, files: Iterable[str]) -> Iterator[WalkSource]:
    images_by_directory = defaultdict(list)
    for file in files:
        *directories, filename = (part for part in file.split("/") if part not in (".", "..", ""))
        if not all(map(_is_visible, [*directories, filename])):
            continue
        if has_suffix(filename, IMAGE_SUFFIXES):
            images_by_directory[tuple(directories)].append(file)
        elif has_suffix(filename, _ARRAY_SUFFIXES + VIDEO_SUFFIXES):
            stem = filename.rpartition(".")[0]
            # OpenGait repeats the directory's name, as in 090/090.pkl.
            is_repeated = directories[-1:] == [stem] and has_suffix(filename, (".pkl",))
            name = directories if is_repeated else [*directories, stem]
            yield WalkSource(tuple(name), container, (file,))
    for directory, images in images_by_directory.items():
        yield WalkSource(directory, container, tuple(sorted(images, key=get_natural_sort_key)))


def _find_archive_sources(directory: Path, file: PurePosixPath) -> Iterator[WalkSource]:
    """Treats an archive as a directory of the same name, whether or not it contains one."""
    path = directory / file
    stem = re.sub(r"(\.tar)?\.\w+$", "", file.name, flags=re.IGNORECASE)
    with _convert_read_errors(path):
        if _is_tar(path):
            with tarfile.open(path) as tar:
                members = [member.name for member in tar if member.isfile()]
        else:
            with zipfile.ZipFile(path) as archive:
                members = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    for source in _group_files(path, dict.fromkeys(members)):
        inner_name = source.name[1:] if source.name[:1] == (stem,) else source.name
        yield source._replace(name=(*file.parent.parts, stem, *inner_name))


def _read_files(container: Path, files: Set[str]) -> Iterator[tuple[str, bytes]]:
    def check_size(file: str, size: int) -> None:
        require(size <= _MAX_FILE_BYTES, f"{container / file} is over 2 GiB: trim it to one walk")

    with _convert_read_errors(container):
        if tfds_records.is_tfds_directory(container):
            yield from tfds_records.read_files(container, files)
        elif container.is_dir():
            for file in files:
                check_size(file, (container / file).stat().st_size)
                yield file, (container / file).read_bytes()
        elif _is_tar(container):
            with tarfile.open(container) as tar:
                for member in tar:
                    if member.name in files and (stream := tar.extractfile(member)):
                        check_size(member.name, member.size)
                        yield member.name, stream.read()
        else:
            with zipfile.ZipFile(container) as archive:
                for file in files:
                    check_size(file, archive.getinfo(file).file_size)
                    yield file, archive.read(file)


@contextmanager
def _convert_read_errors(container: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"cannot read {container}: {error}") from error
