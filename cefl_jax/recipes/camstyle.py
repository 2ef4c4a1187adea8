"""CamStyle (Zhong et al., 2018) with one StarGAN (Choi et al., 2018) for all cameras."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import camstyle_files, samplers
from cefl_jax.data.loading import Pixels
from cefl_jax.losses.adversarial import compute_gradient_penalty
from cefl_jax.models.stargan import Critic, Generator
from cefl_jax.recipes.camstyle_inference import StyleTransfer
from cefl_jax.stored_keys import register_stored_keys
from cefl_jax.training import optimisers
from cefl_jax.training.loop import Trained
from cefl_jax.training.recipe import Outcome, Recipe
from cefl_jax.training.runs import Run
from cefl_jax.training.trainer import Metrics, Progress, Trainer
from reid_core import log
from reid_core.errors import TrainingStopped, require
from reid_core.settings import at_least, between
from reid_core.workdir import REPORT_FILE

_PIXEL_SCALE = 127.5  # Maps pixel values from [0, 255] to the networks' [-1, 1], and back.


class CamStyleRecipe(Recipe):
    """Writes each training image in every other camera's style, if identities are preserved."""

    channels: int = at_least(4, 64)
    """The number of channels in the first layer of the generator and of the critic."""
    blocks: int = at_least(1, 6)
    """The number of residual blocks in the generator."""
    critic_steps: int = at_least(1, 5)
    """The number of critic updates per generator update."""
    penalty_weight: float = at_least(0, 10.0)
    """The weight of the gradient penalty."""
    camera_weight: float = at_least(0, 1.0)
    """The weight of the camera classification loss."""
    cycle_weight: float = at_least(0, 10.0)
    """The weight of the cycle consistency loss."""
    height: int = between(16, 512, 256)
    """The height of the generated images in pixels: a multiple of 4."""
    width: int = between(16, 512, 128)
    """The width of the generated images in pixels: a multiple of 4."""
    min_identity: float = between(0, 1, 0.8, free=True)
    """The minimum fraction of generated images whose nearest neighbour is their own original."""
    reads = ("train",)
    output = camstyle_files.CAMSTYLE_DIRECTORY

    def check(self) -> None:
        require(
            self.height % 4 == self.width % 4 == 0,
            "camstyle.height and camstyle.width must be multiples of 4, "
            f"got {self.height} and {self.width}.",
        )

    def trainer(self, run: Run) -> "StarGanTrainer":
        camstyle_files.build_file_namer(
            run.dataset.train
        )  # Raises before training if output names would collide.
        return StarGanTrainer(run.pixels((self.height, self.width)), run.config)

    def finish(self, run: Run, trained: Trained["StarGanTrainer"]) -> Outcome:
        trainer = trained.trainer
        generator_weights = trained.state.generator.weights
        transfer = StyleTransfer(trainer.pixels, trainer.generate_images, generator_weights)
        quality, sample_rows = transfer.evaluate_sample(run.start)
        log.log_metrics("CamStyle", quality)
        sheets = {"Each person in every camera's style": sample_rows}
        tables = {"Quality, %": [[*quality], [f"{100 * value:.1f}" for value in quality.values()]]}
        if quality["identity_kept"] < self.min_identity:
            run.write_report({"steps": trained.steps, **quality}, trained.curves, sheets, tables)
            raise TrainingStopped(
                f"Only {quality['identity_kept']:.0%} of the generated images are still nearest to "
                f"their original, and camstyle.min_identity is {self.min_identity:.0%}, so "
                f"none were written. See {run.workdir / REPORT_FILE}. "
                "Raise camstyle.cycle_weight, or adapt with positives.source=colour."
            )
        transfer.write_images(run.workdir / self.output)
        return Outcome(None, quality, sheets, tables)


@register_stored_keys(weights="weights", optimiser="optimiser")
class NetworkState(NamedTuple):
    """One network's Flax variables and optimiser state."""

    weights: PyTree
    optimiser: optax.OptState


@register_stored_keys(generator="generator", critic="critic")
class GanState(NamedTuple):
    generator: NetworkState
    critic: NetworkState


class _BatchLabels(NamedTuple):
    source_cameras: Int[Array, " n"]
    target_cameras: Int[Array, " n"]
    real_weights: Float[Array, " n"]
    """The interpolation weights of the gradient penalty."""


