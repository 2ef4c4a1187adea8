"""Thread-pool parallelism. NumPy and the Numba kernels release the GIL."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def count_usable_cores() -> int:
    """Returns the number of cores allowed by the CPU affinity and the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.ceil(min(cores, read_cpu_quota()))


def read_cpu_quota() -> float:
    """Returns the cgroup v1 or v2 CPU quota in cores. No limit ("max" or -1) is infinity."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((_CGROUP / name).read_text() for name in names)
            quota, period = map(int, text.split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def get_thread_count() -> int:
    """Returns `NUMBA_NUM_THREADS` if it is set, and otherwise the number of usable cores."""
    return int(os.environ.get("NUMBA_NUM_THREADS") or count_usable_cores())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_threads: int = sys.maxsize
) -> Iterator[Result]:
    """Yields `map(function, items)`, computed on at most `max_threads` threads."""
    with ThreadPoolExecutor(min(get_thread_count(), max_threads)) as pool:
        yield from pool.map(function, items)


def split_range(count: int, slice_count: int) -> list[slice]:
    """Splits `range(count)` into `slice_count` nearly equal slices, and at least one."""
    slice_count = max(1, slice_count)
    boundaries = (count * index // slice_count for index in range(slice_count + 1))
    return [slice(*pair) for pair in itertools.pairwise(boundaries)]


def map_row_slices[Result](
    function: Callable[[slice], Result], row_count: int, min_rows_per_thread: int
) -> list[Result]:
    """Applies `function` to consecutive row slices, one per thread.

    Args:
        function: Processes one slice.
        row_count: The total number of rows.
        min_rows_per_thread: The smallest slice that justifies a thread.

    Returns:
        The result for each slice, in order.
    """
    max_threads = row_count // max(1, min_rows_per_thread)
    # Counting the cores reads the cgroup's files, which takes longer than a small job.
    chunks = split_range(row_count, min(get_thread_count(), max_threads) if max_threads > 1 else 1)
    return list(map_in_threads(function, chunks) if len(chunks) > 1 else map(function, chunks))
