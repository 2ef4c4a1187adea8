"""Fits an `Encoder` in closed form, on people who were recorded from several views."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from reid_core import log
from reid_core.errors import require
from reid_core.text import format_list
from reid_core.threads import map_in_threads
from topo_gait.arrays import encode_labels
from topo_gait.cross_view.cadence import estimate_period
from topo_gait.cross_view.embeddings import (
    STRIPS,
    assemble_embeddings,
    compute_cohort_factor,
    compute_embedding_similarity,
)
from topo_gait.cross_view.encoder import CrossValidationScores, Encoder
from topo_gait.cross_view.histograms import (
    PROFILE_COLUMNS,
    PROFILE_ROWS,
    align_frames,
    compute_contour_histograms,
    find_inlier_frames,
)
from topo_gait.cross_view.mask_augmentation import degrade_masks
from topo_gait.cross_view.strip_projection import (
    FOLD_COUNT,
    StripFit,
    TrainingSamples,
    fit_strip,
)
from topo_gait.cross_view.view_estimation import ViewEstimator
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence

_MIN_PEOPLE = 2 * FOLD_COUNT  # With at least two views each.
_RECOMMENDED_PEOPLE = 30
_MAX_WALKS = 40_000
_MAX_VIEWS = 100
_MAX_DEGRADED_COPIES = 2700  # The expected number over the training set.
_DEGRADED_WEIGHT = 0.1  # The degraded copies' total weight, relative to the original walks'.
_MAX_PARALLEL_STRIPS = 4  # Each needs about 0.5 GB per 10,000 walks.
_MAX_VALIDATION_WALKS = 2000  # Per fold.


class WalkFeatures(NamedTuple):
    """The features of one training walk, or of its degraded copy."""

    walk_index: int
    is_degraded: bool
    profile: np.ndarray
    period: float


def check_training_labels(people: Sequence[Hashable], views: Sequence[Hashable]) -> None:
    """Raises `InputError` if walks with these labels are too many, or have too few view pairs."""
    require(
        len(people) <= _MAX_WALKS,
        f"a metric is fitted on at most {_MAX_WALKS:,} walks, got {len(people):,}",
    )
    view_names = [*map(str, dict.fromkeys(views))]
    require(
        len(view_names) <= _MAX_VIEWS,
        f"a metric supports at most {_MAX_VIEWS} views, got {len(view_names)} views "
        f"({format_list(view_names)}): use one view name per camera, or for similar angles",
    )
    views_by_person = defaultdict(set)
    for person, view in zip(people, views, strict=True):
        views_by_person[person].add(view)
    multi_view_count = sum(len(person_views) > 1 for person_views in views_by_person.values())
    require(
        multi_view_count >= _MIN_PEOPLE,
        f"a metric needs at least {_MIN_PEOPLE} people with two views or more, got "
        f"{multi_view_count} of {len(views_by_person)}",
    )


def extract_training_features(
    walk_index: int, sequence: SilhouetteSequence, walk_count: int, seed: int
) -> list[WalkFeatures]:
    """Extracts the features of one training walk.

    Args:
        walk_index: The walk's index in the training set, which also seeds its augmentation.
        sequence: The preprocessed walk.
        walk_count: The size of the training set, which sets the probability of augmentation.
        seed: The seed of the augmentation.

    Returns:
        The walk's features, followed by those of a degraded copy if one was drawn.
    """
    features = [_extract_walk_features(walk_index, sequence, is_degraded=False)]
    rng = np.random.default_rng([walk_index, seed])
    if rng.random() * walk_count < _MAX_DEGRADED_COPIES:
        with suppress(UnusableWalk):
            degraded = degrade_masks(sequence, rng)
            features.append(_extract_walk_features(walk_index, degraded, is_degraded=True))
    return features


def fit_encoder(
    features: Iterable[WalkFeatures],
    people: Sequence[Hashable],
    views: Sequence[Hashable],
    shrinkage: float,
    seed: int,
) -> Encoder:
    """Fits an encoder, and cross-validates it over people.

    Args:
        features: The usable walks' features, in any order.
        people: The person of every walk, usable or not, by `walk_index`.
        views: The view of every walk, likewise.
        shrinkage: The ridge on each within-class covariance, as a fraction of its mean variance.
        seed: The seed of the randomised PCAs.

    Returns:
        The fitted encoder.
    """
    walk_indices, is_degraded, profiles, periods = _stack_features(features)
    is_clean = ~is_degraded
    check_training_labels(
        [people[index] for index in walk_indices[is_clean]],
        [views[index] for index in walk_indices[is_clean]],
    )
    sample_views = [views[index] for index in walk_indices]
    view_indices = encode_labels(sample_views)
    person_indices = encode_labels([people[index] for index in walk_indices])

    view_estimator = ViewEstimator.fit(profiles, view_indices, is_degraded)
    estimate = view_estimator.estimate_views(profiles)
    degraded_weight = _DEGRADED_WEIGHT * np.sum(is_clean) / max(is_degraded.sum(), 1)
    samples = TrainingSamples(
        profiles=profiles,
        people=person_indices,
        weights=np.where(is_degraded, min(degraded_weight, 1), 1).astype(np.float32),
        conditions=estimate.conditions,
        view_coordinates=estimate.conditions @ view_estimator.view_basis,
    )
    projections, out_of_fold, strip_means = zip(*_fit_strips(samples, shrinkage, seed), strict=True)
    person_count = int(person_indices.max()) + 1
    person_folds = np.arange(person_count) % FOLD_COUNT
    *fold_cohort_factors, cohort_factor = (
        compute_cohort_factor(person_embeddings[person_folds != fold])
        for fold, person_embeddings in enumerate(np.stack(strip_means, axis=2))
    )

    embeddings = assemble_embeddings(list(out_of_fold), periods, estimate.probabilities)
    held_out = _evaluate_folds(
        embeddings[is_clean],
        person_indices[is_clean],
        view_indices[is_clean],
        view_estimator.view_similarity,
        fold_cohort_factors,
    )
    if person_count < _RECOMMENDED_PEOPLE:
        log.warn(
            f"The metric was fitted on only {person_count} people; at least "
            f"{_RECOMMENDED_PEOPLE} are recommended."
        )
    view_names = tuple(map(str, dict.fromkeys(sample_views)))
    return Encoder(
        view_names, person_count, held_out, view_estimator, list(projections), cohort_factor
    )


def _extract_walk_features(
    walk_index: int, sequence: SilhouetteSequence, is_degraded: bool
) -> WalkFeatures:
    frames = align_frames(sequence)
    histograms = compute_contour_histograms(frames[find_inlier_frames(frames)])[0]
    profile = np.sqrt(histograms).astype(np.float16)
    return WalkFeatures(walk_index, is_degraded, profile, estimate_period(frames))


def _stack_features(features: Iterable[WalkFeatures]) -> tuple[np.ndarray, ...]:
    """Returns each field as an array in walk order. Profiles are freed as they are copied."""
    remaining = sorted(features, key=lambda walk: (walk.walk_index, walk.is_degraded))
    walk_indices = np.array([walk.walk_index for walk in remaining], int)
    is_degraded = np.array([walk.is_degraded for walk in remaining], bool)
    periods = np.array([walk.period for walk in remaining])
    profiles = np.empty((len(remaining), PROFILE_ROWS, PROFILE_COLUMNS), np.float16)
    while remaining:
        last = remaining.pop()
        profiles[len(remaining)] = last.profile
    return walk_indices, is_degraded, profiles, periods


def _fit_strips(samples: TrainingSamples, shrinkage: float, seed: int) -> list[StripFit]:
    """Fits one strip per thread, with BLAS limited to one thread.

    NumPy and SciPy each load their own BLAS, and the two thread pools would compete for the cores.
    """
    import scipy.linalg  # noqa: F401  # threadpoolctl limits only libraries that are loaded.
    from threadpoolctl import threadpool_limits

    strips = (samples._replace(profiles=samples.profiles[:, strip.rows]) for strip in STRIPS)
    with threadpool_limits(1, "blas"):
        results = map_in_threads(
            partial(fit_strip, shrinkage=shrinkage, seed=seed), strips, _MAX_PARALLEL_STRIPS
        )
        return [*log.track_progress(results, len(STRIPS), "Fitting strips")]


def _evaluate_folds(
    embeddings: np.ndarray,
    people: np.ndarray,
    views: np.ndarray,
    view_similarity: np.ndarray,
    cohort_factors: list[np.ndarray],
) -> CrossValidationScores:
    """Matches each walk to its nearest neighbour in each other view of its person, per fold."""
    is_correct = []
    impostor_scores = []
    gallery_sizes = []
    for fold, cohort_factor in enumerate(cohort_factors):
        indices = np.flatnonzero(people % FOLD_COUNT == fold)[:_MAX_VALIDATION_WALKS]
        scores = compute_embedding_similarity(
            embeddings[indices], embeddings[indices], view_similarity, cohort_factor
        )
        is_genuine = people[indices, None] == people[indices]
        impostor_scores.append(scores[~is_genuine])
        gallery_sizes.append(len(np.unique(people[indices])))
        for is_gallery in views[indices] == np.unique(views[indices])[:, None]:
            is_probe = ~is_gallery & is_genuine[:, is_gallery].any(axis=1)
            nearest = np.flatnonzero(is_gallery)[scores[:, is_gallery].argmax(axis=1)]
            is_correct.append(is_genuine[np.arange(len(indices)), nearest][is_probe])
    all_impostor_scores = np.concatenate(impostor_scores)
    return CrossValidationScores(
        rank_one=float(np.concatenate(is_correct).mean()),
        gallery_size=min(gallery_sizes),
        impostor_mean=float(all_impostor_scores.mean()),
        impostor_std=float(all_impostor_scores.std()),
    )
