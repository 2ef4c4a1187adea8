"""Converts between Flax variables and state dicts with PyTorch's names and layouts."""

import functools
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.backbone import STAGE_PREFIX, Tensors
from cefl_jax.models.lazy import network
from cefl_jax.models.plugin_head import PLUGIN_SCOPE
from reid_core.errors import InputError
from reid_core.text import format_list

Variables = dict[str, Any]
"""Flax variables: nested dicts of arrays, under the collections `params` and `stats`."""
ParamPath = tuple[str, ...]
"""The keys that lead to an array in `Variables`: its collection, its modules, and its name."""
Template = dict[ParamPath, jax.ShapeDtypeStruct]
"""The shape and dtype of each of a module's variables."""

_TORCH_AXES_BY_RANK = {2: (1, 0), 4: (3, 2, 0, 1)}  # IO to OI, and HWIO to OIHW.
_EMBEDDING_INIT_STD = 0.02  # Of a ViT's random class token and position embeddings.


def get_stage_index(path: ParamPath) -> int | None:
    """Returns the index of the backbone stage that owns an array, or `None` for a head's."""
    return int(path[1].removeprefix(STAGE_PREFIX)) if path[1].startswith(STAGE_PREFIX) else None


def to_tensors(variables: Variables) -> Tensors:
    """Returns a network's arrays by dotted name, in PyTorch's layout."""
    arrays = _flatten_variables(variables)
    tensors = {}
    for path, name in _assign_tensor_names(arrays).items():
        transposed = np.transpose(arrays[path], _get_torch_axes(arrays[path].ndim))
        tensors[name] = np.array(transposed, order="C", copy=None)
    return tensors


def to_variables(
    architecture: Architecture,
    tensors: Mapping[str, np.ndarray],
    cache: ExecutableCache | None = None,
) -> Variables:
    """Returns the network's variables: the inverse of `to_tensors`.

    Args:
        architecture: The network's hyperparameters.
        tensors: Exactly the network's tensors. Any mismatch raises `InputError`.
        cache: Stores the network's shapes, so that a later process need not trace it.
    """
    template = _get_template(architecture, cache)
    return fill_variables(template, _assign_tensor_names(template), tensors, architecture.backbone)


def fill_variables(
    template: Template,
    names: Mapping[ParamPath, str],
    tensors: Mapping[str, np.ndarray],
    network_name: str,
) -> Variables:
    """Returns the float32 variables of any Flax module, from tensors in PyTorch's layout.

    Args:
        template: The module's variable shapes.
        names: The tensor name of each variable.
        tensors: Exactly those tensors. Any mismatch raises `InputError`.
        network_name: The module's name in that error.
    """
    _validate_tensors(_to_torch_shapes(template, names), tensors, network_name)
    variables: Variables = {}
    for path, name in names.items():
        tensor = np.transpose(tensors[name], np.argsort(_get_torch_axes(tensors[name].ndim)))
        module = functools.reduce(lambda x, key: x.setdefault(key, {}), path[:-1], variables)
        module[path[-1]] = np.array(tensor, np.float32, order="C", copy=None)
    return variables


def get_tensor_shapes(
    architecture: Architecture, cache: ExecutableCache | None = None
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the network's tensors, in PyTorch's layout."""
    template = _get_template(architecture, cache)
    return _to_torch_shapes(template, _assign_tensor_names(template))


def initialize_tensors(architecture: Architecture, seed: int) -> Tensors:
    """Returns random tensors: from the layers' initialisers, or He-initialised in NumPy."""
    if not architecture.definition.he_initialised:
        return initialize_missing_tensors(architecture, {}, seed)
    rng = np.random.default_rng(seed)

    def initialize_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, not name.endswith(("bias", "running_mean")), np.float32)
        fan_in = math.prod(shape[1:])
        std = math.sqrt(2 / fan_in) if name.endswith("weight") else _EMBEDDING_INIT_STD
        return std * rng.standard_normal(shape, np.float32)

    shapes = get_tensor_shapes(architecture)
    tensors = {name: initialize_tensor(name, shape) for name, shape in shapes.items()}
    if not architecture.head:
        return tensors
    # A plug-in head may use any Flax layer, so it needs its own initialisers.
    tensors = {name: x for name, x in tensors.items() if f".{PLUGIN_SCOPE}." not in name}
    return tensors | initialize_missing_tensors(architecture, tensors, seed)


