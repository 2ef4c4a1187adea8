"""Labels, augmentation and optimisation for `fit_association`."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cefl_jax.video.association.hierarchy import compute_link_probabilities
from cefl_jax.video.association.link_features import Features, Links
from cefl_jax.video.association.models import Perceptron
from cefl_jax.video.association.observations import Observations, normalise_rows
from cefl_jax.video.association.track_features import compute_track_features
from cefl_jax.video.association.tracker import build_track_boxes, select_track_members
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import Detections
from cefl_jax.video.metrics import MATCH_IOU, GroundTruth, match_boxes
from cefl_jax.video.scan import Scan

NO_PERSON = -1
_INPUT_NOISE = 0.3  # In standard deviations of a feature.
_MIN_PURITY = 0.65  # Of the votes on an end's identity. Links of other ends are omitted.
_LOOSE_IOU = 0.35  # From which a box that matches nobody one-to-one still shows a person.
_BRIEF_DURATION = 1.5  # Seconds.
_BRIEF_PERSON_WEIGHT = 4
_FRAGMENT_DURATION = 1.0  # Seconds. The target of a secondary track this long is halved.
_END_HALF_LIFE = 0.7  # Seconds over which a box's vote on the identity at an end halves.


class Batch(NamedTuple):
    """`(n, f)` inputs, their `(n,)` targets from 0 to 1, and their links, if they are links."""

    feature_names: tuple[str, ...]
    inputs: np.ndarray
    targets: np.ndarray
    links: Links | None = None


def label_detections(detections: Detections, truth: GroundTruth) -> np.ndarray:
    """Returns each detection's true ID, or `NO_PERSON`. Distractors count as people."""
    people = truth.detections[truth.is_scored | truth.is_distractor]
    identities = np.full(len(detections), NO_PERSON)
    for rows in detections.iterate_frame_slices():
        if len(present := people.select_frame(detections.frame[rows.start])):
            iou = compute_iou(detections.boxes[rows, None], present.boxes)
            identities[rows] = np.where(iou.max(1) > _LOOSE_IOU, present.track[iou.argmax(1)], -1)
            matched_rows, columns = match_boxes(iou)
            identities[rows][matched_rows] = present.track[columns]
    return identities


def label_links(
    observations: Observations,
    labels: np.ndarray,
    features: Features,
    links: Links,
) -> Batch:
    """Marks the links from each tracklet to the next one of its person.

    Links between two false tracklets are omitted, because they are neither right nor wrong.
    """
    identities = observations.detections.track
    seconds = observations.seconds
    count = labels.max() + 1
    end_identities = []
    end_seconds = []
    is_pure = []
    for sign in (1, -1):
        ends = np.full(count, -np.inf)
        np.maximum.at(ends, labels, sign * seconds)
        votes = np.zeros((count, identities.max() + 2))
        weights = observations.quality * 0.5 ** ((ends[labels] - sign * seconds) / _END_HALF_LIFE)
        np.add.at(votes, (labels, identities + 1), weights * np.where(identities < 0, 0.5, 1))
        end_identities.append(votes.argmax(1) - 1)
        is_pure.append(votes.max(1) >= _MIN_PURITY * votes.sum(1))
        end_seconds.append(sign * ends)
    source_ids = end_identities[0][links.sources]
    target_ids = end_identities[1][links.targets]
    gaps = end_seconds[1][links.targets] - end_seconds[0][links.sources]
    sizes = np.bincount(labels, observations.quality)
    # Of nearly equal gaps, the larger tracklets are the person's, and the others are duplicates.
    costs = np.abs(gaps) - 0.1 * np.log(sizes[links.sources] * sizes[links.targets])
    candidates = np.flatnonzero((source_ids == target_ids) & (source_ids != NO_PERSON))
    targets = np.zeros(len(gaps), np.float32)
    is_used = np.zeros((2, count), bool)
    for link in candidates[np.argsort(costs[candidates])]:
        ends = ([0, 1], [links.sources[link], links.targets[link]])
        if not is_used[ends].any():
            is_used[ends] = True
            targets[link] = 1
    is_known = (source_ids != NO_PERSON) | (target_ids != NO_PERSON)
    is_known &= is_pure[0][links.sources] & is_pure[1][links.targets]
    # Annotators often give a new ID to a person who returns from a long occlusion.
    is_known &= ~(
        (gaps > 0.7)
        & (features["similarity"] > 0.7)
        & ~is_used[0, links.sources]
        & ~is_used[1, links.targets]
    )
    inputs = np.array(list(features.values()), np.float32).T[is_known]
    return Batch(tuple(features), inputs, targets[is_known], links.select(is_known))


