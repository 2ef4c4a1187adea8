"""Starts a modified backbone from the weights of the backbone that it extends."""

import dataclasses
from typing import NamedTuple

from cefl_jax.models.architecture import BACKBONES, Architecture
from cefl_jax.models.backbone import ERASED_HEAD, GLOBAL_HEAD, Backbone, Tensors
from cefl_jax.models.model import DESCRIPTION_FILE, Model, Origin, read_model_files
from cefl_jax.models.tensor_conversion import (
    get_tensor_shapes,
    initialize_missing_tensors,
    to_tensors,
)
from cefl_jax.weights import model_loading
from cefl_jax.weights.importers import PYTORCH_RENAMES
from cefl_jax.weights.toolkits import rename_tensors
from reid_core import files, log
from reid_core.errors import InputError, require


class _SourceWeights(NamedTuple):
    architecture: Architecture
    tensors: Tensors
    origin: Origin


def read_partial_model(source: str, backbone: str, seed: int) -> Model:
    """Loads the tensors whose names and shapes match, initialises the rest, and logs both lists.

    Args:
        source: A model, in any form that `read_model` accepts, or a file of `backbone`'s tensors.
        backbone: The name of a registered backbone.
        seed: The random seed of the new tensors.

    Returns:
        A model of `backbone`, with the source's input size and heads.
    """
    weights = _read_source_weights(source, backbone)
    architecture = dataclasses.replace(weights.architecture, backbone=backbone, options=None)
    _compare_backbone_settings(weights.architecture.definition, architecture.definition, backbone)
    shapes = get_tensor_shapes(architecture)
    loaded = {name: x for name, x in weights.tensors.items() if shapes.get(name) == x.shape}
    require(
        any(not name.startswith((f"{GLOBAL_HEAD}.", f"{ERASED_HEAD}.")) for name in loaded),
        f"No tensor of {source} has the name and the shape of a tensor of {backbone}.",
    )
    new_tensors = initialize_missing_tensors(architecture, loaded, seed)
    unused_names = [name for name in weights.tensors if name not in loaded]
    log.info(f"Loaded {len(loaded)} of the {len(shapes)} tensors of {backbone} from {source}.")
    log.info(f"New tensors: {', '.join(new_tensors) or 'none'}.")
    log.info(f"Unused tensors: {', '.join(unused_names) or 'none'}.")
    model = Model.from_tensors(architecture, loaded | new_tensors)
    return dataclasses.replace(model, origin=weights.origin)


def _read_source_weights(source: str, backbone: str) -> _SourceWeights:
    try:
        model = model_loading.read_model(source)
    except InputError:
        # The weights of an earlier version of a plug-in fit no registered backbone.
        if not files.parse_path(source).exists():
            raise
        return _read_unvalidated_weights(source, backbone)
    return _SourceWeights(model.architecture, to_tensors(model.variables), model.origin)


def _read_unvalidated_weights(source: str, backbone: str) -> _SourceWeights:
    location = files.parse_path(source)
    path = model_loading.find_weights_file(location) if location.is_dir() else location
    if path.name == DESCRIPTION_FILE:
        description, tensors = read_model_files(path.parent)
        architecture = Architecture.from_json(description["architecture"])
        return _SourceWeights(architecture, tensors, description.get("origin", "unknown"))
    tensors = rename_tensors(model_loading.read_tensors(path), PYTORCH_RENAMES)
    tensors = rename_tensors(tensors, BACKBONES[backbone].renames)
    return _SourceWeights(Architecture(backbone), tensors, "unknown")


def _compare_backbone_settings(source: Backbone, target: Backbone, backbone: str) -> None:
    """Rejects another input normalisation, and logs the other settings that differ."""
    target_values = target.to_dict()
    for name, value in source.to_dict().items():
        if target_values.get(name, value) != value:
            message = f"{backbone}.{name} is {target_values[name]}, but the weights have {value}."
            require(name not in ("mean", "std"), f"{message} Set it to their value.")
            log.warn(message)