def initialize_missing_tensors(architecture: Architecture, tensors: Tensors, seed: int) -> Tensors:
    """Returns the network's tensors that `tensors` lacks, from their layers' initialisers."""

    def initialize_arrays(key: jax.Array, image: jax.Array) -> dict[str, jax.Array]:
        arrays = _flatten_variables(dict(network.Network(architecture).init(key, image)))
        return {
            name: arrays[path].transpose(_get_torch_axes(arrays[path].ndim))
            for path, name in _assign_tensor_names(arrays).items()
            if name not in tensors
        }

    image = np.zeros((1, *architecture.size, 3), np.uint8)
    arrays = jax.jit(initialize_arrays)(jax.random.key(seed), image)
    return {name: np.array(array) for name, array in arrays.items()}


def _assign_tensor_names(paths: Collection[ParamPath]) -> dict[ParamPath, str]:
    """Omits the stage from each name, unless names then collide, as Flax's `Conv_0` would."""
    short_names = {
        path: ".".join(path[1:] if get_stage_index(path) is None else path[2:]) for path in paths
    }
    are_unique = len(set(short_names.values())) == len(short_names)
    return short_names if are_unique else {path: ".".join(path[1:]) for path in paths}


def _get_torch_axes(rank: int) -> tuple[int, ...]:
    return _TORCH_AXES_BY_RANK.get(rank, tuple(range(rank)))


def _get_template(architecture: Architecture, cache: ExecutableCache | None) -> Template:
    if cache is None or architecture.has_plugins:
        return _trace_template(architecture)
    return cache.get_or_compute(
        f"template of {architecture}",
        lambda: _trace_template(architecture),
        _serialize_template,
        _deserialize_template,
    )


@functools.cache
def _trace_template(architecture: Architecture) -> Template:
    key = jax.eval_shape(jax.random.key, 0)
    image = jax.ShapeDtypeStruct((1, *architecture.size, 3), jnp.uint8)
    return _flatten_variables(jax.eval_shape(network.Network(architecture).init, key, image))


def _serialize_template(template: Template) -> bytes:
    return json.dumps([(path, x.shape, x.dtype.name) for path, x in template.items()]).encode()


def _deserialize_template(content: bytes) -> Template:
    entries = json.loads(content)
    return {tuple(path): jax.ShapeDtypeStruct(shape, dtype) for path, shape, dtype in entries}


def _flatten_variables(variables: Variables) -> dict[ParamPath, Any]:
    leaves = jax.tree.leaves_with_path(variables)
    return {tuple(entry.key for entry in path): leaf for path, leaf in leaves}


def _to_torch_shapes(
    template: Template, names: Mapping[ParamPath, str]
) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(template[path].shape[axis] for axis in _get_torch_axes(template[path].ndim))
        for path, name in names.items()
    }


def _validate_tensors(
    expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, np.ndarray], network_name: str
) -> None:
    common_names = [name for name in expected if name in tensors]
    errors = {
        "missing": [name for name in expected if name not in tensors],
        "not used": [name for name in tensors if name not in expected],
        "wrong shape": [
            f"{name} is {tensors[name].shape}, not {expected[name]}"
            for name in common_names
            if tensors[name].shape != expected[name]
        ],
        "not finite": [name for name in common_names if not np.isfinite(tensors[name]).all()],
    }
    if lines := [f"  {kind}: {format_list(names)}" for kind, names in errors.items() if names]:
        raise InputError(f"the weights do not fit {network_name}:", *lines)
