"""Training time to 65 mAP on Market-1501, against Cluster Contrast, from the same OSNet weights.

    python -m benchmarks.speed.time_to_accuracy DATA WEIGHTS [--timeout-factor 8]

Evaluation time is excluded for both. This package starts in a new process with an empty compilation
cache. Its learning rate schedule depends on the run's length, so it tries increasing epoch counts,
and reports the first run that reaches the target.
"""

import argparse
import math
import time
from pathlib import Path

from benchmarks.speed.timing import DescribeResult, PythonBenchmark, Workload
from cefl_jax import runtime

TARGET_MAP = 65.0  # Percent.
EPOCH_COUNTS = 2, 3, 5


def prepare_training(data: Path, weights: Path, epochs: int) -> Workload:
    """Trains as `launch.py` does, without its two evaluations and its report."""
    runtime.prepare_process()
    runtime.use_cores_as_devices()

    import cefl_jax
    from cefl_jax.experiments import experiment, model_evaluation

    config = cefl_jax.load_config("cluster_market_cpu")
    config.data.root = str(data)
    config.model.init = str(weights)
    config.train.update(minutes=0.0, epochs=epochs)

    def train_model() -> DescribeResult:
        run = experiment.prepare_run(config, "run")
        with run.acquire_lock():
            recipe = run.config.parts["cluster"]
            model = recipe.finish(run, run.train(recipe.trainer(run))).model
        return lambda: str(
            100 * model_evaluation.evaluate_model(model, run.dataset).summary["mean_ap"]
        )

    return train_model


def measure_cefl_jax(data: Path, weights: Path) -> float:
    for epochs in EPOCH_COUNTS:
        run = PythonBenchmark(
            prepare_training, data, weights, epochs, max_repeated_seconds=0
        ).measurement
        score = float(run.result)
        print(
            f"cefl_jax, {epochs} epochs: {score:.1f} mAP in {run.process_seconds:.0f} s", flush=True
        )
        if score >= TARGET_MAP:
            return run.process_seconds
    raise SystemExit(f"No cefl_jax run reached {TARGET_MAP} mAP, so there is nothing to compare.")


def measure_baseline(data: Path, weights: Path, timeout_seconds: float) -> tuple[float, float]:
    """Returns the training time and mAP at the target or at the timeout. Evaluates each epoch."""
    runtime.prepare_process()  # Its allocator settings speed PyTorch up too.

    from benchmarks.speed import cluster_contrast
    from cefl_jax.data.discovery import public_datasets
    from cefl_jax.experiments.model_evaluation import score_features
    from cefl_jax.weights.model_loading import read_model

    dataset = public_datasets.read_dataset(public_datasets.locate_dataset(str(data), "market"))
    seconds = 0.0
    score = 0.0
    resume_time = time.perf_counter()
    for step, embed in cluster_contrast.train_model(read_model(weights), dataset.train.paths):
        seconds += time.perf_counter() - resume_time
        if step % cluster_contrast.STEPS_PER_EPOCH == 0 or seconds > timeout_seconds:
            query = embed(dataset.query.paths)
            gallery = embed(dataset.gallery.paths)
            score = 100 * score_features(query, dataset.query, gallery, dataset.gallery).mean_ap
            print(f"Cluster Contrast, step {step}: {score:.1f} mAP in {seconds:.0f} s", flush=True)
            if score >= TARGET_MAP or seconds > timeout_seconds:
                break
        resume_time = time.perf_counter()
    return seconds, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=math.inf,
        help="stop the baseline after this multiple of our run time (default: no timeout)",
    )
    options = parser.parse_args()
    inputs = options.data.absolute(), options.weights.absolute()
    cefl_jax_seconds = measure_cefl_jax(*inputs)
    seconds, score = measure_baseline(*inputs, options.timeout_factor * cefl_jax_seconds)
    print(f"Speed-up: {'' if score >= TARGET_MAP else 'over '}{seconds / cefl_jax_seconds:.1f}x")


if __name__ == "__main__":
    main()
