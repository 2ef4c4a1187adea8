"""Scores `--known` on Market-1501's and WILDTRACK's people, split into two days.

    python -m benchmarks.video.known_people MODEL --market DIR --wildtrack CROPS CSV --cache DIR

People with several tracks are split at random into thirds: returning, absent on the second day,
and newcomers. Each person's tracks are split at random between the days. The first day has true
identities, as after a review. The second is linked with its times and boxes.
With --tuning, only the data on which settings may be chosen is scored.
"""

import argparse
import collections
import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.video import linking_data as data
from cefl_jax.linking import link_tracks
from cefl_jax.results.known_matching import (
    NEWCOMER,
    KnownTracks,
    MatchThresholds,
    match_known_people,
)

_CROPS_PER_TRACK = 6  # Of WILDTRACK.


def split_days(
    boxes: pd.DataFrame, rng: np.random.Generator, person_count: int | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    tracks = boxes[["person", "camera", "track"]].drop_duplicates().sample(frac=1, random_state=rng)
    tracks = tracks[tracks.person.duplicated(keep=False)]
    people = rng.permutation(tracks.person.unique())[:person_count]
    returning, absent, newcomers = np.array_split(people, 3)
    is_first_day = tracks.groupby("person").cumcount() % 2 == 0
    first_day = tracks[is_first_day & tracks.person.isin([*returning, *absent])]
    second_day = tracks[~is_first_day & tracks.person.isin([*returning, *newcomers])]
    return boxes.merge(first_day), boxes.merge(second_day)


def score_days(
    first_day: pd.DataFrame, second_day: pd.DataFrame, settings: list[MatchThresholds]
) -> list[collections.Counter[str]]:
    """Counts people. One wrongly named track is enough to count a person as wrongly named."""
    known_people, people = (
        day.groupby(["camera", "track"]).person.first().to_numpy()
        for day in (first_day, second_day)
    )
    known_table = data.build_site(first_day, "appearance").table
    known = KnownTracks(known_people, known_table.cameras, known_table.crops)
    table = data.build_site(second_day).table
    linked = link_tracks(table)
    is_returning = np.isin(people, known_people)
    counts = []
    for thresholds in settings:
        matches = match_known_people(table, linked, known, thresholds=thresholds)
        is_wrong = (matches != NEWCOMER) & (matches != people)
        masks = {
            "newcomers": ~is_returning,
            "named newcomers": ~is_returning & is_wrong,
            "returning": is_returning,
            "recognised": matches == people,
            "confused": is_returning & is_wrong,
        }
        counts.append(collections.Counter({x: len(set(people[y])) for x, y in masks.items()}))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--market", type=Path, required=True)
    parser.add_argument("--wildtrack", type=Path, nargs=2, metavar=("CROPS", "CSV"), required=True)
    parser.add_argument("--cache", type=Path, required=True, help="for embeddings")
    parser.add_argument("--tuning", action="store_true")
    for name, default in MatchThresholds()._asdict().items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=float, nargs="+", default=[default])
    options = parser.parse_args()
    grid = itertools.product(options.min_link_probability, options.min_log_odds)
    settings = list(map(MatchThresholds._make, grid))

    market = data.read_market(options.market, "train" if options.tuning else "test")
    market = data.add_embeddings(market, options.model, options.cache, None)
    wildtrack = data.read_wildtrack(*options.wildtrack)
    wildtrack = wildtrack[(wildtrack.frame <= data.TUNING_FRAMES) == options.tuning]
    wildtrack = data.add_embeddings(wildtrack, options.model, options.cache, _CROPS_PER_TRACK)
    print("| Site | Thresholds | Newcomers named | Returning: recognised | Returning: misnamed |")
    for name, boxes, person_count, trial_count in [
        ("Market", market, None, 3),
        ("Market, 60 known people", market, 90, 15),
        ("Market, 12 known people", market, 18, 60),
        ("WILDTRACK", wildtrack, None, 15),
    ]:
        trials = [
            score_days(*split_days(boxes, np.random.default_rng(seed), person_count), settings)
            for seed in range(trial_count)
        ]
        for thresholds, counts in zip(settings, zip(*trials, strict=True), strict=True):
            total = sum(counts, collections.Counter())
            cells = [
                f"{total[part] / total[whole]:.1%} ({total[part]} of {total[whole]})"
                for part, whole in [
                    ("named newcomers", "newcomers"),
                    ("recognised", "returning"),
                    ("confused", "returning"),
                ]
            ]
            print(f"| {name} | {tuple(thresholds)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
