"""Options that supply what a weights file does not store: `w.pth,height=384,pooling=gem`."""

import re
from typing import Any

from reid_core.errors import require
from reid_core.settings import Settings, apply_overrides, at_least, between, one_of

# Named RGB statistics for standardising the input, on a scale from 0 to 1.
PIXEL_STATISTICS = {
    "imagenet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "half": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "luperson": {"mean": (0.3525, 0.3106, 0.3140), "std": (0.2660, 0.2522, 0.2505)},
}
_MIN_INPUT_SIDE = 32  # Pixels.
_OPTION_SEPARATOR = re.compile(r",\s*(?=\w+=)")


class WeightOptions(Settings):
    """Each default keeps the value of the file or its toolkit. See docs/guides/models.md."""

    statistics: str = one_of("", *PIXEL_STATISTICS)
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    height: int = between(0, 1024, 0)
    width: int = between(0, 1024, 0)
    last_stride: int = one_of(0, 1, 2)
    pooling: str = one_of("", "average", "gem")
    stem_pooling: str = one_of("", "padded", "ceil")
    stride: int = between(0, 16, 0)
    camera: int = at_least(-1, -1)

    def check(self) -> None:
        for name, values in ("mean", self.mean), ("std", self.std):
            is_in_range = all(isinstance(x, int | float) and 0 <= x <= 1 for x in values)
            is_valid = len(values) == 3 and is_in_range and (name == "mean" or all(values))
            require(
                not values or is_valid,
                f"{name} must be 3 numbers from 0 to 1, for red, green and blue, got {values}.",
            )
        for name, side in ("height", self.height), ("width", self.width):
            require(
                not 0 < side < _MIN_INPUT_SIDE,
                f"{name} must be at least {_MIN_INPUT_SIDE}, got {side}.",
            )

    def get_pixel_statistics(self) -> dict[str, Any]:
        """Returns whichever of `mean` and `std` are set, directly or through `statistics`."""
        explicit = self._select_set_values("mean", "std")
        explicit = {name: tuple(map(float, values)) for name, values in explicit.items()}
        return PIXEL_STATISTICS.get(self.statistics, {}) | explicit

    def get_architecture_fields(self) -> dict[str, Any]:
        """Returns the `Architecture` fields that are set."""
        return self._select_set_values("height", "width", "last_stride", "pooling")

    def get_backbone_options(self) -> dict[str, Any]:
        """Returns the backbone settings that are set."""
        return self.get_pixel_statistics() | self._select_set_values("stem_pooling")

    def require_pixel_statistics(self, **suggestions: str) -> None:
        """Raises `InputError` unless both `mean` and `std` are set.

        Args:
            suggestions: For each plausible key of `PIXEL_STATISTICS`, the weights that use it.
        """
        require(
            len(self.get_pixel_statistics()) == 2,
            "the input's mean and std are not stored. Append one of these to the model's name:",
            *(f"  ,statistics={name}  for {weights}" for name, weights in suggestions.items()),
            "  ,mean=R,G,B,std=R,G,B  for any other",
        )

    def _select_set_values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def parse_model_name(text: str) -> tuple[str, dict[str, Any]]:
    """Splits `NAME,option=value,...` into the name and the values for `WeightOptions`."""
    name, *assignments = _OPTION_SEPARATOR.split(text)
    if not assignments:
        return name, {}
    config = WeightOptions().to_config()
    apply_overrides(config, [f"--config.{assignment}" for assignment in assignments])
    return name, config.to_dict()
