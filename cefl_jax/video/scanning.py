"""Decodes footage once, to detect, crop and embed people, and to estimate camera motion."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from cefl_jax.video import boxes as box_ops
from cefl_jax.video.association.camera_motion import estimate_camera_motion
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import NO_TRACK, Detections
from cefl_jax.video.scan import Scan, estimate_walking_speed, list_chunk_paths
from reid_core import images, log
from reid_core.video import Footage, Frame

Embed = Callable[[Sequence[np.ndarray]], np.ndarray]
"""Maps `n` RGB crops to `(n, embedding_dim)` unit vectors."""

_SAMPLES_PER_CHUNK = 64  # Frames whose people are all cropped. An interruption loses at most these.
_THUMBNAIL_SIDE = 480  # Of the greyscale frames for camera motion and change detection, in pixels.
_MAX_CROP_SIDE = 384  # In pixels.
_JPEG_QUALITY = 92
_MAX_GREYSCALE_CHROMA = 1.5  # Mean difference between colour channels, in grey levels.
_MIN_SPEED_SAMPLES = 6
_RECENT_SPEED_SAMPLES = 200
_MAX_MATCH_DISTANCE = 1.5  # Between two samples of one person, in body heights.
_MIN_CONTINUATION_IOU = 0.3
_MOVING_CAMERA_TIMEOUT = 1.0  # Seconds without motion after which the camera counts as static.
_MIN_STATIC_TOLERANCE = 0.08  # The noise of optical flow, in thumbnail pixels.
_MAX_TOLERANCE_INTERVAL = 0.2  # Seconds after which the static tolerance stops growing.
_MIN_SPEED_CONFIDENCE = 0.7  # Of the highest confidence in the frame.
_TIME_TOLERANCE = 2e-3  # Containers round timestamps to a millisecond.
_LOG_INTERVAL = 60  # Seconds between progress lines.


class DetectionSource(Protocol):
    """Supplies the boxes of frames."""

    runs_detector: bool
    """Whether boxes are costly, so that only some frames are searched."""

    def start_chunk(self) -> None:
        """Resets any state, so that a resumed scan equals an uninterrupted one."""

    def has_frame(self, frame_number: int) -> bool:
        """Returns whether `detect_people` can supply this frame's boxes."""

    def detect_people(self, frame_number: int, get_pixels: Callable[[], np.ndarray]) -> Detections:
        """Returns a frame's boxes. `get_pixels` returns its RGB pixels."""


def scan_footage(
    footage: Footage, source: DetectionSource, embed: Embed, directory: Path, config: TrackerConfig
) -> Scan:
    """Scans all of `footage`, or resumes after the chunks that `directory` already holds.

    Args:
        footage: One camera's frames.
        source: Supplies the boxes.
        embed: Embeds the crops, as they decode from the stored JPEG files.
        directory: Receives the chunks, which include the crops.
        config: The keyframe and crop settings.

    Returns:
        All chunks, joined.
    """
    chunks = [Scan.read(path) for path in list_chunk_paths(directory)]
    frame_count = sum(len(chunk.seconds) for chunk in chunks)
    frames = footage.frames(max(frame_count, 1), allow_skipping=source.runs_detector)
    last_frame = None
    if chunks:
        log.info(f"{footage.name}: resuming from frame {frame_count:,}.")
        last_frame = next(frames)
    logged_at = time.monotonic()
    with log.open_progress_display(transient=False) as display:
        task = display.add_task("Detecting", total=footage.expected_frames, completed=frame_count)
        while True:
            scanner = _ChunkScanner(source, config, chunks, last_frame)
            for frame in scanner.consume_frames(frames):
                last_frame = frame
                display.update(task, completed=frame.number)
            if not scanner.frame_count:
                break
            chunk = scanner.build_scan(embed)
            chunk.write(directory / f"{len(chunks)}.safetensors", scanner.crops)
            chunks.append(chunk)
            frame_count += scanner.frame_count
            if time.monotonic() > logged_at + _LOG_INTERVAL:  # A log file shows no progress bar.
                logged_at = time.monotonic()
                log.info(f"{footage.name}: at frame {frame_count:,}.")
        display.update(task, completed=frame_count, total=frame_count)
    return Scan.concatenate(chunks)


