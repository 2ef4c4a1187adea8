"""Fits the tracker's link model and track model, and writes `association/weights.json`.

    python -m benchmarks.video.fit_association --mot17 DIR --mot15 DIR --sort DIR --out DIR

The data are MOT17-02, 04, 05 and 10 and four MOT15 scenes (CC BY-NC-SA 3.0), with their public
detections and with YOLOX-nano's. MOT17-09 and 13 are never read. `--cross-validate` writes nothing,
and scores each scene with models that were fitted without it.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cefl_jax
from benchmarks.video import fitting, scenes
from benchmarks.video.fitting import Batch
from cefl_jax.video import association
from cefl_jax.video.association.hierarchy import associate_observations
from cefl_jax.video.association.link_features import Features
from cefl_jax.video.association.models import FORMAT_VERSION, AssociationModels, Perceptron
from cefl_jax.video.association.observations import Observations
from cefl_jax.video.association.tracker import track_scan
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.metrics import GroundTruth, score_tracks
from cefl_jax.video.scan import Scan, list_chunk_paths
from cefl_jax.video.scanning import scan_footage
from cefl_jax.video.sources import DetectorSource, MotFileSource, load_detector_source
from cefl_jax.weights.model_loading import get_default_model_name
from reid_core.video import Footage

CONFIG = TrackerConfig()
FOLDS = (
    ("MOT17-02",),
    ("MOT17-10", "KITTI-17", "TUD-Campus"),
    ("MOT17-05", "TUD-Stadtmitte"),
    ("MOT17-04", "PETS09-S2L1"),
)
_ENSEMBLE_SIZE = 5
_TERMS = "Fitted on MOTChallenge's MOT15 and MOT17 training scenes (CC BY-NC-SA 3.0)."


class Recording(NamedTuple):
    """One scan to fit on.

    Attributes:
        scene: The scene's name.
        detector_size: YOLOX-nano's input size, or 0 for the public detections.
        sample_step: The number of frames between those whose people are all embedded.
        keyframe_step: The scan's keyframes are subsampled by this for the plain copy.
        augmented_steps: The same, for each augmented copy.
    """

    scene: str
    detector_size: int
    sample_step: int
    keyframe_step: int
    augmented_steps: tuple[int, ...] = ()


RECORDINGS = (
    Recording("MOT17-02", 0, 6, 2, (6, 6)),
    Recording("MOT17-04", 0, 12, 4, (12, 12)),
    Recording("MOT17-05", 0, 2, 1, (2, 2, 4, 4)),
    Recording("MOT17-10", 0, 6, 2, (6, 6, 12, 12)),
    Recording("PETS09-S2L1", 0, 2, 1, (2, 2, 4, 4, 12, 36)),
    Recording("KITTI-17", 0, 2, 1, (2, 2)),
    Recording("TUD-Stadtmitte", 0, 5, 1, (5, 5)),
    Recording("TUD-Campus", 0, 5, 1),
    Recording("MOT17-02", 1280, 3, 2, (3, 3)),
    Recording("MOT17-04", 960, 12, 1),
    Recording("MOT17-05", 416, 2, 1, (2, 2)),
    Recording("MOT17-10", 1280, 3, 2, (2, 2, 3, 3)),
    Recording("PETS09-S2L1", 768, 2, 1, (1, 1)),
    Recording("KITTI-17", 768, 2, 1),
    Recording("TUD-Stadtmitte", 416, 4, 1),
    Recording("TUD-Campus", 416, 2, 1),
)


class LabelledScan(NamedTuple):
    """A scan whose detections have their true IDs as `track`."""

    recording: Recording
    scan: Scan
    image_size: tuple[int, int]
    truth: GroundTruth


class TrainingSet(NamedTuple):
    """Batches by scene."""

    links: dict[str, list[Batch]]
    tracks: dict[str, list[Batch]]


def load_scan(recording: Recording, options: argparse.Namespace) -> LabelledScan:
    """Scans a scene at fixed intervals, unless `options.out` holds that scan."""
    scene = scenes.locate_scene(recording.scene, options)
    is_video = recording.detector_size and scene.name in scenes.RAW_SCENES
    footage = Footage(scene.encode_video() if is_video else scene.directory)
    directory = options.out / "scans" / f"{scene.name}-{recording.detector_size}"
    chunks = [Scan.read(path) for path in list_chunk_paths(directory)]
    if sum(len(chunk.seconds) for chunk in chunks) < footage.expected_frames:
        interval = next(footage.frames(1 + recording.sample_step)).seconds
        config = TrackerConfig(
            detector_size=recording.detector_size or None,
            keyframe_step=100.0,
            initial_keyframe_interval=interval,
            max_keyframe_interval=interval,
            idle_keyframe_interval=interval,
            min_crop_confidence=0.2,
            min_changed_pixels=0,
        )
        source: DetectorSource | MotFileSource = MotFileSource(
            scene.read_detections(), footage.frame_shape
        )
        if recording.detector_size:
            source = load_detector_source("", config)
        embedder = cefl_jax.load(options.model or get_default_model_name())
        chunks = [scan_footage(footage, source, embedder.embed, directory, config)]
    scan = Scan.concatenate(chunks)
    truth = scene.read_truth()
    identities = fitting.label_detections(scan.detections, truth)
    labelled = dataclasses.replace(scan.detections, track=identities)
    return LabelledScan(
        recording, dataclasses.replace(scan, detections=labelled), footage.frame_shape, truth
    )


def score_links_by_hand(features: Features) -> np.ndarray:
    """Returns rough log odds, from which the first training set is collected."""
    motion = -5 * features["mahalanobis"] - 0.4 * features["uncertainty"]
    gap = -np.minimum(2.5 * features["missed_keyframes"], 5) - 3 * features["is_overlapping"]
    return 3.5 + motion + gap + 10 * features["weighted_similarity"]


def collect_batches(
    scans: Sequence[LabelledScan], predict: Callable[[Features], np.ndarray], augment: bool
) -> TrainingSet:
    """Runs association with `predict`, and labels the links and tracks that it meets."""
    rng = np.random.default_rng(0)
    batches = TrainingSet({}, {})
    for recording, scan, image_size, truth in scans:
        link_batches = batches.links.setdefault(recording.scene, [])
        track_steps = {recording.keyframe_step, *(recording.augmented_steps if augment else ())}
        for step in sorted(track_steps):
            plain = fitting.subsample_keyframes(scan, step)
            observations = Observations.from_scan(plain, image_size, CONFIG)
            labels = _record_links(observations, predict, link_batches)
            track_batch = fitting.label_tracks(observations, labels, truth, CONFIG)
            batches.tracks.setdefault(recording.scene, []).append(track_batch)
        for step in recording.augmented_steps if augment else ():
            subsampled = fitting.subsample_keyframes(scan, step)
            augmented = fitting.augment_scan(subsampled, image_size, rng)
            _record_links(Observations.from_scan(*augmented, CONFIG), predict, link_batches)
    return batches


def _record_links(
    observations: Observations, predict: Callable[[Features], np.ndarray], batches: list[Batch]
) -> np.ndarray:
    def score_links(features, links, labels):
        batch = fitting.label_links(observations, labels, features, links)
        if len(batch.targets) > 3:
            batches.append(batch)
        return predict(features)

    return associate_observations(observations, score_links, CONFIG)


def fit_models(
    batches: TrainingSet, excluded_scenes: Sequence[str] = (), ensemble_size: int = _ENSEMBLE_SIZE
) -> AssociationModels:
    def fit_ensemble(batches_by_scene: Mapping[str, list[Batch]], **settings) -> Perceptron:
        selected = [
            batch
            for scene, scene_batches in batches_by_scene.items()
            if scene not in excluded_scenes
            for batch in scene_batches
        ]
        members = [
            fitting.fit_perceptron(selected, seed=seed, **settings) for seed in range(ensemble_size)
        ]
        return fitting.average_perceptrons(members)

    return AssociationModels(
        link=fit_ensemble(batches.links, hidden_size=12, step_count=5000, weight_decay=0.2),
        track=fit_ensemble(batches.tracks, hidden_size=4, step_count=2000, weight_decay=0.2),
    )


def print_cross_validation(scans: Sequence[LabelledScan], batches: TrainingSet) -> None:
    print("| Scene | Detections | IDF1 | HOTA |")
    for fold in FOLDS:
        models = fit_models(batches, fold, ensemble_size=2)
        for recording, scan, image_size, truth in scans:
            if recording.scene in fold:
                scores = score_tracks(truth, track_scan(scan, image_size, CONFIG, models).tracks)
                source = "YOLOX" if recording.detector_size else "public"
                print(
                    f"| {recording.scene} | {source} | {100 * scores.idf1:.1f} "
                    f"| {100 * scores.hota:.1f} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scenes.add_scene_arguments(parser)
    parser.add_argument("--cross-validate", action="store_true")
    options = parser.parse_args()
    scans = [load_scan(recording, options) for recording in RECORDINGS]
    # The links that a model meets depend on its earlier decisions, so they are collected twice.
    first_batches = collect_batches(scans, score_links_by_hand, augment=False)
    first_model = fit_models(first_batches, ensemble_size=1).link
    batches = collect_batches(scans, first_model.predict_log_odds, augment=True)
    if options.cross_validate:
        print_cross_validation(scans, batches)
        return
    models = {name: model.to_json() for name, model in fit_models(batches)._asdict().items()}
    content = {"format": FORMAT_VERSION, "terms": _TERMS, **models}
    Path(association.__file__).with_name("weights.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    main()
