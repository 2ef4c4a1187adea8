"""Adds your own estimators to a gait config, and reads them back with their overrides."""

import math
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from sklearn.base import clone

from reid_core import log
from reid_core.errors import InputError, require
from topo_gait.experiments.config import Experiment
from topo_gait.experiments.fingerprints import compute_object_fingerprint
from topo_gait.experiments.method_interface import Method
from topo_gait.settings import BASELINE_METHOD_GROUP, METHOD_GROUPS, parse_list

_PLUGINS_KEY = "plugins"  # The config's section of estimators, by name.
_CHECKSUM_LENGTH = 12  # Hexadecimal digits.
_RESERVED_NAMES = {
    *Experiment().to_dict(),
    *METHOD_GROUPS,
    *dir(ConfigDict),
    _PLUGINS_KEY,
    "Recognizer",  # A built-in row of the tables.
    *("experiment", "points", "seeds", "vary"),  # The keys of a sweep's config.
}


class ResolvedConfig(NamedTuple):
    """A config, separated into its built-in settings and its selected plug-ins."""

    experiment: Experiment  # Its `methods` are the built-in groups.
    plugin_methods: list[Method]
    stored_settings: dict[str, Any]  # For config.json.
    code_checksums: dict[str, str]  # By plug-in, without overrides, seeds and library versions.


def plug_in(config: ConfigDict, **estimators: Any) -> ConfigDict:
    """Adds your own methods to a gait config, and selects them.

    Args:
        config: A gait config. It is modified in place.
        **estimators: scikit-learn transformers, classifiers or pipelines whose input is a list of
            walks. A keyword names the method's row in the results, and the config section that
            holds its parameters. A `random_state` of `None` follows `config.seed`.

    Returns:
        `config`.

    >>> from sklearn.pipeline import make_pipeline
    >>> from topo_gait import LDA, SignatureTransformer, default_config
    >>> pipeline = make_pipeline(SignatureTransformer(planes=[(1, 2), (2, 1)]), LDA(shrinkage=0.5))
    >>> config = plug_in(default_config(), oblique=pipeline)
    >>> config.methods, config.oblique.lda__shrinkage
    ('paper,departures,recognizer,oblique', 0.5)
    """
    require(
        isinstance(config, ConfigDict) and config.get("task") == "gait",
        "plug_in needs a config from topo_gait.default_config(). Call it before sweep_config.",
    )
    for name, estimator in estimators.items():
        require(name.isidentifier(), f"a method's name must be an identifier, got {name!r}")
        require(name not in _RESERVED_NAMES, f"the method name {name} is reserved: choose another")
        Method.from_estimator(name, estimator)
        try:
            unfitted = clone(estimator, safe=False)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise InputError(f"method {name}: sklearn.base.clone failed: {error}") from error
        with config.unlocked(), config.ignore_type():
            config[_PLUGINS_KEY] = ConfigDict({**config.get(_PLUGINS_KEY, {}), name: unfitted})
            config[name] = ConfigDict(_get_settings(unfitted))
        config.methods = ",".join(parse_list(f"{config.methods},{name}"))
    return config


def resolve_config(config: ConfigDict) -> ResolvedConfig:
    """Validates a config, and applies its overrides and its seed to clones of its plug-ins."""
    values = config.to_dict()
    estimators = values.pop(_PLUGINS_KEY, {})
    sections = {name: values.pop(name, {}) for name in estimators}
    text = values.get("methods", Experiment.methods)
    require(isinstance(text, str), f"methods must be a string, got {text!r}; see topo_gait.plug_in")
    names = parse_list(text)
    valid_names = [*METHOD_GROUPS, *estimators]
    require(
        names and {*names} <= {*valid_names},
        f"methods must be a list of {', '.join(valid_names)}, got {text!r}",
    )
    groups = [BASELINE_METHOD_GROUP if name in estimators else name for name in names]
    experiment = Experiment.from_dict(values | {"methods": ",".join(groups)})
    selected = [name for name in names if name in estimators]
    methods = [
        Method.from_estimator(name, _configure(estimators[name], sections[name], experiment.seed))
        for name in selected
    ]
    stored_settings = experiment.to_dict() | {"methods": text}
    stored_settings |= {name: sections[name] for name in selected}
    checksums = {}
    for name in selected:
        if checksum := compute_object_fingerprint(estimators[name], include_environment=False):
            checksums[name] = checksum[:_CHECKSUM_LENGTH]
        else:
            log.warn(f"Method {name} holds state that cannot be hashed, so it may not be cached.")
    return ResolvedConfig(experiment, methods, stored_settings, checksums)


def _configure(estimator: Any, settings: dict[str, Any], seed: int) -> Any:
    original = _get_settings(estimator)
    overrides = {}
    for name, value in settings.items():
        require(
            _is_setting(value),
            f"the setting {name} must be a finite number, a string, None or a tuple of them, got "
            f"{value!r}. Pass other values to the estimator's constructor.",
        )
        if value is None and name.rpartition("__")[2] == "random_state":
            overrides[name] = seed
        elif name not in original or value != original[name]:
            overrides[name] = value
    configured = clone(estimator, safe=False)
    if overrides:
        configured.set_params(**overrides)
    return configured


def _get_settings(estimator: Any) -> dict[str, Any]:
    """Returns the parameters that config.json can store, including those of nested steps."""
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    builtins = {
        name: x.item() if isinstance(x, np.generic) else x for name, x in parameters.items()
    }
    return {name: value for name, value in builtins.items() if _is_setting(value)}


def _is_setting(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
