"""The interface between the training loop and what it trains."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from cefl_jax.models.model import Model
from reid_core.errors import TrainingStopped

Metrics = dict[str, Any]
"""Scalars by name: Python, NumPy or JAX numbers. Outside a step, a list adds several points."""


class Progress(NamedTuple):
    """A step's position in its run. It is traced, so changing a run's length recompiles nothing."""

    step: Int[Array, ""]
    """The index of the step, from 0."""
    share: Float[Array, ""]
    """The completed fraction of the run, from 0 to 1."""
    key: PRNGKeyArray
    """The step's PRNG key, equal on all devices."""


class Collapse(TrainingStopped):
    """Raised when the embeddings collapse. The run saves `last_good_model`, and stops.

    Args:
        message: The description of the collapse.
        last_good_model: The latest model from before the collapse.
        good_epochs: The number of epochs that this model was trained for.
    """

    def __init__(self, message: str, last_good_model: Model, good_epochs: int) -> None:
        super().__init__(message)
        self.last_good_model = last_good_model
        self.good_epochs = good_epochs


class Trainer:
    """What the training loop trains. All mutable data is in its state, so a run resumes exactly."""

    inputs: Mapping[str, str] = {}
    """Identifiers of its inputs other than the data and the model. They must match on resume."""
    sharded: tuple[str, ...] = ()
    """Dotted paths in the state, such as `memory.bank`, whose rows are sharded across devices.

    `step` then receives only its device's `sharding.Share`. Other methods receive whole arrays.
    """

    def init(self) -> PyTree:
        """Returns the initial state: a pytree of arrays, whose shapes `step` must preserve."""
        raise NotImplementedError

    def begin_epoch(self, state: PyTree, epoch: int) -> tuple[PyTree, Metrics]:
        """Prepares an epoch on the host, for example by clustering.

        Args:
            state: The state after the previous epoch.
            epoch: The index of the epoch, from 0.

        Returns:
            The state for this epoch, and metrics to log. They must be equal on all hosts.
        """
        return state, {}

    def closing_hooks(self) -> int:
        """Returns the time that `Recipe.finish` needs, in multiples of one `begin_epoch` call."""
        return 0

    def batches(self, state: PyTree, rng: np.random.Generator, steps: int) -> np.ndarray:
        """Samples the batches of one epoch.

        Args:
            state: The current state. Read only the parts that `step` leaves unchanged.
            rng: The epoch's random generator.
            steps: The number of batches.

        Returns:
            `(steps, batch)` indices into the training set.
        """
        raise NotImplementedError

    def load(self, rows: np.ndarray, draws: np.ndarray) -> PyTree:
        """Loads this host's shard of a batch.

        Args:
            rows: `(n,)` indices into the training set.
            draws: `(n,)` uniform random numbers in [0, 1), one per image.

        Returns:
            A pytree of `(n, ...)` arrays.
        """
        raise NotImplementedError

    def step(self, state: PyTree, batch: PyTree, progress: Progress) -> tuple[PyTree, Metrics]:
        """Runs one training step on one device. JAX traces this method.

        Args:
            state: The current state.
            batch: This device's shard of what `load` returned.
            progress: The step's index, the completed fraction of the run and the PRNG key.

        Returns:
            The next state, and scalar metrics that include `loss`. Both must be equal on all
            devices, except for the `sharded` arrays.
        """
        raise NotImplementedError

    def model(self, state: PyTree) -> Model:
        """Returns the model that `state` holds."""
        raise NotImplementedError
