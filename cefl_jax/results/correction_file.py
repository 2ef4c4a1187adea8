"""A result directory's `corrections.json`: the corrections that `people.csv` cannot express."""

import dataclasses
from collections.abc import Sequence

from cefl_jax.data.result_directory import ResultDirectory, Track
from reid_core import files
from reid_core.errors import InputError
from reid_core.people_table import TrackKey

CORRECTIONS_FILE = "corrections.json"
_FORMAT_VERSION = 1
_MARKER_KEY = "cefl_corrections"  # A file of the same name without it is the user's.

KeyPair = tuple[TrackKey, TrackKey]


@dataclasses.dataclass
class StoredCorrections:
    """The contents of the file. Where `people.csv` contradicts a pair, the table is right."""

    answers: dict[KeyPair, bool] = dataclasses.field(default_factory=dict)
    """Whether two tracks are one person, as answered here or in a source directory."""
    cuts: list[KeyPair] = dataclasses.field(default_factory=list)
    """Each track that was cut, with the new track that holds its later part."""
    id_origins: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each global ID that `--known` supplied, the identifier of the run that issued it."""
    max_reserved_id: int = 0
    """IDs up to this one belong to the people of earlier results."""
    known_directories: list[str] = dataclasses.field(default_factory=list)
    """The absolute paths that `--known` named."""


def has_corrections_file(result: ResultDirectory) -> bool:
    """Returns whether the directory has a `corrections.json` that this package wrote."""
    path = result.path / CORRECTIONS_FILE
    return path.is_file() and _MARKER_KEY.encode() in path.read_bytes()


def read_corrections(result: ResultDirectory) -> StoredCorrections:
    """Returns the stored corrections, which are empty if there is no file."""
    if not has_corrections_file(result):
        return StoredCorrections()
    path = result.path / CORRECTIONS_FILE
    stored = files.read_versioned_json(path, _FORMAT_VERSION)
    try:
        return StoredCorrections(
            {_parse_pair(entry["tracks"]): bool(entry["same"]) for entry in stored["answers"]},
            list(map(_parse_pair, stored["cuts"])),
            dict(stored["id_origins"]),
            int(stored["max_reserved_id"]),
            list(stored["known_directories"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error


def check_corrections_path(result: ResultDirectory) -> None:
    """Raises `InputError` if the user's own file is at the path of `corrections.json`."""
    files.check_replaceable(result.path / CORRECTIONS_FILE, has_corrections_file(result))


def write_corrections(result: ResultDirectory, corrections: StoredCorrections) -> None:
    """Replaces the file, unless that would change nothing. The caller must hold the lock."""
    if corrections == read_corrections(result):
        return
    check_corrections_path(result)
    content = {
        "format": _FORMAT_VERSION,
        _MARKER_KEY: True,
        "answers": [{"tracks": pair, "same": x} for pair, x in corrections.answers.items()],
        "cuts": corrections.cuts,
        "id_origins": corrections.id_origins,
        "max_reserved_id": corrections.max_reserved_id,
        "known_directories": corrections.known_directories,
    }
    files.write_json(result.path / CORRECTIONS_FILE, content)


def drop_deleted_corrections(result: ResultDirectory, tracks: Sequence[Track]) -> None:
    """Rewrites the file without the entries of any track or ID that is not among `tracks`."""
    stored = read_corrections(result)
    keys = {track.key for track in tracks}
    people = {track.person for track in tracks}
    stored.answers = {pair: x for pair, x in stored.answers.items() if keys.issuperset(pair)}
    stored.cuts = [pair for pair in stored.cuts if keys.issuperset(pair)]
    stored.id_origins = {key: x for key, x in stored.id_origins.items() if key in people}
    write_corrections(result, stored)


def _parse_pair(pair: Sequence[Sequence[str]]) -> KeyPair:
    (first_camera, first_track), (second_camera, second_track) = pair
    return (first_camera, first_track), (second_camera, second_track)
