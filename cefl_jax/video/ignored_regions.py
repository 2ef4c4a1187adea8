"""Drops the detections inside a zones file's ignored regions, such as a poster or a window."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cefl_jax.video.camera_tracking import Camera
from cefl_jax.video.detections import Detections
from cefl_jax.video.scanning import DetectionSource

if TYPE_CHECKING:
    from cefl_jax.results.zone_file import CameraZones


class MaskedSource:
    """A `DetectionSource` that omits another source's boxes inside the ignored regions."""

    def __init__(self, source: DetectionSource, zones: "CameraZones") -> None:
        self.runs_detector = source.runs_detector
        self._source = source
        self._zones = zones

    def start_chunk(self) -> None:
        """Resets the wrapped source."""
        self._source.start_chunk()

    def has_frame(self, frame_number: int) -> bool:
        """Returns whether the wrapped source can supply this frame's boxes."""
        return self._source.has_frame(frame_number)

    def detect_people(self, frame_number: int, get_pixels: Callable[[], np.ndarray]) -> Detections:
        """Returns the frame's boxes that are not ignored."""
        detections = self._source.detect_people(frame_number, get_pixels)
        return detections[~self._zones.find_ignored_boxes(detections.boxes)]


def read_camera_zones(
    path: str | os.PathLike[str], cameras: Sequence[Camera]
) -> dict[str, "CameraZones"]:
    """Returns the shapes in the zones file by camera name, or none if `path` is empty."""
    if not path:
        return {}
    from cefl_jax.results import zone_file  # Imports shapely, which only zones need.

    frame_sizes = {
        footage.name: (footage.frame_shape[1], footage.frame_shape[0]) for footage, _ in cameras
    }
    return zone_file.match_zones_to_cameras(zone_file.read_zones(path), frame_sizes)


def mask_source(source: DetectionSource, zones: "CameraZones | None") -> DetectionSource:
    """Wraps `source` if its camera has ignored regions."""
    return MaskedSource(source, zones) if zones and zones.ignored_regions else source


def describe_ignored_regions(zones: Mapping[str, "CameraZones"]) -> dict[str, str]:
    """Returns the run setting that identifies the ignored regions, if there are any."""
    outlines = sorted(
        f"{camera}: {region.wkt}"
        for camera, shapes in zones.items()
        for region in shapes.ignored_regions.values()
    )
    return {"ignored_regions": "; ".join(outlines)} if outlines else {}
