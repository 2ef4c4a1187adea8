"""Validated settings, their conversion to configs, and command-line overrides.

Commands show defaults in `--help`, so this module must stay fast to import.
"""

import ast
import dataclasses
import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform

from reid_core.errors import InputError, require

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_FLAG_PREFIX = "--config."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number"}


def define_setting(default: object, **rules: object) -> Any:
    """Declares a `Settings` field.

    Args:
        default: The default value.
        **rules: `free=True` lets the value change when a run is resumed. `was=VALUE` is an earlier
            release's default, which that release's runs keep. `key=NAME` is the key in configs,
            flags and `config.json`. It defaults to the field's name, and must never change.

    Returns:
        The dataclass field.
    """
    return dataclasses.field(default=default, metadata=rules)


def between(low: float, high: float, default: object, **rules: object) -> Any:
    """Declares a `Settings` field for a number in a closed interval.

    Args:
        low: The smallest accepted value.
        high: The largest accepted value.
        default: The default value.
        **rules: `free=True` lets the value change when a run is resumed.

    Returns:
        The dataclass field.
    """
    return define_setting(default, range=(low, high), **rules)


def at_least(low: float, default: object, **rules: object) -> Any:
    """Declares a `Settings` field for a finite number with a lower bound.

    Args:
        low: The smallest accepted value.
        default: The default value.
        **rules: `free=True` lets the value change when a run is resumed.

    Returns:
        The dataclass field.
    """
    return between(low, math.inf, default, **rules)


def one_of(default: object, *others: object, **rules: object) -> Any:
    """Declares a `Settings` field with a fixed set of values.

    Args:
        default: The default value.
        *others: The other accepted values.
        **rules: `free=True` lets the value change when a run is resumed.

    Returns:
        The dataclass field.
    """
    return define_setting(default, choices=(default, *others), **rules)


class Default(NamedTuple):
    """A setting's current default, and its default in earlier releases."""

    current: object
    earlier: object


