"""Orbax checkpoints. They store host arrays, so a run can resume on any number of devices."""

import errno
import os
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from cefl_jax import parallel
from cefl_jax.models.model import DESCRIPTION_FILE, Model
from reid_core import files
from reid_core.errors import InputError, TrainingStopped
from reid_core.text import format_list
from reid_core.workdir import Workdir

CHECKPOINTS_DIRECTORY = "checkpoints"
_FORMAT_VERSION = 1
_EMPTY_SHAPES_KEY = "empty_shapes"  # In the metadata: the shapes of zero-size arrays, by name.
# The maximum fraction of a run's time for optional saves. On an accelerator, a save can take as
# long as an epoch.
_MAX_SAVE_TIME_FRACTION = 1 / 40


class Checkpoints:
    """The checkpoints of one training loop. An old one is deleted once the next is complete.

    Args:
        directory: Contains one subdirectory per checkpoint, named by its step.
        retained_steps: The steps whose checkpoints are never deleted.
    """

    def __init__(self, directory: epath.Path, retained_steps: Sequence[int] = ()) -> None:
        files.make_private_directory(directory)
        policies = ocp.checkpoint_managers
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(1), policies.CustomSteps(retained_steps)]
            ),
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(directory, options=options)
        self._next_optional_save_time = 0.0

    def get_latest_step(self) -> int | None:
        step: int | None = self._manager.latest_step()
        return step

    def is_optional_save_due(self) -> bool:
        """Returns whether enough time has passed since the last save for an optional one."""
        return parallel.is_true_on_any_host(time.monotonic() >= self._next_optional_save_time)

    def save(self, step: int, state: PyTree, metadata: dict[str, Any], model: Model | None) -> None:
        """Saves a checkpoint.

        Args:
            step: The number of completed steps.
            state: A pytree of host arrays.
            metadata: JSON values to store with it.
            model: The model that `state` holds, if any.

        Raises:
            TrainingStopped: If the state is not finite, or cannot be written.
        """
        start_time = time.monotonic()
        arrays = _flatten_state(state)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self.build_stop_error(f"The weights are NaN or infinite at step {step}.")
        # Orbax rejects zero-size arrays, which their shapes describe completely.
        empty_shapes = {name: array.shape for name, array in arrays.items() if not array.size}
        arrays = {name: array for name, array in arrays.items() if array.size}
        metadata = {"format": _FORMAT_VERSION, **metadata, _EMPTY_SHAPES_KEY: empty_shapes}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(arrays), notes=ocp.args.JsonSave(metadata)
        )
        try:
            is_saved = self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            reason = f"Could not save step {step}: {_describe_error(error)}."
            raise self.build_stop_error(reason) from error
        if not is_saved:
            raise self.build_stop_error(f"Orbax did not save step {step}.")
        self.save_model(step, model)
        save_seconds = time.monotonic() - start_time
        self._next_optional_save_time = start_time + save_seconds / _MAX_SAVE_TIME_FRACTION

    def save_model(self, step: int, model: Model | None) -> None:
        """Adds `model/` to a checkpoint, which can then be loaded as a model without its recipe."""
        directory = self._manager.directory / str(step) / "model"
        if model and parallel.is_lead_host() and not (directory / DESCRIPTION_FILE).exists():
            model.save(directory)

    def restore_state(self, step: int, template: PyTree) -> tuple[PyTree, dict[str, Any]]:
        """Reads a checkpoint.

        Args:
            step: The checkpoint's step.
            template: A state with the expected structure and dtypes. Its shapes are ignored.

        Returns:
            The state and the metadata.
        """
        directory = self._manager.directory / str(step)
        expected = _flatten_state(template)
        try:
            metadata = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(directory / "notes")
            arrays = ocp.PyTreeCheckpointer().restore(directory / "state")
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"The checkpoint {directory} is damaged: {str(error)[:200]}"
            ) from error
        files.check_format_version(directory, metadata["format"], _FORMAT_VERSION)
        empty_shapes = metadata.pop(_EMPTY_SHAPES_KEY, {})
        arrays |= {name: np.empty(shape) for name, shape in empty_shapes.items()}
        if mismatched_names := sorted(expected.keys() ^ arrays.keys()):
            raise InputError(
                f"The recipe's state has changed since {directory} was saved, in the arrays "
                f"{format_list(mismatched_names)}. Choose another output directory."
            )
        leaves = [np.asarray(arrays[name], leaf.dtype) for name, leaf in expected.items()]
        return jax.tree.unflatten(jax.tree.structure(template), leaves), metadata

    def build_stop_error(self, reason: str) -> TrainingStopped:
        """Returns an error that states `reason` and the latest saved step."""
        step = self.get_latest_step()
        status = "There is no checkpoint yet." if step is None else f"Step {step} is saved."
        return TrainingStopped(f"{reason} {status}")


class RetentionSchedule:
    """The steps whose checkpoints are retained (`train.keep_epochs`).

    Saved ones are recorded in `run.json`, so that resuming without the setting deletes none.

    Args:
        workdir: The run's directory.
        record_key: The key of the recorded steps in `run.json`.
        interval: The number of steps between retained checkpoints; 0 schedules none.
        total_steps: The length of the run.
    """

    def __init__(self, workdir: Workdir, record_key: str, interval: int, total_steps: int) -> None:
        self._workdir = workdir
        self._record_key = record_key
        self._scheduled_steps = range(interval, total_steps + 1, interval) if interval else range(0)
        self._recorded_steps: list[int] = workdir.read_metadata().get(record_key, [])

    def list_steps(self) -> list[int]:
        return [*self._recorded_steps, *self._scheduled_steps]

    def is_scheduled(self, step: int) -> bool:
        return step in self._scheduled_steps

    def record_step(self, step: int) -> None:
        """Records `step` in `run.json`, if it is scheduled."""
        if self.is_scheduled(step):
            self._recorded_steps = sorted({*self._recorded_steps, step})
            self._workdir.set_metadata(self._record_key, self._recorded_steps)


def _flatten_state(state: PyTree) -> dict[str, np.ndarray]:
    """Returns the arrays by stored name: the pytree path, with an index if that is ambiguous."""
    arrays: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        arrays[f"{name}_{len(arrays)}" if name in arrays else name] = np.asarray(leaf)
    return arrays


def _describe_error(error: Exception) -> str:
    """Returns the cause of a failed save, without the JSON spec that TensorStore appends."""
    if os.strerror(errno.ENOSPC) in str(error):
        return "the disk is full"
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
