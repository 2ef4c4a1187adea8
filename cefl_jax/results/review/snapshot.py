"""A result directory's tables and links, held in memory for the review page."""

import functools
from collections.abc import Sequence

import numpy as np

from cefl_jax.data.result_directory import CROPS_FILE, ResultDirectory, StoredCrop
from cefl_jax.data.tombstones import TOMBSTONES_FILE
from cefl_jax.linking import Links
from cefl_jax.linking.tracks import Indices, find_intersecting_intervals
from cefl_jax.results import link_files
from cefl_jax.results.correction_file import CORRECTIONS_FILE, read_corrections
from cefl_jax.results.corrections import group_indices, is_identified
from cefl_jax.results.review.link_queue import NO_PERSON, Answer, LinkQueue, get_track_sizes
from reid_core import files
from reid_core.people_table import PEOPLE_FILE, UNCORRECTED_FILE, get_track_key

_WATCHED_FILES = (PEOPLE_FILE, UNCORRECTED_FILE, CROPS_FILE, TOMBSTONES_FILE, CORRECTIONS_FILE)


class Snapshot:
    """The tracks as the files last were. Tracks are addressed by their index in `tracks`."""

    def __init__(self, result: ResultDirectory) -> None:
        self.result = result
        self._file_versions = self._read_file_versions()
        self.tracks = result.read_tracks()
        self.predictions = result.read_uncorrected_tracks()
        self.corrections = read_corrections(result)
        self.tombstones = result.read_tombstones()
        self.index_by_key = {track.key: index for index, track in enumerate(self.tracks)}
        self.crops: list[list[StoredCrop]] = [[] for _ in self.tracks]
        get_key = functools.cache(get_track_key)
        for crop in sorted(result.read_stored_crops(), key=lambda x: x.record.sighting.frame or 0):
            index = self.index_by_key.get(get_key(crop.record.camera, crop.record.track))
            if index is not None and not result.is_deleted_crop(crop, self.tombstones):
                self.crops[index].append(crop)
        self.paths_by_hash = {
            crop.checksums.sha256: crop.record.path for crops in self.crops for crop in crops
        }
        self.queue = self._build_queue()

    def is_stale(self) -> bool:
        """Returns whether another program has changed the files."""
        return self._file_versions != self._read_file_versions()

    def mark_current(self) -> None:
        """Records that the attributes match the files, after the caller has changed both."""
        self._file_versions = self._read_file_versions()

    def group_tracks(self) -> dict[str, list[int]]:
        """Returns the tracks that have each value of the `person` column."""
        return group_indices(enumerate(track.person for track in self.tracks))

    def list_answers(self) -> list[Answer]:
        """Returns the stored answers about tracks that still exist."""
        return [
            Answer(self.index_by_key[first], self.index_by_key[second], is_same)
            for (first, second), is_same in self.corrections.answers.items()
            if first in self.index_by_key and second in self.index_by_key
        ]

    def rank_links(self) -> Indices:
        """Returns the indices of the open links in `queue`, the most useful question first."""
        labels = _encode_people([track.person for track in self.tracks])
        return self.queue.rank_links(labels, self.list_answers())

    def _build_queue(self) -> LinkQueue:
        # A link of a track that was cut may be about either part.
        cut_keys = {key for pair in self.corrections.cuts for key in pair}
        pairs = []
        probabilities = []
        for keys, probability in link_files.read_links(self.result):
            if all(key in self.index_by_key and key not in cut_keys for key in keys):
                pairs.append([self.index_by_key[key] for key in keys])
                probabilities.append(probability)
        spans = [(track.first_frame, track.last_frame) for track in self.tracks]
        frames = np.array(spans, float).reshape(-1, 2)
        is_timed = ~np.isnan(frames).any(1)
        # A prefix such as `monday/` means another recording, with its own frame numbers.
        recordings = [(track.camera, track.track.rpartition("/")[0]) for track in self.tracks]
        cooccurring_pairs = [np.empty((0, 2), int)]
        for group in group_indices(enumerate(recordings)).values():
            indices = np.array(group)[is_timed[group]]
            positions = find_intersecting_intervals(frames[indices], frames[indices])
            cooccurring_pairs.append(indices[positions[positions[:, 0] < positions[:, 1]]])
        return LinkQueue(
            Links(np.array(pairs, int).reshape(-1, 2), np.array(probabilities)),
            _encode_people([track.person for track in self.predictions]),
            get_track_sizes(frames),
            np.concatenate(cooccurring_pairs),
        )

    def _read_file_versions(self) -> list[files.FileVersion]:
        return [files.read_file_version(self.result.path / name) for name in _WATCHED_FILES]


def _encode_people(people: Sequence[str]) -> Indices:
    codes = {x: code for code, x in enumerate(dict.fromkeys(people)) if is_identified(x)}
    return np.array([codes.get(person, NO_PERSON) for person in people], int)
