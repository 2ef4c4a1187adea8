"""Result tables, which the terminal output, the HTML report and metrics.json share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from reid_core.table_output import format_text_table
from reid_core.text import escape_control_characters


class Cell(NamedTuple):
    """A percentage, with its standard deviation if it was measured more than once."""

    mean: float
    std: float | None = None

    @classmethod
    def from_fractions(cls, fractions: ArrayLike) -> Self:
        percentages = 100 * np.ravel(fractions)
        std = float(percentages.std(ddof=1)) if len(percentages) > 1 else None
        return cls(float(percentages.mean()), std)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        return cls(value["mean"], value.get("spread"))

    def to_json(self) -> dict[str, float | None]:
        return {"mean": self.mean, "spread": self.std}

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


class Chart(NamedTuple):
    """The data of a line chart, such as a CMC or ROC curve."""

    x_label: str
    y_label: str
    x: np.ndarray
    lines: dict[str, np.ndarray]  # Percentages, by method.


@dataclass
class Table:
    """One protocol's results. It has no rows if the protocol was not run."""

    key: str  # In metrics.json.
    title: str
    note: str
    rows: dict[str, dict[str, Cell]] = field(default_factory=dict)  # By method, then by column.
    chart: Chart | None = None

    def to_json(self) -> dict[str, Any]:
        rows = {
            method: {column: cell.to_json() for column, cell in row.items()}
            for method, row in self.rows.items()
        }
        return {"title": self.title, "note": self.note, "rows": rows}


def format_table_rows(table: Mapping[str, Any]) -> list[list[str]]:
    """Formats a table of metrics.json as a header and one row per method; empty if it has none."""
    columns = list(dict.fromkeys(column for row in table["rows"].values() for column in row))
    rows = [
        [method, *(str(Cell.from_json(row[name])) if name in row else "" for name in columns)]
        for method, row in table["rows"].items()
    ]
    return [["", *columns], *rows] if rows else []


def format_results(metrics: Mapping[str, Any]) -> str:
    """Formats an experiment's results, as the commands print them.

    Args:
        metrics: The result of `run_experiment`, or the content of its metrics.json.

    Returns:
        The notes and tables, as text.
    """
    lines = [escape_control_characters(note) for note in metrics.get("notes", [])]
    for table in metrics["tables"].values():
        lines += [
            "",
            escape_control_characters(table["title"]),
            escape_control_characters(table["note"]),
        ]
        lines += format_text_table(format_table_rows(table)).splitlines()
    return "\n".join(lines)
