"""Identifies a crop file by its content, which survives a move, and by its canonical path."""

import functools
import hashlib
import os
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from cefl_jax.data.records import read_file

CHECKSUM_COLUMN = "checksum"  # Stores `CropChecksums.crc` in `crops.csv` and in an index.


class CropChecksums(NamedTuple):
    """The checksums of a crop file. Both are empty if its content is unknown."""

    crc: str = ""
    """The 31-bit CRC that indexes store, in decimal. It collides in a large index."""
    sha256: str = ""
    """In hexadecimal. It confirms a match of `crc`."""


def compute_checksum(content: bytes) -> int:
    """Returns the upper 31 bits of the CRC-32 of `content`, which fit a non-negative int32."""
    return zlib.crc32(content) >> 1


def read_checksums(path: str) -> CropChecksums:
    """Returns the checksums of the file at `path`, which are empty if it cannot be read."""
    try:
        content = read_file(path)
    except OSError:
        return CropChecksums()
    return CropChecksums(str(compute_checksum(content)), hashlib.sha256(content).hexdigest())


def resolve_parent_symlinks(paths: Iterable[str]) -> list[str]:
    """Returns the `paths` with symbolic links resolved in every component but the last."""
    resolve = functools.cache(os.path.realpath)
    return [f"{resolve(parent)}{os.sep}{name}" for parent, name in map(os.path.split, paths)]
