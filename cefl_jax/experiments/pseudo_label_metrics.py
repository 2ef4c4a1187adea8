"""Evaluates pseudo-labels against the true identities, for logging. Training never reads them."""

import numpy as np
from jaxtyping import PyTree

from cefl_jax.training.learner import Learner
from cefl_jax.training.runs import Run
from cefl_jax.training.trainer import Trainer


def evaluate_pseudo_labels(run: Run, trainer: Trainer, state: PyTree) -> dict[str, float]:
    """Returns the clustering metrics of `state`; none without both pseudo-labels and identities."""
    crops = run.dataset.train
    recipe = run.config.parts[run.config.recipe]
    if recipe.uses_identities or crops.is_models_opinion() or not isinstance(trainer, Learner):
        return {}
    if not np.array_equal(trainer.pixels.crops.paths, crops.paths):  # It trains on other images.
        return {}
    indices: PyTree = np.flatnonzero(crops.identities != "")
    labels = trainer.labels(indices, state.memory) if len(indices) > 1 else None
    if labels is None:
        return {}
    return compute_clustering_metrics(crops.identities[indices], np.asarray(labels))


def compute_clustering_metrics(identities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Computes the adjusted Rand index, the normalised mutual information and the purity.

    Args:
        identities: `(n,)` true identities.
        labels: `(n,)` cluster indices, negative for outliers.

    Returns:
        `ari` and `nmi`, for which each outlier is a singleton cluster, and `purity`. Singletons are
        always pure, so purity excludes outliers, and is omitted if all images are outliers.
    """
    from sklearn import metrics  # Slow to import.

    is_clustered = labels >= 0
    with_singletons = np.where(is_clustered, labels, -1 - np.arange(len(labels)))
    scores = {
        "ari": metrics.adjusted_rand_score(identities, with_singletons),
        "nmi": metrics.normalized_mutual_info_score(identities, with_singletons),
    }
    if is_clustered.any():
        contingency = metrics.cluster.contingency_matrix(
            identities[is_clustered], labels[is_clustered], sparse=True
        )
        scores["purity"] = contingency.max(axis=0).sum() / is_clustered.sum()
    return {name: float(score) for name, score in scores.items()}
