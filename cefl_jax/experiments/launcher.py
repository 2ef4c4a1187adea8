"""Dispatches a config to its runner: a re-ID experiment, a pipeline, a sweep or gait."""

from collections.abc import Callable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

import topo_gait
from cefl_jax.experiments import experiment, pipelines, sweeps
from reid_core.errors import require

_RUNNERS: dict[str, Callable[[ConfigDict, Any], dict[str, Any]]] = {
    "reid": experiment.run_experiment,
    "pipeline": pipelines.run_pipeline,
    "sweep": sweeps.run_sweep,
    "gait": lambda config, workdir: topo_gait.run_experiment(config, workdir),  # Imported lazily.
}


def run(config: ConfigDict, workdir: epath.PathLike) -> dict[str, Any]:
    """Runs or resumes a config. It logs its progress, which `reid_core.log.show()` prints.

    Args:
        config: A re-ID, gait, pipeline or sweep config.
        workdir: The output directory.

    Returns:
        The content of its `metrics.json`.

    >>> import cefl_jax
    >>> config = cefl_jax.load_config("cefl_demo")
    >>> config.recipe = "instant"
    >>> config.data.people = 8
    >>> metrics = cefl_jax.run(config, "runs/example")
    >>> metrics["final"]["mean_ap"] > metrics["initial"]["mean_ap"]
    True
    """
    require(
        config.task in _RUNNERS,
        f"task is {config.task!r}, and must be one of {', '.join(_RUNNERS)}.",
    )
    return _RUNNERS[config.task](config, workdir)
