"""Runs a method on a split, and computes identification and verification metrics."""

from typing import NamedTuple

import numpy as np

from reid_core.errors import require
from topo_gait.experiments.features import WalkTable
from topo_gait.experiments.method_interface import FittedMethod
from topo_gait.experiments.splits import get_condition_masks
from topo_gait.reports.tables import Cell


class Trial(NamedTuple):
    """The scores of `n` probes against every enrolled person."""

    probe_indices: np.ndarray  # (n,): rows of the `WalkTable`.
    scores: np.ndarray  # (n, people).
    is_genuine: np.ndarray  # (n, people).

    @property
    def ranks(self) -> np.ndarray:
        """The `(n,)` zero-based ranks of the true people. Ties count as errors."""
        genuine_scores = self.scores[self.is_genuine][:, None]
        return np.asarray((self.scores >= genuine_scores).sum(axis=1) - 1)


def run_trial(
    fitted: FittedMethod, walks: WalkTable, is_gallery: np.ndarray, is_probe: np.ndarray
) -> Trial:
    """Scores probes against a gallery.

    Args:
        fitted: The method.
        walks: All walks.
        is_gallery: The mask of the enrolled walks.
        is_probe: The mask of the probes. Those of people who are not enrolled are ignored.

    Returns:
        The scores.
    """
    people, classes = np.unique(walks.person[is_gallery], return_inverse=True)
    indices = np.flatnonzero(is_probe & np.isin(walks.person, people))
    require(len(indices), "the split has no probes: people need more walks than are enrolled")
    gallery = fitted.transform_walks(walks, is_gallery)
    scores = fitted.score_probes(gallery, classes, fitted.transform_walks(walks, indices))
    return Trial(indices, scores, walks.person[indices, None] == people)


def compute_rank_one(
    trial: Trial, walks: WalkTable, mask: np.ndarray | bool = True
) -> dict[str, float]:
    """Returns the rank-1 accuracy of the probes in `mask` per condition, and the mean of those."""
    is_correct = trial.ranks == 0
    accuracies = {}
    for condition, condition_mask in get_condition_masks(walks).items():
        is_selected = (condition_mask & mask)[trial.probe_indices]
        if is_selected.any():
            accuracies[condition] = float(is_correct[is_selected].mean())
    if len(accuracies) > 1:
        accuracies["mean"] = float(np.mean([*accuracies.values()]))
    return accuracies


def summarize_repeats(repeats: list[dict[str, float]]) -> dict[str, Cell]:
    """Returns each metric's mean and standard deviation over the repeats that have it."""
    names = dict.fromkeys(name for metrics in repeats for name in metrics)
    return {
        name: Cell.from_fractions([metrics[name] for metrics in repeats if name in metrics])
        for name in names
    }


def compute_cmc(trial: Trial, ranks: np.ndarray) -> np.ndarray:
    """Returns the cumulative match characteristic at the one-based `ranks`."""
    return np.asarray((trial.ranks[:, None] < ranks).mean(axis=0))


def compute_true_match_rates(
    genuine: np.ndarray, impostor: np.ndarray, false_match_rates: np.ndarray
) -> np.ndarray:
    """Returns the fraction of `genuine` scores accepted at each rate of `impostor` scores."""
    thresholds = np.quantile(impostor, 1 - false_match_rates, method="higher")
    return np.asarray((genuine[:, None] > thresholds).mean(axis=0))


def compute_equal_error_rate(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Returns the minimum over thresholds of the larger of the two error rates."""
    thresholds = np.append(np.sort(genuine), np.inf)
    false_non_match_rates = np.searchsorted(thresholds[:-1], thresholds) / len(genuine)
    false_match_rates = 1 - np.searchsorted(np.sort(impostor), thresholds) / len(impostor)
    return float(np.maximum(false_non_match_rates, false_match_rates).min())
