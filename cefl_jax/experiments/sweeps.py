"""Runs an experiment or a pipeline at each point of a grid of settings, with several seeds."""

import functools
import hashlib
import urllib.parse
from collections.abc import Callable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

import topo_gait
from cefl_jax import parallel
from cefl_jax.experiments import experiment, pipelines, registry, run_inputs, sweep_grid
from cefl_jax.experiments.overrides import check_overrides_are_read, override_config
from cefl_jax.experiments.run_comparison import compare
from cefl_jax.reports import comparison
from cefl_jax.reports import sweep_report as report
from reid_core import files, log
from reid_core.errors import InputError, require
from reid_core.settings import flatten_config
from reid_core.workdir import METRICS_FILE, REPORT_FILE, Workdir

_SWEEP_KEYS = ("task", "vary", "points", "seeds")
# These may change between calls. Each run's directory accepts the last two only as an extension.
_CHANGEABLE_SETTINGS = ("points", "seeds", "experiment.train.epochs", "experiment.train.minutes")
_MAX_DIRECTORY_NAME_LENGTH = 200  # Characters.
_NAME_HASH_LENGTH = 12  # The hexadecimal digits that end a truncated directory name.
_SHARED_STAGES_DIRECTORY = "shared"

_RunFunction = Callable[[], dict[str, Any]]
"""Executes one validated run, and returns its metrics."""


def run_sweep(config: ConfigDict, path: epath.PathLike) -> dict[str, Any]:
    """Runs every point with every seed, each in its own subdirectory. Finished runs are reused.

    Args:
        config: A config whose task is `sweep`.
        path: The output directory.

    Returns:
        The content of its `metrics.json`: the result table, mean scores and each run's metrics.
    """
    base = config.experiment
    require(
        base.task in ("reid", "gait", "pipeline"),
        f"experiment.task is {base.task!r}, and must be reid, gait or pipeline in a sweep.",
    )
    seeds = sweep_grid.expand_seeds(config)
    first_seed = min(seeds)
    workdir, common_overrides = _open_workdir(config, path)
    nested_overrides = {f"experiment.{name}": value for name, value in common_overrides.items()}
    cache = experiment.SweepCache()

    # Validate all runs first, so that the last cannot fail after the others have trained.
    planned_runs = {}
    variants = {}
    for point in sweep_grid.expand_grid(_apply_overrides(config, nested_overrides)):
        variant = report.Variant(point.values, [])
        variants[point.name or "all seeds"] = variant
        for seed, seed_overrides in seeds.items():
            name = _format_run_name(point, seed, first_seed)
            run_config = _apply_overrides(base, common_overrides | seed_overrides | point.overrides)
            directory = workdir / _to_directory_name(name)
            execute = _prepare_run(base, run_config, point, directory, cache, seed == first_seed)
            planned_runs[name] = execute, variant

    with workdir.acquire_lock():
        run_metrics = {}
        for number, (name, (execute, variant)) in enumerate(planned_runs.items(), start=1):
            log.info(f"Run {number} of {len(planned_runs)}: {name}")
            run_metrics[name] = execute()
            variant.runs.append(run_metrics[name])
        directories = [workdir / _to_directory_name(name) for name in run_metrics]
        workdir.write_file(
            REPORT_FILE,
            lambda: report.render_sweep_report(
                variants, comparison.plot_group_curves(compare(directories).groups)
            ),
        )
        metrics = {
            "vary": config.vary,
            "table": report.build_sweep_table(variants),
            "runs": run_metrics,
            "seeds": list(seeds),
            "scores": _serialize_scores(variants),
        }
        workdir.write_json(METRICS_FILE, metrics)
        return metrics


