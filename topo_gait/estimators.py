"""scikit-learn's estimator protocol.

`sklearn.base.BaseEstimator` is not the base class, because importing it would add about a second
to the start-up of every command.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reid_core.errors import require
from topo_gait.arrays import Array

if TYPE_CHECKING:
    from sklearn.utils import Tags


@dataclasses.dataclass(eq=False)
class Estimator:
    """A dataclass whose fields are its hyperparameters, which scikit-learn can clone and tune."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's arguments, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Sets constructor arguments for the next `fit`, and returns this estimator."""
        valid_names = self.get_params()
        for name, value in params.items():
            require(
                name in valid_names,
                f"{type(self).__name__} has no parameter {name!r}; "
                f"expected one of {', '.join(valid_names)}",
            )
            setattr(self, name, value)
        return self

    def _is_stateless(self) -> bool:
        return False

    def __sklearn_tags__(self) -> "Tags":
        from sklearn import utils  # Only scikit-learn calls this method.

        is_classifier = hasattr(self, "predict")
        return utils.Tags(
            estimator_type="classifier" if is_classifier else None,
            target_tags=utils.TargetTags(required=not self._is_stateless()),
            requires_fit=not self._is_stateless(),
            classifier_tags=utils.ClassifierTags() if is_classifier else None,
            transformer_tags=None if is_classifier else utils.TransformerTags(),
        )


class Transformer(Estimator):
    """An estimator whose output columns have names, so that it can return a data frame."""

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Returns the names of the columns of `transform`. They do not depend on the input's."""
        return np.array(self._list_feature_names(), object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Sets the type that `transform` and `fit_transform` return.

        Args:
            transform: `default` for an array, `pandas` for a data frame, or `None` for no change.

        Returns:
            This estimator.
        """
        require(
            transform in (None, "default", "pandas"),
            f"transform must be 'default', 'pandas' or None, got {transform!r}",
        )
        if transform:  # `sklearn.base.clone` copies the attribute of this name.
            self._sklearn_output_config = {"transform": transform}
        return self

    def _list_feature_names(self) -> list[str]:
        raise NotImplementedError

    def _wrap_output(self, features: Array, samples: object) -> Array:
        """Converts `features` to the type that `set_output` chose, with the index of `samples`."""
        if getattr(self, "_sklearn_output_config", {}).get("transform") != "pandas":
            return features
        import pandas as pd  # It takes half a second to import.

        index = samples.index if isinstance(samples, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(np.asarray(features), index, self.get_feature_names_out())
