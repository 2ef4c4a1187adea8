"""Self-training on cluster pseudo-labels, with one proxy per cluster and camera (O2CAP)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from cefl_jax import memory as memory_bank
from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import samplers
from cefl_jax.losses import proxies
from cefl_jax.memory import Bank
from cefl_jax.models.calibration import apply_calibration_batched
from cefl_jax.models.network import Features
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.recipes.instant import InstantRecipe, calibrate_model, fit_calibration
from cefl_jax.retrieval.features import normalise, sums_by_label
from cefl_jax.sharding import Share
from cefl_jax.stored_keys import register_stored_keys
from cefl_jax.training.learner import Learner, PackedVariables, State, get_inference_variables
from cefl_jax.training.loop import Trained
from cefl_jax.training.plugin_labeler import apply_labeler
from cefl_jax.training.pseudo_labels import assign_pseudo_labels, has_timed_tracks, read_crop_times
from cefl_jax.training.recipe import Outcome, Recipe
from cefl_jax.training.runs import Run
from cefl_jax.training.trainer import Collapse, Metrics
from reid_core.errors import require
from reid_core.settings import at_least, between

_MAX_CLUSTER_FRACTION = 0.5  # A cluster with a larger fraction of the images indicates a collapse.

# Array sizes are rounded up, so that a step that was compiled for one dataset serves others.
_MIN_SLOTS = 1024  # The smallest padded size.
_SLOT_MULTIPLE = 16_384  # Sizes are powers of two, or multiples of this if that is smaller.
_CAMERA_MULTIPLE = 4  # The camera count is rounded up to a multiple of this.
# The usual minimum of images per proxy. With fewer, the bank grows and the step recompiles.
_IMAGES_PER_PROXY = 3

# The settings of the final calibration, whose input embeddings are already adapted.
_FINAL_CALIBRATION = InstantRecipe(rounds=1, shrinkage=0.85)


class ClusterRecipe(Recipe):
    """Clusters the images before each epoch, and pulls each towards its cluster's proxies."""

    radius: float = between(0, 0.95, 0.0)
    """DBSCAN eps, as a Jaccard distance. 0 estimates it from the data in every epoch."""
    temperature: float = at_least(1e-3, 0.07)
    """The softmax temperature of both contrastive losses."""
    rate: float = between(0, 1, 0.8)
    """The proxies' update rate: the weight of the batch's features in the momentum update."""
    hard_negatives: int = at_least(1, 50)
    """The number of hardest negative proxies per image."""
    online_positives: int = at_least(0, 3)
    """The number of cameras whose most similar proxy is a positive in the online loss. 0 disables
    that loss."""
    instances: int = at_least(1, 4)
    """The number of images per proxy in a batch."""
    calibrate: bool = False
    """Applies instant adaptation before the first clustering, and to the trained model."""
    use_times: bool = False
    """Adds transit times between cameras to the clustering of crops without tracks. The times are
    a manifest's, or the frame numbers in Market-1501's and DukeMTMC-reID's file names."""
    labeler: str = ""
    """The name of a plug-in `PseudoLabeler`, which replaces DBSCAN."""

    def check_with(self, config: Experiment) -> None:
        config.train.check_instances("cluster.instances", self.instances)
        require(
            not (self.use_times and self.labeler),
            f"cluster.use_times needs the built-in clustering, got the labeler {self.labeler!r}.",
        )

    def trainer(self, run: Run) -> "ClusterLearner":
        if self.use_times:
            read_crop_times(run.dataset.train)  # Raises before any work if there are none.
        return ClusterLearner(run.model(), run.pixels(), run.config)

    def finish(self, run: Run, trained: Trained["ClusterLearner"]) -> Outcome:
        model = trained.model()
        if self.calibrate:
            embeddings = trained.trainer.embed(trained.state)
            model = calibrate_model(
                model, embeddings, trained.trainer.pixels.crops, _FINAL_CALIBRATION
            )
        return Outcome(model)


@register_stored_keys(
    bank="bank",
    proxy_clusters="clusters",
    proxy_cameras="cameras",
    image_proxies="proxy_of",
    last_good_variables="trusted",
)
class ProxyMemory(NamedTuple):
    """The proxies of one epoch. Arrays are padded, so that the step seldom recompiles."""

    bank: Bank
    """One centroid per proxy."""
    proxy_clusters: Int[Array | np.ndarray, " proxies"]
    """Each proxy's cluster; -1 for padding."""
    proxy_cameras: Int[Array | np.ndarray, " proxies"]
    """Each proxy's camera; -1 for padding."""
    image_proxies: Int[Array | np.ndarray, " images"]
    """Each image's proxy; -1 for an outlier or padding."""
    last_good_variables: PackedVariables | None = None
    """The variables that produced this clustering. They are restored if the next one collapses."""


