"""The same-view evaluation protocols. Each takes walks and methods, and produces result tables.

`is_test` masks the walks of the people outside the development split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from topo_gait.experiments import splits
from topo_gait.experiments.features import WalkTable
from topo_gait.experiments.method_interface import Method, fit_method
from topo_gait.experiments.scoring import (
    Trial,
    compute_cmc,
    compute_equal_error_rate,
    compute_rank_one,
    compute_true_match_rates,
    run_trial,
    summarize_repeats,
)
from topo_gait.reports.tables import Cell, Chart, Table

# By table key: the title, and the number of enrolled walks per person in each condition.
_PAPER_EXPERIMENTS = {
    "experiment_1": ("Experiment 1: four normal walks enrolled", {"normal": 4}),
    "experiment_2": (
        "Experiment 2: four normal walks, a bag and a coat enrolled",
        {"normal": 4, "bag": 1, "coat": 1},
    ),
}
_MAX_CMC_RANK = 20
_ROC_FALSE_MATCH_RATES = np.geomspace(1e-3, 1, 31)
_REPORTED_FALSE_MATCH_RATE = np.array([0.01])


def evaluate_fixed_split(
    walks: WalkTable, methods: list[Method], is_test: np.ndarray
) -> Iterator[Table]:
    """Fits on and enrols nm-01 to nm-04. Yields a table for all probes, and one for `is_test`."""
    is_gallery = splits.get_fixed_gallery_mask(walks)
    enrolled_people = np.unique(walks.person[is_gallery])
    if len(enrolled_people) < 2 or not np.isin(walks.person[~is_gallery], enrolled_people).any():
        note = "Not run: it needs 2 people with some of nm-01 to nm-04, and a further walk to test."
        yield Table("fixed", "Fixed split", note)
        return
    trials = {method.name: _run_closed_set_trial(method, walks, is_gallery) for method in methods}
    first_trial = next(iter(trials.values()))
    probe_count, person_count = first_trial.scores.shape
    ranks = np.arange(1, min(person_count, _MAX_CMC_RANK) + 1)
    curves = {name: 100 * compute_cmc(trial, ranks) for name, trial in trials.items()}
    pca_note = _describe_pca_limit(methods, walks, is_gallery)
    yield Table(
        "fixed",
        "Fixed split: nm-01 to nm-04 enrolled",
        f"Rank-1 of {probe_count} walks among {person_count} people.{pca_note}",
        {name: summarize_repeats([compute_rank_one(x, walks)]) for name, x in trials.items()},
        Chart("rank", "recognised (%)", ranks, curves),
    )
    if test_probe_count := is_test[first_trial.probe_indices].sum():
        yield Table(
            "fixed_later_people",
            f"Fixed split: the walks of people {format_range(walks.person[is_test])} alone",
            f"Rank-1 of {test_probe_count} walks, still among all {person_count} people.",
            {
                name: summarize_repeats([compute_rank_one(trial, walks, is_test)])
                for name, trial in trials.items()
            },
        )


def evaluate_random_splits(
    walks: WalkTable, methods: list[Method], repeats: int, seed: int
) -> Iterator[Table]:
    """Yields a table for each of the paper's two experiments, over `repeats` random galleries."""
    condition_masks = splits.get_condition_masks(walks)
    for key, (title, counts) in _PAPER_EXPERIMENTS.items():
        rng = np.random.default_rng(seed)
        gallery_masks = [splits.sample_gallery_mask(walks, counts, rng) for _ in range(repeats)]
        missing = [name for name in counts if not (gallery_masks[0] & condition_masks[name]).any()]
        if missing:
            yield Table(key, title, f"Not run: nobody has two {missing[0]} walks.")
            continue
        note = f"Rank-1 of the other walks: mean and standard deviation of {repeats} random draws."
        note += _describe_pca_limit(methods, walks, gallery_masks[0])
        rows = {
            method.name: summarize_repeats(_score_splits(method, walks, gallery_masks))
            for method in methods
        }
        yield Table(key, title, note, rows)


