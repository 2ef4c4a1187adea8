"""Formats rows as CSV or as aligned text, with user-supplied strings escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from reid_core.text import escape_control_characters

_FORMULA = re.compile(r"(?!-?\d+\Z)(\s*[=+\-@]|[\t\r])")


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Returns CSV text, with an apostrophe before any cell that a spreadsheet would evaluate."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue()


def escape_cell(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Returns `format_csv(rows)` as UTF-8."""
    text = format_csv(rows)
    # Without a byte-order mark, Excel misreads accents, and saves in another encoding.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def unescape_cell(cell: str) -> str:
    """Removes the apostrophe that protects `cell` from evaluation as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def format_text_table(rows: Iterable[Sequence[object]]) -> str:
    """Returns left-aligned columns, with control characters escaped."""
    cells = [
        [escape_control_characters("" if cell is None else str(cell)) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
