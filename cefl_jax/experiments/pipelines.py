"""Runs several experiments in order, each in its own subdirectory.

A stage refers to an earlier stage's output as `@stage`, in `model.init` or `positives.folder`.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.data import camstyle_files
from cefl_jax.experiments import experiment, model_evaluation, registry, run_extension, run_inputs
from cefl_jax.experiments.overrides import override_config
from cefl_jax.models.model import MODEL_DIRECTORY, Model
from reid_core import files, log
from reid_core.errors import InputError, require
from reid_core.settings import flatten_config
from reid_core.workdir import METRICS_FILE, REPORT_FILE, RUN_FILE, RUN_FORMAT_VERSION, Workdir

# The settings that accept `@stage`, and the output that each needs from that stage.
_REFERENCED_OUTPUTS = {
    "model.init": MODEL_DIRECTORY,
    "positives.folder": camstyle_files.CAMSTYLE_DIRECTORY,
}
_SHARED_STAGES_KEY = "shared_stages"  # In `run.json`.

SharedStages = Mapping[str, str]
"""The directories of the stages that a sweep's runs share, relative to the sweep's, by name."""
_StageDirectories = dict[str, epath.Path]


def run_pipeline(
    config: ConfigDict,
    path: epath.PathLike,
    shared_stages: SharedStages | None = None,
    cache: experiment.SweepCache | None = None,
) -> dict[str, Any]:
    """Runs or resumes a pipeline, and copies the last stage's model and report to `path`.

    Args:
        config: A config whose task is `pipeline`.
        path: The output directory.
        shared_stages: The stages that are stored outside it, because other runs share them.
        cache: Results to share with other runs.

    Returns:
        The last stage's metrics, with those of every stage under `stages`.
    """
    shared_stages = shared_stages or {}
    workdir, stage_configs = check_pipeline(config, path, shared_stages)
    directories = _locate_stages(workdir.path, stage_configs, shared_stages)
    with workdir.acquire_lock():
        workdir.set_metadata(_SHARED_STAGES_KEY, shared_stages)
        stage_metrics = {}
        for number, (name, stage_config) in enumerate(stage_configs.items(), start=1):
            log.info(f"Stage {number} of {len(stage_configs)}: {name}")
            stage_metrics[name] = experiment.run_experiment(stage_config, directories[name], cache)
        last_stage = config.stages[-1]
        if parallel.is_lead_host() and (workdir / last_stage / MODEL_DIRECTORY).exists():
            Model.read(workdir / last_stage / MODEL_DIRECTORY).save(workdir / MODEL_DIRECTORY)
        workdir.write_file(REPORT_FILE, (workdir / last_stage / REPORT_FILE).read_bytes)
        metrics = {**stage_metrics[last_stage], "stages": stage_metrics}
        workdir.write_json(METRICS_FILE, metrics)
        return metrics


def check_pipeline(
    config: ConfigDict, path: epath.PathLike, shared_stages: SharedStages
) -> tuple[Workdir, dict[str, ConfigDict]]:
    """Validates all stages up front, so that the last cannot fail after days of training.

    Args:
        config: A config whose task is `pipeline`.
        path: The output directory. Nothing is written.
        shared_stages: The stages that are stored outside it.

    Returns:
        The output directory, and each stage's config with `@stage` references replaced by paths.
    """
    header = {"task": config.task, "stages": config.stages}
    directory = Workdir(path, header, hosts=parallel).path
    directories = _locate_stages(directory, config.stages, shared_stages)
    require(config.stages, "A pipeline needs at least one stage.")
    stage_configs = {}
    used_settings = {}
    stage_outputs: dict[str, str] = {}
    supervised_datasets: set[Path] = set()
    for name in config.stages:
        is_config = isinstance(config.get(name), ConfigDict) and "recipe" in config[name]
        require(is_config, f"The stage {name} has no settings in the config.")
        try:
            settings, _ = experiment.check_settings(config[name], directories[name])
            _check_stage_inputs(settings, supervised_datasets)
            if run_extension.find_run_to_extend(directories[name], settings):
                require(name not in shared_stages, "It cannot be extended: other runs share it.")
                _check_model_is_unused(name, config, directories)
            references = _resolve_references(config[name], stage_outputs, directories)
            stage_configs[name] = override_config(config[name], references)
        except InputError as error:
            raise error.add_prefix(f"In the stage {name}: ") from error
        used_settings[name] = registry.get_used_settings(settings)
        stage_outputs[name] = settings.parts[settings.recipe].output
    # Each stage's own directory checks its settings, so they can change until that stage starts.
    workdir = Workdir(
        path, header | used_settings, free=flatten_config(used_settings), hosts=parallel
    )
    return workdir, stage_configs


def read_stage_directories(directory: epath.Path, stages: Iterable[str]) -> _StageDirectories:
    """Returns the directory of each stage of a stored pipeline."""
    shared_stages = files.read_versioned_json(directory / RUN_FILE, RUN_FORMAT_VERSION).get(
        _SHARED_STAGES_KEY, {}
    )
    return _locate_stages(
        directory.resolve() if shared_stages else directory, stages, shared_stages
    )


def _locate_stages(
    directory: epath.Path, stages: Iterable[str], shared_stages: SharedStages
) -> _StageDirectories:
    return {
        name: directory.parent / shared_stages[name] if name in shared_stages else directory / name
        for name in stages
    }


def _check_model_is_unused(stage: str, config: ConfigDict, directories: _StageDirectories) -> None:
    for other in config.stages:
        is_dependent = directories[other].exists() and config[other].model.init == f"@{stage}"
        require(not is_dependent, f"It cannot be extended: the stage {other} began from its model.")


def _check_stage_inputs(settings: Experiment, supervised_datasets: set[Path]) -> None:
    """Validates a stage's inputs, and adds its dataset to `supervised_datasets` if it is one."""
    dataset = run_inputs.load_dataset(settings)
    recipe = settings.parts[settings.recipe]
    if directory := dataset.folder:
        if recipe.uses_identities:
            supervised_datasets.add(directory.resolve())
        elif directory.resolve() in supervised_datasets:
            raise InputError(
                f"An earlier stage trains on the identities of {directory}, the target dataset."
            )
    if recipe.output == MODEL_DIRECTORY:
        model_evaluation.check_scorable(dataset.query, dataset.gallery)
    if not settings.model.init.startswith("@"):
        run_inputs.load_initial_model(settings)
    camstyle_directory = settings.positives.folder
    if camstyle_directory and not camstyle_directory.startswith("@"):
        camstyle_files.find_camstyle_images(files.parse_path(camstyle_directory), dataset.train)


def _resolve_references(
    stage_config: ConfigDict, stage_outputs: dict[str, str], directories: _StageDirectories
) -> dict[str, str]:
    """Returns the path for each setting whose value is `@stage`, given earlier stages' outputs."""
    paths = {}
    for setting, output in _REFERENCED_OUTPUTS.items():
        value = stage_config[setting]
        if value.startswith("@"):
            stage = value.removeprefix("@")
            require(
                stage_outputs.get(stage) == output,
                f"{setting} is {value}, but no earlier stage of that name writes {output}/.",
            )
            paths[setting] = str(directories[stage] / output)
    return paths
