"""Turns the corrections in result directories into constraints for linking their tracks again."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data.result_crops import get_directory_prefixes
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.linking import LinkConstraints
from cefl_jax.results.correction_file import read_corrections
from reid_core import log
from reid_core.people_table import JUNK, PEOPLE_FILE, UNCORRECTED_FILE, get_track_key
from reid_core.text import fold_name

_Answer = tuple[int, int, bool]
"""Two track indices, and whether they are one person."""


class Corrections(NamedTuple):
    """What users have stated about tracks, by track index."""

    answers: list[_Answer]
    """From merges, splits and reviewed links."""
    names: dict[int, str]
    """One spelling of each name, or "" for a track that was marked unknown."""

    def to_constraints(self) -> LinkConstraints:
        """Returns the answers and the names as pairs. Two names are two people."""
        groups = group_indices((index, name) for index, name in self.names.items() if name)
        must_link = [(first, second) for first, second, is_same in self.answers if is_same]
        must_link += [pair for group in groups.values() for pair in itertools.pairwise(group)]
        cannot_link = [(first, second) for first, second, is_same in self.answers if not is_same]
        cannot_link += itertools.combinations((group[0] for group in groups.values()), 2)
        return LinkConstraints(np.array(must_link, int), np.array(cannot_link, int))


def is_identified(person: str) -> bool:
    """Returns whether a value of the `person` column is a global ID or a name."""
    return person not in ("", JUNK)


def is_name(person: str) -> bool:
    """Returns whether a value of the `person` column is a name, which all directories share."""
    return is_identified(person) and not person.isdecimal()


def group_indices[Key: Hashable](pairs: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    """Returns the indices that have each key, in order."""
    groups = collections.defaultdict(list)
    for index, key in pairs:
        groups[key].append(index)
    return dict(groups)


def collect_corrections(directories: Sequence[str], tracks: Sequence[Track]) -> Corrections:
    """Reads the corrections of `tracks` from the result `directories` that they come from.

    Args:
        directories: In the order that determines the prefixes of the tracks' names.
        tracks: The tracks to link. A correction of any other track is ignored.
    """
    index_by_key = {track.key: index for index, track in enumerate(tracks)}
    corrections = Corrections([], {})
    spellings: dict[str, str] = {}
    for directory, prefix in zip(directories, get_directory_prefixes(directories), strict=True):
        result = ResultDirectory(directory)
        people = {}
        predictions = {}
        local_indices = {}
        for track, predicted in zip(
            result.read_tracks(), result.read_uncorrected_tracks(), strict=True
        ):
            index = index_by_key.get(get_track_key(track.camera, prefix + track.track))
            if index is None:
                continue
            local_indices[track.key] = index
            people[index] = track.person
            predictions[index] = predicted.person
            if is_name(track.person) or not track.person:
                name = spellings.setdefault(fold_name(track.person), track.person)
                corrections.names[index] = name
        corrections.answers.extend(_compare_partitions(people, predictions))
        for pair, is_same in read_corrections(result).answers.items():
            if not all(key in local_indices for key in pair):
                continue
            first, second = (local_indices[key] for key in pair)
            if is_same == (people[first] == people[second] != ""):
                corrections.answers.append((first, second, is_same))
    return corrections


def warn_if_sources_changed(result: ResultDirectory, directories: Sequence[str]) -> None:
    """Logs a warning for each of `directories` whose table is newer than the finished `result`."""
    linked_time = (result.path / UNCORRECTED_FILE).stat().st_mtime
    for path in (Path(directory, PEOPLE_FILE) for directory in directories):
        if path.parent != result.path and path.exists() and path.stat().st_mtime > linked_time:
            log.warn(f"{path} changed after {result.path} was linked. To use it, change --out.")


def _compare_partitions(
    people: Mapping[int, str], predictions: Mapping[int, str]
) -> Iterator[_Answer]:
    """An edited person stays whole, and the parts of a predicted person stay apart."""
    predicted_groups = group_indices(predictions.items())
    for person, group in group_indices(people.items()).items():
        if person and group != predicted_groups[predictions[group[0]]]:
            yield from ((*pair, True) for pair in itertools.pairwise(group))
    for prediction, group in predicted_groups.items():
        if is_identified(prediction):
            parts = {people[index] or index: index for index in group}
            yield from ((*pair, False) for pair in itertools.combinations(parts.values(), 2))
