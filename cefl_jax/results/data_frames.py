"""Loads a result directory as pandas data frames."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import numpy as np
import pandas as pd

from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.results.camera_info import CameraInfo, read_camera_info
from reid_core import log
from reid_core.errors import InputError, require
from reid_core.people_table import JUNK, match_camera_name
from reid_core.text import format_list

type StartTimes = Mapping[str, datetime | str]

_BOX_TYPES = {
    "camera": "str",
    "frame": "int64",
    "seconds": "float64",
    "track": "str",
    "person": "str",
    "x": "float64",
    "y": "float64",
    "w": "float64",
    "h": "float64",
    "confidence": "float64",
}
_TRACK_TYPES = {
    "camera": "str",
    "track": "str",
    "person": "str",
    "first_frame": "Int64",
    "last_frame": "Int64",
    "start_seconds": "float64",
    "end_seconds": "float64",
    "confidence": "float64",
}
_MOT_COLUMNS = ["frame", "track", "x", "y", "w", "h", "confidence"]


@dataclasses.dataclass(frozen=True)
class Results:
    """The tables of a result directory, with the user's corrections applied.

    Tracks that are marked as not a person, and forgotten people, are omitted. `person` is missing
    (NaN) where it is unknown. `seconds` count from the start of each camera's footage.

    Attributes:
        boxes: One row per box: `camera`, `frame`, `seconds`, `track`, `person`, `x`, `y`, `w`, `h`
            and `confidence`. For `cefl people`, these are the crops that have a frame and a box.
        tracks: One row per track: `camera`, `track`, `person`, `first_frame`, `last_frame`,
            `start_seconds`, `end_seconds` and `confidence`.
        people: One row per person: `person`, `track_count`, `camera_count`, and `track_seconds`,
            the total duration of their tracks.
        cameras: Each camera's frame size and timestamps, or None where they were not stored.
        start_times: The wall-clock start of each camera that has one, all in one time zone. If any
            does, `boxes` also has `time`, and `tracks` and `people` have `start_time` and
            `end_time`.
    """

    boxes: pd.DataFrame
    tracks: pd.DataFrame
    people: pd.DataFrame
    cameras: dict[str, CameraInfo | None]
    start_times: dict[str, datetime]


def load_results(
    directory: str | os.PathLike[str], start_times: StartTimes | None = None
) -> Results:
    """Reads the output of `cefl track` or `cefl people`.

    Args:
        directory: The result directory.
        start_times: The wall-clock time of a camera's first frame, by camera name. Each is a
            timezone-aware `datetime` or ISO 8601 text, and overrides the footage's own.

    Returns:
        The boxes, tracks and people, as data frames.
    """
    result = ResultDirectory(directory)
    all_tracks = result.read_tracks()
    tracks = [track for track in all_tracks if track.person != JUNK]
    is_from_footage = result.is_from_footage()
    if is_from_footage:
        cameras = {name: read_camera_info(result, name) for name in result.list_cameras()}
    else:
        cameras = dict.fromkeys(track.camera for track in all_tracks)
    starts = _resolve_start_times(cameras, start_times or {})

    track_table = _build_table((track._asdict() for track in tracks), _TRACK_TYPES)
    track_table["person"] = track_table.person.mask(track_table.person == "")
    if is_from_footage:
        boxes = pd.concat(_read_camera_boxes(result, *item, tracks) for item in cameras.items())
    else:
        boxes = _read_crop_boxes(result, tracks).dropna(subset=["frame", "x", "y", "w", "h"])
    boxes = boxes.merge(track_table[["camera", "track", "person"]], on=["camera", "track"])
    boxes = boxes.reindex(columns=list(_BOX_TYPES)).astype(_BOX_TYPES)

    aggregations = {
        "track_count": ("track", "size"),
        "camera_count": ("camera", "nunique"),
        "track_seconds": ("duration", lambda durations: durations.sum(skipna=False)),
    }
    if starts:
        boxes["time"] = convert_to_wall_clock(boxes, "seconds", starts)
        track_table["start_time"] = convert_to_wall_clock(track_table, "start_seconds", starts)
        track_table["end_time"] = convert_to_wall_clock(track_table, "end_seconds", starts)
        aggregations |= {"start_time": ("start_time", "min"), "end_time": ("end_time", "max")}
    durations = track_table.end_seconds - track_table.start_seconds
    people = (
        track_table.assign(duration=durations).groupby("person", sort=False).agg(**aggregations)
    )
    return Results(boxes, track_table, people.reset_index(), cameras, starts)


def convert_to_wall_clock(
    table: pd.DataFrame, column: str, start_times: Mapping[str, datetime]
) -> pd.Series:
    """Adds each row's camera start to its seconds in `column`. NaT where there is no start."""
    time_zone = next(iter(start_times.values())).tzinfo
    origins = table.camera.map({name: start.timestamp() for name, start in start_times.items()})
    milliseconds = ((origins.astype(float) + table[column]) * 1000).round()
    return pd.to_datetime(milliseconds, unit="ms", utc=True).dt.tz_convert(time_zone)


