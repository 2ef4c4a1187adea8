"""Resolves a model name: a directory, a weights file, a short name or a Hugging Face name."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from etils import epath

from cefl_jax import parallel
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.backbone import Tensors
from cefl_jax.models.model import (
    ADAPTED_MODEL_DIRECTORY,
    DESCRIPTION_FILE,
    MODEL_DIRECTORY,
    TRAINED_MODEL_DIRECTORY,
    WEIGHTS_FILE,
    Model,
)
from cefl_jax.weights import hub
from cefl_jax.weights.importers import import_model, override_pixel_statistics
from cefl_jax.weights.toolkits import Checkpoint
from cefl_jax.weights.torch_files import read_checkpoint, read_safetensors
from cefl_jax.weights.weight_options import WeightOptions, parse_model_name
from reid_core import files
from reid_core.errors import InputError
from reid_core.text import format_list

type _AnyPath = epath.Path | Path

IMAGENET_WEIGHTS = "timm/resnet50.tv_in1k"
_WEIGHTS_FILE_NAME = re.compile(r".*\.(safetensors|pth|pt|bin|ckpt|tar)(-\d+)?", re.IGNORECASE)
_HUB_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference.
_HUB_CONFIG_FILES = ("config.json", "preprocessor_config.json")
# Hub owners that are also common names of local clones, so a local directory proves nothing.
_HUB_OWNERS = ("timm/", "facebook/", "google/")


def get_default_model_name() -> str:
    """Returns the short name of the default model for this machine's backend."""
    return "osnet_x0_25_msmt17" if parallel.is_cpu_backend() else "osnet_ain_x1_0_msmt17"


def read_model(
    source: str | os.PathLike[str], *, cache: ExecutableCache | None = None, **overrides: object
) -> Model:
    """Reads a model in this package's format, or imports another toolkit's weights.

    Args:
        source: A directory or a file; failing those, a short name or a Hugging Face name. Fields
            of `WeightOptions` may follow it, as in `w.pth,height=384`.
        cache: Stores the network's shapes, so that a later process need not trace it.
        overrides: Fields of `WeightOptions`, which take precedence over those in `source`.
    """
    text = os.fspath(source)
    name, values = (text, {}) if files.parse_path(source).exists() else parse_model_name(text)
    options = WeightOptions.from_dict(values | overrides)
    path: _AnyPath = files.parse_path(name)
    if path.exists():
        path = find_weights_file(path) if path.is_dir() else path
        if path.name in (WEIGHTS_FILE, DESCRIPTION_FILE) and _is_model_directory(path.parent):
            return override_pixel_statistics(Model.read(path.parent, cache=cache), options)
        config_paths = [path.parent / file for file in _get_config_file_names(path.name)]
        checkpoint = _read_checkpoint_files(path, [x for x in config_paths if x.exists()], options)
    elif name in hub.SHORT_NAMES:
        path = hub.download_short_name(name)
        checkpoint = _read_checkpoint_files(path, [], options)
    elif isinstance(source, str) and (hub_file := _parse_hub_name(name)):
        path = _download_weights(hub_file, is_file_named=":" in name)
        checkpoint = _read_checkpoint_files(path, _download_configs(hub_file, path.name), options)
        checkpoint = checkpoint._replace(configs={**_infer_configs(hub_file), **checkpoint.configs})
    else:
        raise InputError(
            f"No model at {name}. A model is one of these:",
            "  a run's model/ directory; configs/source_msmt17.py trains the paper's source model",
            "  a PyTorch or .safetensors file from a toolkit such as torchreid or fast-reid",
            f"  a short name, which is downloaded once: {', '.join(hub.SHORT_NAMES)}",
            f"  a Hub name, OWNER/NAME[@REVISION][:FILE]; {IMAGENET_WEIGHTS} has ImageNet weights",
            "Put it at that path, or name another: in a config, with --config.model.init=MODEL.",
        )
    try:
        model = import_model(checkpoint, cache)
    except InputError as error:
        raise error.add_prefix(f"In {path}, ") from error
    return dataclasses.replace(model, imported_from=os.fspath(Path(path).absolute()))


