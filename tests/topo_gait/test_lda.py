import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from topo_gait import LDA, InputError


def generate_clusters(seed, class_count=6, class_size=9, dimension=20):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(class_count), class_size))
    noise = rng.normal(size=(len(labels), dimension)) @ rng.normal(size=(dimension, dimension))
    return 3 * rng.normal(size=(class_count, dimension))[labels] + noise, labels


def assert_proportional_distances(actual_points, expected_points, rtol=1e-6):
    actual = pdist(actual_points)
    expected = pdist(expected_points)
    np.testing.assert_allclose(actual / actual.mean(), expected / expected.mean(), rtol=rtol)


@pytest.mark.parametrize("dimension", [20, 90])
@pytest.mark.parametrize("seed", range(3))
def test_projection_matches_sklearn_pca_and_lda(seed, dimension):
    x, labels = generate_clusters(seed, dimension=dimension)
    x = x[5:]  # Makes the class sizes unequal.
    labels = labels[5:]
    oracle = make_pipeline(PCA(12, svd_solver="full"), LinearDiscriminantAnalysis())
    assert_proportional_distances(LDA(12).fit_transform(x, labels), oracle.fit_transform(x, labels))


@pytest.mark.parametrize("dimension", [20, 90])
def test_shrinkage_whitening_matches_sklearn(dimension):
    x, labels = generate_clusters(0, dimension=dimension)
    oracle = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(x, labels)
    means = LDA(shrinkage=0.3).fit(x, labels).transform(oracle.means_)
    whitening = np.linalg.cholesky(np.linalg.inv(oracle.covariance_))
    assert_proportional_distances(means, oracle.means_ @ whitening)


def test_jax_input_gives_jax_output():
    x, labels = generate_clusters(1)
    projected = LDA(10).fit_transform(jnp.asarray(x), labels)
    assert isinstance(projected, jax.Array)
    assert_proportional_distances(projected, LDA(10).fit_transform(x, labels), rtol=1e-2)


@pytest.mark.parametrize(("class_size", "expected_components"), [(1, 5), (2, 3)])
def test_small_training_set_reduces_pca_components(class_size, expected_components):
    x, labels = generate_clusters(2, class_size=class_size, dimension=300)
    lda = LDA(200).fit(x, labels)
    assert lda.pca_components_ == expected_components
    assert np.isfinite(lda.transform(x)).all()


@pytest.mark.parametrize("class_count", [10, 19, 40])
def test_excessive_pca_components_do_not_overfit(class_count):
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(class_count), 14)
    x = 0.6 * rng.normal(size=(class_count, 400))[labels] + rng.normal(size=(len(labels), 400))
    train_size = 4 * class_count
    pipeline = make_pipeline(LDA(200), NearestCentroid()).fit(x[:train_size], labels[:train_size])
    assert pipeline.score(x[train_size:], labels[train_size:]) > 0.9


def test_paper_split_keeps_200_components():
    x = np.random.default_rng(0).normal(size=(4 * 123, 768))
    assert LDA(200).fit(x, np.tile(np.arange(123), 4)).pca_components_ == 200


@pytest.mark.filterwarnings("ignore:Estimator LDA does not inherit", "ignore:Skipping check")
@pytest.mark.parametrize("lda", [LDA(), LDA(2, 0.5)], ids=str)
def test_passes_sklearn_estimator_checks(lda):
    check_estimator(lda)


def test_one_degree_of_freedom_keeps_all_discriminants():
    x = np.random.default_rng(0).normal(size=(51, 300))
    assert LDA(200).fit_transform(x, [*range(50), 0]).shape == (51, 49)


@pytest.mark.parametrize(
    ("lda", "x", "labels", "message"),
    [
        (LDA(), np.eye(3), [0, 0, 0], "two classes"),
        (LDA(), np.eye(3), [0, 1], "n labels"),
        (LDA(), np.full((2, 2), np.nan), [0, 1], "NaN"),
        (LDA(), np.ones((2, 2)), [0, 1], "equal"),
        (LDA(shrinkage=2), np.eye(2), [0, 1], "shrinkage"),
        (LDA(0), np.eye(2), [0, 1], "pca_components"),
    ],
)
def test_invalid_input_raises_input_error(lda, x, labels, message):
    with pytest.raises(InputError, match=message):
        lda.fit(x, labels)
