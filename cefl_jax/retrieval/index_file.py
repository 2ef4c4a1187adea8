"""The index file format: one memory-mapped file that is only ever replaced atomically.

Line 1 is `cefl-index VERSION`. Line 2 is a JSON header, padded with spaces to a multiple of 64
bytes so that JAX can use the features without copying. The arrays of `_get_array_layout` follow,
without padding. Version 2 has no `result_directories`, and version 1 has no columns either.
"""

import json
import math
import mmap
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from cefl_jax.retrieval.features import Features, IntVector
from reid_core import files
from reid_core.errors import InputError

MAGIC = b"cefl-index "
FORMAT_VERSION = 3
_ALIGNMENT = 64  # Bytes.
NO_CAMERA = -1  # The camera code of an item without a camera.


@dataclass(frozen=True)
class PackedNames:
    """Concatenated UTF-8 strings. A search decodes only those that it returns."""

    end_offsets: Int[np.ndarray, " n"]
    data: UInt8[np.ndarray, " bytes"]

    @classmethod
    def from_strings(cls, names: Iterable[str]) -> "PackedNames":
        """Encodes and concatenates `names`."""
        # Paths that are not valid UTF-8 reach Python as lone surrogates.
        encoded = [name.encode(errors="surrogatepass") for name in names]
        ends = np.cumsum([len(name) for name in encoded], dtype=np.int64)
        return cls(ends, np.frombuffer(b"".join(encoded), np.uint8))

    def decode_rows(self, rows: Iterable[int]) -> list[str]:
        """Returns the names at the indices `rows`."""
        ends = self.end_offsets
        spans = (self.data[ends[row - 1] if row else 0 : ends[row]] for row in rows)
        return [span.tobytes().decode(errors="surrogatepass") for span in spans]


class IndexContents(NamedTuple):
    """Everything that an index file stores."""

    fingerprint: str
    features: Features
    names: PackedNames
    camera_codes: IntVector  # Indices into `camera_names`, or NO_CAMERA.
    camera_names: Sequence[str]
    columns: Mapping[str, np.ndarray]  # Extra numeric or byte columns, with a row per item.
    result_directories: Sequence[str] = ()  # Absolute paths of those that supplied items.


def read_index(path: Path, mapped: bool = True) -> IndexContents:
    """Reads an index file.

    Args:
        path: The file.
        mapped: Whether to memory-map it. Ignored on Windows, which cannot replace a mapped file.

    Returns:
        The contents, which remain valid if the file is replaced.

    Raises:
        InputError: If the file is missing, damaged, not an index or in a newer format.
    """
    if not path.is_file():
        raise InputError(f"{path} is not an index: there is no such file.")
    with path.open("rb") as file:
        _check_version(file.readline(_ALIGNMENT), path)
        try:
            return _read_contents(file, mapped and sys.platform != "win32")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The index {path} is damaged ({error}). Rebuild it.") from error


def write_index(path: Path, contents: IndexContents) -> None:
    """Replaces the file at `path` atomically. The caller must hold its lock."""
    with files.replace_atomically(path) as file:
        _write_contents(file, contents)


def _get_array_layout(header: dict[str, Any]) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the dtype and shape of the features, name offsets, cameras, names and columns."""
    count = header["count"]
    return [
        ("<f4", (count, header["width"])),
        ("<i8", (count,)),
        ("<i4", (count,)),
        ("u1", (header["name_bytes"],)),
        *(
            (column["type"], (count, *column["shape"]))
            for column in header.get("columns", {}).values()
        ),
    ]


def _check_version(line: bytes, path: Path) -> None:
    version = line.removeprefix(MAGIC).strip()
    if not line.startswith(MAGIC) or not version.isdigit():
        raise InputError(f"{path} is not an index, and was not modified.")
    files.check_format_version(path, int(version), FORMAT_VERSION)


def _read_contents(file: BinaryIO, mapped: bool) -> IndexContents:
    header = json.loads(file.readline())
    offset = file.tell() if mapped else 0
    arrays = []
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()
    for dtype, shape in _get_array_layout(header):
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
        offset += arrays[-1].nbytes
    features, name_offsets, camera_codes, name_data, *columns = arrays
    if offset != len(data) or camera_codes.max(initial=NO_CAMERA) >= len(header["cameras"]):
        raise ValueError("its header does not describe its contents")
    return IndexContents(
        fingerprint=header["fingerprint"],
        features=features,
        names=PackedNames(name_offsets, name_data),
        camera_codes=camera_codes,
        camera_names=header["cameras"],
        columns=dict(zip(header.get("columns", ()), columns, strict=True)),
        result_directories=header.get("result_directories", []),
    )


def _write_contents(file: BinaryIO, contents: IndexContents) -> None:
    header = {
        "fingerprint": contents.fingerprint,
        "count": len(contents.features),
        "width": contents.features.shape[1],
        "name_bytes": len(contents.names.data),
        "cameras": list(contents.camera_names),
        "result_directories": list(contents.result_directories),
        "columns": {
            name: {"type": column.dtype.newbyteorder("<").str, "shape": column.shape[1:]}
            for name, column in contents.columns.items()
        },
    }
    lines = MAGIC + f"{FORMAT_VERSION}\n{json.dumps(header)}".encode()
    file.write(lines + b" " * (-(len(lines) + 1) % _ALIGNMENT) + b"\n")
    arrays = (
        contents.features,
        contents.names.end_offsets,
        contents.camera_codes,
        contents.names.data,
    )
    for array, (dtype, _) in zip(
        (*arrays, *contents.columns.values()), _get_array_layout(header), strict=True
    ):
        file.write(np.ascontiguousarray(array, dtype).ravel().data)
