"""Cross-camera Erased Feature Learning (CEFL): three losses, and a bank of erased features.

The defaults give CEFL+, our modification (docs/methods/cefl.md). `configs/published_market.py`
runs the paper's method. Equation numbers refer to the paper.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cefl_jax import memory as memory_bank
from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import samplers
from cefl_jax.data.loading import Pixels
from cefl_jax.losses.cefl import erased_loss, global_loss, joint_loss
from cefl_jax.losses.mining import mine_negatives
from cefl_jax.memory import Bank
from cefl_jax.models.heads import unit
from cefl_jax.models.model import Model
from cefl_jax.models.network import Features
from cefl_jax.models.tensor_conversion import Variables
from cefl_jax.recipes.cefl_departures import Method, identify_method
from cefl_jax.retrieval.features import centre_by_camera, normalise
from cefl_jax.retrieval.jaccard import jaccard_graph
from cefl_jax.sharding import Share
from cefl_jax.stored_keys import register_stored_keys
from cefl_jax.training.camera_styles import (
    CameraStyle,
    CamStyleFiles,
    OriginalStyle,
    select_positive_style,
)
from cefl_jax.training.learner import Learner, State
from cefl_jax.training.loop import Trained
from cefl_jax.training.recipe import Outcome, Recipe
from cefl_jax.training.runs import Run
from cefl_jax.training.trainer import Metrics
from reid_core import log
from reid_core.errors import require
from reid_core.settings import at_least, between, define_setting, one_of


class CeflRecipe(Recipe):
    """Unsupervised domain adaptation with CEFL's three losses. The defaults give CEFL+."""

    global_weight: float = at_least(0, 3.0, was=1.0)
    """The weight of the global loss (Eq. 1); 0 disables it. The paper uses 1."""
    erased_weight: float = at_least(0, 1.0)
    """The weight of the erased loss (Eq. 4); 0 disables it."""
    joint_weight: float = at_least(0, 1.0)
    """The weight of the joint loss (Eq. 5); 0 disables it."""
    margin: float = at_least(0, 0.5, was=0.2)
    """The triplet margin g1 of Eq. 1 and 5. The paper uses 0.2."""
    pair_margin: float = at_least(0, 0.4, was=0.1)
    """The margin g2 of Eq. 1, on the distance between two negatives. The paper uses 0.1."""
    t: int = at_least(1, 1, was=10)
    """The rank threshold of negative mining: an image is a negative only if the anchor is not among
    its t nearest neighbours in the batch. The paper uses 10."""
    k: int = between(1, 128, 25)
    """The maximum number of neighbours of an image in the memory bank."""
    rate: float = between(0, 1, 0.1)
    """The memory bank's update rate, r in Eq. 2."""
    scale: float = at_least(0, 10.0)
    """The factor of the squared distances in Eq. 4's exponents. The paper uses 0.5."""
    neighbours: str = one_of("reciprocal", "nearest")
    """The set K of Eq. 4: up to k `reciprocal` neighbours by Jaccard distance in the bank, or the
    paper's k `nearest`."""
    radius: float = between(0, 0.95, 0.72)
    """The maximum Jaccard distance of a reciprocal neighbour."""
    per_camera: bool = True
    """Averages Eq. 4 over the neighbours' cameras. The paper computes it once for all of them."""
    refresh_bank: bool = True
    """Reinitialises the bank from unaugmented images every epoch. The paper does so only once."""
    unit_bank: bool = True
    """L2-normalises a slot after Eq. 2. The paper specifies no normalisation."""
    pairs: bool = define_setting(True, was=False)
    """Samples pairs of reciprocal neighbours, from two cameras where possible, as each other's
    positives in Eq. 1. The paper uses random batches and style-transferred positives."""
    substitutes: bool = True
    """Allows substitutes for the paper's parts: a copy of the global head for BFENet's, and other
    positives for CamStyle's. If false, a missing part is an error."""
    reads = (*Recipe.reads, "positives")

    def check_with(self, config: Experiment) -> None:
        min_batch_size = self.t + 3
        require(
            config.train.batch_size >= min_batch_size,
            f"With cefl.t = {self.t}, a batch of {config.train.batch_size} cannot contain two "
            f"negatives. Make train.batch_size at least {min_batch_size}, or reduce cefl.t.",
        )
        require(
            self.substitutes or config.positives.source == "camstyle",
            "With cefl.substitutes = False, positives.source must be 'camstyle', got "
            f"{config.positives.source!r}.",
        )

    def trainer(self, run: Run) -> "CeflLearner":
        model = run.model()
        require(
            self.substitutes or model.architecture.erased_head == "bfe",
            "With cefl.substitutes = False, the initial model needs BFENet's erased head, but its "
            f"erased head is {model.architecture.erased_head!r}. The recipe pretrain trains one.",
        )
        if model.architecture.erased_head == "none":
            model = model.rebuilt(erased_head="copy")
        pixels = run.pixels()
        views = self._select_views(run, pixels)
        learner = CeflLearner(model, pixels, run.config, views=views)
        positives = f"{views[-1].name} {views[-1].digest}".strip()
        learner.inputs = {**learner.inputs, "positives": positives}
        for line in self._identify_method(run, model, views).format_lines():
            log.info(line)
        return learner

    def finish(self, run: Run, trained: Trained["CeflLearner"]) -> Outcome:
        views = trained.trainer.views
        model = trained.model()
        name, departures = self._identify_method(run, model, views)
        results = {
            "positives": self._get_positives_name(views),
            "method": name,
            "departures": {key: list(values) for key, values in departures.items()},
        }
        rows = [["", "Paper", "This run"], *([key, *values] for key, values in departures.items())]
        tables = {"Departures from the CEFL paper": rows} if departures else {}
        return Outcome(model, results, tables=tables)

    def _identify_method(self, run: Run, model: Model, views: Sequence[CameraStyle]) -> Method:
        positives = self._get_positives_name(views)
        if isinstance(style := views[-1], CamStyleFiles):
            if style.is_from_stargan:
                positives += " from one StarGAN instead of CycleGANs"
            if style.missing_count:
                positives += f", missing for {style.missing_count:,} images"
        return identify_method(run.config, model.architecture, positives, run.start.is_reid_trained)

    def _get_positives_name(self, views: Sequence[CameraStyle]) -> str:
        return "neighbours" if self.global_weight and len(views) == 1 else views[-1].name

    def _select_views(self, run: Run, pixels: Pixels) -> list[CameraStyle]:
        """Returns the original view, and a positive view if the global loss uses one."""
        views: list[CameraStyle] = [OriginalStyle(pixels)]
        if self.global_weight:
            style = select_positive_style(
                run.config.positives, pixels, run.dataset.folder, is_required=not self.pairs
            )
            if isinstance(style, CamStyleFiles):
                require(
                    self.substitutes or not style.missing_count,
                    "With cefl.substitutes = False, every training image needs a CamStyle image, "
                    f"but {style.missing_count:,} of {len(pixels):,} have none.",
                )
            if style:
                views.append(style)
        return views


