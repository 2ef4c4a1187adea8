"""Writes a result directory's tables, and generates its report and metrics from them."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cefl_jax.data.records import JUNK, Crops
from cefl_jax.data.result_directory import FORMAT_KEY, FORMAT_VERSION, ResultDirectory, Track
from cefl_jax.reports.people_report import write_report
from cefl_jax.results import link_files
from reid_core import files
from reid_core.text import get_natural_sort_key
from reid_core.workdir import METRICS_FILE, RUN_FILE, Workdir

_RUN_METRICS_KEY = "results"  # In `run.json`: the metrics that the tables do not determine.


def write_results(
    workdir: Workdir,
    crops: Crops,
    tracks: Sequence[Track],
    people: Sequence[int] | np.ndarray,
    results: Mapping[str, Any] | None = None,
    names: Mapping[int, str] | None = None,
    first_id: int = 1,
) -> dict[str, Any]:
    """Writes the tables, the report and the metrics of a new run.

    Args:
        workdir: The locked result directory.
        crops: With their cameras and tracks.
        tracks: The tracks of those crops.
        people: A cluster label for each track, or -1 for one that is not a person. The table
            renumbers them from `first_id`, in order of appearance.
        results: Further metrics. The report shows `remarks`, a list of sentences.
        names: The `person` of each cluster that is not renumbered, by label.
        first_id: The first new global ID.

    Returns:
        The contents of `metrics.json`.
    """
    result = ResultDirectory(workdir.path)
    workdir.set_metadata(FORMAT_KEY, FORMAT_VERSION)
    run_metrics = {**(results or {}), "seconds": workdir.get_elapsed_seconds()}
    workdir.set_metadata(_RUN_METRICS_KEY, run_metrics)
    result.write_tables(crops, _assign_person_ids(tracks, people, names or {}, first_id))
    return regenerate_report(result)


def regenerate_report(result: ResultDirectory) -> dict[str, Any]:
    """Rewrites the report and the metrics from the current `people.csv`, and returns the metrics.

    The caller must hold the directory's lock.
    """
    result.upgrade_format()
    metrics_path = result.path / METRICS_FILE
    if metrics_path.exists():
        stored_metrics = files.read_json(metrics_path)
    else:
        stored_metrics = files.read_json(result.path / RUN_FILE).get(_RUN_METRICS_KEY, {})
    tracks = result.read_tracks()
    result.restore_people_table()
    crops = Crops.of(result.read_records(tracks))
    people = [track.person for track in tracks]
    metrics = {
        **stored_metrics,
        "people": len(set(people) - {"", JUNK}),
        "tracks": len(tracks),
        "unknown_tracks": people.count(""),
        "not_people": people.count(JUNK),
        "forgotten_tracks": result.read_tombstones().count_entries("track"),
        "crops": len(crops),
        "corrected": tracks != result.read_uncorrected_tracks(),
    }
    checksums = {crop.record.path: crop.checksums for crop in result.read_stored_crops()}
    link_files.drop_deleted_links(result, tracks)
    calibration = link_files.read_own_calibration(result)
    write_report(result.path, tracks, crops, checksums, metrics, calibration)
    files.write_json(metrics_path, metrics)
    shutil.rmtree(result.work_directory, ignore_errors=True)
    return metrics


def _assign_person_ids(
    tracks: Sequence[Track],
    labels: Sequence[int] | np.ndarray,
    names: Mapping[int, str],
    first_id: int,
) -> list[Track]:
    """Returns the tracks with their people, so that one person's rows are adjacent."""
    pairs = sorted(
        zip(tracks, map(int, labels), strict=True), key=lambda pair: _get_appearance_order(pair[0])
    )
    ordered_labels = dict.fromkeys(label for _, label in pairs if label >= 0)
    ranks = {label: rank for rank, label in enumerate(ordered_labels)}
    new_labels = (label for label in ordered_labels if label not in names)
    people = {label: str(number) for number, label in enumerate(new_labels, first_id)} | {**names}
    pairs.sort(key=lambda pair: ranks.get(pair[1], len(ranks)))
    return [track._replace(person=people.get(label, JUNK)) for track, label in pairs]


def _get_appearance_order(track: Track) -> tuple[Any, ...]:
    start = track.start_seconds or 0, track.first_frame or 0
    return *start, get_natural_sort_key(track.camera), get_natural_sort_key(track.track)
