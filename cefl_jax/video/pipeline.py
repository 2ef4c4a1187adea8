"""`cefl track`: decode, detect, associate, crop, link and write."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cefl_jax.data.discovery.crop_sources import Source, Sources, to_source_list
from cefl_jax.data.records import JUNK, Crops
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.embedder import Embedder
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.results.camera_info import CameraInfo, write_camera_info
from cefl_jax.results.known_people import read_known_people
from cefl_jax.results.writer import regenerate_report
from cefl_jax.video import camera_tracking, ignored_regions, mot_format, path_checks
from cefl_jax.video.camera_tracking import Camera, CameraTracks
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.crop_linking import link_and_write, read_link_options
from cefl_jax.video.outputs.rendering import render_tracks
from cefl_jax.video.outputs.silhouettes import write_walks
from cefl_jax.video.scanning import DetectionSource, scan_footage
from cefl_jax.video.sources import DetectorArgument, describe_detector, load_detector_source
from cefl_jax.weights.model_loading import get_default_model_name, read_model
from reid_core import files, log
from reid_core.errors import require
from reid_core.people_table import get_camera_key
from reid_core.text import format_count
from reid_core.video import Footage, FootageSources
from reid_core.workdir import Workdir

if TYPE_CHECKING:
    from cefl_jax.results.zone_file import CameraZones


def track(
    videos: FootageSources,
    out: Source,
    model: Source = "",
    *,
    fps: float | None = None,
    detections: Sources = (),
    classes: Sequence[str | int] = (),
    detector: DetectorArgument = "",
    config: TrackerConfig | None = None,
    clock_offsets: Mapping[str, float] | None = None,
    calibration: Source = "",
    known: Sources = (),
    minutes: float = 0.0,
    zones: Source = "",
    render: bool = False,
    silhouettes: bool = False,
    cache: ExecutableCache | None = None,
) -> dict[str, Any]:
    """Detects and tracks the people in footage, and links their tracks across cameras.

    It writes `people.csv`, `report.html`, `tracks/CAMERA.txt` and the crops. After an interruption
    the same call resumes. On a finished directory it regenerates the report, videos and walks.

    Args:
        videos: One for each camera: a video, a directory of videos or of frames, or an array.
        out: The result directory.
        model: The re-identification model. By default, OSNet trained on MSMT17.
        fps: The true frame rate, where the files' own is wrong or missing.
        detections: A MOTChallenge text file for each camera, in place of a detector. Tracks in it
            are kept.
        classes: The class values in those files that are people.
        detector: An `.onnx` file, a DETR's directory or Hub name, or a function from an RGB frame
            to `(n, 5)` rows of x, y, width, height and confidence. By default, YOLOX-nano.
        config: The tracker's settings, such as `min_confidence` and `detector_size`.
        clock_offsets: Seconds to add to a camera's times, by camera name, where they are known.
        calibration: The `calibration.json` of an earlier run on the same cameras.
        known: Earlier result directories. Their people keep their names and IDs if they return.
        minutes: The time for adapting the model to the tracks before they are linked.
        zones: A zones file. Its ignored regions are applied, and `count_zones` is run with it.
        render: Whether to write `videos/`, with each person's box and global ID.
        silhouettes: Whether to write `walks/`, which `topo-gait` reads.
        cache: The command line's cache of compiled networks.

    Returns:
        The contents of `metrics.json`, which include the counts of `people`, `tracks` and
        `rejected_tracks`.
    """
    config = config or TrackerConfig()
    require(0 <= minutes < math.inf, f"minutes must be finite and >= 0, got {minutes!r}.")
    cameras = camera_tracking.open_cameras(videos, detections, fps, classes)
    _check_options(cameras, bool(to_source_list(detections)), detector, config)
    names = [camera.footage.name for camera in cameras]
    link_options = read_link_options(clock_offsets, calibration, names)
    zones_by_camera = ignored_regions.read_camera_zones(zones, cameras)
    settings = {
        "task": "track",
        "fps": fps,
        "minutes": minutes,
        "detector": describe_detector(detector),
        "tracker": str(config.get_overrides()),
        **ignored_regions.describe_ignored_regions(zones_by_camera),
    }
    workdir = Workdir(out, settings | link_options.describe())
    result = ResultDirectory(out)
    result.check_work_directory()
    known_people = read_known_people(known, result)
    if render:
        path_checks.check_render_paths(result, cameras)
    if zones:
        from cefl_jax.results import data_frames, zone_counts  # pandas is slow to import.

        zone_counts.check_default_output(out)
    model = model or get_default_model_name()
    network = read_model(model, cache=cache)
    sources = (
        [] if result.has_tables() else _load_sources(cameras, detector, config, zones_by_camera)
    )
    inputs = {
        "model": network.fingerprint(),
        "cameras": names,
        "files": {camera.footage.name: camera.describe_inputs() for camera in cameras},
    }
    with workdir.acquire_lock(inputs):
        paths = {footage.name: str(footage.path) for footage, *_ in cameras if footage.path}
        workdir.set_metadata("footage", paths)  # For playback in `cefl review`.
        if result.has_tables():
            log.info(f"{result.path} is finished, so its outputs are regenerated from its table.")
            metrics = regenerate_report(result)
        else:
            result.check_table_paths()
            path_checks.check_camera_outputs(workdir, cameras)
            embedder = Embedder(network, cache=cache)
            tracked = [
                _track_camera(camera, source, embedder, workdir, config)
                for camera, source in zip(cameras, sources, strict=True)
            ]
            metrics = link_and_write(
                workdir,
                Crops.of(crop for camera in tracked for crop in camera.crops),
                [row for camera in tracked for row in camera.tracks],
                model,
                network,
                minutes=minutes,
                embeddings=np.concatenate([camera.embeddings for camera in tracked]),
                options=link_options,
                known=known_people,
                cache=cache,
                start_times={camera.footage.name: camera.footage.start_time for camera in cameras},
                metrics={
                    "frames": sum(camera.frame_count for camera in tracked),
                    "rejected_tracks": sum(camera.rejected_count for camera in tracked),
                    "min_confidence": config.min_confidence,
                    "remarks": [remark for camera in tracked for remark in camera.remarks],
                },
            )
        for camera in cameras if render or silhouettes else ():
            _write_videos_and_walks(camera.footage, result, render, silhouettes)
    if zones:
        zone_counts.write_zone_counts(out, data_frames.load_results(out), zones_by_camera)
    return metrics


def _track_camera(
    camera: Camera,
    source: DetectionSource,
    embedder: Embedder,
    workdir: Workdir,
    config: TrackerConfig,
) -> CameraTracks:
    """Decodes, detects, associates and crops, and writes the camera's boxes."""
    footage = camera.footage
    result = ResultDirectory(workdir.path)
    log.info(f"{footage.name}: about {format_count(footage.expected_frames, 'frame')}.")
    scan_directory = result.work_directory / "chunks" / footage.name
    scan = scan_footage(footage, source, embedder.embed, scan_directory, config)
    tracking = camera_tracking.associate_detections(camera, scan, config)
    path_checks.reserve_camera_outputs(workdir, camera)
    crops, embeddings = camera_tracking.store_crops(camera, scan, tracking, scan_directory, result)
    mot_format.write_mot_file(result.get_boxes_path(footage.name), tracking.tracks.to_rows())
    height, width = footage.frame_shape
    info = CameraInfo(width, height, scan.seconds, footage.start_time)
    write_camera_info(result, footage.name, info)
    tracks = camera_tracking.summarise_tracks(footage.name, tracking, scan.seconds)
    log.info(f"{footage.name}: {format_count(len(tracks), 'track')}.")
    remarks = camera_tracking.list_remarks(camera, scan, tracking, config)
    for remark in remarks:
        log.warn(remark)
    frame_count = len(scan.seconds)
    return CameraTracks(tracks, crops, embeddings, frame_count, tracking.rejected_count, remarks)


