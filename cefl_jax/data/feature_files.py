"""Embedding files: `.npz` with each image's metadata, `.csv`, or `.npy` with the matrix alone."""

import dataclasses
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cefl_jax.data.records import UNKNOWN_LOCATION, Crops, IdentityTable, Record
from reid_core import files, table_output
from reid_core.errors import InputError

FORMAT_VERSION = 1  # Of the `.npz` file.


class Embedded(NamedTuple):
    """Embeddings, with the crops that they were computed from."""

    features: Float[np.ndarray, "n d"]
    crops: Crops
    model: str
    """The model's fingerprint, or "" if it is unknown."""
    checksums: Int[np.ndarray, " n"] | None = None
    """The checksum of each image file, or None if the embeddings were read from a file."""


def write_feature_file(path: Path, embedded: Embedded) -> None:
    """Writes `embedded` as CSV or `.npy` if `path` has that suffix, and otherwise as `.npz`."""
    features, crops, fingerprint, _ = embedded
    columns = {
        "paths": crops.paths.astype(str),
        "cameras": crops.cameras,
        "identities": crops.identities,
    }
    buffer = io.BytesIO()
    if path.suffix.lower() == ".csv":
        header = ["path", "camera", "identity", *(f"f{axis}" for axis in range(features.shape[1]))]
        rows = (
            [*labels, *embedding]
            for *labels, embedding in zip(*columns.values(), features, strict=True)
        )
        text = table_output.format_csv([header]) + table_output.format_csv(rows)
        buffer.write(text.encode(errors="surrogateescape"))
    elif path.suffix.lower() == ".npy":
        np.save(buffer, features)
    else:
        columns["tracks"] = crops.tracks
        columns["tables"] = np.array([table.directory for table in crops.tables], str)
        columns["corrected"] = np.array([table.is_corrected for table in crops.tables], bool)
        np.savez(
            buffer,
            allow_pickle=False,
            format=FORMAT_VERSION,
            model=fingerprint,
            features=features,
            **columns,
        )
    files.write_bytes(path, buffer.getvalue())


def read_feature_file(path: Path) -> Embedded:
    """Reads an `.npz` file from `cefl embed` or from another tool.

    Args:
        path: A file with the arrays `features` and `identities`, and optionally `cameras`,
            `tracks` and `paths`.

    Returns:
        The embeddings, of shape `(n, d)`, and their labels as strings.

    Raises:
        InputError: If an array is missing, the lengths differ or the format is newer.
    """
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        features = arrays["features"]
        identities = arrays["identities"]
        cameras = arrays.get("cameras", [""] * len(features))
        paths = arrays.get("paths", [f"row {index}" for index in range(len(features))])
        tracks = arrays.get("tracks", [""] * len(features))
        rows = zip(paths, cameras, identities, tracks, strict=True)
        crops = Crops.of(Record._make([*map(_format_label, row), UNKNOWN_LOCATION]) for row in rows)
        directories = map(str, arrays.get("tables", ()))
        are_corrected = map(bool, arrays.get("corrected", ()))
        crops = dataclasses.replace(
            crops, tables=tuple(map(IdentityTable, directories, are_corrected))
        )
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} must contain the arrays 'features' and 'identities', and may contain "
            f"'cameras' and 'tracks', all of the same length ({error})."
        ) from error
    files.check_format_version(path, int(arrays.get("format", FORMAT_VERSION)), FORMAT_VERSION)
    return Embedded(features, crops, str(arrays.get("model", "")))


def _format_label(value: object) -> str:
    if isinstance(value, np.floating):
        return "" if np.isnan(value) else str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
