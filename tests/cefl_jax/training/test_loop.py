"""The training loop, with a trainer whose state is two scalars."""

import errno
import math
import os
import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

from cefl_jax import InputError, TrainingStopped, parallel
from cefl_jax.config import Experiment, Train
from cefl_jax.data import samplers
from cefl_jax.training import checkpoints, loop, time_budget
from cefl_jax.training.trainer import Trainer
from reid_core.workdir import Workdir


class ScalarTrainer(Trainer):
    def __init__(self, nan_step=-1, on_load=lambda: None):
        self.nan_step = nan_step
        self.on_load = on_load

    def init(self):
        return {"sum": np.float32(0), "epochs": np.int32(0)}

    def begin_epoch(self, state, epoch):
        return {**state, "epochs": state["epochs"] + 1}, {}

    def batches(self, state, rng, steps):
        return samplers.shuffled(rng, 400, steps, 4)

    def load(self, indices, draws):
        self.on_load()
        return indices * draws

    def step(self, state, batch, progress):
        total = state["sum"] / 2 + batch.sum() + jax.random.uniform(progress.key) + progress.share
        loss = jnp.where(progress.step == self.nan_step, jnp.nan, total)
        return {**state, "sum": total}, {"loss": loss, "share": progress.share}


def run_loop(path, trainer, end_time=math.inf, closing_seconds=0.0, subdirectory="", **settings):
    config = Experiment(
        train=Train(**{"epochs": 2, "batch_size": 4, "checkpoint_steps": 60, **settings})
    )
    workdir = Workdir(path, {"task": "test"})
    limit = time_budget.Deadline(end_time, closing_seconds)
    with workdir.acquire_lock():
        return loop.TrainingLoop(trainer, config, 400, workdir, limit, subdirectory).run()


@pytest.fixture
def machine(monkeypatch):
    """A simulated clock: a step takes `load()` seconds, and `begin_epoch` five times as long."""
    machine = SimpleNamespace(now=0.0, steps=0, load=lambda: 1)
    timing = loop.build_step_control
    begin_epoch = ScalarTrainer.begin_epoch

    def simulate_step(*arguments):
        machine.now += machine.load()
        machine.steps += 1
        return timing(*arguments)

    def simulate_hook(*arguments):
        machine.now += 5 * machine.load()
        return begin_epoch(*arguments)

    for module in loop, time_budget, checkpoints:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(loop, "build_step_control", simulate_step)
    monkeypatch.setattr(ScalarTrainer, "begin_epoch", simulate_hook)
    return machine


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_a_checkpoint_and_resume_is_exact(signal_number, tmp_path):
    loads = iter(range(1000))
    interrupted = ScalarTrainer(
        on_load=lambda: next(loads) == 120 and os.kill(os.getpid(), signal_number)
    )
    with pytest.raises(TrainingStopped, match=r"Interrupted.* Step 1[0-5]\d is saved"):
        run_loop(tmp_path / "a", interrupted)
    resumed = run_loop(tmp_path / "a", ScalarTrainer())
    uninterrupted = run_loop(tmp_path / "b", ScalarTrainer())
    assert resumed.state == uninterrupted.state and uninterrupted.state["epochs"] == 2
    np.testing.assert_array_equal(resumed.curves["loss"], uninterrupted.curves["loss"])


def test_signal_between_unsaved_epochs_loses_no_step(tmp_path, monkeypatch):
    class Interrupted(ScalarTrainer):
        def begin_epoch(self, state, epoch):
            if epoch == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().begin_epoch(state, epoch)

    monkeypatch.setattr(checkpoints.Checkpoints, "is_optional_save_due", lambda _: False)
    with pytest.raises(TrainingStopped, match=r"Step 2\d is saved"):
        run_loop(tmp_path, Interrupted(), epochs=4, steps_per_epoch=10)


def test_nan_loss_stops_the_run_and_keeps_the_previous_checkpoint(tmp_path):
    with pytest.raises(TrainingStopped, match=r"NaN or infinite at step 70.*Step 60 is saved"):
        run_loop(tmp_path, ScalarTrainer(nan_step=70))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
        (ValueError("Failed [OS error 28: No space left on device]"), "the disk is full"),
        (OSError(errno.EACCES, "Permission denied"), r"\[Errno 13\] Permission denied"),
        (ValueError("Unsupported dtype [source locations='driver.cc:1']"), "Unsupported dtype"),
    ],
)
def test_failed_save_names_its_cause_and_keeps_the_previous_checkpoint(
    error, expected, tmp_path, monkeypatch
):
    save = ocp.CheckpointManager.save

    def save_once(manager, step, **options):
        if step > 60:
            raise error
        return save(manager, step, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "save", save_once)
    with pytest.raises(TrainingStopped, match=rf"step \d+: {expected}\. Step 60 is saved"):
        run_loop(tmp_path, ScalarTrainer())