def _check_options(
    cameras: Sequence[Camera], has_files: bool, detector: DetectorArgument, config: TrackerConfig
) -> None:
    """Rejects options that would have no effect."""
    require(not (has_files and detector), "Give detections or a detector, not both.")
    require(
        not (has_files and config.detector_size),
        "detector_size has no effect with detections, because no detector runs.",
    )
    for footage, source in cameras:
        require(
            not (source and source.has_tracks and "min_confidence" in config.get_overrides()),
            f"min_confidence has no effect on {footage.name}, whose given tracks are all kept.",
        )


def _load_sources(
    cameras: Sequence[Camera],
    detector: DetectorArgument,
    config: TrackerConfig,
    zones_by_camera: Mapping[str, "CameraZones"],
) -> list[DetectionSource]:
    """Returns each camera's file or the shared detector, without the ignored regions."""
    load_detector = functools.cache(lambda: load_detector_source(detector, config))
    return [
        ignored_regions.mask_source(source or load_detector(), zones_by_camera.get(footage.name))
        for footage, source in cameras
    ]


def _write_videos_and_walks(
    footage: Footage, result: ResultDirectory, render: bool, silhouettes: bool
) -> None:
    """Reads the result directory as it now is, so that corrections and deletions apply."""
    name = footage.name
    if result.read_tombstones().contains("camera", get_camera_key(name)):
        log.warn(f"{name} shows someone who was forgotten, so no video or walk is made from it.")
        return
    rows = result.read_boxes(name)
    person_by_track = {
        int(row.track): row.person
        for row in result.read_tracks()
        if row.camera == name and row.person != JUNK
    }
    if silhouettes:
        walk_count = write_walks(footage, rows, person_by_track, result.walks_directory)
        log.info(f"{name}: {format_count(walk_count, 'walk')}.")
    if render:
        files.check_replaceable(result.get_video_path(name), result.has_rendered_video(name))
        labels = {track_id: person or "?" for track_id, person in person_by_track.items()}
        render_tracks(footage, rows, labels, result.get_video_path(name))
