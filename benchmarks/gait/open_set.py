"""Open-set identification on CASIA-B, by gallery size and mix of views.

    python -m benchmarks.gait.open_set data/casia-b casia.metric runs/gait-open-set.npz

It reports the false positive identification rate (FPIR) and the detection and identification rate
(DIR), without and with the metric. It needs all 11 views, and a metric fitted on other people. The
last argument caches the features. It evaluates people 075 to 124; `--people 051 074` selects those
on whom the constants were chosen.
"""

import argparse
from pathlib import Path

import numpy as np

from topo_gait import ViewMetric
from topo_gait.data.layout import find_records
from topo_gait.data.parallel_loading import map_walks
from topo_gait.recognition.descriptors import GaitFeatures, extract_gait_features
from topo_gait.recognition.enrolment import Enrolment

VIEWS = np.arange(0, 181, 18)
GALLERY_WALKS = ("nm-01", "nm-02", "nm-03", "nm-04")
GALLERY_COUNT_BY_SIZE = {2: 22, 5: 11, 10: 11, 25: 11}
MAX_PROBES = 60  # Per probe set and gallery.
METRIC_NAMES = ("FPIR", "FPIR other views", "DIR", "DIR other views", "FPIR 0.1%", "FPIR 10%")


def sample_other_view(view, rng):
    return rng.choice(VIEWS[view != VIEWS])


def sample_adjacent_view(view, rng):
    return rng.choice(VIEWS[abs(VIEWS - view) == 18])


# Each returns every person's enrolled views, given a base view that cycles through all 11.
VIEW_MIXES = {
    "one view": lambda view, size, rng: [[view]] * size,
    "one person from another view": lambda view, size, rng: (
        [[view]] * (size - 1) + [[sample_other_view(view, rng)]]
    ),
    "each from any view": lambda view, size, rng: rng.choice(VIEWS, (size, 1)).tolist(),
    "each from three views": lambda view, size, rng: (
        [[view, sample_adjacent_view(view, rng), sample_other_view(view, rng)]] * size
    ),
}


def load_features(root, first_person, last_person, encoder, cache):
    """Returns columns for the usable walks: person, walk, view, and the `GaitFeatures` fields."""
    if not cache.exists():
        records = {
            x.source: x for x in find_records(root) if first_person <= x.person <= last_person
        }
        results = map_walks(records, lambda _, sequence: extract_gait_features(sequence, encoder))
        rows = [
            (records[source].person, records[source].walk, int(records[source].view), *features)
            for source, features in results
        ]
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache, *map(np.array, zip(*rows, strict=True)))
    return list(np.load(cache).values())


def run_trial(columns, encoder, views_by_person, walks_per_view, rng):
    """Evaluates one random gallery.

    Returns:
        `(2, len(METRIC_NAMES), 2)`: without and with the metric, each numerator and denominator.
    """
    people, walks, views, descriptors, rejection_reasons, embeddings = columns

    def get_features(rows):
        return [GaitFeatures(descriptors[x], rejection_reasons[x], embeddings[x]) for x in rows]

    enrolled = rng.permutation(np.unique(people))[: len(views_by_person)]
    is_enrolled_pair = np.zeros(len(people), bool)  # The person is enrolled in the walk's view.
    for person, person_views in zip(enrolled, views_by_person, strict=True):
        is_enrolled_pair |= (people == person) & np.isin(views, person_views)
    is_enrollable = np.isin(walks, GALLERY_WALKS[:walks_per_view]) & (rejection_reasons == "")
    gallery_rows = np.flatnonzero(is_enrolled_pair & is_enrollable)
    is_impostor = ~np.isin(people, enrolled)
    is_enrolled_view = np.isin(views, views_by_person)
    is_probe = ~np.isin(walks, GALLERY_WALKS)
    probe_masks = (
        is_impostor & is_enrolled_view,
        is_impostor & ~is_enrolled_view,
        is_enrolled_pair & is_probe,
        ~is_impostor & ~is_enrolled_pair & is_probe,
    )
    probe_sets = [rng.permutation(np.flatnonzero(mask))[:MAX_PROBES] for mask in probe_masks]
    counts = np.zeros((2, len(METRIC_NAMES), 2), int)
    if len(set(people[gallery_rows])) < 2:
        return counts

    labels = people[gallery_rows].tolist()
    enrolment = Enrolment(encoder=encoder).add_walks(get_features(gallery_rows), labels)
    metric_ranker = enrolment.fit_ranker()
    rankers = metric_ranker._replace(cross_view_matcher=None), metric_ranker
    cases = [*((rows, 0.01) for rows in probe_sets), (probe_sets[0], 0.001), (probe_sets[0], 0.1)]
    for ranker_index, ranker in enumerate(rankers):
        for case_index, (rows, rate) in enumerate(cases):
            results = ranker.identify_walks(get_features(rows), 1, rate) if len(rows) else []
            labels = [result.label for result in results]
            hits = np.where(is_impostor[rows], np.not_equal(labels, None), people[rows] == labels)
            counts[ranker_index, case_index] = hits.sum(), len(rows)
    return counts


def print_rates(title, counts):
    percentages = 100 * counts[..., 0] / np.maximum(counts[..., 1], 1)
    columns = (" ".join(f"{x:.1f}" for x in row) for row in percentages)
    print(f"{title}:", " | ".join(columns), flush=True)


def main(columns, encoder):
    rejection_reasons = columns[4]
    rejected_count = (rejection_reasons != "").sum()
    print(f"{rejected_count} of {len(rejection_reasons)} walks are rejected as non-walking shapes.")
    print("Percent, without the metric | with it. Other views are those that are not enrolled.")
    print("mix, people, walks per view:", ", ".join(METRIC_NAMES))
    for name, sample_views in VIEW_MIXES.items():
        for walks_per_view in (1, 4):
            totals = []
            for size, gallery_count in GALLERY_COUNT_BY_SIZE.items():
                rng = np.random.default_rng([size, walks_per_view])
                counts = sum(
                    run_trial(columns, encoder, sample_views(view, size, rng), walks_per_view, rng)
                    for view in VIEWS[np.arange(gallery_count) % len(VIEWS)]
                )
                print_rates(f"{name}, {size}, {walks_per_view}", counts)
                totals.append(counts)
            print_rates(f"{name}, all sizes, {walks_per_view}", sum(totals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("metric", type=Path)
    parser.add_argument("cache", type=Path, help="a .npz file, for these people and this metric")
    parser.add_argument("--people", nargs=2, default=["075", "124"], metavar=("FIRST", "LAST"))
    arguments = parser.parse_args()
    encoder = ViewMetric.load(arguments.metric).encoder_
    main(load_features(arguments.root, *arguments.people, encoder, arguments.cache), encoder)
