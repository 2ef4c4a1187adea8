"""Extends a finished run by more epochs, and archives its previous results."""

from typing import Any

from etils import epath

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.models.model import DESCRIPTION_FILE, MODEL_DIRECTORY, WEIGHTS_FILE
from cefl_jax.training.checkpoints import CHECKPOINTS_DIRECTORY
from cefl_jax.training.metrics_log import HISTORY_FILE
from cefl_jax.training.runs import Run
from cefl_jax.training.time_budget import PLAN_KEY
from reid_core import files, log
from reid_core.errors import require
from reid_core.workdir import CONFIG_FILE, METRICS_FILE, REPORT_FILE, RUN_FILE

EXTENDED_FROM_KEY = "continued_from"  # In `run.json`: the steps at which the run had finished.
_ARCHIVE_DIRECTORY = "earlier"
# `METRICS` is last, because it marks an archive as complete.
_ARCHIVED_FILES = (
    f"{MODEL_DIRECTORY}/{WEIGHTS_FILE}",
    f"{MODEL_DIRECTORY}/{DESCRIPTION_FILE}",
    RUN_FILE,
    HISTORY_FILE,
    REPORT_FILE,
    METRICS_FILE,
)


def find_run_to_extend(path: epath.PathLike, settings: Experiment) -> dict[str, Any] | None:
    """Returns the stored config, if the run at `path` finished in fewer steps than requested."""
    stored_config: dict[str, Any] | None = parallel.run_on_lead_host(
        lambda: _read_config_if_shorter(files.parse_path(path), settings)
    )
    return stored_config


def _read_config_if_shorter(directory: epath.Path, settings: Experiment) -> dict[str, Any] | None:
    train = settings.train
    if train.minutes or not all(
        (directory / name).exists() for name in (CONFIG_FILE, METRICS_FILE, MODEL_DIRECTORY)
    ):
        return None
    stored_config: dict[str, Any] = files.read_json(directory / CONFIG_FILE)
    metrics = files.read_json(directory / METRICS_FILE)
    stored_train = stored_config.get("train")
    if stored_config.get("task") != "reid" or not metrics.get("steps") or not stored_train:
        return None
    # Only dropping the time limit is no extension. `Workdir` rejects it, like any other change.
    if stored_train.get("minutes") and stored_train["epochs"] == train.epochs:
        return None
    steps_per_epoch = stored_train.get("steps_per_epoch") or (
        metrics["images"] // stored_train.get("batch_size", 1)
    )
    if train.epochs * steps_per_epoch <= metrics["steps"]:
        return None
    last_checkpoint = directory / CHECKPOINTS_DIRECTORY / str(metrics["steps"])
    require(
        last_checkpoint.exists(),
        f"This run cannot be extended to train.epochs = {train.epochs}, because its checkpoint "
        f"{last_checkpoint} is missing.",
    )
    return stored_config


def get_changeable_settings(path: epath.PathLike, settings: Experiment) -> tuple[str, ...]:
    """Returns the settings that may differ from the stored ones because the run is extended."""
    return ("train.epochs", "train.minutes") if find_run_to_extend(path, settings) else ()


def reopen_run(run: Run, stored_config: dict[str, Any]) -> None:
    """Archives the results in `earlier/STEP`, and marks the run as unfinished. It is idempotent."""
    workdir = run.workdir
    metrics = workdir.read_final_metrics()
    if not metrics:
        return
    steps = metrics["steps"]
    archive = workdir / _ARCHIVE_DIRECTORY / str(steps)
    parallel.run_on_lead_host(lambda: _archive_results(workdir.path, archive, stored_config))
    workdir.set_metadata(
        EXTENDED_FROM_KEY, sorted({*workdir.read_metadata().get(EXTENDED_FROM_KEY, ()), steps})
    )
    workdir.set_metadata(PLAN_KEY, {})
    parallel.run_on_lead_host((workdir / METRICS_FILE).unlink)
    log.info(f"Extending a run that finished at step {steps:,}. Those results are in {archive}.")


def _archive_results(source: epath.Path, archive: epath.Path, config: dict[str, Any]) -> None:
    if (archive / METRICS_FILE).exists():
        return
    for directory in archive.parent, archive, archive / MODEL_DIRECTORY:
        files.make_private_directory(directory)
    if not (archive / CONFIG_FILE).exists():
        files.write_json(archive / CONFIG_FILE, config)
    for name in _ARCHIVED_FILES:
        if (source / name).exists():
            files.write_bytes(archive / name, (source / name).read_bytes())
