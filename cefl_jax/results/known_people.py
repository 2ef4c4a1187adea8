"""Gives linked tracks the names and IDs that they have in earlier result directories."""

import collections
import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data.crop_identity import read_checksums
from cefl_jax.data.discovery.crop_sources import Sources, to_source_list
from cefl_jax.data.records import Crops, Record
from cefl_jax.data.result_directory import ResultDirectory, Track, resolve_table_to_directory
from cefl_jax.embedder import Embedder
from cefl_jax.linking import CropEmbeddings, LinkResult, TrackTable
from cefl_jax.linking.tracks import Indices
from cefl_jax.results.correction_file import (
    StoredCorrections,
    check_corrections_path,
    read_corrections,
    write_corrections,
)
from cefl_jax.results.corrections import Corrections, group_indices, is_identified, is_name
from cefl_jax.results.known_matching import NEWCOMER, KnownTracks, match_known_people
from reid_core import files, log
from reid_core.derived_outputs import record_derived_output
from reid_core.errors import require
from reid_core.people_table import UNCORRECTED_FILE
from reid_core.text import fold_name, format_count, format_list
from reid_core.workdir import RUN_FILE

_MAX_CROPS_PER_PERSON = 48  # Embedded for each known person, evenly spaced over their crops.
_ORIGIN_LENGTH = 16  # Hexadecimal digits.


class KnownPerson(NamedTuple):
    """Someone in the tables of earlier results."""

    label: str
    """A name or a global ID."""
    origin: str
    """Identifies the run that issued the ID. Empty for a name."""
    records: list[Record]
    """Their crops, with the directory as a prefix of each camera."""


class KnownPeople(NamedTuple):
    """The people of the result directories that `--known` names."""

    directories: tuple[str, ...] = ()
    people: Sequence[KnownPerson] = ()
    max_id: int = 0
    """The highest global ID that any of those directories has used."""


class NamedClusters(NamedTuple):
    """What `name_people` returns."""

    labels: Indices
    """Each track's cluster."""
    names: dict[int, str]
    """The `person` value of each cluster that does not get a new global ID."""
    first_id: int
    """The first new global ID."""


def read_known_people(sources: Sources, output: ResultDirectory) -> KnownPeople:
    """Reads the people of result directories, as their tables now are.

    Args:
        sources: The directories. They are not read if `output` is finished.
        output: The directory of the run that is to recognise the people.

    Raises:
        InputError: If a source is not a finished result directory, or its crops are gone; or if
            `output` was finished without it.
    """
    paths = (resolve_table_to_directory(files.make_absolute(x)) for x in to_source_list(sources))
    directories = tuple(dict.fromkeys(map(str, paths)))
    if not directories or (output.path / UNCORRECTED_FILE).exists():
        used_directories = read_corrections(output).known_directories if directories else []
        require(
            set(directories) <= set(used_directories),
            f"{output.path} was finished without --known {format_list(directories)}.",
            f"Run `cefl people {output.path}` with --known and another --out.",
        )
        return KnownPeople()
    check_corrections_path(output)
    people: dict[tuple[str, str], KnownPerson] = {}
    max_id = 0
    for directory in directories:
        result = ResultDirectory(directory)
        result.warn_if_deletion_unfinished()
        tracks = result.read_tracks()
        stored = read_corrections(result)
        max_id = max(max_id, get_max_id([*tracks, *result.read_uncorrected_tracks()], stored))
        own_origin = _get_origin(result.path)
        for record in _select_records(result, tracks):
            label = record.identity
            origin = "" if is_name(label) else stored.id_origins.get(label, own_origin)
            person = people.setdefault((origin, fold_name(label)), KnownPerson(label, origin, []))
            person.records.append(record._replace(camera=f"{directory}/{record.camera}"))
    return KnownPeople(directories, list(people.values()), max_id)


def get_max_id(tracks: Sequence[Track], stored: StoredCorrections) -> int:
    """Returns the highest global ID that `tracks` have, or that earlier results reserve."""
    return max([stored.max_reserved_id, *(int(x.person) for x in tracks if x.person.isdecimal())])


