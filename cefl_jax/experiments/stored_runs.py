"""Reads the settings and the metrics of finished runs from their output directories."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from etils import epath

import topo_gait
from cefl_jax.config import Experiment
from cefl_jax.experiments.pipelines import read_stage_directories
from cefl_jax.experiments.registry import BUILTIN_COMPONENTS
from cefl_jax.experiments.run_extension import EXTENDED_FROM_KEY
from cefl_jax.training.learner import ACTIVATION_CACHE_KEY, ACTIVATIONS_NOT_CACHED
from reid_core import files, log
from reid_core.errors import InputError, require
from reid_core.settings import flatten_config
from reid_core.text import get_natural_sort_key
from reid_core.workdir import CONFIG_FILE, METRICS_FILE, RUN_FILE, RUN_FORMAT_VERSION

# The seed, and the settings that affect no result.
_IGNORED_SETTINGS = (
    "seed",
    "cache",
    "data.cache_gb",
    "train.callbacks",
    "train.checkpoint_steps",
    "train.debug",
    "train.keep_epochs",
    "train.score_epochs",
)
_SPLITS = ("train", "query", "gallery")


class StoredRun(NamedTuple):
    """A finished experiment or pipeline."""

    directory: epath.Path
    seeds: tuple[int, ...]
    """One seed per stage."""
    settings: dict[str, Any]
    """By dotted name, without the seed and the settings that affect no result."""
    checksums: dict[str, str]
    """Of its inputs. A path setting's name maps to the checksum of that path's content."""
    metrics: dict[str, Any]
    seconds: float | None
    last_stage_directory: epath.Path
    """The directory that contains its `history.csv`."""


def find_runs(directory: epath.Path) -> Iterator[StoredRun]:
    """Yields the finished run in `directory`, or the finished runs of the sweep in it."""
    require(
        (directory / CONFIG_FILE).exists(),
        f"{directory} is not a run directory: it has no {CONFIG_FILE}.",
    )
    try:
        config = files.read_json(directory / CONFIG_FILE)
        task = config["task"]
        if task == "sweep":
            for child in sorted(
                directory.iterdir(), key=lambda path: get_natural_sort_key(path.name)
            ):
                if (child / CONFIG_FILE).exists():
                    yield from find_runs(child)
        elif task not in ("reid", "gait", "pipeline"):
            raise InputError(
                f"{directory} is from `cefl {task}`. Only the output of `cefl run` can be compared."
            )
        elif not (directory / METRICS_FILE).exists():
            log.warn(f"Skipping {directory}: it has not finished.")
        elif task == "pipeline":
            yield _read_pipeline(directory, config)
        else:
            yield _read_experiment(directory)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{directory} is not a run directory, or is damaged: {error!r}") from error


def _read_experiment(directory: epath.Path) -> StoredRun:
    config = files.read_json(directory / CONFIG_FILE)
    metrics = files.read_json(directory / METRICS_FILE)
    settings = _fill_missing_settings(config)
    if config["task"] == "reid":
        record = files.read_versioned_json(directory / RUN_FILE, RUN_FORMAT_VERSION)
        settings[EXTENDED_FROM_KEY] = record.get(EXTENDED_FROM_KEY, [])
        if record["inputs"].get(ACTIVATION_CACHE_KEY) == ACTIVATIONS_NOT_CACHED:
            settings["train.cache_frozen"] = False  # It was requested, but had no effect.
        checksums = _collect_checksums(settings, record)
    else:
        checksums = {f"{name} code": checksum for name, checksum in metrics.get("code", {}).items()}
        checksums["data.root"] = metrics["data_digest"]
    settings = {
        name: _to_table_cell(value)
        for name, value in settings.items()
        if name not in _IGNORED_SETTINGS
    }
    seeds = (config["seed"],)
    seconds = metrics.get("seconds")
    return StoredRun(directory, seeds, settings, checksums, metrics, seconds, directory)


def _fill_missing_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens a stored config. Settings that were added later get their original default."""
    settings = flatten_config(config)
    defaults = (topo_gait.Experiment if config["task"] == "gait" else Experiment)().get_defaults()
    for name, cls in BUILTIN_COMPONENTS.items():
        defaults |= cls().get_defaults(f"{name}.")
    missing = (name for name in defaults if name not in settings and name.split(".")[0] in config)
    return settings | {name: defaults[name].earlier for name in missing}


def _collect_checksums(settings: dict[str, Any], record: dict[str, Any]) -> dict[str, str]:
    """Omits random initial weights and generated data, whose checksums depend on the seed."""
    inputs = record["inputs"]
    checksums = {f"{name} code": checksum for name, checksum in record.get("code", {}).items()}
    if settings["model.init"]:
        checksums["model.init"] = inputs["model"]
    if settings["data.source"] in ("folder", "tfds"):
        checksums["data.root"] = "".join(inputs[split]["checksum"][:6] for split in _SPLITS)
    if "positives" in inputs:
        checksums["positives.folder"] = inputs["positives"]
    return checksums


def _read_pipeline(directory: epath.Path, config: dict[str, Any]) -> StoredRun:
    stage_directories = read_stage_directories(directory, config["stages"])
    stages = {name: _read_experiment(path) for name, path in stage_directories.items()}
    settings = flatten_config({name: stage.settings for name, stage in stages.items()})
    checksums = flatten_config({name: stage.checksums for name, stage in stages.items()})
    for name, value in flatten_config(config).items():
        if isinstance(value, str) and value.startswith("@"):  # Its content depends on the seed.
            settings[name] = value
            checksums.pop(name, None)
    last_stage = stages[config["stages"][-1]]
    return StoredRun(
        directory=directory,
        seeds=tuple(stage.seeds[0] for stage in stages.values()),
        settings={"task": "pipeline", **settings},
        checksums=checksums,
        metrics=last_stage.metrics,
        seconds=sum(stage.seconds or 0 for stage in stages.values()),
        last_stage_directory=last_stage.directory,
    )


def _to_table_cell(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value
