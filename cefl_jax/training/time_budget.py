"""Fits a run into a time limit: measures the step time, plans the length and detects slowdowns."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from cefl_jax import parallel
from reid_core import log
from reid_core.workdir import Workdir

PLAN_KEY = "training_plan"  # The key in `run.json` of the plan of a run's main loop.
STEPS_IN_FLIGHT = 2  # Metrics are read this many steps late, so the device never waits on the host.

_MIN_MEASURED_STEPS = 4  # The minimum number of steps that a plan is based on.
_MEASUREMENT_FRACTION = 0.02  # The fraction of the remaining time that is spent measuring steps.
_MIN_MEASUREMENT_SECONDS = 2.0  # The lower bound of that time.
_MAX_MEASUREMENT_SECONDS = 20.0  # The upper bound of that time.
_RECENT_STEP_COUNT = 9  # The window of the median that estimates the current step time.
_USABLE_TIME_FRACTION = 0.96  # The rest is for checkpoints, and for slower steps than measured.
_MIN_EXTENSION_FRACTION = 0.01  # A plan is extended only by more than this fraction of its steps.
_CATCH_UP_FRACTION = 0.25  # The final fraction of the time, in which a late schedule is compressed.
# With time for this many `begin_epoch` calls, one extra call is made only to measure it.
_MIN_HOOKS_TO_REMEASURE = 15


class Deadline:
    """A point in time, and an estimate of how much of the time until then is left for steps.

    Args:
        end_time: The deadline, on the clock of `time.monotonic`.
        closing_seconds: The duration of the work after training, which must also fit.
    """

    def __init__(self, end_time: float = math.inf, closing_seconds: float = 0.0) -> None:
        self.end_time = end_time
        self._closing_seconds = closing_seconds
        self._step_durations: list[float] = []
        self._expected_step_seconds = 0.0
        self._relative_speed = 1.0
        # The remaining seconds at the first step after `set_expected_step_seconds`; 0 until then.
        self._planned_seconds = math.inf

    def reserve_closing_time(self, seconds: float) -> None:
        """Adds to the duration of the work after training."""
        self._closing_seconds += seconds

    def record_step(self, seconds: float) -> None:
        """Records the duration of one step."""
        self._step_durations.append(seconds)
        expected = self._expected_step_seconds
        if expected and seconds:
            # The EMA's time constant follows the closing time, so a brief load spike ends no run.
            weight = -math.expm1(-seconds / max(self._closing_seconds / 2, 3 * expected))
            self._relative_speed += weight * (expected / seconds - self._relative_speed)
        self._planned_seconds = self._planned_seconds or max(self.get_remaining_seconds(), 1e-9)

    def has_enough_measurements(self) -> bool:
        """Returns whether enough steps were recorded to plan the run."""
        required_seconds = min(
            max(_MEASUREMENT_FRACTION * self.get_remaining_seconds(), _MIN_MEASUREMENT_SECONDS),
            _MAX_MEASUREMENT_SECONDS,
        )
        durations = self._step_durations
        return len(durations) >= _MIN_MEASURED_STEPS and sum(durations) >= required_seconds

    def estimate_step_seconds(self) -> float:
        """Returns the median duration of the later half of the recorded steps.

        The heap still grows during the earlier half. A mean would let one load spike shorten the
        whole run.
        """
        return statistics.median(self._step_durations[len(self._step_durations) // 2 - 1 :])

    def set_expected_step_seconds(self, seconds: float) -> None:
        """Sets the baseline against which later steps count as slowed down."""
        self._expected_step_seconds = seconds
        self._planned_seconds = 0.0

    def get_recent_step_seconds(self) -> float:
        """Returns the moving average of the step time, since `set_expected_step_seconds`."""
        return self._expected_step_seconds / self._relative_speed

    def get_slowdown(self) -> float:
        """Returns the ratio of the recent step time to the expected one; at least 1."""
        return max(1.0, 1 / self._relative_speed)

    def get_remaining_seconds(self) -> float:
        """Returns the time left for steps, assuming that a slowdown also affects closing work."""
        step_seconds = statistics.median(self._step_durations[-_RECENT_STEP_COUNT:] or [0])
        # Besides those in flight: the step that passes the limit, and the one that pauses.
        stopping_seconds = (STEPS_IN_FLIGHT + 2) * step_seconds
        closing_seconds = self._closing_seconds * self.get_slowdown()
        return self.end_time - time.monotonic() - stopping_seconds - closing_seconds

    def get_min_progress(self) -> float:
        """Returns a lower bound for the schedule's progress: 0 until the last quarter of the time.

        A run that is on time is always above it. A late run follows this bound instead, so that
        its learning rate schedule is complete at the deadline.
        """
        if not 0 < self._planned_seconds < math.inf:
            return 0.0
        remaining_fraction = self.get_remaining_seconds() / self._planned_seconds
        return min(max(1 - remaining_fraction / _CATCH_UP_FRACTION, 0.0), 1.0)


class BudgetStatus(NamedTuple):
    """What the time budget requires at a pause. It is equal on all hosts."""

    is_expired: bool
    """The run must end now."""
    is_ready_to_plan: bool
    """Enough steps were measured, and the run's length is not planned yet."""
    is_ahead: bool
    """An epoch has ended, and more steps fit than were planned."""


