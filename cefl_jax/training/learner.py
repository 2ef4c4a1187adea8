"""The trainer of an embedding model. A recipe subclasses it to add its losses and its memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jaxtyping import PyTree

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import samplers
from cefl_jax.data.loading import Pixels
from cefl_jax.losses.plugin_loss import Loss, LossInputs
from cefl_jax.models.layers import Training
from cefl_jax.models.model import Model
from cefl_jax.models.network import Features, Network
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.stored_keys import register_stored_keys
from cefl_jax.training import custom_modules, optimisers
from cefl_jax.training.camera_styles import CameraStyle, OriginalStyle
from cefl_jax.training.input_pipeline import (
    ActivationPipeline,
    Augmentation,
    Batch,
    build_input_pipeline,
)
from cefl_jax.training.loss_terms import Metric, reduce_loss_terms
from cefl_jax.training.optimisers import LearningRate, Optimiser
from cefl_jax.training.trainer import Metrics, Progress, Trainer
from cefl_jax.training.variable_packing import FlatVariables, VariablePacker, Vector
from reid_core.errors import require

# The key and the values in `run.json` that record whether activations were cached.
ACTIVATION_CACHE_KEY = "frozen maps"
ACTIVATIONS_CACHED = "in data.cache_gb"
ACTIVATIONS_NOT_CACHED = "not kept"

PackedVariables = tuple[Vector, Vector | None]
"""The trainable parameters, and the statistics."""


@register_stored_keys(
    weights="weights",
    stats="stats",
    frozen="frozen",
    average="average",
    optimiser="optimiser",
    memory="memory",
)
class State[MemoryT](NamedTuple):
    """A `Learner`'s training state."""

    weights: Vector
    """The trainable parameters, packed into one float32 vector."""
    stats: Vector | None
    """The BatchNorm statistics, packed likewise; `None` if there are none."""
    frozen: Vector | None
    """The frozen stages' variables, packed likewise; `None` if no stage is frozen."""
    average: PackedVariables | None
    """The EMA of `weights` and `stats`; `None` if `train.average` is 0."""
    optimiser: optax.OptState
    """The optax state."""
    memory: MemoryT
    """The recipe's own pytree of arrays, such as a memory bank, pseudo-labels or neighbours."""


def get_inference_variables(state: State[Any]) -> PackedVariables:
    """Returns the EMA if there is one, and otherwise the current parameters and statistics."""
    return state.average or (state.weights, state.stats)


