"""The paths and tables of a result directory, which `cefl track` and `cefl people` write.

Users edit `people.csv`, of which only the `person` column is trusted. The other fields of a track
come from `uncorrected.csv`, so a spreadsheet's reformatting of numbers and times has no effect.
The format is described in docs/reference/formats.md.
"""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cefl_jax.data import crop_columns
from cefl_jax.data.crop_identity import CHECKSUM_COLUMN, CropChecksums, read_checksums
from cefl_jax.data.records import LOCATION_COLUMNS, Crops, Record
from cefl_jax.data.tombstones import TOMBSTONES_FILE, Tombstones, strip_leading_zeros
from cefl_jax.data.walk_ledger import WalkLedger
from reid_core import csv_reader, files, log, people_table, table_output
from reid_core.csv_reader import Columns, Row
from reid_core.errors import InputError, require
from reid_core.people_table import (
    PEOPLE_FILE,
    TABLE_COLUMNS,
    TRACK_COLUMNS,
    UNCORRECTED_FILE,
    TrackKey,
    get_track_key,
)
from reid_core.workdir import CONFIG_FILE, RUN_FILE, Workdir

FORMAT_VERSION = 2  # The version of the directory's format.
FORMAT_KEY = "people_format"  # Stores the version in `run.json`.
CROPS_FILE = "crops.csv"
RENDERED_VIDEO_COMMENT = "Drawn by cefl track"
"""The MP4 comment that distinguishes a rendered video from the user's own footage."""

_TASKS = ("track", "people")  # The values of `task` in a result directory's `config.json`.
_MP4_TRAILER_BYTES = 4096  # An MP4's comment is within this distance of its end.
_BOX_COLUMN_COUNT = 7  # The leading MOTChallenge columns: frame, track, x, y, w, h, confidence.
_SECONDS_DECIMALS = 3
_PIXEL_DECIMALS = 1
_CONFIDENCE_DECIMALS = 2

# Stored headers, which are independent of the field names in the code.
_TRACKS_HEADER = (
    "person",
    "camera",
    "track",
    "first_frame",
    "last_frame",
    "start_seconds",
    "end_seconds",
    "confidence",
)
_CROPS_HEADER = ("path", "camera", "track", *LOCATION_COLUMNS, CHECKSUM_COLUMN, "sha256")
_CROPS_COLUMNS = Columns(
    {**crop_columns.CROP_COLUMNS.headers, CHECKSUM_COLUMN: CHECKSUM_COLUMN, "sha256": "sha256"},
    required=["path", *TRACK_COLUMNS],
    extras=crop_columns.CROP_COLUMNS.extras,
)


class Track(NamedTuple):
    """A row of `people.csv`: one track in one camera. An unknown frame or time is None."""

    camera: str
    track: str
    first_frame: int | None = None
    last_frame: int | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    person: str = ""
    """A global ID or a name; empty if unknown, and `-1` if the track is not a person."""
    confidence: float | None = None
    """The tracker's confidence that the track is a person, from 0 to 1."""

    @property
    def key(self) -> TrackKey:
        """Identifies the track in its directory, under any spelling of the camera's name."""
        return get_track_key(self.camera, self.track)


class StoredCrop(NamedTuple):
    """A row of `crops.csv`."""

    record: Record
    """Has an absolute path, and no identity."""
    checksums: CropChecksums
    """Computed when the file was first read."""


def is_result_directory(path: Path) -> bool:
    """Returns whether `cefl track` or `cefl people` created `path`, whether or not it finished."""
    try:
        config = files.read_json(path / CONFIG_FILE)
    except (OSError, InputError):
        return False
    return isinstance(config, dict) and config.get("task") in _TASKS


def resolve_table_to_directory(source: Path) -> Path:
    """Maps a result directory's `people.csv` or `crops.csv` to it, and any other path to itself."""
    is_table = source.name in (PEOPLE_FILE, CROPS_FILE) and is_result_directory(source.parent)
    return source.parent if is_table else source


