"""Parses a text table of boxes: in MOTChallenge's column order, or with a header."""

import csv
import math
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data.records import check_image_count
from reid_core import csv_reader
from reid_core.errors import InputError, require

_EXPECTED = (
    "Expected rows of frame, track (or -1), x, y, width, height and an optional confidence, "
    "or a header that names the columns."
)
_MAX_VALUE = 1e12
_ID_SUFFIX = "(id|no|nr|num|number|idx|index)?"
# Header patterns, after lowercasing and after removal of punctuation and of `_HEADER_AFFIX`.
_ROLE_PATTERNS = {
    "frame": f"frames?{_ID_SUFFIX}",
    "track": f"(track(er|ing|let)?|object|obj|person|target|identity|p)?{_ID_SUFFIX}",
    "confidence": "(det(ection)?|track|class)?(conf(idence)?(score)?|score|prob(ability)?)|flag",
    "class": f"(object)?(class|cls|category|label)({_ID_SUFFIX}|name|label)",
    "x_min": "x|x0|x1|left|xmin|minx|xleft|leftx|tlx|xtl|topleftx|xtopleft",
    "y_min": "y|y0|y1|top|ymin|miny|ytop|topy|tly|ytl|toplefty|ytopleft",
    "x_centre": "cx|xc|xmid|midx|x(center|centre|centroid)|(center|centre|centroid)x",
    "y_centre": "cy|yc|ymid|midy|y(center|centre|centroid)|(center|centre|centroid)y",
    "x_max": "x2|right|xmax|maxx|xright|rightx|brx|xbr|bottomrightx",
    "y_max": "y2|bottom|ymax|maxy|ybottom|bottomy|bry|ybr|bottomrighty",
    "x_size": "w|width",
    "y_size": "h|height",
}
_HEADER_AFFIX = re.compile(r"^(boundingbox|bbox|box|bb)|(px|pixels?)$")
_MOT_COLUMNS = ("frame", "track", "x_min", "y_min", "x_size", "y_size", "confidence")
_MOT_CLASS_INDEX = 7  # In MOT16's ground truth, and in most trackers' output.


class BoxTable(NamedTuple):
    """A file's non-empty boxes, in the file's order."""

    rows: np.ndarray
    """`(n, 7)`: frame, track, left, top, width, height and confidence."""
    line_numbers: np.ndarray
    """`(n,)`, from 1."""
    classes: np.ndarray
    """`(n, k)` text of the file's `k` class columns, such as an ID and a name."""


class _Header(NamedTuple):
    cells: list[str]
    role_indices: dict[str, int]
    class_indices: list[int]


def parse_box_table(path: Path) -> BoxTable:
    """Parses a detections file. Raises `InputError` with the line number of an invalid row."""
    require(path.is_file(), f"{path} is not a file. {_EXPECTED}")
    text = csv_reader.read_text(path)
    check_image_count(text.count("\n"))
    lines = text.splitlines()
    values = np.empty((len(lines), 9))  # A row, then the two MOT columns that follow it.
    line_numbers: list[int] = []
    classes = []
    header = None
    header_error = ""  # A title row is no error if a valid header follows it.
    for line_number, line in enumerate(lines, start=1):
        cells = _split_cells(line)
        if not any(cells) or (header and cells == header.cells):
            continue
        is_comment = cells[0].startswith(("#", "sep="))
        if header is None and not line_numbers and not any(map(_is_number, cells)):
            try:
                header = _parse_header(_split_cells(line.lstrip("# ")) if is_comment else cells)
            except ValueError as error:
                header_error = header_error if is_comment else f"line {line_number}: {error}"
            continue
        if is_comment:
            continue
        if header is None and header_error:
            break
        try:
            row = _parse_named_row(cells, header) if header else _parse_positional_row(cells)
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}. {_EXPECTED}") from error
        if min(row[4:6]) > 0:  # Clipping at the frame's edge can leave an empty box.
            values[len(line_numbers), : len(row)] = row
            line_numbers.append(line_number)
            indices = header.class_indices if header else [_MOT_CLASS_INDEX]
            classes.append([normalise_class(_get_cell(cells, index)) for index in indices])
    require(header or not header_error, f"{path}, {header_error}. {_EXPECTED}")
    values = values[: len(line_numbers)]
    row_classes = np.array(classes, str) if classes else np.empty((0, 0), str)
    if header is None and not _has_positional_classes(path, values, row_classes):
        row_classes = row_classes[:, :0]
    return BoxTable(values[:, :7].copy(), np.array(line_numbers), row_classes)


def normalise_class(cell: str) -> str:
    """Returns a class value in the form used for comparison: `Person` as `person`, `2.0` as `2`."""
    if _is_number(cell):
        return f"{float(cell):g}"
    return unicodedata.normalize("NFKC", cell).casefold().strip(" .*_'")


