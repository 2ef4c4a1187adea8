"""Names a run's method, CEFL or CEFL+, and lists how its settings depart from the paper's."""

from typing import NamedTuple

from cefl_jax.config import Experiment
from cefl_jax.models.architecture import Architecture
from reid_core.settings import flatten_config

# The paper's form of the equations. Changing any of these makes the method CEFL+.
_PAPER_EQUATIONS = {
    "cefl.scale": 0.5,
    "cefl.neighbours": "nearest",
    "cefl.per_camera": False,
    "cefl.refresh_bank": False,
    "cefl.unit_bank": False,
    "cefl.pairs": False,
}
# The paper's hyperparameters and components (sections 3 and 4.2). It names no optimiser.
_PAPER_VALUES = {
    "cefl.global_weight": 1.0,
    "cefl.erased_weight": 1.0,
    "cefl.joint_weight": 1.0,
    "cefl.margin": 0.2,
    "cefl.pair_margin": 0.1,
    "cefl.t": 10,
    "cefl.k": 25,
    "cefl.rate": 0.1,
    "train.epochs": 60,
    "train.steps_per_epoch": 0,
    "train.minutes": 0.0,
    "train.batch_size": 40,
    "train.learning_rate": 1e-3,
    "train.average": 0.0,
    "train.frozen_stages": 0,
    "recipe": "cefl",
    "extra_losses": (),
    "backbone": "resnet50",
    "input size": "384x128",
    "source training": "re-ID",
    "global head": "average pooling",
    "erased head": "bfe",
    "positives": "camstyle",
}


class Method(NamedTuple):
    """What a run of the recipe `cefl` trains."""

    name: str
    """`CEFL` with the paper's equations, and otherwise `CEFL+`."""
    departures: dict[str, tuple[str, str]]
    """The paper's value and the run's value of everything that differs, by name."""

    def format_lines(self) -> list[str]:
        """Returns the name, and then one line per departure."""
        if not self.departures:
            return [f"Method: {self.name}, with the paper's equations and values."]
        heading = f"Method: {self.name}, with these departures from the CEFL paper:"
        items = self.departures.items()
        return [heading, *(f"  {name}: {run} (paper: {paper})" for name, (paper, run) in items)]


def identify_method(
    config: Experiment, architecture: Architecture, positives: str, is_reid_trained: bool
) -> Method:
    """Compares a run with the paper.

    Args:
        config: The settings of a run whose recipe is `CeflRecipe`, or a subclass.
        architecture: The network that is trained.
        positives: The source of the global loss's positives.
        is_reid_trained: Whether the initial model was trained for re-ID.

    Returns:
        The method's name and its departures.
    """
    recipe = config.parts[config.recipe]
    values = flatten_config(config.to_dict() | {"cefl": recipe.to_dict()}) | {
        "backbone": architecture.backbone + ("-IBN" if architecture.ibn else ""),
        "input size": "{}x{}".format(*architecture.size),
        "source training": "re-ID" if is_reid_trained else "none",
        "global head": architecture.head or f"{architecture.pooling} pooling",
        "erased head": architecture.erased_head,
        "positives": positives,
    }
    departures = {
        name: (str(paper_value), str(values[name]))
        for name, paper_value in (_PAPER_EQUATIONS | _PAPER_VALUES).items()
        if values[name] != paper_value
    }
    return Method("CEFL+" if departures.keys() & _PAPER_EQUATIONS.keys() else "CEFL", departures)
