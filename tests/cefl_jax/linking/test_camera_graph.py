import numpy as np

from cefl_jax.linking.calibration import (
    CameraCalibration,
    CameraOverlap,
    CameraTransit,
    align_clocks,
)
from cefl_jax.reports.camera_graph import build_camera_graph


def test_transit_time_is_qualified_unless_the_clock_offset_is_known():
    overlaps = (CameraOverlap("a", "b", 3.0, np.eye(3), 9, 9, 0.03, 0.03, 0.3, 2.0, 0.1),)
    transits = tuple(CameraTransit("b", name, 0.0, np.ones(9), 9, 5.0) for name in "bcd")
    clocks = align_clocks(tuple("abcd"), overlaps, {"a": 0.0, "c": 7.0}, {})
    graph = build_camera_graph(CameraCalibration("seconds", clocks, overlaps, transits))
    assert [edge.cameras for edge in graph.edges if "any offset" in edge.summary] == ["b and d"]
