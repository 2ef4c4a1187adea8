"""One camera's part of `cefl track`: from its footage to its tracks and their crops."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data import loading
from cefl_jax.data.discovery.crop_sources import Source, Sources, to_source_list
from cefl_jax.data.records import CropLocation, Record
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.video import mot_format
from cefl_jax.video.association.timeline import estimate_time_scale
from cefl_jax.video.association.tracker import TrackingResult, track_scan
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import Detections, group_indices
from cefl_jax.video.outputs import crop_selection
from cefl_jax.video.scan import Scan
from cefl_jax.video.sources import MotFileSource
from reid_core import files
from reid_core.errors import require
from reid_core.people_table import get_camera_key
from reid_core.text import format_count
from reid_core.video import Footage, FootageSources, open_footage


class Camera(NamedTuple):
    """One camera's footage, and the user's own boxes for it, if any."""

    footage: Footage
    file_source: MotFileSource | None

    def describe_inputs(self) -> dict[str, object]:
        """Returns the digests of what must not change before a run is resumed."""
        source = self.file_source
        checksum = source and loading.compute_checksum(source.detections.to_rows().tobytes())
        return {"footage": self.footage.identity(), "detections": checksum}


class CameraTracks(NamedTuple):
    """One camera's results.

    Attributes:
        tracks: Its rows of `people.csv`, without people.
        crops: Its `m` stored crops.
        embeddings: `(m, embedding_dim)`, of those crops.
        frame_count: The number of frames that were decoded.
        rejected_count: The number of tracks under `TrackerConfig.min_confidence`.
        remarks: Sentences about problems with the input.
    """

    tracks: list[Track]
    crops: list[Record]
    embeddings: np.ndarray
    frame_count: int
    rejected_count: int
    remarks: list[str]


def open_cameras(
    videos: FootageSources, detections: Sources, fps: float | None, classes: Sequence[str | int]
) -> list[Camera]:
    """Opens the footage and reads the detections files, so that bad input fails before any work."""
    footages = open_footage(videos, fps)
    _check_camera_names(footages)
    paths = to_source_list(detections)
    require(paths or not classes, "classes selects rows of detections files, and none was given.")
    require(
        len(paths) in (0, len(footages)),
        f"There are {format_count(len(footages), 'camera')} and "
        f"{format_count(len(paths), 'file')} of detections. "
        "Give one for each camera, in the same order.",
    )
    return [
        Camera(footage, _load_mot_detections(path, footage, classes) if path else None)
        for footage, path in itertools.zip_longest(footages, paths)
    ]


def associate_detections(camera: Camera, scan: Scan, config: TrackerConfig) -> TrackingResult:
    """Returns the camera's tracks. Given tracks keep their IDs and boxes, and none is rejected."""
    if not (camera.file_source and camera.file_source.has_tracks):
        return track_scan(scan, camera.footage.frame_shape, config)
    tracks = scan.detections
    confidences = {
        int(tracks.track[rows[0]]): float(tracks.confidence[rows].mean())
        for rows in group_indices(tracks.track)
    }
    return TrackingResult(tracks, tracks.track, confidences, rejected_count=0)


def store_crops(
    camera: Camera,
    scan: Scan,
    tracking: TrackingResult,
    scan_directory: Path,
    result: ResultDirectory,
) -> tuple[list[Record], np.ndarray]:
    """Writes each track's best crops, and returns their records and `(m, d)` embeddings."""
    name = camera.footage.name
    detections = dataclasses.replace(scan.detections, track=tracking.detection_tracks)
    rows = crop_selection.select_crops(detections, scan.has_crop, camera.footage.frame_shape)
    selected = detections[rows]
    records = []
    for frame, track, box in zip(
        selected.frame.tolist(), selected.track.tolist(), selected.boxes.tolist(), strict=True
    ):
        location = CropLocation(frame, float(scan.seconds[frame - 1]), *box)
        path = result.get_crop_path(name, track, frame)
        records.append(Record(str(path), name, "", str(track), location))
    # An interrupted run of an earlier release may have numbered its tracks differently.
    for stale_path in (result.path / "crops" / name).glob("*/*.jpg"):
        if stale_path.stem.isdigit() and stale_path.parent.name.isdigit():
            stale_path.unlink()
    crop_indices = np.cumsum(scan.has_crop)[rows] - 1
    paths = [Path(record.path) for record in records]
    crop_selection.write_crops(scan_directory, dict(zip(crop_indices.tolist(), paths, strict=True)))
    return records, scan.embeddings[crop_indices].astype(np.float32)


def summarise_tracks(
    camera_name: str, tracking: TrackingResult, seconds: np.ndarray
) -> list[Track]:
    """Returns a row of `people.csv` for each track. `seconds` has every frame's timestamp."""
    tracks = tracking.tracks
    summaries = []
    for rows in group_indices(tracks.track):
        track = int(tracks.track[rows[0]])
        first_frame, last_frame = tracks.frame[rows[[0, -1]]].tolist()
        summaries.append(
            Track(
                camera_name,
                str(track),
                first_frame,
                last_frame,
                start_seconds=float(seconds[first_frame - 1]),
                end_seconds=float(seconds[last_frame - 1]),
                confidence=tracking.confidences[track],
            )
        )
    return summaries


def list_remarks(
    camera: Camera, scan: Scan, tracking: TrackingResult, config: TrackerConfig
) -> list[str]:
    """Returns a sentence for each sign that the footage or the detections are not as intended."""
    name = camera.footage.name
    remarks = list(camera.footage.problems)
    if (time_scale := estimate_time_scale(scan, config)) > 1:
        remarks.append(
            f"In {name}, people move {time_scale:.1f} times as fast as walkers. If the frame rate "
            "is wrong, so are the times: pass --fps."
        )
    if camera.file_source is None:
        return remarks
    detections = camera.file_source.detections
    if not len(detections):
        remarks.append(f"{name}: its file of detections holds no boxes.")
    elif len(scan.detections) and not len(tracking.tracks):
        remarks.append(f"{name}: no track reached --min-confidence {config.min_confidence:g}.")
    if late_count := np.sum(detections.frame > len(scan.seconds)):
        remarks.append(f"{name}: boxes after its last frame were ignored: {late_count:,}.")
    return remarks


def _load_mot_detections(
    path: Source, footage: Footage, classes: Sequence[str | int]
) -> MotFileSource:
    rows = mot_format.read_detections(files.make_absolute(path), footage, classes)
    return MotFileSource(Detections.from_rows(rows), footage.frame_shape)


def _check_camera_names(footages: Sequence[Footage]) -> None:
    footage_by_key: dict[str, Footage] = {}
    for footage in footages:
        name = footage.name
        require(
            name.isprintable() and name == name.strip() and name[:1] not in ("", "."),
            f"{footage.path}: a camera is named after its file, and {name!r} is not a valid "
            "camera name. Rename the file.",
        )
        first = footage_by_key.setdefault(get_camera_key(name), footage)
        require(
            first is footage,
            f"{first.path} and {footage.path} would both be the camera {name}.",
            "If one camera recorded both, pass a directory that holds them. If not, rename one.",
        )