def _parse_hub_name(name: str) -> hub.HubFile | None:
    """Returns `None` for what is probably a mistyped local path, which must not reach the Hub."""
    hub_file = hub.HubFile.parse(name)
    if not hub_file or hub_file.repository != name:
        return hub_file
    path = Path(name)
    has_local_parent = path.parent.is_dir() and not name.startswith(_HUB_OWNERS)
    # `site/model` is a path, even before the run that creates `site`.
    is_run_output = path.name in (MODEL_DIRECTORY, ADAPTED_MODEL_DIRECTORY, TRAINED_MODEL_DIRECTORY)
    is_local = has_local_parent or is_run_output or _WEIGHTS_FILE_NAME.fullmatch(name)
    return None if is_local else hub_file


def _is_model_directory(directory: _AnyPath) -> bool:
    return (directory / DESCRIPTION_FILE).exists()


def find_weights_file(directory: _AnyPath) -> _AnyPath:
    """Returns the description file of a model or run directory, or else the only weights file."""
    for candidate in directory, directory / MODEL_DIRECTORY:
        if _is_model_directory(candidate):
            return candidate / DESCRIPTION_FILE
    names = sorted(path.name for path in directory.iterdir() if not files.is_system_file(path.name))
    weights = [x for x in names if _WEIGHTS_FILE_NAME.fullmatch(x) and x != WEIGHTS_FILE]
    if len({Path(name).stem for name in weights}) == 1:  # The same weights, in two formats.
        weights = [name for name in weights if name.endswith(".safetensors")] or weights
    weights = [name for name in _HUB_WEIGHTS_FILES if name in weights][:1] or weights
    if len(weights) != 1:
        raise InputError(
            f"{directory} must contain {DESCRIPTION_FILE}, or exactly one weights file. "
            f"It contains: {format_list(names) or 'nothing'}."
        )
    return directory / weights[0]


def _get_config_file_names(weights_name: str) -> tuple[str, ...]:
    """config.json describes only the standard file name; fast-reid's YAML, any file of its run."""
    return _HUB_CONFIG_FILES if weights_name in _HUB_WEIGHTS_FILES else ("config.yaml",)


def _download_weights(hub_file: hub.HubFile, is_file_named: bool) -> Path:
    advice = (
        f"Then pass that file as the model. {hub_file.repository} is not an existing local path.",
        "Name another file or revision as OWNER/NAME@REVISION:FILE.",
    )
    errors = []
    for file in [hub_file.file] if is_file_named else _HUB_WEIGHTS_FILES:
        try:
            return hub.download_file(hub_file._replace(file=file), *advice)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _download_configs(hub_file: hub.HubFile, weights_name: str) -> list[_AnyPath]:
    paths: list[_AnyPath] = []
    for name in _get_config_file_names(weights_name):
        file = str(PurePosixPath(hub_file.file).with_name(name))
        # If a toolkit needs a value from a missing config, its importer raises InputError.
        with contextlib.suppress(InputError):
            paths.append(hub.download_file(hub_file._replace(file=file)))
    return paths


def _infer_configs(hub_file: hub.HubFile) -> Mapping[str, Any]:
    """An offline cache may lack config.json, but timm's repository names give the architecture."""
    match = re.fullmatch(r"timm/(\w+)\..*", hub_file.repository)
    return {"config.json": {"architecture": match[1]}} if match else {}


def _read_checkpoint_files(
    weights_path: _AnyPath, config_paths: list[_AnyPath], options: WeightOptions
) -> Checkpoint:
    tensors = read_tensors(weights_path)
    return Checkpoint(tensors, options, {path.name: _read_config(path) for path in config_paths})


def read_tensors(path: _AnyPath) -> Tensors:
    """Returns the tensors of a safetensors or PyTorch file, under the file's own names."""
    parse_tensors = read_safetensors if path.suffix.lower() == ".safetensors" else read_checkpoint
    try:
        return parse_tensors(path.read_bytes())
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise InputError(f"Cannot read weights from {path}: {error}") from error


def _read_config(path: _AnyPath) -> Any:
    """config.yaml may belong to any program, so invalid YAML gives `None` and not an error."""
    if path.suffix == ".json":
        return files.read_json(path)
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return None