def evaluate_half_splits(walks: WalkTable, methods: list[Method]) -> Table:
    """Enrols half of each person's walks, for datasets without CASIA-B's condition names."""
    gallery_masks = splits.list_half_gallery_masks(walks)
    note = f"Rank-1 of the other walks, over {len(gallery_masks)} ways to choose the half."
    note += _describe_pca_limit(methods, walks, gallery_masks[0])
    table = Table("halves", "Half of each person's walks enrolled", note)
    for method in methods:
        accuracies = [metrics["all"] for metrics in _score_splits(method, walks, gallery_masks)]
        table.rows[method.name] = {
            "mean": Cell.from_fractions(accuracies),
            "first half enrolled": Cell.from_fractions(accuracies[0]),
            "worst": Cell.from_fractions(min(accuracies)),
        }
    return table


def evaluate_unseen_people(walks: WalkTable, methods: list[Method], is_test: np.ndarray) -> Table:
    """Fits on the development people. Reports rank-1, EER, TMR and DIR on the test people."""
    is_gallery = splits.get_fixed_gallery_mask(walks)
    chart = Chart("false matches", "true matches (%)", _ROC_FALSE_MATCH_RATES, {})
    note = (
        f"Fitted on all walks of people {format_range(walks.person[~is_test])}; tested on "
        f"{format_range(walks.person[is_test])}. Rank-1; the equal error rate of verification; "
        "true matches at 1% false ones; and in an open set, walks named rightly when 1% of "
        "strangers are named."
    )
    table = Table("unseen", "People unseen when the metric was fitted", note, chart=chart)
    for method in methods:
        fitted = fit_method(method, walks, ~is_test)
        trial = run_trial(fitted, walks, is_test & is_gallery, is_test & ~is_gallery)
        genuine = trial.scores[trial.is_genuine]
        impostor = trial.scores[~trial.is_genuine]
        # With its own person's template removed, each probe is an open-set impostor.
        top_impostor = np.where(trial.is_genuine, -np.inf, trial.scores).max(axis=1)
        rank_one_genuine = np.where(trial.ranks == 0, genuine, -np.inf)
        rate = _REPORTED_FALSE_MATCH_RATE
        metrics = compute_rank_one(trial, walks) | {
            "EER": compute_equal_error_rate(genuine, impostor),
            "verified": compute_true_match_rates(genuine, impostor, rate).item(),
            "open set": compute_true_match_rates(rank_one_genuine, top_impostor, rate).item(),
        }
        table.rows[method.name] = summarize_repeats([metrics])
        chart.lines[method.name] = 100 * compute_true_match_rates(genuine, impostor, chart.x)
    return table


def format_range(people: Sequence[str] | np.ndarray) -> str:
    return f"{people[0]} to {people[-1]}"


def _run_closed_set_trial(method: Method, walks: WalkTable, is_gallery: np.ndarray) -> Trial:
    return run_trial(fit_method(method, walks, is_gallery), walks, is_gallery, ~is_gallery)


def _score_splits(
    method: Method, walks: WalkTable, gallery_masks: list[np.ndarray]
) -> list[dict[str, float]]:
    return [
        compute_rank_one(_run_closed_set_trial(method, walks, is_gallery), walks)
        for is_gallery in gallery_masks
    ]


def _describe_pca_limit(methods: list[Method], walks: WalkTable, is_gallery: np.ndarray) -> str:
    """Returns a note if the gallery supports fewer components than the first PCA requests."""
    for method in methods:
        matcher = method.fitted_steps[-1].matcher if method.sequence_feature else None
        if (lda := getattr(matcher, "lda", None)) and lda.pca_components:
            features = walks.features[method.feature_key][is_gallery]
            fitted = replace(lda).fit(features.reshape(len(features), -1), walks.person[is_gallery])
            if fitted.pca_components_ < lda.pca_components:
                return f" So few walks support only {fitted.pca_components_} PCA components."
            break
    return ""
