"""Reads a DETR checkpoint in the `transformers` layout: `config.json` and `model.safetensors`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util

from cefl_jax.models.backbone import Tensors
from cefl_jax.models.tensor_conversion import ParamPath, Variables, fill_variables
from cefl_jax.video.detectors.detr_network import DetrConfig, DetrNetwork
from cefl_jax.weights.hub import HubFile, download_file
from cefl_jax.weights.torch_files import read_safetensors
from reid_core import files
from reid_core.errors import InputError, require

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_TENSOR_PREFIX = re.compile(r"^model\.(backbone\.(conv_encoder\.)?model\.)?")
_REQUIRED_SETTINGS = {
    "model_type": "detr",
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
}


class DetrWeights(NamedTuple):
    """A trained DETR."""

    config: DetrConfig
    variables: Variables
    person_class: int
    """The index of the "person" logit."""


def read_detr(name: str | os.PathLike[str]) -> DetrWeights:
    """Reads a DETR from a directory or a Hub name. A cached one needs no network access."""
    config_path = _locate_checkpoint_file(os.fspath(name), _CONFIG_FILE)
    weights_path = _locate_checkpoint_file(os.fspath(name), _WEIGHTS_FILE)
    try:
        stored_tensors = read_safetensors(weights_path.read_bytes())
    except Exception as error:  # The library's own error, or an unsupported dtype.
        raise InputError(f"Cannot read weights from {weights_path}: {error}") from error
    tensors = {
        _TENSOR_PREFIX.sub("", key): tensor
        for key, tensor in stored_tensors.items()
        if "num_batches" not in key
    }
    settings = files.read_json(config_path)
    try:
        config = _parse_config(settings, tensors)
        classes = {label.lower(): int(index) for index, label in settings["id2label"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is not a DETR on a timm ResNet: it lacks {error}.") from error
    require("person" in classes, f"{name} has no class called person.")
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.uint8)
    shapes = jax.eval_shape(DetrNetwork(config).init, jax.eval_shape(jax.random.key, 0), image)
    template = traverse_util.flatten_dict(shapes)
    names = {path: get_tensor_name(path) for path in template}
    return DetrWeights(config, fill_variables(template, names, tensors, "DETR"), classes["person"])


def get_tensor_name(path: ParamPath) -> str:
    """Returns the checkpoint's name for a `DetrNetwork` variable, without its prefix."""
    return ".".join(path[3:] if path[1] == "backbone" else path[1:])


def _locate_checkpoint_file(name: str, file_name: str) -> Path:
    directory = files.make_absolute(name)
    if directory.is_dir():
        path = directory / file_name
        require(path.is_file(), f"{directory} has no {file_name}, which a DETR needs.")
        return path
    hub_file = HubFile.parse(name)
    if not hub_file or directory.exists():
        raise InputError(
            f"{name} is not a directory with {_CONFIG_FILE} and {_WEIGHTS_FILE}, or a Hub name."
        )
    import huggingface_hub  # Slow to import.

    cached_path = huggingface_hub.try_to_load_from_cache(
        hub_file.repository, file_name, None, hub_file.revision
    )
    if isinstance(cached_path, str):
        return Path(cached_path)
    other_name = _WEIGHTS_FILE if file_name == _CONFIG_FILE else _CONFIG_FILE
    return download_file(
        hub_file._replace(file=file_name),
        f"  {hub_file._replace(file=other_name).get_url()}",
        "Then pass the directory that contains both files as the detector.",
    )


def _parse_config(settings: dict[str, Any], tensors: Tensors) -> DetrConfig:
    for key, expected in _REQUIRED_SETTINGS.items():
        actual = settings.get(key, expected)
        require(actual == expected, f"The detector's {key} must be {expected}, got {actual}.")
    head_count = settings["encoder_attention_heads"]
    require(
        head_count == settings["decoder_attention_heads"],
        f"The detector's decoder_attention_heads must equal encoder_attention_heads, {head_count}.",
    )
    block_names = [name for name in tensors if name.endswith(".conv1.weight")]
    return DetrConfig(
        blocks=tuple(
            sum(name.startswith(f"layer{stage}.") for name in block_names) for stage in range(1, 5)
        ),
        stem_channels=len(tensors["conv1.weight"]),
        model_dim=settings["d_model"],
        feedforward_dim=settings["encoder_ffn_dim"],
        head_count=head_count,
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        query_count=settings["num_queries"],
        class_count=len(settings["id2label"]),
    )
