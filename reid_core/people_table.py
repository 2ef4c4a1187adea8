"""Reads the person of each track from a result directory of `cefl track` or `cefl people`."""

import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from reid_core import csv_reader, log
from reid_core.csv_reader import Columns, Row
from reid_core.errors import InputError, require
from reid_core.text import fold_name, format_list

PEOPLE_FILE = "people.csv"
"""The table that users edit."""
UNCORRECTED_FILE = "uncorrected.csv"
"""The same table as the model wrote it."""
JUNK = "-1"
"""The person label of a false-positive track."""
SPAN_COLUMNS = ("first_frame", "last_frame", "start_seconds", "end_seconds")
TRACK_COLUMNS = {"camera": csv_reader.CAMERA_HEADER, "track": csv_reader.TRACK_HEADER}
TABLE_COLUMNS = Columns(
    {
        "person": csv_reader.PERSON_HEADER,
        **TRACK_COLUMNS,
        **{name: name.replace("_", "") for name in SPAN_COLUMNS},
        "confidence": "confidence",
    },
    required=["person", *TRACK_COLUMNS],
    extras=(*SPAN_COLUMNS, "confidence"),
)
_UNKNOWN_LABELS = ("?", "unknown")
_NUMBERED_CAMERA = re.compile(r"(?:c|cam|camera)?[ _-]?(?<!^-)0*(\d+)(?:\.0+)?")
_WALK_STEM = re.compile(r"(.*)_track(-?\d+)_frame\d+", re.DOTALL)

TrackKey = tuple[str, str]
"""A track's normalised camera name and track name."""


def get_camera_key(name: object) -> str:
    """Returns a key that is equal for all spellings of a camera's name.

    >>> {get_camera_key(name) for name in (1, "c1", "Cam01", "camera 1")}
    {'1'}
    """
    normalised = unicodedata.normalize("NFKC", str(name)).strip().casefold()
    return number[1] if (number := _NUMBERED_CAMERA.fullmatch(normalised)) else normalised


def match_camera_name(name: str, cameras: Iterable[str], source: str) -> str:
    """Returns the one of `cameras` that `name` spells. `source` names the input, for the error."""
    camera_by_key = {get_camera_key(camera): camera for camera in cameras}
    require(
        get_camera_key(name) in camera_by_key,
        f"{source} names the camera {name!r}, but the cameras are "
        f"{format_list(camera_by_key.values())}.",
    )
    return camera_by_key[get_camera_key(name)]


def get_track_key(camera: str, track: object) -> TrackKey:
    """Returns the key that identifies a track within its result directory."""
    name = str(track).strip()
    return get_camera_key(camera), csv_reader.normalise_label(name, "track") or name


def parse_person_name(cell: str) -> str:
    """Returns the person in `cell` with normalised whitespace and Unicode, or "" if unknown."""
    name = csv_reader.normalise_label(
        " ".join(cell.split()).replace("\N{MINUS SIGN}", "-"), "person"
    )
    return "" if fold_name(name) in _UNKNOWN_LABELS else name


def parse_walk_name(stem: str) -> TrackKey | None:
    """Returns the track of a walk named `CAMERA_trackN_frameN`, or None for any other `stem`."""
    match = _WALK_STEM.fullmatch(stem)
    return get_track_key(urllib.parse.unquote(match[1]), match[2]) if match else None


def match_rows(
    path: Path,
    keys: Collection[TrackKey],
    is_deleted: Callable[[TrackKey], bool] = lambda key: False,
) -> Iterator[tuple[TrackKey, Row]]:
    """Yields each row of a `people.csv` with the key of its track.

    Args:
        path: The table.
        keys: The tracks of the result directory.
        is_deleted: Whether a key that is not in `keys` is a deleted track. The row of any other
            unknown track raises `InputError`.
    """
    keys_by_unpadded: dict[TrackKey, list[TrackKey]] = {}  # A spreadsheet saves track 007 as 7.
    for key in keys:
        keys_by_unpadded.setdefault((key[0], re.sub(r"^0+(?=\d+$)", "", key[1])), []).append(key)
    for row in csv_reader.read_rows(path, TABLE_COLUMNS):
        camera, track = row.cells["camera"], row.cells["track"]
        key = get_track_key(camera, track)
        matches = [key] if key in keys or is_deleted(key) else keys_by_unpadded.get(key, [])
        if len(matches) != 1:
            raise InputError(
                f"{path}, line {row.lines[0]}: there is no track {track!r} in the camera "
                f"{camera!r}. Change only the person column.",
                "If a spreadsheet made that cell a date or a number, open the file as text. "
                f"{UNCORRECTED_FILE} has the table as it was written.",
            )
        yield matches[0], row


def assign_people(
    path: Path, rows: Iterable[tuple[TrackKey, Row]], tracks: Sequence[tuple[str, str]]
) -> list[str]:
    """Returns the person that a `people.csv` gives each track.

    Args:
        path: The table, for messages.
        rows: Its rows, each with the key of its track.
        tracks: The camera and name of each track.

    Returns:
        The person of each of `tracks`, in the first spelling. It is "" if unknown.
    """
    people: dict[TrackKey, str] = {}
    spellings: dict[str, str] = {}
    for key, (lines, cells) in rows:
        name = parse_person_name(cells["person"])
        name = spellings.setdefault(fold_name(name), name)
        if people.setdefault(key, name) != name:
            raise InputError(
                f"{path}, line {lines[0]}: track {cells['track']} is listed again, "
                f"as {name!r} and as {people[key]!r}. Keep one of the rows."
            )
    if missing_tracks := [
        " ".join(track).strip() for track in tracks if get_track_key(*track) not in people
    ]:
        log.warn(
            f"{path} has no row for these tracks, so they are unknown: "
            f"{format_list(missing_tracks)}."
        )
    return [people.get(get_track_key(*track), "") for track in tracks]
