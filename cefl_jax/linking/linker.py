"""Links tracks into identities, alternating between clustering and calibrating the cameras."""

import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit

from cefl_jax.linking import relations
from cefl_jax.linking.agglomeration import PairScorer, ScoredPairs, merge_groups
from cefl_jax.linking.appearance import TrackAppearance, compute_track_appearance, whiten_appearance
from cefl_jax.linking.calibration import CameraCalibration
from cefl_jax.linking.config import LinkerConfig, LinkWeights
from cefl_jax.linking.features import CandidatePairs, FeatureExtractor, SiteEvidence
from cefl_jax.linking.geometry import compute_geometry_evidence
from cefl_jax.linking.groups import Neighbours, TrackGroups
from cefl_jax.linking.relations import ClockPriors
from cefl_jax.linking.tracks import (
    Indices,
    Mask,
    TrackPairs,
    TrackTable,
    Values,
    build_symmetric_matrix,
)
from cefl_jax.linking.trajectories import Trajectories
from cefl_jax.linking.transit import TransitScorer
from reid_core.errors import InputError

# Near copies, such as a poster's tracks, are absent from the data that the weights are fitted to.
_MIN_COPY_SIMILARITY = 0.98
_COPY_LOG_ODDS = 4.0
_MIN_CONFIDENT_PROBABILITY = 0.6  # Of a merge that counts towards the next pass's priors.
_PRIOR_IDENTITY_SIZE = 2  # The tracks of each person, as assumed in the first pass.


class LinkConstraints(NamedTuple):
    """Pairs of track indices whose relation is known, such as a user's corrections."""

    must_link: TrackPairs = np.empty((0, 2), int)
    """One person, even if a camera sees both tracks at once."""
    cannot_link: TrackPairs = np.empty((0, 2), int)
    """Two people. No chain of merges joins them."""


class Links(NamedTuple):
    """Pairs of tracks, the most probable first.

    A pair stands for the two groups of tracks that were compared, and is their most similar one.
    """

    pairs: TrackPairs
    probabilities: Values
    """That the two groups are one person."""


class LinkResult(NamedTuple):
    """What `link_tracks` returns."""

    identities: Indices
    """Each track's person, numbered from 0 in the order of their first tracks."""
    links: Links
    """The merges. With the must-link pairs, they are a spanning tree of each identity."""
    runners_up: Links
    """The most probable links between different identities that no constraint forbids."""
    calibration: CameraCalibration


class _Stage(NamedTuple):
    """One embedding space, and the tracks that are linked in it."""

    appearance: TrackAppearance
    is_eligible: Mask


class _Pass(NamedTuple):
    """The result of clustering the tracks once."""

    labels: Indices
    merges: ScoredPairs
    rejected: ScoredPairs
    neighbours: list[Neighbours]
    """Each track's nearest tracks, for each stage."""


def compute_log_odds(weights: LinkWeights, candidates: CandidatePairs) -> Values:
    """Returns the model's log odds that each candidate pair is one person."""
    terms = (weight * candidates.features[name] for name, weight in vars(weights).items())
    is_copy = candidates.features["similarity"] > _MIN_COPY_SIMILARITY
    return np.asarray(np.maximum(sum(terms), np.where(is_copy, _COPY_LOG_ODDS, -np.inf)))


