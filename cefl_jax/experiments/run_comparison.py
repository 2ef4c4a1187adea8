"""Compares finished runs: groups them over seeds, and finds the settings that differ."""

import collections
import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from cefl_jax.experiments.stored_runs import StoredRun, find_runs
from cefl_jax.reports.comparison import Comparison, Group
from cefl_jax.reports.scores import Mean, average_scores, extract_scores
from cefl_jax.training.metrics_log import HISTORY_FILE
from reid_core import files, log
from reid_core.errors import require
from reid_core.text import format_list

# For each input checksum, substrings of the settings that can cause it to differ.
_CHECKSUM_CAUSES = {
    "data.root": ("data.",),
    "positives.folder": ("data.", "positives.source", "cefl.global_weight"),
}
_DISPLAYED_CHECKSUM_LENGTH = 18  # Characters.


def compare(
    runs: Iterable[epath.PathLike] | epath.PathLike, scores: Sequence[str] = ()
) -> Comparison:
    """Compares finished runs. Runs that differ only in their seed are aggregated into one group.

    Args:
        runs: Output directories of `run`. A sweep's directory expands to all of its runs.
        scores: If given, keeps only the scores whose names contain one of these strings.

    Returns:
        The groups, each with its distinguishing settings and its scores' means and deviations.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    runs_by_directory = {
        str(run.directory.resolve()): run
        for path in paths
        for run in find_runs(files.parse_path(path))
    }
    stored_runs = list(runs_by_directory.values())
    require(stored_runs, "There is no finished run to compare.")
    all_scores = dict.fromkeys(name for run in stored_runs for name in extract_scores(run.metrics))
    score_names = _select_scores(all_scores, [scores] if isinstance(scores, str) else scores)
    groups = _group_over_seeds(stored_runs)
    representatives = [group[0] for group in groups]
    names = _get_relative_names(representatives)
    differences = _describe_differences(representatives)
    return Comparison(
        [
            _summarize_group(group, name, settings, score_names)
            for group, name, settings in zip(groups, names, differences, strict=True)
        ]
    )


def _select_scores(available: Collection[str], queries: Sequence[str]) -> set[str]:
    if not queries:
        return set(available)
    selected = set()
    for query in queries:
        # An exact match takes precedence, so that "Rank-1" does not select "Rank-10".
        matches = {name for name in available if query.lower() == name.lower()}
        matches = matches or {name for name in available if query.lower() in name.lower()}
        require(
            matches, f"No score name contains {query!r}. The scores are: {format_list(available)}."
        )
        selected |= matches
    return selected


def _get_comparable_settings(run: StoredRun) -> dict[str, Any]:
    """Returns the settings with checksums instead of paths, since files move and paths recur."""
    return run.settings | run.checksums


def _find_differing_keys(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """Returns the keys with several values. A missing key is ignored, as `recipe` explains it."""
    values_by_key = collections.defaultdict(set)
    for record in records:
        for key, value in record.items():
            values_by_key[key].add(value)
    return [key for key, values in values_by_key.items() if len(values) > 1]


def _group_over_seeds(runs: list[StoredRun]) -> list[list[StoredRun]]:
    keys = _find_differing_keys(map(_get_comparable_settings, runs))
    groups = collections.defaultdict(list)
    for run in runs:
        groups[tuple(map(_get_comparable_settings(run).get, keys))].append(run)
    return [_drop_duplicate_seeds(group) for group in groups.values()]


def _drop_duplicate_seeds(group: list[StoredRun]) -> list[StoredRun]:
    """Keeps the first run of each seed. Duplicates would understate the standard deviation."""
    runs_by_seed: dict[tuple[int, ...], StoredRun] = {}
    for run in group:
        first = runs_by_seed.setdefault(run.seeds, run)
        if first is not run:
            log.warn(
                f"Skipping {run.directory}: it has the settings and seed of {first.directory}."
            )
    return list(runs_by_seed.values())


def _describe_differences(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """Returns each run's distinguishing settings, with a checksum where a path is ambiguous."""
    rows: list[dict[str, Any]] = [{} for _ in runs]
    differing_settings = _find_differing_keys(run.settings for run in runs)
    for key in _find_differing_keys(map(_get_comparable_settings, runs)):
        if key not in differing_settings and _is_caused_by_settings(key, differing_settings):
            continue
        values = [run.settings.get(key, "") for run in runs]
        checksums = [run.checksums.get(key, "") for run in runs]
        is_ambiguous = len(set(zip(values, checksums, strict=True))) > len(set(values))
        for row, value, checksum in zip(rows, values, checksums, strict=True):
            row[key] = value
            if is_ambiguous and checksum:
                row[key] = f"{value} ({checksum[:_DISPLAYED_CHECKSUM_LENGTH]})".strip()
    return rows


def _is_caused_by_settings(checksum_key: str, setting_names: list[str]) -> bool:
    return any(
        cause in name
        for suffix, causes in _CHECKSUM_CAUSES.items()
        if checksum_key.endswith(suffix)
        for cause in causes
        for name in setting_names
    )


def _get_relative_names(runs: list[StoredRun]) -> list[str]:
    """Returns each run's path relative to the runs' common parent directory."""
    paths = [run.directory.resolve().parts for run in runs]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[common_depth:]) for parts in paths]


def _summarize_group(
    runs: list[StoredRun], name: str, settings: dict[str, Any], score_names: set[str]
) -> Group:
    scores = average_scores([extract_scores(run.metrics) for run in runs])
    durations = [run.seconds for run in runs if run.seconds is not None]
    history_paths = [run.last_stage_directory / HISTORY_FILE for run in runs]
    return Group(
        name,
        settings,
        seeds=[run.seeds[-1] for run in runs],
        scores={key: score for key, score in scores.items() if key in score_names},
        seconds=Mean.from_values(durations) if durations else None,
        histories=[path for path in history_paths if path.exists()],
        cmc=[run.metrics["final"]["cmc"] for run in runs if "final" in run.metrics],
    )