class StarGanTrainer(Trainer):
    """Each step updates the critic on `critic_steps` batches, then the generator on the last."""

    def __init__(self, pixels: Pixels, config: Experiment) -> None:
        self.pixels = pixels
        self._config = config
        self._settings: CamStyleRecipe = config.parts[config.recipe]
        self._optimiser: optimisers.Optimiser = config.parts[config.train.optimiser]
        self._dtype = optimisers.resolve_compute_dtype(config.train)
        self._cameras = pixels.crops.camera_numbers()
        self._camera_count = int(self._cameras.max()) + 1
        require(
            self._camera_count > 1,
            f"CamStyle needs images from at least 2 cameras, got {self._camera_count}.",
        )
        self._generator = Generator(self._settings.channels, self._settings.blocks)
        self._critic = Critic(self._settings.channels, self._camera_count)

    def init(self) -> GanState:
        generator_key, critic_key = jax.random.split(jax.random.key(self._config.seed))
        images = jax.ShapeDtypeStruct((1, *self.pixels.size, 3), jnp.float32)
        cameras = jax.ShapeDtypeStruct((1, self._camera_count), jnp.float32)
        generator_weights = self._generator.lazy_init(generator_key, images, cameras)
        critic_weights = self._critic.lazy_init(critic_key, images)
        optimiser = self._optimiser.build_for_gan(0.0, self._config.train.weight_decay)
        return GanState(
            NetworkState(generator_weights, optimiser.init(generator_weights)),
            NetworkState(critic_weights, optimiser.init(critic_weights)),
        )

    def batches(self, state: GanState, rng: np.random.Generator, steps: int) -> np.ndarray:
        """Returns `(steps, batch, critic_steps)` image indices."""
        critic_steps = self._settings.critic_steps
        batch_size = self._config.train.batch_size
        indices = samplers.shuffled(rng, len(self.pixels), steps * critic_steps, batch_size)
        return indices.reshape(steps, critic_steps, batch_size).swapaxes(1, 2)

    def load(self, rows: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([self.pixels[indices] for indices in rows]), self._cameras[rows]

    def step(
        self, state: GanState, batch: tuple[Array, Array], progress: Progress
    ) -> tuple[GanState, Metrics]:
        generator, critic = state
        images, cameras = batch
        global_batch_size = parallel.get_global_batch_size(len(images))
        # Unrolled: inside an XLA loop or conditional, CPU convolutions are 20 times slower.
        for index, key in enumerate(jax.random.split(progress.key, self._settings.critic_steps)):
            real = images[:, index].astype(self._dtype) / _PIXEL_SCALE - 1
            draws = parallel.get_device_shard(jax.random.uniform(key, (global_batch_size, 2)))
            target_cameras = (draws[:, 0] * self._camera_count).astype(int)
            labels = _BatchLabels(cameras[:, index], target_cameras, draws[:, 1])
            fake = self._apply_generator(generator.weights, real, target_cameras)
            gradient, metrics = jax.grad(self._compute_critic_loss, has_aux=True)(
                critic.weights, real, fake, labels
            )
            critic = self._apply_gradient(critic, gradient, progress)
        gradient = jax.grad(self._compute_generator_loss)(
            generator.weights, critic.weights, real, labels
        )
        metrics["change"] = jnp.abs(fake - real).astype(jnp.float32).mean()
        generator = self._apply_gradient(generator, gradient, progress)
        return GanState(generator, critic), parallel.mean(metrics)

    def generate_images(self, weights: PyTree, images: Array, target_cameras: Array) -> Array:
        """Transfers `(n, h, w, 3)` uint8 images to the styles of `(n,)` cameras, as uint8."""
        real = images.astype(jnp.float32) / _PIXEL_SCALE - 1
        fake = self._apply_generator(weights, real, target_cameras)
        return jnp.round((fake + 1) * _PIXEL_SCALE).clip(0, 255).astype(jnp.uint8)

    def _apply_generator(self, weights: PyTree, images: Array, target_cameras: Array) -> Any:
        conditions = jax.nn.one_hot(target_cameras, self._camera_count)
        return self._generator.apply(weights, images, conditions)

    def _apply_critic(self, weights: PyTree, images: Array, cameras: Array) -> tuple[Array, Array]:
        """Returns the `(n,)` critic scores, and the mean camera classification loss."""
        outputs: Any = self._critic.apply(weights, images)
        scores, logits = outputs
        return scores, optax.softmax_cross_entropy_with_integer_labels(logits, cameras).mean()

    def _compute_critic_loss(
        self, weights: PyTree, real: Array, fake: Array, labels: _BatchLabels
    ) -> tuple[Array, Metrics]:
        def score_images(images: Array) -> Array:
            return self._apply_critic(weights, images, labels.source_cameras)[0]

        settings = self._settings
        real_scores, camera_loss = self._apply_critic(weights, real, labels.source_cameras)
        score_gap = real_scores.mean() - score_images(fake).mean()
        penalty = compute_gradient_penalty(score_images, real, fake, labels.real_weights).mean()
        loss = settings.camera_weight * camera_loss + settings.penalty_weight * penalty - score_gap
        return loss, {"loss": loss, "camera loss": camera_loss, "critic gap": score_gap}

    def _compute_generator_loss(
        self, weights: PyTree, critic_weights: PyTree, real: Array, labels: _BatchLabels
    ) -> Array:
        settings = self._settings
        fake = self._apply_generator(weights, real, labels.target_cameras)
        scores, camera_loss = self._apply_critic(critic_weights, fake, labels.target_cameras)
        reconstructed = self._apply_generator(weights, fake, labels.source_cameras)
        cycle_loss = jnp.abs(reconstructed - real).astype(jnp.float32).mean()
        weighted = settings.camera_weight * camera_loss + settings.cycle_weight * cycle_loss
        return weighted - scores.mean()

    def _apply_gradient(
        self, network: NetworkState, gradient: PyTree, progress: Progress
    ) -> NetworkState:
        train = self._config.train
        learning_rate = optimisers.compute_learning_rate(train, progress.share)
        optimiser = self._optimiser.build_for_gan(learning_rate, train.weight_decay)
        updates, optimiser_state = optimiser.update(
            parallel.mean(gradient), network.optimiser, network.weights
        )
        return NetworkState(optax.apply_updates(network.weights, updates), optimiser_state)