@dataclass_transform(frozen_default=True)
class Settings:
    """The base class of settings. A subclass is a frozen dataclass that validates its values.

    Each field needs a default. A field whose default is another `Settings` is a section.

    >>> class Margin(Settings):
    ...     size: float = between(0, 1, 0.3)
    >>> Margin(size=2)
    Traceback (most recent call last):
    reid_core.errors.InputError: size is 2, and must be from 0 to 1.
    """

    def __init_subclass__(cls) -> None:
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls):  # A dataclass ignores a new default without an annotation.
                cls.__annotations__.setdefault(name, field.type)
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for key, field in _get_fields(self).items():
            value = getattr(self, field.name)
            _validate_value(key, value, field.metadata)
            if (
                field.type in (float, "float") and type(value) is int
            ):  # A config would reject 0.5 later.
                object.__setattr__(self, field.name, float(value))
        self.check()

    def check(self) -> None:
        """Override this to raise `InputError` for an invalid combination of values."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Creates validated settings.

        Args:
            values: Overrides of the defaults, by stored key, with a mapping for each section.
            prefix: Precedes each key in error messages.

        Returns:
            The settings.
        """
        fields = _get_fields(cls)
        arguments = {}
        for key, value in values.items():
            if key not in fields:
                raise make_unknown_setting_error(
                    prefix + key, [prefix + known_key for known_key in fields]
                )
            if isinstance(section := fields[key].default, Settings):
                value = section.from_dict(section.to_dict() | dict(value), f"{prefix}{key}.")
            _validate_value(prefix + key, value, fields[key].metadata)
            arguments[fields[key].name] = value
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Returns the values by stored key, with a dict for each section."""
        values = dataclasses.asdict(self)  # type: ignore[call-overload]
        return dict(_apply_stored_keys(self, values))

    def to_config(self) -> "ConfigDict":
        """Returns the values as a locked `ConfigDict`, in which a misspelt key is an error."""
        from ml_collections import ConfigDict

        return ConfigDict(self.to_dict()).lock()

    def get_defaults(self, prefix: str = "") -> dict[str, Default]:
        """Returns each value and its earlier default by dotted key, for a `Workdir`."""
        leaves = self._iter_leaves(prefix)
        return {name: Default(value, rules.get("was", value)) for name, value, rules in leaves}

    def list_free_keys(self, prefix: str = "") -> list[str]:
        """Returns the dotted keys of the settings that may change when a run is resumed."""
        return [name for name, _, rules in self._iter_leaves(prefix) if rules.get("free")]

    def _iter_leaves(self, prefix: str) -> Iterator[tuple[str, object, Mapping[str, object]]]:
        for name, field in _get_fields(self).items():
            if isinstance(value := getattr(self, field.name), Settings):
                yield from value._iter_leaves(f"{prefix}{name}.")
            else:
                yield prefix + name, value, field.metadata


def _get_fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """Returns the fields of a `Settings` class or instance, by stored key."""
    return {field.metadata.get("key", field.name): field for field in dataclasses.fields(settings)}


def _apply_stored_keys(value: object, serialized: Any) -> Any:
    """Replaces field names by stored keys in `serialized`, the `asdict` form of `value`."""
    if isinstance(value, Settings):
        return {
            key: _apply_stored_keys(getattr(value, field.name), serialized[field.name])
            for key, field in _get_fields(value).items()
        }
    if isinstance(value, dict):
        return {key: _apply_stored_keys(item, serialized[key]) for key, item in value.items()}
    return serialized


def _validate_value(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if choices := rules.get("choices"):
        expected = ", ".join(map(repr, choices))
        require(value in choices, f"{name} is {value!r}, and must be one of {expected}.")
    if "range" in rules:
        low, high = rules["range"]
        expected = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        is_valid = hasattr(value, "__float__") and low <= value <= high and math.isfinite(value)
        require(is_valid, f"{name} is {value!r}, and must be {expected}.")


def make_unknown_setting_error(name: str, known_names: Iterable[str]) -> InputError:
    """Returns the error for the unknown key `name`, with the closest of `known_names`."""
    close_matches = difflib.get_close_matches(name, list(known_names), n=3)
    hint = f" Did you mean {' or '.join(close_matches)}?" if close_matches else ""
    return InputError(f"There is no setting {name}.{hint}")


def flatten_config(values: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the values of a `ConfigDict` or of nested dicts by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = hasattr(value, "items")
        flat |= flatten_config(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def apply_overrides(config: "ConfigDict", arguments: Iterable[str]) -> None:
    """Applies command-line overrides to `config` in place.

    Args:
        config: Supplies the valid keys, and each value's type.
        arguments: In the form `--config.a.b=value` or `--config.a.b value`.

    Raises:
        InputError: If a key is unknown, or a value is missing or of the wrong type.
    """
    config.update_from_flattened_dict(parse_overrides(config, arguments))


def parse_overrides(config: "ConfigDict", arguments: Iterable[str]) -> dict[str, object]:
    """Returns the values that `apply_overrides` would set, by dotted key."""
    overrides = {}
    current_values = flatten_config(config)
    remaining = iter(arguments)
    for argument in remaining:
        hint = f"Unknown argument {argument}. Settings look like {_FLAG_PREFIX}seed=1."
        require(argument.startswith(_FLAG_PREFIX), hint)
        name, equals, text = argument.removeprefix(_FLAG_PREFIX).partition("=")
        if name not in current_values:
            raise make_unknown_setting_error(name, current_values)
        if not equals and (text := next(remaining, _FLAG_PREFIX)).startswith(_FLAG_PREFIX):
            raise InputError(f"{argument} needs a value.")
        overrides[name] = _parse_value(name, text, type(current_values[name]))
    return overrides


def _parse_value(name: str, text: str, value_type: type) -> object:
    try:
        if value_type is bool:
            return _BOOLEANS[text.lower()]
        if value_type in (tuple, list):
            parts = filter(None, map(str.strip, text.strip("()[]").split(",")))
            return value_type(map(_parse_literal, parts))
        return _parse_literal(text) if value_type is type(None) else value_type(text)
    except (KeyError, TypeError, ValueError):
        expected = _TYPE_DESCRIPTIONS.get(value_type, value_type.__name__)
        raise InputError(f"{name} must be {expected}, not {text!r}.") from None


def _parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in _BOOLEANS else text)
    except (SyntaxError, ValueError):
        return text
