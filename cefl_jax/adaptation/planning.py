"""Fits the input size, the sample size and the training schedule to the time budget."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Int

from cefl_jax import parallel
from cefl_jax.adaptation.gain_estimation import Embeddings, Mask
from cefl_jax.adaptation.validation_split import ValidationSplit
from cefl_jax.config import Experiment
from cefl_jax.data.records import Crops
from cefl_jax.embedder import Embedder
from cefl_jax.experiments.configs import default_config
from cefl_jax.experiments.registry import resolve_config
from cefl_jax.models.model import Model
from cefl_jax.training.pseudo_labels import assign_pseudo_labels
from cefl_jax.training.time_budget import time_call

_INPUT_SCALES = (1.0, 0.75, 0.5)  # Fractions of the model's input size.
_REID_INPUT_SCALES = (1.0, 0.75)  # At half size, re-ID weights lose more than training recovers.
_MIN_INPUT_SIDE = 64  # Pixels.
_FROZEN_STAGES_ON_CPU = 2
_TRAINING_COST = 3.5  # Forward passes per image, for a training step and the epoch's clustering.
_TARGET_PASSES = 25  # Over the images, from ImageNet weights.
_MIN_PASSES = 8  # Over the images. The sample shrinks to allow these.
_MAX_PASSES = 60  # Over the images.
_MIN_SAMPLE_SIZE = 2000  # Images.
_MAX_CROPS_PER_TRACK = 8  # Further crops of a track are sampled last.
_MIN_STEPS_PER_EPOCH = 50
_MAX_STEPS_PER_EPOCH = 400
_MIN_TRAINING_SECONDS = 50.0  # Compiling the training step would take most of a shorter time.
_COMPILATION_CORES = 1.6  # The CPU cores that compilation uses. With fewer it takes longer.
_INTERPOLATION_COUNT = 3  # The interpolated candidates in model selection.
_REPORT_SECONDS = 5.0  # For rendering the report on two idle cores.
_SAFETY_FACTOR = 1.1  # Multiplies the estimated time of model selection.


class TrainingPlan(TypedDict):
    """The `plan` of `run.json` and `metrics.json`, under its stored keys."""

    height: int
    width: int
    images: int
    """The sample size."""
    batch: int
    frozen: int
    """The number of frozen stages."""


class Throughput(NamedTuple):
    """Measurements of one embedding pass."""

    seconds_per_image: float
    cpu_cores: float
    """CPU time divided by wall-clock time."""

    def estimate_slowdown(self) -> float:
        """Returns the compilation time here, relative to that on two idle cores."""
        return max(1.0, _COMPILATION_CORES / self.cpu_cores) if parallel.is_cpu_backend() else 1.0

    def estimate_min_training_seconds(self) -> float:
        """Returns the shortest time in which training is worth starting."""
        return _MIN_TRAINING_SECONDS * self.estimate_slowdown()


def measure_throughput(embed: Callable[[], Embeddings]) -> tuple[Embeddings, Throughput]:
    """Calls `embed`, and returns its result and its throughput."""
    cpu_start = time.process_time()
    embeddings, seconds = time_call(embed)
    cpu_seconds = time.process_time() - cpu_start
    return embeddings, Throughput(seconds / len(embeddings), cpu_seconds / seconds)


def estimate_selection_seconds(
    split: ValidationSplit,
    embeddings: Embeddings,
    throughput: Throughput,
    scale: float,
    has_previous_model: bool,
) -> float:
    """Returns the time that model selection and the report will take after training.

    Args:
        split: The validation split.
        embeddings: The initial model's embeddings of `split.crops`.
        throughput: Measured at the initial model's input size.
        scale: The training input size, as a fraction of that.
        has_previous_model: Whether an earlier round's model is also a candidate.
    """
    evaluation_count = int(split.evaluation_mask.sum())
    total_count = len(split.crops)
    labelled_count = len(split.labelled[0]) if split.labelled else 0
    forward_passes = (_INTERPOLATION_COUNT + 1) * (evaluation_count + labelled_count) * scale**2
    # The last pass is at the training size or, if no interpolation wins, at the initial size.
    forward_passes += total_count * scale
    if has_previous_model:  # If it wins, the report needs its embeddings.
        forward_passes += total_count * scale

    sample = embeddings[split.evaluation_mask], split.crops[split.evaluation_mask]
    # The first of the two runs includes compilation.
    clustering_seconds = min(time_call(lambda: assign_pseudo_labels(*sample))[1] for _ in range(2))
    # Each candidate clusters the evaluation images; two LDA rounds and the report cluster all.
    clustering_count = _INTERPOLATION_COUNT + 4 + 3 * (total_count / evaluation_count) ** 1.3
    seconds = forward_passes * throughput.seconds_per_image + clustering_count * clustering_seconds
    return float(_SAFETY_FACTOR * seconds + _REPORT_SECONDS * throughput.estimate_slowdown())


def make_plan(embedder: Embedder, image_count: int, seconds: float) -> TrainingPlan:
    """Returns the largest input size that allows enough passes, and the sample size.

    Args:
        embedder: The initial model, whose speed is measured.
        image_count: The number of available images.
        seconds: The remaining time budget.
    """
    forward_seconds = _measure_seconds_per_image(embedder)
    is_reid = embedder.model.is_reid_trained
    scales = _REID_INPUT_SCALES if is_reid else _INPUT_SCALES
    required_images = (_MIN_PASSES if is_reid else _TARGET_PASSES) * image_count
    image_budgets = {
        scale: seconds / (_TRAINING_COST * forward_seconds * scale**2) for scale in scales
    }
    scale = next((scale for scale in scales if image_budgets[scale] >= required_images), scales[-1])
    # On a small data set the model stays near the initial one, which is best at its own size.
    is_small_dataset = is_reid and image_count <= _MIN_SAMPLE_SIZE
    if min(embedder.size) * scale < _MIN_INPUT_SIDE or is_small_dataset:
        scale = 1.0
    height, width = (round(side * scale) for side in embedder.size)

    # Rounded to half octaves, so that timing noise does not change the compiled shapes.
    size_ratio = max(image_budgets[scale] / _MIN_PASSES / _MIN_SAMPLE_SIZE, 1)
    half_octaves = round(2 * math.log2(size_ratio))
    max_sample_size = round(_MIN_SAMPLE_SIZE * 2 ** (half_octaves / 2))

    min_batch_size = 32 if parallel.is_cpu_backend() else 64
    batch_multiple = 4 * parallel.get_device_count()
    stage_count = embedder.model.architecture.definition.stages
    return {
        "height": height,
        "width": width,
        "images": min(image_count, max_sample_size),
        "batch": math.ceil(min_batch_size / batch_multiple) * batch_multiple,
        "frozen": min(_FROZEN_STAGES_ON_CPU, stage_count - 1) if parallel.is_cpu_backend() else 0,
    }


def make_training_config(
    plan: TrainingPlan, seed: int, initial_model: Model, is_linked: bool = False
) -> Experiment:
    """Returns the settings of the `cluster` recipe that carry out the `plan`.

    Args:
        plan: The sizes.
        seed: The random seed.
        initial_model: The model before adaptation.
        is_linked: Whether the pseudo-labels come from the linker. They are then the only
            positives, since matching a trained model's tracks again merges people.
    """
    config = default_config()
    config.update(recipe="cluster", seed=seed)
    config.model.update(height=plan["height"], width=plan["width"], drop_relu=True)
    steps_per_pass = plan["images"] // plan["batch"]
    steps_per_epoch = int(np.clip(steps_per_pass, _MIN_STEPS_PER_EPOCH, _MAX_STEPS_PER_EPOCH))
    config.train.update(
        epochs=max(1, _MAX_PASSES * steps_per_pass // steps_per_epoch),
        steps_per_epoch=steps_per_epoch,
        batch_size=plan["batch"],
        norm_group=16 if plan["batch"] % 16 == 0 else 0,
        frozen_stages=plan["frozen"],
        cache_frozen=plan["frozen"] > 0,
        average=0.1,
    )
    config.cluster.calibrate = True
    if initial_model.architecture.head_width:  # As OSNet, for which these were tuned.
        config.model.pooling = "gem"
        config.train.learning_rate = 2.5e-3
        config.cluster.update(instances=1, temperature=0.1)
    if is_linked:
        config.cluster.update(online_positives=0, calibrate=False)
    return resolve_config(config)


def sample_crops(crops: Crops, count: int, seed: int) -> Int[np.ndarray, " sample"]:
    """Returns up to `count` sorted indices, subsampling long tracks first.

    With the same `seed`, a sample contains every smaller sample.
    """
    order = np.random.default_rng(seed).permutation(len(crops))
    return np.sort(order[np.argsort(_get_excess_mask(crops[order]), kind="stable")[:count]])


def subsample_tracks(crops: Crops, seed: int) -> Int[np.ndarray, " sample"]:
    """Returns the indices of a few crops per track, so that long tracks do not dominate."""
    return sample_crops(crops, int((~_get_excess_mask(crops)).sum()), seed)


def _get_excess_mask(crops: Crops) -> Mask:
    """Selects the crops after the first `_MAX_CROPS_PER_TRACK` of each track."""
    track_indices = crops.track_numbers()
    order = np.argsort(track_indices, kind="stable")
    sorted_tracks = track_indices[order]
    rank_in_track = np.empty(len(crops), int)
    rank_in_track[order] = np.arange(len(crops)) - np.searchsorted(sorted_tracks, sorted_tracks)
    return (track_indices >= 0) & (rank_in_track >= _MAX_CROPS_PER_TRACK)


def _measure_seconds_per_image(embedder: Embedder) -> float:
    images = np.zeros((64 if parallel.is_cpu_backend() else 1024, *embedder.size, 3), np.uint8)
    embedder.embed(images[:1])
    # The first of the two runs may include page faults.
    return min(time_call(lambda: embedder.embed(images))[1] for _ in range(2)) / len(images)
