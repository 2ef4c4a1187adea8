"""Reads and changes single shapes of `zones.json`, and keeps whatever else the user wrote there."""

import json
from typing import Any, NamedTuple

from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.results.zone_file import FORMAT_VERSION, ZONES_FILE, parse_zones, read_zones
from reid_core import files
from reid_core.errors import require
from reid_core.people_table import get_camera_key

SHAPE_KINDS = ("zones", "lines", "ignore")


class Shape(NamedTuple):
    """A zone, a line or an ignored region."""

    camera: str
    kind: str
    """One of `SHAPE_KINDS`."""
    name: str
    points: list[Any] | None
    """Pairs of x and y in pixels, or None if the shape does not exist."""


def list_shapes(result: ResultDirectory, camera: str) -> list[Shape]:
    """Returns the `camera`'s shapes."""
    entry = _get_camera_entry(_read_content(result), camera)
    return [
        Shape(camera, kind, *item) for kind in SHAPE_KINDS for item in entry.get(kind, {}).items()
    ]


def write_shape(result: ResultDirectory, shape: Shape) -> Shape:
    """Adds, replaces or deletes a shape in a locked directory, and returns its earlier value."""
    require(shape.kind in SHAPE_KINDS, f"kind must be one of {SHAPE_KINDS}, got {shape.kind!r}.")
    require(shape.camera in result.list_cameras(), f"There is no camera {shape.camera!r}.")
    require(shape.name.strip(), "A shape needs a name.")
    content = _read_content(result)
    shapes = _get_camera_entry(content, shape.camera).setdefault(shape.kind, {})
    previous = shape._replace(points=shapes.pop(shape.name, None))
    if shape.points is not None:
        shapes[shape.name] = shape.points
    parse_zones(content, ZONES_FILE)
    files.write_json(result.path / ZONES_FILE, content)
    return previous


def _read_content(result: ResultDirectory) -> dict[str, Any]:
    path = result.path / ZONES_FILE
    if not path.exists():
        return {"format": FORMAT_VERSION, "cameras": {}}
    read_zones(path)  # Validates it.
    return dict(json.loads(path.read_bytes()))


def _get_camera_entry(content: dict[str, Any], camera: str) -> dict[str, Any]:
    spellings = {get_camera_key(name): name for name in content["cameras"]}
    entry: dict[str, Any] = content["cameras"].setdefault(
        spellings.get(get_camera_key(camera), camera), {}
    )
    return entry
