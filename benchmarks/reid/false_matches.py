"""Measures the FPIR and the true match rate of a calibrated threshold, on held-out identities.

cefl embed Market-1501/bounding_box_train --model WEIGHTS --out market.npz
python -m benchmarks.reid.false_matches market.npz
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from cefl_jax import InputError
from cefl_jax.retrieval import index

ALL = None  # As a crop count: all of a person's crops.
GALLERIES = {"10 regulars and 190 single crops": [ALL] * 10 + [1] * 190, "19 people": [4] * 19}
IMPOSTOR_SETS = {
    "150 people, one crop each": [1] * 150,
    "150 people, all their crops": [ALL] * 150,
    "20 people, all their crops": [ALL] * 20,
    "6 people, all their crops": [ALL] * 6,
}


def run_trial(features, identities, enrolled_counts, impostor_counts, rate, rng):
    """Returns the match rates of held-out and of enrolled people, or None if rejected."""
    people = [rng.permutation(np.flatnonzero(identities == x)) for x in np.unique(identities)]
    people = [people[position] for position in rng.permutation(len(people))]
    gallery_indices = np.concatenate(
        [x[1:][:count] for x, count in zip(people, enrolled_counts, strict=False)]
    )
    impostors = [x[:count] for x, count in zip(people[200:], impostor_counts, strict=False)]
    with tempfile.TemporaryDirectory() as directory:
        gallery = index.add(
            Path(directory, "index"), features[gallery_indices], gallery_indices, fingerprint=""
        )
        try:
            threshold = gallery.threshold(rate, features[np.concatenate(impostors)])
        except InputError:
            return None
    unseen, present = (
        [x[0] for x in part] for part in (people[350:], people[: len(enrolled_counts)])
    )
    best_similarities = [
        (features[rows] @ features[gallery_indices].T).max(1) for rows in (unseen, present)
    ]
    return [np.mean(x > threshold.similarity) for x in best_similarities]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", help="an .npz with the identities of 500 people or more")
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    data = dict(np.load(options.features))
    rng = np.random.default_rng(0)
    arrays = data["features"], data["identities"]
    print("Index | Impostors | at 1% and 10%: impostors matched / enrolled matched (rejected)")
    for name, enrolled_counts in GALLERIES.items():
        for kind, impostor_counts in IMPOSTOR_SETS.items():
            cells = []
            for rate in 0.01, 0.1:
                runs = [
                    run_trial(*arrays, enrolled_counts, impostor_counts, rate, rng)
                    for _ in range(options.trials)
                ]
                accepted_runs = [run for run in runs if run]
                rates = (
                    "{:.1f} / {:.0f}".format(*100 * np.mean(accepted_runs, 0))
                    if accepted_runs
                    else ""
                )
                cells.append(f"{rates} ({len(runs) - len(accepted_runs)})")
            print(name, kind, *cells, sep=" | ")
