"""Finds whether two cameras overlap, with their clock offset and ground-plane homography.

Matches are chosen by appearance and time, never by position. Whether a homography that was fitted
to some of them also fits the others is therefore a valid test.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import bdtr, bdtrc

from cefl_jax.linking.calibration import CameraOverlap
from cefl_jax.linking.config import LinkerConfig
from cefl_jax.linking.homography import (
    Homography,
    compute_transfer_errors,
    fit_homography,
    refine_homography,
    score_errors,
)
from cefl_jax.linking.neighbours import compute_dot_products, find_mutual_best
from cefl_jax.linking.tracks import Indices, TrackPairs, TrackTable, Values
from cefl_jax.linking.trajectories import PointPairs, Trajectories

_MIN_CONCURRENT_ANCHORS = 3  # Confident matches that an offset needs before it is searched around.
_MAX_MATCHES = 200  # For the final fit and the test.
_MAX_SEARCH_MATCHES = 48  # For each offset of the search.
_MAX_IMPOSTOR_PAIRS = 2000  # From which the chance rate is estimated.
_SEARCH_HYPOTHESES = 24  # RANSAC samples for each offset of the search.
_FIT_HYPOTHESES = 96  # RANSAC samples at the chosen offset.
_STEP_DISTANCE = 0.5  # Box heights that a walker covers between two offsets of the search.
_SEARCH_STEPS = (3, 12)  # The search's minimum and maximum radius, in steps.
_AMBIGUITY_STEPS = 4  # The shift of the offset that must fit clearly worse.
_MAX_AMBIGUITY = 0.8  # The shifted offset's score, as a fraction of the best.
_MIN_PATH_SPREAD = 2.0  # Distance of foot points from their principal axis, in match errors.
_MIN_CHANCE_RATE = 0.03  # A floor, since few impostor pairs can underestimate it.
_STABILITY_BLOCKS = 8  # Chronological blocks, in each of which the homography must hold.
_STABILITY_LEVEL = 0.02  # Significance level at which a block rejects it.
_MIN_MATCH_ERROR = 0.02  # Box heights: no detector is more precise.
_MIN_ERROR_SCALE = 0.3  # Of the logistic distribution of a match's log error.


class OffsetHypotheses(NamedTuple):
    """Candidates for the second camera's clock minus the first's."""

    offsets: Sequence[float]
    is_exact: bool
    """If so, there is one offset, and it is neither searched around nor refined."""


class _Fit(NamedTuple):
    homography: Homography
    offset: float


class OverlapEstimator:
    """Estimates and tests the overlap of one pair of cameras."""

    def __init__(
        self,
        table: TrackTable,
        trajectories: Trajectories,
        embeddings: Float[np.ndarray, "tracks dim"],
        cameras: tuple[int, int],
        anchors: TrackPairs,
        config: LinkerConfig,
    ) -> None:
        """`anchors` are confident matches from appearance alone, one for each person."""
        self._names = table.camera_names[cameras[0]], table.camera_names[cameras[1]]
        self._trajectories = trajectories
        self._embeddings = embeddings
        self._cameras = cameras
        self._anchors = anchors
        self._config = config
        self._max_error = config.max_transfer_error
        self._rng = np.random.default_rng(0)

    def estimate_overlap(
        self, hypotheses: OffsetHypotheses, previous: CameraOverlap | None
    ) -> CameraOverlap | None:
        """Returns the overlap, or None if no homography passes every test.

        Args:
            hypotheses: Approximate clock offsets.
            previous: This pair's overlap in an earlier recording. Its homography is tested on all
                matches, so it needs fewer than a new one.
        """
        min_anchor_count = 0 if previous else _MIN_CONCURRENT_ANCHORS
        centres = [
            offset
            for offset in hypotheses.offsets
            if len(self._select_concurrent(self._anchors, offset)) >= min_anchor_count
        ]
        if not centres:
            return None
        speed = max(map(self._trajectories.estimate_speed, self._cameras))
        if not speed:
            return None
        step = 0.0 if hypotheses.is_exact else _STEP_DISTANCE / speed
        overlap = self._estimate_from(centres, step, None)
        if not overlap and previous:
            return self._estimate_from(centres, step, previous.homography)
        return overlap

    def _estimate_from(
        self, centres: Sequence[float], step: float, stored: Homography | None
    ) -> CameraOverlap | None:
        min_count = self._config.min_match_count if stored is None else _MIN_CONCURRENT_ANCHORS
        fit, trial_count = self._search_offsets(centres, step, stored, min_count)
        if fit is None or len(matches := self._find_matches(fit.offset)) < min_count:
            return None
        if stored is None:
            # Each half of the recording is predicted from the other, which a moving camera fails.
            earlier, later = np.array_split(matches, 2)
            half_errors = [
                self._compute_errors(tested, self._fit_matches(fitted, fit.offset, step))
                for fitted, tested in ((later, earlier), (earlier, later))
            ]
            fit = self._fit_matches(matches, fit.offset, step)
        else:
            half_errors = [self._compute_errors(matches, fit)]
        errors = np.concatenate(half_errors)
        inliers = matches[self._compute_errors(matches, fit) < self._max_error]
        if len(inliers) < min_count:
            return None

        impostor_errors = self._compute_impostor_errors(inliers, fit)
        chance_rate = max(
            _MIN_CHANCE_RATE, *(np.mean(x < self._max_error) for x in impostor_errors if len(x))
        )
        level = (self._config.significance_level / trial_count) ** (1 / len(half_errors))
        for tested_errors in half_errors:
            inlier_count = int((tested_errors < self._max_error).sum())
            if bdtrc(inlier_count - 1, len(tested_errors), chance_rate) > level:
                return None

        lower, median, upper = np.quantile(errors[errors < 2 * self._max_error], [0.25, 0.5, 0.75])
        match_error = max(float(median), _MIN_MATCH_ERROR)
        outlier_rate = self._estimate_outlier_rate(fit)
        if outlier_rate > self._config.max_overlap_outlier_rate:
            return None
        if stored is None and self._is_degenerate(inliers, fit, step, match_error):
            return None
        return CameraOverlap(
            *self._names,
            offset=fit.offset,
            homography=fit.homography,
            match_count=len(errors),
            inlier_count=int((errors < self._max_error).sum()),
            chance_rate=float(chance_rate),
            match_error=match_error,
            # A logistic distribution's interquartile range is log(9) scales.
            match_error_scale=max(
                float(np.log(max(upper, 1e-6) / max(lower, 1e-6)) / np.log(9)), _MIN_ERROR_SCALE
            ),
            impostor_error=float(np.median(np.concatenate(impostor_errors))),
            outlier_rate=outlier_rate,
        )

    def _search_offsets(
        self, centres: Iterable[float], step: float, stored: Homography | None, min_count: int
    ) -> tuple[_Fit | None, int]:
        """Returns the best fit on a grid around each of `centres`, and the grid's size."""
        scored_fits = []
        searched_ranges: list[tuple[float, float]] = []
        for centre in centres:
            matches = self._find_matches(centre, _MAX_SEARCH_MATCHES)
            if len(matches) < min_count:
                continue
            # People cross from one view into the other, so the vote errs by up to a duration.
            duration = np.median(np.diff(self._trajectories.intervals[matches.ravel()]))
            radius = int(np.clip(duration / step, *_SEARCH_STEPS)) if step else 0
            offsets = centre + step * np.arange(-radius, radius + 1)
            for offset in offsets:
                pairs = self._select_concurrent(matches, offset)
                is_searched = any(start <= offset <= stop for start, stop in searched_ranges)
                if is_searched or len(pairs) < min_count:
                    continue
                score, homography = self._score_offset(pairs, offset, stored)
                scored_fits.append((score, _Fit(homography, float(offset))))
            searched_ranges.append((offsets[0], offsets[-1]))
        if not scored_fits:
            return None, 0
        fit = max(scored_fits, key=lambda scored_fit: scored_fit[0])[1]
        if stored is not None and step:
            matches = self._find_matches(fit.offset)
            offsets = fit.offset + step * np.linspace(-0.5, 0.5, 21)
            offset = max(offsets, key=lambda x: self._score_offset(matches, x, stored)[0])
            fit = _Fit(stored, float(offset))
        return fit, len(scored_fits)

    def _score_offset(
        self, pairs: TrackPairs, offset: float, stored: Homography | None
    ) -> tuple[float, Homography]:
        # The threshold is wider than the test's, since the grid is coarse.
        max_error = 1.5 * self._max_error
        points = self._trajectories.sample_points(pairs, offset)
        if stored is not None:
            return float(score_errors(compute_transfer_errors(stored, points), max_error)), stored
        homography, score = fit_homography(points, max_error, _SEARCH_HYPOTHESES, self._rng)
        return score, homography

    def _fit_matches(self, matches: TrackPairs, offset: float, step: float) -> _Fit:
        points = self._trajectories.sample_points(matches, offset)
        homography, _ = fit_homography(points, self._max_error, _FIT_HYPOTHESES, self._rng)
        inliers = matches[compute_transfer_errors(homography, points) < 2 * self._max_error]
        if not len(inliers):
            return _Fit(homography, offset)
        scales = step, self._max_error / 4
        return _Fit(*refine_homography(self._trajectories, inliers, homography, offset, *scales))

    def _find_matches(self, offset: float, max_count: int = _MAX_MATCHES) -> TrackPairs:
        """Returns the most similar mutual nearest neighbours among concurrent tracks, by time."""
        pairs = self._trajectories.find_concurrent_pairs(self._cameras, offset)
        similarities = compute_dot_products(self._embeddings, pairs[:, 0], pairs[:, 1])
        matches = pairs[find_mutual_best(pairs[:, 0], pairs[:, 1], similarities)[:max_count]]
        return self._select_concurrent(matches, offset)

    def _select_concurrent(self, pairs: TrackPairs, offset: float) -> TrackPairs:
        starts, ends = self._trajectories.get_shared_intervals(pairs, offset).T
        order = np.argsort(starts + ends, kind="stable")
        return np.asarray(pairs[order[(starts <= ends)[order]]])

    def _compute_errors(self, pairs: TrackPairs, fit: _Fit) -> Values:
        points = self._trajectories.sample_points(pairs, fit.offset)
        return compute_transfer_errors(fit.homography, points)

    def _compute_impostor_errors(self, inliers: TrackPairs, fit: _Fit) -> tuple[Values, Values]:
        """Returns the errors of other concurrent pairs, and of the matches with swapped partners.

        The second kind exists in a sparse scene too, and is small where all walk the same path.
        """
        pairs = self._trajectories.find_concurrent_pairs(self._cameras, fit.offset)
        pairs = pairs[np.isin(pairs[:, 0], inliers[:, 0]) & np.isin(pairs[:, 1], inliers[:, 1])]
        partners = dict(inliers.tolist())
        pairs = pairs[np.array([partners[x] != y for x, y in pairs.tolist()], bool)]
        points = self._trajectories.sample_points(inliers, fit.offset)
        first, second = self._rng.integers(len(inliers), size=(2, _MAX_IMPOSTOR_PAIRS))
        is_swapped = first != second
        swapped = PointPairs(points.first[first[is_swapped]], points.second[second[is_swapped]])
        concurrent_errors = self._compute_errors(pairs[:_MAX_IMPOSTOR_PAIRS], fit)
        return concurrent_errors, compute_transfer_errors(fit.homography, swapped)

    def _estimate_outlier_rate(self, fit: _Fit) -> float:
        """Returns the fraction of concurrent anchors that `fit` contradicts.

        It is 1 if most anchors in some period are contradicted, as after a camera was moved.
        """
        anchors = self._select_concurrent(self._anchors, fit.offset)
        is_outlier = self._compute_errors(anchors, fit) > 2 * self._max_error
        for block in np.array_split(is_outlier, _STABILITY_BLOCKS):
            if bdtr(int((~block).sum()), len(block), 0.5) < _STABILITY_LEVEL:
                return 1.0
        return float((is_outlier.sum() + 0.5) / (len(anchors) + 5))

    def _is_degenerate(
        self, inliers: TrackPairs, fit: _Fit, step: float, match_error: float
    ) -> bool:
        """Returns whether the paths leave the homography or the offset undetermined."""
        for points in self._trajectories.sample_points(inliers, fit.offset):
            points = points.reshape(-1, 3)
            centred = points[:, :2] - points[:, :2].mean(0)
            normal = np.linalg.eigh(centred.T @ centred)[1][:, 0]
            spread = np.quantile(np.abs(centred @ normal) / points[:, 2], 0.75)
            if spread < _MIN_PATH_SPREAD * match_error:
                return True
        if not step:
            return False
        # In a uniform flow, a translation makes up for any offset, also between disjoint views.
        for shift in -_AMBIGUITY_STEPS * step, _AMBIGUITY_STEPS * step:
            pairs = self._select_concurrent(inliers, fit.offset + shift)
            if len(pairs) < self._config.min_match_count:
                continue
            best_score = self._score_offset(pairs, fit.offset, fit.homography)[0]
            if self._score_offset(pairs, fit.offset + shift, None)[0] > _MAX_AMBIGUITY * best_score:
                return True
        return False


def refit_overlap(
    table: TrackTable,
    trajectories: Trajectories,
    overlap: CameraOverlap,
    identities: Indices,
    config: LinkerConfig,
) -> CameraOverlap:
    """Refines an accepted homography on linked tracks, which cover more of the shared ground."""
    first, second = map(table.camera_names.index, (overlap.first_camera, overlap.second_camera))
    pairs = trajectories.find_concurrent_pairs((first, second), overlap.offset)
    pairs = pairs[identities[pairs[:, 0]] == identities[pairs[:, 1]]]
    if len(pairs) < max(overlap.inlier_count, config.min_match_count):
        return overlap
    pairs = pairs[:: len(pairs) // _MAX_MATCHES + 1]
    homography, _ = refine_homography(
        trajectories, pairs, overlap.homography, overlap.offset, 0.0, overlap.match_error
    )
    return overlap._replace(homography=homography)
