"""Supervised training of both heads on a labelled source dataset, as in BFENet."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import samplers
from cefl_jax.losses.supervised import batch_hard_triplet_loss, identity_loss
from cefl_jax.models.heads import unit
from cefl_jax.models.network import Features
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.training.learner import Learner, State
from cefl_jax.training.recipe import Recipe
from cefl_jax.training.runs import Run
from reid_core.errors import require
from reid_core.settings import at_least, between

_CLASSIFIER_INIT_STD = 1e-3  # The standard deviation of the classifiers' initial weights.
_CLASSIFIERS_KEY = "classifiers"  # In `extra`. It determines their offset in a checkpoint.


class PretrainRecipe(Recipe):
    """Trains each of the two heads with an identity loss and a batch-hard triplet loss."""

    head_width: int = at_least(1, 512)
    """The output dimension of each head."""
    smoothing: float = between(0, 1, 0.1)
    """The label smoothing of the identity loss."""
    margin: float = at_least(0, 0.3)
    """The margin of the triplet loss."""
    instances: int = at_least(2, 4)
    """The number of images per identity in a batch."""
    uses_identities = True

    def check_with(self, config: Experiment) -> None:
        config.train.check_instances("pretrain.instances", self.instances)

    def trainer(self, run: Run) -> "PretrainLearner":
        model = run.model()
        pixels = run.pixels()
        seed = run.config.seed
        identities = np.unique(pixels.crops.identities)
        unlabelled_count = np.count_nonzero(pixels.crops.identities == "")
        require(
            not unlabelled_count,
            f"The recipe pretrain needs every image's identity; {unlabelled_count:,} have none.",
        )
        require(
            len(identities) > 1,
            f"The recipe pretrain needs at least 2 identities, got {len(identities)}.",
        )
        heads = {"head_width": self.head_width, "head_relu": False, "erased_head": "bfe"}
        if any(getattr(model.architecture, name) != value for name, value in heads.items()):
            model = model.with_new_heads(seed, **heads)
        shape = 2, self.head_width, len(identities)
        classifiers = np.random.default_rng(seed).normal(0, _CLASSIFIER_INIT_STD, shape)
        return PretrainLearner(model, pixels, run.config, extra={_CLASSIFIERS_KEY: classifiers})


class PretrainLearner(Learner[Array]):
    """Trains with identity labels. Its memory is the `(images,)` array of identity indices."""

    settings: PretrainRecipe

    def initial_memory(self) -> np.ndarray:
        return np.unique(self.pixels.crops.identities, return_inverse=True)[1].astype(np.int32)

    def batches(self, state: State[Array], rng: np.random.Generator, steps: int) -> np.ndarray:
        labels = np.asarray(state.memory)
        batch_size = self.config.train.batch_size
        return samplers.balanced(rng, labels, steps, batch_size, self.settings.instances)

    def labels(self, rows: Array, memory: Array) -> Array:
        return memory[rows]

    def losses(
        self, features: Features, rows: Array, memory: Array, extra: Variables
    ) -> tuple[dict[str, Array], Array]:
        settings = self.settings
        labels = memory[rows]
        identity_total = jnp.zeros(())
        triplet_total = jnp.zeros(())
        for head, classifier in zip(features.heads(), extra[_CLASSIFIERS_KEY], strict=True):
            logits = head[:, 0] @ classifier
            identity_total += identity_loss(logits, labels, settings.smoothing).mean()
            global_batch = parallel.gather((unit(head[:, 0]), labels))
            triplet_total += batch_hard_triplet_loss(*global_batch, settings.margin).mean()
        return {"identity loss": identity_total, "triplet loss": triplet_total}, memory
