"""Finds the entries of an index that are deleted crops."""

from pathlib import Path
from typing import NamedTuple

from cefl_jax.data.crop_identity import CHECKSUM_COLUMN, read_checksums, resolve_parent_symlinks
from cefl_jax.data.tombstones import Tombstones
from cefl_jax.retrieval.index import Index


class IndexMatches(NamedTuple):
    """Names of index entries."""

    deleted_crops: list[str]
    reused_paths: list[str]
    """At the path of a deleted crop, with other content. They may show anyone."""


def match_index_entries(index: Index, tombstones: Tombstones) -> IndexMatches:
    """Returns the entries that match a tombstone by content, wherever their files now are.

    Args:
        index: An entry without a stored checksum is matched by its file, or else by its path.
        tombstones: A crop whose content was never recorded matches by its path.
    """
    matches = IndexMatches([], [])
    column = index.columns.get(CHECKSUM_COLUMN)
    stored_crcs = [-1] * len(index) if column is None else column.tolist()
    real_paths = resolve_parent_symlinks(index.names)
    for name, real_path, stored_crc in zip(index.names, real_paths, stored_crcs, strict=True):
        has_crc = stored_crc >= 0
        crc = str(stored_crc) if has_crc else read_checksums(name).crc
        is_unverified = tombstones.contains("unverified_path", real_path)
        if is_unverified or _has_deleted_content(name, crc, tombstones):
            matches.deleted_crops.append(name)
        elif tombstones.contains("path", real_path):
            # An entry without a CRC may predate the file that is now at its path.
            (matches.reused_paths if has_crc else matches.deleted_crops).append(name)
    return matches


def _has_deleted_content(path: str, crc: str, tombstones: Tombstones) -> bool:
    """A 31-bit `crc` collides, so the file name or the SHA-256 must confirm it."""
    if tombstones.contains("picture", Path(path).name, crc):
        return True
    return tombstones.contains("checksum", crc) and tombstones.contains(
        "sha256", read_checksums(path).sha256
    )
