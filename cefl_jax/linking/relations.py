"""Estimates the relations between all pairs of cameras from a partition of the tracks."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from cefl_jax.linking.calibration import (
    CameraCalibration,
    CameraOverlap,
    CameraTransit,
    align_clocks,
)
from cefl_jax.linking.config import LinkerConfig
from cefl_jax.linking.neighbours import Embeddings
from cefl_jax.linking.overlap import OffsetHypotheses, OverlapEstimator, refit_overlap
from cefl_jax.linking.tracks import Indices, TrackPairs, TrackTable, expand_ranges
from cefl_jax.linking.trajectories import Trajectories
from cefl_jax.linking.transit import estimate_transit, refit_transit, vote_for_offset
from reid_core.errors import InputError

CameraPair = tuple[int, int]
CameraMatrix = Float[np.ndarray, "cameras cameras"]

_PRIOR_MATCH_RATE = 0.3  # Before any linking: the fraction of people who recur in a camera.
_PRIOR_PEOPLE = 2.0  # The weight of that prior.
_MAX_PERSON_COUNT = 500  # In a camera of the largest site that the weights are fitted to.


@dataclasses.dataclass(frozen=True)
class ClockPriors:
    """By camera name, what is added to a camera's times to give the common clock's."""

    given: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Exact. The offset between two such cameras is not estimated."""
    from_files: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Approximate, and possibly wrong. They are tried as starting values."""

    def check_cameras(self, camera_names: Sequence[str]) -> None:
        """Raises `InputError` if an offset is not finite, or is for none of `camera_names`."""
        for name, offset in (*self.given.items(), *self.from_files.items()):
            if name not in camera_names or not math.isfinite(offset):
                raise InputError(
                    f"A clock offset must be finite, and for one of the cameras "
                    f"{list(camera_names)}, got {name}={offset}."
                )


def sample_matches(table: TrackTable, identities: Indices) -> dict[CameraPair, TrackPairs]:
    """Draws one pair of timed tracks for each identity and pair of cameras.

    One person's pairs are not independent, so more of them would overstate the evidence.
    """
    tracks = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(table.times).any(1)))
    tracks = tracks[np.lexsort((table.cameras[tracks], identities[tracks]))]
    is_new_identity = np.diff(identities[tracks], prepend=-1) != 0
    is_first = is_new_identity | (np.diff(table.cameras[tracks], prepend=-1) != 0)
    seconds = np.flatnonzero(is_first[:-1] & ~is_first[1:]) + 1
    returns = np.stack([tracks[seconds - 1], tracks[seconds]], axis=1)
    tracks = tracks[is_first]
    starts = np.arange(len(tracks)) + 1
    stops = np.searchsorted(identities[tracks], identities[tracks], "right")
    transits = tracks[np.stack(expand_ranges(starts, stops - starts), axis=1)]
    pairs = np.concatenate([returns, transits])
    keys = table.cameras[pairs] @ np.array([len(table.camera_names), 1])
    order = np.argsort(keys, kind="stable")
    distinct_keys, bounds = np.unique(keys[order], return_index=True)
    camera_pairs = (divmod(key, len(table.camera_names)) for key in distinct_keys.tolist())
    return dict(zip(camera_pairs, np.split(pairs[order], bounds[1:]), strict=False))


def estimate_link_priors(
    table: TrackTable, identities: Indices | None
) -> tuple[CameraMatrix, CameraMatrix]:
    """Returns two terms of a link's prior, for each pair of cameras.

    Args:
        table: The tracks.
        identities: The previous partition, or None before the first.

    Returns:
        The log fraction of one camera's people who have another track in the other camera,
        averaged over both directions; and the log number of people in the busier camera.
    """
    camera_count = len(table.camera_names)
    track_counts = np.bincount(table.cameras, minlength=camera_count)
    if identities is None:
        rates = np.full((camera_count, camera_count), _PRIOR_MATCH_RATE)
        person_counts = track_counts
    else:
        entries = np.ones(len(table)), (identities, table.cameras)
        counts = csr_array(entries, (len(table), camera_count))
        person_counts = counts.sign().sum(0)
        matched_counts = (counts.sign().T @ counts.sign()).toarray()
        np.fill_diagonal(matched_counts, (counts > 1).sum(0))
        rates = matched_counts + _PRIOR_PEOPLE * _PRIOR_MATCH_RATE
        rates /= person_counts[:, None] + _PRIOR_PEOPLE
    busier_counts = np.maximum.outer(person_counts, person_counts).clip(1, _MAX_PERSON_COUNT)
    return np.log(rates * rates.T) / 2, np.log(busier_counts)


def build_calibration(
    table: TrackTable,
    clocks: ClockPriors,
    overlaps: tuple[CameraOverlap, ...],
    transits: tuple[CameraTransit, ...],
) -> CameraCalibration:
    """Returns the calibration with these relations, and the common clock that they imply."""
    aligned = align_clocks(table.camera_names, overlaps, clocks.given, clocks.from_files)
    return CameraCalibration(table.time_unit, aligned, overlaps, transits)


def calibrate_cameras(
    table: TrackTable,
    trajectories: Trajectories | None,
    embeddings: Embeddings,
    identities: Indices,
    clocks: ClockPriors,
    previous: CameraCalibration,
    config: LinkerConfig,
) -> CameraCalibration:
    """Estimates and tests every pair of cameras' overlap and transit times.

    Args:
        table: The tracks.
        trajectories: Their foot points, if there are boxes.
        embeddings: Each track's appearance, L2-normalised.
        identities: A partition by appearance alone. Any other would invalidate the tests.
        clocks: What is known about the clock offsets.
        previous: An earlier recording's relations, which are tested again before they are used.
        config: The thresholds.
    """
    names = table.camera_names
    matches = sample_matches(table, identities)
    previous_overlaps = {y[:2]: y for x in previous.overlaps for y in (x, x.swap_cameras())}
    previous_transits = {y[:2]: y for x in previous.transits for y in (x, x.swap_cameras())}
    overlaps: list[CameraOverlap] = []
    transits: list[CameraTransit] = []
    for cameras, anchors in matches.items():
        key = names[cameras[0]], names[cameras[1]]
        offsets = [0.0]
        if cameras[0] != cameras[1]:
            previous_overlap = previous_overlaps.get(key)
            hypotheses = _propose_offsets(table, key, anchors, clocks, previous_overlap)
            offsets = list(hypotheses.offsets)
            if trajectories:
                estimator = OverlapEstimator(
                    table, trajectories, embeddings, cameras, anchors, config
                )
                if overlap := estimator.estimate_overlap(hypotheses, previous_overlap):
                    overlaps.append(overlap)
                    offsets = [overlap.offset]
        previous_transit = previous_transits.get(key)
        if transit := estimate_transit(table, cameras, anchors, offsets, previous_transit, config):
            transits.append(transit)
    return build_calibration(table, clocks, tuple(overlaps), tuple(transits))


def refit_calibration(
    table: TrackTable,
    trajectories: Trajectories | None,
    calibration: CameraCalibration,
    identities: Indices,
    config: LinkerConfig,
) -> CameraCalibration:
    """Returns the accepted relations of `calibration`, fitted to a better partition."""
    matches = sample_matches(table, identities)
    transits = []
    for transit in calibration.transits:
        first = transit.first_camera
        second = transit.second_camera
        clock_offset = calibration.clocks[first].offset - calibration.clocks[second].offset
        cameras = table.camera_names.index(first), table.camera_names.index(second)
        pairs = matches.get(cameras, np.empty((0, 2), int))
        transits.append(refit_transit(table, transit, pairs, clock_offset))
    overlaps = calibration.overlaps
    if trajectories:
        overlaps = tuple(
            refit_overlap(table, trajectories, x, identities, config) for x in overlaps
        )
    return dataclasses.replace(calibration, overlaps=overlaps, transits=tuple(transits))


def _propose_offsets(
    table: TrackTable,
    names: tuple[str, str],
    anchors: TrackPairs,
    clocks: ClockPriors,
    previous: CameraOverlap | None,
) -> OffsetHypotheses:
    first, second = names
    if first in clocks.given and second in clocks.given:
        return OffsetHypotheses([clocks.given[first] - clocks.given[second]], is_exact=True)
    offsets = [clocks.given.get(first, 0.0) - clocks.given.get(second, 0.0)]
    if first in clocks.from_files and second in clocks.from_files:
        offsets.append(clocks.from_files[first] - clocks.from_files[second])
    if previous:
        offsets.append(previous.offset)
    offsets.append(vote_for_offset(table.times, anchors))
    return OffsetHypotheses(list(dict.fromkeys(offsets)), is_exact=False)
