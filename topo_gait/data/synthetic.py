"""Synthetic walks for demos and tests. They test the pipeline, and say nothing about accuracy."""

import io
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from reid_core.files import write_bytes
from topo_gait.data.layout import Record
from topo_gait.data.sources import WalkSource

CASIA_WALK_NAMES = (*(f"nm-0{take}" for take in range(1, 7)), "bg-01", "bg-02", "cl-01", "cl-02")

# Uniform ranges, sampled in this order. Lengths are in body heights, and angles in radians.
_BODY_PARAMETER_RANGES = {
    "head_radius": (0.05, 0.075),
    "chest_depth": (0.12, 0.2),
    "neck_offset": (-0.03, 0.05),
    "thigh_length": (0.21, 0.27),
    "calf_thickness": (0.04, 0.085),
    "foot_length": (0.06, 0.13),
    "hip_swing": (0.26, 0.46),
    "knee_flexion": (0.5, 1.1),
    "arm_swing": (0.1, 0.5),
}
_STRIDE_LENGTH = 0.8  # Body heights.
# Each limb's distance from the sagittal plane in body heights, in the order of `_compute_pose`.
_LATERAL_OFFSETS = (0, 0, 0, 0.05, 0.05, 0.05, 0.11, -0.05, -0.05, -0.05, -0.11)
_CAMERA_TILT = 0.3  # Vertical shift per unit of depth: the nearer foot appears lower.
_SUPERSAMPLING = 2  # Drawn pixels per output pixel, along each axis.


class _Limb(NamedTuple):
    start: np.ndarray  # (forward, down) from the hip, in body heights.
    end: np.ndarray
    thickness: float


def generate_walk(
    person: int,
    take: int = 0,
    *,
    strides: float = 2.0,
    frames_a_stride: int = 24,
    height: int = 72,
    bag: bool = False,
    coat: bool = False,
    view: float = 90,
) -> np.ndarray:
    """Generates the silhouettes of a synthetic person who walks to the left.

    Args:
        person: The seed of the body shape and gait.
        take: The seed of the small variations between one person's walks.
        strides: The number of gait cycles.
        frames_a_stride: The number of frames per gait cycle.
        height: The body's height in pixels.
        bag: Whether the person carries a bag.
        coat: Whether the person wears a coat.
        view: The camera angle in degrees, as in CASIA-B: 0 is the front, and 90 the side.

    Returns:
        `(t, h, w)` uint8 masks with anti-aliased edges.

    >>> generate_walk(person=1, strides=1).shape
    (24, 86, 144)
    """
    take_rng = np.random.default_rng([person, take])
    person_rng = np.random.default_rng(person)
    body = {
        name: person_rng.uniform(*bounds) * take_rng.normal(1, 0.01)
        for name, bounds in _BODY_PARAMETER_RANGES.items()
    }
    frame_size = round((strides * _STRIDE_LENGTH + 1.2) * height), round(1.2 * height)
    start_phase = take_rng.random()
    frames = []
    for elapsed_strides in np.arange(round(strides * frames_a_stride)) / frames_a_stride:
        limbs = _compute_pose(body, 2 * np.pi * (start_phase + elapsed_strides), bag, coat)
        hip_x = 0.6 + (strides - elapsed_strides) * _STRIDE_LENGTH * np.sin(np.radians(view))
        frames.append(_draw_limbs(_project_limbs(limbs, view), frame_size, hip_x, height))
    return np.stack(frames)


def list_dataset_records(root: Path, person_count: int) -> list[Record]:
    """Lists the walks that `write_dataset` writes: ten per person, with CASIA-B's names."""
    people = (f"{number:03}" for number in range(1, person_count + 1))
    keys = itertools.product(people, sorted(CASIA_WALK_NAMES), ["090"])
    return [Record(*key, WalkSource(key, root, ("/".join(key) + ".npy",))) for key in keys]


