"""Loads and validates the dataset and the initial model that a config specifies."""

import dataclasses

from cefl_jax.config import Experiment
from cefl_jax.data import loading
from cefl_jax.data.records import Dataset
from cefl_jax.models.architecture import BACKBONES, Architecture, register_backbone
from cefl_jax.models.model import Model
from cefl_jax.training.runs import CheckedData
from cefl_jax.weights.importers import override_pixel_statistics
from cefl_jax.weights.model_loading import read_model
from cefl_jax.weights.partial_loading import read_partial_model
from cefl_jax.weights.weight_options import WeightOptions
from reid_core import log
from reid_core.errors import InputError, require


def load_dataset(config: Experiment) -> Dataset:
    """Returns the dataset, with a validation split as its test split if `data.holdout` is set."""
    dataset = config.parts[config.data.source].read(config.data, config.seed)
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"{config.data.source}'s read() must return a Dataset, got {type(dataset).__name__}."
        )
    return dataset.development(config.data.holdout) if config.data.holdout else dataset


def check_data(dataset: Dataset) -> CheckedData:
    """Decodes every image once, drops the unreadable ones, and computes each split's checksum."""
    splits = {name: loading.validate_images(crops) for name, crops in dataset.splits().items()}
    train, query, gallery = (split.crops for split in splits.values())
    unreadable_paths = [path for split in splits.values() for path in split.skipped]
    counts = ", ".join(
        f"{len(split.crops):,} {name}" for name, split in splits.items() if split.crops
    )
    log.info(
        f"{dataset.name}: {counts or 'no'} images; {len(train.camera_names())} cameras; "
        f"{len(unreadable_paths)} unreadable."
    )
    fingerprint = {
        name: {"images": len(split.crops), "checksum": split.digest}
        for name, split in splits.items()
    }
    readable = dataclasses.replace(dataset, train=train, query=query, gallery=gallery)
    return CheckedData(readable, unreadable_paths, fingerprint)


def load_initial_model(config: Experiment) -> Model:
    """Returns `model.init` as it is stored, or a random model. The initial scores measure it."""
    settings = config.model
    backbone = settings.backbone
    is_plugin = backbone in config.parts
    if is_plugin:
        register_backbone(backbone, config.parts[backbone])  # With this run's settings.
    normalisation = {
        name: getattr(settings, name) for name in ("mean", "std") if getattr(settings, name)
    }
    require(
        not (normalisation and is_plugin),
        f"For a plug-in backbone, set {backbone}.mean and {backbone}.std instead of model.mean and "
        "model.std.",
    )
    if settings.partial_init:
        require(
            is_plugin and settings.init,
            "model.partial_init needs a plug-in backbone and model.init, got "
            f"model.backbone = {backbone!r} and model.init = {settings.init!r}.",
        )
        return read_partial_model(settings.init, backbone, config.seed)
    if not settings.init:
        require(
            backbone in BACKBONES,
            "Set model.init to a starting model, or, for random weights, model.backbone to "
            f"one of {', '.join(BACKBONES)}.",
        )
        overrides = settings.get_architecture_overrides()
        model = Model.random(Architecture(backbone, ibn=settings.ibn, **overrides), config.seed)
        return override_pixel_statistics(model, WeightOptions(**normalisation))
    model = read_model(settings.init, **normalisation)
    if is_plugin and model.architecture.backbone != backbone:
        raise InputError(
            f"model.backbone is {backbone}, but {settings.init} holds "
            f"{model.architecture.backbone}. Clear either model.init or model.backbone, or set "
            "model.partial_init to load the tensors that fit."
        )
    return model


def load_inputs(config: Experiment) -> tuple[Dataset, Model]:
    """Loads the dataset and the initial model. If both fail, one `InputError` reports both."""
    error_lines: list[str] = []
    try:
        dataset = load_dataset(config)
    except InputError as error:
        error_lines += ["", *error.args]
    try:
        model = load_initial_model(config)
    except InputError as error:
        error_lines += ["", *error.args]
    if error_lines:
        raise InputError(*error_lines[1:])
    return dataset, model