def label_tracks(
    observations: Observations, labels: np.ndarray, truth: GroundTruth, config: TrackerConfig
) -> Batch:
    """Gives each track the fraction of its boxes that match a person, as its target.

    Of two tracks on one person, the stronger gets the match. A brief fragment of a person who has
    a stronger track is discounted, because it would be counted as another person. Long tracks are
    repeated, and so is a brief person's only track, whose rejection would lose that person.
    """
    boxes = build_track_boxes(observations, select_track_members(observations, labels), config)
    boxes = boxes[np.isin(boxes.frame - 1, observations.timeline.keyframes)]
    people = truth.detections[truth.is_scored | truth.is_distractor]
    priorities = np.log1p(np.bincount(labels, observations.confidence))[boxes.track - 1]
    is_match = np.zeros(len(boxes))
    for rows in boxes.iterate_frame_slices():
        iou = compute_iou(
            boxes.boxes[rows, None], people.select_frame(boxes.frame[rows.start]).boxes
        )
        is_match[rows][match_boxes((iou >= MATCH_IOU) * (iou + priorities[rows, None]))[0]] = 1
    counts = np.bincount(boxes.track - 1)
    targets = np.bincount(boxes.track - 1, is_match) / counts
    durations = counts * observations.timeline.keyframe_interval
    is_fragment = _find_secondary_tracks(observations, labels)
    targets[is_fragment] /= 1 + (_FRAGMENT_DURATION / durations[is_fragment]) ** 2
    repeats = np.ceil(np.sqrt(durations / 0.25)).astype(int)
    repeats[~is_fragment & (targets > 0.3) & (durations < _BRIEF_DURATION)] *= _BRIEF_PERSON_WEIGHT
    features = compute_track_features(observations, labels, config)
    inputs = np.array(list(features.values()), np.float32).T
    return Batch(tuple(features), inputs.repeat(repeats, axis=0), targets.repeat(repeats))


def _find_secondary_tracks(observations: Observations, labels: np.ndarray) -> np.ndarray:
    """Marks the tracks whose main person has more boxes in another track."""
    identities = observations.detections.track
    votes = np.zeros((labels.max() + 1, identities.max() + 2))
    np.add.at(votes, (labels, identities + 1), observations.confidence)
    return votes.argmax(0)[votes.argmax(1)] != np.arange(len(votes))


def select_detections(scan: Scan, keep_mask: np.ndarray) -> Scan:
    """Returns the scan with only some of its detections."""
    crop_mask = keep_mask[scan.has_crop]
    return dataclasses.replace(
        scan,
        detections=scan.detections[keep_mask],
        has_crop=scan.has_crop[keep_mask],
        embeddings=scan.embeddings[crop_mask],
        is_greyscale=scan.is_greyscale[crop_mask],
    )


def subsample_keyframes(scan: Scan, step: int) -> Scan:
    """Returns the scan with only every `step`-th keyframe."""
    is_keyframe = np.zeros_like(scan.is_keyframe)
    is_keyframe[np.flatnonzero(scan.is_keyframe)[::step]] = True
    subsampled = select_detections(scan, is_keyframe[scan.detections.frame - 1])
    return dataclasses.replace(subsampled, is_keyframe=is_keyframe)


def augment_scan(
    scan: Scan, image_size: tuple[int, int], rng: np.random.Generator
) -> tuple[Scan, tuple[int, int]]:
    """Simulates another site: a narrower view, a pillar, fewer people, or a weaker model.

    Args:
        scan: Its detections' `track` holds their true IDs.
        image_size: The frames' height and width.
        rng: Chooses the changes.

    Returns:
        The changed scan, and its image size.
    """
    detections = scan.detections
    height, width = image_size
    centres = detections.x + detections.w / 2
    keep_mask = np.ones(len(detections), bool)
    if rng.random() < 0.6:
        left, right = np.quantile(centres, [rng.uniform(0, 0.3), rng.uniform(0.7, 1)])
        keep_mask &= (centres > left) & (centres < right)
        boxes = detections.boxes.copy()
        boxes[:, 0] = np.maximum(detections.x, left) - left
        boxes[:, 2] = np.minimum(detections.x + detections.w, right) - left - boxes[:, 0]
        motion = scan.camera_motion.copy()
        motion[:, 0] += motion[:, 2] * (left + right - width) / 2
        moved = dataclasses.replace(detections, boxes=boxes)
        scan = dataclasses.replace(scan, detections=moved, camera_motion=motion)
        width = round(right - left)
    if rng.random() < 0.6:
        half_width = rng.uniform(0.2, 0.6) * np.median(detections.h)
        keep_mask &= np.abs(centres - rng.uniform(*np.quantile(centres, [0.2, 0.8]))) > half_width
    if rng.random() < 0.3:
        keep_mask &= (rng.random(detections.track.max() + 2) < 0.35)[detections.track]
    if rng.random() < 0.2:
        noise = rng.standard_normal(scan.embeddings.shape, np.float32)
        noisy = scan.embeddings + rng.uniform(1, 4) * normalise_rows(noise)
        scan = dataclasses.replace(scan, embeddings=normalise_rows(noisy).astype(np.float16))
    scan = select_detections(scan, keep_mask)
    confidence = scan.detections.confidence ** rng.uniform(0.6, 1.4)
    rescored = dataclasses.replace(scan.detections, confidence=confidence)
    return dataclasses.replace(scan, detections=rescored), (height, width)


