"""Reads CSV tables with any common delimiter, header spelling and number format."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from reid_core import log, table_output
from reid_core.errors import InputError
from reid_core.text import format_list

ID_SUFFIX_PATTERN = "(?:id|no|nr|num|number|name|index|idx|code|label)?"
"""A regular expression for the words that may follow a noun in a header, as in `Camera No.`."""
CAMERA_HEADER = f"cam(?:era)?{ID_SUFFIX_PATTERN}|(?:id|no|nr|number|name)(?:of)?camera"
PERSON_HEADER = f"(?:identity|person){ID_SUFFIX_PATTERN}|pid|label"
TRACK_HEADER = f"track(?:let|er|ing)?{ID_SUFFIX_PATTERN}"
_AMBIGUOUS_HEADER_PATTERNS = {
    "camera": r"[ck][aá]m[eé]?ra|(?<![a-z])cams?(?![a-z])",
    "track": r"track",
}
_MISSING_CAMERA_VALUES = ("", "#N/A")  # NA is a plausible camera name.
_MISSING_VALUES = (
    *_MISSING_CAMERA_VALUES,
    "NA",
    "N/A",
    "n/a",
    "<NA>",
    "nan",
    "NaN",
    "null",
    "NULL",
    "none",
    "None",
)
_HEADER_SEARCH_ROWS = 20  # Non-empty rows at the start of a file.
_MAX_ROWS = 20_000_000  # Rows in one table, which is read into memory whole.

_RawRow = tuple[range, list[str]]


class Row(NamedTuple):
    """One row of a table."""

    lines: range
    """Its line numbers in the file, from 1."""
    cells: dict[str, str]
    """Its cells by column role, for the roles that the table has."""


class Columns(NamedTuple):
    """The roles that a table's columns may have."""

    headers: Mapping[str, str]
    """For each role, a regular expression for its header in lower case without punctuation."""
    required: Collection[str]
    """The roles that the header must contain."""
    extras: Collection[str] = ()
    """Roles that are ignored, rather than rejected, if several columns match them."""

    def match_roles(self, header: list[str]) -> list[str | None]:
        """Returns the role of each cell of `header`, or None if it has none."""
        return [self._match_role(cell) for cell in header]

    def _match_role(self, cell: str) -> str | None:
        word = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell)).lower()
        roles = (role for role, pattern in self.headers.items() if re.fullmatch(pattern, word))
        return next(roles, None)


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 file, without a BOM. Raises `InputError` for other encodings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from error


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Reads a table.

    Args:
        path: A UTF-8 file, delimited by commas, semicolons, tabs or vertical bars.
        columns: The roles to extract.

    Yields:
        The non-empty rows below the header, except repeats of the header.

    Raises:
        InputError: If the header is missing or ambiguous, or a row is malformed.
    """
    text = read_text(path)
    if text.count("\n") - _HEADER_SEARCH_ROWS > _MAX_ROWS:
        raise InputError(f"{path} has more than {_MAX_ROWS:,} rows, which is the limit.")
    try:
        _, header, rows = _find_header(path, text, columns)
        roles = _validate_header(path, header, columns)
        for lines, cells in rows:
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {lines[0]}: more cells than the header has. Quote commas."
                )
            if cells != header:
                pairs = itertools.zip_longest(roles, cells, fillvalue="")
                yield Row(
                    lines,
                    {role: table_output.unescape_cell(cell or "") for role, cell in pairs if role},
                )
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file: {error}") from error


def read_layout(path: Path, columns: Columns) -> tuple[str, list[str | None]]:
    """Returns the delimiter of a table that `read_rows` accepts, and the role of each column."""
    delimiter, header, _ = _find_header(path, read_text(path), columns)
    roles = columns.match_roles(header)
    return delimiter, [role if roles.count(role) == 1 else None for role in roles]


def normalise_label(cell: str, role: str) -> str:
    """Normalises a label.

    No-break spaces and full-width digits become ASCII. 3.0 becomes 3, because data frames store an
    integer column with missing values as floats.

    Args:
        cell: The text in the table.
        role: The column's role, such as `camera`, `identity` or `track`.

    Returns:
        The label, or "" for a missing value.
    """
    # A camera keeps its spelling, because names are compared by their camera key.
    normalised = unicodedata.normalize("NFC" if role == "camera" else "NFKC", cell)
    is_missing = normalised in (_MISSING_CAMERA_VALUES if role == "camera" else _MISSING_VALUES)
    return "" if is_missing else re.sub(r"^(-?\d+)\.0+$", r"\1", normalised)


def parse_number(cell: str) -> float | None:
    """Parses a number with a decimal point or comma. A missing value is None.

    Raises:
        ValueError: If `cell` is not a number.
    """
    if cell in _MISSING_VALUES:
        return None
    normalised = (
        unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    )
    if not re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d\d?)?", normalised, re.IGNORECASE):
        raise ValueError(f"{cell!r} is not a number")
    return float(normalised)


def _parse_rows(text: str, delimiter: str) -> Iterator[_RawRow]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield range(first_line, reader.line_num + 1), stripped
        first_line = reader.line_num + 1


def _find_header(
    path: Path, text: str, columns: Columns
) -> tuple[str, list[str], Iterator[_RawRow]]:
    """Returns the delimiter, the header, which matches most roles, and the later rows."""
    candidates = [
        (sum(map(bool, roles)), len(cells), -lines[0], delimiter)
        for delimiter in "\t;|,"
        for lines, cells in itertools.islice(_parse_rows(text, delimiter), _HEADER_SEARCH_ROWS)
        if set(columns.required) <= set(roles := columns.match_roles(cells))
    ]
    if not candidates:
        optional = [
            role for role in columns.headers if role not in (*columns.required, *columns.extras)
        ]
        raise InputError(
            f"{path} needs a header with {format_list(map(repr, columns.required))}"
            f"{f'; it may add {format_list(map(repr, optional))}' * bool(optional)}. "
            f"It starts with {text[:80]!r}."
        )
    _, _, negative_line, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    rows = (row for row in _parse_rows(text, delimiter) if row[0][0] >= -negative_line)
    return delimiter, next(rows)[1], rows


def _validate_header(path: Path, header: list[str], columns: Columns) -> list[str | None]:
    roles = columns.match_roles(header)
    for role in columns.headers:
        names = [name for name, other in zip(header, roles, strict=True) if other == role]
        if len(names) > 1 and role not in columns.extras:
            raise InputError(f"{path}: {' and '.join(names)} could each be the {role}. Rename one.")
    roles = [role if roles.count(role) == 1 else None for role in roles]
    ignored = [name for name, role in zip(header, roles, strict=True) if name and not role]
    for name, (role, pattern) in itertools.product(ignored, _AMBIGUOUS_HEADER_PATTERNS.items()):
        if role not in roles and re.search(pattern, name, re.IGNORECASE):
            raise InputError(
                f"{path}: is the column '{name}' the {role}? If so, rename it to '{role}'. "
                "If not, rename or delete it."
            )
    if ignored:
        log.info(f"Ignored these columns of {path}: {format_list(ignored)}.")
    return roles
