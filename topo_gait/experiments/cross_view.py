"""The standard cross-view protocol: test people are enrolled in one view and probed in another."""

from itertools import permutations

import numpy as np

from topo_gait.data.layout import Record
from topo_gait.experiments import splits
from topo_gait.experiments.features import WalkTable
from topo_gait.experiments.method_interface import FittedMethod, Method, fit_method
from topo_gait.experiments.methods import METRIC_METHOD_NAME
from topo_gait.experiments.protocols import format_range
from topo_gait.experiments.scoring import summarize_repeats
from topo_gait.reports.tables import Cell, Table

# Rank-1 for normal, bag and coat, from OpenGait's model zoo: deep networks, trained on a GPU and
# tested on CASIA-B's people 075 to 124.
_PUBLISHED_RANK_ONE = {
    "GaitSet (OpenGait)": (95.8, 90.0, 75.4),
    "GaitGL (OpenGait)": (97.4, 94.5, 83.8),
    "GaitBase (OpenGait)": (97.6, 94.0, 77.4),
}
_CASIA_VIEW_COUNT = 11
_CASIA_TEST_PERSON_COUNT = 50

type _PairAccuracies = dict[tuple[str, str], dict[str, float]]
"""Rank-1 by (gallery view, probe view), then by condition."""


def evaluate_cross_view(
    walks: WalkTable, methods: list[Method], records: list[Record], development_people: list[str]
) -> list[Table]:
    """Classifies each probe by its nearest enrolled walk, for every pair of views.

    Args:
        walks: The usable walks.
        methods: The methods to evaluate.
        records: All walks. An unusable probe counts as an error.
        development_people: The people to fit on. The others are tested.

    Returns:
        The table of means over pairs of different views, and for the view metric a table by pair.
    """
    test_records = [record for record in records if record.person not in development_people]
    test_walks = WalkTable.from_records(test_records, {})
    keys = zip(walks.person, walks.walk, walks.view, strict=True)
    row_by_key = {key: row for row, key in enumerate(keys)}
    feature_rows = np.array([row_by_key.get(record.key, -1) for record in test_records])
    views = np.unique(test_walks.view)
    is_probe = ~splits.get_fixed_gallery_mask(test_walks)
    note = (
        f"Fitted on all walks of people {format_range(development_people)}; tested on "
        f"{format_range(test_walks.person)}, with no view given. Rank-1 by the nearest enrolled "
        f"walk, averaged over the pairs of {len(views)} views. Of {is_probe.sum()} tested walks, "
        f"{(feature_rows[is_probe] < 0).sum()} are unusable and count as wrong."
    )
    summary = Table("cross_view", "Enrolled in one view, tested in another", note)
    tables = [summary]
    is_development = np.isin(walks.person, development_people)
    for method in methods:
        is_metric = method.name == METRIC_METHOD_NAME
        # The view metric was fitted earlier, on walks whose embeddings may not have been computed.
        fitted = (
            FittedMethod(method, [], method.fitted_steps[-1])
            if is_metric
            else fit_method(method, walks, is_development)
        )
        accuracies = _score_view_pairs(fitted, walks, feature_rows, test_walks)
        summary.rows[method.name] = _average_view_pairs(
            [accuracies[pair] for pair in permutations(views, 2) if pair in accuracies]
        )
        if is_metric:
            tables.append(_build_view_pair_table(accuracies))
    if (
        len(views) == _CASIA_VIEW_COUNT
        and len(set(test_walks.person)) == _CASIA_TEST_PERSON_COUNT
        and splits.has_casia_names(test_walks)
    ):
        summary.note += " OpenGait's rows are published."
        columns = (*splits.CONDITION_NAMES.values(), "mean")
        for name, values in _PUBLISHED_RANK_ONE.items():
            cells = map(Cell, (*values, sum(values) / len(values)))
            summary.rows[name] = dict(zip(columns, cells, strict=True))
    return tables


def _score_view_pairs(
    fitted: FittedMethod, usable_walks: WalkTable, feature_rows: np.ndarray, walks: WalkTable
) -> _PairAccuracies:
    """`feature_rows` has each walk's row in `usable_walks`, or -1 if the walk is unusable."""
    is_enrolled = splits.get_fixed_gallery_mask(walks)
    is_usable = feature_rows >= 0
    is_probe = ~is_enrolled & is_usable
    condition_masks = splits.get_condition_masks(walks)
    views = np.unique(walks.view)
    accuracies: _PairAccuracies = {}
    if not is_probe.any():
        return accuracies
    probes = fitted.transform_walks(usable_walks, feature_rows[is_probe])
    for gallery_view in views:
        is_gallery = is_enrolled & is_usable & (walks.view == gallery_view)
        if not is_gallery.any():
            continue
        people = walks.person[is_gallery]
        classes = np.arange(len(people))
        if not fitted.can_enrol:  # A classifier is trained on the gallery, so it needs the people.
            people, classes = np.unique(people, return_inverse=True)
        gallery = fitted.transform_walks(usable_walks, feature_rows[is_gallery])
        scores = fitted.score_probes(gallery, classes, probes)
        is_genuine = walks.person[is_probe, None] == people
        top_genuine = np.where(is_genuine, scores, -np.inf).max(axis=1)
        top_impostor = np.where(~is_genuine, scores, -np.inf).max(axis=1)
        is_correct = np.zeros_like(is_probe)
        is_correct[is_probe] = top_genuine > top_impostor  # Ties count as errors.
        for probe_view in views:
            is_in_view = ~is_enrolled & (walks.view == probe_view)
            accuracies[gallery_view, probe_view] = {
                condition: is_correct[mask & is_in_view].mean()
                for condition, mask in condition_masks.items()
                if (mask & is_in_view).any()
            }
    return accuracies


def _average_view_pairs(accuracies: list[dict[str, float]]) -> dict[str, Cell]:
    cells = {name: Cell(cell.mean) for name, cell in summarize_repeats(accuracies).items()}
    if len(cells) > 1:
        cells["mean"] = Cell(float(np.mean([cell.mean for cell in cells.values()])))
    return cells


def _build_view_pair_table(accuracies: _PairAccuracies) -> Table:
    note = "Rank-1, as the mean over the conditions. A row for each enrolled view."
    table = Table("cross_view_pairs", f"{METRIC_METHOD_NAME}, for each pair of views", note)
    for (gallery_view, probe_view), by_condition in accuracies.items():
        if by_condition:
            cell = Cell.from_fractions(np.mean([*by_condition.values()]))
            table.rows.setdefault(str(gallery_view), {})[str(probe_view)] = cell
    return table