def _split_cells(line: str) -> list[str]:
    """A comma that is quoted, or beside semicolons or tabs, is a decimal separator."""
    if len(re.findall(r"[;\t]", line.strip())) >= 4 and not re.search(r",\s", line.strip()):
        cells = re.split(r"[;\t]", line.replace('"', "").strip(" "))
    elif line.count(",") >= 4:
        cells = next(csv.reader([line], skipinitialspace=True)) if '"' in line else line.split(",")
    else:
        cells = re.split(r"\s*,\s*|\s+", line.replace('"', "").strip())
    return [cell.strip().replace(",", ".") for cell in cells]


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _parse_header(cells: list[str]) -> _Header:
    names = [_HEADER_AFFIX.sub("", re.sub(r"[\W_]", "", cell).lower()) for cell in cells]
    if "x0" in names:  # The corners are (x0, y0) and (x1, y1).
        names = [{"x1": "x2", "y1": "y2"}.get(name, name) for name in names]
    matches = {
        role: [i for i, name in enumerate(names) if name and re.fullmatch(pattern, name)]
        for role, pattern in _ROLE_PATTERNS.items()
    }
    # A bare `id` or `index` may be a row number, so `track_id` has priority.
    matches["track"] = [i for i in matches["track"] if names[i] not in ("index", "idx")]
    matches["track"].sort(key=lambda index: not names[index].startswith("track"))
    # The first match counts: MOTChallenge's trailing x and y are world coordinates.
    role_indices = {role: indices[0] for role, indices in matches.items() if indices}
    if "frame" not in role_indices:
        raise ValueError("the header has no frame column")
    for axis, size_name in ("x", "width"), ("y", "height"):
        origins = [role for role in (f"{axis}_min", f"{axis}_centre") if role in role_indices]
        if not origins:
            raise ValueError(f"the header has no {axis}, {axis}1 or {axis}_center column")
        if len(origins) == 2:
            del role_indices[max(origins, key=role_indices.__getitem__)]
        if {f"{axis}_min", f"{axis}_max"} <= role_indices.keys():
            role_indices.pop(f"{axis}_size", None)  # Beside corners, it may be the image's size.
        elif f"{axis}_size" not in role_indices:
            raise ValueError(f"the header has no {size_name} or {axis}2 column")
    role_indices.pop("class", None)
    return _Header(cells, role_indices, matches["class"])


def _parse_named_row(cells: list[str], header: _Header) -> list[float]:
    fields = {"track": -1.0, "confidence": 1.0}
    for role, index in header.role_indices.items():
        if cell := _get_cell(cells, index):
            fields[role] = float(cell)
        elif role not in fields:
            raise ValueError(f"column {index + 1} is empty")
    for axis in "xy":
        if f"{axis}_size" not in fields:
            fields[f"{axis}_size"] = fields[f"{axis}_max"] - fields[f"{axis}_min"]
        if f"{axis}_min" not in fields:
            fields[f"{axis}_min"] = fields[f"{axis}_centre"] - fields[f"{axis}_size"] / 2
    return _validate_row([fields[role] for role in _MOT_COLUMNS])


def _parse_positional_row(cells: list[str]) -> list[float]:
    """Returns the row and columns 8 and 9, which are NaN if they are missing or not numbers."""
    while not cells[-1]:
        cells.pop()
    if not 6 <= len(cells) <= 10:
        raise ValueError(f"there are {len(cells)} columns, not 6 to 10")
    extras = [float(cell) if _is_number(cell) else math.nan for cell in [*cells[7:], "", ""][:2]]
    if len(cells) < 10 and math.isfinite(extras[1]):
        extras[1] = 0  # Only a row of ten columns can have world coordinates.
    return _validate_row([float(cell) for cell in [*cells, "1"][:7]]) + extras


def _validate_row(row: list[float]) -> list[float]:
    frame, track, _, _, width, height, _ = row
    if not all(abs(value) <= _MAX_VALUE for value in row):
        raise ValueError(f"a value is NaN or exceeds {_MAX_VALUE:g}")
    if frame < 0 or frame % 1 or track % 1:
        raise ValueError("frame and track must be integers, and frame must be >= 0")
    if min(width, height) < 0:
        raise ValueError("the width or height is negative")
    return [frame, max(track, -1), *row[2:]]


def _has_positional_classes(path: Path, values: np.ndarray, row_classes: np.ndarray) -> bool:
    """Column 8 is a class in MOT16, but a world coordinate or -1 in MOT15."""
    if not len(values):
        return False
    seventh, eighth, ninth = values[:, 6:].T
    is_fraction = (eighth >= 0).all() and (eighth <= 1).all() and (eighth % 1).any()
    require(
        not (is_fraction and (seventh % 1 == 0).all() and seventh.min() == 0),
        f"{path}: column 7 looks like a class or a flag, and column 8 like a confidence. "
        "Add a header, such as frame,id,x,y,width,height,class,confidence.",
    )
    if np.isnan(eighth).all():
        return bool(np.isin(row_classes, "person").any())
    return bool(((eighth >= 0) & (eighth % 1 == 0)).all() and not (np.abs(ninth) > 1).any())