def name_people(
    result: ResultDirectory,
    tracks: Sequence[Track],
    table: TrackTable,
    linked: LinkResult,
    corrections: Corrections,
    known: KnownPeople | None,
    embedder: Embedder,
) -> NamedClusters:
    """Names the clusters of a new run, and stores the corrections that it inherits.

    Args:
        result: The locked directory of the run.
        tracks: The rows of `table`.
        table: The linker's input.
        linked: Its output, under the constraints of `corrections`.
        corrections: Of `tracks`. A name among them outranks a match.
        known: The people to recognise.
        embedder: The model that embedded `table`.
    """
    known = known or KnownPeople()
    identities = linked.identities.tolist()
    name_by_identity = {identities[index]: x for index, x in corrections.names.items() if x}
    people = {i: name_by_identity[x] for i, x in enumerate(identities) if x in name_by_identity}
    people |= corrections.names
    stored = StoredCorrections(
        {(tracks[x].key, tracks[y].key): is_same for x, y, is_same in corrections.answers},
        max_reserved_id=known.max_id,
        known_directories=list(known.directories),
    )
    if known.people and tracks:
        record_derived_output(known.directories, "result", result.path)
        known_tracks = _embed_known_people(known, embedder)
        matches = match_known_people(table, linked, known_tracks, corrections.to_constraints())
        people = _merge_matches(people, matches, known, stored, corrections)
    write_corrections(result, stored)

    labels = linked.identities.copy()
    names = dict(enumerate(dict.fromkeys(people.values()), start=len(tracks)))
    label_by_name = {name: label for label, name in names.items()}
    labels[list(people)] = [label_by_name[name] for name in people.values()]
    return NamedClusters(labels, names, stored.max_reserved_id + 1)


def _merge_matches(
    people: dict[int, str],
    matches: Indices,
    known: KnownPeople,
    stored: StoredCorrections,
    corrections: Corrections,
) -> dict[int, str]:
    """Adds the matched tracks to `people`, and the origins of their IDs to `stored`."""
    people = people.copy()
    spellings = {fold_name(name): name for name in people.values()}
    impostors = collections.defaultdict(list)
    for first, second, is_same in corrections.answers:
        if not is_same:
            impostors[first].append(second)
            impostors[second].append(first)
    groups = group_indices(
        (index, match)
        for index, match in enumerate(matches.tolist())
        if match != NEWCOMER and index not in people
    )
    returning_count = 0
    for match, indices in sorted(groups.items()):
        label, origin, _ = known.people[match]
        label = spellings.get(fold_name(label), label)
        if origin and label in stored.id_origins:
            log.warn(f"Two --known directories use the ID {label}. The first one keeps it.")
            stored.max_reserved_id += 1
            people |= dict.fromkeys(indices, str(stored.max_reserved_id))
        elif all(people.get(x) != label for index in indices for x in impostors[index]):
            people |= dict.fromkeys(indices, label)
            stored.id_origins |= {label: origin} if origin else {}
        else:
            continue
        returning_count += 1
    log.info(f"Recognised {returning_count:,} of {len(known.people):,} known people.")
    return people


def _select_records(result: ResultDirectory, tracks: Sequence[Track]) -> list[Record]:
    """Returns a sample of each person's crops, without files that are missing or replaced."""
    records = result.read_records(track for track in tracks if is_identified(track.person))
    checksums = {crop.record.path: crop.checksums.sha256 for crop in result.read_stored_crops()}
    sample = [
        records[index]
        for indices in group_indices(enumerate(x.identity for x in records)).values()
        for index in indices[:: -(-len(indices) // _MAX_CROPS_PER_PERSON)]
    ]
    intact_records = []
    missing_paths = []
    for record in sample:
        actual = read_checksums(record.path).sha256
        if actual and checksums[record.path] in ("", actual):
            intact_records.append(record)
        else:
            missing_paths.append(record.path)
    if missing_paths:
        message = (
            f"--known {result.path} has {format_count(len(missing_paths), 'crop')} missing or "
            f"changed: {format_list(missing_paths, 3)}. If they moved, repeat its `cefl people` "
            "command with their new location."
        )
        require(intact_records, message)
        log.warn(message)
    return intact_records


def _embed_known_people(known: KnownPeople, embedder: Embedder) -> KnownTracks:
    records = [record for person in known.people for record in person.records]
    crop_people = np.repeat(np.arange(len(known.people)), [len(x.records) for x in known.people])
    crop_tracks = _encode_values([(record.camera, record.track) for record in records])
    first_crops = np.unique(crop_tracks, return_index=True)[1]
    cameras = _encode_values([record.camera for record in records])
    embeddings = CropEmbeddings(crop_tracks, embedder.embed_crops(Crops.of(records).anonymous()))
    return KnownTracks(crop_people[first_crops], cameras[first_crops], embeddings)


def _encode_values(values: Sequence[Hashable]) -> Indices:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.array([codes[value] for value in values])


def _get_origin(directory: Path) -> str:
    """Hashes what a run was given, which neither moving nor correcting its directory changes."""
    metadata = files.read_json(directory / RUN_FILE)
    content = repr([metadata.get("inputs"), metadata.get("results")]).encode()
    return hashlib.sha256(content).hexdigest()[:_ORIGIN_LENGTH]
