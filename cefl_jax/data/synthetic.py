"""Synthetic person crops for tests and demos. Scores on them do not measure accuracy."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from cefl_jax.data.discovery.public_datasets import MARKET_DIRECTORIES
from cefl_jax.data.records import Crops, Dataset, Record

CROP_HEIGHT = 128  # Of a crop, in pixels.
CROP_WIDTH = 64  # Of a crop, in pixels.


class Person(NamedTuple):
    """The appearance of a synthetic person."""

    colours: np.ndarray
    """The RGB colours of the hair, top, trim, trousers and shoes, of shape `(5, 3)`."""
    build: float
    """Half the torso width, in pixels."""
    pattern: int
    """The shape of the trim: 0, 1 or 2."""

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> "Person":
        return cls(rng.uniform(20, 235, (5, 3)), rng.uniform(12, 17), int(rng.integers(3)))


class Camera(NamedTuple):
    """The RGB gain of a synthetic camera, and the RGB colours of its background."""

    gain: np.ndarray
    wall: np.ndarray
    floor: np.ndarray

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> "Camera":
        return cls(rng.uniform(0.6, 1.2, 3), *rng.uniform(90, 170, (2, 3)))


def generate(people: int = 96, cameras: int = 4, views: int = 3, seed: int = 0) -> Dataset:
    """Generates a dataset of drawn people, held in memory.

    Args:
        people: The number of training identities. The test splits have half as many others.
        cameras: The number of cameras, each with its own illumination and background.
        views: The number of images per person and camera.
        seed: The random seed.

    Returns:
        The training, query and gallery splits, as JPEG images of 128 by 64 pixels.
    """
    rng = np.random.default_rng(seed)
    camera_models = [Camera.sample_random(rng) for _ in range(cameras)]
    jpeg_by_path: dict[str, bytes] = {}
    splits: dict[str, list[Record]] = {split: [] for split in MARKET_DIRECTORIES}
    for identity in range(1, people + people // 2 + 1):
        person = Person.sample_random(rng)
        for camera, view in np.ndindex(cameras, views):
            split = MARKET_DIRECTORIES[0 if identity <= people else 1 if view == 0 else 2]
            path = f"{split}/{identity:04d}_c{camera + 1}_{view:02d}.jpg"
            image = _render_crop(person, camera_models[camera], rng)
            jpeg_by_path[path] = _simulate_sensor(image, camera_models[camera], rng)
            splits[split].append(Record(path, str(camera + 1), str(identity)))
    train, query, gallery = (Crops.of(split, jpeg_by_path.__getitem__) for split in splits.values())
    return Dataset("generated people", train, query, gallery)


def write(dataset: Dataset, folder: str | Path) -> None:
    """Writes a generated dataset in the layout of Market-1501.

    Args:
        dataset: The result of `generate`.
        folder: The output directory.
    """
    for crops in dataset.splits().values():
        for path in crops.paths:
            target = Path(folder, path)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(crops.read(path))


def _render_crop(person: Person, camera: Camera, rng: np.random.Generator) -> Image.Image:
    def jitter_colour(colour: np.ndarray) -> tuple[int, ...]:
        return tuple((colour + rng.normal(0, 4, 3)).astype(int).tolist())

    image = Image.new("RGB", (CROP_WIDTH, CROP_HEIGHT), jitter_colour(camera.wall))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle(
        (0, rng.uniform(70, 100), CROP_WIDTH, CROP_HEIGHT), jitter_colour(camera.floor)
    )
    jittered = person._replace(
        colours=np.array([jitter_colour(colour) for colour in person.colours])
    )
    x = CROP_WIDTH / 2 + rng.uniform(-4, 4)
    y = rng.uniform(0, 8)
    draw_person(canvas, jittered, x, y, stride=rng.uniform(0, 7))
    return image


def draw_person(
    canvas: ImageDraw.ImageDraw, person: Person, x: float, y: float, stride: float
) -> None:
    """Draws a person who is 119 pixels tall.

    Args:
        canvas: The drawing context.
        person: The appearance.
        x: The horizontal centre, in pixels.
        y: The top of the head, in pixels.
        stride: The outward displacement of each hand and foot, in pixels.
    """
    hair, top, trim, trousers, shoes = map(tuple, person.colours.astype(int).tolist())
    half_width = person.build
    for side in -1, 1:
        hip = x + side * half_width / 2
        foot = x + side * (half_width / 2 + stride)
        canvas.line((hip, y + 60, foot, y + 112), trousers, round(half_width * 0.9))
        canvas.ellipse((foot - 7, y + 109, foot + 7, y + 119), shoes)
        shoulder = x + side * half_width
        hand = x + side * (half_width + stride)
        canvas.line((shoulder, y + 26, hand, y + 62), top, 7)
    canvas.rounded_rectangle((x - half_width, y + 22, x + half_width, y + 66), 5, top)
    trim_boxes = [(-half_width, 38, half_width, 48), (-4, 23, 4, 66), (-7, 32, 7, 48)]
    canvas.rectangle(tuple(np.add(trim_boxes[person.pattern], (x, y, x, y))), trim)
    canvas.ellipse((x - 8, y + 1, x + 8, y + 21), hair)
    canvas.ellipse((x - 6, y + 8, x + 6, y + 22), (200, 170, 150))


def _simulate_sensor(image: Image.Image, camera: Camera, rng: np.random.Generator) -> bytes:
    gain = camera.gain * rng.uniform(0.9, 1.1)
    pixels = np.asarray(image) * gain + rng.normal(0, 4, (CROP_HEIGHT, CROP_WIDTH, 1))
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
