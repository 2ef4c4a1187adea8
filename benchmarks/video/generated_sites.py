"""Generated tracks with known people, clocks and geometry, for tests and for timing the linker.

A site is a ring of squares. Two cameras overlap on each square, and a person crosses one square
after another. Generated data shows that the linker works, not how accurate it is.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from cefl_jax.linking import CropEmbeddings, TrackBoxes, TrackTable

_LATENT_DIM = 48  # Of appearance.
_BOXES_PER_TRACK = (20, 13)  # In a square's two cameras, so that their frame rates differ.


@dataclasses.dataclass(frozen=True)
class SiteSettings:
    person_count: int = 60
    square_count: int = 1
    squares_per_person: int = 1
    duration: float = 120.0
    """Seconds within which people arrive."""
    transit_time: float = 30.0
    """Seconds between two squares, give or take 10%."""
    max_clock_offset: float = 0.0
    track_noise: float = 0.6
    """Variation of appearance between one person's tracks, relative to that between people."""
    crops_per_track: int = 4
    embedding_dim: int = _LATENT_DIM
    heading_range: float = 2 * np.pi
    path_spread: float = 3.0
    """Metres by which a path misses the square's centre."""
    speed_range: tuple[float, float] = (0.9, 1.7)


class GeneratedSite(NamedTuple):
    table: TrackTable
    people: np.ndarray
    clock_offsets: np.ndarray
    """Added to a camera's times, they give the true times."""


def project_ground_points(positions: np.ndarray, view: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels of ground positions in metres, and a person's height there in pixels."""
    angle = 2.0 * view
    x = positions[..., 0] * np.cos(angle) - positions[..., 1] * np.sin(angle)
    depth = positions[..., 0] * np.sin(angle) + positions[..., 1] * np.cos(angle) + 16
    return np.stack([640 + 900 * x / depth, 900 * 7 / depth], axis=-1), 900 * 1.7 / depth


def generate_embeddings(
    people: np.ndarray, cameras: np.ndarray, settings: SiteSettings, rng: np.random.Generator
) -> CropEmbeddings:
    """Returns crops that share a common mean, a camera's bias and a person's appearance."""
    latents = rng.normal(size=(people.max() + 1, _LATENT_DIM))[people]
    latents += 1 + 0.5 * rng.normal(size=(cameras.max() + 1, _LATENT_DIM))[cameras]
    latents += settings.track_noise * rng.normal(size=latents.shape)
    tracks = np.arange(len(people)).repeat(settings.crops_per_track)
    crops = (latents[tracks] + rng.normal(0, 0.9, (len(tracks), _LATENT_DIM))).astype(np.float32)
    crops /= np.linalg.norm(crops, axis=1, keepdims=True)
    basis = np.linalg.qr(rng.normal(size=(settings.embedding_dim, _LATENT_DIM)))[0]
    return CropEmbeddings(tracks, crops @ basis.T.astype(np.float32))


def generate_site(settings: SiteSettings, rng: np.random.Generator) -> GeneratedSite:
    """Returns a site in which camera `2 * square + view` has one track for each crossing."""
    shape = settings.person_count, settings.squares_per_person
    speeds = rng.uniform(*settings.speed_range, shape)
    durations = 10 / speeds
    steps = durations + settings.transit_time * rng.uniform(0.9, 1.1, shape)
    starts = rng.uniform(0, settings.duration, (shape[0], 1)) + steps.cumsum(1) - steps
    squares = rng.integers(settings.square_count, size=(shape[0], 1)) + np.arange(shape[1])
    squares = squares.ravel() % settings.square_count
    count = len(squares)
    headings = rng.uniform(0, settings.heading_range, count)
    directions = np.stack([np.cos(headings), np.sin(headings)], axis=1)[:, None]
    centres = rng.uniform(-1, 1, (count, 1, 2)) * settings.path_spread
    offsets = rng.uniform(0, settings.max_clock_offset, 2 * settings.square_count)

    box_columns = []
    intervals = []
    for view, box_count in enumerate(_BOXES_PER_TRACK):
        fractions = np.linspace(rng.uniform(0, 0.2, count), rng.uniform(0.8, 1, count), box_count).T
        times = starts.reshape(-1, 1) + durations.reshape(-1, 1) * fractions
        times -= offsets[2 * squares + view, None]
        positions = centres + directions * 10 * (fractions[..., None] - 0.5)
        feet, heights = project_ground_points(positions, view)
        feet += 0.02 * heights[..., None] * rng.normal(size=feet.shape)
        boxes = [feet[..., 0] - heights / 6, feet[..., 1] - heights, heights / 3, heights]
        tracks = (view * count + np.arange(count)).repeat(box_count)
        box_columns.append((tracks, times.ravel(), np.stack(boxes, axis=-1).reshape(-1, 4)))
        intervals.append(times[:, [0, -1]])
    people = np.tile(np.arange(shape[0]).repeat(shape[1]), 2)
    cameras = np.concatenate([2 * squares, 2 * squares + 1])
    table = TrackTable(
        camera_names=tuple(f"camera{index}" for index in range(len(offsets))),
        cameras=cameras,
        crops=generate_embeddings(people, cameras, settings, rng),
        seconds=np.concatenate(intervals),
        boxes=TrackBoxes(*map(np.concatenate, zip(*box_columns, strict=True))),
    )
    return GeneratedSite(table, people, offsets)
