"""Projects one horizontal strip of a profile, from any view, to a view-invariant embedding.

For each cue, the strip's principal components are extended by their products with the walk's view
coordinates. A single LDA over all views then acts as a projection that varies smoothly with the
view. A further, joint LDA takes all cues' components, and so uses their correlations. Each LDA's
output is expressed by its similarity to the training people, so the outputs lie in one space and
can be summed.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from topo_gait.arrays import normalize_l2
from topo_gait.cross_view.histograms import CUE_COLUMNS
from topo_gait.lda import compute_principal_axes

CUE_WEIGHTS = {
    "body_x": 1,
    "row_x": 4,
    "speed": 2.5,
    "curvature": 1,
    "asymmetry": 1,
    "row_width": 2.5,
}
_JOINT_WEIGHT = 12  # Of the joint LDA's output, on the scale of `CUE_WEIGHTS`.
_JOINT_SHRINKAGE_RATIO = 3  # Of the joint LDA's shrinkage to that of a cue's LDA.
STRIP_DIM = 64  # The dimension of one strip's embedding.
FOLD_COUNT = 3  # For cross-validation. A person's fold is their index modulo this.
_PCA_COMPONENTS = 200
_VIEW_DEPENDENT_COMPONENTS = 130  # The leading components that are multiplied by view coordinates.
_PCA_OVERSAMPLING = 30  # Extra dimensions for the randomised PCA.
_MAX_PCA_SAMPLES = 4000
_MIN_BIN_VARIANCE = 0.1  # Of the mean variance. Bins below it are nearly always empty.


class TrainingSamples(NamedTuple):
    """Arrays with one row per training walk or degraded copy."""

    profiles: np.ndarray
    people: np.ndarray  # Consecutive person indices from 0.
    weights: np.ndarray
    conditions: np.ndarray  # `ViewEstimate.conditions`.
    view_coordinates: np.ndarray  # `conditions @ ViewEstimator.view_basis`.


class CueProjection(NamedTuple):
    """The fitted projection of one cue in one strip."""

    pca_axes: np.ndarray  # (bins, components).
    view_means: np.ndarray  # (conditions, components): each view's mean principal components.
    projection: np.ndarray  # (view-conditioned features, STRIP_DIM).


class StripProjection(NamedTuple):
    """The fitted projections of one strip."""

    cues: list[CueProjection]  # In the order of `CUE_WEIGHTS`.
    joint_axes: np.ndarray  # (all cues' components, view-dependent components).
    joint_projection: np.ndarray  # (view-conditioned features, STRIP_DIM).


class StripFit(NamedTuple):
    """The result of `fit_strip`."""

    projection: StripProjection
    out_of_fold: np.ndarray  # (samples, STRIP_DIM): embeddings by the LDAs of the other folds.
    # (FOLD_COUNT + 1, people, STRIP_DIM): each person's mean features, embedded by the LDAs that
    # hold out each fold, and last by `projection`.
    person_embeddings: np.ndarray


class _LDAStatistics(NamedTuple):
    features: np.ndarray  # (samples, d): the view-conditioned features.
    person_means: np.ndarray  # (people, d).
    within_covariances: np.ndarray  # (FOLD_COUNT, d, d).


def encode_strip(
    strip: StripProjection,
    profiles: np.ndarray,
    conditions: np.ndarray,
    view_coordinates: np.ndarray,
) -> np.ndarray:
    """Embeds one strip of `n` walks.

    Args:
        strip: The strip's projections.
        profiles: `(n, rows, PROFILE_COLUMNS)`, the strip's rows only.
        conditions: `(n, views + 1)`, from `ViewEstimate.conditions`.
        view_coordinates: `(n, k)`, the conditions in `ViewEstimator.view_basis`.

    Returns:
        `(n, STRIP_DIM)` unit vectors.
    """
    components = [
        x @ cue.pca_axes - conditions @ cue.view_means
        for x, cue in zip(_split_cues(profiles), strip.cues, strict=True)
    ]
    features = _condition_on_view(components, strip.joint_axes, view_coordinates)
    return _fuse_outputs(features, [*(x.projection for x in strip.cues), strip.joint_projection])


def fit_strip(samples: TrainingSamples, shrinkage: float, seed: int) -> StripFit:
    """Fits one strip's projections.

    Args:
        samples: The training set, whose `profiles` have only the strip's rows.
        shrinkage: The ridge on each within-class covariance, as a fraction of its mean variance.
        seed: The seed of the randomised PCAs.

    Returns:
        The projections, and the embeddings that cross-validation and the cohort need.
    """
    sqrt_weights = np.sqrt(samples.weights)[:, None]
    least_squares = np.linalg.pinv(samples.conditions * sqrt_weights, rcond=1e-3) * sqrt_weights.T
    pca_axes = []
    view_means = []
    components = []
    for x in _split_cues(samples.profiles):
        pca_axes.append(_compute_randomized_pca(x, _PCA_COMPONENTS, seed))
        uncentred = x @ pca_axes[-1]
        view_means.append(least_squares @ uncentred)
        components.append(uncentred - samples.conditions @ view_means[-1])
    joint_axes = _compute_randomized_pca(np.hstack(components), _VIEW_DEPENDENT_COMPONENTS, seed)
    statistics = [
        _compute_lda_statistics(features, samples)
        for features in _condition_on_view(components, joint_axes, samples.view_coordinates)
    ]
    out_of_fold = np.empty((len(samples.weights), STRIP_DIM), np.float32)
    person_embeddings = []
    for fold in range(FOLD_COUNT + 1):  # The last iteration holds out no fold.
        is_held_out = samples.people % FOLD_COUNT == fold
        projections = _fit_projections(statistics, np.arange(FOLD_COUNT) != fold, shrinkage)
        held_out_features = (x.features[is_held_out] for x in statistics)
        out_of_fold[is_held_out] = _fuse_outputs(held_out_features, projections)
        person_embeddings.append(_fuse_outputs((x.person_means for x in statistics), projections))
    cues = list(map(CueProjection, pca_axes, view_means, projections[:-1]))
    strip = StripProjection(cues, joint_axes, projections[-1])
    return StripFit(strip, out_of_fold, np.stack(person_embeddings))


def _split_cues(profiles: np.ndarray) -> Iterator[np.ndarray]:
    for name in CUE_WEIGHTS:
        histograms = profiles[:, :, CUE_COLUMNS[name]].astype(np.float32)
        yield normalize_l2(histograms.reshape(len(profiles), -1))


def _condition_on_view(
    components: list[np.ndarray], joint_axes: np.ndarray, view_coordinates: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields the features of each cue's LDA, and then those of the joint LDA."""
    concatenated = np.hstack(components)
    leading = [*(x[:, :_VIEW_DEPENDENT_COMPONENTS] for x in components), concatenated @ joint_axes]
    for x, view_dependent in zip([*components, concatenated], leading, strict=True):
        products = view_coordinates[:, :, None] * view_dependent[:, None]
        yield np.hstack([x, products.reshape(len(x), -1)])


