"""Nearest neighbours by dot product, in memory that is linear in the number of vectors.

The gallery shrinks in each round of merging, and `retrieval.top_k` compiles for each new shape.
"""

import numpy as np
from jaxtyping import Float, Int

from cefl_jax.linking.tracks import Indices, Values

Embeddings = Float[np.ndarray, "n dim"]

_MAX_SIMILARITIES = 1 << 24  # Held at once during a search.
_PAIRS_PER_CHUNK = 2048  # Their gathered vectors fit in a core's cache.
_POOL_SIZE = 16  # Gallery items whose maximum is taken before the partial sort.


def find_nearest(
    queries: Embeddings, gallery: Embeddings, count: int
) -> Int[np.ndarray, "n count"]:
    """Returns the exact `min(count, len(gallery))` most similar gallery indices, in any order."""
    count = min(count, len(gallery))
    pool_size = _POOL_SIZE if len(gallery) >= 4 * count * _POOL_SIZE else 1
    pool_count = -(-len(gallery) // pool_size)
    nearest = np.empty((len(queries), count), int)
    chunk_size = min(max(1, _MAX_SIMILARITIES // len(gallery)), max(len(queries), 1))
    buffer = np.full((chunk_size, pool_size * pool_count), -np.inf, np.float32)
    for start in range(0, len(queries), chunk_size):
        chunk = queries[start : start + chunk_size]
        similarities = buffer[: len(chunk)]
        np.matmul(chunk, gallery.T, out=similarities[:, : len(gallery)])
        # The `count` best items all lie in the `count` pools with the highest maxima.
        maxima = similarities.reshape(len(chunk), pool_size, pool_count).max(1)
        pools = np.argpartition(maxima, -count, axis=1)[:, -count:]
        candidates = (pools[:, :, None] + pool_count * np.arange(pool_size)).reshape(len(chunk), -1)
        best = np.argpartition(np.take_along_axis(similarities, candidates, 1), -count, axis=1)
        nearest[start : start + chunk_size] = np.take_along_axis(candidates, best[:, -count:], 1)
    return nearest


def compute_dot_products(vectors: Embeddings, first: Indices, second: Indices) -> Values:
    """Returns the dot product of each pair of rows."""
    products = np.empty(len(first), vectors.dtype)
    for start in range(0, len(first), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        products[chunk] = np.vecdot(vectors.take(first[chunk], 0), vectors.take(second[chunk], 0))
    return products


def find_mutual_best(first: Indices, second: Indices, scores: Values) -> Indices:
    """Returns the indices of the edges that have the best score at both ends, the best first."""
    order = np.argsort(-scores, kind="stable")
    ranks = np.arange(len(order))
    first = first[order]
    second = second[order]
    best_ranks = np.full(max(first.max(initial=0), second.max(initial=0)) + 1, len(order))
    np.minimum.at(best_ranks, first, ranks)
    np.minimum.at(best_ranks, second, ranks)
    return np.asarray(order[(best_ranks[first] == ranks) & (best_ranks[second] == ranks)])
