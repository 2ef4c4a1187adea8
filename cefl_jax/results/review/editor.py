"""The changes that a user makes in the review page. Each is saved at once, and can be undone."""

import contextlib
import itertools
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.results import correction_file, track_cutting
from cefl_jax.results.correction_file import KeyPair
from cefl_jax.results.corrections import is_identified, is_name
from cefl_jax.results.known_people import get_max_id
from cefl_jax.results.review.snapshot import Snapshot
from cefl_jax.results.review.zone_editing import Shape, write_shape
from cefl_jax.results.table_editing import edit_people_table
from cefl_jax.results.track_cutting import Cut
from reid_core.errors import InputError, require
from reid_core.people_table import TrackKey, parse_person_name
from reid_core.text import fold_name, format_count

_MAX_NAME_LENGTH = 200  # Characters.


class StaleRevisionError(InputError):
    """The tables have changed since the page read them."""


class _Change(NamedTuple):
    people: Mapping[TrackKey, tuple[str, str]]
    """Each changed track's person, before and after."""
    answers: Mapping[KeyPair, bool | None]
    """Each changed answer's earlier value."""
    cut: Cut | None = None
    shape: Shape | None = None
    """The earlier value of a changed shape."""


class Editor:
    """Edits one result directory.

    Attributes:
        mutex: A thread must hold it while it uses the editor or a snapshot.
        revision: Increases with each change, whichever program made it.
    """

    def __init__(self, result: ResultDirectory) -> None:
        self.result = result
        self.mutex = threading.Lock()
        with result.acquire_lock():
            result.upgrade_format()
            self._snapshot = Snapshot(result)
        self.revision = 0
        self._history: list[_Change] = []

    @property
    def can_undo(self) -> bool:
        """Whether this editor has made a change that is not yet undone."""
        return bool(self._history)

    def get_snapshot(self) -> Snapshot:
        """Returns the tables, and reads them again if another program has changed them."""
        if self._snapshot.is_stale():
            self._snapshot = Snapshot(self.result)
            self.revision += 1
        return self._snapshot

    @contextlib.contextmanager
    def begin_change(self, revision: int) -> Iterator[None]:
        """Locks the directory for one call of the methods below.

        Raises:
            StaleRevisionError: If `revision`, on which the user decided, is not the current one.
        """
        with self.result.acquire_lock():
            self.get_snapshot()
            if revision != self.revision:
                raise StaleRevisionError("The table was changed elsewhere. Check it, and retry.")
            yield
            self.revision += 1

    def answer_link(self, first: int, second: int, is_same: bool) -> str:
        """Records whether two tracks are one person, and merges or splits their people."""
        snapshot = self._snapshot
        self._check_tracks([first, second])
        people = {snapshot.tracks[first].person, snapshot.tracks[second].person}
        require(
            first != second and all(map(is_identified, people)),
            f"A link needs two tracks that have a person, got the tracks {first} and {second}.",
        )
        members = [index for index, x in enumerate(snapshot.tracks) if x.person in people]
        changes = {}
        if is_same:
            names = sorted(filter(is_name, people))
            require(len(names) < 2, f"{' and '.join(names)} both have a name. Rename one to merge.")
            changes = dict.fromkeys(members, names[0] if names else min(people, key=int))
        elif len(people) == 1:
            part = snapshot.queue.split_tracks(members, first, second, snapshot.list_answers())
            changes = dict.fromkeys(part, self._find_unused_id())
        pair = snapshot.tracks[first].key, snapshot.tracks[second].key
        self._history.append(self._save_change(changes, {pair: is_same}))
        return f"Saved as {'one person' if is_same else 'two people'}."

    def assign_tracks(self, indices: Sequence[int], person: str | None) -> str:
        """Sets the `person` of tracks, which merges, splits or names. None is an unused ID.

        Returns:
            The value that the table now has for them.
        """
        self._check_tracks(indices)
        person = self._find_unused_id() if person is None else parse_person_name(person)
        require(
            len(person) <= _MAX_NAME_LENGTH
            and not any(unicodedata.category(character) in ("Cc", "Cs") for character in person),
            f"A name must have at most {_MAX_NAME_LENGTH} characters and no control character, "
            f"got {person[:_MAX_NAME_LENGTH]!r}.",
        )
        selected = set(indices)
        others = {x.person for i, x in enumerate(self._snapshot.tracks) if i not in selected}
        person = {fold_name(other): other for other in others}.get(fold_name(person), person)
        self._history.append(self._save_change(dict.fromkeys(indices, person), {}))
        return person

    def cut_track(self, index: int, frame: int) -> str:
        """Gives a track's part from `frame` on to a new person."""
        self._check_tracks([index])
        person = self._find_unused_id()
        cut = track_cutting.cut_track(self.result, self._snapshot.tracks[index], frame, person)
        self._history.append(_Change({}, {}, cut))
        message = f"From frame {frame} on, it is track {cut.later_part.track} of person {person}."
        if cut.deleted_walks:
            message += f" Deleted its {format_count(len(cut.deleted_walks), 'walk')}."
        return message

    def save_shape(self, shape: Shape) -> str:
        """Adds, replaces or deletes a zone, a line or an ignored region."""
        self._history.append(_Change({}, {}, shape=write_shape(self.result, shape)))
        return f"{'Deleted' if shape.points is None else 'Saved'} {shape.name}."

    def undo_change(self) -> str:
        """Reverts the last change, except for tracks that another program has changed since."""
        require(self._history, "There is nothing to undo.")
        change = self._history[-1]
        snapshot = self._snapshot
        if change.shape:
            write_shape(self.result, change.shape)
        elif change.cut:
            keys = change.cut.original.key, change.cut.later_part.key
            if all(key in snapshot.index_by_key for key in keys):
                track_cutting.undo_cut(self.result, change.cut)
            else:
                self._history.pop()
                raise InputError("That cut stays, because a part of the track was forgotten.")
        else:
            people = {
                index: before
                for key, (before, after) in change.people.items()
                if (index := snapshot.index_by_key.get(key)) is not None
                and snapshot.tracks[index].person == after
            }
            self._save_change(people, change.answers)
        self._history.pop()
        return "Undone."

    def _save_change(
        self, people: Mapping[int, str], answers: Mapping[KeyPair, bool | None]
    ) -> _Change:
        """Writes the changes to the files and the snapshot. An answer of None is deleted."""
        snapshot = self._snapshot
        stored = snapshot.corrections
        if answers:
            correction_file.check_corrections_path(self.result)
        changed = {
            index: snapshot.tracks[index]._replace(person=person)
            for index, person in people.items()
            if snapshot.tracks[index].person != person
        }
        change = _Change(
            {x.key: (snapshot.tracks[index].person, x.person) for index, x in changed.items()},
            {pair: stored.answers.get(pair) for pair in answers},
        )
        if changed:
            edit_people_table(self.result, snapshot.index_by_key, list(changed.values()))
        for index, track in changed.items():
            snapshot.tracks[index] = track
        stored.answers = {
            pair: is_same
            for pair, is_same in {**stored.answers, **answers}.items()
            if is_same is not None and all(key in snapshot.index_by_key for key in pair)
        }
        correction_file.write_corrections(self.result, stored)
        snapshot.mark_current()
        return change

    def _check_tracks(self, indices: Sequence[int]) -> None:
        count = len(self._snapshot.tracks)
        require(
            indices and all(type(index) is int and 0 <= index < count for index in indices),
            f"tracks must be integers in [0, {count}), got {indices!r}.",
        )

    def _find_unused_id(self) -> str:
        snapshot = self._snapshot
        max_id = get_max_id([*snapshot.tracks, *snapshot.predictions], snapshot.corrections)
        has_deletions = snapshot.tombstones.count_entries("track")
        candidates = map(str, itertools.count(max_id + 1))
        return next(
            x for x in candidates if not (has_deletions and snapshot.tombstones.count_tracks(x))
        )
