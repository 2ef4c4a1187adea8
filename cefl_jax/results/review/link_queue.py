"""Orders candidate links by the expected gain from asking a user about them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from cefl_jax.linking import Links
from cefl_jax.linking.tracks import Indices, TrackPairs, Values

NO_PERSON = -1  # The label of a track that is unknown, or not a person.
SIZE_EXPONENT = 1.0  # 0 ranks by the probability of an error, and 1 by the boxes that it affects.


class Answer(NamedTuple):
    """A user's decision about two tracks."""

    first: int
    second: int
    is_same: bool


class LinkQueue(NamedTuple):
    """The linker's merges and runners-up, with what ranking them needs."""

    links: Links
    predictions: Indices
    """Each track's person before any correction."""
    sizes: Values
    """Each track's length in boxes, or a proportional measure."""
    cooccurring_pairs: TrackPairs
    """Tracks that one camera sees at once."""

    def rank_links(
        self, labels: Indices, answers: Sequence[Answer], size_exponent: float = SIZE_EXPONENT
    ) -> Indices:
        """Returns the indices of the open links, the most useful question first.

        A link is open unless corrections or co-occurrence decide it. Of several links between the
        same two people, only the most probable is returned.

        Args:
            labels: Each track's current person, from 0, or `NO_PERSON`.
            answers: An answer that `labels` contradicts is ignored.
            size_exponent: The priority is the probability that `labels` are wrong about the link,
                times this power of the size of the smaller side.
        """
        pairs, probabilities = self.links
        ends = labels[pairs]
        is_merged = ends[:, 0] == ends[:, 1]
        person_sizes = np.bincount(labels + 1, self.sizes)[ends + 1]
        sizes = np.where(is_merged, self.sizes[pairs].min(1), person_sizes.min(1))
        priorities = np.where(is_merged, 1 - probabilities, probabilities) * sizes**size_exponent

        confirmed = DisjointSet(index for answer in answers for index in answer[:2])
        for first, second, is_same in answers:
            if is_same and labels[first] == labels[second]:
                confirmed.merge(first, second)
        components = np.arange(len(labels))
        components[list(confirmed)] = [confirmed[index] for index in confirmed]
        rejected = np.array([answer[:2] for answer in answers if not answer.is_same], int)
        separate_pairs = np.concatenate([rejected.reshape(-1, 2), self.cooccurring_pairs])

        def encode_pairs(values: TrackPairs) -> Indices:
            return np.asarray(values.min(1) * (len(labels) + 1) + values.max(1))

        keys = encode_pairs(ends)
        is_decided = np.where(
            is_merged,
            components[pairs[:, 0]] == components[pairs[:, 1]],
            np.isin(keys, encode_pairs(labels[separate_pairs])),
        )
        is_decided |= is_merged != np.equal(*self.predictions[pairs.T])
        order = np.argsort(-priorities, kind="stable")
        order = order[(~is_decided & (ends != NO_PERSON).all(1))[order]]
        is_first = np.zeros(len(order), bool)
        is_first[np.unique(keys[order], return_index=True)[1]] = True
        return np.compress(is_first | is_merged[order], order)

    def split_tracks(
        self, members: Sequence[int], first: int, second: int, answers: Iterable[Answer]
    ) -> list[int]:
        """Divides one person in two, by cutting the weakest links between `first` and `second`.

        Args:
            members: The person's tracks. One that no link reaches stays in the larger part.
            first: A track among them.
            second: A track of someone else.
            answers: Confirmed links are cut last.

        Returns:
            The tracks of the smaller part.
        """
        parts = DisjointSet(members)
        pairs, probabilities = self.links
        rows = np.flatnonzero(np.isin(pairs, members).all(1))
        edges = [answer[:2] for answer in answers if answer.is_same]
        edges += pairs[rows[np.argsort(-probabilities[rows], kind="stable")]].tolist()
        for start, end in edges:
            if start not in parts or end not in parts:
                continue
            if {parts[start], parts[end]} != {parts[first], parts[second]}:
                parts.merge(start, end)
        sides: Iterator[list[int]] = (sorted(parts.subset(index)) for index in (second, first))
        return min(sides, key=lambda side: self.sizes[side].sum())


def get_track_sizes(frames: Float[np.ndarray, "tracks 2"]) -> Values:
    """Returns each track's number of frames, or 1 if its first and last frame are unknown."""
    return np.asarray(np.nan_to_num(frames[:, 1] - frames[:, 0]) + 1)
