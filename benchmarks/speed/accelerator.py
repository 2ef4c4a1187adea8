"""Runs every benchmark that needs an accelerator, unattended and in order of importance.

    python -m benchmarks.speed.accelerator --market Market-1501 --source cuhk03-np/labeled
    python -m benchmarks.speed.accelerator --toy

It writes JSON to --out after each result, and a part that fails does not stop the others. The same
command resumes: finished parts are skipped, and training continues from its checkpoints. The
compilation cache is in --work, so the first part starts cold. It needs no network if the weights
are files, or are in the Hub's cache. `--toy` uses tiny synthetic inputs, for a CPU.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from cefl_jax import runtime

runtime.prepare_process()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import numpy as np
from huggingface_hub.constants import HF_HOME

from benchmarks.speed import accelerator_workloads as checks
from benchmarks.speed import networks, step_throughput
from benchmarks.speed.step_config import StepConfig
from benchmarks.speed.timing import run_in_subprocess
from cefl_jax import parallel
from cefl_jax.data import synthetic
from reid_core import files

Options = argparse.Namespace
Results = Iterator[tuple[str, dict[str, Any]]]
RESULTS_FILE = "results.json"
TOY = StepConfig("cefl", "resnet_tiny", 64, 16, bank_size=256)
TOY_SETTINGS = {
    **{"model.height": 64, "model.width": 32, "train.frozen_stages": 5},
    **{"train.epochs": 1, "train.steps_per_epoch": 2, "train.batch_size": 16},
}


def get_step_configs(options: Options) -> list[StepConfig]:
    clustering = (StepConfig("cluster", "resnet50", 256, batch) for batch in (64, 256))
    return [TOY] if options.toy else [StepConfig("cefl", "resnet50", 384, 40), *clustering]


def time_cefl_command(*arguments: object) -> float:
    """Runs `cefl` with these arguments, and returns its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cefl_jax", *map(str, arguments)], check=True)
    return time.perf_counter() - start_time


def run_training(
    options: Options, config: str, data: Path, init: object, minutes: float
) -> dict[str, Any]:
    directory = options.work / config
    settings = {"data.root": data, "data.name": "", "train.minutes": minutes}
    settings |= ({"model.init": init} if init else {}) | (TOY_SETTINGS if options.toy else {})
    overrides = (f"--config.{name}={value}" for name, value in settings.items())
    was_resumed = directory.exists()
    seconds = time_cefl_command("run", "--config", config, "--workdir", directory, *overrides)
    metrics = files.read_json(directory / "metrics.json")
    scores = {f"{when}_map": 100 * metrics[when]["mean_ap"] for when in ("initial", "final")}
    times = {"seconds": metrics["seconds"], "last_command_seconds": seconds}
    return scores | times | {"steps": metrics["steps"], "was_resumed": was_resumed}


def measure_accuracy(options: Options) -> Results:
    yield "cluster_market", run_training(options, "cluster_market", options.market, options.init, 8)


def measure_paper_accuracy(options: Options) -> Results:
    """Trains ResNet-50 with BFENet's heads on the labelled source, and adapts it with CEFL."""
    yield "source", run_training(options, "source_msmt17", options.source, options.init, 3)
    model = options.work / "source_msmt17" / "model"
    yield "cefl_market", run_training(options, "cefl_market", options.market, model, 5)


def measure_step_throughput(options: Options) -> Results:
    """Eager PyTorch warms up alone. The others compile concurrently, which saves minutes."""
    for case in get_step_configs(options):
        yield from step_throughput.measure_throughput([(case, "PyTorch, eager")])
    yield from step_throughput.measure_throughput(
        [*itertools.product(get_step_configs(options), ("JAX", "PyTorch, compiled"))]
    )


def measure_end_to_end(options: Options) -> Results:
    for case in get_step_configs(options)[:2]:
        yield (
            str(case),
            {"images_per_second": run_in_subprocess(checks.measure_loop_throughput, case)},
        )


def measure_cold_start(options: Options) -> Results:
    for case in get_step_configs(options)[:2]:
        with (
            tempfile.TemporaryDirectory() as empty_directory,
            mock.patch.dict(os.environ, build_cache_environment(empty_directory)),
        ):
            result = step_throughput.measure_cold_start(case)
        yield str(case), result


def measure_cpu_agreement(_: Options) -> Results:
    with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
        reference = run_in_subprocess(checks.compute_losses_and_gradients, "float32")
    actual = run_in_subprocess(checks.compute_losses_and_gradients, "float32", "bfloat16")
    for (recipe, precision), values in actual.items():
        cpu = reference[recipe, "float32"]
        loss = float(abs(values[0] / cpu[0] - 1))
        gradient = float(np.linalg.norm((values - cpu)[1:]) / np.linalg.norm(cpu[1:]))
        yield f"{recipe}, {precision}", {"loss_error": loss, "gradient_error": gradient}


