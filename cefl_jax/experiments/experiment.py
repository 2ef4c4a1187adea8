"""Runs one re-ID experiment with any recipe: validation, training, evaluation and the report."""

import contextlib
import dataclasses
import time
from typing import Any

from etils import epath
from jaxtyping import PyTree
from ml_collections import ConfigDict

from cefl_jax import parallel
from cefl_jax.config import Experiment
from cefl_jax.experiments import model_evaluation, registry, run_extension, run_inputs
from cefl_jax.experiments.code_checksum import compute_code_checksum
from cefl_jax.experiments.model_evaluation import ScoreSummary
from cefl_jax.experiments.overrides import override_config
from cefl_jax.experiments.pseudo_label_metrics import evaluate_pseudo_labels
from cefl_jax.models.model import MODEL_DIRECTORY, Model
from cefl_jax.reports.run_report import build_rank_lists
from cefl_jax.training.activation_cache import ActivationStore
from cefl_jax.training.callbacks import list_callbacks, open_callback
from cefl_jax.training.loop import Trained
from cefl_jax.training.metrics_log import Curves
from cefl_jax.training.recipe import Recipe
from cefl_jax.training.runs import Run
from cefl_jax.training.time_budget import time_call
from cefl_jax.training.trainer import Collapse, Metrics, Trainer
from reid_core import log
from reid_core.errors import TrainingStopped, require
from reid_core.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class SweepCache:
    """Intermediate results that the runs of a sweep share."""

    initial_scores: dict[str, tuple[ScoreSummary, float]] = dataclasses.field(default_factory=dict)
    """The initial model's scores and their evaluation time in seconds, by model and data."""
    activations: ActivationStore = dataclasses.field(default_factory=ActivationStore)


def check_settings(config: ConfigDict, path: epath.PathLike) -> tuple[Experiment, Workdir]:
    """Runs the checks that need no data or model. Returns the settings and the output directory."""
    requested = registry.resolve_config(config)
    changeable_names = run_extension.get_changeable_settings(path, requested)
    workdir = registry.open_workdir(path, requested, changeable_names)
    settings = registry.resolve_config(override_config(config, workdir.retained_defaults))
    if "train" in settings.parts[settings.recipe].reads:
        parallel.check_batch_size(settings.train.batch_size)
    require(
        not settings.train.debug or parallel.get_host_count() == 1,
        f"train.debug needs one host, got {parallel.get_host_count()}.",
    )
    return settings, workdir


def prepare_run(config: ConfigDict, path: epath.PathLike) -> Run:
    """Validates the settings, the data and the initial model, without writing anything."""
    start_time = time.monotonic()
    settings, workdir = check_settings(config, path)
    dataset, initial_model = run_inputs.load_inputs(settings)
    return Run(settings, workdir, run_inputs.check_data(dataset), initial_model, start_time)


def run_experiment(
    config: ConfigDict, path: epath.PathLike, cache: SweepCache | None = None
) -> dict[str, Any]:
    """Runs or resumes an experiment. It writes nothing until all checks have passed.

    Args:
        config: A config whose task is `reid`.
        path: The output directory.
        cache: Results to share with other runs.

    Returns:
        The content of `metrics.json`.
    """
    cache = cache or SweepCache()
    run = dataclasses.replace(prepare_run(config, path), activation_store=cache.activations)
    recipe: Recipe = run.config.parts[run.config.recipe]
    if recipe.output == MODEL_DIRECTORY:
        model_evaluation.check_scorable(run.dataset.query, run.dataset.gallery)
    if "train" in recipe.reads:
        parallel.check_batch_size(run.config.train.batch_size, len(run.dataset.train))
    trainer = recipe.trainer(run)
    config_to_extend = run_extension.find_run_to_extend(path, run.config)
    with run.acquire_lock(**trainer.inputs if trainer else {}), contextlib.ExitStack() as stack:
        if config_to_extend:
            run_extension.reopen_run(run, config_to_extend)
        stored_metrics = run.workdir.read_final_metrics()
        _check_plugin_code(run, is_finished=bool(stored_metrics))
        if stored_metrics:
            log.info("This run has finished already, so these are its stored results.")
            return stored_metrics
        for callback in list_callbacks(run.config):
            settings = registry.get_used_settings(run.config)
            stack.enter_context(open_callback(callback, str(path), settings))
        if recipe.output == MODEL_DIRECTORY:
            return _train_and_evaluate(run, recipe, trainer, cache)
        trained = run.train(trainer) if trainer else _make_empty_result()
        _, results, sheets, tables = recipe.finish(run, trained)
        return run.finish(_get_step_counts(trained) | results, trained.curves, sheets, tables)


def _check_plugin_code(run: Run, is_finished: bool) -> None:
    """Rejects edited plug-ins for a finished run. An unfinished one continues, as after a fix."""
    plugin_names = run.config.parts.keys() - {
        *registry.BUILTIN_COMPONENTS,
        *run.config.train.callbacks,
    }
    checksums = {name: compute_code_checksum(type(run.config.parts[name])) for name in plugin_names}
    stored_checksums = run.workdir.read_metadata().get("code", checksums)
    if is_finished:
        run.workdir.reject_changes(stored_checksums, checksums, "the results of other code")
        return
    if stored_checksums != checksums:
        log.warn(
            "The plug-ins' code has changed since this run began. It resumes with the new code."
        )
    run.workdir.set_metadata("code", checksums)


