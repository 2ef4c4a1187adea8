"""The report of a result directory: thumbnails and a timeline for each person."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cefl_jax.data.crop_identity import CropChecksums
from cefl_jax.data.records import JUNK, Crops
from cefl_jax.data.result_directory import Track
from cefl_jax.linking.calibration import CameraCalibration
from cefl_jax.reports.camera_graph import build_camera_graph
from cefl_jax.reports.rendering import Cell, render_template, sample_evenly
from cefl_jax.reports.thumbnail_source import ThumbnailSource
from reid_core import files, log
from reid_core.html_pages import is_generated_page
from reid_core.text import format_count, format_duration, format_list, get_natural_sort_key
from reid_core.workdir import REPORT_FILE

_PAGES_DIRECTORY = "report"  # Holds the pages after the first.
_THUMBNAILS_PER_PERSON = 12  # More if they have more tracks: a false merge shows only in its track.
_MAX_THUMBNAILS_PER_PERSON = 120
_THUMBNAILS_PER_PAGE = 1500
_MIN_PERSON_COST = 5  # In thumbnails, towards the page's limit.
_SPECIAL_TITLES = {"": "Unknown", JUNK: "Not people"}  # For values of `person` that are no person.

_Span = tuple[float, float]
"""A start and an end, in seconds or frames."""


class _Person(NamedTuple):
    name: str
    tracks: list[Track]
    crop_indices: list[int]
    """The crops to show."""


class _TimelineBar(NamedTuple):
    left_percent: float
    width_percent: float
    tooltip: str


class _PersonSection(NamedTuple):
    """The variables of one section of `people.html`."""

    title: str
    summary: str
    cells: list[Cell]
    bars_by_camera: dict[str, list[_TimelineBar]]
    axis_labels: list[str]


class _TimeAxis(NamedTuple):
    """The axis that all timelines share."""

    is_in_seconds: bool
    """Otherwise it is in frames."""
    start: float
    end: float

    def format_time(self, time: float) -> str:
        return format_duration(time) if self.is_in_seconds else f"frame {time:,.0f}"

    def to_percent(self, time: float) -> float:
        return round(100 * (time - self.start) / ((self.end - self.start) or 1), 2)


def write_report(
    directory: Path,
    tracks: Sequence[Track],
    crops: Crops,
    checksums: Mapping[str, CropChecksums],
    metrics: Mapping[str, Any],
    calibration: CameraCalibration,
) -> None:
    """Writes `report.html`, and further pages if one would be too large for a browser.

    Args:
        directory: The result directory.
        tracks: With their current people.
        crops: The crops of those tracks.
        checksums: By path. A crop whose file is missing or differs keeps its previous thumbnail.
        metrics: The contents of `metrics.json`.
        calibration: The camera graph, whose common clock the timelines use.
    """
    tracks = [_shift_to_common_clock(track, calibration) for track in tracks]
    previous_pages = find_pages(directory)
    thumbnails = ThumbnailSource(crops, checksums, previous_pages)
    people_by_page = {
        REPORT_FILE if number == 1 else f"{_PAGES_DIRECTORY}/{number}.html": people
        for number, people in enumerate(_split_pages(_group_people(tracks, crops, thumbnails)), 1)
    }
    for name in people_by_page:
        files.check_replaceable(directory / name, directory / name in previous_pages)
    if missing_paths := thumbnails.list_missing_paths():
        log.warn(
            f"These crops have moved or changed: {format_list(missing_paths, 3)}. The report "
            "keeps its existing thumbnails, and gets no new ones."
        )
    axis = _make_time_axis(tracks)
    links = {name: _format_page_label(people) for name, people in people_by_page.items()}
    cameras = _count_by_camera(tracks, metrics.get("cameras", ()))
    for name, people in log.track_progress(
        people_by_page.items(), len(links), "Rendering the report"
    ):
        content = render_template(
            "people.html",
            people=[_build_section(person, crops, thumbnails, axis) for person in people],
            current_page=name,
            metrics=metrics,
            links=links,
            cameras=cameras,
            graph=build_camera_graph(calibration),
        )
        files.write_bytes(directory / name, content)
    for path in set(previous_pages) - {directory / name for name in people_by_page}:
        path.unlink()
    files.delete_partial_files(directory / _PAGES_DIRECTORY)


def find_pages(directory: Path) -> list[Path]:
    """Returns the report pages that were generated in a result `directory`."""
    paths = (directory / _PAGES_DIRECTORY).glob("*.html")
    later_pages = [path for path in paths if path.stem.isdecimal()]
    return [path for path in (directory / REPORT_FILE, *later_pages) if is_generated_page(path)]


def _shift_to_common_clock(track: Track, calibration: CameraCalibration) -> Track:
    """Shifts the seconds or, if the calibration is in frames, the frames."""
    # A camera that occurs in several source directories has its track's prefix in the graph.
    directory = track.track.rpartition("/")[0]
    clocks = calibration.clocks
    clock = clocks.get(f"{directory}/{track.camera}") or clocks.get(track.camera)
    is_in_seconds = calibration.time_unit == "seconds"
    if not clock or not (span := _get_span(track, is_in_seconds)):
        return track
    start, end = (time + clock.offset for time in span)
    if is_in_seconds:
        return track._replace(start_seconds=start, end_seconds=end)
    return track._replace(first_frame=round(start), last_frame=round(end))


def _group_people(
    tracks: Sequence[Track], crops: Crops, thumbnails: ThumbnailSource
) -> Iterator[_Person]:
    indices_by_track: dict[tuple[str, str], list[int]] = {}
    for index, key in enumerate(zip(crops.cameras.tolist(), crops.tracks.tolist(), strict=True)):
        indices_by_track.setdefault(key, []).append(index)

    def get_sort_key(track: Track) -> tuple[Any, ...]:
        start = track.start_seconds or 0, track.first_frame or 0
        return (
            track.person in _SPECIAL_TITLES,
            get_natural_sort_key(track.person),
            track.person,
            start,
        )

    def select_crops(track: Track, count: int) -> list[int]:
        indices = indices_by_track.get((track.camera, track.track), [])
        selected = sample_evenly(indices, count)
        if all(map(thumbnails.is_available, selected)):
            return selected
        return sample_evenly(list(filter(thumbnails.is_available, indices)), count)

    sorted_tracks = sorted(tracks, key=get_sort_key)
    for name, group in itertools.groupby(sorted_tracks, lambda track: track.person):
        person_tracks = list(group)
        count = max(1, _THUMBNAILS_PER_PERSON // len(person_tracks))
        indices = [index for track in person_tracks for index in select_crops(track, count)]
        yield _Person(name, person_tracks, sample_evenly(indices, _MAX_THUMBNAILS_PER_PERSON))


def _split_pages(people: Iterable[_Person]) -> Iterator[list[_Person]]:
    page_people: list[_Person] = []
    cost = 0
    for person in people:
        if cost >= _THUMBNAILS_PER_PAGE:
            yield page_people
            page_people = []
            cost = 0
        page_people.append(person)
        cost += max(len(person.crop_indices), _MIN_PERSON_COST)
    yield page_people


def _format_page_label(people: list[_Person]) -> str:
    names = (_SPECIAL_TITLES.get(person.name, person.name) for person in people[:1] + people[-1:])
    return " to ".join(dict.fromkeys(names))


def _get_span(track: Track, is_in_seconds: bool) -> _Span | None:
    start = track.start_seconds if is_in_seconds else track.first_frame
    end = track.end_seconds if is_in_seconds else track.last_frame
    return None if start is None or end is None else (start, end)


def _make_time_axis(tracks: Sequence[Track]) -> _TimeAxis | None:
    """Uses seconds, unless more tracks have frames."""
    second_spans = [span for track in tracks if (span := _get_span(track, is_in_seconds=True))]
    frame_spans = [span for track in tracks if (span := _get_span(track, is_in_seconds=False))]
    is_in_seconds = len(second_spans) >= len(frame_spans)
    spans = second_spans if is_in_seconds else frame_spans
    return _TimeAxis(is_in_seconds, np.min(spans), np.max(spans)) if spans else None


def _count_by_camera(tracks: Sequence[Track], cameras: Iterable[str]) -> list[tuple[str, int, int]]:
    """Returns each camera's name, person count and track count, even if those are 0."""
    people_by_camera: dict[str, list[str]] = {camera: [] for camera in cameras}
    for track in tracks:
        people_by_camera.setdefault(track.camera, []).append(track.person)
    rows = [
        (camera, len(set(people) - _SPECIAL_TITLES.keys()), len(people))
        for camera, people in people_by_camera.items()
    ]
    return sorted(rows, key=lambda row: get_natural_sort_key(row[0]))