def _fuse_outputs(features: Iterable[np.ndarray], projections: list[np.ndarray]) -> np.ndarray:
    outputs = zip([*CUE_WEIGHTS.values(), _JOINT_WEIGHT], features, projections, strict=True)
    total = sum(weight * normalize_l2(x @ projection) for weight, x, projection in outputs)
    return normalize_l2(np.asarray(total))


def _compute_randomized_pca(x: np.ndarray, component_count: int, seed: int) -> np.ndarray:
    """Approximates the principal axes by one step of subspace iteration (Halko et al., 2011)."""
    rng = np.random.default_rng(seed)
    x = x[rng.permutation(len(x))[:_MAX_PCA_SAMPLES]]
    variances = x.var(axis=0)
    bins = np.flatnonzero(variances >= _MIN_BIN_VARIANCE * variances.mean())
    centred = x[:, bins] - x[:, bins].mean(axis=0)
    scatter = centred.T @ centred
    sketch = scatter[:, rng.permutation(len(bins))[: component_count + _PCA_OVERSAMPLING]]
    basis = np.linalg.qr(scatter @ sketch)[0]
    eigenvectors = np.linalg.eigh(basis.T @ scatter @ basis)[1][:, ::-1]
    eigenvectors = eigenvectors[:, : min(component_count, len(x) - 1)]
    axes = np.zeros((x.shape[1], eigenvectors.shape[1]), np.float32)
    # The axes are most of a metric file and are stored as float16, so they are rounded here too.
    axes[bins] = (basis @ eigenvectors).astype(np.float16)
    return axes


def _compute_lda_statistics(features: np.ndarray, samples: TrainingSamples) -> _LDAStatistics:
    from scipy.sparse import csr_array  # Slow to import, and needed only for fitting.

    people = samples.people
    weights = samples.weights
    normalized_weights = weights / np.bincount(people, weights).astype(np.float32)[people]
    person_means = csr_array((normalized_weights, (people, np.arange(len(people))))) @ features
    residuals = (features - person_means[people]) * np.sqrt(weights)[:, None]
    covariances = []
    for fold in range(FOLD_COUNT):
        is_in_fold = people % FOLD_COUNT == fold
        fold_residuals = residuals[is_in_fold]
        covariances.append(fold_residuals.T @ fold_residuals / weights[is_in_fold].sum())
    return _LDAStatistics(features, person_means, np.array(covariances))


def _fit_projections(
    statistics: list[_LDAStatistics], fold_mask: np.ndarray, shrinkage: float
) -> list[np.ndarray]:
    """Fits each LDA on the folds in `fold_mask`, and rotates all into a common basis."""
    person_mask = fold_mask[np.arange(len(statistics[0].person_means)) % FOLD_COUNT]
    shrinkages = [shrinkage] * len(CUE_WEIGHTS) + [_JOINT_SHRINKAGE_RATIO * shrinkage]
    solutions = [
        _compute_weighted_discriminants(
            x.person_means[person_mask], x.within_covariances[fold_mask].mean(axis=0), lda_shrinkage
        )
        for x, lda_shrinkage in zip(statistics, shrinkages, strict=True)
    ]
    basis = compute_principal_axes(np.vstack([loadings for _, loadings in solutions]), STRIP_DIM)[1]
    basis = np.pad(basis, [(0, 0), (0, STRIP_DIM - basis.shape[1])])
    return [directions @ (normalize_l2(loadings) @ basis) for directions, loadings in solutions]


def _compute_weighted_discriminants(
    person_means: np.ndarray, within_covariance: np.ndarray, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(d, k)` discriminant directions, and their `(k, people)` loadings.

    Both are weighted by the square root of the direction's between-person fraction of variance.
    """
    from scipy.linalg import solve_triangular

    dimension = len(within_covariance)
    ridge = shrinkage * within_covariance.trace() / dimension + 1e-9
    cholesky = np.linalg.cholesky(within_covariance + ridge * np.eye(dimension, dtype=np.float32))
    whitened = solve_triangular(cholesky, (person_means - person_means.mean(axis=0)).T, lower=True)
    variances, loadings = compute_principal_axes(whitened, 2 * STRIP_DIM)
    weights = np.sqrt(variances / (len(person_means) + variances))
    directions = solve_triangular(cholesky.T, whitened @ loadings / np.sqrt(variances))
    return directions * weights, (loadings * weights).T
