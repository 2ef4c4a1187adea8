"""Converts a checkpoint to a `Model`, by finding its toolkit and then its backbone."""

import dataclasses
from collections.abc import Collection

import numpy as np

from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.architecture import BACKBONES, BUILT_IN_BACKBONES, Architecture
from cefl_jax.models.backbone import Tensors
from cefl_jax.models.model import Model
from cefl_jax.models.tensor_conversion import get_tensor_shapes, to_variables
from cefl_jax.weights.toolkits import (
    Checkpoint,
    ImportedWeights,
    cluster_contrast,
    dino,
    exported,
    fast_reid,
    luperson,
    rename_tensors,
    strong_baseline,
    timm,
    torchreid,
    transformers,
    transreid,
)
from cefl_jax.weights.weight_options import WeightOptions
from reid_core import log
from reid_core.errors import InputError, require
from reid_core.text import format_list

# In the order in which they are tried, from the most specific detection to the least.
TOOLKITS = (
    timm,
    transformers,
    fast_reid,
    strong_baseline,
    transreid,
    cluster_contrast,
    dino,
    luperson,
    torchreid,
)
# Removes the prefixes of DataParallel and torch.compile, and BatchNorm's step counters.
PYTORCH_RENAMES = {r"^(module\.|_orig_mod\.)+": "", r".*\.num_batches_tracked$": ""}
_IDENTITY_BATCH_NORM = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


def import_model(checkpoint: Checkpoint, cache: ExecutableCache | None = None) -> Model:
    """Returns a model that computes the same embeddings as the checkpoint's toolkit.

    Args:
        checkpoint: The tensors, options and configs. If no backbone matches them, `InputError`
            lists the reasons.
        cache: Stores the network's shapes, so that a later process need not trace it.
    """
    checkpoint = checkpoint._replace(tensors=rename_tensors(checkpoint.tensors, PYTORCH_RENAMES))
    options = checkpoint.options
    errors: list[str] = []
    # These are tried first: one may extend a built-in backbone, or be rejected by a toolkit.
    user_backbones = [name for name in reversed(BACKBONES) if name not in BUILT_IN_BACKBONES]
    try:
        if exported.DESCRIPTION_TENSOR in checkpoint.tensors:
            model = exported.from_state_dict(checkpoint.tensors, cache)
            return override_pixel_statistics(model, options)
        weights = torchreid.import_weights(checkpoint)._replace(origin="unknown")
        if match := _match_backbone(user_backbones, weights, options, errors, cache):
            return match
        weights = next(filter(None, (toolkit.import_weights(checkpoint) for toolkit in TOOLKITS)))
        if match := _match_backbone(BUILT_IN_BACKBONES, weights, options, errors, cache):
            backbone = match.architecture.backbone
            height, width = match.architecture.size
            log.info(f"Read the weights as {backbone} from {weights.toolkit}, at {height}x{width}.")
            return match
    except InputError as error:
        errors += error.args
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        errors.append(f"the tensors or the config differ from their toolkit's format: {error!r}")
    unrecognised = (
        "the tensor names are not those of a ResNet, OSNet or ViT from a toolkit that "
        f"docs/guides/models.md lists: {format_list(checkpoint.tensors)}"
    )
    raise InputError(*errors or [unrecognised])


def override_pixel_statistics(model: Model, options: WeightOptions) -> Model:
    """Applies `statistics`, `mean` and `std` to a model in this package's own format.

    That format stores everything else, so any other option raises `InputError`.
    """
    other_options = dataclasses.replace(options, statistics="", mean=(), std=())
    require(
        other_options == WeightOptions(),
        "A model that cefl_jax saved takes no setting but statistics, mean and std.",
    )
    architecture = model.architecture.with_options(**options.get_pixel_statistics())
    return dataclasses.replace(model, architecture=architecture)


def _match_backbone(
    names: Collection[str],
    weights: ImportedWeights,
    options: WeightOptions,
    errors: list[str],
    cache: ExecutableCache | None,
) -> Model | None:
    """Returns the model of the first backbone that matches. Appends mismatches to `errors`."""
    for name in names:
        tensors = rename_tensors(weights.tensors, BACKBONES[name].renames)
        if (fields := BACKBONES[name].recognise(tensors)) is not None:
            fields = {**weights.architecture_fields, **fields}
            recognised = weights._replace(tensors=tensors, architecture_fields=fields)
            try:
                return _build_model(name, recognised, options, cache)
            except InputError as error:
                errors += error.args
    return None


def _build_model(
    backbone: str, weights: ImportedWeights, options: WeightOptions, cache: ExecutableCache | None
) -> Model:
    require(
        weights.toolkit == transreid.TOOLKIT_NAME or (options.stride, options.camera) == (0, -1),
        "stride= and camera= are only for TransReID.",
    )
    backbone_options = {**weights.backbone_options, **options.get_backbone_options()}
    unsupported = [name for name in backbone_options if not hasattr(BACKBONES[backbone], name)]
    require(not unsupported, f"{backbone} has no setting {format_list(unsupported)}.")
    fields = {
        "head_width": len(weights.tensors.get("global_head.linear.weight", ())),
        **dict(zip(("height", "width"), weights.size or (), strict=False)),
        **weights.architecture_fields,
        **options.get_architecture_fields(),
    }
    architecture = Architecture(backbone, **fields).with_options(**backbone_options)
    tensors = _create_identity_head(architecture, weights.tensors, cache) | weights.tensors
    tensors = architecture.definition.resized(tensors, weights.size, architecture.size)
    return Model(architecture, to_variables(architecture, tensors, cache), origin=weights.origin)


def _create_identity_head(
    architecture: Architecture, tensors: Tensors, cache: ExecutableCache | None
) -> Tensors:
    """Returns neutral values for a head's BatchNorm and linear bias, which some toolkits lack."""
    if architecture.head_relu:  # torchreid's head has both, so a file without them is corrupt.
        return {}
    values = {"global_head.linear.bias": 0.0} if architecture.head_width else {}
    if not any(name.startswith("global_head.norm.") for name in tensors):
        values |= {f"global_head.norm.{name}": x for name, x in _IDENTITY_BATCH_NORM.items()}
    shapes = get_tensor_shapes(architecture, cache)
    return {name: np.full(shapes[name], value, np.float32) for name, value in values.items()}
