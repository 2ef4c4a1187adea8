"""Transit times between cameras, and return times to one camera, learnt from matches.

A gap is replaced by its quantile among the gaps of random pairs of tracks. Chance is then uniform,
whatever the time unit and however bursty the traffic, and the density of the matches' quantiles is
the likelihood ratio.

Reference: Wang et al., Spatial-Temporal Person Re-identification, AAAI 2019. The test is a
prequential e-value: the product of likelihood ratios, each fitted to earlier matches only.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from cefl_jax.linking.calibration import CameraTransit
from cefl_jax.linking.config import LinkerConfig
from cefl_jax.linking.tracks import Indices, Intervals, TrackPairs, TrackTable, Values

_MAX_RANDOM_PAIRS = 100_000  # From which the distribution of gaps by chance is estimated.
_MAX_GAP_SAMPLES = 200  # Quantiles that represent the matches of a pair of cameras.
_MAX_VOTERS = 300  # Matches that vote for an offset.
_TEST_BLOCK_COUNT = 8  # Chronological blocks. Each is predicted from the earlier ones.
_KNOT_COUNT = 64  # Evenly spaced quantiles at which the likelihood ratio is tabulated.


def compute_signed_gaps(first: Intervals, second: Intervals) -> Values:
    """Returns a value that increases continuously as `second` moves later than `first`.

    Intervals that intersect give the displacement of their centres, scaled to [-1, 1]. For others,
    the magnitude is 1 plus the time between them.
    """
    displacements = (second[:, 0] + second[:, 1] - first[:, 0] - first[:, 1]) / 2
    reaches = (second[:, 1] - second[:, 0] + first[:, 1] - first[:, 0]) / 2
    gaps = np.abs(displacements) - reaches
    overlaps = displacements / np.maximum(reaches, 1e-9)
    return np.asarray(np.where(gaps > 0, np.sign(displacements) * (1 + gaps), overlaps))


def vote_for_offset(times: Intervals, matches: TrackPairs) -> float:
    """Returns the shift of the second tracks' times that maximises the summed temporal IoU."""
    matches = matches[:: len(matches) // _MAX_VOTERS + 1]
    first = times[matches[:, 0]]
    second = times[matches[:, 1]]
    candidates = np.concatenate([(second - first).ravel(), (second - first).mean(1)])
    shifted = second - candidates[:, None, None]
    intersections = np.minimum(first[:, 1], shifted[..., 1])
    intersections -= np.maximum(first[:, 0], shifted[..., 0])
    unions = np.maximum(first[:, 1], shifted[..., 1]) - np.minimum(first[:, 0], shifted[..., 0])
    ious = np.maximum(intersections + 1e-6, 0) / (unions + 1e-6)
    return float(candidates[ious.sum(1).argmax()])


def estimate_transit(
    table: TrackTable,
    cameras: tuple[int, int],
    matches: TrackPairs,
    offsets: Sequence[float],
    previous: CameraTransit | None,
    config: LinkerConfig,
) -> CameraTransit | None:
    """Fits a distribution of gaps, if it predicts matches that it was not fitted to.

    Args:
        table: The tracks.
        cameras: The first and the second camera, which may be the same.
        matches: One pair of tracks for each person, found without using times.
        offsets: Candidates for the second camera's clock minus the first's. The first must not be
            fitted to the times of `matches`.
        previous: This pair's distribution in an earlier recording.
        config: The test's thresholds.

    Returns:
        The best supported distribution, or None if none passes the test.
    """
    starts = []
    if previous:
        starts += [(x, previous.gaps) for x in dict.fromkeys([previous.offset, offsets[0]])]
    if len(matches) >= config.min_match_count:
        starts += [(offset, np.empty(0)) for offset in dict.fromkeys(offsets)]
    matches = matches[np.argsort(table.times[matches[:, 0], 0], kind="stable")]
    names = table.camera_names[cameras[0]], table.camera_names[cameras[1]]
    candidates = []
    for offset, prior_gaps in starts:
        chance_gaps = _sample_chance_gaps(table, cameras, offset)
        gaps = _compute_pair_gaps(table, matches, offset)
        known_gaps = prior_gaps
        log10_evidence = -np.log10(len(starts))
        for block in np.array_split(gaps, _TEST_BLOCK_COUNT):
            ratios = _compute_likelihood_ratios(block, known_gaps, chance_gaps, config)
            log10_evidence += np.log10(ratios).sum()
            known_gaps = _summarise_gaps(np.concatenate([known_gaps, block]))
        all_gaps = _summarise_gaps(np.concatenate([prior_gaps, gaps]))
        candidates.append(CameraTransit(*names, offset, all_gaps, len(gaps), float(log10_evidence)))
    best = max(candidates, key=lambda candidate: candidate.log10_evidence, default=None)
    return best if best and best.log10_evidence >= -np.log10(config.significance_level) else None


def refit_transit(
    table: TrackTable, transit: CameraTransit, matches: TrackPairs, clock_offset: float
) -> CameraTransit:
    """Fits an accepted distribution to `matches`, unless they are fewer than its own samples.

    The typical times are always those of `matches`, with `clock_offset` subtracted from the second
    camera's times.
    """
    if len(matches) >= len(transit.gaps):
        gaps = _summarise_gaps(_compute_pair_gaps(table, matches, transit.offset))
        transit = transit._replace(gaps=gaps)
    gaps = _compute_pair_gaps(table, matches, clock_offset)
    forward_time, backward_time = (
        max(float(np.median(x)) - 1, 0.0) if len(x) else 0.0
        for x in (gaps[gaps >= 0], -gaps[gaps < 0])
    )
    return transit._replace(
        match_count=len(matches),
        forward_count=int((gaps >= 0).sum()),
        forward_time=forward_time,
        backward_time=backward_time,
    )


class TransitScorer:
    """Looks up the log likelihood ratio of any pair of tracks' times."""

    def __init__(
        self, table: TrackTable, transits: Sequence[CameraTransit], config: LinkerConfig
    ) -> None:
        self._table = table
        self._offsets = np.array([transit.offset for transit in transits])
        self._transit_indices = np.full((len(table.camera_names),) * 2, -1)
        self._tables = []
        for index, transit in enumerate(transits):
            first = table.camera_names.index(transit.first_camera)
            second = table.camera_names.index(transit.second_camera)
            self._transit_indices[[first, second], [second, first]] = index
            chance_gaps = _sample_chance_gaps(table, (first, second), transit.offset)
            # Beside each match too, because a peak can be narrower than the even spacing.
            ranks = np.searchsorted(chance_gaps, transit.gaps)[:, None]
            ranks = ranks + np.array([-4, -1, 0, 1, 4]) * len(chance_gaps) // (8 * _KNOT_COUNT)
            ranks = np.append(ranks, np.linspace(0, len(chance_gaps), _KNOT_COUNT).astype(int))
            knots = np.unique(chance_gaps.take(ranks, mode="clip"))
            ratios = _compute_likelihood_ratios(knots, transit.gaps, chance_gaps, config)
            self._tables.append((knots, np.log(ratios)))

    def score_pairs(self, first: Indices, second: Indices) -> Values:
        """Returns the log likelihood ratios, which are 0 where a time or a relation is unknown."""
        cameras = self._table.cameras
        scores = np.zeros(len(first))
        transit_indices = self._transit_indices[cameras[first], cameras[second]]
        order = np.flatnonzero(transit_indices >= 0)
        order = order[np.argsort(transit_indices[order].astype(np.int32))]
        pairs = np.stack([first[order], second[order]], axis=1)
        pairs = np.where(cameras[pairs[:, :1]] > cameras[pairs[:, 1:]], pairs[:, ::-1], pairs)
        gaps = _compute_pair_gaps(self._table, pairs, self._offsets[transit_indices[order], None])
        bounds = np.searchsorted(transit_indices[order], np.arange(len(self._tables) + 1))
        for start, stop, (knots, log_ratios) in zip(bounds, bounds[1:], self._tables, strict=False):
            scores[order[start:stop]] = np.interp(gaps[start:stop], knots, log_ratios)
        return np.nan_to_num(scores)


def _compute_pair_gaps(
    table: TrackTable, pairs: TrackPairs, offsets: float | Float[np.ndarray, "pairs 1"]
) -> Values:
    first = table.times.take(pairs[:, 0], axis=0)
    gaps = compute_signed_gaps(first, table.times.take(pairs[:, 1], axis=0) - offsets)
    is_return = table.cameras[pairs[:, 0]] == table.cameras[pairs[:, 1]]
    return np.where(is_return, np.abs(gaps), gaps)


def _sample_chance_gaps(table: TrackTable, cameras: tuple[int, int], offset: float) -> Values:
    first, second = (table.timed_tracks[camera] for camera in cameras)
    if (pair_count := len(first) * len(second)) > _MAX_RANDOM_PAIRS:
        indices = np.random.default_rng(0).integers(pair_count, size=_MAX_RANDOM_PAIRS)
    else:
        indices = np.arange(pair_count)
    pairs = np.stack([first[indices // len(second)], second[indices % len(second)]], axis=1)
    gaps = _compute_pair_gaps(table, pairs, offset)
    # Tracks that one camera sees at once can never be a match.
    return np.sort(gaps[gaps >= 1] if cameras[0] == cameras[1] and gaps.max() >= 1 else gaps)


def _summarise_gaps(gaps: Values) -> Values:
    count = min(len(gaps), _MAX_GAP_SAMPLES)
    return np.asarray(
        np.sort(gaps)[((np.arange(count) + 0.5) * len(gaps) / max(count, 1)).astype(int)]
    )


def _compute_likelihood_ratios(
    gaps: Values, match_gaps: Values, chance_gaps: Values, config: LinkerConfig
) -> Values:
    """Evaluates an adaptive Laplace kernel density of `match_gaps`, relative to chance."""
    if len(match_gaps) < 2:
        return np.ones(len(gaps))

    def get_quantiles(values: Values) -> tuple[Values, Values]:
        lower = np.searchsorted(chance_gaps, values, "left")
        upper = np.searchsorted(chance_gaps, values, "right")
        return (lower + upper) / 2 / len(chance_gaps), (upper - lower + 1) / len(chance_gaps)

    # A bandwidth is at least the fraction of tied gaps, or coarse times would pass the test.
    centres, resolutions = get_quantiles(match_gaps)
    neighbour_rank = int(np.sqrt(len(centres)))
    distances = np.sort(np.abs(centres[:, None] - centres), axis=1)[:, neighbour_rank]
    bandwidths = np.maximum(distances / 2, resolutions)
    masses = bandwidths * (2 - np.exp(-centres / bandwidths) - np.exp((centres - 1) / bandwidths))
    kernels = np.exp(-np.abs(get_quantiles(gaps)[0][:, None] - centres) / bandwidths) / masses
    outlier_rate = max(config.transit_outlier_rate, 2 / (len(centres) + 2))
    return np.asarray(outlier_rate + (1 - outlier_rate) * kernels.mean(1))
