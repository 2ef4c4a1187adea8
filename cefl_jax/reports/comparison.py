"""Compares groups of runs, as a table and as a page of overlaid curves."""

import csv
import dataclasses
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from cefl_jax.reports import plots
from cefl_jax.reports.rendering import render_template
from cefl_jax.reports.scores import Mean, convert_to_rows, transpose_if_wide
from cefl_jax.reports.table_formats import FORMATTERS
from reid_core.errors import InputError, require

_AxisLabels = tuple[str, str]


class Group(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    """The first run's directory, without the prefix that all groups share."""
    settings: dict[str, Any]
    """The settings that differ between groups, by dotted name."""
    seeds: list[int]
    scores: dict[str, Mean]
    """In percent, each with its `mean` and `std`."""
    seconds: Mean | None
    """The duration of a run."""
    histories: list[epath.Path]
    """The `history.csv` of each run that has one."""
    cmc: list[list[float]]
    """The CMC curve of each run, as fractions from rank 1."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Printing it shows the table."""

    groups: list[Group]

    def table(self, format: str = "text") -> str:
        """Returns the table of settings, scores and durations, with a row for each group.

        Args:
            format: `text`, `csv`, `markdown` or `latex`. Only `csv` has unrounded numbers.
        """
        require(format in FORMATTERS, f"format is {format!r}, not one of {', '.join(FORMATTERS)}.")
        rows = self._build_numeric_rows() if format == "csv" else self._build_rounded_rows()
        return FORMATTERS[format](rows)

    def page(self) -> bytes:
        """Returns a self-contained HTML page with the table and the overlaid curves."""
        tables = {"Scores, %": self._build_rounded_rows()}
        return render_template(
            "compare.html", tables=tables, figures=plot_group_curves(self.groups)
        )

    def __str__(self) -> str:
        return self.table()

    def _build_rounded_rows(self) -> list[list[object]]:
        records = [
            {name: str(mean) for name, mean in _get_measurements(group).items()}
            for group in self.groups
        ]
        return transpose_if_wide(self._prepend_settings(records))

    def _build_numeric_rows(self) -> list[list[object]]:
        records = [
            {
                column: value
                for name, score in _get_measurements(group).items()
                for column, value in ((name, score.mean), (f"{name} std", score.std))
            }
            for group in self.groups
        ]
        return self._prepend_settings(records)

    def _prepend_settings(self, records: Sequence[Mapping[str, object]]) -> list[list[object]]:
        setting_rows = convert_to_rows(
            [{"Run": group.name} | group.settings for group in self.groups]
        )
        seed_rows = convert_to_rows([{"Seeds": len(group.seeds)} for group in self.groups])
        rows = zip(setting_rows, seed_rows, convert_to_rows(records), strict=True)
        return [[*settings, *seeds, *scores] for settings, seeds, scores in rows]


def plot_group_curves(groups: Iterable[Group]) -> dict[str, str]:
    """Returns SVG data URLs of the CMC and of each history column, with a line for each group."""
    series_by_plot: dict[_AxisLabels, dict[str, dict[float, Mean]]] = defaultdict(dict)
    names = []
    for group in groups:
        names.append(group.name)
        for labels, points in _read_curves(group).items():
            values_by_x = defaultdict(list)
            for x, y in points:
                values_by_x[x].append(y)
            line = {x: Mean.from_values(values) for x, values in values_by_x.items()}
            series_by_plot[labels][group.name] = line
    return {
        y_label: plots.plot_mean_lines(series, x_label, y_label, names)
        for (x_label, y_label), series in series_by_plot.items()
    }


def _get_measurements(group: Group) -> dict[str, Mean]:
    return group.scores | ({"Seconds": group.seconds} if group.seconds else {})


def _read_curves(group: Group) -> dict[_AxisLabels, list[tuple[float, float]]]:
    """Returns the points of all the group's runs together."""
    curves: dict[_AxisLabels, list[tuple[float, float]]] = defaultdict(list)
    for cmc in group.cmc:
        curves[plots.CMC_AXIS_LABELS] += plots.get_cmc_points(cmc)
    for path in group.histories:
        try:
            for row in csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))):
                epoch = float(row["epoch"])
                for name, cell in row.items():
                    if cell and name not in ("epoch", "step"):
                        curves["epoch", name].append((epoch, float(cell)))
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise InputError(f"{path} is no longer as its run wrote it: {error}") from error
    return curves
