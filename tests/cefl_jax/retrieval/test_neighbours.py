import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cefl_jax import parallel
from cefl_jax.retrieval.knn import cpu
from cefl_jax.retrieval.knn.accelerator import MAX_TILE_SIZE
from cefl_jax.retrieval.neighbours import (
    find_neighbours_and_max_distances,
    place,
    top_k,
    top_k_by_camera,
)
from reid_core.errors import InputError


@pytest.fixture(params=["cpu", "accelerator"])
def backend(request, monkeypatch):
    monkeypatch.setattr(parallel, "is_cpu_backend", lambda: request.param == "cpu")
    monkeypatch.setattr(cpu, "get_thread_count", lambda: 3)


def generate_grid_points(count, seed):
    """Returns small integers, on which float32 is exact and most distances tie."""
    return np.random.default_rng(seed).integers(-3, 4, (count, 4)).astype(np.float32)


def assert_equals_brute_force(actual, queries, gallery, k, allowed=True):
    distances = np.where(allowed, cdist(queries, gallery), np.inf)
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    expected = np.take_along_axis(distances, order, axis=1)
    np.testing.assert_array_equal(actual.indices, np.where(np.isinf(expected), -1, order))
    np.testing.assert_allclose(actual.distances, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("queries", "items", "k"),
    [(1, 1, 1), (3, 5, 9), (300, 700, 9), (70, 1500, 200), (5, 2 * MAX_TILE_SIZE + 7, 9)],
)
def test_equals_brute_force_with_ties_in_gallery_order(backend, queries, items, k):
    query_points = generate_grid_points(queries, 0)
    gallery = generate_grid_points(items, 1)
    assert_equals_brute_force(top_k(query_points, gallery, k), query_points, gallery, k)


@pytest.mark.parametrize("allowed_fraction", [0.0, 0.0001, 0.5])
@pytest.mark.parametrize("queries", [3, 5])
def test_masked_items_are_excluded(backend, allowed_fraction, queries):
    query_points = generate_grid_points(queries, 0)
    gallery = generate_grid_points(2 * MAX_TILE_SIZE + 7, 1)
    mask = np.random.default_rng(2).random(len(gallery)) < allowed_fraction
    assert_equals_brute_force(
        top_k(query_points, place(gallery), 9, mask=mask), query_points, gallery, 9, mask
    )


@pytest.mark.parametrize("same", [True, False])
def test_search_is_restricted_by_camera(backend, same):
    query_points = generate_grid_points(72, 0)
    gallery = generate_grid_points(200, 1)
    query_cameras = np.array(["gate", "hall", "rare", "unseen"] * 18)
    gallery_cameras = np.array(["gate", "hall"] * 98 + ["rare"] * 4)
    actual = top_k_by_camera(query_points, query_cameras, gallery, gallery_cameras, 9, same=same)
    assert_equals_brute_force(
        actual, query_points, gallery, 9, (query_cameras[:, None] == gallery_cameras) == same
    )


@pytest.mark.parametrize("count", [4, 300])
def test_max_distance_ignores_padding(backend, count):
    points = generate_grid_points(count, 0) + 20
    max_distances = find_neighbours_and_max_distances(points, 9)[1]
    np.testing.assert_allclose(max_distances, cdist(points, points).max(axis=1), rtol=1e-6)


HARD_TO_QUANTISE = {
    "near copies": lambda x: x[np.arange(len(x)) % 3] + 1e-5 * x,
    "far from the origin": lambda x: x + 1000,
    "lengths of every size": lambda x: x * np.logspace(-14, 14, len(x))[:, None],
    "one large entry": lambda x: np.c_[1e4 * np.sign(x[:, 0]), x],
    "zeros": lambda x: x * (x[:, :1] > 0),
}


@pytest.mark.parametrize("embedding_dim", [1, 85, 512])
@pytest.mark.parametrize("kind", HARD_TO_QUANTISE)
def test_int16_prefilter_never_drops_a_neighbour(rng, kind, embedding_dim):
    points = HARD_TO_QUANTISE[kind](rng.normal(size=(200, embedding_dim))).astype(np.float32)
    exact = cdist(points, points)
    actual, max_distances = find_neighbours_and_max_distances(points, 7)
    tolerances = {"rtol": 1e-5, "atol": 1e-18}
    np.testing.assert_allclose(actual.distances, np.sort(exact)[:, :7], **tolerances)
    np.testing.assert_allclose(
        np.take_along_axis(exact, actual.indices, 1), actual.distances, **tolerances
    )
    np.testing.assert_allclose(max_distances, exact.max(axis=1), **tolerances)


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_duplicates_are_returned_in_gallery_order(rng, queries):
    gallery = np.tile(rng.normal(size=(1, 131)), (9001, 1))
    actual = top_k(rng.normal(size=(queries, 131)), gallery, 5)
    assert (actual.indices == np.arange(5)).all()


def test_blas_prefilter_never_drops_a_neighbour(rng, monkeypatch):
    """Far from the origin, rounding reorders the distances."""
    gallery = (rng.normal(size=(1003, 130)) / 1000 + 1).astype("f")
    queries = gallery[:3] + np.float32(0.001)
    actual = top_k(queries, gallery, 5)
    monkeypatch.setattr(cpu, "_select_candidates", lambda *_: np.arange(len(gallery)))
    np.testing.assert_equal(tuple(actual), tuple(top_k(queries, gallery, 5)))


def test_empty_queries_or_gallery():
    assert top_k(generate_grid_points(0, 0), generate_grid_points(5, 1), 3).indices.shape == (0, 3)
    assert top_k(generate_grid_points(2, 0), generate_grid_points(0, 1), 3).indices.shape == (2, 0)


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (np.zeros((2, 3)), 1, "4 dimensions, got 3"),
        (np.zeros(4), 1, "shape"),
        (np.full((2, 4), np.nan), 1, "NaN"),
        ([["a"] * 4], 1, "numbers"),
        (np.zeros((2, 4)), 0, "at least 1"),
    ],
)
def test_invalid_input_is_rejected(queries, k, message):
    with pytest.raises(InputError, match=message):
        top_k(queries, generate_grid_points(5, 0), k)
