"""Applies overrides to a config, and rejects those that would have no effect on the run."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from cefl_jax.config import Experiment
from cefl_jax.experiments import registry
from reid_core.errors import InputError
from reid_core.settings import flatten_config


def override_config(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with the values of `overrides`, whose keys are dotted names."""
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(overrides)
    return config


def check_overrides_are_read(
    base: ConfigDict,
    overrides: Mapping[str, Any],
    sweep_points: Iterable[Mapping[str, Any]] = ({},),
) -> None:
    """Raises `InputError` if an override changes only settings that no run reads.

    One name can change others: a pipeline's stages share sections, and a recipe's subclass follows
    its parent's section.

    Args:
        base: A config of any task, without the overrides.
        overrides: Values by dotted name.
        sweep_points: Further overrides for each run. One run that reads an override is sufficient.
    """
    config = override_config(base, overrides)
    unread = {name: _list_changed_settings(base, overrides, name) for name in overrides}
    unread = {name: changed_names for name, changed_names in unread.items() if changed_names}
    for point in sweep_points:
        if not unread:
            break
        read_names = _list_read_settings(override_config(config, point))
        unread = {name: changed for name, changed in unread.items() if not changed & read_names}
    if unread:
        kind = config.get("recipe", config.task)
        raise InputError(
            f"This {kind} run does not read {', '.join(sorted(unread))}.",
            "`cefl run --show` lists the settings that it reads.",
        )


def _list_changed_settings(base: ConfigDict, overrides: Mapping[str, Any], name: str) -> set[str]:
    """Returns the settings that differ if the override `name` is omitted."""
    others = {key: value for key, value in overrides.items() if key != name}
    before = flatten_config(override_config(base, others))
    after = flatten_config(override_config(base, overrides))
    return {key for key, value in after.items() if value != before[key]}


def _list_read_settings(config: ConfigDict) -> set[str]:
    if config.task == "reid":
        return _list_experiment_settings(registry.resolve_config(config))
    if config.task not in ("pipeline", "sweep"):
        return set(flatten_config(config))
    names = {name for name, value in config.items() if not isinstance(value, ConfigDict)}
    for section in config.get("stages", ["experiment"]):
        if isinstance(config.get(section), ConfigDict):  # A pipeline reports a missing stage.
            names |= {f"{section}.{name}" for name in _list_read_settings(config[section])}
    return names


def _list_experiment_settings(settings: Experiment) -> set[str]:
    names = set(flatten_config(registry.get_used_settings(settings)))
    for name in settings.train.callbacks:
        names.update(flatten_config(settings.parts[name].to_dict(), f"{name}."))
    if not settings.train.average:
        names.discard("train.average_decay")
    if settings.model.head:
        names.discard("model.pooling")
    if getattr(settings.parts[settings.recipe], "labeler", ""):
        names.discard(f"{settings.recipe}.radius")
    if settings.model.init:  # The weights determine these.
        names.discard("model.ibn")
        if settings.model.backbone not in settings.parts:
            names.discard("model.backbone")
    if settings.train.cache_frozen and settings.train.frozen_stages:
        names.discard("augment.jitter")
    return names
