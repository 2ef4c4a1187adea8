"""Runs the gait experiment that a config describes."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from reid_core import files, log
from reid_core.errors import InputError, require
from reid_core.text import format_list
from reid_core.workdir import METRICS_FILE, REPORT_FILE, Workdir
from topo_gait.cross_view.metric import ViewMetric
from topo_gait.data.layout import Record, find_records
from topo_gait.data.sources import read_source
from topo_gait.data.synthetic import list_dataset_records, write_dataset
from topo_gait.data.walks import decode_walk
from topo_gait.experiments.config import Experiment
from topo_gait.experiments.features import (
    DatasetFeatures,
    add_transformer_feature,
    extract_dataset_features,
)
from topo_gait.experiments.method_interface import Method, describe_errors
from topo_gait.experiments.methods import REFERENCE_FEATURE_KEY, build_methods, build_metric_method
from topo_gait.experiments.plugins import ResolvedConfig, resolve_config
from topo_gait.experiments.protocol_selection import run_protocols, select_records
from topo_gait.experiments.reference_signatures import read_reference_signatures
from topo_gait.experiments.splits import select_development_people
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.reports import html
from topo_gait.settings import parse_list

_METRICS_VERSION = 1  # Of metrics.json.
_METRIC_FILENAME = "views.metric"
_SYNTHETIC_DATA_DIRECTORY = "walkers"


class _ValidatedRun(NamedTuple):
    config: ResolvedConfig
    workdir: Workdir
    records: list[Record]  # The selected walks.
    reference_signatures: dict[Record, np.ndarray]  # Empty without `data.reference`.
    all_people: list[str]  # In the dataset, before the selection.


def run_experiment(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Runs a gait experiment. Repeating the call resumes an interrupted run.

    Args:
        config: The settings, starting from `default_config()`.
        workdir: A local output directory, for config.json, metrics.json and report.html.

    Returns:
        The content of metrics.json, which `format_results` formats as tables.
    """
    run = _validate_run(config, workdir)
    with run.workdir.acquire_lock():
        try:
            synthetic_root = Path(run.workdir / _SYNTHETIC_DATA_DIRECTORY)
            write_dataset(synthetic_root, run.config.experiment.data.generated_people)
            return _execute_run(run)
        finally:  # An interrupted run's work stays in the cache, so its time counts too.
            run.workdir.set_metadata("seconds", run.workdir.get_elapsed_seconds())


def check_experiment(config: ConfigDict, workdir: str | os.PathLike[str]) -> None:
    """Validates the arguments of `run_experiment`, without writing anything.

    Raises:
        InputError: If the settings, the workdir or the dataset's layout is invalid. The walks'
            contents are not checked.
    """
    _validate_run(config, workdir)


def _validate_run(config: ConfigDict, path: str | os.PathLike[str]) -> _ValidatedRun:
    require(not files.is_bucket(path), f"The gait experiment needs a local workdir, got {path}.")
    resolved = resolve_config(config)
    workdir = Workdir(path, resolved.stored_settings, defaults=Experiment().get_defaults())
    if workdir.retained_defaults:  # The run started under a release with other defaults.
        config = copy.deepcopy(config)
        config.update_from_flattened_dict(workdir.retained_defaults)
        resolved = resolve_config(config)
    stored_checksums = (workdir.read_final_metrics() or {}).get("code", {})
    workdir.reject_changes(stored_checksums, resolved.code_checksums, "the results of other code")
    experiment = resolved.experiment
    data = experiment.data
    if data.generated_people:
        synthetic_root = Path(workdir / _SYNTHETIC_DATA_DIRECTORY)
        all_records = list_dataset_records(synthetic_root, data.generated_people)
    else:
        all_records = find_records(Path(data.root).expanduser())
    records = select_records(all_records, experiment)
    reference_signatures = {}
    if data.reference:
        reference_signatures = read_reference_signatures(Path(data.reference).expanduser(), records)
    all_people = list(dict.fromkeys(record.person for record in all_records))
    return _ValidatedRun(resolved, workdir, records, reference_signatures, all_people)


