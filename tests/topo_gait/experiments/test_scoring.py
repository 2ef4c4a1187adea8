import numpy as np
import pytest
from sklearn.metrics import roc_curve

from topo_gait.experiments.scoring import (
    Trial,
    compute_equal_error_rate,
    compute_true_match_rates,
)


@pytest.mark.parametrize("seed", range(5))
def test_error_rates_match_sklearn_roc_curve(seed):
    is_genuine = np.arange(1050) < 60
    scores = (np.random.default_rng(seed).normal(size=1050) + 2 * is_genuine).round(1)
    false_rates, true_rates, _ = roc_curve(is_genuine, scores, drop_intermediate=False)
    genuine = scores[is_genuine]
    impostor = scores[~is_genuine]
    expected_eer = np.maximum(false_rates, 1 - true_rates).min()
    assert compute_equal_error_rate(genuine, impostor) == pytest.approx(expected_eer)
    true_match_rate = compute_true_match_rates(genuine, impostor, np.array([0.01]))
    assert true_match_rate == pytest.approx(true_rates[false_rates <= 0.01].max())


def test_tie_counts_as_error():
    trial = Trial(np.arange(2), np.array([[1.0, 1.0], [0.0, 2.0]]), np.eye(2, dtype=bool))
    assert trial.ranks.tolist() == [1, 0]
