"""Selects the walks that an experiment reads, and runs the protocols that those walks allow."""

from collections.abc import Iterator

import numpy as np

from reid_core.errors import require
from topo_gait.data.layout import Record
from topo_gait.experiments import protocols, splits
from topo_gait.experiments.cache import format_signature_key
from topo_gait.experiments.config import Experiment
from topo_gait.experiments.cross_view import evaluate_cross_view
from topo_gait.experiments.features import WalkTable
from topo_gait.experiments.method_interface import Method
from topo_gait.experiments.methods import METRIC_METHOD_NAME, REFERENCE_FEATURE_KEY
from topo_gait.experiments.reference_signatures import compare_signatures
from topo_gait.reports.tables import Table
from topo_gait.settings import parse_list


def select_records(records: list[Record], experiment: Experiment) -> list[Record]:
    """Applies `data.views` and `data.exclude`. Raises `InputError` if too few walks remain."""
    available_views = sorted({record.view for record in records})
    requested_views = parse_list(experiment.data.views) or ("all",)
    is_all = available_views == [""] or "all" in requested_views
    views = available_views if is_all else requested_views
    missing = [view for view in views if view not in available_views]
    require(
        not missing, f"no walks from view {', '.join(missing)}; found {', '.join(available_views)}"
    )
    if experiment.has_cross_view:
        require(
            len(views) >= 2, f"the cross_view protocol needs at least two views, got {len(views)}"
        )
    excluded = parse_list(experiment.data.exclude)
    selected = [x for x in records if x.view in views and x.person not in excluded]
    person_count = len({record.person for record in selected})
    require(person_count >= 2, f"an experiment needs at least 2 people, got {person_count}")
    return selected


def run_protocols(
    walks: WalkTable,
    methods: list[Method],
    experiment: Experiment,
    records: list[Record],
    development_people: list[str],
) -> Iterator[Table]:
    """Runs the same-view protocols in each view, and then the cross-view protocol.

    Args:
        walks: The usable walks, with every method's feature.
        methods: The methods to evaluate.
        experiment: The settings.
        records: All selected walks, including the unusable ones.
        development_people: The people on whom `unseen` and `cross_view` fit.

    Yields:
        Each table as it is completed. A protocol that cannot run yields a table with the reason.
    """
    is_test = ~np.isin(walks.person, development_people)
    # The view metric was fitted on the development people, whom the same-view protocols also test.
    same_view_methods = [method for method in methods if method.name != METRIC_METHOD_NAME]
    for view in np.unique(walks.view) if same_view_methods else ():
        mask = walks.view == view
        for table in _run_same_view_protocols(
            walks.select_rows(mask), same_view_methods, is_test[mask], experiment
        ):
            if view:
                table.key = f"{view}/{table.key}"
                table.title = f"View {view}. {table.title}"
            yield table
    if experiment.has_cross_view:
        people = [*dict.fromkeys(x.person for x in records if x.person in development_people)]
        if skipped := _build_table_if_skipped("cross_view", walks, is_test, len(people)):
            yield skipped
        else:
            yield from evaluate_cross_view(walks, methods, records, people)
    computed = walks.features.get(format_signature_key(experiment.signature))
    reference = walks.features.get(REFERENCE_FEATURE_KEY)
    if computed is not None and reference is not None and computed.shape == reference.shape:
        yield compare_signatures(computed, reference, walks.person)


def _run_same_view_protocols(
    walks: WalkTable, methods: list[Method], is_test: np.ndarray, experiment: Experiment
) -> Iterator[Table]:
    names = parse_list(experiment.protocols)
    is_casia = splits.has_casia_names(walks)
    if "fixed" in names and is_casia:
        yield from protocols.evaluate_fixed_split(walks, methods, is_test)
    if "repeated" in names and is_casia:
        yield from protocols.evaluate_random_splits(
            walks, methods, experiment.repeats, experiment.seed
        )
    if {"fixed", "repeated"} & {*names} and not is_casia:
        yield protocols.evaluate_half_splits(walks, methods)
    if "unseen" in names:
        training_count = len(set(walks.person[~is_test]))
        skipped = _build_table_if_skipped("unseen", walks, is_test, training_count)
        yield skipped or protocols.evaluate_unseen_people(walks, methods, is_test)


def _build_table_if_skipped(
    key: str, walks: WalkTable, is_test: np.ndarray, training_person_count: int
) -> Table | None:
    """Returns an empty table with the reason if there are too few training or test people."""
    is_gallery = splits.get_fixed_gallery_mask(walks)
    test_people = np.intersect1d(
        walks.person[is_test & is_gallery], walks.person[is_test & ~is_gallery]
    )
    # An LDA of two people is one-dimensional, so all cosine similarities would tie.
    if training_person_count >= 3 and len(test_people) >= 2:
        return None
    note = (
        "Not run: it needs 3 people to fit on and 2 to test, and there are "
        f"{training_person_count} and {len(test_people)}."
    )
    return Table(key, f"Protocol {key}", note)