def test_zero_size_arrays_round_trip_through_a_checkpoint(tmp_path):
    store = checkpoints.Checkpoints(epath.Path(tmp_path))
    store.save(1, {"sum": np.float32(2), "queue": np.empty((0, 3), np.int32)}, {}, None)
    state, _ = store.restore_state(1, {"sum": np.float32(0), "queue": np.ones((5, 3), np.int32)})
    assert state["sum"] == 2
    assert (state["queue"].shape, state["queue"].dtype) == ((0, 3), np.int32)


@pytest.mark.parametrize(
    ("fraction", "expected"), [(1e-9, [10, 45, 50]), (1, [10, 20, 30, 40, 50])]
)
def test_epoch_checkpoints_are_skipped_only_while_saving_is_slow(
    tmp_path, monkeypatch, fraction, expected
):
    save = checkpoints.Checkpoints.save
    steps = []
    monkeypatch.setattr(checkpoints, "_MAX_SAVE_TIME_FRACTION", fraction)
    monkeypatch.setattr(
        checkpoints.Checkpoints,
        "save",
        lambda *arguments: steps.append(arguments[1]) or save(*arguments),
    )
    run_loop(tmp_path, ScalarTrainer(), epochs=5, steps_per_epoch=10, checkpoint_steps=35)
    assert steps == expected


LONG_RUN = {"epochs": 1000, "steps_per_epoch": 50, "checkpoint_steps": 1000}


