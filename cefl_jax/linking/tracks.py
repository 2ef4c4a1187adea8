"""The linker's input: tracks with their cameras, times, crop embeddings and boxes."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from reid_core.errors import InputError

Indices = Int[np.ndarray, " n"]
Values = Float[np.ndarray, " n"]
Mask = Bool[np.ndarray, " n"]
Intervals = Float[np.ndarray, "n 2"]
TrackPairs = Int[np.ndarray, "pairs 2"]


class CropEmbeddings(NamedTuple):
    """Appearance embeddings, one row for each crop."""

    tracks: Int[np.ndarray, " crops"]
    """The index of each crop's track."""
    embeddings: Float[np.ndarray, "crops dim"]
    """L2-normalised."""


class TrackBoxes(NamedTuple):
    """Bounding boxes, in any order."""

    tracks: Int[np.ndarray, " boxes"]
    """The index of each box's track."""
    times: Float[np.ndarray, " boxes"]
    """In the unit of `TrackTable.times`."""
    boxes: Float[np.ndarray, "boxes 4"]
    """Left, top, width and height, in pixels."""


@dataclasses.dataclass(frozen=True)
class TrackTable:
    """Single-camera tracks, as parallel arrays. NaN stands for an unknown value.

    Raises:
        InputError: If the arrays' shapes or indices are inconsistent.
    """

    camera_names: tuple[str, ...]
    cameras: Int[np.ndarray, " tracks"]
    """Each track's index into `camera_names`."""
    crops: CropEmbeddings
    """Each track needs at least one crop, here or in `greyscale_crops`."""
    frames: Float[np.ndarray, "tracks 2"] | None = None
    """The first and last frame. Tracks that share a frame of one camera are two people."""
    seconds: Float[np.ndarray, "tracks 2"] | None = None
    """The start and end on the camera's own clock."""
    boxes: TrackBoxes | None = None
    greyscale_crops: CropEmbeddings | None = None
    """For footage that is partly greyscale: every track's crops, converted to greyscale.

    `crops` then holds only the crops that have colour.
    """

    def __post_init__(self) -> None:
        track_count = len(self.cameras)
        _check_indices("cameras", self.cameras, len(self.camera_names))
        for name, intervals in ("frames", self.frames), ("seconds", self.seconds):
            if intervals is None:
                continue
            if intervals.shape != (track_count, 2):
                raise InputError(f"{name} must have shape {track_count, 2}, got {intervals.shape}.")
            if np.isinf(intervals).any() or (intervals[:, 0] > intervals[:, 1]).any():
                raise InputError(f"Each row of {name} must be a finite start and end, in order.")
        for name in "crops", "greyscale_crops", "boxes":
            if (columns := getattr(self, name)) is None:
                continue
            _check_indices(f"{name}.tracks", columns.tracks, track_count)
            if len(lengths := {len(column) for column in columns}) > 1:
                raise InputError(f"The columns of {name} must be equally long, got {lengths}.")
            if not all(np.isfinite(column.sum()) for column in columns):
                raise InputError(f"{name} must be finite, but holds NaN or infinite values.")
        complete_crops = self.greyscale_crops or self.crops
        if len(missing := np.setdiff1d(np.arange(track_count), complete_crops.tracks)):
            raise InputError(f"Every track needs a crop embedding, but {missing[0]} has none.")

    def __len__(self) -> int:
        return len(self.cameras)

    @functools.cached_property
    def time_unit(self) -> str:
        """The unit of `times`: "seconds", or "frames" if no track has seconds."""
        has_seconds = self.seconds is not None and not np.isnan(self.seconds).all()
        return "seconds" if has_seconds else "frames"

    @functools.cached_property
    def times(self) -> Intervals:
        """Each track's start and end, in `time_unit`."""
        times = self.seconds if self.time_unit == "seconds" else self.frames
        return np.full((len(self), 2), np.nan) if times is None else times.astype(float)

    @functools.cached_property
    def timed_tracks(self) -> list[Indices]:
        """For each camera, the indices of its tracks whose times are known."""
        is_timed = ~np.isnan(self.times).any(1)
        cameras = range(len(self.camera_names))
        return [np.flatnonzero(is_timed & (self.cameras == camera)) for camera in cameras]

    def check_pairs(self, name: str, pairs: ArrayLike) -> TrackPairs:
        """Returns `pairs` as an array, or raises `InputError` unless they index two tracks each."""
        array = np.asarray(pairs)
        if not array.size:
            return np.empty((0, 2), int)
        if array.shape[1:] != (2,):
            raise InputError(f"{name} must have shape (pairs, 2), got {array.shape}.")
        _check_indices(name, array.ravel(), len(self))
        return array

    def find_cooccurring_pairs(self) -> TrackPairs:
        """Returns the pairs of tracks that one camera sees at once, in both orders."""
        pairs = [np.empty((0, 2), int)]
        for camera in np.unique(self.cameras):
            tracks = np.flatnonzero(self.cameras == camera)
            intervals = self.times[tracks]
            if self.frames is not None and not np.isnan(self.frames[tracks]).all():
                intervals = self.frames[tracks]
            is_known = ~np.isnan(intervals).any(1)
            indices = find_intersecting_intervals(intervals[is_known], intervals[is_known])
            pairs.append(tracks[is_known][indices[indices[:, 0] != indices[:, 1]]])
        return np.concatenate(pairs)


def expand_ranges(starts: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """Concatenates `range(start, start + count)` for all ranges.

    Returns:
        For each element, the index of its range, and its value.
    """
    range_indices = np.repeat(np.arange(len(starts)), counts)
    shifts = starts - (np.cumsum(counts) - counts)
    return range_indices, np.arange(len(range_indices)) + shifts[range_indices]


def find_intersecting_intervals(first: Intervals, second: Intervals) -> TrackPairs:
    """Returns the index pairs of closed intervals that intersect, without comparing all pairs."""

    def find_starts_within(outer: Intervals, inner: Intervals, is_strict: bool) -> TrackPairs:
        order = np.argsort(inner[:, 0], kind="stable")
        starts = inner[order, 0]
        lower = np.searchsorted(starts, outer[:, 0], "right" if is_strict else "left")
        upper = np.searchsorted(starts, outer[:, 1], "right")
        outer_indices, positions = expand_ranges(lower, upper - lower)
        return np.stack([outer_indices, order[positions]], axis=1)

    second_starts_later = find_starts_within(first, second, is_strict=False)
    first_starts_later = find_starts_within(second, first, is_strict=True)
    return np.concatenate([second_starts_later, first_starts_later[:, ::-1]])


def build_symmetric_matrix(pairs: TrackPairs, values: Values | float, size: int) -> csr_array:
    """Returns a `size` x `size` matrix with `values` at `pairs` and at their transposes."""
    entries = np.broadcast_to(values, len(pairs)).astype(np.float32)
    matrix = csr_array((entries, tuple(pairs.T.astype(np.int32))), (size, size))
    return matrix + matrix.T


def _check_indices(name: str, indices: Indices, count: int) -> None:
    is_valid = indices.ndim == 1 and indices.dtype.kind in "iu"
    if not is_valid or ((indices < 0) | (indices >= count)).any():
        raise InputError(f"{name} must be a vector of integers in [0, {count}), got {indices!r}.")
