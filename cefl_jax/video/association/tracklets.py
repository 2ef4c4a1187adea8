"""Summaries of tracklets: their motion state at each end, and their appearance.

A motion state has three components: the centre's x and y, and the logarithm of the height. Each
follows a constant-velocity model with white-noise acceleration. Lengths are in body heights, so
one set of constants serves near and distant people.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from cefl_jax.video.association.observations import Observations, normalise_rows
from cefl_jax.video.boxes import compute_centres
from cefl_jax.video.config import TrackerConfig


class EndStates(NamedTuple):
    """The state of each of `t` tracklets at its first or its last detection.

    Attributes:
        rows: `(t,)` indices of those detections.
        heights: `(t,)` recent mean heights, in stabilised pixels.
        position: `(t, 3)`.
        velocity: `(t, 3)`, a second.
        position_variance: `(t, 3)`.
        covariance: `(t, 3)`, of position and velocity.
        velocity_variance: `(t, 3)`.
    """

    rows: np.ndarray
    heights: np.ndarray
    position: np.ndarray
    velocity: np.ndarray
    position_variance: np.ndarray
    covariance: np.ndarray
    velocity_variance: np.ndarray

    def select(self, indices: np.ndarray) -> "EndStates":
        """Returns the states of these tracklets."""
        return EndStates(*(column[indices] for column in self))


@dataclasses.dataclass(frozen=True)
class Tracklets:
    """Summaries of `t` tracklets.

    Attributes:
        labels: `(n,)` tracklet index of each detection.
        heads: The states at the first detections.
        tails: The states at the last detections.
        counts: `(t,)` numbers of detections.
        support: `(t,)` seconds for which each was detected, weighted by confidence.
        confidence: `(t,)` means of `Observations.confidence`.
        confidence_rank: `(t,)` means of `Observations.confidence_rank`.
        embeddings: `(t, d)` unit mean embeddings, or zeros for a tracklet without a crop.
        head_embeddings: The same, weighted towards the first crops.
        tail_embeddings: The same, weighted towards the last crops.
        appearance_weight: `(t,)` total quality of the crops.
        appearance_consistency: `(t,)` mean cosine similarity of a tracklet's crops to each other.
    """

    labels: np.ndarray
    heads: EndStates
    tails: EndStates
    counts: np.ndarray
    support: np.ndarray
    confidence: np.ndarray
    confidence_rank: np.ndarray
    embeddings: np.ndarray
    head_embeddings: np.ndarray
    tail_embeddings: np.ndarray
    appearance_weight: np.ndarray
    appearance_consistency: np.ndarray

    @classmethod
    def from_labels(
        cls, observations: Observations, labels: np.ndarray, config: TrackerConfig
    ) -> Self:
        """Summarises the tracklets that `(n,)` consecutive `labels` from 0 define."""
        counts = np.bincount(labels)
        heads = fit_end_states(observations, labels, config, is_tail=False)
        tails = fit_end_states(observations, labels, config, is_tail=True)
        crop_labels = labels[observations.crop_rows]
        weights = observations.quality[observations.crop_rows]

        def sum_embeddings(crop_weights: np.ndarray) -> np.ndarray:
            matrix = csr_array(
                (crop_weights.astype(np.float32), (crop_labels, np.arange(len(crop_labels)))),
                (len(counts), len(crop_labels)),
            )
            return np.asarray(matrix @ observations.embeddings)

        def average_near(end: EndStates) -> np.ndarray:
            end_seconds = observations.seconds[end.rows][crop_labels]
            ages = np.abs(observations.seconds[observations.crop_rows] - end_seconds)
            return normalise_rows(
                sum_embeddings(weights / (1 + (ages / config.appearance_memory) ** 2) ** 2)
            )

        sums = sum_embeddings(weights)
        totals = np.bincount(crop_labels, weights, len(counts))
        self_products = np.bincount(crop_labels, weights**2, len(counts))
        cross_products = (sums**2).sum(1) - self_products
        cross_weights = totals**2 - self_products
        # A tracklet with few crops takes the scene's value.
        scene_consistency = (cross_products / (cross_weights + 1)).sum() / max(
            (cross_weights / (cross_weights + 1)).sum(), 1e-6
        )
        return cls(
            labels=labels,
            heads=heads,
            tails=tails,
            counts=counts,
            support=np.bincount(labels, observations.confidence)
            * observations.timeline.keyframe_interval,
            confidence=np.bincount(labels, observations.confidence) / counts,
            confidence_rank=np.bincount(labels, observations.confidence_rank) / counts,
            embeddings=normalise_rows(sums),
            head_embeddings=average_near(heads),
            tail_embeddings=average_near(tails),
            appearance_weight=totals,
            appearance_consistency=(cross_products + scene_consistency) / (cross_weights + 1),
        )


def fit_end_states(
    observations: Observations, labels: np.ndarray, config: TrackerConfig, is_tail: bool
) -> EndStates:
    """Fits a line to each tracklet, by least squares that discount boxes far from one end.

    Args:
        observations: The `n` detections.
        labels: `(n,)` consecutive tracklet indices from 0.
        config: The noise of the motion model.
        is_tail: Whether to fit at the last detection of each tracklet, or at the first.

    Returns:
        Each tracklet's state at that end.
    """
    end_rows = np.empty(labels.max() + 1, int)
    order = np.arange(len(labels))[:: 1 if is_tail else -1]
    end_rows[labels[order]] = order
    ages = observations.seconds - observations.seconds[end_rows][labels]
    rows = np.flatnonzero(np.abs(ages) <= config.motion_window)
    ages = ages[rows]
    labels = labels[rows]
    boxes = observations.boxes[rows]
    recency = np.exp(-np.abs(ages) / config.height_memory)
    heights = np.bincount(labels, recency * boxes[:, 3]) / np.bincount(labels, recency)
    units = compute_state_scales(heights)
    end_states = _convert_to_states(observations.boxes[end_rows])
    offsets = ((_convert_to_states(boxes) - end_states[labels]) / units[labels]).T
    # The errors of boxes that are close in time are correlated, and so is their process noise.
    interval = observations.timeline.keyframe_interval
    redundancy = max(1.0, config.box_error_correlation_time / interval)
    occlusion = 1 + config.occlusion_error_factor * (1 - observations.visibility[rows])
    measurement_variance = np.square(config.box_error)[:, None] * occlusion * redundancy
    later_counts = np.maximum(np.abs(ages) / interval / 2, 1)
    drift = np.array(config.acceleration_noise)[:, None] * (np.abs(ages) ** 3 / 3 * later_counts)
    weights = 1 / (measurement_variance + drift)

    def sum_by_tracklet(values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(labels, component) for component in values], axis=1)

    weight_sum = sum_by_tracklet(weights)
    age_sum = sum_by_tracklet(weights * ages)
    squared_age_sum = sum_by_tracklet(weights * ages**2) + 1 / np.square(config.velocity_prior)
    offset_sum = sum_by_tracklet(weights * offsets)
    product_sum = sum_by_tracklet(weights * offsets * ages)
    scale = units / (weight_sum * squared_age_sum - age_sum**2)
    return EndStates(
        rows=end_rows,
        heights=heights,
        position=end_states + (squared_age_sum * offset_sum - age_sum * product_sum) * scale,
        velocity=(weight_sum * product_sum - age_sum * offset_sum) * scale,
        position_variance=squared_age_sum * scale * units,
        covariance=-age_sum * scale * units,
        velocity_variance=weight_sum * scale * units,
    )


def compute_state_scales(heights: np.ndarray) -> np.ndarray:
    """Returns the `(t, 3)` size of one body height in each component of a motion state."""
    return np.column_stack([heights, heights, np.ones(len(heights))])


def _convert_to_states(boxes: np.ndarray) -> np.ndarray:
    return np.column_stack([compute_centres(boxes), np.log(boxes[:, 3])])