@register_stored_keys(bank="bank", neighbours="neighbours", cameras="cameras")
class CeflMemory(NamedTuple):
    """CEFL's state for n training images."""

    bank: Bank
    """One erased feature per image."""
    neighbours: Int[Array | np.ndarray, "n k"]
    """Each image's reciprocal neighbours, padded with n."""
    cameras: Int[Array | np.ndarray, " n"]


def find_reciprocal_neighbours(
    features: np.ndarray, cameras: np.ndarray, k: int, max_distance: float
) -> np.ndarray:
    """Finds each image's nearest neighbours by camera-aware Jaccard distance.

    Args:
        features: `(n, d)` L2-normalised features.
        cameras: `(n,)` camera indices.
        k: The maximum number of neighbours.
        max_distance: The maximum Jaccard distance of a neighbour.

    Returns:
        `(n, k)` indices of other images, nearest first, padded with n.
    """
    centred = centre_by_camera(features, cameras)
    edges = jaccard_graph(
        centred, cameras, max_distance=max_distance, max_neighbours=k + 1, across_hosts=True
    ).tocoo()
    order = np.lexsort((edges.data, edges.row))
    order = order[edges.row[order] != edges.col[order]]
    sources = edges.row[order]
    ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
    neighbours = np.full((len(features), k + 1), len(features), np.int32)
    neighbours[sources, ranks] = edges.col[order]
    return neighbours[:, :k]