def _build_section(
    person: _Person, crops: Crops, thumbnails: ThumbnailSource, axis: _TimeAxis | None
) -> _PersonSection:
    title = f"Person {person.name}" if person.name.isdecimal() else person.name
    cameras = sorted({track.camera for track in person.tracks}, key=get_natural_sort_key)
    summary = format_count(len(person.tracks), "track")
    if any(cameras):
        summary += f" in {format_count(len(cameras), 'camera')}"
    if len(person.tracks) > _MAX_THUMBNAILS_PER_PERSON:
        summary += f"; {len(person.crop_indices)} of them are pictured"
    bars_by_camera = {}
    axis_labels = []
    if axis:
        axis_labels = [axis.format_time(axis.start), axis.format_time(axis.end)]
        spans = {
            track: span for track in person.tracks if (span := _get_span(track, axis.is_in_seconds))
        }
        if spans:
            times = [time for span in spans.values() for time in span]
            summary += f", from {axis.format_time(min(times))} to {axis.format_time(max(times))}"
            bars_by_camera = _build_timeline(spans, cameras, axis)
    cells = [_build_cell(crops, index, thumbnails) for index in person.crop_indices]
    title = _SPECIAL_TITLES.get(person.name, title)
    return _PersonSection(title, summary, cells, bars_by_camera, axis_labels)


def _build_cell(crops: Crops, index: int, thumbnails: ThumbnailSource) -> Cell:
    seconds = np.nan if crops.sightings is None else crops.sightings[index, 1]
    time = "" if np.isnan(seconds) else format_duration(seconds)
    caption = "\n".join(filter(None, [crops.cameras[index], f"track {crops.tracks[index]}", time]))
    return Cell(thumbnails.get_thumbnail(index), caption, "", crops.paths[index])


def _build_timeline(
    spans: Mapping[Track, _Span], cameras: list[str], axis: _TimeAxis
) -> dict[str, list[_TimelineBar]]:
    bars: dict[str, list[_TimelineBar]] = {camera: [] for camera in cameras}
    for track, (start, end) in spans.items():
        left = axis.to_percent(start)
        width = round(axis.to_percent(end) - left, 2)
        tooltip = f"track {track.track}: {axis.format_time(start)} to {axis.format_time(end)}"
        if track.confidence is not None:
            tooltip += f", confidence {track.confidence:.2f}"
        bars[track.camera].append(_TimelineBar(left, width, tooltip))
    return bars
