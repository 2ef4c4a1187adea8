"""The two small learned models of association, and the file that holds their weights."""

import dataclasses
import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple, Self

import numpy as np

from reid_core import files

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Perceptron:
    """A linear model plus one hidden ReLU layer, from named features to log odds.

    Attributes:
        feature_names: The `f` inputs, in order.
        lows: `(f,)`. Inputs are clipped to the range that was fitted, so nothing is extrapolated.
        highs: `(f,)`.
        hidden_weights: `(f, h)`.
        hidden_bias: `(h,)`.
        output_weights: `(h,)`.
        linear_weights: `(f,)`.
        bias: `()`.
    """

    feature_names: tuple[str, ...]
    lows: np.ndarray
    highs: np.ndarray
    hidden_weights: np.ndarray
    hidden_bias: np.ndarray
    output_weights: np.ndarray
    linear_weights: np.ndarray
    bias: np.ndarray

    def predict_log_odds(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns `(n,)` log odds for `(n,)` arrays of features."""
        columns = np.array([features[name] for name in self.feature_names], np.float32)
        inputs = columns.T.clip(self.lows, self.highs)
        hidden = np.maximum(inputs @ self.hidden_weights + self.hidden_bias, 0)
        return np.asarray(hidden @ self.output_weights + inputs @ self.linear_weights + self.bias)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Inverts `to_json`."""
        arrays = {name: np.array(value, np.float32) for name, value in content["weights"].items()}
        return cls(tuple(content["feature_names"]), **arrays)

    def to_json(self) -> dict[str, Any]:
        """Returns the model as JSON values."""
        arrays = dataclasses.asdict(self)
        names = arrays.pop("feature_names")
        weights = {
            name: np.round(array.astype(float), 4).tolist() for name, array in arrays.items()
        }
        return {"feature_names": names, "weights": weights}


class AssociationModels(NamedTuple):
    """The log odds that a link is right, and that a track is a person."""

    link: Perceptron
    track: Perceptron


@functools.cache
def load_default_models() -> AssociationModels:
    """Returns the weights that `benchmarks/video/fit_association.py` fitted."""
    with resources.as_file(resources.files(__package__) / "weights.json") as path:
        content = files.read_versioned_json(path, FORMAT_VERSION)
    return AssociationModels(*(Perceptron.from_json(content[x]) for x in AssociationModels._fields))
