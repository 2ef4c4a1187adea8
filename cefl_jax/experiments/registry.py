"""The registry of components, and the resolution of a config's names to component instances."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import data_sources
from cefl_jax.losses.plugin_loss import Loss
from cefl_jax.models.backbone import Backbone
from cefl_jax.models.plugin_head import Head
from cefl_jax.recipes.camstyle import CamStyleRecipe
from cefl_jax.recipes.cefl import CeflRecipe
from cefl_jax.recipes.cluster import ClusterRecipe
from cefl_jax.recipes.instant import InstantRecipe
from cefl_jax.recipes.pretrain import PretrainRecipe
from cefl_jax.training import optimisers
from cefl_jax.training.callbacks import Callback
from cefl_jax.training.plugin_labeler import PseudoLabeler
from cefl_jax.training.recipe import Recipe
from reid_core.errors import InputError, require
from reid_core.settings import Settings, flatten_config
from reid_core.workdir import Workdir

PLUGINS_KEY = "plugins"
"""The config section that holds the plug-in classes, by name."""

BASE_CLASSES: dict[str, type[Settings]] = {
    "recipe": Recipe,
    "extra_losses": Loss,
    "model.backbone": Backbone,
    "model.head": Head,
    "cluster.labeler": PseudoLabeler,
    "train.callbacks": Callback,
    "data.source": data_sources.DataSource,
    "train.optimiser": optimisers.Optimiser,
}
"""The base class of each kind of component, by the setting that selects it."""

BUILTIN_COMPONENTS: dict[str, type[Settings]] = {
    "cefl": CeflRecipe,
    "cluster": ClusterRecipe,
    "instant": InstantRecipe,
    "pretrain": PretrainRecipe,
    "camstyle": CamStyleRecipe,
    "folder": data_sources.DirectorySource,
    "generated": data_sources.SyntheticSource,
    "tfds": data_sources.TfdsSource,
    "adam": optimisers.Adam,
    "adam_l2": optimisers.AdamL2,
    "sgd": optimisers.Sgd,
}
"""The built-in components, by their name in configs."""

_ALWAYS_USED_KEYS = ("task", "recipe", "seed", "trapezoid_map", "data", "model")


def resolve_config(config: ConfigDict) -> Experiment:
    """Validates a re-ID config. Returns its settings, with the selected components in `parts`."""
    values = config.to_dict()
    classes = BUILTIN_COMPONENTS | values.pop(PLUGINS_KEY, {})
    available = {
        name: cls.from_dict(values.pop(name, {}), f"{name}.") for name, cls in classes.items()
    }
    experiment = Experiment.from_dict(values)
    selections = flatten_config(experiment.to_dict())
    selected_recipe = available.get(experiment.recipe)
    is_clustering = isinstance(selected_recipe, ClusterRecipe)
    cluster_settings: Any = selected_recipe if is_clustering else available["cluster"]
    labeler = cluster_settings.labeler
    selections["cluster.labeler"] = labeler
    components: dict[str, Any] = {}
    for setting, base_class in BASE_CLASSES.items():
        choices = [name for name, item in available.items() if isinstance(item, base_class)]
        selection = selections[setting]
        if not selection and base_class in (Head, PseudoLabeler):
            continue
        for name in [selection] if isinstance(selection, str) else selection:
            if name in choices:
                components[name] = available[name]
            elif base_class is not Backbone:  # Built-in backbones have their own registry.
                accepted = (
                    ", ".join(map(repr, choices)) or f"the plug-in {base_class.__name__} components"
                )
                raise InputError(f"{setting} is {name!r}, and must be one of {accepted}.")
    recipe: Recipe = components[experiment.recipe]
    require(
        "extra_losses" in recipe.reads or not experiment.extra_losses,
        f"The recipe {experiment.recipe} takes no extra_losses, got {experiment.extra_losses}.",
    )
    require(
        is_clustering or not labeler,
        f"The recipe {experiment.recipe} takes no cluster.labeler, got {labeler!r}.",
    )
    require(
        "train" in recipe.reads or not experiment.model.head,
        f"The recipe {experiment.recipe} trains no model.head, got {experiment.model.head!r}.",
    )
    if "train" not in recipe.reads:
        del components[experiment.train.optimiser]
    experiment = dataclasses.replace(experiment, parts=components)
    recipe.check_with(experiment)
    return experiment


def get_used_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns the sections that the run's components read. Only these are stored and compared."""
    values = experiment.to_dict()
    shared_keys = (*_ALWAYS_USED_KEYS, *experiment.parts[experiment.recipe].reads)
    component_sections = {
        name: section
        for name, section in values["parts"].items()
        if section and name not in experiment.train.callbacks  # They affect no result.
    }
    return {key: values[key] for key in shared_keys} | component_sections


def open_workdir(
    path: epath.PathLike,
    experiment: Experiment,
    changeable_names: Iterable[str] = (),
    sweep_settings: Mapping[str, Any] | None = None,
) -> Workdir:
    """Opens an output directory, and checks the settings against those of any run stored there.

    Args:
        path: The output directory.
        experiment: The requested settings.
        changeable_names: Settings that may differ from the stored ones, besides the `free` fields.
        sweep_settings: A sweep's own settings. The experiment is then nested under `experiment`.

    Returns:
        The directory, not yet locked.
    """
    prefix = "experiment." if sweep_settings else ""
    free_names = experiment.list_free_keys(prefix)
    defaults = Experiment().get_defaults(prefix)
    for name, component in experiment.parts.items():
        component_defaults = type(component)().get_defaults(f"{prefix}{name}.")
        defaults |= component_defaults
        if name == experiment.data.source:  # Its images are compared by checksum instead.
            free_names += component_defaults
        else:
            free_names += component.list_free_keys(f"{prefix}{name}.")
    config = get_used_settings(experiment)
    if sweep_settings:
        config = {**sweep_settings, "experiment": config}
    return Workdir(path, config, [*free_names, *changeable_names], defaults, parallel)
