"""The base class of recipes. A recipe is a training method together with its settings."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

from cefl_jax.config import Experiment
from cefl_jax.models.model import MODEL_DIRECTORY, Model
from cefl_jax.training.loop import Trained
from cefl_jax.training.runs import ReportSheets, ReportTables, Run
from cefl_jax.training.trainer import Trainer
from reid_core.settings import Settings


class Outcome(NamedTuple):
    """The outputs of a recipe."""

    model: Model | None
    """The model to evaluate and save; `None` if the recipe's `output` is not a model."""
    results: dict[str, Any] = {}  # noqa: RUF012
    """Additional values for `metrics.json`."""
    sheets: ReportSheets = {}  # noqa: RUF012
    """Rows of images for the report, by heading."""
    tables: ReportTables = {}  # noqa: RUF012
    """Rows of text for the report, by heading."""


class Recipe(Settings):
    """A method of training or adaptation. Most subclasses define only settings and `trainer`."""

    reads: ClassVar[tuple[str, ...]] = ("train", "augment", "extra_losses")
    """The shared config sections that it reads, besides `data` and `model`. A run stores only
    these."""
    uses_identities: ClassVar[bool] = False
    """Whether it is supervised. If false, identity labels are removed from the training images."""
    output: ClassVar[str] = MODEL_DIRECTORY
    """The subdirectory that it writes for a pipeline's later stages. Only a model is evaluated."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        # An argument that equals the default must still take precedence over an inherited value.
        recipe = super().__new__(cls)
        names = [field.name for field in dataclasses.fields(cls)]
        vars(recipe)["_argument_names"] = {*names[: len(arguments)], *keywords}
        return recipe

    def check_with(self, config: Experiment) -> None:
        """Override it to raise `InputError` if the shared settings conflict with the recipe's."""

    def trainer(self, run: Run) -> Trainer | None:
        """Builds what the training loop trains.

        Args:
            run: The run's settings, data and initial model.

        Returns:
            The trainer, usually a `Learner`; `None` for a recipe without training steps.
        """
        raise NotImplementedError

    def finish(self, run: Run, trained: Trained[Any]) -> Outcome:
        """Produces the run's outputs after the last step.

        Args:
            run: The run.
            trained: The result of the training loop.

        Returns:
            The outputs; by default only the trainer's model.
        """
        return Outcome(trained.model())


def list_inherited_settings(recipe: Recipe, parent: type[Settings]) -> list[str]:
    """Returns the fields of `parent` that neither `recipe`'s class nor its arguments have set."""
    subclasses = [cls for cls in type(recipe).__mro__ if cls not in parent.__mro__]
    own_names = vars(recipe)["_argument_names"].union(*map(vars, subclasses))
    return [name for name in parent().to_dict() if name not in own_names]
