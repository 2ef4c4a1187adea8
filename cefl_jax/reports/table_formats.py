"""Formats a table as text, CSV, Markdown or LaTeX, escaping the cells for each format."""

import re
from collections.abc import Callable, Sequence

from reid_core import table_output
from reid_core.text import escape_control_characters

Rows = Sequence[Sequence[object]]
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=\S)")
_LATEX_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*`"}  # After `\\`, they would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def format_markdown(rows: Rows) -> str:
    """Returns a GitHub Flavored Markdown table. The first row is the header."""
    header, *body = (list(map(_escape_markdown, row)) for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def format_latex(rows: Rows) -> str:
    """Returns a `tabular` that uses the `booktabs` package. The first row is the header."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"
    return "\n".join(lines)


def _escape_markdown(cell: object) -> str:
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", _format_cell(cell))


def _escape_latex(cell: object) -> str:
    return re.sub(
        "-(?=-)", "-{}", _format_cell(cell).translate(_LATEX_ESCAPES)
    )  # LaTeX would make `--` a dash.


def _format_cell(cell: object) -> str:
    return escape_control_characters("" if cell is None else str(cell))


FORMATTERS: dict[str, Callable[[Rows], str]] = {
    "text": table_output.format_text_table,
    "csv": lambda rows: table_output.format_csv(rows).removesuffix("\r\n").replace("\r\n", "\n"),
    "markdown": format_markdown,
    "latex": format_latex,
}
