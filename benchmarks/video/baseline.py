"""The baseline: `trackers`' BoT-SORT, tuned on our tuning scenes, with its gaps interpolated.

    python -m benchmarks.video.baseline --mot17 DIR --mot15 DIR --sort DIR --out DIR

It runs on the public detections, and on YOLOX-nano's at 960 pixels in every frame of the MP4 files.
Each kind of detection gets its own thresholds, by coordinate search on mean IDF1.
"""

import argparse
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np
import supervision
import trackers

from benchmarks.video import scenes
from cefl_jax.video.detections import Detections, group_indices
from cefl_jax.video.detectors.default_detector import fetch_default_detector
from cefl_jax.video.detectors.onnx_detector import OnnxDetector
from cefl_jax.video.metrics import score_tracks

Settings = Mapping[str, float]

_DETECTOR_SIZE = 960
_SHARED_STEPS = (
    {"lost_track_buffer": 90},
    {"minimum_iou_threshold_first_assoc": 0.1},
    {"minimum_iou_threshold_first_assoc": 0.3},
    {"minimum_iou_threshold_unconfirmed_assoc": 0.6},
)
_PUBLIC_STEPS = (
    {"track_activation_threshold": 0.99, "high_conf_det_threshold": 0.9},
    {"track_activation_threshold": 0.9, "high_conf_det_threshold": 0.6},
    *_SHARED_STEPS,
)
_YOLOX_STEPS = (
    {"track_activation_threshold": 0.55, "high_conf_det_threshold": 0.45},
    {"track_activation_threshold": 0.4, "high_conf_det_threshold": 0.3},
    {"track_activation_threshold": 0.55, "high_conf_det_threshold": 0.25},
    *_SHARED_STEPS,
)


class Recording(NamedTuple):
    """A scene's detections, and BoT-SORT's `(frames, 2, 3)` estimates of camera motion."""

    scene: scenes.Scene
    detections: Detections
    transforms: np.ndarray


def update_tracker(tracker, detections: Detections, frame_number: int, image) -> Detections:
    corners = np.c_[detections.boxes[:, :2], detections.boxes[:, :2] + detections.boxes[:, 2:]]
    tracked = tracker.update(
        supervision.Detections(corners, confidence=detections.confidence), image
    )
    tracked = tracked[tracked.tracker_id >= 0]
    boxes = np.c_[tracked.xyxy[:, :2], tracked.xyxy[:, 2:] - tracked.xyxy[:, :2]]
    return Detections.from_columns(frame_number, boxes, tracked.confidence, tracked.tracker_id + 1)


def record_video(scene: scenes.Scene, directory: Path) -> tuple[Recording, float]:
    """Decodes, detects and tracks once, as a user would, and returns the CPU seconds too."""
    path = directory / f"{scene.name}-video.npz"
    if not path.exists():
        capture = cv2.VideoCapture(str(scene.encode_video()))
        start = time.process_time()
        detector = OnnxDetector(fetch_default_detector()).with_size(_DETECTOR_SIZE)
        tracker = trackers.BoTSORTTracker(track_activation_threshold=0.5)
        estimate = tracker.cmc.estimate
        transforms = []
        tables = []
        motion_seconds = 0.0

        def record_estimate(*arguments):
            nonlocal motion_seconds
            before = time.process_time()
            transforms.append(estimate(*arguments))
            motion_seconds += time.process_time() - before
            return transforms[-1]

        tracker.cmc.estimate = record_estimate
        while (image := capture.read()[1]) is not None:
            rows = detector(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))
            tables.append(Detections.from_columns(len(tables) + 1, rows[:, :4], rows[:, 4]))
            update_tracker(tracker, tables[-1], len(tables), image)
        seconds = time.process_time() - start
        rows = Detections.concatenate(tables).to_rows()
        np.savez(path, rows=rows, transforms=transforms, seconds=[seconds, motion_seconds])
    with np.load(path) as stored:
        recording = Recording(scene, Detections.from_rows(stored["rows"]), stored["transforms"])
        return recording, float(stored["seconds"][0])


def record_public_detections(scene: scenes.Scene, directory: Path) -> Recording:
    """The camera motion of a scene that has an MP4 file is taken from that."""
    if scene.name in scenes.RAW_SCENES:
        transforms = record_video(scene, directory)[0].transforms
        return Recording(scene, scene.read_detections(), transforms)
    path = directory / f"{scene.name}-motion.npy"
    if not path.exists():
        estimator = trackers.BoTSORTTracker().cmc
        frame_paths = sorted((scene.directory / "img1").glob("*.jpg"))
        np.save(path, [estimator.estimate(cv2.imread(str(frame))) for frame in frame_paths])
    return Recording(scene, scene.read_detections(), np.load(path))


def track_recording(recording: Recording, settings: Settings) -> Detections:
    """Replays BoT-SORT with the recorded camera motion, and interpolates across gaps."""
    tracker = trackers.BoTSORTTracker(frame_rate=recording.scene.read_frame_rate(), **settings)
    # The transform is passed in place of the image.
    tracker.cmc = SimpleNamespace(estimate=lambda transform, _: transform)
    tracks = Detections.concatenate(
        update_tracker(tracker, recording.detections.select_frame(number), number, transform)
        for number, transform in enumerate(recording.transforms, start=1)
    )
    filled = []
    for rows in group_indices(tracks.track):
        track = tracks[rows]
        frames = np.arange(track.frame[0], track.frame[-1] + 1)
        columns = [np.interp(frames, track.frame, column) for column in track.boxes.T]
        filled.append(Detections.from_columns(frames, np.transpose(columns), track=track.track[0]))
    return Detections.concatenate(filled)


def tune_settings(recordings: Sequence[Recording], steps: Sequence[Settings]) -> Settings:
    """Keeps each of `steps` that raises the mean IDF1 of the recordings that are not held out."""
    tuning = [x for x in recordings if x.scene.name not in scenes.MOT17_HELD_OUT]
    truths = [recording.scene.read_truth() for recording in tuning]
    best_settings: Settings = {}
    best_idf1 = 0.0
    for step in ({}, *steps):
        settings = {**best_settings, **step}
        tracks = [track_recording(recording, settings) for recording in tuning]
        idf1 = np.mean([scores.idf1 for scores in map(score_tracks, truths, tracks)])
        print(f"Mean IDF1 {100 * idf1:.1f} with {settings}", flush=True)
        if idf1 > best_idf1:
            best_settings = settings
            best_idf1 = idf1
    return best_settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_scene_arguments(parser)
    options = parser.parse_args()
    directory = options.out / "baseline"
    directory.mkdir(parents=True, exist_ok=True)

    def record_scenes(names: Sequence[str]) -> list[Recording]:
        return [record_public_detections(scenes.locate_scene(x, options), directory) for x in names]

    timed = [record_video(scenes.locate_scene(x, options), directory) for x in scenes.RAW_SCENES]
    settings = tune_settings([recording for recording, _ in timed], _YOLOX_STEPS)
    scenes.print_scores("MP4", [(x.scene, track_recording(x, settings), cpu) for x, cpu in timed])
    mot17 = record_scenes(scenes.MOT17)
    settings = tune_settings(mot17, _PUBLIC_STEPS)
    for title, recordings in ("MOT17", mot17), ("MOT15", record_scenes(scenes.MOT15)):
        scenes.print_scores(title, [(x.scene, track_recording(x, settings), 0) for x in recordings])


if __name__ == "__main__":
    main()
