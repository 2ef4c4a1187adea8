"""Ranking post-processing: k-reciprocal re-ranking and query expansion."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from cefl_jax.retrieval import jaccard
from cefl_jax.retrieval.features import Features, normalise, to_cosine_similarity, validate_features
from cefl_jax.retrieval.knn.accelerator import iter_squared_distances
from cefl_jax.retrieval.neighbours import find_neighbours_and_max_distances, top_k


def reranked_distances(
    queries: Features, gallery: Features, k1: int = 20, k2: int = 6, original_share: float = 0.3
) -> Iterator[Float[np.ndarray, "b g"]]:
    """Computes k-reciprocal re-ranked distances, over the queries and the gallery together.

    Args:
        queries: Vectors of shape `(q, d)`.
        gallery: Vectors of shape `(g, d)`.
        k1: The k of the k-reciprocal neighbourhood.
        k2: The number of neighbours in local query expansion.
        original_share: The paper's lambda: the weight of the squared Euclidean distance, divided
            by the query's largest. The Jaccard distance has the remaining weight.

    Yields:
        Distances of shape `(b, g)`, for consecutive blocks of queries.

    References:
        Zhong et al., "Re-ranking Person Re-identification with k-reciprocal Encoding", CVPR 2017.
    """
    features = np.concatenate([queries, gallery])
    neighbours, max_distances = find_neighbours_and_max_distances(features, max(k1 + 1, k2))
    scales = np.maximum(max_distances**2, np.finfo(np.float32).tiny)
    ranking = jaccard.move_self_to_front(neighbours.indices)
    encoding = jaccard.encode_without_cameras(features, ranking, k1, k2, scales)
    inverted_index = encoding[len(queries) :].T.tocsr()
    start = 0
    for block in iter_squared_distances(queries, gallery):
        rows = slice(start, start + len(block))
        yield jaccard.blend_distances(
            encoding[rows], inverted_index, block, original_share / scales[rows], 1 - original_share
        )
        start = rows.stop


def expand_queries(
    queries: ArrayLike, gallery: ArrayLike, k: int = 5, power: float = 3.0
) -> Features:
    """Applies alpha-weighted query expansion.

    Args:
        queries: Vectors of shape `(q, d)`.
        gallery: Vectors of shape `(g, d)`.
        k: The number of nearest gallery items to add to each query.
        power: Alpha. Each item is weighted by its cosine similarity to this power.

    Returns:
        Unit vectors of shape `(q, d)`.

    References:
        Radenović et al., "Fine-tuning CNN Image Retrieval with No Human Annotation", 2018.
    """
    items = normalise(validate_features(gallery, "gallery features"))
    expanded = normalise(validate_features(queries, "query features", items.shape[1]))
    distances, indices = top_k(expanded, items, k)
    weights = np.maximum(to_cosine_similarity(distances), 0) ** power
    for rank_weights, rank_indices in zip(weights.T, indices.T, strict=True):
        expanded += rank_weights[:, None] * items[rank_indices]
    return normalise(expanded)
