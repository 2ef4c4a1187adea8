"""A result directory's `links.json` and `calibration.json`. Earlier releases wrote neither."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.linking import CameraCalibration, LinkResult, Links
from cefl_jax.linking import calibration as calibration_format
from reid_core import files
from reid_core.errors import InputError, require
from reid_core.people_table import TrackKey, get_track_key
from reid_core.workdir import RUN_FILE, Workdir

LINKS_FILE = "links.json"
CALIBRATION_FILE = "calibration.json"
_LINKS_FORMAT_VERSION = 1
_OWNERSHIP_KEY = "has_link_files"  # In `run.json`. Without it, files of these names are the user's.
_LIST_KEYS = ("links", "runners_up")
_PROBABILITY_DECIMALS = 4


def check_link_paths(result: ResultDirectory) -> None:
    """Raises `InputError` if the user's own file is where a link file is to be written."""
    for name in LINKS_FILE, CALIBRATION_FILE:
        files.check_replaceable(result.path / name, _has_link_files(result))


def write_link_files(workdir: Workdir, tracks: Sequence[Track], linked: LinkResult) -> None:
    """Stores the links and the calibration in a locked directory. `linked` indexes `tracks`."""

    def encode_links(links: Links) -> list[dict[str, Any]]:
        return [
            {
                "tracks": [[tracks[index].camera, tracks[index].track] for index in pair],
                "probability": round(probability, _PROBABILITY_DECIMALS),
            }
            for pair, probability in zip(*(column.tolist() for column in links), strict=True)
        ]

    check_link_paths(ResultDirectory(workdir.path))
    workdir.set_metadata(_OWNERSHIP_KEY, True)
    lists = zip(_LIST_KEYS, map(encode_links, (linked.links, linked.runners_up)), strict=True)
    files.write_json(workdir / LINKS_FILE, {"format": _LINKS_FORMAT_VERSION, **dict(lists)})
    files.write_json(workdir / CALIBRATION_FILE, linked.calibration.to_json())


def drop_deleted_links(result: ResultDirectory, tracks: Sequence[Track]) -> None:
    """Rewrites `links.json` without the links of any track that is not among `tracks`."""
    path = result.path / LINKS_FILE
    if not (_has_link_files(result) and path.exists()):
        return
    stored = files.read_versioned_json(path, _LINKS_FORMAT_VERSION)
    keys = {track.key for track in tracks}
    remaining = {
        name: [x for x in stored[name] if all(get_track_key(*end) in keys for end in x["tracks"])]
        for name in _LIST_KEYS
    }
    if stored | remaining != stored:
        files.write_json(path, stored | remaining)


def read_links(result: ResultDirectory) -> list[tuple[list[TrackKey], float]]:
    """Returns the two tracks and the probability of each stored merge and runner-up."""
    path = result.path / LINKS_FILE
    if not (_has_link_files(result) and path.exists()):
        return []
    stored = files.read_versioned_json(path, _LINKS_FORMAT_VERSION)
    links = (link for name in _LIST_KEYS for link in stored[name])
    return [([get_track_key(*end) for end in x["tracks"]], x["probability"]) for x in links]


def list_link_files(result: ResultDirectory) -> list[Path]:
    """Returns the paths of the link files, unless files of those names would be the user's."""
    names = (LINKS_FILE, CALIBRATION_FILE) if _has_link_files(result) else ()
    return [result.path / name for name in names]


def read_calibration(source: Path) -> CameraCalibration:
    """Reads a calibration file, or the one in the result directory `source`."""
    path = source / CALIBRATION_FILE if source.is_dir() else source
    require(
        path.is_file(),
        f"calibration must be a result directory with a {CALIBRATION_FILE}, or that file, but "
        f"{path} does not exist.",
    )
    stored = files.read_versioned_json(path, calibration_format.FORMAT_VERSION)
    try:
        return CameraCalibration.from_json(stored)
    except InputError as error:
        raise InputError(f"{path} is damaged. {error}") from error


def read_own_calibration(result: ResultDirectory) -> CameraCalibration:
    """Returns the directory's calibration, which is empty if it has none."""
    has_file = _has_link_files(result) and (result.path / CALIBRATION_FILE).exists()
    return read_calibration(result.path) if has_file else CameraCalibration()


def _has_link_files(result: ResultDirectory) -> bool:
    path = result.path / RUN_FILE
    return path.exists() and _OWNERSHIP_KEY in files.read_json(path)
