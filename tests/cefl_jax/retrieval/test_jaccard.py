"""The sparse Jaccard distance and re-ranking, against their definitions on dense arrays."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cefl_jax.retrieval.jaccard import jaccard_graph
from cefl_jax.retrieval.metrics import evaluate
from cefl_jax.retrieval.rerank import expand_queries, reranked_distances


def find_nearest(squared, count):
    return [[j for j in np.argsort(row)[:count] if np.isfinite(row[j])] for row in squared]


def find_reciprocal(squared, k):
    lists = find_nearest(squared, k + 1)
    return [{j for j in near if i in lists[j]} for i, near in enumerate(lists)]


def compute_dense_jaccard(squared, members, averaged):
    weights = np.zeros_like(squared)
    for i, group in enumerate(map(list, members)):
        weights[i, group] = np.exp(-squared[i, group]) / np.exp(-squared[i, group]).sum()
    encodings = np.stack([weights[group].mean(axis=0) for group in averaged])
    return np.stack(
        [1 - np.minimum(c, encodings).sum(1) / np.maximum(c, encodings).sum(1) for c in encodings]
    )


def compute_plain_jaccard(squared, k1, k2):
    cores = find_reciprocal(squared, k1 // 2)
    members = [
        group.union(*(cores[j] for j in group if len(cores[j] & group) > 2 / 3 * len(cores[j])))
        for group in find_reciprocal(squared, k1)
    ]
    return compute_dense_jaccard(squared, members, find_nearest(squared, k2))


def compute_camera_aware_jaccard(squared, cameras):
    same = np.where(cameras[:, None] == cameras, squared, np.inf)
    other = np.where(cameras[:, None] != cameras, squared, np.inf)
    members = [
        a | b for a, b in zip(find_reciprocal(same, 5), find_reciprocal(other, 20), strict=True)
    ]
    averaged = [a + b for a, b in zip(find_nearest(same, 2), find_nearest(other, 4), strict=True)]
    return compute_dense_jaccard(squared, members, averaged)


def to_dense(graph):
    dense = np.ones(graph.shape)
    edges = graph.tocoo()
    dense[edges.row, edges.col] = edges.data
    return dense


@pytest.mark.parametrize("people", [1, 25])
@pytest.mark.parametrize("cameras", [1, 3])
def test_graph_equals_the_definition(generate_crops, people, cameras):
    features, _, camera_ids = generate_crops(people, crops=7, cameras=cameras, noise=1.0)
    squared = cdist(features, features, "sqeuclidean")
    expected = (
        compute_camera_aware_jaccard(squared, camera_ids)
        if cameras > 1
        else compute_plain_jaccard(squared, 30, 6)
    )
    graph = jaccard_graph(features, camera_ids, max_distance=1.0, max_neighbours=len(features))
    np.testing.assert_allclose(to_dense(graph), expected, atol=1e-5)


def test_limits_keep_the_smallest_distances(generate_crops):
    features = generate_crops(25, crops=7).features
    full = to_dense(jaccard_graph(features, max_distance=1.0, max_neighbours=len(features)))
    truncated = to_dense(jaccard_graph(features, max_distance=0.5, max_neighbours=6))
    expected = np.sort(np.where(full <= 0.5, full, 1))[:, :6]
    np.testing.assert_array_equal(np.sort(truncated)[:, :6], expected)
    assert (np.sort(truncated)[:, 6:] == 1).all()


def test_duplicates_do_not_make_the_graph_dense():
    graph = jaccard_graph(np.ones((600, 32)), max_neighbours=20)
    assert graph.nnz == 600 * 20
    assert np.isfinite(graph.data).all()


def test_reranking_equals_the_definition(generate_crops):
    features = 3 * generate_crops(36, crops=10, noise=1.0).features
    squared = cdist(features, features, "sqeuclidean")
    squared /= squared.max(axis=1, keepdims=True)
    expected = 0.7 * compute_plain_jaccard(squared, 20, 6) + 0.3 * squared
    actual = np.concatenate(list(reranked_distances(features[:260], features[260:])))
    np.testing.assert_allclose(actual, expected[:260, 260:], atol=1e-5)


def test_reranking_and_expansion_raise_the_score(generate_crops):
    data = generate_crops(noise=1.0)
    query = [part[:80] for part in data]
    gallery = [part[80:] for part in data]
    plain = evaluate(*query, *gallery)
    reranked = evaluate(*query, *gallery, rerank=True)
    expanded = evaluate(expand_queries(query[0], gallery[0]), *query[1:], *gallery)
    assert min(reranked.mean_ap, expanded.mean_ap) > plain.mean_ap + 0.02
    assert "re-ranked" in reranked.protocol


def test_reranking_identical_features_keeps_the_gallery_order():
    scores = evaluate(np.ones((1, 32)), [1], None, np.ones((2, 32)), [2, 1], None, rerank=True)
    assert scores.mean_ap == 0.5


def test_expansion_weights_neighbours_by_their_cosine():
    expanded = expand_queries([[2, 0]], [[0.6, 0.8], [-1, 0]], k=2, power=2)
    expected = np.array([1 + 0.36 * 0.6, 0.36 * 0.8])
    np.testing.assert_allclose(expanded[0], expected / np.linalg.norm(expected), rtol=1e-5)
