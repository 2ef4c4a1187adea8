"""Synthetic two-camera footage with ground truth, for testing the pipeline and not its accuracy."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from cefl_jax.data.synthetic import CROP_HEIGHT, CROP_WIDTH, Camera, Person, draw_person
from cefl_jax.video.mot_format import BOX, FRAME, NO_TRACK, SCORE, TRACK
from reid_core import files
from reid_core.video import open_video_writer

FRAME_HEIGHT = 192  # Pixels.
FRAME_WIDTH = 512  # Pixels.
PERSON_COUNT = 6
_DURATION_SECONDS = 20
_CROSSING_SECONDS = 5.5  # To walk across the frame.
_STEP_SECONDS = 0.5
_PILLAR_COLUMNS = 130, 186  # Left and right edge in the first camera. It fully occludes a person.
_HORIZON_ROW = 118
_CANDIDATE_COUNT = 200  # Random people, from whom the most distinct are selected.
_MIN_DETECTED_VISIBILITY = 0.4  # The visible fraction below which a person is not detected.
_MISS_PROBABILITY = 0.03
_FALSE_POSITIVES_PER_FRAME = 0.03
_BOX_NOISE_STD = 1.2  # Pixels.


class _Crossing(NamedTuple):
    """One person's walk across one camera's frame."""

    person: int
    start_seconds: float
    is_rightwards: bool
    top: int
    """The box's top row. A person lower in the frame is nearer, and occludes the others."""


_CROSSINGS = {
    "gate": [
        _Crossing(1, 0, True, 40),
        _Crossing(2, 1.5, False, 24),
        _Crossing(3, 5, True, 28),
        _Crossing(4, 7, False, 44),
        _Crossing(1, 14, False, 32),
    ],
    "hall": [
        _Crossing(5, 0, False, 26),
        _Crossing(6, 2, True, 42),
        _Crossing(1, 7, True, 24),
        _Crossing(2, 8.5, False, 40),
        _Crossing(3, 12, True, 44),
        _Crossing(4, 14, False, 28),
    ],
}


class SyntheticCamera(NamedTuple):
    """One camera's files and ground truth."""

    video: Path
    detections: Path
    """A MOT file without track IDs, with misses, false positives and noise."""
    rows: np.ndarray
    """`(n, 7)` ground truth sorted by frame: frame, track, x, y, w, h and visible fraction."""
    people: dict[int, int]
    """Maps each track ID to its person ID, which starts at 1 and is shared by both cameras."""


def write(
    directory: str | os.PathLike[str], seed: int = 0, fps: float = 10, day: int = 0
) -> list[SyntheticCamera]:
    """Writes `gate.mp4`, `hall.mp4`, `gate.txt` and `hall.txt`.

    In 20 seconds, six people make eleven tracks. They cross in pairs, and pass behind a pillar at
    the gate. Four appear in both cameras, and one of those returns to the gate. The cameras'
    illumination is that of two cameras in the demo model's training set.

    Args:
        directory: The output directory.
        seed: Determines the people's appearance and the detection noise.
        fps: The frame rate.
        day: On each later day, the same people take different routes, with new noise.

    Returns:
        The two cameras' paths and ground truth.
    """
    rng = np.random.default_rng(seed + 1)
    camera_rng = np.random.default_rng(0)  # The demo data set's seed.
    people = _sample_distinct_people(rng)
    if day:
        rng = np.random.default_rng([seed + 1, day])
        people = [people[index] for index in rng.permutation(len(people))]
    files.make_private_directory(directory)
    outputs = []
    for name, crossings in _CROSSINGS.items():
        video_path = Path(directory, f"{name}.mp4")
        detections_path = Path(directory, f"{name}.txt")
        camera = Camera.sample_random(camera_rng)
        rows = []
        with open_video_writer(video_path, (FRAME_HEIGHT, FRAME_WIDTH), fps) as write_frame:
            for index, (pixels, boxes) in enumerate(_draw_frames(name, camera, people, fps)):
                write_frame(pixels, index / fps)
                rows += [(index + 1, *box) for box in boxes]
        ground_truth = np.array(rows)
        files.write_bytes(detections_path, _simulate_detections(ground_truth, rng))
        person_ids = {track: crossing.person for track, crossing in enumerate(crossings, 1)}
        outputs.append(SyntheticCamera(video_path, detections_path, ground_truth, person_ids))
    return outputs


def _sample_distinct_people(rng: np.random.Generator) -> list[Person]:
    """Applies farthest-point sampling to the colours of the candidates' tops and trousers."""
    candidates = [Person.sample_random(rng) for _ in range(_CANDIDATE_COUNT)]
    colours = np.array([person.colours[[1, 3]].ravel() for person in candidates])
    indices = [0]
    while len(indices) < PERSON_COUNT:
        distances = np.linalg.norm(colours[:, None] - colours[indices], axis=-1)
        indices.append(int(distances.min(1).argmax()))
    return [candidates[index] for index in indices]


