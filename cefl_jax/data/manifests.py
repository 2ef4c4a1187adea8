"""Reads manifests: CSV tables of image paths and their labels."""

import os
from pathlib import Path

from cefl_jax.data.crop_columns import CROP_COLUMNS, parse_crop_locations
from cefl_jax.data.records import Record
from reid_core import csv_reader
from reid_core.errors import InputError, require

_LABEL_COLUMNS = ("camera", "identity", "track")


def read_manifest(path: Path) -> list[Record]:
    """Reads a manifest.

    Args:
        path: The table. Relative image paths are resolved against its directory.

    Returns:
        One record per image. Labels are strings, so `007` differs from `7`.

    Raises:
        InputError: If there are no rows, a row has no path, or an image has conflicting rows.
    """
    record_by_path: dict[str, Record] = {}
    for (lines, cells), location in parse_crop_locations(
        path, csv_reader.read_rows(path, CROP_COLUMNS)
    ):
        image_path = cells["path"].replace("\\", "/")
        require(image_path, f"{path}, line {lines[0]}: there is no image path.")
        labels = (csv_reader.normalise_label(cells.get(name, ""), name) for name in _LABEL_COLUMNS)
        record = Record._make([os.path.normpath(path.parent / image_path), *labels, location])
        if record_by_path.setdefault(record.path, record)[:4] != record[:4]:
            raise InputError(
                f"{path}, line {lines[0]}: {record.path} is listed again, with other labels."
            )
    require(record_by_path, f"{path} lists no images.")
    return list(record_by_path.values())
