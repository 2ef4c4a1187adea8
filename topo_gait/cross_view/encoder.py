"""The fitted encoder, which maps a walk from any view to an embedding."""

from typing import NamedTuple

import numpy as np

from topo_gait.cross_view.cadence import estimate_period
from topo_gait.cross_view.embeddings import (
    STRIPS,
    VIEW_OFFSET,
    assemble_embeddings,
    average_embeddings,
    compute_embedding_similarity,
)
from topo_gait.cross_view.histograms import (
    align_frames,
    compute_contour_histograms,
    find_inlier_frames,
    mirror_histograms,
)
from topo_gait.cross_view.strip_projection import StripProjection, encode_strip
from topo_gait.cross_view.view_estimation import ViewEstimator
from topo_gait.preprocessing.person_extraction import SilhouetteSequence

_SEGMENT_FRAMES = 24  # About one stride, which is enough to estimate a view.
_MAX_SEGMENTS = 8
_MIN_SEGMENT_VIEW_SIMILARITY = 0.25  # Below it for any two segments, the person has turned.
_MAX_MIRROR_PROBABILITY_RANGE = 0.999  # Above it across the segments, the person has reversed.
_MIN_MIRROR_PROBABILITY = 0.01  # Below it, the mirrored profile is not encoded.
_MIN_MATCH_Z_SCORE = 3  # Standard deviations above the mean impostor score.


class CrossValidationScores(NamedTuple):
    """The cross-view performance on people who were held out of the fit."""

    rank_one: float  # Rank-1 accuracy, from 0 to 1.
    gallery_size: int  # The number of people in the smallest fold.
    impostor_mean: float  # Of the similarity between different people's walks.
    impostor_std: float


class Encoder(NamedTuple):
    """The parameters of a fitted `ViewMetric`."""

    views: tuple[str, ...]  # The training views' names.
    person_count: int  # In the training set.
    held_out: CrossValidationScores
    view_estimator: ViewEstimator
    projections: list[StripProjection]  # One for each of `STRIPS`.
    cohort_factor: np.ndarray  # From `compute_cohort_factor`.

    @property
    def embedding_dim(self) -> int:
        return VIEW_OFFSET + len(self.views)

    def embed_walk(self, sequence: SilhouetteSequence) -> np.ndarray:
        """Returns `(3, embedding_dim)` float16 embeddings: of the whole walk, and of each half."""
        frames = align_frames(sequence)
        inliers = frames[find_inlier_frames(frames)]
        segments_per_half = np.clip(len(inliers) // (2 * _SEGMENT_FRAMES), 1, _MAX_SEGMENTS // 2)
        histograms = compute_contour_histograms(inliers, 2 * int(segments_per_half))
        first_half, second_half = histograms.reshape(2, -1, *histograms.shape[1:]).sum(axis=1)
        profiles = np.sqrt([first_half + second_half, first_half, second_half])
        period = estimate_period(frames)
        embeddings = self._encode_with_mirroring(profiles, period)
        segment_profiles = np.sqrt(histograms)
        if self._has_view_change(segment_profiles):
            segment_embeddings = self._encode_with_mirroring(segment_profiles, period)
            embeddings[0] = average_embeddings(segment_embeddings, np.ones(len(histograms)))
        return embeddings.astype(np.float16)

    def compute_similarity(self, probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """Returns the `(n, m)` similarities, from -1 to 1, of `(n, d)` and `(m, d)` embeddings."""
        return compute_embedding_similarity(
            np.asarray(probes, np.float32),
            np.asarray(gallery, np.float32),
            self.view_estimator.view_similarity,
            self.cohort_factor,
        )

    def is_same_person(self, sequences: list[SilhouetteSequence]) -> bool:
        """Returns whether every later sequence matches the first with high confidence."""
        first, *others = (self.embed_walk(sequence)[:1] for sequence in sequences)
        threshold = self.held_out.impostor_mean + _MIN_MATCH_Z_SCORE * self.held_out.impostor_std
        return bool((self.compute_similarity(first, np.vstack(others)) >= threshold).all())

    def _encode_profiles(self, profiles: np.ndarray, period: float) -> np.ndarray:
        estimate = self.view_estimator.estimate_views(profiles)
        conditions = estimate.conditions
        view_coordinates = conditions @ self.view_estimator.view_basis
        strip_embeddings = [
            encode_strip(projection, profiles[:, strip.rows], conditions, view_coordinates)
            for strip, projection in zip(STRIPS, self.projections, strict=True)
        ]
        periods = np.full(len(profiles), period)
        return assemble_embeddings(strip_embeddings, periods, estimate.probabilities)

    def _encode_with_mirroring(self, profiles: np.ndarray, period: float) -> np.ndarray:
        """Averages over both directions, which are ambiguous near the front and back views."""
        mirror_probability = self.view_estimator.estimate_mirror_probability(profiles)
        if mirror_probability.max() < _MIN_MIRROR_PROBABILITY:
            return self._encode_profiles(profiles, period)
        both_directions = np.concatenate([profiles, mirror_histograms(profiles)])
        embeddings = self._encode_profiles(both_directions, period).reshape(2, len(profiles), -1)
        weights = np.stack([1 - mirror_probability, mirror_probability], axis=1)
        return np.stack([*map(average_embeddings, embeddings.swapaxes(0, 1), weights)])

    def _has_view_change(self, segment_profiles: np.ndarray) -> bool:
        probabilities = self.view_estimator.estimate_views(segment_profiles).probabilities
        view_similarity = probabilities @ self.view_estimator.view_similarity @ probabilities.T
        mirror_probability = self.view_estimator.estimate_mirror_probability(segment_profiles)
        has_reversed = np.ptp(mirror_probability) > _MAX_MIRROR_PROBABILITY_RANGE
        return bool(has_reversed or view_similarity.min() < _MIN_SEGMENT_VIEW_SIMILARITY)