def _open_workdir(config: ConfigDict, path: epath.PathLike) -> tuple[Workdir, dict[str, Any]]:
    """Returns the sweep's output directory, and the config overrides that all its runs get."""
    base = config.experiment
    sweep_settings = {key: config[key] for key in _SWEEP_KEYS}
    if base.task == "reid":
        workdir = registry.open_workdir(
            path, registry.resolve_config(base), _CHANGEABLE_SETTINGS, sweep_settings
        )
        overrides = {
            name.removeprefix("experiment."): x for name, x in workdir.retained_defaults.items()
        }
        return workdir, overrides
    is_gait = base.task == "gait"
    require(
        not (is_gait and files.is_bucket(path)),
        f"The gait experiment needs a local workdir, got {path}.",
    )
    # For gait and pipelines, only each run's own directory checks the experiment's settings.
    stored_config = sweep_settings | {"experiment": {"task": base.task}}
    workdir = Workdir(path, stored_config, _CHANGEABLE_SETTINGS, hosts=parallel)
    return workdir, {"cache": base.cache or str(workdir / "cache")} if is_gait else {}


def _format_run_name(point: sweep_grid.Point, seed: int, first_seed: int) -> str:
    """Omits the first seed from the name, so that its run is reused when seeds are added."""
    if point.name and seed == first_seed:
        return point.name
    return f"{point.name},seed={seed}".lstrip(",")


def _to_directory_name(run_name: str) -> str:
    escaped = urllib.parse.quote(run_name, safe="=,() ")
    if len(escaped) <= _MAX_DIRECTORY_NAME_LENGTH:
        return escaped
    suffix = f"-{hashlib.sha256(escaped.encode()).hexdigest()[:_NAME_HASH_LENGTH]}"
    return escaped[: _MAX_DIRECTORY_NAME_LENGTH - len(suffix)] + suffix


def _apply_overrides(config: ConfigDict, overrides: dict[str, Any]) -> ConfigDict:
    try:
        return override_config(config, overrides)
    except TypeError as error:
        raise InputError(f"A value in points has the wrong type. {error}") from None


def _prepare_run(
    base: ConfigDict,
    config: ConfigDict,
    point: sweep_grid.Point,
    directory: epath.Path,
    cache: experiment.SweepCache,
    should_check_inputs: bool,
) -> _RunFunction:
    """Validates `config`, which is `base` at `point` and one seed. Returns a call that runs it."""
    if config.task == "gait":
        topo_gait.check_experiment(config, directory)
        return functools.partial(topo_gait.run_experiment, config, directory)
    if config.task == "pipeline":
        shared_stages = _find_shared_stages(base, config, point)
        pipelines.check_pipeline(config, directory, shared_stages)
        if should_check_inputs:
            check_overrides_are_read(base, point.overrides)
        return functools.partial(pipelines.run_pipeline, config, directory, shared_stages, cache)
    settings, _ = experiment.check_settings(config, directory)
    if should_check_inputs:
        check_overrides_are_read(base, point.overrides)
        run_inputs.load_inputs(settings)
    return functools.partial(experiment.run_experiment, config, directory, cache)


def _find_shared_stages(
    base: ConfigDict, config: ConfigDict, point: sweep_grid.Point
) -> pipelines.SharedStages:
    """Finds the stages that other points share, because some swept setting only applies later.

    A shared stage's directory is named by its seed, and by the swept values that affect it or an
    earlier stage.
    """
    isolated = {name: _apply_overrides(base, {name: x}) for name, x in point.overrides.items()}
    upstream_values: dict[str, Any] = {}
    shared_stages = {}
    for stage in config.stages[:-1]:
        for name, value in point.overrides.items():
            # Stages can alias a section or a value, so the name's prefix is not sufficient.
            changes_stage = flatten_config(isolated[name][stage]) != flatten_config(base[stage])
            if name.startswith(f"{stage}.") or changes_stage:
                upstream_values[name] = value
        if len(upstream_values) < len(point.overrides):
            values = upstream_values | {"seed": config[stage].seed}
            label = ",".join(f"{name}={value}" for name, value in values.items())
            shared_stages[stage] = f"{_SHARED_STAGES_DIRECTORY}/{_to_directory_name(label)}/{stage}"
    return shared_stages


def _serialize_scores(variants: report.VariantsByName) -> dict[str, Any]:
    """Returns each variant's mean scores, in the form that `metrics.json` stores."""
    return {
        name: {
            column: mean.to_json()
            for column, mean in report.average_main_scores(variant.runs).items()
        }
        for name, variant in variants.items()
    }
