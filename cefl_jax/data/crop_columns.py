"""The columns of a table of crops, which manifests and result directories share."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cefl_jax.data.records import LOCATION_COLUMNS, UNKNOWN_LOCATION, CropLocation
from reid_core import csv_reader, log
from reid_core.csv_reader import Columns, Row

_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([.,\s']\d{3})+")  # With thousands separators.
CROP_COLUMNS = Columns(
    {
        "path": "(?:image|img|file|imagefile)(?:path|name)?|(?:crop)?path",
        "camera": csv_reader.CAMERA_HEADER,
        "identity": csv_reader.PERSON_HEADER,
        "track": csv_reader.TRACK_HEADER,
        "frame": f"frame{csv_reader.ID_SUFFIX_PATTERN}",
        "seconds": "(?:time)?(?:seconds?|secs?)|times",
        **{name: name for name in "xywh"},
    },
    required=["path"],
    extras=LOCATION_COLUMNS,
)


def parse_crop_locations(path: Path, rows: Iterable[Row]) -> Iterator[tuple[Row, CropLocation]]:
    """Parses the frame, time and box columns of a table.

    These columns are optional, so one with a non-numeric value is ignored with a warning.

    Args:
        path: The table, for messages.
        rows: Its rows.

    Yields:
        Each row, and its crop's location in the video.
    """
    rows = list(rows)
    columns = [
        _parse_numeric_column(path, rows, name) if rows and name in rows[0].cells else None
        for name in LOCATION_COLUMNS
    ]
    has_values = any(columns)
    for index, row in enumerate(rows):
        values = (column[index] if column else None for column in columns)
        yield row, CropLocation._make(values) if has_values else UNKNOWN_LOCATION


def _parse_numeric_column(path: Path, rows: list[Row], name: str) -> list[float | None] | None:
    cells = [row.cells[name] for row in rows]
    # Frames are integers, so 1,412 has a thousands separator, and so has 1,000 in the same column.
    if name == "frame" and any(
        _GROUPED_INTEGER.fullmatch(cell) and cell[-3:] != "000" for cell in cells
    ):
        cells = [
            re.sub(r"\D", "", cell) if _GROUPED_INTEGER.fullmatch(cell) else cell for cell in cells
        ]
    has_decimal_points = any("." in cell for cell in cells)
    values = []
    for row, cell in zip(rows, cells, strict=True):
        try:
            value = csv_reader.parse_number(cell)
            if has_decimal_points and "," in cell:
                raise ValueError(f"{cell!r} has a comma, but other rows have decimal points")
            if name == "frame" and value and value % 1:
                raise ValueError(f"{cell!r} is not an integer")
        except ValueError as error:
            log.warn(f"{path}, line {row.lines[0]}: {error}, so the column '{name}' is not used.")
            return None
        values.append(value)
    return values
