"""Builds candidate models, from the smallest change to the largest, and selects one.

The candidates are per-camera centring, interpolations between the initial and the trained weights
(WiSE-FT: Wortsman et al., CVPR 2022), and an LDA fitted to pseudo-labels.
"""

from typing import NamedTuple

import jax
import numpy as np

from cefl_jax.adaptation import gain_estimation
from cefl_jax.adaptation.gain_estimation import Embeddings, EvaluatedEmbeddings, Gain, Mask
from cefl_jax.adaptation.validation_split import ValidationSplit
from cefl_jax.data.records import Crops
from cefl_jax.embedder import Embedder
from cefl_jax.models.calibration import apply_calibration_batched
from cefl_jax.models.model import Model
from cefl_jax.recipes.instant import InstantRecipe, calibrate_model
from reid_core import log

_CENTRING_RECIPE = InstantRecipe(rounds=0)
# The interpolation coefficients to try. Training on a small data set teaches little and causes much
# forgetting, so those candidates stay nearer the initial weights.
_SMALL_DATASET_COEFFICIENTS = (0.25, 0.5, 1.0)
_LARGE_DATASET_COEFFICIENTS = (0.5, 0.75, 1.0)
# ImageNet weights cluster by background, so agreement with their clusters is weak evidence.
_MAX_CANDIDATE_WEIGHT_FROM_IMAGENET = 0.7


class Candidate(NamedTuple):
    """A calibrated model, with its embeddings of the evaluation images."""

    model: Model
    evaluation: EvaluatedEmbeddings
    coefficient: float
    """0 for the initial weights, and 1 for the trained weights."""


class Selection(NamedTuple):
    """The best adapted model."""

    model: Model
    coefficient: float
    gain: Gain
    """Over the initial model."""
    embeddings: Embeddings
    """Of all the crops of the split."""


def interpolate_weights(initial: Model, trained: Model, coefficient: float) -> Model:
    """Returns `initial + coefficient * (trained - initial)`, with the architecture of `trained`."""
    architecture = trained.architecture
    rebuilt = initial.rebuilt(
        height=architecture.height, width=architecture.width, head_relu=architecture.head_relu
    )
    variables = jax.tree.map(
        lambda start, end: start + coefficient * (end - start), rebuilt.variables, trained.variables
    )
    return Model(architecture, variables, origin="reid")


def embed_without_cameras(model: Model, crops: Crops) -> Embeddings:
    """Returns the embeddings that the commands compute, which use no camera IDs at test time."""
    # The calibration is applied separately, so that one compiled network serves every candidate.
    return _apply_calibration(model, Embedder(model.uncalibrated()).embed_crops(crops))


