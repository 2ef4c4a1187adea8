"""The camera graph of a people report: its drawing, and the evidence for each edge."""

import itertools
import math
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from cefl_jax.linking.calibration import CameraCalibration, CameraOverlap, CameraTransit
from reid_core.text import format_count

_MIN_RADIUS = 100  # Pixels, of the circle on which the cameras lie.
_RADIUS_PER_CAMERA = 9  # Pixels.
_LABEL_MARGIN = 190  # Pixels on each side.
_MAX_LABEL_LENGTH = 23  # Characters.
_CLOCK_SOURCES = {
    "given": "given",
    "overlap": "measured from an overlap",
    "file": "the file's start time, unverified",
    "unknown": "assumed",
}

_Point = tuple[int, int]


class GraphNode(NamedTuple):
    """A camera."""

    name: str
    label: str
    position: _Point
    clock: str


class GraphEdge(NamedTuple):
    """A relation between two cameras, or of one camera to itself."""

    kind: str
    """The CSS class: `overlap` or `transit`."""
    cameras: str
    start: _Point
    end: _Point
    summary: str
    evidence: str


class CameraGraph(NamedTuple):
    """The variables of the graph in `people.html`. Positions are relative to its centre."""

    width: int
    height: int
    nodes: list[GraphNode]
    edges: list[GraphEdge]


def build_camera_graph(calibration: CameraCalibration) -> CameraGraph | None:
    """Lays the cameras out on a circle. Returns None for one camera without a relation."""
    if len(calibration.clocks) < 2 and not calibration.transits:
        return None
    unit = "s" if calibration.time_unit == "seconds" else "frames"
    radius = max(_MIN_RADIUS, _RADIUS_PER_CAMERA * len(calibration.clocks))
    nodes = {}
    for index, (name, clock) in enumerate(calibration.clocks.items()):
        angle = 2 * math.pi * index / len(calibration.clocks)
        nodes[name] = GraphNode(
            name,
            _shorten_label(name),
            (round(-radius * math.cos(angle)), round(-radius * math.sin(angle))),
            f"{clock.offset:+z,.1f} {unit} ({_CLOCK_SOURCES.get(clock.source, clock.source)})",
        )

    def build_edge(kind: str, names: tuple[str, str], texts: tuple[str, str]) -> GraphEdge:
        start, end = (nodes[name].position for name in names)
        return GraphEdge(kind, " and ".join(dict.fromkeys(names)), start, end, *texts)

    edges = [build_edge("overlap", x[:2], _describe_overlap(x, unit)) for x in calibration.overlaps]
    overlapping_pairs = {overlap[:2] for overlap in calibration.overlaps}
    synchronised = _group_synchronised_cameras(calibration)
    edges += [
        build_edge(
            "transit",
            transit[:2],
            _describe_transit(transit, unit, synchronised.connected(*transit[:2])),
        )
        for transit in calibration.transits
        if transit[:2] not in overlapping_pairs
    ]
    height = 2 * max(abs(node.position[1]) for node in nodes.values()) + 40
    return CameraGraph(2 * (radius + _LABEL_MARGIN), height, list(nodes.values()), edges)


def _shorten_label(name: str) -> str:
    end_length = _MAX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[:end_length]}…{name[-end_length:]}"


def _group_synchronised_cameras(calibration: CameraCalibration) -> DisjointSet:
    """Groups the cameras whose clock offsets from each other are given or measured."""
    groups = DisjointSet(calibration.clocks)
    given = [name for name, clock in calibration.clocks.items() if clock.source == "given"]
    for first, second, *_ in (*calibration.overlaps, *itertools.pairwise(given)):
        groups.merge(first, second)
    return groups


def _describe_overlap(overlap: CameraOverlap, unit: str) -> tuple[str, str]:
    return (
        f"Overlap. {overlap.second_camera} starts {abs(overlap.offset):,.1f} {unit} "
        f"{'before' if overlap.offset > 0 else 'after'} {overlap.first_camera}.",
        f"The homography fits {overlap.inlier_count} of {overlap.match_count} held-out matches, "
        f"against {overlap.chance_rate:.0%} by chance. Median error: {overlap.match_error:.2f} "
        "box heights.",
    )


def _describe_transit(transit: CameraTransit, unit: str, is_synchronised: bool) -> tuple[str, str]:
    first, second = transit[:2]
    directions = (
        (first, second, transit.forward_time, transit.forward_count),
        (second, first, transit.backward_time, transit.match_count - transit.forward_count),
    )
    times = [
        f"{'Return to' if start == end else f'{start} to'} {end}: {time:,.0f} {unit} (median "
        f"of {format_count(count, 'person', 'people')})."
        for start, end, time, count in directions
        if count
    ]
    if not is_synchronised:
        times.append("This includes any offset between the two clocks.")
    evidence = f"Held-out times are 10^{transit.log10_evidence:.0f} times as likely as by chance."
    return " ".join(times), evidence
