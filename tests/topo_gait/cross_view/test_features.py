import numpy as np
import pytest
from scipy.linalg import eigh, subspace_angles

from topo_gait.arrays import normalize_l2
from topo_gait.cross_view.cadence import encode_cadence, estimate_period
from topo_gait.cross_view.contours import ContourPoints, find_contour_points
from topo_gait.cross_view.embeddings import (
    STRIPS,
    assemble_embeddings,
    compute_cohort_factor,
    compute_embedding_similarity,
)
from topo_gait.cross_view.histograms import (
    CUE_COLUMNS,
    CUES,
    align_frames,
    compute_contour_histograms,
    find_inlier_frames,
    mirror_histograms,
)
from topo_gait.cross_view.strip_projection import STRIP_DIM, _compute_weighted_discriminants
from topo_gait.preprocessing.direction import preprocess_walk


def test_contour_of_growing_disc_has_analytic_orientation_and_speed():
    y, x = np.mgrid[:64, :48] - np.array([31.5, 23.5])[:, None, None]
    discs = [np.clip(radius + 0.5 - np.hypot(y, x), 0, 1) for radius in (11.7, 12, 12.3)]
    points = find_contour_points((255 * np.array(discs)).astype(np.uint8))
    points = ContourPoints(*(field[points.frame == 1] for field in points))
    expected_orientation = np.arctan2(31.5 - points.row, 23.5 - points.column) / (2 * np.pi)
    assert abs((points.orientation - expected_orientation + 0.5) % 1 - 0.5).max() < 0.01
    assert np.average(points.speed, weights=points.length) == pytest.approx(0.3, rel=0.1)
    assert (points.curvature < 0).all() and abs(points.asymmetry).mean() < 0.1


def test_mirrored_histograms_equal_histograms_of_mirrored_frames(get_short_walk):
    frames = align_frames(preprocess_walk(get_short_walk(0, 55)))
    actual = mirror_histograms(compute_contour_histograms(frames, segment_count=2))
    expected = compute_contour_histograms(frames[:, :, ::-1].copy(), segment_count=2)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("width", "expected_bin"), [(8, 3), (14, 6), (22, 10)])
def test_row_width_histogram_peaks_at_width_of_rectangle(width, expected_bin):
    frames = np.zeros((2, 64, 48), np.uint8)
    frames[:, :, 10 : 10 + width] = 255
    histogram = compute_contour_histograms(frames)[0, 16, CUE_COLUMNS["row_width"]]
    by_width = histogram.reshape(CUES["row_width"].value_bins, -1).sum(axis=1)
    assert np.flatnonzero(by_width > 1e-3).tolist() == [expected_bin]


def test_cohort_normalisation_equalises_impostor_scores_of_extreme_people():
    """One trait is shared by all strips, so people with an extreme value resemble each other."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=400)
    direction = normalize_l2(rng.normal(size=(len(STRIPS), STRIP_DIM)))
    noise = rng.normal(size=(400, len(STRIPS), STRIP_DIM))
    strips = normalize_l2(noise + 4 * traits[:, None, None] * direction)
    embeddings = assemble_embeddings(
        list(strips[100:].swapaxes(0, 1)), np.full(300, np.nan), np.ones((300, 1))
    )

    def compute_tail_ratio(cohort_factor):
        scores = compute_embedding_similarity(
            embeddings, embeddings, np.zeros((1, 1)), cohort_factor
        )
        impostor_scores = scores[~np.eye(300, dtype=bool)].reshape(300, -1)
        deviations = impostor_scores.std(axis=1)
        is_extreme = abs(traits[100:]) > 1.5
        return deviations[is_extreme].mean() / deviations[~is_extreme].mean()

    raw_ratio = compute_tail_ratio(np.empty((0, 0)))
    assert raw_ratio > 2
    assert compute_tail_ratio(compute_cohort_factor(strips[:100])) < 0.75 * raw_ratio


def test_frame_with_missing_head_is_an_outlier(get_short_walk):
    frames = align_frames(preprocess_walk(get_short_walk(0, 90)))
    frames[5] = frames[5, np.linspace(12, 63, 64).astype(int)]
    assert np.flatnonzero(~find_inlier_frames(frames)).tolist() == [5]


@pytest.mark.parametrize(("stride", "view"), [(14, 90), (25, 90), (25, 0), (33, 45)])
def test_estimated_period_matches_stride_or_step(get_walk, stride, view):
    walk = get_walk(1, view=view, frames_a_stride=stride, height=48)
    period = estimate_period(align_frames(preprocess_walk(walk)))
    actual, same, slower = encode_cadence(np.array([period, stride, 1.15 * stride]))
    assert actual @ same > 0.95 and actual @ slower < 0.3


def test_discriminants_span_scipy_generalised_eigenvectors():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(4, 9))
    noise = rng.normal(size=(40, 9))
    covariance = noise.T @ noise / 40
    centred = means - means.mean(axis=0)
    expected = eigh(centred.T @ centred, covariance)[1][:, -3:]
    actual = _compute_weighted_discriminants(means, covariance, 0)[0]
    assert subspace_angles(actual, expected).max() < 1e-6
