"""Host time around a k-NN search of Market-1501's size, during which an accelerator is idle.

    python -m benchmarks.speed.host_overhead

The first call's searches and distances are recorded, and the timed calls replay them.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks.speed.retrieval import ProblemSize, generate_splits
from cefl_jax.recipes.cefl import find_reciprocal_neighbours
from cefl_jax.retrieval import rerank
from cefl_jax.retrieval.clustering import cluster
from cefl_jax.retrieval.features import centre_by_camera
from cefl_jax.retrieval.knn import accelerator, cpu
from cefl_jax.retrieval.metrics import evaluate

DEVICE_FUNCTIONS = (
    (cpu, "search_gallery"),
    (accelerator, "search_gallery"),
    (rerank, "iter_squared_distances"),
)


def measure_host_seconds(workload: Callable[[], object]) -> tuple[float, float]:
    """Returns the CPU time of all threads, and the wall time, of the best of three calls."""
    recorded: list[Any] = []
    pending: list[Any] = []

    def record_or_replay(function: Callable[..., Any], *arguments: Any) -> Any:
        if pending:
            return pending.pop(0)
        result = function(*arguments)
        recorded.append(list(result) if isinstance(result, Iterator) else result)
        return recorded[-1]

    def time_replay() -> tuple[float, float]:
        pending.extend(recorded)
        start_cpu_time = time.process_time()
        start_time = time.perf_counter()
        workload()
        return time.process_time() - start_cpu_time, time.perf_counter() - start_time

    with contextlib.ExitStack() as stack:
        for module, name in DEVICE_FUNCTIONS:
            replacement = functools.partial(record_or_replay, getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, replacement))
        workload()
        return min(time_replay() for _ in range(3))


def main() -> None:
    features, _, cameras = generate_splits(ProblemSize(0, 12_936, 2048), noise=0.9)[1]
    query, gallery = generate_splits(ProblemSize(2587, 10_349, 2048))
    for name, workload in {
        "An epoch's clustering": lambda: cluster(centre_by_camera(features, cameras), cameras),
        "CEFL's neighbours": lambda: find_reciprocal_neighbours(features, cameras, 25, 0.72),
        "Re-ranking and scoring": lambda: evaluate(*query, *gallery, rerank=True),
    }.items():
        cpu_seconds, wall_seconds = measure_host_seconds(workload)
        print(f"{name}: {cpu_seconds:.2f} CPU seconds, {wall_seconds:.2f} wall seconds", flush=True)


if __name__ == "__main__":
    main()
