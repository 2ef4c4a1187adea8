"""The training loop. A step's result depends only on the seed, the step index and the state."""

import collections
import contextlib
import copy
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data.loading import map_with_prefetch
from cefl_jax.models.model import Model
from cefl_jax.training import device_transfer
from cefl_jax.training.callbacks import list_callbacks
from cefl_jax.training.checkpoints import CHECKPOINTS_DIRECTORY, Checkpoints, RetentionSchedule
from cefl_jax.training.eager_step import StepFunction, wrap_eagerly
from cefl_jax.training.metrics_log import History, MetricsLog, Series
from cefl_jax.training.time_budget import PLAN_KEY, STEPS_IN_FLIGHT, Deadline, TimeBudget, time_call
from cefl_jax.training.trainer import Collapse, Metrics, Progress, Trainer
from reid_core import log
from reid_core.workdir import Workdir

EpochCallback = Callable[[PyTree, int], Metrics]
"""Maps the state and the number of completed epochs to metrics for the curves and the history.

It is called before the first epoch and between epochs, but not after the last step.
"""


class Trained[TrainerT: Trainer](NamedTuple):
    """The result of a training loop."""

    trainer: TrainerT
    """The trainer."""
    state: PyTree
    """Its state after the last step, as NumPy arrays."""
    curves: Series
    """The `(step, value)` points of each metric, by name."""
    steps: int
    """The number of completed steps."""
    planned_steps: int
    """Greater than `steps` if the machine slowed down, and the deadline ended the run early."""
    history: History | None = None
    """The rows of `history.csv`."""

    def model(self) -> Model:
        """Returns the trained model."""
        return self.trainer.model(self.state)


