"""A run's logged metrics: curves for the report and TensorBoard, and `history.csv`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath

from cefl_jax import parallel
from cefl_jax.training.callbacks import Callback
from cefl_jax.training.trainer import Metrics
from reid_core import files, table_output

HISTORY_FILE = "history.csv"
_MAX_CURVE_POINTS = 1000  # Per-step metrics are subsampled to at most this many points.

Series = dict[str, list[tuple[int, float]]]
"""The `(step, value)` points of each metric, by name."""


class Curves:
    """Metric curves, and the points that TensorBoard has not received yet."""

    def __init__(
        self,
        directory: epath.Path,
        series: Series | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._callbacks = callbacks
        self.series = series or {}
        self._directory = directory
        self._pending_points: list[tuple[str, float, int]] = []

    def add_points(self, step: int, metrics: Metrics) -> None:
        """Adds one point per metric, or one per element for a list, and calls the callbacks."""
        for name, values in metrics.items():
            for value in _to_list(values):
                self.series.setdefault(name, []).append((step, float(value)))
                self._pending_points.append((name, float(value), step))
        if scalars := _to_scalars(metrics):
            for callback in self._callbacks:
                callback.log_metrics(step, dict(scalars))

    def write_tensorboard_events(self) -> None:
        """Writes the pending points. Call it only after their steps are checkpointed."""
        points = self._pending_points
        self._pending_points = []
        if points and parallel.is_lead_host():
            from tensorboardX import SummaryWriter  # Slow to import.

            first_step = points[0][2]
            with SummaryWriter(str(self._directory), filename_suffix=f".{first_step}") as writer:
                for name, value, step in points:
                    writer.add_scalar(name, value, step)


@dataclasses.dataclass
class History:
    """The content of `history.csv`: one row per epoch."""

    rows: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """The rows of the completed epochs."""
    current_row: dict[str, float] = dataclasses.field(default_factory=dict)
    step_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    """The sum of each per-step metric over the current epoch."""
    step_count: int = 0
    """The number of steps so far in the current epoch."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `to_json`."""
        return cls(stored["rows"], stored["current"], stored["sums"], stored["steps"])

    def to_json(self) -> dict[str, Any]:
        """Returns the fields under their checkpoint keys."""
        return {
            "rows": self.rows,
            "current": self.current_row,
            "sums": self.step_sums,
            "steps": self.step_count,
        }

    def update_current_row(self, metrics: Metrics) -> None:
        self.current_row |= _to_scalars(metrics)

    def update_last_row(self, metrics: Metrics) -> None:
        """Adds metrics to the last epoch's row, whether or not that epoch has ended."""
        row = self.current_row if self.step_count or not self.rows else self.rows[-1]
        row.update(_to_scalars(metrics))

    def accumulate_step(self, metrics: Metrics) -> None:
        """Adds one step's metrics to the current epoch's means."""
        self.step_sums = {
            name: self.step_sums.get(name, 0.0) + float(value) for name, value in metrics.items()
        }
        self.step_count += 1

    def finalize_epoch(self) -> None:
        self.rows.append(self._build_current_row())
        self.current_row = {}
        self.step_sums = {}
        self.step_count = 0

    def write_csv(self, directory: epath.Path) -> None:
        """Writes all rows, including that of an incomplete epoch."""
        rows = [*self.rows, self._build_current_row()] if self.step_count else self.rows
        if rows and parallel.is_lead_host():
            names = ["epoch", "step", "seconds", *(name for row in rows for name in row)]
            header = list(dict.fromkeys(names))
            cells = ([row.get(name) for name in header] for row in rows)
            files.write_bytes(
                directory / HISTORY_FILE, table_output.format_csv([header, *cells]).encode()
            )

    def _build_current_row(self) -> dict[str, float]:
        means = {name: total / self.step_count for name, total in self.step_sums.items()}
        return means | self.current_row


class MetricsLog:
    """The curves and the history of one training loop. A checkpoint stores both."""

    def __init__(self, directory: epath.Path, callbacks: Sequence[Callback] = ()) -> None:
        self.curves = Curves(directory, callbacks=callbacks)
        self.history = History()
        self._directory = directory

    def log_step(self, step: int, total_steps: int, metrics: Metrics) -> None:
        self.history.accumulate_step(metrics)
        if step % -(-total_steps // _MAX_CURVE_POINTS) == 0:
            self.curves.add_points(step, metrics)

    def log_epoch(self, step: int, metrics: Metrics) -> None:
        self.curves.add_points(step, metrics)
        self.history.update_current_row(metrics)

    def to_json(self) -> dict[str, Any]:
        return {"curves": self.curves.series, "history": self.history.to_json()}

    def restore_from_json(self, stored: Mapping[str, Any]) -> None:
        self.curves.series = stored["curves"]
        if "history" in stored:  # Checkpoints of 0.1.0 have none.
            self.history = History.from_json(stored["history"])

    def write_files(self) -> None:
        """Writes the TensorBoard events and `history.csv`. Call it only after a checkpoint."""
        self.curves.write_tensorboard_events()
        self.history.write_csv(self._directory)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _to_scalars(metrics: Metrics) -> dict[str, float]:
    """Converts metrics to JSON numbers. A list is reduced to its last element, if it has one."""
    scalars = {}
    for name, values in metrics.items():
        for value in _to_list(values)[-1:]:
            scalars[name] = value if isinstance(value, int) else float(value)
    return scalars
