"""Formats a config as help text, from the docstring below each setting's field."""

import ast
import dataclasses
import inspect
import itertools
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import topo_gait
from cefl_jax.config import Experiment
from cefl_jax.experiments import registry
from reid_core.settings import Settings, flatten_config
from reid_core.text import escape_control_characters

_LINE_WIDTH = 100  # Characters.
_INDENT = "    "
_TOP_LEVEL_HELP = {
    "task": "The kind of config: `reid`, `gait`, `pipeline` or `sweep`.",
    "stages": "The names of the pipeline's experiments, in the order that they run.",
    "vary": "The comma-separated names of the settings to sweep.",
    "points": "The values of the swept settings.",
    "seeds": "The number of seeds per point.",
}


def describe_config(config: ConfigDict) -> str:
    """Lists every setting with its value and its documentation.

    Args:
        config: A re-ID, gait, pipeline or sweep config.

    Returns:
        Multi-line text. The settings that the run does not read are last.

    >>> import cefl_jax
    >>> "train.epochs = 8" in describe_config(cefl_jax.load_config("cefl_demo"))
    True
    """
    return "\n".join(_format_config(config, ""))


def _format_config(config: ConfigDict, prefix: str) -> Iterator[str]:
    values = flatten_config(config)
    if config.task == "gait":
        help_texts = _collect_help_texts(topo_gait.Experiment) | _TOP_LEVEL_HELP
        yield from _format_settings(values, help_texts, prefix)
    elif config.task == "reid":
        yield from _format_reid_config(config, prefix)
    else:
        top_level = {name: values[name] for name in _TOP_LEVEL_HELP if name in values}
        yield from _format_settings(top_level, _TOP_LEVEL_HELP, prefix)
        for name in config.get("stages", ["experiment"]):
            yield ""
            yield from _format_config(config[name], f"{prefix}{name}.")


def _format_reid_config(config: ConfigDict, prefix: str) -> Iterator[str]:
    values = {
        name: value
        for name, value in flatten_config(config).items()
        if name.split(".")[0] != registry.PLUGINS_KEY
    }
    help_texts = _collect_help_texts(Experiment) | _TOP_LEVEL_HELP
    for name, cls in {
        **registry.BUILTIN_COMPONENTS,
        **config.get(registry.PLUGINS_KEY, {}),
    }.items():
        help_texts |= _collect_help_texts(cls, f"{name}.")
    callback_sections = {name: config[name] for name in config.train.callbacks if name in config}
    used_sections = registry.get_used_settings(registry.resolve_config(config))
    used_names = flatten_config(used_sections | callback_sections)
    used = {name: values[name] for name in used_names if name in values}
    unused = {name: value for name, value in values.items() if name not in used}
    yield from _format_settings(used, help_texts, prefix)
    yield f"\n# This {config.recipe} run does not read the rest."
    yield from _format_settings(unused, help_texts, prefix)


def _format_settings(
    values: Mapping[str, Any], help_texts: Mapping[str, str], prefix: str
) -> Iterator[str]:
    for name, value in values.items():
        yield escape_control_characters(f"{prefix}{name} = {value!r}")
        for line in textwrap.wrap(help_texts.get(name, ""), _LINE_WIDTH - len(_INDENT)):
            yield _INDENT + line


def _collect_help_texts(cls: type[Any], prefix: str = "") -> dict[str, str]:
    """Returns each field's docstring, or otherwise its constraint, by dotted name."""
    docstrings: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if issubclass(base, Settings):
            docstrings |= _parse_field_docstrings(base)
    help_texts: dict[str, str] = {}
    for field in dataclasses.fields(cls):
        name = prefix + field.name
        if isinstance(field.default, Settings):
            help_texts |= _collect_help_texts(type(field.default), f"{name}.")
        else:
            help_texts[name] = docstrings.get(field.name) or _format_constraint(field.metadata)
    return help_texts


def _format_constraint(rules: Mapping[str, Any]) -> str:
    if "range" in rules:
        low, high = rules["range"]
        return f"At least {low}." if high == math.inf else f"From {low} to {high}."
    return f"One of {str(rules['choices'])[1:-1]}." if "choices" in rules else ""


def _parse_field_docstrings(cls: type) -> dict[str, str]:
    """Returns the string literal below each annotated field in the class's source, by name."""
    # A config file's module is unloaded after it has run, but its methods still name the file.
    filenames = [
        getattr(sys.modules.get(cls.__module__), "__file__", None),
        *(
            member.__code__.co_filename
            for member in vars(cls).values()
            if inspect.isfunction(member)
        ),
    ]
    path = next((Path(name) for name in filenames if name and Path(name).is_file()), None)
    return {
        ast.unparse(field.target): " ".join(str(following.value.value).split())
        for node in ast.walk(ast.parse(path.read_bytes() if path else ""))
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
        for field, following in itertools.pairwise(node.body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(following, ast.Expr)
        and isinstance(following.value, ast.Constant)
    }
