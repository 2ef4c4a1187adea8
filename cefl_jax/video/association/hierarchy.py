"""Offline association: joins tracklets over growing gaps, the most probable links first.

Each round scores all candidate links with a learned model, computes their marginal probabilities
under the constraint that an end has at most one link, and accepts the probable ones. An ambiguous
link waits for longer tracklets, whose velocity and appearance are better known.

References:
    Cetintas et al., "Unifying Short and Long-Term Tracking with Graph Hierarchies", CVPR 2023.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cefl_jax.video.association import link_features
from cefl_jax.video.association.link_features import Features, Links
from cefl_jax.video.association.observations import Observations, normalise_rows
from cefl_jax.video.association.splitting import detach_overlapping_boxes, split_tracks
from cefl_jax.video.association.tracklets import Tracklets
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.config import LinkRound, TrackerConfig
from cefl_jax.video.detections import group_indices

LinkScorer = Callable[[Features, Links, np.ndarray], np.ndarray]
"""Maps the links' features, the links and the detections' current labels to the links' log odds."""

_MESSAGE_ITERATIONS = 20
_MAX_LOG_ODDS = 25


def associate_observations(
    observations: Observations, score_links: LinkScorer, config: TrackerConfig
) -> np.ndarray:
    """Groups detections into tracks.

    Args:
        observations: The `n` detections.
        score_links: The link model.
        config: The rounds, and the motion model.

    Returns:
        `(n,)` consecutive track indices from 0. A track may hold duplicate boxes in a frame.
    """
    labels = link_unambiguous_boxes(observations, config)
    whitened = whiten_embeddings(observations, labels, config)
    for link_round in config.link_rounds:
        labels = _link_tracklets(whitened, labels, score_links, link_round, config)
    for min_contrast, max_iou in config.split_passes:
        labels = detach_overlapping_boxes(whitened, labels, max_iou, config)
        labels = split_tracks(whitened, labels, min_contrast, config)
        whitened = whiten_embeddings(observations, labels, config)
        for link_round in config.relink_rounds:
            labels = _link_tracklets(whitened, labels, score_links, link_round, config)
    for link_round in config.final_rounds:
        labels = _link_tracklets(whitened, labels, score_links, link_round, config)
    return absorb_duplicates(whitened, labels, config)


def compute_link_probabilities(
    links: Links, log_odds: np.ndarray, iterations: int = _MESSAGE_ITERATIONS
) -> np.ndarray:
    """Returns each link's marginal probability, given that no end has two links.

    Args:
        links: The candidates.
        log_odds: `(links,)`, each against leaving both of its ends unlinked.
        iterations: Of belief propagation.

    Reference:
        Williams and Lau, "Approximate evaluation of marginal association probabilities with
        belief propagation", 2014.
    """
    odds = np.exp(np.minimum(log_odds, _MAX_LOG_ODDS, dtype=float))
    availability = np.ones(len(odds))
    for _ in range(iterations):
        claims = odds / (1 + _sum_competitors(links.sources, odds * availability))
        availability = 1 / (1 + _sum_competitors(links.targets, claims))
    weights = odds * availability
    return np.asarray(weights / (1 + np.bincount(links.sources, weights)[links.sources]))


def link_unambiguous_boxes(observations: Observations, config: TrackerConfig) -> np.ndarray:
    """Returns `(n,)` tracklet indices. Adjacent keyframes' boxes join if none competes."""
    keys = observations.keys
    blocks = [np.empty((3, 0))]
    for sources, targets in link_features.pair_with_detections(
        observations, observations.boxes, keys + 1
    ):
        intervals = observations.seconds[targets] - observations.seconds[sources]
        iou = compute_iou(observations.boxes[sources], observations.boxes[targets])
        blocks.append(np.stack([sources, targets, iou])[:, intervals <= config.max_seed_interval])
    *indices, iou = np.concatenate(blocks, axis=1)
    sources, targets = np.array(indices, int)
    is_seed = iou >= config.seed_iou
    for owners in sources, targets:
        best = np.zeros(len(keys))
        np.maximum.at(best, owners, iou)
        is_contender = iou > best[owners] - config.seed_iou_margin
        is_seed &= is_contender & (np.bincount(owners, is_contender)[owners] == 1)
    return _merge_labels(np.arange(len(keys)), Links(sources[is_seed], targets[is_seed]))