def _resolve_start_times(
    cameras: Mapping[str, CameraInfo | None], overrides: StartTimes
) -> dict[str, datetime]:
    """The first override sets the time zone. Without one, the first camera's footage does."""
    starts = {
        match_camera_name(name, cameras, "A start time"): _parse_start_time(name, value)
        for name, value in overrides.items()
    }
    require(
        len(starts) == len(overrides),
        f"start_times names one camera twice, in different spellings: {format_list(overrides)}.",
    )
    for name, info in cameras.items():
        if info and info.start_time:
            starts.setdefault(name, info.start_time)
    time_zone = next((start.tzinfo for start in starts.values()), None)
    return {name: start.astimezone(time_zone) for name, start in starts.items()}


def _parse_start_time(camera: str, value: datetime | str) -> datetime:
    message = (
        f"The start time of {camera} must be an ISO 8601 date and time with a UTC offset, such as "
        f"2027-01-10T09:00+01:00, got {value!r}."
    )
    try:
        start = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(message) from error
    require(isinstance(start, datetime) and start.tzinfo, message)
    return start


def _build_table(rows: Iterable[Mapping[str, object]], types: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(types)).astype(types)


def _read_crop_boxes(result: ResultDirectory, tracks: Sequence[Track]) -> pd.DataFrame:
    rows = [(crop.camera, crop.track, *crop.sighting) for crop in result.read_records(tracks)]
    return pd.DataFrame(rows, columns=["camera", "track", "frame", "seconds", "x", "y", "w", "h"])


def _read_camera_boxes(
    result: ResultDirectory, camera: str, info: CameraInfo | None, tracks: Sequence[Track]
) -> pd.DataFrame:
    boxes = pd.DataFrame(result.read_boxes(camera), columns=_MOT_COLUMNS)
    frames = boxes.frame.to_numpy(int)
    if info:
        seconds = info.seconds[frames - 1]
    else:
        seconds = _interpolate_seconds(result, [x for x in tracks if x.camera == camera], frames)
    return boxes.assign(camera=camera, seconds=seconds, track=boxes.track.astype(int).astype(str))


def _interpolate_seconds(
    result: ResultDirectory, tracks: Sequence[Track], frames: np.ndarray
) -> np.ndarray:
    """Version 0.2.0 stored the timestamps of crops and of track ends only."""
    if not tracks:
        return np.full(len(frames), np.nan)
    log.warn(
        f"{result.path} does not store every timestamp of {tracks[0].camera}, so times between its "
        "crops are interpolated. They are exact only at a constant frame rate."
    )
    points: list[tuple[float | None, float | None]] = []
    points += [(track.first_frame, track.start_seconds) for track in tracks]
    points += [(track.last_frame, track.end_seconds) for track in tracks]
    points += [(crop.sighting.frame, crop.sighting.seconds) for crop in result.read_records(tracks)]
    known_frames, known_seconds = np.unique(np.array(points, float), axis=0).T
    return np.asarray(np.interp(frames, known_frames, known_seconds))