def _execute_run(run: _ValidatedRun) -> dict[str, Any]:
    experiment = run.config.experiment
    workdir = run.workdir
    methods = build_methods(experiment) + run.config.plugin_methods
    development_people = select_development_people(run.all_people)
    development_records = [x for x in run.records if x.person in development_people]

    metric = None
    metric_notes = []
    if experiment.needs_view_metric:
        try:
            metric = ViewMetric(seed=experiment.seed).fit_records(development_records)
        except InputError as error:
            require(methods, str(error))
            metric_notes.append(f"No metric was fitted: {error}")
    # If the view metric is the only method, no features of its training people are needed.
    hash_only = set() if methods else {*development_records}
    if metric:
        methods.append(build_metric_method(metric.fitted()))

    cache_directory = Path(experiment.cache or workdir / "cache").expanduser()
    dataset = _extract_features(run.records, methods, cache_directory, hash_only)
    previous_metrics = workdir.read_final_metrics()
    require(
        not previous_metrics or previous_metrics.get("data_digest") == dataset.content_hash,
        f"the walks have changed since the results in {workdir.path}; choose another workdir",
    )
    if metric:
        metric.save(Path(workdir / _METRIC_FILENAME))
    if run.reference_signatures:
        signatures = [run.reference_signatures[record] for record in dataset.records]
        dataset.walks.features[REFERENCE_FEATURE_KEY] = np.stack(signatures)

    tables = []
    for table in run_protocols(dataset.walks, methods, experiment, run.records, development_people):
        log.info(f"Scored: {table.title}")
        tables.append(table)

    notes = _describe_dataset(dataset, experiment, run.all_people) + metric_notes
    example_source = dataset.records[0].source
    example = preprocess_walk(decode_walk(example_source, read_source(example_source)))
    workdir.write_file(
        REPORT_FILE, lambda: html.render_report(notes, tables, example, experiment.signature)
    )
    metrics = {
        "version": _METRICS_VERSION,
        "walks": len(dataset.records),
        "people": len(set(dataset.walks.person)),
        "left_out": dataset.errors,
        "dropped_frames": dataset.dropped_frame_count,
        "data_digest": dataset.content_hash,
        "notes": notes,
        "tables": {table.key: table.to_json() for table in tables},
        # Rerunning a finished run only reads the cache, so the original duration is kept.
        "seconds": previous_metrics.get("seconds")
        if previous_metrics
        else workdir.get_elapsed_seconds(),
    }
    if run.config.code_checksums:
        metrics["code"] = run.config.code_checksums
    workdir.write_json(METRICS_FILE, metrics)
    return metrics


def _extract_features(
    records: list[Record], methods: list[Method], cache_directory: Path, hash_only: set[Record]
) -> DatasetFeatures:
    """Runs each method's stateless steps on every walk."""
    features = filter(None, (method.sequence_feature for method in methods))
    extractors = {feature.key: feature.extractor for feature in features if feature.extractor}
    dataset = extract_dataset_features(records, extractors, cache_directory, hash_only)
    for method in methods:
        if method.stateless_steps and not method.sequence_feature:
            with describe_errors(method.name):
                dataset = add_transformer_feature(
                    dataset, method.feature_key, method.stateless_steps
                )
    return dataset


def _describe_dataset(
    dataset: DatasetFeatures, experiment: Experiment, all_people: list[str]
) -> list[str]:
    people = dict.fromkeys(dataset.walks.person)
    names = format_list(people, max_count=4)
    frame_count = dataset.kept_frame_count + dataset.dropped_frame_count
    notes = [
        f"{len(dataset.records)} walks of {len(people)} people ({names}); "
        f"{len(dataset.errors)} walks left out. {dataset.dropped_frame_count} of {frame_count} "
        "frames dropped as blank or showing part of a body."
    ]
    if experiment.data.generated_people:
        notes.append("The walkers are generated: these figures say nothing about real people.")
    exclusions = parse_list(experiment.data.exclude)
    if excluded := [person for person in exclusions if person in all_people]:
        notes.append(f"People excluded by the config: {', '.join(excluded)}.")
    if unknown := [person for person in exclusions if person not in all_people]:
        notes.append(f"The config would exclude {', '.join(unknown)}, but nobody has that name.")
    if experiment.data.reference:
        notes.append("Rows from the authors' signatures are recomputed here, not published.")
    return notes + [f"Left out {name}: {error}" for name, error in dataset.errors.items()]
