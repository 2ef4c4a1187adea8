"""The Python workloads of `benchmarks.speed.accelerator`. Each runs in a separate process."""

import tempfile
import time
from typing import Any

import jax
import numpy as np

import cefl_jax
from benchmarks.speed import jax_steps, retrieval
from benchmarks.speed.step_config import StepConfig
from cefl_jax import parallel
from cefl_jax.retrieval.clustering import cluster
from cefl_jax.retrieval.features import centre_by_camera
from cefl_jax.retrieval.neighbours import top_k
from cefl_jax.training.loop import TrainingLoop
from cefl_jax.training.time_budget import Deadline, time_call
from reid_core.workdir import Workdir

RECIPES = ("cefl", "cluster", "pretrain", "camstyle")


def compute_losses_and_gradients(*precisions: str) -> dict[tuple[str, str], np.ndarray]:
    return {(name, x): _compute_loss_and_gradient(name, x) for name in RECIPES for x in precisions}


def _compute_loss_and_gradient(recipe: str, precision: str) -> np.ndarray:
    """Returns the loss, then the gradient: SGD's momentum after one step without weight decay."""
    case = StepConfig(recipe, "resnet_tiny", 32, 16, bank_size=256)
    step = jax_steps.TrainingStep(case, precision=precision, optimiser="sgd", weight_decay=0.0)
    loss = step()
    leaves = jax.tree.leaves_with_path(parallel.unreplicate(step.state))
    moments = [leaf.ravel() for path, leaf in leaves if "optimiser" in jax.tree_util.keystr(path)]
    return np.concatenate([[loss], *moments])


def measure_loop_throughput(case: StepConfig) -> float:
    """Returns the images per second of the training loop's second epoch, excluding its hook."""
    trainer, state, config = jax_steps.build_trainer(case, epochs=3)
    start_times = []
    end_times = []
    trainer.init = lambda: state
    trainer.begin_epoch = lambda state, epoch: (
        start_times.append(time.perf_counter()) or (state, {})
    )
    with tempfile.TemporaryDirectory() as directory:
        workdir = Workdir(directory, {"task": "benchmark"})
        with workdir.acquire_lock({}):
            loop = TrainingLoop(trainer, config, case.bank_size, workdir, Deadline())
            loop.run(lambda *_: end_times.append(time.perf_counter()) or {})
    return loop.steps_per_epoch * case.batch_size / (end_times[2] - start_times[1])


def measure_retrieval_seconds(toy: bool) -> dict[str, Any]:
    """Times retrieval at MSMT17's size, and one epoch's clustering in `cluster_market`."""
    query, gallery = retrieval.generate_splits(
        retrieval.ProblemSize(100, 900) if toy else retrieval.MSMT17
    )
    market, _, cameras = retrieval.generate_splits(
        retrieval.ProblemSize(0, 900 if toy else 12_936, 2048)
    )[1]
    train = slice(32_621)  # The size of MSMT17's training set.
    workloads = {
        "neighbours": lambda: top_k(query.features, gallery.features, 30),
        "clustering": lambda: cluster(gallery.features[train], gallery.cameras[train]),
        "re-ranking": lambda: cefl_jax.evaluate(*query, *gallery, rerank=True),
        "clustering Market-1501": lambda: cluster(centre_by_camera(market, cameras), cameras),
    }
    states = "cold_seconds", "warm_seconds"
    return {
        name: {state: time_call(workload)[1] for state in states}
        for name, workload in workloads.items()
    }