def whiten_embeddings(
    observations: Observations, labels: np.ndarray, config: TrackerConfig
) -> Observations:
    """Suppresses the directions in which the embeddings of one tracklet vary.

    Those are pose, background and occlusion, as they occur in this footage. This is within-class
    covariance normalisation (Hatch et al., 2006), shrunk towards the identity.
    """
    embeddings = observations.embeddings
    crop_labels = np.unique(labels[observations.crop_rows], return_inverse=True)[1]
    counts = np.bincount(crop_labels)
    sample_count = len(embeddings) - len(counts)
    sums = np.zeros((len(counts), embeddings.shape[1]), np.float32)
    np.add.at(sums, crop_labels, embeddings)
    residuals = embeddings - (sums / counts[:, None].astype(np.float32))[crop_labels]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    if not sample_count or variances.mean() < 1e-6:
        return observations
    shrinkage = config.whitening_shrinkage + len(variances) / sample_count
    transform = axes / np.sqrt(variances / variances.mean() + shrinkage)
    return dataclasses.replace(observations, embeddings=normalise_rows(embeddings @ transform))


def _link_tracklets(
    observations: Observations,
    labels: np.ndarray,
    score_links: LinkScorer,
    link_round: LinkRound,
    config: TrackerConfig,
) -> np.ndarray:
    tracklets = Tracklets.from_labels(observations, labels, config)
    links = link_features.propose_links(observations, tracklets, link_round, config)
    if not len(links.sources):
        return labels
    features = link_features.compute_link_features(
        observations, tracklets, links, link_round, config
    )
    log_odds = score_links(features, links, labels) + config.link_bias
    # A track that is split in error can still be linked to its person, unless the parts coexist.
    # One that is joined in error cannot be repaired.
    is_duplicate = features["is_overlapping"] & (
        features["similarity"] > config.duplicate_similarity
    )
    log_odds[is_duplicate] += config.duplicate_bias
    log_odds[features["unoccluded_gap"] > np.log1p(config.max_unoccluded_gap)] = -np.inf
    probabilities = compute_link_probabilities(links, log_odds)
    accepted = np.flatnonzero(probabilities > link_round.min_probability)
    accepted = accepted[np.argsort(-probabilities[accepted], kind="stable")]
    for owners in links:  # An end keeps only its most probable link.
        accepted = accepted[np.sort(np.unique(owners[accepted], return_index=True)[1])]
    labels = _merge_labels(labels, links.select(accepted))
    return absorb_fragments(observations, labels, config) if link_round.min_support else labels


def absorb_fragments(
    observations: Observations, labels: np.ndarray, config: TrackerConfig
) -> np.ndarray:
    """Merges each tracklet that lies on the path across a longer track's gaps into that track."""
    order = np.argsort(labels, kind="stable")
    keys = observations.keys[order]
    missed_counts = np.where(np.diff(labels[order]) == 0, np.diff(keys) - 1, 0)
    pair_blocks = [np.empty((3, 0))]
    for gaps, missed_keys in link_features.expand_ranges(
        keys[:-1] + 1, keys[:-1] + 1 + missed_counts
    ):
        before = observations.boxes[order[gaps]]
        after = observations.boxes[order[gaps + 1]]
        fractions = (missed_keys - keys[gaps]) / (missed_counts[gaps] + 1)
        path = before + fractions[:, None] * (after - before)
        for owners, rows in link_features.pair_with_detections(observations, path, missed_keys):
            iou = compute_iou(path[owners], observations.boxes[rows])
            pair_blocks.append(np.stack([labels[rows], labels[order[gaps[owners]]], iou]))
    links, mean_iou = _average_overlaps(labels, np.concatenate(pair_blocks, axis=1))
    return _merge_into_best(labels, links, np.where(mean_iou > config.absorption_iou, mean_iou, 0))


