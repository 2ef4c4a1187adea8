"""Open-set recognition of known people among newly linked tracks."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from cefl_jax.linking import (
    CropEmbeddings,
    LinkConstraints,
    LinkerConfig,
    LinkResult,
    TrackTable,
    link_tracks,
)
from cefl_jax.linking.features import CandidatePairs
from cefl_jax.linking.linker import compute_log_odds
from cefl_jax.linking.tracks import Indices, Values, build_symmetric_matrix

NEWCOMER = -1  # In place of a known person's index.
_COUNT_WEIGHT = 0.5  # In log odds, for each unit of the logarithm of the number of known people.


class MatchThresholds(NamedTuple):
    """Chosen on the tuning data of `benchmarks.video.known_people`."""

    min_link_probability: float = 0.99
    """A name spreads along a link between two new tracks only if that is this probable."""
    min_log_odds: float = 5.0
    """For a match if one person is known."""

    def compute_min_probability(self, known_count: int) -> float:
        """Returns the threshold for a match among `known_count` people.

        The linker's log odds fall with the number of candidates, which is right for a posterior.
        The threshold falls with them, so that the fraction of newcomers who pass it is constant.
        """
        return float(expit(self.min_log_odds - _COUNT_WEIGHT * np.log(known_count)))


class KnownTracks(NamedTuple):
    """The tracks of known people, embedded by the same model as the new tracks."""

    people: Indices
    """Each track's person."""
    cameras: Indices
    """Each track's camera, from 0. A camera has another index in each recording."""
    crops: CropEmbeddings


def match_known_people(
    table: TrackTable,
    linked: LinkResult,
    known: KnownTracks,
    constraints: LinkConstraints | None = None,
    thresholds: MatchThresholds | None = None,
) -> Indices:
    """Finds the known person of each new track, by appearance.

    A wrong link would give a newcomer the name of whoever they were linked to. Each new person is
    therefore first split at their less probable links, and the parts are matched separately.

    Args:
        table: The new tracks.
        linked: The result of linking them.
        known: The people to recognise.
        constraints: Those with which `table` was linked.
        thresholds: By default, `MatchThresholds()`.

    Returns:
        For each track of `table`, a value of `known.people`, or `NEWCOMER`.
    """
    thresholds = thresholds or MatchThresholds()
    constraints = constraints or LinkConstraints()
    new_count = len(table)
    joint_table = _concatenate_tracks(table, known)
    is_known = np.arange(len(joint_table)) >= new_count

    _, first_tracks, inverse = np.unique(known.people, return_index=True, return_inverse=True)
    known_pairs = np.column_stack([first_tracks[inverse], np.arange(len(inverse))]) + new_count
    is_probable = linked.links.probabilities >= thresholds.min_link_probability
    must_link = np.concatenate(
        [linked.links.pairs[is_probable], constraints.must_link.reshape(-1, 2), known_pairs]
    )
    cannot_link = np.concatenate(
        [constraints.cannot_link.reshape(-1, 2), table.find_cooccurring_pairs()]
    )
    # A user may have merged tracks that one camera sees at once.
    _, parts = connected_components(build_symmetric_matrix(must_link, 1, len(joint_table)))
    cannot_link = cannot_link[parts[cannot_link[:, 0]] != parts[cannot_link[:, 1]]]
    min_probability = thresholds.compute_min_probability(len(first_tracks))
    config = LinkerConfig(min_probability=min_probability, use_time=False)

    def score_pairs(candidates: CandidatePairs) -> Values:
        """Allows only pairs of which exactly one group holds a known person."""
        has_known = np.bincount(candidates.labels, is_known, len(is_known)) > 0
        is_allowed = has_known[candidates.pairs].sum(1) == 1
        return np.where(is_allowed, compute_log_odds(config.weights, candidates), -np.inf)

    identities = link_tracks(
        joint_table,
        config,
        constraints=LinkConstraints(must_link, cannot_link),
        score_pairs=score_pairs,
    ).identities
    people = np.full(len(joint_table), NEWCOMER)
    people[identities[new_count:]] = known.people
    return np.take(people, identities[:new_count])


def _concatenate_tracks(table: TrackTable, known: KnownTracks) -> TrackTable:
    """New tracks without colour are compared as they are, since known crops are not converted."""
    tracks, embeddings = table.crops
    if table.greyscale_crops:
        is_missing = ~np.isin(table.greyscale_crops.tracks, tracks)
        tracks = np.concatenate([tracks, table.greyscale_crops.tracks[is_missing]])
        embeddings = np.concatenate([embeddings, table.greyscale_crops.embeddings[is_missing]])
    cameras = np.concatenate([table.cameras, known.cameras + len(table.camera_names)])
    crops = CropEmbeddings(
        np.concatenate([tracks, known.crops.tracks + len(table)]),
        np.concatenate([embeddings, known.crops.embeddings]),
    )
    return TrackTable(tuple(map(str, range(cameras.max() + 1))), cameras, crops)