def link_tracks(
    table: TrackTable,
    config: LinkerConfig | None = None,
    *,
    constraints: LinkConstraints | None = None,
    clocks: ClockPriors | None = None,
    calibration: CameraCalibration | None = None,
    score_pairs: PairScorer | None = None,
) -> LinkResult:
    """Groups tracks into people, and calibrates the cameras from the same tracks.

    The tracks are clustered three times. The first partition uses appearance alone, and gives the
    matches on which relations between cameras are tested. The second uses the accepted relations,
    and gives more matches to refit them to. The third is the result.

    Args:
        table: The tracks.
        config: The settings, by default `LinkerConfig()`.
        constraints: Pairs of tracks that must or cannot be one person.
        clocks: What is known about the cameras' clock offsets. The rest is estimated.
        calibration: From an earlier recording. A relation in it is used only if this recording
            confirms it, which takes fewer matches than finding it does.
        score_pairs: Replaces the model `config.weights`. Fitting uses it to record examples.

    Returns:
        The identities, the links with their probabilities, the runners-up and the calibration.

    Raises:
        InputError: If the constraints contradict each other, or `clocks` names an unknown camera.
    """
    config = config or LinkerConfig()
    clocks = clocks or ClockPriors()
    clocks.check_cameras(table.camera_names)
    score_pairs = score_pairs or functools.partial(compute_log_odds, config.weights)
    initial_labels, cannot_link = _build_constrained_partition(
        table, constraints or LinkConstraints()
    )
    stages = _build_colour_and_greyscale_stages(table)
    trajectories = None
    if config.use_geometry and table.boxes and len(table.boxes.tracks):
        trajectories = Trajectories(table, table.boxes)

    def cluster_tracks(
        previous: _Pass | None, cameras: CameraCalibration, min_probability: float
    ) -> _Pass:
        confident_labels = None
        identity_sizes = np.full(len(table), _PRIOR_IDENTITY_SIZE)
        if previous:
            confident_labels = _apply_confident_merges(initial_labels, previous.merges)
            identity_sizes = np.bincount(confident_labels)[confident_labels]
        evidence = SiteEvidence(
            table.cameras,
            cannot_link,
            *relations.estimate_link_priors(table, confident_labels),
            identity_sizes,
            TransitScorer(table, cameras.transits, config),
            compute_geometry_evidence(table, trajectories, cameras.overlaps),
        )
        labels = initial_labels
        merges = []
        rejected = []
        neighbours = []
        for index, (appearance, is_eligible) in enumerate(stages):
            if previous:
                appearance = whiten_appearance(appearance, previous.labels)
            groups = TrackGroups(appearance, previous.neighbours[index] if previous else None)
            neighbours.append(groups.neighbours.copy())
            extractor = FeatureExtractor(groups, evidence, is_eligible)
            groups.assign_labels(labels)
            threshold = logit(min_probability)
            stage_merges, stage_rejected = merge_groups(groups, extractor, score_pairs, threshold)
            merges.append(stage_merges)
            rejected.append(stage_rejected)
            labels = groups.labels
        return _Pass(
            labels, ScoredPairs.concatenate(merges), ScoredPairs.concatenate(rejected), neighbours
        )

    cameras = relations.build_calibration(table, clocks, (), ())
    first = cluster_tracks(None, cameras, config.min_provisional_probability)
    if config.use_time and stages:
        embeddings = whiten_appearance(stages[-1].appearance, first.labels).embeddings
        cameras = relations.calibrate_cameras(
            table, trajectories, embeddings, first.labels, clocks, calibration or cameras, config
        )
    second = cluster_tracks(first, cameras, config.min_provisional_probability)
    cameras = relations.refit_calibration(table, trajectories, cameras, second.labels, config)
    labels, merges, rejected, _ = cluster_tracks(second, cameras, config.min_probability)

    _, first_tracks, inverse = np.unique(labels, return_index=True, return_inverse=True)
    identities = np.argsort(np.argsort(first_tracks))[inverse]
    runners_up = _select_runners_up(rejected, identities, cannot_link, config.runner_up_count)
    return LinkResult(identities, _to_links(merges), _to_links(runners_up), cameras)


def _apply_confident_merges(labels: Indices, merges: ScoredPairs) -> Indices:
    """Returns the partition that the priors are estimated from.

    Doubtful merges would raise the priors, and thereby their own probability in the next pass.
    """
    confident_pairs = merges.pairs[merges.log_odds > logit(_MIN_CONFIDENT_PROBABILITY)]
    pairs = np.concatenate([np.column_stack([np.arange(len(labels)), labels]), confident_pairs])
    return np.asarray(connected_components(build_symmetric_matrix(pairs, 1, len(labels)))[1])


def _build_colour_and_greyscale_stages(table: TrackTable) -> list[_Stage]:
    """Tracks with colour are linked in colour. The others are then added, all in greyscale."""
    stages = []
    has_colour = np.bincount(table.crops.tracks, minlength=len(table)) > 0
    if has_colour.any():
        stages.append(_Stage(compute_track_appearance(table.crops, table.cameras), has_colour))
    if table.greyscale_crops and not has_colour.all():
        # Infrared light differs from converted daylight as one camera does from another.
        domains = 2 * table.cameras + has_colour
        stages.append(_Stage(compute_track_appearance(table.greyscale_crops, domains), ~has_colour))
    return stages


def _build_constrained_partition(
    table: TrackTable, constraints: LinkConstraints
) -> tuple[Indices, csr_array]:
    """Returns the partition that `must_link` implies, and the matrix of all cannot-link pairs."""
    must_link, cannot_link = (
        table.check_pairs(name, pairs) for name, pairs in constraints._asdict().items()
    )
    _, labels = connected_components(build_symmetric_matrix(must_link, 1, len(table)))
    contradictions = cannot_link[labels[cannot_link[:, 0]] == labels[cannot_link[:, 1]]]
    if len(contradictions):
        raise InputError(
            f"cannot_link holds the tracks {contradictions[0].tolist()}, which must_link joins."
        )
    all_pairs = np.concatenate([cannot_link, table.find_cooccurring_pairs()])
    first_tracks = np.unique(labels, return_index=True)[1]
    return first_tracks[labels], build_symmetric_matrix(all_pairs, 1, len(table))


def _select_runners_up(
    rejected: ScoredPairs, identities: Indices, cannot_link: csr_array, count: int
) -> ScoredPairs:
    """Keeps the allowed pairs that are among the `count` best of either of their identities."""
    rejected = rejected.select(np.argsort(-rejected.log_odds, kind="stable"))
    ends = identities[rejected.pairs]
    keys = np.sort(ends, axis=1) @ np.array([len(identities), 1])
    forbidden_keys = identities[np.transpose(cannot_link.nonzero())] @ np.array(
        [len(identities), 1]
    )
    rows = np.sort(np.unique(keys, return_index=True)[1])
    rows = rows[(ends[rows, 0] != ends[rows, 1]) & ~np.isin(keys[rows], forbidden_keys)]
    owners = ends[rows].ravel()
    order = np.argsort(owners, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    return rejected.select(rows[ranks.reshape(-1, 2).min(1) < count])


def _to_links(scored: ScoredPairs) -> Links:
    scored = scored.select(np.argsort(-scored.log_odds, kind="stable"))
    return Links(scored.pairs, expit(scored.log_odds))