class _FramePixels:
    """A frame whose conversions are made on first use, and once."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    @functools.cached_property
    def rgb(self) -> np.ndarray:
        return self.frame.rgb()

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        return self.frame.grey(_THUMBNAIL_SIDE)


@dataclasses.dataclass
class _Sample:
    """The people of a frame in which all were cropped."""

    seconds: float
    detections: Detections
    frame_count: int
    """The number of frames of the chunk up to and including this one."""


class _CameraMotionEstimator:
    """Estimates camera motion at every frame while the camera moves, and rarely otherwise."""

    def __init__(
        self, config: TrackerConfig, reference: _FramePixels | None, is_moving: bool
    ) -> None:
        self._config = config
        self._reference = reference
        self._moved_at = reference.frame.seconds if reference and is_moving else -np.inf

    def estimate_motion(
        self, pixels: _FramePixels, person_boxes: np.ndarray, is_required: bool
    ) -> np.ndarray:
        """Returns the `(k, 3)` motion of the frames since the previous estimate, if one is due."""
        reference = self._reference
        if reference is None:
            self._reference = pixels
            return np.empty((0, 3))
        seconds = pixels.frame.seconds
        elapsed = seconds - reference.frame.seconds
        is_due = is_required or seconds <= self._moved_at + _MOVING_CAMERA_TIMEOUT
        if not is_due or pixels.frame.is_skipped:
            return np.empty((0, 3))
        self._reference = pixels
        scale = pixels.thumbnail.shape[0] / pixels.frame.shape[0]
        tolerance = max(
            self._config.static_camera_speed * min(elapsed, _MAX_TOLERANCE_INTERVAL),
            _MIN_STATIC_TOLERANCE,
        )
        motion = estimate_camera_motion(
            reference.thumbnail, pixels.thumbnail, person_boxes * scale, tolerance
        )
        if motion.any():
            self._moved_at = seconds
        frame_count = pixels.frame.number - reference.frame.number
        return np.tile(motion / [scale, scale, 1] / frame_count, (frame_count, 1))


class _ChunkScanner:
    """Scans one chunk. Its initial state depends only on what earlier chunks stored."""

    def __init__(
        self,
        source: DetectionSource,
        config: TrackerConfig,
        earlier_chunks: Sequence[Scan],
        last_frame: Frame | None,
    ) -> None:
        self.crops: list[bytes] = []
        self._source = source
        self._config = config
        self._seconds: list[float] = []
        self._camera_motion: list[np.ndarray] = []
        self._is_keyframe: list[bool] = []
        self._tables: list[Detections] = []
        self._has_crop: list[bool] = []
        self._is_greyscale: list[bool] = []
        self._speeds: list[float] = []
        self._earlier_speeds: list[float] = []
        self._latest = Detections.concatenate([])
        self._sample: _Sample | None = None
        self._searched_thumbnail: np.ndarray | None = None
        self._is_still = False
        self._top_confidence = 0.0
        self._camera = _CameraMotionEstimator(config, None, is_moving=False)
        if last_frame is not None:
            previous = earlier_chunks[-1]
            self._earlier_speeds = previous.speeds.tolist()
            self._latest = previous.detections.select_frame(last_frame.number)
            self._sample = _Sample(last_frame.seconds, self._latest, 0)
            is_moving = bool(previous.camera_motion[-1].any())
            self._camera = _CameraMotionEstimator(config, _FramePixels(last_frame), is_moving)
        source.start_chunk()

    @property
    def frame_count(self) -> int:
        return len(self._seconds)

    def consume_frames(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Processes and yields frames, until the chunk is full or `frames` ends."""
        sample_count = 0
        due_seconds = self._compute_due_seconds()
        for frame in frames:
            is_due = frame.seconds >= due_seconds - _TIME_TOLERANCE and not frame.is_skipped
            is_keyframe = self._source.has_frame(frame.number) and (
                is_due or not self._source.runs_detector
            )
            is_sample = is_due and is_keyframe
            pixels = _FramePixels(frame)
            self._seconds.append(frame.seconds)
            self._is_keyframe.append(is_keyframe)
            self._camera_motion.append(np.zeros(3))
            motion = self._camera.estimate_motion(pixels, self._latest.boxes, is_required=is_sample)
            self._camera_motion[len(self._camera_motion) - len(motion) :] = motion
            if is_keyframe:
                self._process_keyframe(pixels, is_sample)
            if is_sample:
                self._record_sample(frame.seconds)
                due_seconds = self._compute_due_seconds()
                sample_count += 1
            yield frame
            if sample_count == _SAMPLES_PER_CHUNK:
                return

    def build_scan(self, embed: Embed) -> Scan:
        """Embeds the crops, and returns the chunk."""
        return Scan(
            seconds=np.array(self._seconds, float),
            camera_motion=np.array(self._camera_motion),
            is_keyframe=np.array(self._is_keyframe),
            detections=Detections.concatenate(self._tables),
            has_crop=np.array(self._has_crop, bool),
            embeddings=_embed_jpeg_files(embed, self.crops),
            is_greyscale=np.array(self._is_greyscale, bool),
            speeds=np.array(self._speeds, float),
        )

    def _compute_due_seconds(self) -> float:
        """Follows the people's speed, so that a wrong frame rate in the header does no harm."""
        config = self._config
        if self._sample is None:
            return 0.0
        speeds = (self._earlier_speeds + self._speeds)[-_RECENT_SPEED_SAMPLES:]
        if self._is_still or not (self._latest.confidence >= config.presence_confidence).any():
            return self._sample.seconds + config.idle_keyframe_interval
        if len(speeds) < _MIN_SPEED_SAMPLES:
            interval = config.initial_keyframe_interval
        else:
            interval = config.keyframe_step / max(estimate_walking_speed(np.array(speeds)), 1e-3)
        return self._sample.seconds + min(interval, config.max_keyframe_interval)

    def _process_keyframe(self, pixels: _FramePixels, is_sample: bool) -> None:
        number = pixels.frame.number
        self._is_still = self._source.runs_detector and not self._detect_change(pixels.thumbnail)
        if self._is_still:
            detections = dataclasses.replace(self._latest, frame=np.full(len(self._latest), number))
            crop_mask = np.zeros(len(detections), bool)
        else:
            detections = self._source.detect_people(number, lambda: pixels.rgb)
            if (detections.track == NO_TRACK).all():
                retained = box_ops.suppress_duplicates(
                    detections.boxes, detections.confidence, self._config.duplicate_iou
                )
                detections = detections[retained]
            crop_mask = self._select_crops(detections, is_sample)
        if crop_mask.any():
            crops = [box_ops.crop_box(pixels.rgb, box) for box in detections.boxes[crop_mask]]
            self.crops += map(_encode_jpeg, crops)
            self._is_greyscale += [_is_greyscale(pixels.rgb)] * len(crops)
        self._has_crop += crop_mask.tolist()
        self._tables.append(detections)
        self._latest = detections

    def _detect_change(self, thumbnail: np.ndarray) -> bool:
        """Compares with the last frame that was searched, so that a slow change accumulates."""
        if self._searched_thumbnail is not None:
            differences = cv2.blur(cv2.absdiff(thumbnail, self._searched_thumbnail), (3, 3))
            changed_count = np.count_nonzero(differences > self._config.change_contrast)
            if changed_count < self._config.min_changed_pixels:
                return False
        self._searched_thumbnail = thumbnail
        return True

    def _select_crops(self, detections: Detections, is_sample: bool) -> np.ndarray:
        """Between samples only new arrivals are cropped, so that the briefest track has a crop."""
        if (detections.track != NO_TRACK).any():
            return is_sample | ~np.isin(detections.track, self._latest.track)
        self._top_confidence = detections.confidence.max(initial=self._top_confidence)
        crop_mask = detections.confidence >= self._config.min_crop_confidence * self._top_confidence
        if is_sample:
            return np.asarray(crop_mask)
        iou = box_ops.compute_iou(detections.boxes[:, None], self._latest.boxes)
        return np.asarray(crop_mask & (iou.max(1, initial=0) < _MIN_CONTINUATION_IOU))

    def _record_sample(self, seconds: float) -> None:
        if (previous := self._sample) is not None and not self._is_still:
            shift = np.sum(self._camera_motion[previous.frame_count :], axis=0)[:2]
            steps = _measure_steps(previous.detections, self._latest, shift)
            self._speeds += (steps / (seconds - previous.seconds)).tolist()
        self._sample = _Sample(seconds, self._latest, self.frame_count)


