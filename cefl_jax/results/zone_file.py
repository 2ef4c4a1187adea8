"""The zones file: named polygons, counting lines and ignored regions, per camera."""

import collections
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import shapely

from reid_core import files
from reid_core.errors import InputError, require
from reid_core.people_table import match_camera_name
from reid_core.text import format_list

ZONES_FILE = "zones.json"
"""The default name, inside a result directory."""
FORMAT_VERSION = 1
_SECTIONS = ("zones", "lines", "ignore")  # The stored keys, in the order of `CameraZones`.
_MIN_IGNORED_FRACTION = 0.8  # Of a box's area. Someone who passes in front usually extends beyond.
_EXAMPLE = '{"cameras": {"gate": {"lines": {"door": [[320, 0], [320, 480]]}}}}'


class CameraZones(NamedTuple):
    """One camera's shapes by name, in pixels from the top left of the frame."""

    zones: dict[str, shapely.Polygon]
    lines: dict[str, shapely.LineString]
    ignored_regions: dict[str, shapely.Polygon]

    def find_ignored_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Returns an `(n,)` mask of the `(n, 4)` x, y, w, h `boxes` inside the ignored regions."""
        rectangles = shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T)
        regions = shapely.union_all(list(self.ignored_regions.values()))
        areas = shapely.area(shapely.intersection(rectangles, regions))
        return np.asarray(areas > _MIN_IGNORED_FRACTION * shapely.area(rectangles))


def read_zones(path: str | os.PathLike[str]) -> dict[str, CameraZones]:
    """Reads and validates a zones file. Returns the shapes by camera name."""
    path = files.make_absolute(path)
    require(path.is_file(), f"The zones file {path} does not exist. Write JSON such as {_EXAMPLE}")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_build_unique_mapping)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    return parse_zones(content, str(path))


def parse_zones(content: object, source: str) -> dict[str, CameraZones]:
    """Validates the decoded JSON of a zones file. `source` names it in errors."""
    root = _check_mapping(content, source, ("format", "cameras"))
    version = root.get("format", FORMAT_VERSION)
    require(isinstance(version, int), f"{source}: format must be an integer, got {version!r}.")
    files.check_format_version(source, version, FORMAT_VERSION)
    cameras = {}
    for camera, value in _check_mapping(root.get("cameras"), f"{source}: cameras").items():
        sections = _check_mapping(value, f"{source}: {camera}", _SECTIONS)
        cameras[camera] = CameraZones(
            *(_parse_section(sections.get(x, {}), x, f"{source}: {camera}") for x in _SECTIONS)
        )
    return cameras


def match_zones_to_cameras(
    zones: Mapping[str, CameraZones], frame_sizes: Mapping[str, tuple[int, int] | None]
) -> dict[str, CameraZones]:
    """Returns `zones` under the cameras' own spellings, and checks that each shape is in view.

    Args:
        zones: The shapes by camera name, from `read_zones`.
        frame_sizes: Each camera's width and height, or None if unknown.
    """
    matched: dict[str, CameraZones] = {}
    for name, shapes in zones.items():
        camera = match_camera_name(name, frame_sizes, "The zones file")
        require(camera not in matched, f"The zones file has the camera {camera!r} twice.")
        matched[camera] = shapes
        if size := frame_sizes[camera]:
            for shape_name, shape in (item for section in shapes for item in section.items()):
                require(
                    shape.intersects(shapely.box(0, 0, *size)),
                    f"{shape_name!r} is outside the {size[0]}x{size[1]} frame of {camera}.",
                )
    return matched


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON parsers silently keep the last of repeated keys, which would lose a copied zone."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated in one object")
    return dict(pairs)


def _check_mapping(value: object, location: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{location} must be a JSON object, as in {_EXAMPLE}")
    unknown_keys = value.keys() - keys if keys else set()
    require(
        not unknown_keys,
        f"{location} accepts the keys {', '.join(keys)}, got {format_list(sorted(unknown_keys))}.",
    )
    return value


def _parse_section(value: object, section: str, location: str) -> dict[str, Any]:
    shapes = _check_mapping(value, f"{location}: {section}")
    return {
        name: _parse_shape(points, section == "lines", f"{location}: {name!r}")
        for name, points in shapes.items()
    }


def _parse_shape(value: Any, is_line: bool, location: str) -> shapely.Geometry:
    point_count = "2" if is_line else "3 or more"
    message = f"{location} must be a list of {point_count} [x, y] points, got {value!r:.80}."
    try:
        points = np.array(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    require(points.ndim == 2 and points.shape[1] == 2 and np.isfinite(points).all(), message)
    require(len(points) == 2 if is_line else len(points) >= 3, message)
    require(points.max() > 1, f"{location} must be in pixels, but no coordinate exceeds 1.")
    shape = shapely.LineString(points) if is_line else shapely.Polygon(points)
    require(
        shape.is_valid,
        f"{location} is not a valid shape: {shapely.is_valid_reason(shape)}. "
        "Give distinct points, in order around the outline.",
    )
    return shape
