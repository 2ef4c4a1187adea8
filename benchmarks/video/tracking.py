"""Scores `cefl track`, and measures the CPU time of the whole command.

    python -m benchmarks.video.tracking mot17 mot15 mp4 --mot17 DIR --mot15 DIR --sort DIR --out DIR
    python -m benchmarks.video.tracking intel --intel DIR ...
    python -m benchmarks.video.tracking pets --pets DIR --people CSV ...

CSV says who is where in the two PETS videos, in the columns camera, frame, person, x, y, w and h.
`benchmarks.video.baseline` prints the same tables for BoT-SORT.
"""

import argparse
import csv
import resource
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.video import scenes
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.detections import Detections
from reid_core import files
from reid_core.video import Footage

INTEL_COUNTS = {  # Model-labelled.
    "one-by-one-person-detection": 6,
    "store-aisle-detection": 6,
    "worker-zone-detection": 6,
    "car-detection": 0,
}
# View 6's true boxes are projected from view 1, and may be half a body's width off.
PETS_MATCH_IOU = {"View_001": 0.5, "View_006": 0.25}


def run_track_command(
    name: str, arguments: Sequence[object], options: argparse.Namespace
) -> tuple[ResultDirectory, float]:
    """Runs the command, unless it has finished before, and returns its user and system seconds."""
    result = ResultDirectory(options.out / "tracking" / name)
    time_path = result.path.with_name(f"{name}.json")
    if not time_path.exists():
        command = ["track", *arguments, "--out", result.path, "--model", options.model]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", "cefl_jax", *map(str, command)], check=True, stdout=sys.stderr
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        files.write_json(time_path, seconds)
    return result, files.read_json(time_path)


def score_scenes(title: str, names: Sequence[str], options: argparse.Namespace) -> None:
    runs = []
    for name in names:
        scene = scenes.locate_scene(name, options)
        arguments = [scene.directory, "--detections", scene.detections_path]
        if title == "MP4":
            arguments = [scene.encode_video()]
        result, seconds = run_track_command(f"{title}-{name}", arguments, options)
        boxes = result.read_boxes(result.list_cameras()[0])
        runs.append((scene, Detections.from_rows(boxes), seconds))
    scenes.print_scores(title, runs)


def count_intel_people(options: argparse.Namespace) -> None:
    print("| Clip | People | Expected | Tracks | CPU seconds | A second of footage |")
    for name, expected in INTEL_COUNTS.items():
        path = options.intel / f"{name}.mp4"
        result, seconds = run_track_command(name, [path], options)
        metrics = files.read_json(result.path / "metrics.json")
        frames = Footage(path).frames()
        duration = metrics["frames"] * abs(next(frames).seconds - next(frames).seconds)
        print(
            f"| {name} | {metrics['people']} | {expected} | {metrics['tracks']} | {seconds:.1f} "
            f"| {seconds / duration:.2f} |",
            flush=True,
        )


def read_pets_people(path: Path) -> dict[str, Detections]:
    """Returns each camera's true boxes, with the person as `track`."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    columns = ("frame", "person", "x", "y", "w", "h")
    tables = {}
    for camera in PETS_MATCH_IOU:
        values = [[*map(row.get, columns), 1] for row in rows if row["camera"] == camera]
        tables[camera] = Detections.concatenate([Detections.from_rows(np.array(values, float))])
    return tables


def read_boxes_by_person(result: ResultDirectory, camera: str) -> Detections:
    """Returns a camera's boxes, with the global ID as `track`."""
    people = {int(x.track): int(x.person) for x in result.read_tracks() if x.camera == camera}
    boxes = Detections.from_rows(result.read_boxes(camera))
    boxes.track[:] = [people[track] for track in boxes.track.tolist()]
    return boxes


def compute_multi_camera_idf1(
    truth: Mapping[str, Detections], predicted: Mapping[str, Detections]
) -> float:
    """Returns IDF1 with one ID a person in all cameras."""
    shape = [max(x.track.max() for x in side.values()) + 1 for side in (truth, predicted)]
    match_counts = np.zeros(shape)
    for camera, boxes in predicted.items():
        for rows in boxes.iterate_frame_slices():
            people = truth[camera].select_frame(boxes.frame[rows.start])
            iou = compute_iou(people.boxes[:, None], boxes.boxes[rows])
            match_counts[people.track[:, None], boxes.track[rows]] += iou >= PETS_MATCH_IOU[camera]
    box_count = sum(len(truth[camera]) + len(boxes) for camera, boxes in predicted.items())
    return 2 * match_counts[linear_sum_assignment(-match_counts)].sum() / box_count


def score_pets(options: argparse.Namespace) -> None:
    videos = [options.pets / f"{camera}.mp4" for camera in PETS_MATCH_IOU]
    result, seconds = run_track_command("PETS", [*videos, "--fps", 7], options)
    predicted = {camera: read_boxes_by_person(result, camera) for camera in PETS_MATCH_IOU}
    idf1 = compute_multi_camera_idf1(read_pets_people(options.people), predicted)
    person_count = files.read_json(result.path / "metrics.json")["people"]
    print(f"PETS: IDF1 {100 * idf1:.1f}, {person_count} people, {seconds:.0f} CPU seconds")


def main() -> None:
    parts = {
        "mot17": lambda options: score_scenes("MOT17", scenes.MOT17, options),
        "mot15": lambda options: score_scenes("MOT15", scenes.MOT15, options),
        "mp4": lambda options: score_scenes("MP4", scenes.RAW_SCENES, options),
        "intel": count_intel_people,
        "pets": score_pets,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    scenes.add_scene_arguments(parser)
    for flag in "--intel", "--pets", "--people":
        parser.add_argument(flag, type=Path)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
