"""Finds zone visits and line crossings in one person's trajectory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

_HYSTERESIS = 0.1  # In body heights. Jitter within this distance of a boundary is not an event.


class Trajectory(NamedTuple):
    """One uninterrupted appearance of a person in a camera, in time order."""

    seconds: np.ndarray
    """`(n,)` timestamps."""
    points: np.ndarray
    """`(n, 2)` foot points: the bottom centre of each box, in pixels."""
    heights: np.ndarray
    """`(n,)` box heights, in pixels."""


def find_visits(trajectory: Trajectory, zone: shapely.Polygon) -> Iterator[tuple[float, float]]:
    """Yields the first and last time inside `zone` of each visit.

    A visit ends only when the person is clearly outside, so standing on the boundary is one visit.
    """
    distances = shapely.distance(zone, shapely.points(trajectory.points))
    exit_counts = np.cumsum(distances > _HYSTERESIS * trajectory.heights)
    inside = np.flatnonzero(distances == 0)
    for visit in np.split(inside, np.flatnonzero(np.diff(exit_counts[inside])) + 1):
        if len(visit):
            yield trajectory.seconds[visit[0]], trajectory.seconds[visit[-1]]


def find_crossings(trajectory: Trajectory, line: shapely.LineString) -> Iterator[tuple[float, str]]:
    """Yields the time and direction of each crossing of the segment `line`.

    Only the trajectory's ends, and points that are clearly off the line, decide the side. So
    someone who stands on the line crosses it at most once.
    """
    start, end = np.array(line.coords)
    tangent = (end - start) / line.length
    normal, directions = _get_orientation(line)
    offsets = (trajectory.points - start) @ normal
    positions = (trajectory.points - start) @ tangent
    sides = offsets > 0
    is_decisive = np.abs(offsets) > _HYSTERESIS * trajectory.heights
    is_decisive[[0, -1]] = True
    decisive = np.flatnonzero(is_decisive)
    side_changes = np.flatnonzero(np.diff(sides))
    for arrival in decisive[1:][np.diff(sides[decisive])]:
        before = side_changes[np.searchsorted(side_changes, arrival) - 1]
        step = slice(before, before + 2)
        fraction = offsets[before] / (offsets[before] - offsets[before + 1])
        weights = np.array([1 - fraction, fraction])
        if 0 <= positions[step] @ weights <= line.length:
            yield trajectory.seconds[step] @ weights, directions[int(sides[arrival])]


def list_directions(line: shapely.LineString) -> tuple[str, str]:
    """Returns the two crossing directions in the image: left and right, or up and down."""
    return _get_orientation(line)[1]


def _get_orientation(line: shapely.LineString) -> tuple[np.ndarray, tuple[str, str]]:
    """Returns the unit normal that points right or down, and the directions' names."""
    (dx, dy) = np.diff(np.array(line.coords), axis=0)[0] / line.length
    if abs(dy) >= abs(dx):
        return np.array([dy, -dx]) * np.sign(dy), ("left", "right")
    return np.array([-dy, dx]) * np.sign(dx), ("up", "down")