def write_dataset(root: Path, person_count: int) -> None:
    """Writes a synthetic dataset in CASIA-B's layout. Existing files are not overwritten."""
    for person, walk, _, source in list_dataset_records(root, person_count):
        path = Path(source.location)
        if not path.exists():
            take = CASIA_WALK_NAMES.index(walk)
            buffer = io.BytesIO()
            np.save(buffer, generate_walk(int(person), take, bag="bg" in walk, coat="cl" in walk))
            write_bytes(path, buffer.getvalue())


def _compute_pose(body: dict[str, float], phase: float, bag: bool, coat: bool) -> list[_Limb]:
    hip = np.zeros(2)
    neck = np.array([body["neck_offset"], -0.33])
    head = neck + np.array([body["neck_offset"] / 2, -0.1])
    limbs = [
        _Limb(hip, neck + _to_cartesian(0, 0.07), body["chest_depth"]),
        _Limb(neck, head, 0.05),
        _Limb(head, head - _to_cartesian(0, 0.02), 2 * body["head_radius"]),
    ]
    for leg_phase in (phase, phase + np.pi):
        thigh_angle = body["hip_swing"] * np.sin(leg_phase) + 0.1
        shin_angle = thigh_angle - body["knee_flexion"] * max(0, np.cos(leg_phase + 0.5)) ** 2 - 0.1
        knee = hip + _to_cartesian(thigh_angle, body["thigh_length"])
        ankle = knee + _to_cartesian(shin_angle, 0.47 - body["thigh_length"])
        toe = ankle + _to_cartesian(shin_angle / 2 + np.pi / 2, body["foot_length"])
        hand = neck + _to_cartesian(-body["arm_swing"] * np.sin(leg_phase), 0.36)
        limbs += [
            _Limb(hip, knee, 0.09),
            _Limb(knee, ankle, body["calf_thickness"]),
            _Limb(ankle, toe, 0.04),
            _Limb(neck, hand, 0.045),
        ]
    if bag:
        limbs.append(_Limb(np.array([-0.12, -0.1]), np.array([-0.12, 0.05]), 0.16))
    if coat:
        shoulder = neck + _to_cartesian(0, 0.1)
        limbs.append(_Limb(shoulder, _to_cartesian(0, 0.06), body["chest_depth"] + 0.06))
    return limbs


def _project_limbs(limbs: list[_Limb], view: float) -> list[_Limb]:
    """Foreshortens the stride, and shifts the arms and legs by their lateral offsets."""
    if view == 90:  # In floating point, cos(90 degrees) is not 0 and could shift a pixel.
        return limbs
    angle = np.radians(view)
    offsets = [*_LATERAL_OFFSETS, *[0.0] * (len(limbs) - len(_LATERAL_OFFSETS))]
    projection = np.array([[np.sin(angle), _CAMERA_TILT * np.cos(angle)], [0, 1]])
    shifts = np.outer(offsets, [np.cos(angle), 0])
    return [
        _Limb(limb.start @ projection + shift, limb.end @ projection + shift, limb.thickness)
        for limb, shift in zip(limbs, shifts, strict=True)
    ]


def _to_cartesian(angle: float, length: float) -> np.ndarray:
    """Returns a (forward, down) vector. `angle` is measured forward from straight down."""
    return np.array([length * np.sin(angle), length * np.cos(angle)])


def _draw_limbs(
    limbs: list[_Limb], frame_size: tuple[int, int], hip_x: float, height: int
) -> np.ndarray:
    image = Image.new("L", (frame_size[0] * _SUPERSAMPLING, frame_size[1] * _SUPERSAMPLING))
    canvas = ImageDraw.Draw(image)
    scale = height * _SUPERSAMPLING
    hip_y = 1.12 - max(limb.end[1] + limb.thickness / 2 for limb in limbs)
    for limb in limbs:
        points = [((hip_x - x) * scale, (hip_y + y) * scale) for x, y in (limb.start, limb.end)]
        canvas.line(points, fill=255, width=round(limb.thickness * scale))
        for point in points:
            canvas.circle(point, limb.thickness * scale / 2, fill=255)
    return np.asarray(image.reduce(_SUPERSAMPLING))
