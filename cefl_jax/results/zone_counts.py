"""`cefl zones`: visits, dwell time and line crossings."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from cefl_jax.reports import zone_report
from cefl_jax.results import output_files, zone_events, zone_file
from cefl_jax.results.data_frames import Results, StartTimes, convert_to_wall_clock, load_results
from cefl_jax.results.zone_events import Trajectory
from cefl_jax.results.zone_file import CameraZones
from reid_core import files, html_pages
from reid_core.errors import require
from reid_core.workdir import REPORT_FILE

_MAX_GAP_SECONDS = 10.0  # Without a box. A longer absence ends a visit, and is not a crossing.
_TABLE_NAMES = ("zones", "lines", "visits", "crossings")
_OUTPUT_NAMES = (REPORT_FILE, *(f"{name}.csv" for name in _TABLE_NAMES))
_DEFAULT_SUBDIRECTORY = "zones"
_VISIT_COLUMNS = ["camera", "zone", "person", "identity", "start_seconds", "end_seconds"]
_CROSSING_COLUMNS = ["camera", "line", "person", "identity", "seconds", "direction"]


@dataclasses.dataclass(frozen=True)
class ZoneCounts:
    """The tables of `count_zones`. A track of an unknown person counts as one person.

    Attributes:
        zones: One row per zone: `camera`, `zone`, `visits`, `people`, `total_seconds` and
            `median_seconds` of dwell time.
        lines: One row per line and direction: `camera`, `line`, `direction`, `crossings`, `people`.
        visits: One row per visit: `camera`, `zone`, `person`, `start_seconds`, `end_seconds` and
            `dwell_seconds`; with start times, also `start_time` and `end_time`.
        crossings: One row per crossing: `camera`, `line`, `person`, `seconds` and `direction`;
            with start times, also `time`.
    """

    zones: pd.DataFrame
    lines: pd.DataFrame
    visits: pd.DataFrame
    crossings: pd.DataFrame


def count_zones(
    directory: str | os.PathLike[str],
    zones: str | os.PathLike[str] = "",
    out: str | os.PathLike[str] = "",
    *,
    start_times: StartTimes | None = None,
    force: bool = False,
) -> ZoneCounts:
    """Counts visits to polygons and crossings of lines, by each person's foot point.

    Args:
        directory: The result directory.
        zones: The zones file. By default, `zones.json` in `directory`.
        out: Receives a CSV file for each table, and `report.html` with charts and heat maps.
            By default, `zones/` in `directory`.
        start_times: As for `load_results`.
        force: Whether to replace files in `out` that this function did not write.

    Returns:
        The summary tables and the individual events.
    """
    results = load_results(directory, start_times)
    shapes = zone_file.read_zones(zones or files.make_absolute(directory) / zone_file.ZONES_FILE)
    return write_zone_counts(directory, results, shapes, out, force)


def check_default_output(directory: str | os.PathLike[str]) -> None:
    """Raises `InputError` if counts in the result `directory` would replace a user's file."""
    path = get_output_path(directory, "")
    require(not path.is_file(), f"Zone counts are written to {path}, which is a file. Move it.")
    is_owned = _is_zone_output(path)
    for name in _OUTPUT_NAMES:
        files.check_replaceable(path / name, is_owned)


def write_zone_counts(
    directory: str | os.PathLike[str],
    results: Results,
    shapes: Mapping[str, CameraZones],
    out: str | os.PathLike[str] = "",
    force: bool = False,
) -> ZoneCounts:
    """Like `count_zones`, for the loaded `results` of `directory` and parsed `shapes` by camera."""
    frame_sizes = {
        name: (info.width, info.height) if info else None for name, info in results.cameras.items()
    }
    shapes = zone_file.match_zones_to_cameras(shapes, frame_sizes)
    require(
        results.boxes.seconds.notna().all() and (len(results.boxes) or not len(results.tracks)),
        f"Zones need boxes with times, which {directory} lacks. Use `cefl track`, or give "
        "`cefl people` a manifest with the columns frame, seconds, x, y, w and h.",
    )
    output_path = get_output_path(directory, out)
    output_files.prepare_output_directory(
        directory, output_path, _OUTPUT_NAMES, force or _is_zone_output(output_path)
    )
    points = {camera: _compute_foot_points(results, camera, x) for camera, x in shapes.items()}
    counts = _count_events(points, shapes, results)
    plots = [
        zone_report.CameraPlot(camera, frame_sizes[camera], points[camera], x.zones, x.lines)
        for camera, x in shapes.items()
    ]
    summaries = {
        "Zones": output_files.list_table_rows(counts.zones),
        "Lines": output_files.list_table_rows(counts.lines),
    }
    page = zone_report.render_zone_report(
        plots, summaries, counts.visits, counts.crossings, results.start_times
    )
    files.write_bytes(output_path / REPORT_FILE, page)
    for name in _TABLE_NAMES:
        output_files.write_csv(output_path / f"{name}.csv", getattr(counts, name))
    return counts