def _measure_steps(before: Detections, after: Detections, camera_shift: np.ndarray) -> np.ndarray:
    """Returns the distances between mutually nearest confident boxes, in body heights."""
    if not len(before) or not len(after):
        return np.empty(0)
    old, new = (
        table.boxes[table.confidence >= _MIN_SPEED_CONFIDENCE * table.confidence.max()]
        for table in (before, after)
    )
    offsets = box_ops.compute_centres(new) - box_ops.compute_centres(old)[:, None] - camera_shift
    steps = np.hypot(offsets[..., 0], offsets[..., 1]) / old[:, 3:]
    costs = steps + 2 * np.abs(np.log(new[:, 3] / old[:, 3:]))
    rows = np.arange(len(old))
    nearest = costs.argmin(1)
    is_match = (costs.argmin(0)[nearest] == rows) & (costs[rows, nearest] < _MAX_MATCH_DISTANCE)
    return np.asarray(steps[rows, nearest][is_match])


def _is_greyscale(rgb: np.ndarray) -> bool:
    sample = rgb[::16, ::16].astype(np.int16)
    return bool(np.abs(np.diff(sample, axis=-1)).mean() < _MAX_GREYSCALE_CHROMA)


def _encode_jpeg(crop: np.ndarray) -> bytes:
    if (scale := _MAX_CROP_SIDE / max(crop.shape[:2])) < 1:
        size = [max(1, round(side * scale)) for side in crop.shape[1::-1]]
        crop = cv2.resize(crop, size, interpolation=cv2.INTER_AREA)
    bgr = cv2.cvtColor(crop, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def _embed_jpeg_files(embed: Embed, files: Sequence[bytes]) -> np.ndarray:
    with log.suppress_progress():
        return embed([np.asarray(images.decode_image(file)) for file in files]).astype(np.float16)
