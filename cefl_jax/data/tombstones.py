"""`forgotten.csv`: salted hashes that recognise deleted people, tracks and crops.

Format 1 stored cameras and tracks in clear, and unsalted digests of the rest. Each format 2 hash
is a keyed hash of such a digest, so format 1 is converted without the original values.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from cefl_jax.data.crop_identity import CropChecksums
from reid_core import csv_reader, files, table_output
from reid_core.csv_reader import Columns
from reid_core.errors import InputError
from reid_core.people_table import TrackKey, get_track_key
from reid_core.text import fold_name

TOMBSTONES_FILE = "forgotten.csv"
Kind = Literal[
    "camera",  # A camera with a deleted track.
    "track",
    "unpadded_track",  # A deleted track as a spreadsheet saves it, without leading zeros.
    "path",  # The path of a deleted crop whose content is known.
    "unverified_path",  # The path of a deleted crop whose content is unknown.
    "picture",  # The file name and the CRC of a deleted crop.
    "checksum",  # Its CRC alone.
    "sha256",
]
"""The stored values of the `kind` column."""
_HEADER = ("kind", "hash", "person")
_FORMAT_1_HEADER = ("camera", "track", "person", "path", "picture")
_SALT_KIND = "salt"  # The kind of the row that stores the salt.
_HASH_LENGTH = 24  # Hexadecimal digits.
_SCRYPT_COST = 2**14  # Names have little entropy, so each guess must be slow.


class Tombstones:
    """The content of `forgotten.csv`. Changes are stored by `write`."""

    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._entries: dict[tuple[str, str], str] = {}
        """From kind and hash to the hash of the person, which only a `track` has."""
        self._person_hashes: dict[str, str] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Returns the tombstones in a file of either format, or none if it does not exist."""
        tombstones = cls("h" + secrets.token_hex(16))
        if not path.exists():
            return tombstones
        if "picture" in csv_reader.read_text(path).partition("\n")[0]:
            for cells in _read_cells(path, _FORMAT_1_HEADER):
                tombstones._add_format_1_row(cells)
            return tombstones
        entries = {(row["kind"], row["hash"]): row["person"] for row in _read_cells(path, _HEADER)}
        salts = [value for kind, value in entries if kind == _SALT_KIND]
        if len(salts) != 1:
            raise InputError(f"{path} is damaged: expected 1 salt row, got {len(salts)}.")
        del entries[_SALT_KIND, salts[0]]
        tombstones._salt = salts[0]
        tombstones._entries = entries
        return tombstones

    def write(self, path: Path) -> None:
        """Replaces the file. The rows are sorted, so their order does not group a track's crops."""
        rows = sorted((*key, person) for key, person in self._entries.items())
        files.write_bytes(
            path, table_output.format_csv([_HEADER, (_SALT_KIND, self._salt, ""), *rows]).encode()
        )

    def add_track(self, key: TrackKey, person: str) -> None:
        """Adds a track, under the ID or name that its person has."""
        self._add_track(key, _compute_digest(fold_name(person)))

    def add_crop(self, real_path: str, checksums: CropChecksums) -> None:
        """Adds a crop by its content, or by its path alone if `checksums` is empty."""
        self._add_entry(
            "path" if checksums.sha256 else "unverified_path", _compute_digest(real_path)
        )
        if checksums.sha256:
            self._add_entry("picture", _compute_digest(Path(real_path).name, checksums.crc))
            self._add_entry("checksum", _compute_digest(checksums.crc))
            self._add_entry("sha256", _compute_digest(checksums.sha256))

    def contains(self, kind: Kind, *parts: object) -> bool:
        """Returns whether a value is deleted.

        Args:
            kind: The type of the value.
            parts: The value: the two parts of a `Key` for a track, the file name and the CRC for
                a `picture`, and a single part for the other kinds.
        """
        return (
            bool(self._entries)
            and (kind, self._hash_digest(_compute_digest(*parts))) in self._entries
        )

    def count_entries(self, kind: Kind) -> int:
        """Returns the number of deleted values of one `kind`."""
        return sum(entry_kind == kind for entry_kind, _ in self._entries)

    def count_tracks(self, person: str) -> int:
        """Returns the number of tracks that were deleted under this ID or name."""
        person_hash = self._hash_person(_compute_digest(fold_name(person)))
        return sum(value == person_hash for value in self._entries.values())

    def _add_format_1_row(self, cells: dict[str, str]) -> None:
        self._add_track(get_track_key(cells["camera"], cells["track"]), cells["person"])
        if cells["path"]:
            self._add_entry("path" if cells["picture"] else "unverified_path", cells["path"])
        if cells["picture"]:
            self._add_entry("picture", cells["picture"])

    def _add_track(self, key: TrackKey, person_digest: str) -> None:
        self._add_entry("track", _compute_digest(*key), self._hash_person(person_digest))
        self._add_entry("camera", _compute_digest(key[0]))
        if strip_leading_zeros(key) != key:
            self._add_entry("unpadded_track", _compute_digest(*strip_leading_zeros(key)))

    def _add_entry(self, kind: Kind, digest: str, person_hash: str = "") -> None:
        self._entries[kind, self._hash_digest(digest)] = person_hash

    def _hash_digest(self, digest: str) -> str:
        return _format_hash(hmac.digest(self._salt.encode(), digest.encode(), "sha256"))

    def _hash_person(self, digest: str) -> str:
        if digest not in self._person_hashes:
            value = hashlib.scrypt(
                digest.encode(), salt=self._salt.encode(), n=_SCRYPT_COST, r=8, p=1
            )
            self._person_hashes[digest] = _format_hash(value)
        return self._person_hashes[digest]


def strip_leading_zeros(key: TrackKey) -> TrackKey:
    """Returns the `key` as a spreadsheet saves it: track 007 becomes 7."""
    return key[0], re.sub(r"^0+(?=\d+$)", "", key[1])


def _read_cells(path: Path, header: tuple[str, ...]) -> Iterable[dict[str, str]]:
    columns = Columns({name: name for name in header}, header)
    return (row.cells for row in csv_reader.read_rows(path, columns))


def _compute_digest(*parts: object) -> str:
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return _format_hash(hashlib.sha256(text).digest())


def _format_hash(value: bytes) -> str:
    """The prefix stops a spreadsheet from parsing the hash as a number."""
    return "h" + value.hex()[:_HASH_LENGTH]
