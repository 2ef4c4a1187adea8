"""Builds configs, adds plug-ins to them, and loads them by path or by name."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cefl_jax.config import Experiment
from cefl_jax.experiments.registry import BASE_CLASSES, BUILTIN_COMPONENTS, PLUGINS_KEY
from cefl_jax.models.architecture import register_backbone, register_head
from cefl_jax.models.backbone import Backbone
from cefl_jax.models.plugin_head import Head
from cefl_jax.training.recipe import Recipe, list_inherited_settings
from reid_core.errors import InputError, require
from reid_core.settings import Settings

_SWEEP_KEYS = ("vary", "points", "seeds")
_RESERVED_NAMES = {
    *Experiment().to_dict(),
    *BUILTIN_COMPONENTS,
    *dir(ConfigDict),
    PLUGINS_KEY,
    *_SWEEP_KEYS,
}


def default_config() -> ConfigDict:
    """Returns a config with every re-ID setting at its default.

    It is locked, so that assigning to a misspelt key raises an error.

    >>> config = default_config()
    >>> config.recipe = "cluster"
    >>> config.train.update(epochs=30, batch_size=64)
    >>> config.cluster.temperature
    0.07
    """
    values = Experiment().to_dict()
    del values["parts"]
    sections = {name: cls().to_dict() for name, cls in BUILTIN_COMPONENTS.items()}
    return ConfigDict(values | {name: fields for name, fields in sections.items() if fields}).lock()


def plug_in(config: ConfigDict, **parts: Settings) -> ConfigDict:
    """Adds your own components to a config, and selects them.

    Args:
        config: A re-ID config. It is modified in place.
        **parts: Instances of `Recipe`, `Loss`, `Backbone`, `Head`, `PseudoLabeler`, `Callback`,
            `DataSource` or `Optimiser`. Each one's settings become the config section with its
            keyword's name. A backbone starts from random weights, unless `model.init` is set
            afterwards. A subclass of a built-in recipe follows that recipe's section, except for
            the settings that it sets itself.

    Returns:
        `config`.

    >>> from cefl_jax import Loss
    >>> class Spread(Loss):
    ...     def __call__(self, batch):
    ...         return (batch.embeddings @ batch.embeddings.T) ** 2
    >>> config = plug_in(default_config(), spread=Spread(weight=0.5))
    >>> config.extra_losses, config.spread.weight
    (('spread',), 0.5)
    """
    require(
        config.task == "reid",
        f"plug_in needs a config whose task is 'reid', got {config.task!r}. "
        "Call it before pipeline_config or sweep_config.",
    )
    for name, component in parts.items():
        selectors = [key for key, base in BASE_CLASSES.items() if isinstance(component, base)]
        base_names = ", ".join(base.__name__ for base in BASE_CLASSES.values())
        require(selectors, f"{name} must be an instance of one of {base_names}, got {component!r}.")
        require(
            name not in _RESERVED_NAMES, f"The plug-in name {name} is reserved. Choose another."
        )
        if isinstance(component, Backbone):
            register_backbone(name, component)
            config.model.init = ""
        if isinstance(component, Head):
            register_head(name, component)
        with config.unlocked(), config.ignore_type():
            config[PLUGINS_KEY] = ConfigDict({**config.get(PLUGINS_KEY, {}), name: type(component)})
            config[name] = component.to_config()
        if isinstance(component, Recipe):
            _link_inherited_settings(config, name, component)
        selected = config[selectors[0]]
        selection = name if isinstance(selected, str) else tuple(dict.fromkeys((*selected, name)))
        config.update_from_flattened_dict({selectors[0]: selection})
    return config


def _link_inherited_settings(config: ConfigDict, name: str, recipe: Recipe) -> None:
    """Makes the section `name` follow that of the built-in recipe that `recipe` derives from."""
    for parent_name, parent in BUILTIN_COMPONENTS.items():
        if isinstance(recipe, parent):
            for key in list_inherited_settings(recipe, parent):
                config[name][key] = config[parent_name].get_oneway_ref(key)


def pipeline_config(**stages: ConfigDict) -> ConfigDict:
    """Builds a config that runs several experiments in order.

    Args:
        **stages: The config of each stage, by name. A stage refers to an earlier stage's output as
            `@name`, in `model.init` or `positives.folder`.

    Returns:
        The pipeline's config. Its `data` section is an alias of the last stage's, and so of every
        stage that shares that section.
    """
    last_stage = list(stages.values())[-1]
    pipeline = {"task": "pipeline", "stages": tuple(stages), "data": last_stage.data}
    return _build_aliasing_config(pipeline | stages)


def sweep_config(
    config: ConfigDict, vary: str | Iterable[str] = "", points: Iterable[Any] = (), seeds: int = 1
) -> ConfigDict:
    """Builds a config that runs an experiment or a pipeline over a grid of settings and seeds.

    Args:
        config: The base config.
        vary: A setting's dotted name; several names, for a grid; or a dict from names to values.
            `t` and `k` are short for `cefl.t` and `cefl.k`. `losses` is the CEFL paper's ablation,
            and needs no points. In a pipeline, a name starts with its stage, as in `adapt.k`.
        points: The values of the setting, or one sequence of values for each of several settings.
        seeds: The number of seeds per point, counting up from the base config's seed.

    Returns:
        The sweep's config. The base config is its `experiment`, whose sections also have aliases at
        the top level.

    >>> sweep = sweep_config(load_config("cluster_demo"), "cluster.temperature", (0.05, 0.1))
    >>> sweep.train.epochs = 2
    >>> sweep.experiment.train.epochs
    2
    >>> sweep_config(load_config("cefl_demo"), ["t", "k"], [(5, 10), (15, 25)], seeds=3).vary
    't,k'
    """
    points = _to_builtin_types(vary.values() if isinstance(vary, Mapping) else points)
    if not isinstance(vary, str):
        names = list(vary)
        vary = ",".join(names)
        if len(names) == len(points) == 1 and isinstance(points[0], tuple):
            (points,) = points
    sections = {name: value for name, value in config.items() if isinstance(value, ConfigDict)}
    sweep = {"task": "sweep", "vary": vary, "points": points, "seeds": seeds, "experiment": config}
    return _build_aliasing_config(sections | sweep)


def _to_builtin_types(value: Any) -> Any:
    """Converts ranges, paths and NumPy values to tuples, strings and numbers, for JSON."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(map(_to_builtin_types, value))
    return value.item() if isinstance(value, np.generic) else value


