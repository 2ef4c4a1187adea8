"""Transit times as evidence for single crops, which have a time but no track."""

import itertools
from typing import NamedTuple

import numpy as np

from cefl_jax.linking.config import LinkerConfig
from cefl_jax.linking.tracks import CropEmbeddings, Indices, TrackPairs, TrackTable, Values
from cefl_jax.linking.transit import TransitScorer, estimate_transit
from cefl_jax.retrieval.jaccard import PairAffinity

# The affinity per unit of log likelihood ratio. It was chosen on Market-1501's training set.
_TIME_WEIGHT = 0.5


class CropTimes(NamedTuple):
    """When each of n crops was recorded."""

    recordings: Indices
    """The index of its clock: a camera, or one of its video sequences."""
    times: Values
    """Frames or seconds on that clock; NaN if unknown."""


def fit_time_affinity(crop_times: CropTimes, labels: Indices) -> PairAffinity:
    """Learns the time between two crops of one person, for each pair of recordings.

    Args:
        crop_times: The n crops' times.
        labels: `(n,)` clusters that were found without times, with -1 for outliers.

    Returns:
        The affinity of pairs of crops. It is constant for recordings whose times predict nothing,
        and an unusual gap lowers it little, because people also return after a long time.
    """
    recordings, times = crop_times
    crop_count = len(times)
    table = TrackTable(
        camera_names=tuple(map(str, range(recordings.max() + 1))),
        cameras=recordings,
        crops=CropEmbeddings(np.arange(crop_count), np.empty((crop_count, 0))),
        frames=np.stack([times, times], axis=1),
    )
    config = LinkerConfig()
    transits = [
        estimate_transit(table, pair, matches, [0.0], None, config)
        for pair, matches in _sample_matches(table, labels).items()
    ]
    scorer = TransitScorer(table, [transit for transit in transits if transit], config)
    return lambda first, second: _TIME_WEIGHT * np.logaddexp(scorer.score_pairs(first, second), 0)


def _sample_matches(table: TrackTable, labels: Indices) -> dict[tuple[int, int], TrackPairs]:
    """Returns one random pair of crops per cluster, for each pair of recordings."""
    rng = np.random.default_rng(0)
    members: dict[int, dict[int, list[int]]] = {}
    for crop in rng.permutation(np.concatenate(table.timed_tracks)).tolist():
        if labels[crop] >= 0:
            by_recording = members.setdefault(int(labels[crop]), {})
            by_recording.setdefault(int(table.cameras[crop]), []).append(crop)
    matches: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for by_recording in members.values():
        for first, second in itertools.combinations_with_replacement(sorted(by_recording), 2):
            pair = by_recording[first][0], by_recording[second][-1]
            if pair[0] != pair[1]:
                matches.setdefault((first, second), []).append(pair)
    return {key: np.array(pairs) for key, pairs in matches.items()}
