"""The base class of plug-in callbacks, which send a run's metrics to an experiment tracker."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cefl_jax import parallel
from cefl_jax.config import Experiment
from reid_core.settings import Settings


class Callback(Settings):
    """Observes a run, on the lead host. It may be added or changed when the run is resumed."""

    def begin_run(self, directory: str, settings: dict[str, Any]) -> None:
        """Called when an unfinished run starts or resumes.

        Args:
            directory: The run's output directory.
            settings: The settings that the run reads, as nested dicts.
        """

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Receives the points of the report's curves: up to 1,000 steps, and every epoch.

        Args:
            step: The number of earlier steps. A resumed run repeats those after its checkpoint.
            metrics: Losses, recipe metrics or scores, by name.
        """

    def end_run(self, is_finished: bool) -> None:
        """Called last, also after an error or an interruption.

        Args:
            is_finished: Whether the run completed.
        """


def list_callbacks(config: Experiment) -> list[Callback]:
    """Returns the callbacks that this host calls."""
    names = config.train.callbacks if parallel.is_lead_host() else ()
    return [config.parts[name] for name in names]


@contextlib.contextmanager
def open_callback(callback: Callback, directory: str, settings: dict[str, Any]) -> Iterator[None]:
    """Calls `begin_run` before the block, and `end_run` after it."""
    callback.begin_run(directory, settings)
    is_finished = False
    try:
        yield
        is_finished = True
    finally:
        callback.end_run(is_finished)