def _build_aliasing_config(values: Mapping[str, Any]) -> ConfigDict:
    """Builds a locked config that references its sections. The constructor would copy them."""
    config = ConfigDict()
    for name, value in values.items():
        config[name] = value
    return config.lock()


def list_bundled_configs() -> dict[str, Path]:
    """Returns the paths of the bundled configs, by name."""
    package_directory = Path(__file__).parents[1]
    directory = package_directory / "configs"
    if not directory.is_dir():  # In a checkout, the directory is next to the package.
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def load_config(name: str | Path) -> ConfigDict:
    """Loads a config.

    Args:
        name: The path of a Python file that defines `get_config()`, or a bundled config's name.

    Returns:
        The result of `get_config()`.

    >>> load_config("cefl_duke").data.name
    'duke'
    """
    bundled = list_bundled_configs()
    path = Path(name) if Path(name).is_file() else bundled.get(str(name).removesuffix(".py"))
    if path is None:
        raise InputError(f"There is no config {name}. The bundled ones are: {', '.join(bundled)}.")
    config = execute_python_file(path)
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise InputError(
            f"{path} must have a get_config() that returns a changed default_config()."
        )
    return config


def execute_python_file(path: Path) -> object:
    """Executes a user's Python file, and returns the result of its `get_config()`, if it has one.

    Like a script, the file can import the modules in its own directory.
    """
    directory = str(path.resolve().parent)
    sys.path.append(directory)
    try:
        return runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:  # The user's code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
        message = f"In {location}: {type(error).__name__}: {error}"
        raise InputError(*message.split("\n")) from error
    finally:
        sys.path.remove(directory)