def make_proxies(embeddings: np.ndarray, labels: np.ndarray, cameras: np.ndarray) -> ProxyMemory:
    """Builds one proxy per cluster and camera, at the normalised mean of its images.

    Args:
        embeddings: `(n, d)` L2-normalised embeddings.
        labels: `(n,)` cluster indices, with -1 for outliers.
        cameras: `(n,)` camera indices.

    Returns:
        The padded proxies.
    """
    image_count = len(embeddings)
    is_clustered = labels >= 0
    cluster_camera_pairs, assigned_proxies = np.unique(
        np.stack([labels, cameras], 1)[is_clustered], axis=0, return_inverse=True
    )
    slot_count = _round_up_size(max(len(cluster_camera_pairs), image_count // _IMAGES_PER_PROXY))
    padded_pairs = np.full((slot_count, 2), -1, np.int32)
    padded_pairs[: len(cluster_camera_pairs)] = cluster_camera_pairs
    image_proxies = np.full(_round_up_size(image_count), -1, np.int32)
    image_proxies[np.flatnonzero(is_clustered)] = assigned_proxies
    bank = Bank(normalise(sums_by_label(embeddings, image_proxies[:image_count], slot_count)))
    return ProxyMemory(bank, padded_pairs[:, 0], padded_pairs[:, 1], image_proxies)


def _round_up_size(size: int) -> int:
    next_power_of_two = 1 << (size - 1).bit_length()
    return max(_MIN_SLOTS, min(next_power_of_two, size + -size % _SLOT_MULTIPLE))


class ClusterLearner(Learner[ProxyMemory]):
    """Trains with contrastive losses on proxies. The bank is sharded across devices."""

    settings: ClusterRecipe
    sharded = ("memory.bank",)

    def closing_hooks(self) -> int:
        return int(self.settings.calibrate)

    def init(self) -> State[ProxyMemory]:
        embeddings = np.zeros((len(self.pixels), self.width), np.float32)
        return self._replace_proxies(super().init(), embeddings, np.full(len(embeddings), -1))

    def begin_epoch(
        self, state: State[ProxyMemory], epoch: int
    ) -> tuple[State[ProxyMemory], Metrics]:
        crops = self.pixels.crops
        embeddings = self.embed(state)
        # A trained model has memorised its tracks, so linking them again would merge people.
        is_linked = has_timed_tracks(crops) and not (self.settings.labeler or self.settings.radius)
        if is_linked and epoch:
            indices: PyTree = np.arange(len(crops))
            labels = np.asarray(self.labels(indices, state.memory))
            return self._replace_proxies(state, embeddings, labels), {"clusters": labels.max() + 1}
        clustering_input = embeddings
        if self.settings.calibrate and epoch == 0:
            calibration = fit_calibration(embeddings, crops, InstantRecipe())
            clustering_input = apply_calibration_batched(calibration, embeddings, self.cameras)
        labels, labeler_metrics = self._assign_labels(clustering_input)
        cluster_count = int(labels.max()) + 1
        largest_size = np.bincount(labels[labels >= 0], minlength=1).max()
        is_dominated = largest_size > _MAX_CLUSTER_FRACTION * len(labels)
        if cluster_count < 2 or (cluster_count < self.config.train.batch_size and is_dominated):
            raise Collapse(
                f"Clustering collapsed in epoch {epoch + 1}: {cluster_count} clusters, the largest "
                f"with {largest_size:,} of {len(labels):,} images.",
                self.model(state._replace(average=state.memory.last_good_variables)),
                good_epochs=max(epoch - 1, 0),
            )
        metrics = {"clusters": cluster_count, "outliers": (labels < 0).mean(), **labeler_metrics}
        return self._replace_proxies(state, embeddings, labels), metrics

    def batches(
        self, state: State[ProxyMemory], rng: np.random.Generator, steps: int
    ) -> np.ndarray:
        image_proxies = np.asarray(state.memory.image_proxies)
        batch_size = self.config.train.batch_size
        return samplers.balanced(rng, image_proxies, steps, batch_size, self.settings.instances)

    def labels(self, rows: Array, memory: ProxyMemory) -> Array:
        return jnp.asarray(memory.proxy_clusters[memory.image_proxies[rows]])

    def losses(
        self, features: Features, rows: Array, memory: ProxyMemory, extra: Variables
    ) -> tuple[dict[str, Array], ProxyMemory]:
        """Each device compares the global batch with its own shard of the proxies."""
        settings = self.settings
        camera_count = int(self.cameras.max()) + 1
        bank = jnp.asarray(memory.bank.features)
        shard = Share(len(bank), of=len(memory.proxy_clusters))
        embeddings, slots = parallel.gather(
            (features.embedding()[:, 0], jnp.asarray(memory.image_proxies)[rows])
        )
        local_clusters = shard.own(memory.proxy_clusters, -1)
        local_cameras = shard.own(memory.proxy_cameras, -1)
        similarities, blended_similarities = proxies.compute_similarities(
            embeddings, shard.take(bank, slots), bank, local_clusters
        )
        positive_masks = {"cluster loss": memory.proxy_clusters[slots, None] == local_clusters}
        if settings.online_positives and camera_count > 1:
            positive_masks["online loss"] = proxies.select_online_positives(
                blended_similarities, local_cameras, settings.online_positives, shard
            )
        max_positives = camera_count + -camera_count % _CAMERA_MULTIPLE
        losses = {
            name: proxies.compute_contrastive_loss(
                embeddings,
                bank,
                similarities,
                positive_mask,
                settings.temperature,
                max_positives,
                settings.hard_negatives,
                shard,
            )
            for name, positive_mask in positive_masks.items()
        }
        new_bank = memory_bank.update(
            memory.bank, shard.places(slots), embeddings, settings.rate, unit_length=True
        )
        return losses, memory._replace(bank=new_bank)

    def _assign_labels(self, embeddings: np.ndarray) -> tuple[np.ndarray, Metrics]:
        crops = self.pixels.crops
        if self.settings.labeler:
            return apply_labeler(self.config.parts[self.settings.labeler], embeddings, crops), {}
        times = read_crop_times(crops) if self.settings.use_times else None
        labels, eps, _ = assign_pseudo_labels(embeddings, crops, self.settings.radius, times)
        return labels, {"radius": eps}

    def _replace_proxies(
        self, state: State[ProxyMemory], embeddings: np.ndarray, labels: np.ndarray
    ) -> State[ProxyMemory]:
        memory = make_proxies(embeddings, labels, self.cameras)
        memory = memory._replace(last_good_variables=get_inference_variables(state))
        return state._replace(memory=memory)
