"""Counts the people of PETS view 1, with SORT's detections, under common faults of footage.

    python -m benchmarks.video.degraded_footage --people CSV --mot17 DIR --mot15 DIR --sort DIR \
        --out DIR

CSV is as for `benchmarks.video.tracking`.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import cefl_jax
from benchmarks.video import scenes, tracking
from cefl_jax import runtime
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.video import mot_format
from cefl_jax.video.detections import Detections
from reid_core.video import open_video_writer

_FPS = 7
_CAMERA = "View_001"


class Case(NamedTuple):
    """Footage, the scene's frames that it shows, and detections under the scene's numbering."""

    name: str
    footage: np.ndarray | Path
    frame_numbers: np.ndarray
    detections: Detections
    fps: float | None = _FPS


def read_frames(scene: scenes.Scene, numbers: np.ndarray) -> np.ndarray:
    paths = (scene.directory / f"img1/{number:06d}.jpg" for number in numbers)
    return np.array([cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths])


def select_frames(table: Detections, numbers: np.ndarray) -> Detections:
    """Returns the rows of the frames `numbers`, renumbered from 1."""
    selected = table[np.isin(table.frame, numbers)]
    return dataclasses.replace(selected, frame=np.searchsorted(numbers, selected.frame) + 1)


def generate_cases(scene: scenes.Scene, directory: Path) -> Iterator[Case]:
    detections = scene.read_detections()
    numbers = np.arange(1, 281)
    frames = read_frames(scene, numbers)
    yield Case("control", frames, numbers, detections)
    copied = detections[np.random.default_rng(0).random(len(detections)) < 0.2]
    shifted_boxes = copied.boxes + np.array([1, 1, 0, 0])
    copies = Detections.from_columns(copied.frame, shifted_boxes, 0.9 * copied.confidence)
    yield Case("duplicates", frames, numbers, Detections.concatenate([detections, copies]))
    for frame in frames[100:]:
        frame[:] = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None]
    yield Case("greyscale", frames, numbers, detections)
    numbers = np.arange(1, 796, 5 * _FPS)
    yield Case("time-lapse", read_frames(scene, numbers), numbers, detections, fps=0.2)
    clip_numbers = 1 + 13 * _FPS * np.arange(9)[:, None] + np.arange(3 * _FPS)
    clip_directory = directory / "clips"
    clip_directory.mkdir()
    for clip_index, numbers in enumerate(clip_numbers):
        path = clip_directory / f"{clip_index}.mp4"
        with open_video_writer(path, frames.shape[1:3], _FPS) as write_frame:
            for index, frame in enumerate(read_frames(scene, numbers)):
                write_frame(frame, index / _FPS)
    yield Case("event-clips", clip_directory, clip_numbers.ravel(), detections, fps=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_scene_arguments(parser)
    parser.add_argument("--people", type=Path, required=True)
    options = parser.parse_args()
    cache = ExecutableCache(runtime.prepare_process())
    people = tracking.read_pets_people(options.people)[_CAMERA]
    directory = options.out / "degraded"
    directory.mkdir(parents=True)
    print("| Case | People | Labelled people | Tracks | IDF1 |")
    for case in generate_cases(scenes.locate_scene("PETS09-S2L1", options), directory):
        path = directory / f"{case.name}.txt"
        rows = select_frames(case.detections, case.frame_numbers).to_rows()
        mot_format.write_mot_file(path, rows)
        result = ResultDirectory(directory / case.name)
        metrics = cefl_jax.track(
            case.footage, result.path, options.model, fps=case.fps, detections=path, cache=cache
        )
        truth = select_frames(people, case.frame_numbers)
        predicted = tracking.read_boxes_by_person(result, result.list_cameras()[0])
        idf1 = tracking.compute_multi_camera_idf1({_CAMERA: truth}, {_CAMERA: predicted})
        print(
            f"| {case.name} | {metrics['people']} | {len(np.unique(truth.track))} "
            f"| {metrics['tracks']} | {100 * idf1:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
