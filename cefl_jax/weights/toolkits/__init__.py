"""One importer per toolkit.

Each module's `import_weights(checkpoint)` returns `ImportedWeights`, or `None` for another
toolkit's checkpoint. Tensors reveal neither the input statistics nor parameter-free layers. An
importer takes those from a config, from the checkpoint or from its toolkit's fixed conventions.
Otherwise it raises an `InputError` that names the option to pass.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, SupportsFloat

from cefl_jax.models.backbone import Size, Tensors
from cefl_jax.models.model import Origin
from cefl_jax.weights.weight_options import WeightOptions


class Checkpoint(NamedTuple):
    """A weights file's tensors, with the user's options and the accompanying configs."""

    tensors: Tensors
    options: WeightOptions
    configs: Mapping[str, Any]
    """The parsed config files, by file name."""


class ImportedWeights(NamedTuple):
    """A checkpoint under this package's tensor names, with the hyperparameters that it implies."""

    toolkit: str
    tensors: Tensors
    architecture_fields: Mapping[str, Any] = {}
    backbone_options: Mapping[str, Any] = {}
    size: Size | None = None
    """The input size at which the weights were trained, if it is known."""
    origin: Origin = "unknown"

    def with_backbone_options(self, **options: object) -> "ImportedWeights":
        """Returns a copy in which `options` override `backbone_options`."""
        return self._replace(backbone_options={**self.backbone_options, **options})


def rename_tensors(tensors: Tensors, renames: Mapping[str, str]) -> Tensors:
    """Applies each regular expression substitution in order, and drops emptied names."""
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
    return {name: x for name, x in tensors.items() if name}


def to_pixel_statistics(
    mean: Iterable[SupportsFloat], std: Iterable[SupportsFloat], scale: float = 1
) -> dict[str, Any]:
    """Returns `mean` and `std` as backbone options, divided by `scale` and rounded to 6 digits.

    Rounding removes float32 error, so that equal statistics give equal fingerprints.
    """
    values = {
        name: tuple(round(float(x) / scale, 6) for x in rgb)
        for name, rgb in (("mean", mean), ("std", std))
    }
    return WeightOptions.from_dict(values).get_pixel_statistics()


def pop_gem_power(tensors: Tensors, name: str) -> dict[str, Any]:
    """Removes the learnt GeM exponent `name`, if present, and returns its `Architecture` fields."""
    power = tensors.pop(name, None)
    return {} if power is None else {"pooling": "gem", "gem_power": float(power.item())}