class Learner[MemoryT](Trainer):
    """Trains an embedding model: augmentation, forward pass, gradient and optimiser update.

    A subclass defines `losses`.

    Args:
        model: The initial model.
        pixels: The training images.
        config: The run's settings.
        views: The number of independently augmented views of each image, or one style per view.
        extra: Parameters by name that are trained but not saved in the model, such as a classifier.
        module: A Flax module to train instead of the model's `Network`, with the same call
            signature. It may add layers in training mode, such as a projection, which are not
            saved. In inference it must equal the `Network`; to change that, plug in a `Head`.
        augmentation: Replaces `data.augment.augment`. It maps one PRNG key per image, the uint8
            images and their colour transforms to images with values from 0 to 255.
        optimiser: Replaces the config's: an `Optimiser`, or an optax transformation with its own
            learning rate schedule.

    Attributes:
        settings: The recipe.
        config: The run's `Experiment`.
        pixels: The training images; `len(pixels)` is their count.
        cameras: `(images,)` camera indices, from 0.
        width: The embedding dimension.
        views: The style of each view.
    """

    def __init__(
        self,
        model: Model,
        pixels: Pixels,
        config: Experiment,
        *,
        views: int | Sequence[CameraStyle] = 1,
        extra: Variables | None = None,
        module: nn.Module | None = None,
        augmentation: Augmentation | None = None,
        optimiser: Optimiser | optax.GradientTransformation | None = None,
    ) -> None:
        train = config.train
        stage_count = model.architecture.definition.stages
        require(
            train.frozen_stages <= stage_count,
            f"train.frozen_stages is {train.frozen_stages}, and must be at most the backbone's "
            f"number of stages, {stage_count}.",
        )
        self.config = config
        self.settings = config.parts[config.recipe]
        self.pixels = pixels
        self.cameras = pixels.crops.camera_numbers()
        self.width = model.width
        self.views = [OriginalStyle(pixels)] * views if isinstance(views, int) else views
        self._initial_model = model
        self._dtype = optimisers.resolve_compute_dtype(train)
        self._pipeline = build_input_pipeline(
            model,
            pixels,
            self.views,
            config,
            has_custom_module=module is not None,
            augmentation=augmentation,
        )
        is_cached = isinstance(self._pipeline, ActivationPipeline)
        if train.cache_frozen:  # Activations are augmented differently, so a resume must match.
            cache_status = ACTIVATIONS_CACHED if is_cached else ACTIVATIONS_NOT_CACHED
            self.inputs = {ACTIVATION_CACHE_KEY: cache_status}
        self._module = module or Network(
            model.architecture, self._dtype, train.frozen_stages, is_cached
        )
        self._optimiser: Optimiser | optax.GradientTransformation = (
            optimiser or config.parts[train.optimiser]
        )
        self._plugin_losses: dict[str, Loss] = {
            name: config.parts[name] for name in config.extra_losses if config.parts[name].weight
        }
        self._uses_teacher = any(loss.uses_teacher for loss in self._plugin_losses.values())
        require(
            train.average or not self._uses_teacher,
            "A loss uses the EMA teacher, so train.average must be above 0, got 0.",
        )
        variables = self._collect_initial_variables(extra or {}, module)
        self._packer = VariablePacker(variables, train.frozen_stages)

    def initial_memory(self) -> PyTree:
        """Returns the recipe's own pytree of arrays before the first epoch; by default `None`."""
        return None

    def losses(
        self, features: Features, rows: Array, memory: MemoryT, extra: Variables
    ) -> tuple[Mapping[str, Array | Metric], MemoryT]:
        """Computes the losses of one device's shard of the batch. JAX traces this method.

        The new memory must be equal on all devices, so update it from the global batch:
        `parallel.gather((rows, features))`.

        Args:
            features: The heads' outputs, each of shape `(n, views, width)`.
            rows: `(n,)` indices of the images in the training set.
            memory: The recipe's memory before this step.
            extra: The current values of the `extra` parameters.

        Returns:
            The losses by name, each a scalar or an array that is then averaged, and the new memory.
            A `Metric`, and any value without a gradient, is logged but not added to the loss.
        """
        raise NotImplementedError

    def labels(self, rows: Array, memory: MemoryT) -> Array | None:
        """Looks up labels or pseudo-labels, for plug-in losses.

        Args:
            rows: `(n,)` indices into the training set.
            memory: The recipe's memory.

        Returns:
            `(n,)` labels; by default `None`.
        """
        return None

    def embed(self, state: State[MemoryT]) -> np.ndarray:
        """Returns the `(images, width)` L2-normalised training embeddings, without augmentation."""
        return self._pipeline.compute_embeddings(self.model(state), self._dtype)

    def init(self) -> State[MemoryT]:
        self._pipeline.prepare_inputs()
        weights, stats, frozen = self._packer.pack_initial_variables()
        return State(
            weights=weights,
            stats=stats,
            frozen=frozen,
            average=(weights, stats) if self.config.train.average else None,
            optimiser=self._build_optimiser(0.0).init(self._to_optimiser_tree(weights)),
            memory=self.initial_memory(),
        )

    def batches(self, state: State[MemoryT], rng: np.random.Generator, steps: int) -> np.ndarray:
        """Returns the epoch's `(steps, batch)` image indices; by default uniformly shuffled."""
        return samplers.shuffled(rng, len(self.pixels), steps, self.config.train.batch_size)

    def load(self, rows: np.ndarray, draws: np.ndarray) -> Batch:
        return self._pipeline.load_batch(rows, draws)

    def model(self, state: State[MemoryT]) -> Model:
        variables = self._packer.unpack_variables(*get_inference_variables(state), state.frozen)
        model_paths = flatten_dict(self._initial_model.variables)
        model_variables = unflatten_dict({path: variables[path] for path in model_paths})
        return Model(self._initial_model.architecture, model_variables, origin="reid")

    def step(
        self, state: State[MemoryT], batch: Batch, progress: Progress
    ) -> tuple[State[MemoryT], Metrics]:
        train = self.config.train
        indices = jnp.asarray(batch[0])
        image_count, view_count = batch[1].shape[:2]
        augment_key, erase_key = jax.random.split(progress.key)
        keys = parallel.split_key_per_example(augment_key, image_count * view_count)
        inputs = self._augment_batch(batch, keys)
        teacher = self._apply_teacher(state, batch, keys) if self._uses_teacher else None
        training = Training((train.norm_group or train.batch_size) * view_count)
        rngs = {"dropout": jax.random.fold_in(keys[0], 1)}

        def compute_loss(weights: Vector) -> tuple[Array, tuple[Vector | None, MemoryT, Metrics]]:
            flat_variables = self._packer.unpack_variables(weights, state.stats, state.frozen)
            variables = unflatten_dict(flat_variables)
            extra = variables.pop("extra", {})
            mutable = variables.keys() - {"params"}
            with optimisers.set_matmul_precision(self._dtype):
                features, new_stats = self._module.apply(
                    variables, inputs, training, erase_key, mutable=mutable, rngs=rngs
                )
            features = jax.tree.map(lambda x: x.reshape(image_count, view_count, -1), features)
            losses, memory = self.losses(features, indices, state.memory, extra)
            added = self._compute_plugin_losses(
                features, teacher, indices, state.memory, extra, progress
            )
            total, means = reduce_loss_terms({**losses, **added})
            stats = self._packer.stats.pack_arrays(flatten_dict(new_stats))
            return total, (stats, memory, {**means, "loss": total})

        gradient, (stats, memory, metrics) = jax.grad(compute_loss, has_aux=True)(state.weights)
        gradient, stats, metrics = parallel.mean((gradient, stats, metrics))
        state = state._replace(stats=stats, memory=memory)
        return self._apply_gradient(state, gradient, progress), metrics

    def _augment_batch(self, batch: Batch, keys: Array) -> Array:
        """Returns the network's `(n * views, ...)` input, given one PRNG key for each row."""
        inputs, arguments = (jax.lax.collapse(jnp.asarray(x), 0, 2) for x in batch[1:])
        augmented: Array = jax.lax.optimization_barrier(
            self._pipeline.augmentation(keys, inputs, arguments)
        )
        return augmented

    def _apply_teacher(self, state: State[MemoryT], batch: Batch, student_keys: Array) -> Features:
        """Returns the EMA model's `(n, views, width)` features of another augmentation."""
        keys = jax.vmap(lambda key: jax.random.fold_in(key, 2))(student_keys)
        inputs = self._augment_batch(batch, keys)
        variables = self._packer.unpack_variables(*get_inference_variables(state), state.frozen)
        with optimisers.set_matmul_precision(self._dtype):
            outputs = self._module.apply(unflatten_dict(variables), inputs)
        features: Features = jax.tree.map(lambda x: x.reshape(*batch[1].shape[:2], -1), outputs)
        return features

    def _collect_initial_variables(
        self, extra: Variables, module: nn.Module | None
    ) -> FlatVariables:
        camera_count = int(self.cameras.max()) + 1
        loss_parameters = {
            name: loss.initial_weights(self.width, camera_count, len(self.pixels))
            for name, loss in self._plugin_losses.items()
        }
        variables: FlatVariables = flatten_dict(
            {**self._initial_model.variables, "extra": loss_parameters | extra}
        )
        if module is None:
            return variables
        images = self.pixels[np.array([0, len(self.pixels) - 1])]
        custom_modules.check_inference_matches(module, self._initial_model, images)
        return custom_modules.initialize_module(module, images, self.config.seed) | variables

    def _compute_plugin_losses(
        self,
        features: Features,
        teacher: Features | None,
        indices: Array,
        memory: MemoryT,
        extra: Variables,
        progress: Progress,
    ) -> dict[str, Array]:
        if not self._plugin_losses:
            return {}
        features, teacher, indices = parallel.gather((features, teacher, indices))
        batch = LossInputs(
            embeddings=features.embedding()[:, 0],
            cameras=jnp.asarray(self.cameras)[indices],
            labels=self.labels(indices, memory),
            rows=indices,
            features=features,
            weights={},
            progress=progress,
            teacher=teacher,
        )
        return {
            f"{name} loss": loss.weight * loss(batch._replace(weights=extra.get(name, {})))
            for name, loss in self._plugin_losses.items()
        }

    def _apply_gradient(
        self, state: State[MemoryT], gradient: Array, progress: Progress
    ) -> State[MemoryT]:
        train = self.config.train
        optimiser = self._build_optimiser(optimisers.compute_learning_rate(train, progress.share))
        updates, optimiser_state = optimiser.update(
            self._to_optimiser_tree(gradient),
            state.optimiser,
            self._to_optimiser_tree(state.weights),
        )
        if isinstance(updates, dict):
            extra = updates.pop("extra", {})
            flat_updates = flatten_dict({"params": updates, "extra": extra})
            updates = self._packer.weights.pack_arrays(flat_updates)
        state = state._replace(weights=state.weights + updates, optimiser=optimiser_state)
        if not train.average:
            return state
        # The EMA window grows with the step, so that early clusterings do not use initial weights.
        ema_rate = 1 / jnp.maximum(train.average * progress.step, 1)
        ema_rate = jnp.maximum(ema_rate, 1 - train.average_decay)
        average = optax.incremental_update((state.weights, state.stats), state.average, ema_rate)
        return state._replace(average=average)

    def _build_optimiser(self, learning_rate: LearningRate) -> optax.GradientTransformation:
        if isinstance(self._optimiser, Optimiser):
            return self._optimiser.build(learning_rate, self.config.train.weight_decay)
        return self._optimiser

    def _to_optimiser_tree(self, vector: Vector) -> PyTree:
        """Returns the vector itself for an elementwise optimiser, and otherwise nested dicts."""
        if isinstance(self._optimiser, Optimiser) and self._optimiser.elementwise:
            return vector
        collections = unflatten_dict(self._packer.weights.unpack_vector(vector))
        return collections.pop("params") | collections