def test_time_budget_is_filled_and_measured_steps_count_as_training(machine, tmp_path):
    trained = run_loop(tmp_path, ScalarTrainer(), end_time=300, closing_seconds=20, **LONG_RUN)
    assert 260 < machine.now <= 280
    assert machine.steps == trained.steps == trained.planned_steps
    progress = dict(trained.curves["share"])
    last_steps = np.arange((trained.steps - 1) // 50 * 50, trained.steps)
    assert [progress[x] for x in last_steps] == pytest.approx(last_steps / trained.steps)


@pytest.mark.parametrize("initial_load", [1, 1.3, 2])
def test_run_fills_its_time_budget_after_a_slow_start(machine, tmp_path, initial_load):
    machine.load = lambda: initial_load if machine.now < 60 else 1
    trained = run_loop(tmp_path, ScalarTrainer(), end_time=500, closing_seconds=20, **LONG_RUN)
    assert 0.97 * 500 < machine.now + 20 <= 500
    assert trained.steps == trained.planned_steps
    assert trained.curves["share"][-1][1] > 0.99


def test_time_budget_reserves_the_closing_hooks(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(ScalarTrainer, "closing_hooks", lambda _: 8)
    run_loop(tmp_path, ScalarTrainer(), end_time=300, closing_seconds=20, **LONG_RUN)
    assert 260 < machine.now + 8 * 5 <= 280


@pytest.mark.parametrize(("slowdown_start", "load"), [(40, 2), (100, 5), (240, 1.5)])
def test_run_meets_its_deadline_after_a_slowdown(machine, tmp_path, slowdown_start, load):
    machine.load = lambda: load if machine.now >= slowdown_start else 1
    trained = run_loop(tmp_path, ScalarTrainer(), end_time=300, closing_seconds=10, **LONG_RUN)
    assert 270 < machine.now + 10 * load <= 300
    assert machine.steps == trained.steps < trained.planned_steps
    assert trained.curves["share"][-1][1] > 0.85  # The schedule was still completed.
    resumed = run_loop(tmp_path, ScalarTrainer(), end_time=machine.now + 300, **LONG_RUN)
    assert (resumed.state, resumed.steps, resumed.planned_steps) == (trained.state, *trained[3:5])


@pytest.mark.long
def test_brief_load_spike_does_not_truncate_the_run(machine, tmp_path):
    machine.load = lambda: 5 if 2000 <= machine.now < 2030 else 1
    trained = run_loop(
        tmp_path,
        ScalarTrainer(),
        end_time=3000,
        closing_seconds=500,
        **LONG_RUN | {"steps_per_epoch": 90},
    )
    assert trained.steps == trained.planned_steps


def test_time_limited_run_resumes_exactly(machine, tmp_path):
    uninterrupted = run_loop(tmp_path / "a", ScalarTrainer(), end_time=300, **LONG_RUN)
    machine.now = 0.0
    # A resumed run is never extended, so interrupt it in the last epoch.
    interrupt_step = machine.steps + (uninterrupted.steps - 1) // 50 * 50 + 1

    def interrupt_once():
        if machine.steps == interrupt_step:
            signal.raise_signal(signal.SIGINT)
        return 1

    machine.load = interrupt_once
    with pytest.raises(TrainingStopped, match="Interrupted"):
        run_loop(tmp_path / "b", ScalarTrainer(), end_time=300, **LONG_RUN)
    resumed = run_loop(tmp_path / "b", ScalarTrainer(), end_time=machine.now + 300, **LONG_RUN)
    assert (resumed.state, resumed.steps) == (uninterrupted.state, uninterrupted.steps)


@pytest.mark.parametrize("steps_per_epoch", [1, 30])
def test_deadline_does_not_affect_a_run_that_fits(machine, tmp_path, steps_per_epoch):
    settings = {"epochs": 6, "steps_per_epoch": steps_per_epoch}
    limited = run_loop(tmp_path / "a", ScalarTrainer(), end_time=1000, **settings)
    assert limited.state == run_loop(tmp_path / "b", ScalarTrainer(), **settings).state


def test_measuring_the_epoch_hook_leaves_the_state_unchanged(machine, tmp_path):
    class MutatingTrainer(ScalarTrainer):
        def begin_epoch(self, state, epoch):
            state["epochs"] += [1][epoch]
            return state, {}

    assert run_loop(tmp_path, MutatingTrainer(), end_time=1000, epochs=1).state["epochs"] == 1


def test_each_subdirectory_has_its_own_plan_and_checkpoints(machine, tmp_path):
    first = run_loop(tmp_path, ScalarTrainer(), end_time=100, **LONG_RUN).steps
    second = run_loop(
        tmp_path, ScalarTrainer(), end_time=machine.now + 200, subdirectory="more", **LONG_RUN
    ).steps
    assert machine.steps == first + second and second > 1.9 * first
    assert (tmp_path / f"checkpoints/{first}").is_dir()
    assert (tmp_path / f"more/checkpoints/{second}").is_dir()


@pytest.mark.parametrize("durations", [[0.5, 0.5, 60, 0.5], [2.0] * 8 + [0.5] * 8])
def test_step_time_estimate_ignores_outliers_and_warm_up(durations):
    limit = time_budget.Deadline()
    for seconds in durations:
        limit.record_step(seconds)
    assert limit.estimate_step_seconds() == 0.5


@pytest.mark.parametrize(("on_cpu", "steps"), [(True, range(50, 51)), (False, range(130, 170))])
def test_accelerator_compile_time_is_not_counted_for_every_epoch(
    machine, tmp_path, monkeypatch, on_cpu, steps
):
    monkeypatch.setattr(parallel, "is_cpu_backend", lambda: on_cpu)
    machine.load = lambda: 1 if machine.now else 30
    assert run_loop(tmp_path, ScalarTrainer(), end_time=330, **LONG_RUN).steps in steps


def test_feasible_step_count_includes_each_later_epoch_hook():
    run = {"step_seconds": 1, "hook_seconds": 10, "steps_per_epoch": 30, "completed_steps": 5}
    assert time_budget.count_feasible_steps(95 / 0.96 + 1e-6, **run) == 80
    assert time_budget.count_feasible_steps(-5, **run) == 5


def test_tensorboard_events_match_the_loss_curve(tmp_path):
    trained = run_loop(tmp_path, ScalarTrainer())
    logged = {}
    for path in tmp_path.glob("**/*tfevents*"):
        content = path.read_bytes()
        while content:  # A record is a length, a checksum, the event and another checksum.
            end = 12 + int.from_bytes(content[:8], "little")
            event = Event.FromString(content[12:end])
            content = content[end + 4 :]
            logged.update(
                (event.step, x.simple_value) for x in event.summary.value if x.tag == "loss"
            )
    assert logged == dict(trained.curves["loss"])


def test_indivisible_batch_size_is_rejected_with_valid_sizes(monkeypatch):
    monkeypatch.setattr(parallel, "get_device_count", lambda: 16)
    with pytest.raises(InputError, match="32 or 48"):
        parallel.check_batch_size(40)


def test_locked_workdir_is_rejected(tmp_path):
    with (
        Workdir(tmp_path, {"task": "test"}).acquire_lock({}),
        pytest.raises(InputError, match="Another run"),
    ):
        run_loop(tmp_path, ScalarTrainer())