def _draw_frames(
    name: str, camera: Camera, people: list[Person], fps: float
) -> Iterator[tuple[np.ndarray, list[tuple[float, ...]]]]:
    """Yields RGB frames, with the track, box and visible fraction of everyone centred in view."""
    background = _draw_background(camera)
    gain_table = (np.arange(256) * camera.gain[:, None]).clip(0, 255).astype(int).ravel().tolist()
    far_to_near = sorted(enumerate(_CROSSINGS[name], 1), key=lambda pair: pair[1].top)
    for seconds in np.arange(0, _DURATION_SECONDS, 1 / fps):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        visible_tracks = np.zeros(FRAME_WIDTH, int)  # The frontmost track in each pixel column.
        positions = {}
        for track, crossing in far_to_near:
            elapsed = seconds - crossing.start_seconds
            if 0 <= (progress := elapsed / _CROSSING_SECONDS) <= 1:
                fraction = progress if crossing.is_rightwards else 1 - progress
                x = fraction * (FRAME_WIDTH + CROP_WIDTH) - CROP_WIDTH / 2
                stride = 7 * abs(np.sin(np.pi * elapsed / _STEP_SECONDS))
                draw_person(draw, people[crossing.person - 1], x, crossing.top + 4, stride)
                visible_tracks[_get_body_columns(x)] = track
                positions[track] = x, crossing.top
        if name == "gate":
            left, right = _PILLAR_COLUMNS
            draw.rectangle((left, 0, right, FRAME_HEIGHT), _to_rgb(0.7 * camera.wall))
            visible_tracks[left:right] = 0
        boxes = [
            (track, *_compute_box(x, top), np.mean(visible_tracks[_get_body_columns(x)] == track))
            for track, (x, top) in sorted(positions.items())
            if 0 <= x < FRAME_WIDTH
        ]
        yield np.asarray(image.point(gain_table)), boxes


def _draw_background(camera: Camera) -> Image.Image:
    """The wall panels and floor tiles give camera motion estimation static corners."""
    image = Image.new("RGB", (FRAME_WIDTH, FRAME_HEIGHT), _to_rgb(camera.wall))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, _HORIZON_ROW, FRAME_WIDTH, FRAME_HEIGHT), _to_rgb(camera.floor))
    for index, left in enumerate(range(10, FRAME_WIDTH, 50)):
        draw.rectangle((left, 4, left + 14 + 7 * (index % 3), 18), _to_rgb(1.25 * camera.wall))
        draw.rectangle((left, 178, left + 30 - 6 * (index % 4), 187), _to_rgb(0.75 * camera.floor))
    return image


def _to_rgb(colour: np.ndarray) -> tuple[int, ...]:
    return tuple(colour.astype(int).tolist())


def _get_body_columns(centre_x: float) -> slice:
    return slice(max(0, round(centre_x - CROP_WIDTH / 3)), max(0, round(centre_x + CROP_WIDTH / 3)))


def _compute_box(centre_x: float, top: int) -> tuple[float, ...]:
    """Returns a box with the demo crops' size, clipped to the frame."""
    left = max(0, centre_x - CROP_WIDTH / 2)
    right = min(FRAME_WIDTH, centre_x + CROP_WIDTH / 2)
    return left, top, right - left, CROP_HEIGHT


def _simulate_detections(ground_truth: np.ndarray, rng: np.random.Generator) -> bytes:
    """Returns the content of a MOT file. Confidence increases with the visible fraction."""
    is_visible = ground_truth[:, SCORE] >= _MIN_DETECTED_VISIBILITY
    detections = ground_truth[is_visible & (rng.random(len(ground_truth)) > _MISS_PROBABILITY)]
    count = len(detections)
    detections[:, BOX] += rng.normal(0, _BOX_NOISE_STD, (count, 4))
    detections[:, SCORE] = (0.3 + 0.7 * detections[:, SCORE]) * rng.uniform(0.92, 1, count)
    last_frame = ground_truth[-1, FRAME]
    false_positives = rng.uniform(
        low=[1, 0, 0, 0, 20, 40, 0.3],
        high=[last_frame, 0, FRAME_WIDTH - 50, FRAME_HEIGHT - 100, 50, 100, 0.6],
        size=(round(_FALSE_POSITIVES_PER_FRAME * last_frame), 7),
    )
    rows = np.concatenate([detections, false_positives])
    rows[:, FRAME] = rows[:, FRAME].round()
    rows[:, TRACK] = NO_TRACK
    rows = rows[np.lexsort((rows[:, BOX.start], rows[:, FRAME]))]
    content = io.BytesIO()
    np.savetxt(content, rows, "%d,%d,%.1f,%.1f,%.1f,%.1f,%.2f,-1,-1,-1")
    return content.getvalue()
