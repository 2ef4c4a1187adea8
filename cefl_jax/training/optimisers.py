"""Optimisers, the learning rate schedule and the compute precision."""

from contextlib import AbstractContextManager
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cefl_jax import parallel
from cefl_jax.config import Train
from reid_core.settings import Settings

_SCHEDULE_LENGTH = 10_000  # Schedules are defined over this many ticks, for any run length.
_MOMENTUM = 0.9  # SGD's momentum, and Adam's b1.
_GAN_MOMENTUM = 0.5  # The same for CamStyle's generator and critic.

LearningRate = Array | float


class Optimiser(Settings):
    """A plug-in optimiser, which wraps any optax gradient transformation.

    It receives the trainable parameters as nested dicts, under the keys `stages_0`, `stages_1` and
    so on, `global_head`, `erased_head`, and `extra` for those that only losses use.
    """

    elementwise: ClassVar[bool] = False
    """Set it if all parameters are treated alike. It then receives one vector, which is faster."""

    def build(self, rate: LearningRate, decay: float) -> optax.GradientTransformation:
        """Builds the gradient transformation of one step.

        Args:
            rate: The step's learning rate, a traced scalar.
            decay: `train.weight_decay`.

        Returns:
            The optax transformation.
        """
        raise NotImplementedError

    def build_for_gan(self, rate: LearningRate, decay: float) -> optax.GradientTransformation:
        """Like `build`, for CamStyle's generator and critic, which need less momentum."""
        return self.build(rate, decay)


class Adam(Optimiser):
    """Adam with decoupled weight decay (AdamW)."""

    elementwise = True

    def build(
        self, rate: LearningRate, decay: float, momentum: float = _MOMENTUM
    ) -> optax.GradientTransformation:
        return optax.adamw(rate, b1=momentum, weight_decay=decay)

    def build_for_gan(self, rate: LearningRate, decay: float) -> optax.GradientTransformation:
        return self.build(rate, decay, _GAN_MOMENTUM)


class AdamL2(Adam):
    """Adam with the weight decay added to the gradient, as in PyTorch's `Adam`."""

    def build(
        self, rate: LearningRate, decay: float, momentum: float = _MOMENTUM
    ) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(decay), optax.adam(rate, b1=momentum))


class Sgd(Optimiser):
    """SGD with momentum and L2 weight decay."""

    elementwise = True

    def build(
        self, rate: LearningRate, decay: float, momentum: float = _MOMENTUM
    ) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum))

    def build_for_gan(self, rate: LearningRate, decay: float) -> optax.GradientTransformation:
        return self.build(rate, decay, _GAN_MOMENTUM)


def compute_learning_rate(train: Train, run_fraction: Array) -> Array:
    """Returns the learning rate after `run_fraction` of the run, from 0 to 1."""
    peak = train.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=peak / 10,
        peak_value=peak,
        warmup_steps=round(train.warmup * _SCHEDULE_LENGTH),
        decay_steps=_SCHEDULE_LENGTH,
        end_value=peak if train.schedule == "constant" else 0.0,
    )
    return jnp.asarray(schedule(run_fraction * _SCHEDULE_LENGTH))


def resolve_compute_dtype(train: Train) -> jnp.dtype:
    """Returns the dtype of activations. Parameters, statistics and losses are always float32."""
    if train.precision != "auto":
        return jnp.dtype(train.precision)
    return jnp.dtype("float32" if parallel.is_cpu_backend() else "bfloat16")


def set_matmul_precision(dtype: jnp.dtype) -> AbstractContextManager[None]:
    """Returns a context with full matmul precision for float32, and the fastest for bfloat16."""
    precision = "highest" if dtype == jnp.float32 else "default"
    context: AbstractContextManager[None] = jax.default_matmul_precision(precision)
    return context
