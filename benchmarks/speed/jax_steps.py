"""Each recipe's JAX training step on synthetic data, ready to be timed."""

from typing import Any

import jax
import numpy as np

import cefl_jax
from benchmarks.speed.step_config import StepConfig
from cefl_jax import memory, parallel
from cefl_jax.config import Experiment
from cefl_jax.data import synthetic
from cefl_jax.data.loading import Pixels
from cefl_jax.data.records import Dataset
from cefl_jax.experiments.registry import resolve_config
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.model import Model
from cefl_jax.recipes import camstyle, cluster
from cefl_jax.retrieval.features import normalise
from cefl_jax.training import device_transfer
from cefl_jax.training.loop import build_parallel_step, build_step_control
from cefl_jax.training.runs import CheckedData, Run


def create_random_model(case: StepConfig) -> Model:
    head_width = (
        case.head_width if case.backbone.startswith("osnet") or case.recipe == "cefl" else 0
    )
    return Model.random(Architecture(case.backbone, *case.size, head_width=head_width))


def build_trainer(case: StepConfig, **train: Any) -> tuple[Any, Any, Experiment]:
    """Returns the trainer, a state with a random memory bank, and the settings."""
    config = cefl_jax.default_config()
    config.recipe = case.recipe
    config.positives.source = "colour"
    config.train.update(batch_size=case.batch_size, frozen_stages=case.frozen_stages, **train)
    # These match the PyTorch baseline.
    config.cefl.update(neighbours="nearest", per_camera=False, pairs=False)
    config.camstyle.update(critic_steps=1, height=case.size[0], width=case.size[1])
    settings = resolve_config(config)
    crops = synthetic.generate(people=32).train
    data = CheckedData(Dataset("generated", crops[np.arange(case.bank_size) % len(crops)]), [], {})
    run = Run(
        settings, None, data, None if case.recipe == "camstyle" else create_random_model(case), 0.0
    )
    if case.recipe == "camstyle":  # Its recipe would reject the repeated images.
        trainer = camstyle.StarGanTrainer(Pixels(data.dataset.train, case.size, 4), settings)
    else:
        trainer = settings.parts[case.recipe].trainer(run)
    return trainer, _create_random_state(trainer, case), settings


def _create_random_state(trainer: Any, case: StepConfig) -> Any:
    state = trainer.init()
    if case.recipe not in ("cefl", "cluster"):
        return state
    shape = case.bank_size, state.memory.bank.features.shape[1]
    features = normalise(np.random.default_rng(0).standard_normal(shape, "f"))
    if case.recipe == "cefl":
        return state._replace(memory=state.memory._replace(bank=memory.Bank(features)))
    proxies = cluster.make_proxies(features, np.arange(case.bank_size) // 17, trainer.cameras)
    proxies = proxies._replace(last_good_variables=state.memory.last_good_variables)
    return state._replace(memory=proxies)


class TrainingStep:
    """A call runs `count` steps on a batch that is already on the device, and returns the loss."""

    def __init__(self, case: StepConfig, **train: Any) -> None:
        trainer, initial_state, _ = build_trainer(case, **train)
        rng = np.random.default_rng(0)
        indices_and_draws = trainer.batches(initial_state, rng, 1)[0], rng.random(case.batch_size)
        batch = trainer.load(*map(parallel.get_host_shard, indices_and_draws))
        progress = 0, 1, np.zeros(2, np.uint32)
        self.inputs = parallel.shard(batch), parallel.replicate(progress), build_step_control()
        self.compiled_step = build_parallel_step(trainer)
        self.state = device_transfer.distribute_state(initial_state, trainer.sharded)

    def __call__(self, count: int = 1) -> float:
        for _ in range(count):
            self.state, metrics = self.compiled_step(self.state, *self.inputs)
        return float(parallel.unreplicate(jax.block_until_ready((self.state, metrics))[1])["loss"])
