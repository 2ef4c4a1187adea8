"""Synchronises a gallery's labels with the `people.csv` of a result directory."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from reid_core.people_table import TrackKey
from reid_core.text import fold_name
from topo_gait.data.result_directory import ResultDirectory
from topo_gait.recognition.descriptors import GaitFeatures
from topo_gait.recognition.enrolment import Enrolment, TrackOrigin


def merge_result_directory(
    enrolment: Enrolment, directory: ResultDirectory, walks: Sequence[tuple[TrackKey, GaitFeatures]]
) -> Enrolment:
    """Applies a result directory's table to its enrolled walks, and adds new ones.

    A name is used as it is. A numeric ID is prefixed with the directory's name, as in `monday/3`.

    Args:
        enrolment: The gallery's walks.
        directory: The result directory.
        walks: The track and features of each of its walks. Each track is in `directory.people`.

    Returns:
        The enrolment, without the walks of tracks that are now unknown, junk or forgotten.
    """
    prefix = _choose_prefix(enrolment, directory)
    names = {key: f"{prefix}/{x}" if x.isdecimal() else x for key, x in directory.people.items()}
    tracks = {
        index: (origin.camera, origin.track)
        for index, origin in enumerate(enrolment.walk_origins)
        if origin and origin.run_id == directory.run_id
    }
    indices = [i for i in range(len(enrolment.labels)) if i not in tracks or tracks[i] in names]
    other_labels = [enrolment.labels[index] for index in indices if index not in tracks]
    spellings = {fold_name(label): label for label in reversed(other_labels)}
    labels = {key: spellings.get(fold_name(name), name) for key, name in names.items()}
    relabelled = tuple(labels[tracks[i]] if i in tracks else enrolment.labels[i] for i in indices)
    return replace(enrolment.select_walks(indices), labels=relabelled).add_walks(
        [features for _, features in walks],
        [labels[key] for key, _ in walks],
        [TrackOrigin(directory.run_id, prefix, *key) for key, _ in walks],
    )


def _choose_prefix(enrolment: Enrolment, directory: ResultDirectory) -> str:
    """Returns the prefix that the directory already has in this gallery, or else an unused one."""
    prefixes = {origin.run_id: origin.prefix for origin in enrolment.walk_origins if origin}
    if directory.run_id in prefixes:
        return prefixes[directory.run_id]
    used = {*map(fold_name, prefixes.values())}
    used |= {fold_name(label).rpartition("/")[0] for label in enrolment.people}
    name = directory.path.name
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(prefix for prefix in candidates if fold_name(prefix) not in used)
