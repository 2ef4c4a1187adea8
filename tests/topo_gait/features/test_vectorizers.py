import numpy as np
import pytest
from gudhi import representations
from sklearn.pipeline import make_pipeline

from topo_gait import BarcodeTransformer, InputError, PersistenceImage, PersistenceLandscape

IMAGE_OPTIONS = {"bandwidth": 0.2, "resolution": (5, 3)}


def generate_barcodes(seed):
    rng = np.random.default_rng(seed)
    return [np.sort(rng.random((size, 2)), axis=1) for size in (7, 0, 1, 30)]


@pytest.mark.parametrize(
    ("cls", "oracle", "options"),
    [
        (PersistenceImage, "PersistenceImage", IMAGE_OPTIONS),
        (PersistenceImage, "PersistenceImage", IMAGE_OPTIONS | {"weight": lambda x: x[1] ** 2}),
        (PersistenceImage, "PersistenceImage", IMAGE_OPTIONS | {"im_range": [0, 2, 0, np.nan]}),
        (PersistenceLandscape, "Landscape", {}),
        (PersistenceLandscape, "Landscape", {"resolution": 9, "sample_range": [0.1, 0.8]}),
        (PersistenceLandscape, "Landscape", {"num_landscapes": 2, "sample_range": [np.nan, 2]}),
    ],
)
def test_features_match_gudhi(cls, oracle, options):
    training = generate_barcodes(0)
    test = generate_barcodes(1)
    expected = getattr(representations, oracle)(**options).fit(training).transform(test)
    np.testing.assert_allclose(cls(**options).fit(training).transform(test), expected, atol=1e-12)


def test_pipeline_concatenates_finite_bars_of_each_barcode(get_short_walk):
    walks = [get_short_walk(person, 90) for person in range(2)]
    pipeline = make_pipeline(BarcodeTransformer(), PersistenceLandscape(2, 10))
    features = pipeline.set_output(transform="pandas").fit_transform(walks)
    top_h1 = [sample[2][1] for sample in pipeline[0].transform(walks)]
    finite = [bars[np.isfinite(bars[:, 1])] for bars in top_h1]
    expected = representations.Landscape(2, 10).fit_transform(finite)
    assert features.shape == (2, 16 * 20) and expected.any()
    np.testing.assert_allclose(features.filter(like="barcode 5 "), expected, atol=1e-12)


def test_nested_lists_equal_arrays():
    expected = PersistenceImage().fit_transform([np.array([[0, 1], [0.5, 0.7]]), np.empty((0, 2))])
    actual = PersistenceImage().fit_transform(iter([[(0, 1), (0.5, 0.7), (0, np.inf)], []]))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("transformer", "samples", "message"),
    [
        (PersistenceImage(), [np.ones((3, 8, 8))], "BarcodeTransformer"),
        (PersistenceImage(), np.ones((3, 2)), r"sample 0: .* got float64 \(2,\)"),
        (PersistenceImage(), [[(0, np.nan)]], "at most its death"),
        (PersistenceImage(), [[(1, 0)]], "at most its death"),
        (PersistenceImage(), [], "empty"),
        (PersistenceImage(), [np.ones((1, 2)), [np.ones((1, 2))] * 2], "same number"),
        (PersistenceImage(0), [[(0, 1)]], "bandwidth"),
        (PersistenceImage(resolution=20), [[(0, 1)]], "two positive integers"),
        (PersistenceImage(weight=lambda x: x), [[(0, 1)]], "one finite number"),
        (PersistenceLandscape(sample_range=(1, 0)), [[(0, 1)]], "sample_range"),
        (PersistenceLandscape(0), [[(0, 1)]], "num_landscapes"),
    ],
)
def test_invalid_input_raises_input_error(transformer, samples, message):
    with pytest.raises(InputError, match=message):
        transformer.fit_transform(samples)
