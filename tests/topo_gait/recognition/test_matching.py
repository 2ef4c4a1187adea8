import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from topo_gait import LDA
from topo_gait.recognition.matching import (
    NearestMeanMatcher,
    compute_angular_distances,
    compute_cosine_distances,
    compute_squared_distances,
)

SIGNATURES = np.random.default_rng(0).random((40, 3, 5))
CLASSES = np.arange(40) % 4
ANGULAR_MATCHER = NearestMeanMatcher(compute_angular_distances)
COSINE_MATCHER = NearestMeanMatcher(compute_cosine_distances)
LDA_MATCHER = NearestMeanMatcher(compute_squared_distances, LDA())


def fit_and_score(matcher, signatures=SIGNATURES):
    matcher = matcher.fit(signatures, CLASSES)
    return matcher.compute_scores(signatures, matcher.compute_templates(signatures, CLASSES))


def test_angular_and_cosine_distances_are_summed_over_rows():
    means = np.stack([SIGNATURES[index == CLASSES].mean(axis=0) for index in range(4)])
    distances = np.stack([cdist(SIGNATURES[:, row], means[:, row], "cosine") for row in range(3)])
    angles = np.arccos(1 - distances)
    np.testing.assert_allclose(-fit_and_score(COSINE_MATCHER), distances.sum(axis=0))
    np.testing.assert_allclose(-fit_and_score(ANGULAR_MATCHER), angles.sum(axis=0))


def test_lda_matcher_predictions_match_sklearn():
    samples = SIGNATURES.reshape(40, -1)
    expected = LinearDiscriminantAnalysis().fit(samples, CLASSES).predict(samples)
    np.testing.assert_array_equal(fit_and_score(LDA_MATCHER).argmax(1), expected)


@pytest.mark.parametrize("matcher", [ANGULAR_MATCHER, LDA_MATCHER])
def test_matcher_supports_jax_arrays(matcher):
    scores = fit_and_score(matcher, jnp.asarray(SIGNATURES))
    assert isinstance(scores, jax.Array)
    np.testing.assert_allclose(scores, fit_and_score(matcher), rtol=1e-3, atol=1e-3)


def test_empty_barcode_gives_finite_scores():
    assert np.isfinite(fit_and_score(ANGULAR_MATCHER, SIGNATURES * [[1], [0], [1]])).all()
