"""Extracts the scores of any kind of run, averages them over seeds, and arranges them in rows."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_METRIC_KEYS = {  # From a column's heading to its key in `metrics.json`.
    "mAP": "mean_ap",
    "Rank-1": "rank1",
    "Rank-5": "rank5",
    "Rank-10": "rank10",
    "mINP": "mean_inp",
}
_MAX_COLUMNS = 16  # A wider table is transposed.


class Mean(NamedTuple):
    """A mean over seeds."""

    mean: float
    std: float | None
    """The sample standard deviation, or None for a single seed."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Mean":
        """Returns the mean and the standard deviation of one or more `values`."""
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def to_json(self) -> dict[str, float | None]:
        """Returns the value under the keys that a sweep's `metrics.json` stores."""
        return {"mean": self.mean, "std": self.std}

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


def extract_scores(
    metrics: Mapping[str, Any], names: Iterable[str] = _METRIC_KEYS
) -> dict[str, float]:
    """Returns a run's scores in percent, by column heading.

    Args:
        metrics: A run's `metrics.json`. It holds retrieval scores, gait tables, or else fractions
            that a recipe measured.
        names: The retrieval scores to return.
    """
    scores = metrics.get("final", metrics)
    if "mean_ap" in scores:
        return {name: 100 * scores[_METRIC_KEYS[name]] for name in names}
    if "tables" in scores:
        return {
            f"{table_name}: {method}: {column}": cell["mean"]
            for table_name, table in scores["tables"].items()
            for method, row in table["rows"].items()
            for column, cell in row.items()
        }
    return {
        name: 100 * value
        for name, value in scores.items()
        if type(value) is float and name != "seconds"
    }


def average_scores(runs: Sequence[Mapping[str, float]]) -> dict[str, Mean]:
    """Returns the mean of each score that all the `runs` have."""
    shared_names = (name for name in runs[0] if all(name in run for run in runs))
    return {name: Mean.from_values([run[name] for run in runs]) for name in shared_names}


def convert_to_rows[Value](records: Sequence[Mapping[str, Value]]) -> list[list[Value | str]]:
    """Returns a header with every key of the `records`, followed by a row for each."""
    header = list(dict.fromkeys(name for record in records for name in record))
    return [[*header], *([record.get(name, "") for name in header] for record in records)]


def transpose_if_wide[Value](rows: list[list[Value]]) -> list[list[Value]]:
    """Returns the `rows`, transposed if the table is very wide, as a gait run's is."""
    is_wide = len(rows[0]) > max(_MAX_COLUMNS, len(rows))
    return [list(column) for column in zip(*rows, strict=True)] if is_wide else rows