def _train_and_evaluate(
    run: Run, recipe: Recipe, trainer: Trainer | None, cache: SweepCache
) -> dict[str, Any]:
    dataset = run.dataset
    initial, evaluation_seconds = run.workdir.get_or_compute(
        "initial", lambda: _evaluate_initial_model(run, cache)
    )
    initial = _add_input_size(initial, run.start)
    log.info(f"Starting model: {format_scores_with_input_size(initial)}")

    trained = _make_empty_result()
    if trainer:
        trained = _train_with_evaluation(run, trainer, initial, evaluation_seconds)
    model, recipe_results, sheets, tables = recipe.finish(run, trained)
    assert model, "Recipe.finish must return a model if Recipe.output is a model."
    run.save(model)

    evaluation = model_evaluation.evaluate_model(model, dataset, run.config.trapezoid_map)
    final = _add_input_size(evaluation.summary, model)
    log.info(f"Final model: {format_scores_with_input_size(final)}")
    curves = Curves(run.workdir.path, trained.curves, list_callbacks(run.config))
    if trainer:
        metrics = _to_curve_points([final]) | evaluate_pseudo_labels(run, trainer, trained.state)
        curves.add_points(trained.steps, metrics)
        curves.write_tensorboard_events()
        if trained.history:
            trained.history.update_last_row(metrics)
            trained.history.write_csv(run.workdir.path)

    results = {
        **_get_step_counts(trained),
        "positives": "none",
        **recipe_results,
        "initial": initial,
        "final": final,
    }
    cameras = model_evaluation.resolve_camera_labels(dataset.query, dataset.gallery)
    rankings = build_rank_lists(dataset, evaluation.query, evaluation.gallery, cameras)
    return run.finish(results, curves.series, {"Rank lists": rankings, **sheets}, tables)


def _evaluate_initial_model(run: Run, cache: SweepCache) -> tuple[ScoreSummary, float]:
    """Also returns the duration, which a time limit reserves for the final evaluation."""
    key = repr((run.start.fingerprint(), run.data.identity, run.config.trapezoid_map))
    # A plug-in's code is not in the key.
    if key not in cache.initial_scores or run.start.architecture.has_plugins:
        cache.initial_scores[key] = time_call(lambda: _compute_scores(run, run.start))
    return cache.initial_scores[key]


def _train_with_evaluation(
    run: Run, trainer: Trainer, initial: ScoreSummary, closing_seconds: float
) -> Trained[Trainer]:
    interval = run.config.train.score_epochs

    def evaluate_epoch(state: PyTree, epochs: int) -> Metrics:
        summaries = [] if epochs else [initial]
        model = trainer.model(state) if interval and epochs % interval == 0 else None
        # If the input size changes, epoch 0 gets a second point with the effect of that alone.
        if model and (epochs or model.architecture.size != run.start.architecture.size):
            summary = _add_input_size(_compute_scores(run, model), model)
            summaries.append(summary)
            seconds = run.workdir.get_elapsed_seconds()
            scores = format_scores_with_input_size(summary)
            log.info(f"After epoch {epochs}, at {seconds:.0f} s: {scores}")
        label_metrics = evaluate_pseudo_labels(run, trainer, state) if epochs else {}
        return _to_curve_points(summaries) | label_metrics

    try:
        return run.train(trainer, closing_seconds, evaluate_epoch)
    except Collapse as collapse:
        run.save(collapse.last_good_model)
        raise TrainingStopped(
            f"{collapse} The last good model is {run.workdir / MODEL_DIRECTORY}."
        ) from None


def _make_empty_result() -> Trained[Any]:
    """Returns what `Recipe.finish` receives if the recipe has no trainer."""
    return Trained[Any](trainer=None, state=None, curves={}, steps=0, planned_steps=0)


def _to_curve_points(summaries: list[ScoreSummary]) -> Metrics:
    return {
        "mAP": [100 * summary["mean_ap"] for summary in summaries],
        "rank-1": [100 * summary["rank1"] for summary in summaries],
    }


def _compute_scores(run: Run, model: Model) -> ScoreSummary:
    return model_evaluation.evaluate_model(model, run.dataset, run.config.trapezoid_map).summary


def _add_input_size(summary: ScoreSummary, model: Model) -> ScoreSummary:
    return summary | {"size": list(model.architecture.size)}


def _get_step_counts(trained: Trained[Any]) -> dict[str, int]:
    return {"steps": trained.steps, "planned_steps": trained.planned_steps}


def format_scores_with_input_size(summary: ScoreSummary) -> str:
    """Formats the scores on one line, with the input size that they were measured at."""
    size = "  at {}x{}".format(*summary["size"]) if "size" in summary else ""
    return model_evaluation.format_scores(summary) + size