def absorb_duplicates(
    observations: Observations, labels: np.ndarray, config: TrackerConfig
) -> np.ndarray:
    """Merges tracks that resemble and follow each other, and are rarely detected together.

    A duplicate box starts a second track on one person. The two then coexist, which a link cannot
    express, and which would mark them as different people for the cross-camera linker.
    """
    tracklets = Tracklets.from_labels(observations, labels, config)
    blocks = link_features.pair_with_detections(observations, observations.boxes, observations.keys)
    track_count = len(tracklets.counts)
    codes = [np.unique(labels[owners] * track_count + labels[rows]) for owners, rows in blocks]
    links = Links(*np.divmod(np.unique(np.concatenate(codes)), track_count))
    embeddings = tracklets.embeddings
    similarity = link_features.compute_dot_products(embeddings, embeddings, links)
    is_shorter = tracklets.counts[links.sources] < tracklets.counts[links.targets]
    groups = group_indices(labels)
    scores = np.zeros(len(similarity))
    for index in np.flatnonzero(is_shorter & (similarity > config.min_duplicate_similarity)):
        source_rows, target_rows = (groups[ends[index]] for ends in links)
        iou, joint_support = _compare_paths(observations, source_rows, target_rows)
        if iou > config.min_duplicate_iou and joint_support < config.max_duplicate_support:
            scores[index] = iou + similarity[index] - config.min_duplicate_score
    return _merge_into_best(labels, links, scores)


def _compare_paths(
    observations: Observations, rows: np.ndarray, other_rows: np.ndarray
) -> tuple[float, float]:
    """Compares the detections `rows` with another track, which shares a keyframe with them.

    Returns:
        Their mean IoU with its interpolated boxes while both tracks exist, and the seconds of
        confident detection for which both have a box.
    """
    other_keys = observations.keys[other_rows]
    keys = observations.keys[rows]
    is_shared = (keys >= other_keys[0]) & (keys <= other_keys[-1])
    path = [np.interp(keys[is_shared], other_keys, x) for x in observations.boxes[other_rows].T]
    iou = compute_iou(np.transpose(path), observations.boxes[rows[is_shared]])
    joint_confidence = observations.confidence[rows[np.isin(keys, other_keys)]].sum()
    return iou.mean(), joint_confidence * observations.timeline.keyframe_interval


def _average_overlaps(labels: np.ndarray, pairs: np.ndarray) -> tuple[Links, np.ndarray]:
    """Sums `(3, p)` columns of source, target and IoU, per detection of each source tracklet."""
    counts = np.bincount(labels)
    *indices, iou = pairs
    totals = coo_array((iou, tuple(np.array(indices, int))), (len(counts),) * 2)
    totals.sum_duplicates()
    links = Links(*totals.coords)
    return links, totals.data / counts[links.sources]


def _merge_into_best(labels: np.ndarray, links: Links, scores: np.ndarray) -> np.ndarray:
    """Merges each source into the longer target with the highest positive score, if it has one."""
    counts = np.bincount(labels)
    accepted = np.flatnonzero((scores > 0) & (counts[links.sources] < counts[links.targets]))
    accepted = accepted[np.argsort(-scores[accepted], kind="stable")]
    accepted = accepted[np.unique(links.sources[accepted], return_index=True)[1]]
    return _merge_labels(labels, links.select(accepted))


def _sum_competitors(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(np.bincount(owners, values)[owners] - values, 0))


def _merge_labels(labels: np.ndarray, links: Links) -> np.ndarray:
    graph = coo_array((np.ones(len(links.sources)), tuple(links)), (labels.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][labels].astype(int))