def get_output_path(directory: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Returns where `count_zones` writes, given its arguments."""
    return files.make_absolute(out or files.make_absolute(directory) / _DEFAULT_SUBDIRECTORY)


def _is_zone_output(path: Path) -> bool:
    report_path = path / REPORT_FILE
    return (
        html_pages.is_generated_page(report_path)
        and f"<title>{zone_report.TITLE}</title>".encode() in report_path.read_bytes()
    )


def _compute_foot_points(results: Results, camera: str, shapes: CameraZones) -> pd.DataFrame:
    """Returns one row per identity and frame, in time order, without ignored boxes."""
    boxes = results.boxes[results.boxes.camera == camera]
    if shapes.ignored_regions:
        boxes = boxes[~shapes.find_ignored_boxes(boxes[["x", "y", "w", "h"]].to_numpy())]
    info = results.cameras[camera]
    width, height = (info.width, info.height) if info else (np.inf, np.inf)
    points = boxes.assign(
        identity=("person " + boxes.person).fillna("track " + boxes.track),
        x=(boxes.x + boxes.w / 2).clip(0, width),
        y=(boxes.y + boxes.h).clip(0, height),
    )
    return points.sort_values("frame", kind="stable").drop_duplicates(["identity", "frame"])


def _iterate_trajectories(points: pd.DataFrame) -> Iterator[tuple[object, str, Trajectory]]:
    """Yields the person, the identity key and the trajectory of each uninterrupted appearance."""
    values = points[["seconds", "x", "y", "h"]].to_numpy()
    people = points.person.to_numpy()
    for identity, rows in points.groupby("identity", sort=False).indices.items():
        gaps = np.flatnonzero(np.diff(values[rows, 0]) > _MAX_GAP_SECONDS) + 1
        for part in np.split(values[rows], gaps):
            yield people[rows[0]], identity, Trajectory(part[:, 0], part[:, 1:3], part[:, 3])


def _count_events(
    points: Mapping[str, pd.DataFrame], shapes: Mapping[str, CameraZones], results: Results
) -> ZoneCounts:
    visit_rows = []
    crossing_rows = []
    for camera, (zones, lines, _) in shapes.items():
        for person, identity, trajectory in _iterate_trajectories(points[camera]):
            for name, zone in zones.items():
                events = zone_events.find_visits(trajectory, zone)
                visit_rows += [(camera, name, person, identity, *event) for event in events]
            for name, line in lines.items():
                crossed = zone_events.find_crossings(trajectory, line)
                crossing_rows += [(camera, name, person, identity, *event) for event in crossed]
    visits = pd.DataFrame(visit_rows, columns=_VISIT_COLUMNS)
    visits = visits.astype({"start_seconds": float, "end_seconds": float})
    visits = visits.sort_values(["camera", "start_seconds"], ignore_index=True)
    visits["dwell_seconds"] = visits.end_seconds - visits.start_seconds
    crossings = pd.DataFrame(crossing_rows, columns=_CROSSING_COLUMNS).astype({"seconds": float})
    crossings = crossings.sort_values(["camera", "seconds"], ignore_index=True)
    if starts := results.start_times:
        visits["start_time"] = convert_to_wall_clock(visits, "start_seconds", starts)
        visits["end_time"] = convert_to_wall_clock(visits, "end_seconds", starts)
        crossings["time"] = convert_to_wall_clock(crossings, "seconds", starts)
    return ZoneCounts(
        zones=_summarise_visits(visits, shapes),
        lines=_summarise_crossings(crossings, shapes),
        visits=visits.drop(columns="identity"),
        crossings=crossings.drop(columns="identity"),
    )


def _summarise_visits(visits: pd.DataFrame, shapes: Mapping[str, CameraZones]) -> pd.DataFrame:
    rows = []
    for camera, camera_shapes in shapes.items():
        for name in camera_shapes.zones:
            events = visits[(visits.camera == camera) & (visits.zone == name)]
            dwell = events.dwell_seconds
            counts = len(events), events.identity.nunique()
            rows.append((camera, name, *counts, dwell.sum(), dwell.median()))
    columns = ["camera", "zone", "visits", "people", "total_seconds", "median_seconds"]
    return pd.DataFrame(rows, columns=columns)


def _summarise_crossings(
    crossings: pd.DataFrame, shapes: Mapping[str, CameraZones]
) -> pd.DataFrame:
    rows = []
    for camera, camera_shapes in shapes.items():
        for name, line in camera_shapes.lines.items():
            line_events = crossings[(crossings.camera == camera) & (crossings.line == name)]
            for direction in zone_events.list_directions(line):
                events = line_events[line_events.direction == direction]
                rows.append((camera, name, direction, len(events), events.identity.nunique()))
    return pd.DataFrame(rows, columns=["camera", "line", "direction", "crossings", "people"])