class ModelSelector:
    """Compares models on people who were excluded from training and calibration.

    Args:
        initial_model: The model before adaptation.
        split: The images to calibrate and evaluate on.
        initial_embeddings: The initial model's embeddings of `split.crops`.
    """

    def __init__(
        self, initial_model: Model, split: ValidationSplit, initial_embeddings: Embeddings
    ) -> None:
        self._initial_model = initial_model
        self._split = split
        self._initial_embeddings = initial_embeddings
        self._max_candidate_weight = gain_estimation.DEFAULT_CANDIDATE_WEIGHT
        # ImageNet and random weights load with a last stride of 1.
        if initial_model.architecture.last_stride == 1 and not initial_model.is_reid_trained:
            self._max_candidate_weight = _MAX_CANDIDATE_WEIGHT_FROM_IMAGENET
        if split.labelled:
            self._evaluation_crops, self._query_mask = split.labelled
            self._initial_evaluation = self._evaluate_model(initial_model)
        else:
            mask = split.evaluation_mask
            self._evaluation_crops = split.crops[mask]
            self._query_mask = split.validation_mask[mask]
            self._initial_evaluation = EvaluatedEmbeddings(
                initial_embeddings[mask], self._evaluation_crops
            )
        # The smallest change: it subtracts each camera's mean, and needs no pseudo-labels.
        self._centred = self._make_centred_candidate(initial_model.rebuilt(head_relu=False), 0.0)

    def select_model(self, trained: Model | None, previous: Candidate | None) -> Selection:
        """Returns the best adapted model. Each candidate must beat the best smaller change.

        Args:
            trained: The model after training, if there was time to train.
            previous: The selection of the previous round, which stays unless it is beaten.
        """
        best = self._centred
        if trained:
            is_large = self._split.is_large
            coefficients = _LARGE_DATASET_COEFFICIENTS if is_large else _SMALL_DATASET_COEFFICIENTS
            for coefficient in coefficients:
                model = interpolate_weights(self._initial_model, trained, coefficient)
                candidate = self._make_centred_candidate(model, coefficient)
                best = self._select_better(best, candidate, f"{coefficient:.0%} of the training")
        best, embeddings = self._try_lda(best)
        if previous and (previous.coefficient or best is not self._centred):
            best = self._select_better(previous, best, "More training")
            if best is previous:
                embeddings = embed_without_cameras(best.model, self._split.crops)
        return Selection(best.model, best.coefficient, self._estimate_total_gain(best), embeddings)

    def make_candidate(self, model: Model, coefficient: float) -> Candidate:
        """Evaluates a `model` that is already calibrated."""
        return Candidate(model, self._evaluate_model(model), coefficient)

    def _estimate_total_gain(self, best: Candidate) -> Gain:
        baseline = self._initial_evaluation
        if self._split.labelled:
            return gain_estimation.estimate_gain(baseline, best.evaluation, self._query_mask)
        # Centring learns nothing about identities, so every image is a valid query for it.
        all_queries = np.ones(len(self._evaluation_crops), bool)
        gain = gain_estimation.estimate_gain(baseline, self._centred.evaluation, all_queries)
        if best is self._centred:
            return gain
        return gain.add_gain(self._estimate_gain(self._centred, best))

    def _evaluate_model(self, model: Model) -> EvaluatedEmbeddings:
        crops = self._evaluation_crops
        return EvaluatedEmbeddings(embed_without_cameras(model, crops), crops)

    def _make_centred_candidate(self, model: Model, coefficient: float) -> Candidate:
        mask = self._split.evaluation_mask
        embeddings = self._embed_subset(model, mask)
        return self._calibrate_candidate(model, coefficient, embeddings, mask, _CENTRING_RECIPE)

    def _embed_subset(self, model: Model, mask: Mask) -> Embeddings:
        if model.fingerprint() == self._initial_model.fingerprint():
            return np.compress(mask, self._initial_embeddings, axis=0)
        return embed_without_cameras(model, self._split.crops[mask])

    def _try_lda(self, best: Candidate) -> tuple[Candidate, Embeddings]:
        """Returns the better of `best` and its LDA, with that model's embeddings of all crops."""
        model = best.model.uncalibrated()
        mask = np.ones(len(self._split.crops), bool)
        embeddings = self._embed_subset(model, mask)
        lda = self._calibrate_candidate(model, best.coefficient, embeddings, mask, InstantRecipe())
        # With few clusters, no LDA is fitted.
        if lda.model.calibration and len(lda.model.calibration.camera_maps):
            # An LDA links cameras even if they share no identity, so its clusters get no weight.
            best = self._select_better(best, lda, "An LDA on the clusters", max_weight=0.0)
        return best, _apply_calibration(best.model, embeddings)

    def _calibrate_candidate(
        self,
        model: Model,
        coefficient: float,
        embeddings: Embeddings,
        mask: Mask,
        recipe: InstantRecipe,
    ) -> Candidate:
        """`embeddings` are the uncalibrated `model`'s, of the split's crops in `mask`."""
        split = self._split
        train_mask = ~split.validation_mask[mask]
        model = calibrate_model(
            model, embeddings[train_mask], split.crops[mask][train_mask], recipe
        )
        if split.labelled:
            return self.make_candidate(model, coefficient)
        embeddings = _apply_calibration(model, embeddings[split.evaluation_mask[mask]])
        evaluation = EvaluatedEmbeddings(embeddings, self._evaluation_crops)
        return Candidate(model, evaluation, coefficient)

    def _estimate_gain(
        self, baseline: Candidate, candidate: Candidate, max_weight: float = 1.0
    ) -> Gain:
        max_weight = min(max_weight, self._max_candidate_weight)
        return gain_estimation.estimate_gain(
            baseline.evaluation, candidate.evaluation, self._query_mask, max_weight
        )

    def _select_better(
        self, best: Candidate, candidate: Candidate, description: str, max_weight: float = 1.0
    ) -> Candidate:
        gain = self._estimate_gain(best, candidate, max_weight)
        log.info(f"{description}: {gain.describe()}.")
        # A validation set that is too easy for both models is no reason to discard the training.
        return candidate if gain.mean_ap > 0 or gain == gain_estimation.ZERO_GAIN else best


def _apply_calibration(model: Model, embeddings: Embeddings) -> Embeddings:
    return (
        apply_calibration_batched(model.calibration, embeddings)
        if model.calibration
        else embeddings
    )