class TimeBudget:
    """The number of steps of one training loop.

    Under a finite deadline, the first steps are measured. The length is then planned and stored in
    `run.json`, so that a resumed run follows the same schedule. The process that made the plan
    extends it between epochs if time is left over.

    Args:
        deadline: The time limit.
        workdir: The run's directory, which stores the plan.
        plan_key: The plan's key in `run.json`.
        epochs: The maximum number of epochs.
        steps_per_epoch: The number of steps in an epoch.
    """

    def __init__(
        self, deadline: Deadline, workdir: Workdir, plan_key: str, epochs: int, steps_per_epoch: int
    ) -> None:
        self.deadline = deadline
        self._workdir = workdir
        self._plan_key = plan_key
        self._max_steps = epochs * steps_per_epoch
        self._steps_per_epoch = steps_per_epoch
        self._hook_seconds = 0.0  # The duration of `begin_epoch` without a slowdown.
        record = workdir.read_metadata()
        self._plan = record.get(plan_key, {})
        if plan_key == PLAN_KEY and plan_key not in record and "steps" in record:
            self._plan = {"steps": record["steps"]}  # 0.1.0 stored only the length.
        self._is_measuring = math.isfinite(deadline.end_time) and not self._plan
        self._is_extensible = False  # The deadline of a resumed run is not that of its plan.
        if self._plan:
            deadline.set_expected_step_seconds(self._plan.get("step_seconds", 0.0))

    @property
    def total_steps(self) -> int:
        """The step at which the loop ends."""
        return int(self._plan.get("steps", self._max_steps))

    def get_planned_steps(self, completed_steps: int) -> int:
        """Returns the length that was planned before the deadline cut the run short, if it did."""
        return int(self._plan.get("planned", completed_steps))

    def record_epoch_hook(self, seconds: float) -> None:
        """Records the duration of a `begin_epoch` call."""
        self._hook_seconds = seconds / self.deadline.get_slowdown()

    def should_pause(self) -> bool:
        """Returns whether this host needs the loop to pause and call `get_status`."""
        is_ready_to_plan = self._is_measuring and self.deadline.has_enough_measurements()
        return is_ready_to_plan or self.deadline.get_remaining_seconds() <= 0

    def get_status(self, step: int) -> BudgetStatus:
        """Returns the status after `step` steps. All hosts must call it."""
        # The next epoch's hook must fit too. The first hook's duration overstates it, though.
        needs_hook = step % self._steps_per_epoch == 0 and not self._is_measuring
        required_seconds = self._hook_seconds * self.deadline.get_slowdown() if needs_hook else 0
        return BudgetStatus(
            parallel.is_true_on_any_host(self.deadline.get_remaining_seconds() <= required_seconds),
            self._is_measuring
            and parallel.is_true_on_any_host(self.deadline.has_enough_measurements()),
            needs_hook
            and self._is_extensible
            and parallel.is_true_on_any_host(
                self._count_recently_feasible_steps(step)
                > (1 + _MIN_EXTENSION_FRACTION) * self.total_steps
            ),
        )

    def extend_run(self, step: int) -> None:
        """Lengthens the run to the steps that fit at the recent step time."""
        total_steps = max(self.total_steps, self._count_recently_feasible_steps(step))
        self._store_plan(self._plan | {"steps": total_steps})
        log.info(f"Time is left over, so the run will have {self.total_steps:,} steps.")

    def truncate_run(self, step: int) -> None:
        """Ends the run at `step`, because the time has expired."""
        total_steps = self.total_steps
        log.info(
            f"The time limit is reached: training ends after {step:,} of {total_steps:,} steps."
        )
        self._store_plan({"steps": step, "planned": step if self._is_measuring else total_steps})

    def plan_run(self, step: int, run_epoch_hook: Callable[[], None], closing_hooks: int) -> None:
        """Sets the run's length from the measured durations.

        Args:
            step: The number of completed steps.
            run_epoch_hook: Repeats the work between two epochs, without side effects.
            closing_hooks: The duration of the work after training, in multiples of that work.
        """
        deadline = self.deadline
        step_seconds = deadline.estimate_step_seconds()
        # The first hook also compiled and decoded images, which dominates on an accelerator.
        has_time = deadline.get_remaining_seconds() > _MIN_HOOKS_TO_REMEASURE * self._hook_seconds
        if parallel.is_true_on_any_host(has_time or not parallel.is_cpu_backend()):
            _, self._hook_seconds = time_call(run_epoch_hook)
        deadline.reserve_closing_time(closing_hooks * self._hook_seconds)
        total_steps = self._count_feasible_steps(step, step_seconds)
        self._store_plan({"steps": total_steps, "step_seconds": step_seconds})
        self._is_extensible = True
        deadline.set_expected_step_seconds(step_seconds)
        log.info(f"At {step_seconds:.2f} s per step, the run will have {self.total_steps:,} steps.")

    def _count_recently_feasible_steps(self, step: int) -> int:
        return self._count_feasible_steps(step, self.deadline.get_recent_step_seconds())

    def _count_feasible_steps(self, step: int, step_seconds: float) -> int:
        feasible_steps = count_feasible_steps(
            self.deadline.get_remaining_seconds(),
            step_seconds,
            self._hook_seconds * self.deadline.get_slowdown(),
            self._steps_per_epoch,
            step,
        )
        return min(self._max_steps, feasible_steps)

    def _store_plan(self, plan: dict[str, float]) -> None:
        self._workdir.set_metadata(self._plan_key, plan)
        # All hosts get the lead host's plan.
        self._plan = self._workdir.read_metadata()[self._plan_key]
        self._is_measuring = False


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Calls `function`, and returns its result and its duration in seconds."""
    start_time = time.monotonic()
    return function(), time.monotonic() - start_time


def count_feasible_steps(
    remaining_seconds: float,
    step_seconds: float,
    hook_seconds: float,
    steps_per_epoch: int,
    completed_steps: int,
) -> int:
    """Computes the longest run that ends in time.

    Args:
        remaining_seconds: The time left for steps and hooks.
        step_seconds: The duration of one step.
        hook_seconds: The duration of the `begin_epoch` call before each epoch.
        steps_per_epoch: The number of steps in an epoch.
        completed_steps: The number of steps so far. The hooks of their epochs have run too.

    Returns:
        The total number of steps, including the completed ones.
    """
    started_epochs = -(-completed_steps // steps_per_epoch)
    elapsed_seconds = completed_steps * step_seconds + started_epochs * hook_seconds
    total_seconds = max(remaining_seconds, 0) * _USABLE_TIME_FRACTION + elapsed_seconds
    epochs, leftover_seconds = divmod(total_seconds, hook_seconds + steps_per_epoch * step_seconds)
    partial_epoch_steps = int(max(leftover_seconds - hook_seconds, 0) / step_seconds)
    return max(completed_steps, int(epochs) * steps_per_epoch + partial_epoch_steps)