class ResultDirectory:
    """Locates the files of a result directory, and reads and writes its tables.

    Readers of tracks and records omit deleted people. Writers expect the caller to hold the lock.

    Args:
        path: The directory, which need not exist yet.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.make_absolute(path)
        self.work_directory = self.path / ".work"
        """Intermediate results, which are deleted when the run finishes."""
        self.adaptation_directory = self.path / "site"
        """The `adapt` run that `--minutes` starts."""
        self.walks_directory = self.path / "walks"
        """The silhouette sequences that `--silhouettes` writes."""
        self.deletion_journal_path = self.path / ".forgetting.json"
        """The remaining work of an unfinished `cefl forget`."""

    # State and locking.

    def read_config(self) -> dict[str, Any]:
        """Returns the settings of the finished run that created the directory."""
        self._check_finished()
        return dict(files.read_json(self.path / CONFIG_FILE))

    def is_from_footage(self) -> bool:
        """Returns whether `cefl track` created the directory, which then owns its crop files."""
        return bool(self.read_config()["task"] == "track")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the finished directory against other commands, for the duration of the context."""
        with Workdir(self.path, self.read_config()).acquire_lock():
            yield

    def has_tables(self) -> bool:
        """Returns whether tracking and linking are complete, so that they must not run again.

        Running them again could renumber the tracks and restore deleted people.
        """
        is_complete = (self.path / UNCORRECTED_FILE).exists()
        require(
            is_complete or not (self.path / TOMBSTONES_FILE).exists(),
            f"{self.path / UNCORRECTED_FILE} is missing, and rebuilding it would restore people "
            "who were forgotten. Restore the file, or choose another output directory.",
        )
        if is_complete:
            self._check_finished()
        return is_complete

    def check_work_directory(self) -> None:
        """Raises `InputError` if `.work` exists before the run does, since the run deletes it."""
        files.check_replaceable(self.work_directory, is_result_directory(self.path))

    def check_table_paths(self) -> None:
        """Raises `InputError` if the user's own file is where an unfinished run writes a table."""
        files.check_replaceable(self.path / PEOPLE_FILE, is_own_file=False)
        # The version is recorded just before the tables are written.
        has_started_writing = FORMAT_KEY in files.read_json(self.path / RUN_FILE)
        files.check_replaceable(self.path / CROPS_FILE, has_started_writing)

    def warn_if_deletion_unfinished(self) -> None:
        """Logs a warning if a `cefl forget` was interrupted."""
        if self.deletion_journal_path.exists():
            log.warn(f"`cefl forget` did not finish in {self.path}. Run it again.")

    def upgrade_format(self) -> None:
        """Migrates the directory to the current format. It is idempotent."""
        metadata = files.read_json(self.path / RUN_FILE)
        if metadata.get(FORMAT_KEY, 1) == FORMAT_VERSION:
            return
        self.write_stored_crops(
            StoredCrop(record, checksums if checksums.sha256 else read_checksums(record.path))
            for record, checksums in self.read_stored_crops()
        )
        if self.is_from_footage():
            ledger = WalkLedger(self.walks_directory)
            for path in self.walks_directory.glob("*/*.zip"):
                if people_table.parse_walk_name(path.stem):
                    ledger.record_content(path.read_bytes())
        if (self.path / TOMBSTONES_FILE).exists():
            self.read_tombstones().write(self.path / TOMBSTONES_FILE)
        files.write_json(self.path / RUN_FILE, metadata | {FORMAT_KEY: FORMAT_VERSION})

    # The outputs of `cefl track`.

    def list_cameras(self) -> list[str]:
        """Returns the names of the cameras that `cefl track` was given."""
        return list(files.read_json(self.path / RUN_FILE)["inputs"]["cameras"])

    def get_crop_path(self, camera: str, track: object, frame: int) -> Path:
        """Returns the path of a `track`'s crop from the given `frame` of the `camera`."""
        return self.path / "crops" / camera / str(track) / f"{frame}.jpg"

    def get_boxes_path(self, camera: str) -> Path:
        """Returns the path of the `camera`'s boxes, in MOTChallenge format."""
        return self.path / "tracks" / f"{camera}.txt"

    def get_video_path(self, camera: str) -> Path:
        """Returns the path of the `camera`'s rendered video."""
        return self.path / "videos" / f"{camera}.mp4"

    def has_rendered_video(self, camera: str) -> bool:
        """Returns whether a video that `cefl track` rendered is at the `camera`'s video path."""
        path = self.get_video_path(camera)
        if not path.is_file():
            return False
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MP4_TRAILER_BYTES))
            return RENDERED_VIDEO_COMMENT.encode() in file.read()

    def iter_walk_files(self) -> Iterator[tuple[Path, TrackKey]]:
        """Yields the path and the track of each walk that `cefl track` wrote."""
        ledger = WalkLedger(self.walks_directory)
        for path in self.walks_directory.glob("*/*.zip"):
            key = people_table.parse_walk_name(path.stem)
            if key and ledger.contains_file(path):
                yield path, key

    def read_boxes(self, camera: str) -> np.ndarray:
        """Returns the `camera`'s boxes as `(n, 7)` rows of frame, track, x, y, w, h, confidence."""
        path = self.get_boxes_path(camera)
        lines = path.read_bytes().split()
        if not lines:
            return np.empty((0, _BOX_COLUMN_COUNT))
        try:
            return np.loadtxt(lines, delimiter=",", usecols=range(_BOX_COLUMN_COUNT), ndmin=2)
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error

    # Reading the tables.

    def read_uncorrected_tracks(self) -> list[Track]:
        """Returns the tracks, each with the person that the model predicted."""
        self._check_finished()
        tombstones = self.read_tombstones()
        rows = csv_reader.read_rows(self.path / UNCORRECTED_FILE, TABLE_COLUMNS)
        try:
            tracks = list(map(_parse_track, rows))
        except (KeyError, ValueError) as error:
            raise InputError(f"{self.path / UNCORRECTED_FILE} is damaged: {error}") from error
        return [track for track in tracks if not tombstones.contains("track", *track.key)]

    def read_tracks(self) -> list[Track]:
        """Returns the tracks, each with its current person in `people.csv`.

        Saving an old copy of that table restores rows of deleted tracks. This removes them again.
        """
        tracks = self.read_uncorrected_tracks()
        path = self.path / PEOPLE_FILE
        if not path.exists():
            return tracks
        keys = {track.key for track in tracks}
        unpadded_keys = set(map(strip_leading_zeros, keys))
        tombstones = self.read_tombstones()

        def is_deleted(key: TrackKey) -> bool:
            return tombstones.contains("track", *key) or (
                key not in unpadded_keys and tombstones.contains("unpadded_track", *key)
            )

        rows = list(people_table.match_rows(path, keys, is_deleted))
        self._delete_people_rows([row for key, row in rows if key not in keys])
        remaining_rows = [(key, row) for key, row in rows if key in keys]
        track_names = [(track.camera, track.track) for track in tracks]
        people = people_table.assign_people(path, remaining_rows, track_names)
        return [track._replace(person=person) for track, person in zip(tracks, people, strict=True)]

    def is_corrected(self) -> bool:
        """Returns whether `people.csv` differs from the model's prediction."""
        return self.read_tracks() != self.read_uncorrected_tracks()

    def read_records(self, tracks: Iterable[Track] | None = None) -> list[Record]:
        """Returns the crops of the `tracks` (default: all), with their people as identities."""
        track_by_key = {
            track.key: track for track in (self.read_tracks() if tracks is None else tracks)
        }
        tombstones = self.read_tombstones()
        return [
            crop.record._replace(camera=track.camera, identity=track.person, track=track.track)
            for crop in self.read_stored_crops()
            if (track := track_by_key.get(get_track_key(crop.record.camera, crop.record.track)))
            and not self.is_deleted_crop(crop, tombstones)
        ]

    def read_stored_crops(self) -> list[StoredCrop]:
        """Returns every row of `crops.csv`. Rows of format 1 have empty checksums."""
        path = self.path / CROPS_FILE
        rows = csv_reader.read_rows(path, _CROPS_COLUMNS)
        crops = []
        for (_, cells), location in crop_columns.parse_crop_locations(path, rows):
            image_path = os.path.normpath(os.path.join(self.path, cells["path"]))  # noqa: PTH118
            record = Record(image_path, cells["camera"], "", cells["track"], location)
            checksums = CropChecksums(cells.get(CHECKSUM_COLUMN, ""), cells.get("sha256", ""))
            crops.append(StoredCrop(record, checksums))
        return crops

    def read_tombstones(self) -> Tombstones:
        """Returns the record of what `cefl forget` deleted, which nothing may restore."""
        return Tombstones.read(self.path / TOMBSTONES_FILE)

    def is_deleted_crop(self, crop: StoredCrop, tombstones: Tombstones) -> bool:
        """Returns whether the `crop`'s track is deleted, or the crop shows a deleted person."""
        if tombstones.contains("track", *get_track_key(crop.record.camera, crop.record.track)):
            return True
        if crop.checksums.sha256:
            return tombstones.contains("sha256", crop.checksums.sha256)
        return tombstones.contains("unverified_path", os.path.realpath(crop.record.path))

    # Writing the tables.

    def write_tables(self, crops: Crops, tracks: Sequence[Track]) -> None:
        """Writes the three tables of a new run, computing the checksums of the `crops`."""
        self.write_stored_crops(
            StoredCrop(record, read_checksums(record.path)) for record in crops.records()
        )
        self.write_uncorrected_tracks(tracks)
        self.restore_people_table()

    def restore_people_table(self) -> None:
        """Copies `uncorrected.csv` to `people.csv`, unless that exists."""
        if not (self.path / PEOPLE_FILE).exists():
            files.write_bytes(self.path / PEOPLE_FILE, (self.path / UNCORRECTED_FILE).read_bytes())

    def write_stored_crops(self, crops: Iterable[StoredCrop]) -> None:
        """Replaces `crops.csv`. A path inside the directory is stored as a relative path."""
        prefix = f"{self.path}{os.sep}"
        rows = []
        for record, checksums in crops:
            path = str(files.make_absolute(record.path)).removeprefix(prefix).replace(os.sep, "/")
            frame, seconds, *box = record.sighting
            time_cells = [_round_cell(value, _SECONDS_DECIMALS) for value in (frame, seconds)]
            box_cells = [_round_cell(value, _PIXEL_DECIMALS) for value in box]
            checksum_cells = [checksums.crc, checksums.sha256]
            rows.append(
                [path, record.camera, record.track, *time_cells, *box_cells, *checksum_cells]
            )
        self._write_table(CROPS_FILE, _CROPS_HEADER, rows)

    def drop_deleted_rows(self) -> None:
        """Rewrites the tables without deleted tracks and crops, keeping the user's other bytes."""
        tombstones = self.read_tombstones()
        self.write_stored_crops(
            crop for crop in self.read_stored_crops() if not self.is_deleted_crop(crop, tombstones)
        )
        self.write_uncorrected_tracks(self.read_uncorrected_tracks())
        self.restore_people_table()
        self.read_tracks()  # Removes the rows of deleted tracks from `people.csv`.

    def _check_finished(self) -> None:
        require(
            is_result_directory(self.path),
            f"{self.path} is not a result directory of `cefl track` or `cefl people`.",
        )
        require(
            (self.path / UNCORRECTED_FILE).exists(),
            f"{self.path} is not finished. Run the command that created it again.",
        )
        version = files.read_json(self.path / RUN_FILE).get(FORMAT_KEY, FORMAT_VERSION)
        files.check_format_version(self.path, version, FORMAT_VERSION)

    def write_uncorrected_tracks(self, tracks: Iterable[Track]) -> None:
        """Replaces `uncorrected.csv`."""
        self._write_table(UNCORRECTED_FILE, _TRACKS_HEADER, map(_format_track, tracks))

    def _delete_people_rows(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        path = self.path / PEOPLE_FILE
        line_numbers = {number for row in rows for number in row.lines}
        lines = enumerate(path.read_bytes().splitlines(keepends=True), start=1)
        content = b"".join(line for number, line in lines if number not in line_numbers)
        try:
            files.write_bytes(path, content)
        except OSError as error:
            raise InputError(
                f"{path} has rows of forgotten tracks, and cannot be rewritten: {error.strerror}. "
                "Close it in other programs, make it writable, and run again."
            ) from error

    def _write_table(
        self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]
    ) -> None:
        files.write_bytes(self.path / name, table_output.encode_csv([header, *rows]))


