"""Training throughput of JAX and PyTorch. Processes warm up concurrently, and are timed in turn."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks.speed.step_config import StepConfig
from benchmarks.speed.timing import measure_median_seconds, run_in_subprocess

STEPS_PER_CALL = 20  # Both frameworks dispatch asynchronously, so the host blocks once per call.


class _Runner(NamedTuple):
    step: Callable[[int], float]
    peak_bytes: Callable[[], int]
    device: str


@functools.cache
def _get_runner(case: StepConfig, framework: str) -> _Runner:
    if framework == "JAX":
        import jax

        from benchmarks.speed.jax_steps import TrainingStep

        get_stats = jax.local_devices()[0].memory_stats
        device = jax.default_backend()
        return _Runner(
            TrainingStep(case), lambda: (get_stats() or {}).get("peak_bytes_in_use", 0), device
        )

    import torch

    from benchmarks.speed.torch_steps import make_step

    torch.backends.cudnn.benchmark = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    step = make_step(case, device, "compiled" in framework)
    return _Runner(step, torch.cuda.max_memory_allocated, device)


def _time_first_step(case: StepConfig, framework: str) -> float:
    step = _get_runner(case, framework).step
    start_time = time.perf_counter()
    step(1)
    return time.perf_counter() - start_time


def measure_cold_start(case: StepConfig) -> dict[str, float]:
    """Times JAX's first step, including compilation, with no other process running."""
    return run_in_subprocess(_time_launch, case, time.time())


def _time_launch(case: StepConfig, launch_time: float) -> dict[str, float]:
    first_step_seconds = _time_first_step(case, "JAX")
    return {
        "first_step_seconds": first_step_seconds,
        "seconds_from_launch": time.time() - launch_time,
    }


def _measure_runner(case: StepConfig, framework: str) -> dict[str, Any]:
    step, get_peak_bytes, device = _get_runner(case, framework)
    rate = (
        case.batch_size
        * STEPS_PER_CALL
        / measure_median_seconds(lambda: step(STEPS_PER_CALL), repeats=3)
    )
    return {"device": device, "images_per_second": rate, "peak_gb": get_peak_bytes() / 1e9}


def measure_throughput(
    entries: list[tuple[StepConfig, str]],
) -> Iterator[tuple[str, dict[str, Any]]]:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {entry: stack.enter_context(ProcessPoolExecutor(1, context)) for entry in entries}
        futures = [pool.submit(_time_first_step, *entry) for entry, pool in pools.items()]
        first_step_times = [future.result() for future in futures]
        for ((case, framework), pool), first_step_seconds in zip(
            pools.items(), first_step_times, strict=True
        ):
            result = pool.submit(_measure_runner, case, framework).result()
            yield f"{case}: {framework}", {**result, "first_step_seconds": first_step_seconds}
