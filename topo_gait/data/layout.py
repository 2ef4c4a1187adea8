"""Infers each walk's person, walk name and view from a dataset's directory layout."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from reid_core.errors import InputError, require
from reid_core.people_table import PEOPLE_FILE, parse_walk_name
from reid_core.text import format_list
from topo_gait.data.result_directory import read_result_directory
from topo_gait.data.sources import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    WalkSource,
    find_sources,
    has_suffix,
)
from topo_gait.data.walks import WALK_FORMATS_HELP

CASIA_WALK_PATTERN = re.compile(r"(nm|bg|cl)-\d+")
_TRACKER_ID_PATTERN = re.compile(r"-1|0|[1-9]\d*")
# Directory names that denote a day, camera, take or view.
_SESSION_NAME_PATTERN = re.compile(
    r"(mon|tues|wednes|thurs|fri|satur|sun)day|(19|20)\d\d[-_.]\d\d[-_.]\d\d.*"
    r"|(day|cam|camera|walk|take|session|seq|view)[-_ ]?\d+|front|back|side|left|right",
    re.IGNORECASE,
)
_LAYOUT_HELP = (
    f"Expected PERSON/WALK or PERSON/WALK/VIEW, where each walk is {WALK_FORMATS_HELP}:",
    "  001/nm-01/090/001-nm-01-090-045.png   CASIA-B, unpacked or as 001.tar.gz",
    "  001/nm-01/090/090.pkl                 CASIA-B as OpenGait stores it",
    "  ana/monday.mp4                        your own",
)
_VIEW_HELP = "Use the layout PERSON/WALK/VIEW, as in 001/nm-01/090 or ana/monday/gate.mp4."
ENROLMENT_HELP = (
    "Pass a directory with one subdirectory per person, or one person's walks with --name."
)


class Record(NamedTuple):
    """A walk's labels and files."""

    person: str
    walk: str
    view: str  # Empty if the layout has no view level.
    source: WalkSource

    @property
    def key(self) -> tuple[str, str, str]:
        return self.person, self.walk, self.view


def find_records(root: Path) -> list[Record]:
    """Lists the walks of a dataset.

    Args:
        root: The dataset's directory, a directory that contains only that directory, or a result
            directory of `cefl track`.

    Returns:
        One record per walk, in natural order.
    """
    require(root.exists(), f"{root} does not exist.", *_LAYOUT_HELP)
    if directory := read_result_directory(root):
        records = [
            Record(directory.people[track], source.name[-1], "", source)
            for source, track in directory.find_walks().items()
            if track in directory.people
        ]
        require(records, f"{directory.path / PEOPLE_FILE} assigns no walk in {root} to a person.")
        return records
    sources = find_sources(root)
    depth_counts = Counter(len(source.name) for source in sources if len(source.name) > 1)
    if not depth_counts:
        names = sorted(path.name for path in root.iterdir())[:5] if root.is_dir() else [root.name]
        raise InputError(
            f"no walks in {root} (found: {', '.join(names) or 'nothing'}).", *_LAYOUT_HELP
        )
    walk_depth = depth_counts.most_common(1)[0][0]
    # A single image above the walks' level, such as an ID photo or a cover, is not a walk.
    sources = [x for x in sources if len(x.name) >= walk_depth or not _is_single_image(x)]
    prefix_length = _count_wrapper_directories(sources)
    # A walk may exist in several formats, such as an archive and its extracted copy.
    records_by_key: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for source in sources:
        record = _create_record(source, source.name[prefix_length:])
        records_by_key[record.key].append(record)
    return [max(duplicates, key=_get_format_priority) for duplicates in records_by_key.values()]


def find_enrolment_records(root: Path) -> list[Record]:
    """Lists the walks in `root`. Raises `InputError` if the person level is ambiguous."""
    records = find_records(root)
    for record in records:
        *directories, stem = record.source.name
        require(
            not (parse_walk_name(stem) and _TRACKER_ID_PATTERN.fullmatch(directories[-1])),
            f"{record.source.location} was written by `cefl track`, and the ID {directories[-1]} "
            f"is valid only with that run's {PEOPLE_FILE}.",
            "Pass the result directory's own walks directory, or replace each ID with a name.",
        )
    if all(CASIA_WALK_PATTERN.fullmatch(record.walk) for record in records):
        return records
    first_source = records[0].source
    for person, _, _, source in records:
        require(
            source.name[0] == person,
            f"ambiguous layout: {source.location} may be a walk of {source.name[0]} or of "
            f"{person}.",
            ENROLMENT_HELP,
        )
        require(
            len(source.name) == len(first_source.name),
            f"ambiguous layout: {first_source.location} and {source.location} are at different "
            "depths.",
            ENROLMENT_HELP,
        )
    people = dict.fromkeys(record.person for record in records)
    require(
        not all(map(_SESSION_NAME_PATTERN.fullmatch, people)),
        f"the directories {format_list(people)} are named like days, cameras or takes, not people.",
        ENROLMENT_HELP,
    )
    return records


def find_multi_view_records(
    root: Path, max_people: int | None, excluded_people: tuple[str, ...]
) -> list[Record]:
    """Lists the walks on which to fit a view metric.

    Args:
        root: A dataset with the layout PERSON/WALK/VIEW.
        max_people: Keeps only this many people from the start, before the exclusion. `None` keeps
            all.
        excluded_people: The people to omit.

    Returns:
        The selected people's records.
    """
    records = find_records(root)
    for record in records:
        require(record.view, f"the path {record.source.location} has no view.", _VIEW_HELP)
    people = list(dict.fromkeys(record.person for record in records))
    unknown = [person for person in excluded_people if person not in people]
    require(
        not unknown, f"cannot exclude {format_list(unknown)}: the people are {format_list(people)}"
    )
    require(max_people is None or max_people > 0, f"--first must be at least 1, got {max_people}")
    selected_people = {*people[:max_people]} - {*excluded_people}
    return [record for record in records if record.person in selected_people]


def _get_format_priority(record: Record) -> tuple[bool, bool]:
    """Prefers a directory to an archive, and then masks to a video."""
    source = record.source
    return source.container.is_dir(), not has_suffix(source.files[0], VIDEO_SUFFIXES)


def _is_single_image(source: WalkSource) -> bool:
    return len(source.files) == 1 and has_suffix(source.files[0], IMAGE_SUFFIXES)


def _count_wrapper_directories(sources: list[WalkSource]) -> int:
    """Counts the leading directories that all walks share above the person level."""
    count = 0
    while len({source.name[: count + 1] for source in sources}) == 1 and all(
        len(source.name) > count + 2 and not CASIA_WALK_PATTERN.fullmatch(source.name[count + 1])
        for source in sources
    ):
        count += 1
    return count


def _create_record(source: WalkSource, path_parts: tuple[str, ...]) -> Record:
    has_person = len(path_parts) in (2, 3) and not CASIA_WALK_PATTERN.fullmatch(path_parts[0])
    require(has_person, f"cannot infer the person of {source.location}.", *_LAYOUT_HELP)
    return Record(path_parts[0], path_parts[1], "".join(path_parts[2:]), source)
