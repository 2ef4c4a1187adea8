"""The walks that `cefl track --silhouettes` wrote, labelled by the result directory's table."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from reid_core import csv_reader, people_table
from reid_core.errors import require
from reid_core.people_table import (
    JUNK,
    PEOPLE_FILE,
    TABLE_COLUMNS,
    UNCORRECTED_FILE,
    TrackKey,
    get_track_key,
)
from topo_gait.data.sources import WalkSource, find_sources

_WALKS_DIRECTORY = "walks"


class ResultDirectory(NamedTuple):
    """A result directory of `cefl track`.

    Attributes:
        path: Its absolute path.
        run_id: A hash of the run's settings and inputs, which is unchanged if it is moved.
        people: The current name or ID for each track, without unknown, junk or forgotten tracks.
    """

    path: Path
    run_id: str
    people: dict[TrackKey, str]

    def find_walks(self) -> dict[WalkSource, TrackKey]:
        """Returns each walk file with its track, which need not be in `people`."""
        root = self.path / _WALKS_DIRECTORY
        require(root.is_dir(), f"{root} does not exist: run `cefl track` with --silhouettes")
        tracks = {}
        for source in find_sources(root):
            track = people_table.parse_walk_name(source.name[-1]) if source.name else None
            require(
                track,
                f"{source.location} is not named CAMERA_trackN_frameN, so {PEOPLE_FILE} has no row "
                f"for it. Move it out of {root}, and enrol it with --name.",
            )
            assert track
            tracks[source] = track
        return tracks


def read_result_directory(path: Path) -> ResultDirectory | None:
    """Reads a result directory's current `people.csv`.

    Args:
        path: The result directory, its `walks` directory, or its `people.csv`.

    Returns:
        The directory, or None if `path` is none of these.
    """
    candidates = [path.resolve()]
    # `walks` may be a link to another disk, and `path` a link to `walks`.
    candidates += [
        x.parent.resolve()
        for x in (path, path.resolve())
        if x.name in (_WALKS_DIRECTORY, PEOPLE_FILE)
    ]
    directory = next((x for x in candidates if (x / UNCORRECTED_FILE).is_file()), None)
    if directory is None:
        return None
    return ResultDirectory(directory, _compute_run_id(directory), _read_people(directory))


def _compute_run_id(directory: Path) -> str:
    from reid_core import files, workdir  # Slow to import, and `identify` does not need them.

    inputs = files.read_versioned_json(
        directory / workdir.RUN_FILE, workdir.RUN_FORMAT_VERSION
    ).get("inputs")
    run = json.dumps([files.read_json(directory / workdir.CONFIG_FILE), inputs], sort_keys=True)
    return hashlib.sha256(run.encode()).hexdigest()


def _read_people(directory: Path) -> dict[TrackKey, str]:
    rows = csv_reader.read_rows(directory / UNCORRECTED_FILE, TABLE_COLUMNS)
    tracks = [(row.cells["camera"], row.cells["track"]) for row in rows]
    keys = [get_track_key(*track) for track in tracks]
    table = directory / (PEOPLE_FILE if (directory / PEOPLE_FILE).exists() else UNCORRECTED_FILE)
    # A spreadsheet that was open during `cefl forget` saves the deleted tracks' rows again.
    has_deleted_tracks = (directory / "forgotten.csv").exists()
    matches = people_table.match_rows(table, set(keys), lambda key: has_deleted_tracks)
    people = people_table.assign_people(table, matches, tracks)
    return {key: x for key, x in zip(keys, people, strict=True) if x not in ("", JUNK)}
