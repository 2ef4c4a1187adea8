"""Looks up the person of each search hit in the current `people.csv` of its result directory."""

from collections.abc import Sequence
from pathlib import Path

from cefl_jax.data.crop_identity import read_checksums
from cefl_jax.data.result_crops import get_directory_prefixes
from cefl_jax.data.result_directory import ResultDirectory, is_result_directory
from cefl_jax.retrieval.index import Hit
from reid_core import log
from reid_core.errors import InputError
from reid_core.people_table import get_track_key


def add_people(hit_lists: list[list[Hit]], directories: Sequence[str]) -> list[list[Hit]]:
    """Returns the hits with their `person`. An index stores none, so none can become stale.

    Args:
        hit_lists: Each query's hits.
        directories: The result directories that supplied the index. With several, a global ID gets
            its directory as a prefix. A crop that is in several takes its person from the first
            that names its track as the index does, or else from the first.
    """
    paths = {hit.name for hits in hit_lists for hit in hits}
    people_by_path: dict[str, dict[str, str]] = {path: {} for path in paths}
    for directory, prefix in zip(directories, get_directory_prefixes(directories), strict=True):
        if not is_result_directory(Path(directory)):
            continue
        try:
            for path, track, person in _read_people(ResultDirectory(directory), paths):
                label = prefix + person if person.isdecimal() else person
                people_by_path[path].setdefault(track, label)
        except InputError as error:
            log.warn(f"Hits from {directory} have no person. {error}")

    def add_person(hit: Hit) -> Hit:
        people = people_by_path[hit.name]
        person = people.get(hit.track or "", next(iter(people.values()), ""))
        return hit._replace(person=person or None)

    return [list(map(add_person, hits)) for hits in hit_lists]


def _read_people(result: ResultDirectory, paths: set[str]) -> list[tuple[str, str, str]]:
    """Returns the path, track and person of each of `paths` that is still a crop of `result`."""
    crops = [
        crop.record
        for crop in result.read_stored_crops()
        if crop.record.path in paths
        and len({crop.checksums.sha256, read_checksums(crop.record.path).sha256} - {""}) < 2
    ]
    people = {track.key: track.person for track in result.read_tracks()} if crops else {}
    return [(x.path, x.track, people.get(get_track_key(x.camera, x.track), "")) for x in crops]
