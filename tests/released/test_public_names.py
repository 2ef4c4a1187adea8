"""The Python names and parameters in the manual of release 0.2.0 still exist.

`public_names_0_2_0.json` maps each module to its names. A value lists a callable's parameters,
with `*` before the keyword-only ones, and is `null` for an attribute or a constant.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

import cefl_jax
from reid_core.settings import flatten_config

PUBLIC_NAMES = json.loads(Path(__file__).with_name("public_names_0_2_0.json").read_text())


def has_attribute(owner, name):
    """Also finds dataclass fields and instance attributes, which the class itself lacks."""
    if hasattr(owner, name):
        return True
    classes = [x for x in getattr(owner, "__mro__", ()) if x.__module__ != "builtins"]
    return any(
        name in inspect.get_annotations(x) or re.search(rf"self\.{name}\b", inspect.getsource(x))
        for x in classes
    )


def accepts_parameters(function, expected):
    """Whether every call that was valid with the `expected` parameters is still valid."""
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    positional = [x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    expected_positional = expected[: expected.index("*")] if "*" in expected else expected
    added = [x for x in parameters.values() if x.name not in expected]
    return (
        positional[: len(expected_positional)] == expected_positional
        and set(expected) - {"*"} <= parameters.keys()
        and all(
            x.default is not x.empty or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in added
        )
    )


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_module_keeps_documented_names_and_parameters(module_name):
    module = importlib.import_module(module_name)
    errors = []
    for qualified_name, expected in PUBLIC_NAMES[module_name].items():
        class_name, _, name = qualified_name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if not has_attribute(owner, name):
            errors.append(f"{qualified_name} is missing")
        elif expected is not None and not accepts_parameters(getattr(owner, name), expected):
            errors.append(f"{qualified_name} does not accept the parameters {expected}")
    assert errors == []


def test_config_keeps_the_keys_that_config_json_stores():
    released_keys = json.loads(Path(__file__).with_name("config_keys_0_2_0.json").read_text())
    assert set(released_keys) - flatten_config(cefl_jax.default_config()).keys() == set()