class CeflLearner(Learner[CeflMemory]):
    """Trains with CEFL's losses. The bank and the neighbour table are sharded across devices."""

    settings: CeflRecipe
    sharded = ("memory.bank", "memory.neighbours")

    def initial_memory(self) -> CeflMemory:
        image_count = len(self.pixels)
        return CeflMemory(
            bank=Bank(np.zeros((image_count, self.width // 2), np.float32)),
            neighbours=np.full((image_count, self.settings.k), image_count, np.int32),
            cameras=self.cameras,
        )

    def begin_epoch(
        self, state: State[CeflMemory], epoch: int
    ) -> tuple[State[CeflMemory], Metrics]:
        settings = self.settings
        memory = state.memory
        metrics = {}
        if (settings.erased_weight or settings.pairs) and (epoch == 0 or settings.refresh_bank):
            erased = self.embed(state)[:, self.width // 2 :]
            memory = memory._replace(bank=Bank(normalise(erased)))
        if (settings.neighbours == "reciprocal" and settings.erased_weight) or settings.pairs:
            features = np.asarray(memory.bank.features)
            neighbours = find_reciprocal_neighbours(
                features, self.cameras, settings.k, settings.radius
            )
            neighbours = parallel.from_lead_host(neighbours)
            memory = memory._replace(neighbours=neighbours)
            metrics["neighbours"] = (neighbours < len(neighbours)).sum(1).mean()
        return state._replace(memory=memory), metrics

    def batches(self, state: State[CeflMemory], rng: np.random.Generator, steps: int) -> np.ndarray:
        if not self.settings.pairs:
            return super().batches(state, rng, steps)
        neighbours = np.asarray(state.memory.neighbours)
        return samplers.paired(rng, neighbours, self.cameras, steps, self.config.train.batch_size)

    def losses(
        self, features: Features, rows: Array, memory: CeflMemory, extra: Variables
    ) -> tuple[dict[str, Array], CeflMemory]:
        """Computes Eq. 6. Each device compares the global batch with its own shard of the bank."""
        settings = self.settings
        bank = memory.bank.features
        shard = Share(len(bank), of=len(memory.cameras))
        (whole, erased), indices = parallel.gather(([unit(x) for x in features.heads()], rows))
        anchors = whole[:, 0]
        erased = erased[:, 0]
        neighbours = shard.take(memory.neighbours, indices)

        positive_sets = list(whole[:, 1:].swapaxes(0, 1))
        related = None
        if settings.pairs:
            # Images 2i and 2i + 1 are a pair. The last of an odd batch is its own partner.
            partners = np.minimum(np.arange(len(indices)) ^ 1, len(indices) - 1)
            positive_sets.append(anchors[partners])
            related = (jnp.column_stack([indices, neighbours])[..., None] == indices).any(1)
        negatives = mine_negatives(anchors, settings.t, related)

        losses = {}
        if settings.global_weight:
            values = [
                global_loss(anchors, positives, negatives, settings.margin, settings.pair_margin)
                for positives in positive_sets
            ]
            losses["global loss"] = settings.global_weight * jnp.array(values).mean()
        if settings.erased_weight:
            erased_losses = erased_loss(
                erased,
                indices,
                bank,
                settings.k,
                settings.scale,
                neighbours if settings.neighbours == "reciprocal" else None,
                memory.cameras if settings.per_camera else None,
                shard,
            )
            losses["erased loss"] = settings.erased_weight * erased_losses.mean()
        if settings.joint_weight:
            joint_losses = joint_loss(anchors, erased, negatives, settings.margin)
            losses["joint loss"] = settings.joint_weight * joint_losses.mean()

        new_bank = memory_bank.update(
            memory.bank, shard.places(indices), erased, settings.rate, settings.unit_bank
        )
        return losses, memory._replace(bank=new_bank)