class TrainingLoop[TrainerT: Trainer]:
    """Runs a trainer to the end of its time budget, with checkpoints and logging.

    Args:
        trainer: What to train.
        config: The run's settings.
        image_count: The size of the training set.
        workdir: The run's directory, which the caller has locked.
        deadline: The time limit.
        subdirectory: Separates the checkpoints, logs and plans of several loops in one `workdir`.
    """

    def __init__(
        self,
        trainer: TrainerT,
        config: Experiment,
        image_count: int,
        workdir: Workdir,
        deadline: Deadline,
        subdirectory: str = "",
    ) -> None:
        train = config.train
        plan_key = f"{subdirectory}/plan" if subdirectory else PLAN_KEY
        self.steps_per_epoch = train.steps_per_epoch or image_count // train.batch_size
        self._trainer = trainer
        self._train = train
        self._workdir = workdir
        self._budget = TimeBudget(deadline, workdir, plan_key, train.epochs, self.steps_per_epoch)
        self._runner = _StepRunner(trainer, config, self.steps_per_epoch, self._budget)
        self._metrics = MetricsLog(workdir / subdirectory, list_callbacks(config))
        self._retention = RetentionSchedule(
            workdir,
            f"{plan_key}/kept",
            train.keep_epochs * self.steps_per_epoch,
            self._budget.total_steps,
        )
        self._checkpoints = Checkpoints(
            workdir / subdirectory / CHECKPOINTS_DIRECTORY, self._retention.list_steps()
        )

    def run(self, on_epoch: EpochCallback = lambda state, epochs: {}) -> Trained[TrainerT]:
        """Trains from the latest checkpoint, or from the start, to the last step."""
        budget = self._budget
        state, step = self._restore_or_initialize(on_epoch)
        with (
            # A live progress bar would overwrite a debugger's prompt.
            log.suppress_progress() if self._train.debug else contextlib.nullcontext(),
            log.open_progress_display(transient=False) as progress_bar,
            _defer_signals() as interrupted,
        ):
            task = progress_bar.add_task("Training", total=budget.total_steps, completed=step)

            def log_step(index: int, metrics: Metrics) -> None:
                self._log_step(index, metrics)
                description = f"Training, loss {metrics['loss']:.3f}"
                progress_bar.update(task, completed=index + 1, description=description)

            while step < budget.total_steps:
                if step and step % self.steps_per_epoch == 0:
                    state = self._begin_epoch(state, step)

                # Train to the epoch's end or the next required checkpoint, unless paused earlier.
                epoch = step // self.steps_per_epoch + 1
                epoch_end = epoch * self.steps_per_epoch
                checkpoint_step = self._get_next_checkpoint_step()
                steps = range(step, min(epoch_end, checkpoint_step))
                state, step = self._runner.run_steps(state, steps, interrupted, log_step)

                position = {
                    "epoch": epoch,
                    "step": step,
                    "seconds": self._workdir.get_elapsed_seconds(),
                }
                self._metrics.history.update_current_row(position)
                if step == epoch_end < budget.total_steps:
                    self._end_epoch(state, step, on_epoch)

                # Save before the length changes, so that a resume never repeats steps under it.
                status = budget.get_status(step)
                is_required = step == checkpoint_step or self._retention.is_scheduled(step)
                is_required |= parallel.is_true_on_any_host(interrupted.is_set())
                if is_required or any(status) or self._checkpoints.is_optional_save_due():
                    self._save_checkpoint(state, step, interrupted)
                if status.is_expired and step < budget.total_steps:
                    budget.truncate_run(step)
                elif status.is_ready_to_plan and step < budget.total_steps:
                    run_hook = functools.partial(self._simulate_epoch_hook, state, step)
                    budget.plan_run(step, run_hook, self._trainer.closing_hooks())
                elif status.is_ahead and step < budget.total_steps:
                    budget.extend_run(step)
                progress_bar.update(task, total=budget.total_steps)
        curves = self._metrics.curves.series
        planned_steps = budget.get_planned_steps(step)
        return Trained(self._trainer, state, curves, step, planned_steps, self._metrics.history)

    def _restore_or_initialize(self, on_epoch: EpochCallback) -> tuple[PyTree, int]:
        state = self._trainer.init()
        step = self._checkpoints.get_latest_step() or 0
        if not step:
            self._metrics.curves.add_points(0, on_epoch(state, 0))
            return self._begin_epoch(state, 0), 0
        log.info(f"Found a checkpoint: resuming from step {step}.")
        state, metadata = self._checkpoints.restore_state(step, state)
        self._metrics.restore_from_json(metadata)
        # The process may have been killed between saving the state and saving the model.
        self._checkpoints.save_model(step, self._get_model(state))
        # If a finished run is being extended, its last epoch was never ended.
        is_epoch_open = self._metrics.history.step_count and step % self.steps_per_epoch == 0
        if is_epoch_open and step < self._budget.total_steps:
            self._end_epoch(state, step, on_epoch)
        return state, step

    def _begin_epoch(self, state: PyTree, step: int) -> PyTree:
        epoch = step // self.steps_per_epoch
        (new_state, metrics), seconds = time_call(lambda: self._trainer.begin_epoch(state, epoch))
        self._budget.record_epoch_hook(seconds)
        self._metrics.log_epoch(step, metrics)
        log.log_metrics(f"Epoch {epoch + 1}", metrics)
        return new_state

    def _end_epoch(self, state: PyTree, step: int, on_epoch: EpochCallback) -> None:
        self._metrics.log_epoch(step, on_epoch(state, step // self.steps_per_epoch))
        self._metrics.history.finalize_epoch()

    def _log_step(self, step: int, metrics: Metrics) -> None:
        if not math.isfinite(metrics["loss"]):
            raise self._checkpoints.build_stop_error(
                f"The loss is NaN or infinite at step {step}; try a lower train.learning_rate."
            )
        self._metrics.log_step(step, self._budget.total_steps, metrics)

    def _get_next_checkpoint_step(self) -> int:
        latest_step = self._checkpoints.get_latest_step() or 0
        return min(latest_step + self._train.checkpoint_steps, self._budget.total_steps)

    def _save_checkpoint(self, state: PyTree, step: int, interrupted: threading.Event) -> None:
        """Saves, and then raises `TrainingStopped` if a signal came before or during the save."""
        self._retention.record_step(step)
        self._checkpoints.save(step, state, self._metrics.to_json(), self._get_model(state))
        self._metrics.write_files()
        self._workdir.set_metadata("seconds", self._workdir.get_elapsed_seconds())
        if parallel.is_true_on_any_host(interrupted.is_set()):
            raise self._checkpoints.build_stop_error("Interrupted; the same command resumes.")

    def _get_model(self, state: PyTree) -> Model | None:
        try:
            return self._trainer.model(state)
        except NotImplementedError:  # It trains no embedding model, like CamStyle's trainer.
            return None

    def _simulate_epoch_hook(self, state: PyTree, step: int) -> None:
        """Repeats the work between two epochs on a copy of `state`, so that it can be measured.

        It uses the next epoch's index, since the hook of epoch 0 may do extra work.
        """
        epoch = min(-(-step // self.steps_per_epoch), self._train.epochs - 1)
        with contextlib.suppress(Collapse):
            state, _ = self._trainer.begin_epoch(copy.deepcopy(state), epoch)
        next(self._runner.prefetch_inputs(state, range(1)))
        sharded_paths = self._trainer.sharded
        device_transfer.gather_state(
            device_transfer.distribute_state(state, sharded_paths), state, sharded_paths
        )


class _StepRunner:
    """Runs consecutive steps with the state on the devices, and reports their durations."""

    def __init__(
        self, trainer: Trainer, config: Experiment, steps_per_epoch: int, budget: TimeBudget
    ) -> None:
        self._trainer = trainer
        self._seed = config.seed
        self._is_eager = config.train.debug
        self._steps_per_epoch = steps_per_epoch
        self._budget = budget
        self._train_step = build_parallel_step(trainer)
        self._is_compiled = False

    def run_steps(
        self,
        state: PyTree,
        steps: range,
        interrupted: threading.Event,
        on_step: Callable[[int, Metrics], None],
    ) -> tuple[PyTree, int]:
        """Runs `steps`, which lie within one epoch. A signal or the time budget ends them early.

        Args:
            state: The state on the host.
            steps: The indices of the steps.
            interrupted: Set once this host has received a signal.
            on_step: Receives the index and the metrics of each step, in order.

        Returns:
            The new state on the host, and the index of the next step.
        """
        deadline = self._budget.deadline
        inputs = self.prefetch_inputs(state, steps)
        start_time = time.monotonic()
        device_state = device_transfer.distribute_state(state, self._trainer.sharded)
        train_step = self._train_step
        if self._is_eager:
            train_step = wrap_eagerly(
                _build_device_step(self._trainer), state, self._trainer.sharded
            )
        step = steps.start
        completion_times = []
        in_flight: collections.deque[tuple[int, Metrics]] = collections.deque()

        def report_oldest_step() -> bool:
            """Waits for the oldest step. Returns whether any host requested a pause in it."""
            index, metrics = in_flight.popleft()
            metrics = parallel.unreplicate(metrics)
            is_pause_requested = bool(metrics.pop("pause"))
            on_step(index, metrics)
            return is_pause_requested

        for batch, step_info in inputs:
            should_pause = interrupted.is_set() or self._budget.should_pause()
            control = build_step_control(should_pause, deadline.get_min_progress())
            device_state, metrics = train_step(device_state, batch, step_info, control)
            in_flight.append((step, metrics))
            step += 1
            if len(in_flight) > STEPS_IN_FLIGHT:
                if report_oldest_step():
                    break
                completion_times.append(time.monotonic())
                if len(completion_times) > 1:
                    deadline.record_step(completion_times[-1] - completion_times[-2])
        while in_flight:
            report_oldest_step()
        if len(completion_times) < 2 and self._is_compiled:  # No interval was seen: use the mean.
            deadline.record_step((time.monotonic() - start_time) / (step - steps.start))
        self._is_compiled = True
        return device_transfer.gather_state(device_state, state, self._trainer.sharded), step

    def prefetch_inputs(self, state: PyTree, steps: range) -> Iterator[tuple[PyTree, PyTree]]:
        """Loads each step's sharded batch and `(step, total_steps, key)` in background threads."""
        epoch = steps.start // self._steps_per_epoch
        epoch_rng = np.random.default_rng([self._seed, 0, epoch])
        batches = self._trainer.batches(state, epoch_rng, self._steps_per_epoch)
        total_steps = self._budget.total_steps

        def load_step(step: int) -> tuple[PyTree, PyTree]:
            indices = batches[step % self._steps_per_epoch]
            rng = np.random.default_rng([self._seed, 1, step])
            draws = rng.random(len(indices))
            key_data = rng.integers(2**32, size=2, dtype=np.uint32)
            batch = self._trainer.load(
                parallel.get_host_shard(indices), parallel.get_host_shard(draws)
            )
            return parallel.shard(batch), parallel.replicate((step, total_steps, key_data))

        return map_with_prefetch(load_step, steps)


def build_parallel_step(trainer: Trainer) -> StepFunction:
    """Maps a trainer's step over all devices.

    Args:
        trainer: Provides the step for one device.

    Returns:
        A function of the state, the batch, `(step, total_steps, key_data)` and the step control. It
        returns the new state, and the metrics with an added `pause`. The control is averaged over
        hosts, so that all of them pause at the same step and use the same learning rate.
    """
    return parallel.pmap_train_step(_build_device_step(trainer))


def _build_device_step(trainer: Trainer) -> StepFunction:
    def run_step(
        state: PyTree, batch: PyTree, step_info: tuple[Array, Array, Array], control: Array
    ) -> tuple[PyTree, Metrics]:
        step, total_steps, key_data = step_info
        pause, min_progress = parallel.mean(control)
        run_fraction = jnp.maximum(step / total_steps, min_progress)
        progress = Progress(step, run_fraction, jax.random.wrap_key_data(key_data))
        # By default, accelerators multiply float32 matrices at reduced precision.
        with jax.default_matmul_precision("highest"):
            state, metrics = trainer.step(state, batch, progress)
        return state, {**metrics, "pause": pause}

    return run_step


def build_step_control(pause: bool = False, min_progress: float = 0.0) -> PyTree:
    """Returns a step's control argument: this host's pause request and lower bound on progress."""
    return parallel.replicate(np.array([pause, min_progress], np.float32))


@contextlib.contextmanager
def _defer_signals() -> Iterator[threading.Event]:
    """Makes the first SIGINT or SIGTERM set the yielded event. A second one is handled as usual."""
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in signals}

    def handle_signal(number: int, _: FrameType | None) -> None:
        interrupted.set()
        signal.signal(number, previous_handlers[signal.Signals(number)])

    for number in signals:
        signal.signal(number, handle_signal)
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