def fit_perceptron(
    batches: Sequence[Batch],
    hidden_size: int,
    step_count: int,
    weight_decay: float,
    seed: int,
) -> Perceptron:
    """Maximises the likelihood of the targets with AdamW, and averages the later iterates.

    A batch of links is a conditional random field over matchings, whose gradient with respect to
    the log odds is the marginal probability minus the target. Any other is logistic regression.
    """
    rng = np.random.default_rng(seed)
    feature_names = batches[0].feature_names
    sample = np.concatenate([batch.inputs[:: len(batch.inputs) // 300 + 1] for batch in batches])
    lows, highs = np.quantile(sample, [0.001, 0.999], axis=0).astype(np.float32)
    mean = sample.mean(0)
    scale = sample.std(0) + np.float32(1e-3)
    feature_count = len(feature_names)
    parameters = [
        np.float32(rng.normal(0, feature_count**-0.5, (feature_count, hidden_size))),
        np.zeros(hidden_size, np.float32),
        np.float32(rng.normal(0, 0.1, hidden_size)),
        np.zeros(feature_count, np.float32),
        np.zeros((), np.float32),
    ]
    momenta, variances, averages = ([np.zeros_like(x) for x in parameters] for _ in range(3))
    standardised = [(batch.inputs.clip(lows, highs) - mean) / scale for batch in batches]
    noise = _INPUT_NOISE * rng.standard_normal(
        (2 * max(map(len, standardised)), feature_count), np.float32
    )
    for step in range(1, step_count + 1):
        index = rng.integers(len(batches))
        _, _, targets, links = batches[index]
        inputs = standardised[index] + noise[rng.integers(len(noise) // 2) :][: len(targets)]
        hidden_weights, hidden_bias, output_weights, linear_weights, bias = parameters
        hidden = np.maximum(inputs @ hidden_weights + hidden_bias, 0)
        log_odds = hidden @ output_weights + inputs @ linear_weights + bias
        if links is None:
            probabilities = 1 / (1 + np.exp(-log_odds.clip(-30, 30)))
        else:
            probabilities = compute_link_probabilities(links, log_odds, iterations=6)
        errors = np.float32((probabilities - targets) / np.sqrt(targets.sum() + 10))
        hidden_errors = np.outer(errors, output_weights) * (hidden > 0)
        gradients = [
            inputs.T @ hidden_errors,
            hidden_errors.sum(0),
            errors @ hidden,
            errors @ inputs,
            errors.sum(),
        ]
        rate = 0.015 * min(1, 2.1 - 2 * step / step_count)
        for slot, gradient in enumerate(gradients):
            momenta[slot] += 0.1 * (gradient - momenta[slot])
            variances[slot] += 0.01 * (gradient**2 - variances[slot])
            update = momenta[slot] / (np.sqrt(variances[slot] / (1 - 0.99**step)) + 1e-6)
            decay = weight_decay * (slot in (0, 2)) + 0.1 * weight_decay * (slot == 3)
            parameters[slot] -= rate * (update + decay * parameters[slot])
            averages[slot] += (parameters[slot] - averages[slot]) / max(1, step - step_count // 2)
    hidden_weights, hidden_bias, output_weights, linear_weights, bias = averages
    return Perceptron(
        feature_names=feature_names,
        lows=lows,
        highs=highs,
        hidden_weights=hidden_weights / scale[:, None],
        hidden_bias=hidden_bias - (mean / scale) @ hidden_weights,
        output_weights=output_weights,
        linear_weights=linear_weights / scale,
        bias=np.array(bias - (mean / scale) @ linear_weights),
    )


def average_perceptrons(members: Sequence[Perceptron]) -> Perceptron:
    """Returns one network whose log odds are the mean of those of `members`."""
    return dataclasses.replace(
        members[0],
        hidden_weights=np.hstack([member.hidden_weights for member in members]),
        hidden_bias=np.hstack([member.hidden_bias for member in members]),
        output_weights=np.hstack([member.output_weights for member in members]) / len(members),
        linear_weights=np.mean([member.linear_weights for member in members], axis=0),
        bias=np.array(np.mean([member.bias for member in members])),
    )
