"""The hyperparameters of a network, and the registries of backbones and heads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cefl_jax.models.backbone import Backbone, Size
from cefl_jax.models.backbones import osnet, resnet, vit
from cefl_jax.models.plugin_head import Head
from reid_core.errors import InputError, require

BUILT_IN_BACKBONES: dict[str, Backbone] = {**resnet.VARIANTS, **osnet.VARIANTS, **vit.VARIANTS}
BACKBONES = dict(BUILT_IN_BACKBONES)
HEADS: dict[str, Head] = {}

# Key in `model.json` to field name. These are always stored, and hashed in this order.
_BASE_FIELDS = {
    "backbone": "backbone",
    "height": "height",
    "width": "width",
    "last_stride": "last_stride",
    "ibn": "ibn",
    "pooling": "pooling",
    "head_width": "head_width",
    "head_relu": "head_relu",
    "erased_head": "erased_head",
}
# These are stored and hashed only where they differ from the default, so that adding one changes no
# fingerprint. A new field goes here, with a default that gives the behaviour of models without it.
_OPTIONAL_FIELDS = {
    "options": "options",
    "gem_power": "gem_power",
    "head": "head",
    "head_options": "head_options",
}


class UnknownPluginError(InputError):
    """The name of a backbone or a head that is not registered in this process."""


def register_backbone(name: str, backbone: Backbone) -> None:
    """Registers a backbone, so that this process can create and load models with it.

    `plug_in` calls this function.

    Args:
        name: The value of `Architecture.backbone`. It must not be a built-in backbone's name.
        backbone: An instance of a `Backbone` subclass. Its settings are the default `options`.
    """
    require(
        isinstance(backbone, Backbone),
        f"The backbone {name} must be an instance of a Backbone subclass, got {backbone!r}.",
    )
    require(
        name not in BUILT_IN_BACKBONES, f"The backbone {name} is built in. Choose another name."
    )
    BACKBONES[name] = backbone


def register_head(name: str, head: Head) -> None:
    """Registers a head, so that this process can create and load models with it.

    `plug_in` calls this function.

    Args:
        name: The value of `Architecture.head`.
        head: An instance of a `Head` subclass. Its settings are the default `head_options`.
    """
    require(
        isinstance(head, Head),
        f"The head {name} must be an instance of a Head subclass, got {head!r}.",
    )
    HEADS[name] = head


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a network: its backbone, input size and embedding heads."""

    backbone: str
    """The name of a built-in or registered backbone, such as `resnet50` or `osnet_x1_0`."""
    height: int = 256
    """The input height, in pixels."""
    width: int = 128
    """The input width, in pixels."""
    last_stride: int = 1
    """The stride of a ResNet's last stage."""
    ibn: bool = False
    """Instance normalisation in the early stages: IBN-a for ResNets, OSNet-IBN for OSNet."""
    pooling: str = "average"
    """Global pooling: `average`, or `gem` for generalised mean (GeM) pooling."""
    head_width: int = 0
    """The output dimension of each head's linear layer; 0 for heads with only BatchNorm."""
    head_relu: bool = False
    """Whether a ReLU follows each head's BatchNorm, as in torchreid."""
    erased_head: str = "none"
    """The feature-erasing head: `none`, `copy` (like the global head) or `bfe` (BFENet's)."""
    options: tuple[tuple[str, Any], ...] | None = None
    """The backbone's settings, as `(name, value)` pairs. Defaults to the registered settings."""
    gem_power: float = 3.0
    """The exponent of GeM pooling. It is not trained."""
    head: str = ""
    """The name of a registered `Head` that replaces `pooling`; empty for none."""
    head_options: tuple[tuple[str, Any], ...] | None = None
    """That head's settings, as `(name, value)` pairs. Defaults to the registered settings."""
    head_definition: Head | None = dataclasses.field(default=None, init=False, repr=False)
    """The `Head` with `head_options` applied."""
    definition: Backbone = dataclasses.field(init=False, repr=False)
    """The `Backbone` with `options` applied. It is part of the hash, so a name that is registered
    again does not reuse compiled functions."""

    def __post_init__(self) -> None:
        if self.backbone not in BACKBONES:
            raise UnknownPluginError(
                f"The backbone {self.backbone!r} is not registered; these are: "
                f"{', '.join(BACKBONES)}.",
                "Pass the file that defines it with --plugin FILE. In Python, load its config or "
                "call register_backbone first.",
            )
        registered = BACKBONES[self.backbone]
        options = _to_hashable(self.options)
        defaults = _to_hashable(registered.to_dict())
        if self.backbone in BUILT_IN_BACKBONES:
            # Only non-default values are kept, so that equal networks have equal fingerprints.
            options = tuple(sorted(set(options or ()) - set(defaults))) or None
        elif options is None:  # A user's backbone may change its defaults, so store them all.
            options = defaults
        object.__setattr__(self, "options", options)
        definition = dataclasses.replace(registered, **dict(self.options or ()))
        object.__setattr__(self, "definition", definition)
        if self.head:
            self._resolve_head()

    def _resolve_head(self) -> None:
        if self.head not in HEADS:
            raise UnknownPluginError(
                f"The head {self.head!r} is not registered.",
                "Pass the file that defines it with --plugin FILE. In Python, load its config or "
                "call register_head first.",
            )
        registered = HEADS[self.head]
        options = _to_hashable(self.head_options or registered.to_dict())
        object.__setattr__(self, "head_options", options)
        definition = dataclasses.replace(registered, **dict(options))
        object.__setattr__(self, "head_definition", definition)

    @property
    def has_plugins(self) -> bool:
        """Whether the network runs a user's code, which may differ between processes."""
        return self.backbone not in BUILT_IN_BACKBONES or bool(self.head)

    @property
    def size(self) -> Size:
        """The input's `(height, width)`."""
        return self.height, self.width

    def with_options(self, **options: object) -> "Architecture":
        """Returns a copy in which `options` override the backbone's settings."""
        return dataclasses.replace(self, options=_to_hashable(dict(self.options or ()) | options))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Architecture":
        """Returns the architecture that `to_json` serialised. An unknown key raises `KeyError`."""
        field_names = _BASE_FIELDS | _OPTIONAL_FIELDS
        return cls(**{field_names[key]: value for key, value in values.items()})

    def to_json(self) -> dict[str, Any]:
        """Returns the fields by stored key, without the optional ones that have their default."""
        values = {key: getattr(self, name) for key, name in _BASE_FIELDS.items()}
        for key, name in _OPTIONAL_FIELDS.items():
            if getattr(self, name) != getattr(Architecture, name):
                values[key] = getattr(self, name)
        return values

    def identity(self) -> tuple[object, ...]:
        """Returns the values that a model's fingerprint hashes. They are stable across releases."""
        values = self.to_json()
        base_values = [values.pop(key) for key in _BASE_FIELDS]
        return *base_values, *sorted(values.items())


def _to_hashable(value: Any) -> Any:
    """Converts nested lists to tuples, and dicts to sorted tuples of pairs."""
    value = sorted(value.items()) if isinstance(value, dict) else value
    return tuple(map(_to_hashable, value)) if isinstance(value, list | tuple) else value
