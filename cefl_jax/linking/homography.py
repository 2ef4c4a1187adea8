"""Robust estimation of the ground-plane homography between two cameras.

The samples of RANSAC are whole pairs of tracks, not single points, because all points of a wrong
match are outliers together. OpenCV is an optional dependency, and has no such estimator.

Reference: Hartley and Zisserman, Multiple View Geometry, 2nd edition, sections 4.2.6 and 4.7.
"""

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

from cefl_jax.linking.tracks import TrackPairs, Values
from cefl_jax.linking.trajectories import PointPairs, Trajectories

Homography = Float[np.ndarray, "3 3"]

_PAIRS_PER_HYPOTHESIS = 3  # Two straight paths determine a homography, but poorly.
_LOCAL_ITERATIONS = 3  # Refits of the best hypothesis to its inliers.
_MAX_EVALUATIONS = 15  # Of the residuals, in the nonlinear refinement.
_TINY = 1e-30  # Keeps a variance positive where a point maps to infinity.


def compute_transfer_errors(
    homographies: Float[np.ndarray, "*h 3 3"], points: PointPairs
) -> Float[np.ndarray, "*h pairs"]:
    """Returns each pair's median Sampson error, in box heights.

    Unlike the error in one image, it allows for the other camera's noise, which an oblique view
    magnifies. Between two equal views, it is the distance between the foot points.
    """
    errors = np.hypot(*_compute_residuals(homographies, points))
    return np.asarray(np.sort(errors, axis=-1)[..., errors.shape[-1] // 2])


def score_errors(errors: Float[np.ndarray, "*h pairs"], max_error: float) -> np.ndarray:
    """Returns the MSAC score: the number of inliers, each discounted by its squared error."""
    return np.asarray(np.maximum(1 - (errors / max_error) ** 2, 0).sum(-1))


def fit_homography(
    points: PointPairs, max_error: float, hypothesis_count: int, rng: np.random.Generator
) -> tuple[Homography, float]:
    """Fits a homography from the first camera to the second by locally optimised RANSAC.

    Args:
        points: At least one pair.
        max_error: The transfer error up to which a pair is an inlier, in box heights.
        hypothesis_count: The number of random samples.
        rng: Draws the samples.

    Returns:
        The homography and its `score_errors`.
    """
    first_transform, second_transform = map(_get_normalising_transform, points)
    source = _to_homogeneous(points.first) @ first_transform.T
    target = _to_homogeneous(points.second) @ second_transform.T
    zeros = np.zeros_like(source)
    x_rows = np.concatenate([source, zeros, -target[..., :1] * source], axis=-1)
    y_rows = np.concatenate([zeros, source, -target[..., 1:2] * source], axis=-1)
    rows = np.concatenate([x_rows, y_rows], axis=1)
    normal_matrices = np.swapaxes(rows, 1, 2) @ rows

    def solve_dlt(summed_matrices: np.ndarray) -> np.ndarray:
        solutions = np.linalg.eigh(summed_matrices)[1][..., 0].reshape(-1, 3, 3)
        return np.asarray(np.linalg.inv(second_transform) @ solutions @ first_transform)

    samples = rng.integers(len(rows), size=(hypothesis_count, _PAIRS_PER_HYPOTHESIS))
    hypotheses = solve_dlt(normal_matrices[samples].sum(1))
    for _ in range(_LOCAL_ITERATIONS + 1):
        errors = compute_transfer_errors(hypotheses, points)
        scores = score_errors(errors, max_error)
        best = scores.argmax()
        homography = hypotheses[best]
        weights = np.maximum(1 - (errors[best] / (2 * max_error)) ** 2, 0) ** 2
        refitted = solve_dlt(np.tensordot(weights, normal_matrices, 1))
        hypotheses = np.concatenate([homography[None], refitted])
    return homography, float(scores[best])


def refine_homography(
    trajectories: Trajectories,
    pairs: TrackPairs,
    homography: Homography,
    offset: float,
    offset_scale: float,
    error_scale: float,
) -> tuple[Homography, float]:
    """Minimises the Sampson error over the homography and the clock offset.

    Args:
        trajectories: The foot points.
        pairs: Matches, mostly inliers.
        homography: The starting value.
        offset: The starting value of the second camera's clock minus the first's.
        offset_scale: The expected size of the offset's error. With 0, the offset stays fixed.
        error_scale: The scale of the Cauchy loss, in box heights.

    Returns:
        The homography, with unit Frobenius norm, and the offset.
    """
    first_transform = _get_normalising_transform(trajectories.sample_points(pairs, offset).first)
    inverse_transform = np.linalg.inv(first_transform)

    def unpack_parameters(parameters: Values) -> tuple[Homography, float]:
        update = np.eye(3) + np.append(parameters[:8], 0).reshape(3, 3)
        updated = homography @ inverse_transform @ update @ first_transform
        return updated / np.linalg.norm(updated), float(offset + offset_scale * parameters[8])

    points_by_offset: dict[float, PointPairs] = {}

    def compute_residuals(parameters: Values) -> Values:
        updated_homography, updated_offset = unpack_parameters(parameters)
        if updated_offset not in points_by_offset:
            points_by_offset[updated_offset] = trajectories.sample_points(pairs, updated_offset)
        return np.ravel(_compute_residuals(updated_homography, points_by_offset[updated_offset]))

    solution = least_squares(
        compute_residuals,
        np.zeros(9),
        loss="cauchy",
        f_scale=error_scale,
        ftol=1e-4,
        max_nfev=_MAX_EVALUATIONS,
    )
    return unpack_parameters(solution.x)


def _compute_residuals(
    homographies: np.ndarray, points: PointPairs
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the algebraic residuals, whitened for noise proportional to the box heights."""
    h = np.moveaxis(homographies, (-2, -1), (0, 1))[..., None, None]
    x, y, first_height = np.moveaxis(points.first, -1, 0)
    u, v, second_height = np.moveaxis(points.second, -1, 0)
    depth = h[2, 0] * x + h[2, 1] * y + h[2, 2]
    u_residual = h[0, 0] * x + h[0, 1] * y + h[0, 2] - u * depth
    v_residual = h[1, 0] * x + h[1, 1] * y + h[1, 2] - v * depth
    du_dx = h[0, 0] - u * h[2, 0]
    du_dy = h[0, 1] - u * h[2, 1]
    dv_dx = h[1, 0] - v * h[2, 0]
    dv_dy = h[1, 1] - v * h[2, 1]
    first_variance = first_height**2 / 2
    second_variance = (second_height * depth) ** 2 / 2 + _TINY
    u_variance = first_variance * (du_dx**2 + du_dy**2) + second_variance
    v_variance = first_variance * (dv_dx**2 + dv_dy**2) + second_variance
    covariance = first_variance * (du_dx * dv_dx + du_dy * dv_dy)
    slope = covariance / u_variance
    remaining_variance = np.maximum(v_variance - slope * covariance, second_variance)
    return (
        u_residual / np.sqrt(u_variance),
        (v_residual - slope * u_residual) / np.sqrt(remaining_variance),
    )


def _to_homogeneous(points: np.ndarray) -> np.ndarray:
    return np.concatenate([points[..., :2], np.ones_like(points[..., :1])], axis=-1)


def _get_normalising_transform(points: np.ndarray) -> Homography:
    coordinates = points[..., :2].reshape(-1, 2)
    centre = coordinates.mean(0)
    scale = 1 / max(float((coordinates - centre).std()), 1e-6)
    return np.array([[scale, 0, -scale * centre[0]], [0, scale, -scale * centre[1]], [0, 0, 1]])
