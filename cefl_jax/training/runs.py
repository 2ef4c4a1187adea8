"""One run: its validated inputs, its output directory, its training and its result files."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data.loading import Pixels
from cefl_jax.data.records import Dataset
from cefl_jax.models.architecture import register_head
from cefl_jax.models.model import MODEL_DIRECTORY, Model
from cefl_jax.reports import run_report as report
from cefl_jax.reports.rendering import Cell
from cefl_jax.training.activation_cache import ActivationStore, TrainingImages
from cefl_jax.training.loop import EpochCallback, Trained, TrainingLoop
from cefl_jax.training.metrics_log import Series
from cefl_jax.training.time_budget import Deadline
from cefl_jax.training.trainer import Trainer
from reid_core.workdir import METRICS_FILE, REPORT_FILE, Workdir

ReportSheets = Mapping[str, list[list[Cell]]]
"""Rows of images, by heading."""
ReportTables = Mapping[str, list[list[str]]]
"""Rows of text, by heading."""


class CheckedData(NamedTuple):
    """A dataset whose images have all been decoded once."""

    dataset: Dataset
    """The readable images."""
    skipped: list[str]
    """The paths of the unreadable images."""
    identity: dict[str, Any]
    """Each split's image count and checksum, which must match when a run resumes."""


@dataclasses.dataclass(frozen=True)
class Run:
    """The context that a recipe receives."""

    config: Experiment
    """The validated settings."""
    workdir: Workdir
    """The output directory. `workdir / "name"` is a path inside it."""
    data: CheckedData
    """The validated dataset."""
    start: Model
    """The initial model, as it is stored."""
    started: float
    """The start time, on the clock of `time.monotonic`."""
    activation_store: ActivationStore = dataclasses.field(default_factory=ActivationStore)
    """The activations of `train.cache_frozen`, which the runs of a sweep share."""

    @property
    def dataset(self) -> Dataset:
        """The readable images."""
        return self.data.dataset

    def model(self) -> Model:
        """Returns the initial model with `config.model` applied, and without any calibration."""
        overrides = self.config.model.get_architecture_overrides()
        if self.config.model.drop_relu:
            overrides["head_relu"] = False
        backbone_name = self.start.architecture.backbone
        if backbone_name in self.config.parts:
            overrides["options"] = self.config.parts[backbone_name].to_dict()
        head_name = self.config.model.head
        if not head_name:
            return self.start.rebuilt(**overrides)
        head = self.config.parts[head_name]
        register_head(head_name, head)
        if self.start.architecture.head == head_name:  # Training continues from this head.
            return self.start.rebuilt(**overrides, head_options=head.to_dict())
        return self.start.rebuilt(**overrides).with_new_heads(
            self.config.seed,
            head=head_name,
            head_options=head.to_dict(),
            head_width=0,
            head_relu=False,
            erased_head="none",
        )

    def pixels(self, size: tuple[int, int] | None = None) -> Pixels:
        """Returns the training images, without identities unless the recipe `uses_identities`.

        Args:
            size: `(height, width)` in pixels; by default the model's input size.
        """
        config = self.config
        crops = self.dataset.train
        if not config.parts[config.recipe].uses_identities:
            crops = crops.unlabelled()
        size = size or (
            config.model.height or self.start.architecture.height,
            config.model.width or self.start.architecture.width,
        )
        return TrainingImages(crops, size, config.data.cache_gb, self.activation_store)

    def acquire_lock(self, **other_inputs: str) -> contextlib.AbstractContextManager[None]:
        """Locks the output directory, and checks that any stored run had the same inputs."""
        inputs = {"model": self.start.fingerprint(), **self.data.identity, **other_inputs}
        return self.workdir.acquire_lock(inputs)

    def train[TrainerT: Trainer](
        self,
        trainer: TrainerT,
        closing_seconds: float = 0.0,
        watch: EpochCallback = lambda state, epochs: {},
        deadline: float | None = None,
        folder: str = "",
    ) -> Trained[TrainerT]:
        """Runs the training loop, resuming from the latest checkpoint if there is one.

        Args:
            trainer: What to train.
            closing_seconds: The time to leave between the last step and the deadline.
            watch: Called with the state and the number of completed epochs, before the first epoch
                and between epochs. It returns metrics to log.
            deadline: A time on the clock of `time.monotonic`; by default `train.minutes` after the
                run's start.
            folder: A subdirectory of `workdir`. Each has its own checkpoints, curves and length.

        Returns:
            The final state, the curves and the number of steps.
        """
        train = self.config.train
        image_count = len(self.dataset.train)
        parallel.check_batch_size(train.batch_size, image_count)
        end_time = deadline or self.started + 60 * (train.minutes or math.inf)
        time_limit = Deadline(end_time, closing_seconds)
        return TrainingLoop(
            trainer, self.config, image_count, self.workdir, time_limit, folder
        ).run(watch)

    def save(self, model: Model, name: str = MODEL_DIRECTORY) -> None:
        """Saves `model` in the subdirectory `name`, on the lead host."""
        if parallel.is_lead_host():
            model.save(self.workdir / name)

    def write_report(
        self,
        results: dict[str, Any],
        curves: Series,
        sheets: ReportSheets,
        tables: ReportTables | None = None,
    ) -> dict[str, Any]:
        """Writes `report.html`.

        Args:
            results: JSON values to report.
            curves: The `(step, value)` points of each metric.
            sheets: Rows of images, by heading.
            tables: Rows of text, by heading.

        Returns:
            `results`, with the recipe's name and a summary of the data.
        """
        crops = self.dataset.train
        metrics = {
            "recipe": self.config.recipe,
            "data": self.dataset.name,
            "images": len(crops),
            "cameras": len(crops.camera_names()),
            "unreadable": self.data.skipped,
            **results,
        }
        self.workdir.write_file(
            REPORT_FILE, lambda: report.render_run_report(metrics, curves, sheets, tables)
        )
        return metrics

    def finish(self, results: dict[str, Any], *report_content: Any) -> dict[str, Any]:
        """Writes the report, and then `metrics.json`, which marks the run as finished.

        Args:
            results: JSON values to store.
            *report_content: The `curves`, `sheets` and `tables` of `write_report`.

        Returns:
            The content of `metrics.json`.
        """
        metrics = self.write_report(results, *report_content) | {
            "seconds": self.workdir.get_elapsed_seconds()
        }
        self.workdir.write_json(METRICS_FILE, metrics)
        return metrics