def format_track(track: Track) -> dict[str, object]:
    """Returns a track's cells in `people.csv`, by header."""
    return dict(zip(_TRACKS_HEADER, _format_track(track), strict=True))


def _format_track(track: Track) -> list[object]:
    """Returns the cells in the order of `_TRACKS_HEADER`."""
    return [
        track.person,
        track.camera,
        track.track,
        track.first_frame,
        track.last_frame,
        _round_cell(track.start_seconds, _SECONDS_DECIMALS),
        _round_cell(track.end_seconds, _SECONDS_DECIMALS),
        _round_cell(track.confidence, _CONFIDENCE_DECIMALS),
    ]


def _parse_track(row: Row) -> Track:
    first_frame = csv_reader.parse_number(row.cells["first_frame"])
    last_frame = csv_reader.parse_number(row.cells["last_frame"])
    return Track(
        camera=row.cells["camera"],
        track=row.cells["track"],
        first_frame=None if first_frame is None else int(first_frame),
        last_frame=None if last_frame is None else int(last_frame),
        start_seconds=csv_reader.parse_number(row.cells["start_seconds"]),
        end_seconds=csv_reader.parse_number(row.cells["end_seconds"]),
        person=row.cells["person"],
        confidence=csv_reader.parse_number(row.cells.get("confidence", "")),  # Not in format 1.
    )


def _round_cell(value: float | None, decimals: int) -> float | None:
    """An integral value becomes an `int`, and NaN becomes None, which is an empty cell."""
    if value is None or math.isnan(value):
        return None
    rounded = round(float(value), decimals)
    return rounded if rounded % 1 else int(rounded)