def measure_tracking(options: Options) -> Results:
    """The embeddings come from random weights, which take as long as trained ones."""
    from cefl_jax.video.synthetic import write

    with tempfile.TemporaryDirectory() as directory:
        model = (
            options.init
            if options.toy
            else run_in_subprocess(networks.write_model, Path(directory), networks.OSNET)
        )
        video = options.video or write(directory, fps=2 if options.toy else 25)[0].video
        detector_arguments = ["--detector", options.detector] if options.detector else []
        if options.toy and not detector_arguments:
            detector_arguments = ["--detections", video.with_suffix(".txt")]
        for state in "cold", "warm":
            seconds = time_cefl_command(
                "track",
                video,
                "--model",
                model,
                "--out",
                f"{directory}/{state}",
                *detector_arguments,
            )
            frames = files.read_json(Path(directory, state, "metrics.json"))["frames"]
            yield state, {"frames": frames, "frames_per_second": frames / seconds}


def measure_retrieval(options: Options) -> Results:
    yield from run_in_subprocess(checks.measure_retrieval_seconds, options.toy).items()


PARTS: dict[str, Callable[[Options], Results]] = {
    "accuracy": measure_accuracy,
    "paper": measure_paper_accuracy,
    "throughput": measure_step_throughput,
    "end_to_end": measure_end_to_end,
    "cold_start": measure_cold_start,
    "agreement": measure_cpu_agreement,
    "track": measure_tracking,
    "retrieval": measure_retrieval,
}


def build_cache_environment(directory: object) -> dict[str, str]:
    """Returns variables that move the compilation caches to `directory`, but not the Hub's."""
    variables = {"XDG_CACHE_HOME": str(directory), "JAX_COMPILATION_CACHE_DIR": f"{directory}/xla"}
    return variables | {"HF_HOME": HF_HOME}


def write_toy_inputs(options: Options) -> None:
    options.market = options.work / "target"
    options.source = options.work / "source"
    for seed, directory in enumerate((options.market, options.source)):
        synthetic.write(synthetic.generate(people=8, seed=seed), directory)
    options.init = run_in_subprocess(networks.write_model, options.work, TOY)


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--work", type=Path, help="default: runs/accelerator, or accelerator_toy")
    parser.add_argument("--market", type=Path, help="Market-1501's directory")
    parser.add_argument("--source", type=Path, help="CUHK03, or another labelled set")
    parser.add_argument("--init", help="ResNet-50's ImageNet weights (default: the configs')")
    parser.add_argument("--video", type=Path, help="to track (default: a synthetic video)")
    parser.add_argument("--detector", help="a DETR's directory (default: that of cefl track)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="runs these, even if finished")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    options.work = (options.work or Path("runs", "accelerator" + "_toy" * options.toy)).absolute()
    return options


def select_parts(options: Options, finished: list[str]) -> Iterator[str]:
    required_options = {"accuracy": ["market"], "paper": ["market", "source"]}
    for part in (x for x in PARTS if x in (options.parts or PARTS)):
        if missing := [
            f"--{name}" for name in required_options.get(part, ()) if not getattr(options, name)
        ]:
            print(f"Skipped {part}, which needs {' and '.join(missing)}.", flush=True)
        elif part in finished and not options.parts:
            print(f"Reused the results of {part} from {options.work}.", flush=True)
        else:
            yield part


def save_results(options: Options, results: dict[str, Any]) -> None:
    for path in options.work / RESULTS_FILE, options.out:
        files.write_bytes(path, json.dumps(results, indent=2).encode())  # NaN is allowed.


def main() -> None:
    """This process never initialises the accelerator, so each part has exclusive use of it."""
    options = parse_options()
    os.environ.update(build_cache_environment(options.work / "cache"))
    path = options.work / RESULTS_FILE
    results = files.read_json(path) if path.exists() else {"toy": options.toy, "finished": []}
    if results["toy"] != options.toy:
        sys.exit(f"{options.work} has results with a different --toy. Choose another --work.")
    if options.toy:
        write_toy_inputs(options)
    results |= {"devices": run_in_subprocess(parallel.describe_devices), "failed": []}
    for part in select_parts(options, results["finished"]):
        try:
            for name, result in PARTS[part](options):
                results.setdefault(part, {})[name] = result
                print(part, name, result, flush=True)
                save_results(options, results)
            results["finished"] = sorted({part, *results["finished"]})
        except Exception:  # Accelerator time is scarce, so the other parts still run.
            traceback.print_exc()
            results["failed"].append(part)
        save_results(options, results)
    save_results(options, results)
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()
