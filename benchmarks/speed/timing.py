"""Times a Python call or a command in a separate process, which isolates its peak memory."""

import functools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

DescribeResult = Callable[[], str]
"""Summarises a result, to show that the baseline's agrees. It is not timed."""
Workload = Callable[[], DescribeResult | object]
"""The call that is timed."""

_MIN_WARM_SECONDS = 1.5  # Warm calls are repeated until they total this time.
_MAX_REPEATED_SECONDS = 15.0  # A longer call is timed once, since start-up is a small part of it.
_REPOSITORY = Path(__file__).parents[2]


class Measurement(NamedTuple):
    """The times and peak memory of one workload."""

    cold_seconds: float
    warm_seconds: float | None
    peak_gb: float
    result: str
    """The workload's summary of its result, if any."""
    process_seconds: float = 0.0
    """For a call: from its process's launch to the end of its first run, as in a user's script."""


def measure_median_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Returns the median time of at least `repeats` calls of a warm, blocking function."""
    durations: list[float] = []
    while len(durations) < repeats or sum(durations) < _MIN_WARM_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Returns `function(*arguments)`, computed in a new process.

    A child inherits its parent's peak memory, so even inputs are generated this way.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class PythonBenchmark:
    """Times a Python call."""

    def __init__(
        self,
        prepare: Callable[..., Workload],
        *arguments: object,
        name: str = "Python",
        max_repeated_seconds: float = _MAX_REPEATED_SECONDS,
        repeats: int = 1,
    ) -> None:
        """Defines the benchmark without running it.

        Args:
            prepare: Does the untimed set-up, and returns the workload.
            arguments: The arguments of `prepare`.
            name: The label in the table.
            max_repeated_seconds: If the first call takes longer, no warm call is timed.
            repeats: The minimum number of warm calls.
        """
        self.name = name
        self._prepare = functools.partial(prepare, *arguments)
        self._max_repeated_seconds = max_repeated_seconds
        self._repeats = repeats

    @functools.cached_property
    def measurement(self) -> Measurement:
        return run_in_subprocess(
            _measure_calls, self._prepare, self._max_repeated_seconds, self._repeats, time.time()
        )


def _measure_calls(
    prepare: Callable[[], Workload], max_repeated_seconds: float, repeats: int, launch_time: float
) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_CACHE_HOME"] = directory
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        workload = prepare()
        start_time = time.time()
        describe_result = workload()
        end_time = time.time()
        cold_seconds = end_time - start_time
        is_repeated = cold_seconds < max_repeated_seconds
        warm_seconds = measure_median_seconds(workload, repeats) if is_repeated else None
        peak_gb = _get_peak_gb(resource.getrusage(resource.RUSAGE_SELF))
        result = describe_result() if callable(describe_result) else ""
        return Measurement(cold_seconds, warm_seconds, peak_gb, result, end_time - launch_time)


class CommandBenchmark:
    """Times a command in an empty directory: with an empty compilation cache, then a warm one."""

    def __init__(
        self, name: str, *arguments: object, source: Path | None = None, repeats: int = 1
    ) -> None:
        """Defines the benchmark without running it.

        Args:
            name: An installed command, or a `.py` file in the repository's root.
            arguments: The command's arguments.
            source: Another checkout, whose code runs in place of the installed code.
            repeats: The number of warm runs.
        """
        if name.endswith(".py"):
            program = [Path(sys.executable), _REPOSITORY / name]
        else:
            program = [Path(sys.executable).with_name(name)]
        self.name = f"`{name}` of {source.name}" if source else f"`{name}`"
        self._command = [str(part) for part in (*program, *arguments)]
        self._environment = {"PYTHONPATH": str(source)} if source else {}
        self._repeats = repeats

    @functools.cached_property
    def measurement(self) -> Measurement:
        with tempfile.TemporaryDirectory() as cache:
            cold_seconds, peak_gb = self.run_command(cache)
            entries = _list_cache_entries(cache)
            if cold_seconds > 2 * _MAX_REPEATED_SECONDS:
                return Measurement(cold_seconds, None, peak_gb, "", cold_seconds)
            durations = [self.run_command(cache)[0] for _ in range(self._repeats)]
            miss_count = len(_list_cache_entries(cache) - entries)
        warm_seconds = statistics.median(durations)
        result = f"{miss_count} cache misses when warm" if miss_count else ""
        return Measurement(cold_seconds, warm_seconds, peak_gb, result, warm_seconds)

    def run_command(self, cache_directory: str) -> tuple[float, float]:
        """Runs the command once, and returns its time in seconds and its peak memory in GB."""
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as output:
            start_time = time.perf_counter()
            environment = {**os.environ, **self._environment, "XDG_CACHE_HOME": cache_directory}
            process = subprocess.Popen(
                self._command, cwd=directory, env=environment, stdout=output, stderr=output
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start_time
            process.returncode = status
            if status:
                output.seek(0)
                raise RuntimeError(f"{' '.join(self._command)} failed:\n{output.read()}")
        return seconds, _get_peak_gb(usage)


def _list_cache_entries(directory: str) -> set[Path]:
    return {path for suffix in ("cache", "traced") for path in Path(directory).rglob(f"*-{suffix}")}


def _get_peak_gb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class BenchmarkRow(NamedTuple):
    """One row of the speed table."""

    task: str
    input_size: str
    benchmark: PythonBenchmark | CommandBenchmark
    baseline: PythonBenchmark | CommandBenchmark | None = None
