"""Extracts silhouette sequences from tracks, in the layout that `topo-gait` reads."""

import io
import math
import os
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import topo_gait
from cefl_jax.data.walk_ledger import WalkLedger
from cefl_jax.video.association.camera_motion import rasterise_boxes
from cefl_jax.video.frame_iteration import estimate_frame_rate, iter_frames_with_boxes
from cefl_jax.video.mot_format import BOX, FRAME, TRACK
from cefl_jax.video.outputs.background_model import (
    BackgroundBuffer,
    BackgroundSample,
    match_illumination,
)
from cefl_jax.video.outputs.gait_segments import find_gait_segments
from reid_core import files, log
from reid_core.video import Footage
from reid_core.video.background import estimate_background, make_background_subtractor

_MAX_FRAME_SIDE = 1920  # Pixels. A larger frame is downscaled.
_MAX_BODY_HEIGHT = 192  # Pixels. A taller person is downscaled.
_SAMPLE_INTERVAL_SECONDS = 0.5  # Between background samples.
_CONTEXT_SECONDS = 3  # Of background samples before and after a segment.
_BOX_MARGINS = 0.15, 0.06  # Horizontal and vertical, in box heights. Boxes cut off hands and feet.
_UNSAFE_CHARACTER = re.compile(r'^[._@ ]|[. ]$|[\x00-\x1f%/\\:*?"<>|]')


def write_walks(
    footage: Footage, rows: np.ndarray, labels: Mapping[int, str], directory: str | os.PathLike[str]
) -> int:
    """Writes the silhouettes of each straight, unoccluded walk in front of a fixed camera.

    A walk is stored as `LABEL/CAMERA_track7_frame120.zip`, so `topo-gait enrol` accepts the
    directory. This camera's earlier walks are replaced. No other file is overwritten or deleted.

    Args:
        footage: The camera's footage.
        rows: `(n, 7)` MOT rows sorted by frame.
        labels: Each track's person. Tracks without a label are skipped.
        directory: The output directory.

    Returns:
        The number of walks written.
    """
    fps = estimate_frame_rate(footage)
    camera = escape_file_name(footage.name)
    segments = [
        x for x in find_gait_segments(rows, footage.frame_shape, fps) if labels.get(x[0, TRACK])
    ]
    ledger = WalkLedger(Path(directory))

    def get_walk_path(track: int, first_frame: int) -> Path:
        file_name = f"{camera}_track{track}_frame{first_frame}.zip"
        return Path(directory, escape_file_name(labels[track]), file_name)

    for segment in segments:
        path = get_walk_path(int(segment[0, TRACK]), int(segment[0, FRAME]))
        files.check_replaceable(path, ledger.contains_file(path))
    written_paths = set()
    moving_count = 0
    for walk, samples in _collect_walks(footage, rows, segments, fps):
        if not samples:
            moving_count += 1
        elif _is_enrollable(masks := walk.compute_masks(samples)):
            path = get_walk_path(walk.track, walk.first_frame)
            files.make_private_directory(directory)
            files.make_private_directory(path.parent)
            content = _encode_mask_archive(masks)
            ledger.record_content(content)
            files.write_bytes(path, content)
            written_paths.add(path)
    _remove_stale_walks(Path(directory), camera, ledger, written_paths)
    if moving_count:
        log.warn(f"{footage.name}: the camera moves, so {moving_count} segments give no walk.")
    if rejected_count := len(segments) - moving_count - len(written_paths):
        log.warn(
            f"{footage.name}: background subtraction found no usable silhouettes in "
            f"{rejected_count} segments."
        )
    return len(written_paths)


def escape_file_name(label: str) -> str:
    """Percent-encodes the characters that are unsafe in a file name."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", label)


class _WalkPatches:
    """The image patches around one walker, on a pixel grid that is fixed to the background."""

    def __init__(self, segment: np.ndarray, size: tuple[int, int]) -> None:
        self.track = int(segment[0, TRACK])
        self.first_frame = int(segment[0, FRAME])
        self.last_frame = int(segment[-1, FRAME])
        xywh = segment[:, BOX]
        frame_scale = min(1, _MAX_FRAME_SIDE / max(size))
        self._downscale_factor = math.ceil(np.median(xywh[:, 3]) * frame_scale / _MAX_BODY_HEIGHT)
        self._scale = frame_scale / self._downscale_factor
        self._boxes = xywh * self._scale
        padded = _add_margins(xywh) * self._scale
        corners = np.c_[padded[:, :2], padded[:, :2] + padded[:, 2:]]
        # Windows and bounds are left, top, right and bottom.
        self._windows = corners.clip(0, np.tile(size[::-1], 2) * self._scale).astype(int)
        self._bounds = np.r_[self._windows[:, :2].min(0), self._windows[:, 2:].max(0)]
        self._patches: list[np.ndarray] = []

    def add_frame(self, pixels: np.ndarray) -> None:
        """Stores the walker's patch from the segment's next frame."""
        self._patches.append(self._crop_window(pixels, self._windows[len(self._patches)]))

    def compute_masks(self, samples: list[BackgroundSample]) -> np.ndarray:
        """Returns `(t, h, w)` masks of one fixed region, which preserves the walking direction."""
        background = self._estimate_background(samples)
        masks = np.zeros((len(self._patches), *background.shape[:2]), np.uint8)
        for mask, patch, window, box in zip(
            masks, self._patches, self._windows, self._boxes, strict=True
        ):
            left, top, right, bottom = window - np.tile(self._bounds[:2], 2)
            background_patch = np.ascontiguousarray(background[top:bottom, left:right])
            background_mask = ~rasterise_boxes(patch.shape, box[None] - [*window[:2], 0, 0])
            matched = match_illumination(patch, background_patch, background_mask)
            mask[top:bottom, left:right] = make_background_subtractor(background_patch)(matched)
        return masks

    def _estimate_background(self, samples: list[BackgroundSample]) -> np.ndarray:
        crops = [self._crop_window(sample.pixels, self._bounds) for sample in samples]
        offset = [*self._bounds[:2], 0, 0]
        person_masks = np.stack(
            [
                rasterise_boxes(crops[0].shape, x.person_boxes * self._scale - offset)
                for x in samples
            ]
        )
        reference_index = len(samples) // 2
        matched = [
            match_illumination(
                crop, crops[reference_index], ~(mask | person_masks[reference_index])
            )
            for crop, mask in zip(crops, person_masks, strict=True)
        ]
        return estimate_background(np.stack(matched), person_masks)

    def _crop_window(self, pixels: np.ndarray, window: np.ndarray) -> np.ndarray:
        left, top, right, bottom = window * self._downscale_factor
        size = (window[2:] - window[:2]).tolist()
        return cv2.resize(pixels[top:bottom, left:right], size, interpolation=cv2.INTER_AREA)


def _collect_walks(
    footage: Footage, rows: np.ndarray, segments: list[np.ndarray], fps: float
) -> Iterator[tuple[_WalkPatches, list[BackgroundSample]]]:
    """Yields each walk with its background samples, which are empty if the camera moved."""
    if not segments:
        return
    sample_interval = max(1, round(_SAMPLE_INTERVAL_SECONDS * fps))
    context_frames = math.ceil(_CONTEXT_SECONDS * fps)
    buffer = BackgroundBuffer((max(map(len, segments)) + 2 * context_frames) // sample_interval + 2)
    pending_segments = deque(segments)
    active_walks: list[_WalkPatches] = []

    def pop_walks(last_frame: int) -> Iterator[tuple[_WalkPatches, list[BackgroundSample]]]:
        for walk in [walk for walk in active_walks if walk.last_frame <= last_frame]:
            active_walks.remove(walk)
            yield (
                walk,
                _select_static_samples(walk, buffer.samples, sample_interval, context_frames),
            )

    for frame, frame_rows in iter_frames_with_boxes(footage, rows, "Extracting walks from"):
        while pending_segments and pending_segments[0][0, FRAME] - context_frames <= frame.number:
            active_walks.append(_WalkPatches(pending_segments.popleft(), footage.frame_shape))
        visible_walks = [x for x in active_walks if x.first_frame <= frame.number <= x.last_frame]
        is_sample = frame.number % sample_interval == 0
        if visible_walks or is_sample:
            pixels = frame.rgb(_MAX_FRAME_SIDE)
            for walk in visible_walks:
                walk.add_frame(pixels)
            if is_sample:
                buffer.add_sample(frame, pixels, _add_margins(frame_rows[:, BOX]))
        yield from pop_walks(frame.number - context_frames)
    yield from pop_walks(frame.number)


def _select_static_samples(
    walk: _WalkPatches,
    samples: Iterable[BackgroundSample],
    sample_interval: int,
    context_frames: int,
) -> list[BackgroundSample]:
    """Returns the samples with the walk's camera pose, or none if the pose changed during it."""
    recent = [x for x in samples if x.frame_number >= walk.first_frame - context_frames]
    poses = {
        sample.pose_index
        for sample in recent
        if walk.first_frame - sample_interval
        < sample.frame_number
        < walk.last_frame + sample_interval
    }
    return [sample for sample in recent if {sample.pose_index} == poses]


def _add_margins(xywh: np.ndarray) -> np.ndarray:
    margins = xywh[:, 3:] * _BOX_MARGINS
    return np.hstack([xywh[:, :2] - margins, xywh[:, 2:] + 2 * margins])


def _is_enrollable(masks: np.ndarray) -> bool:
    """Returns whether `topo-gait` accepts the masks as a walk."""
    with warnings.catch_warnings(action="ignore"):
        return bool(topo_gait.Recognizer().add([masks], ["walker"]).people)


def _encode_mask_archive(masks: np.ndarray) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for number, mask in enumerate(masks, 1):
            with archive.open(f"{number:04d}.png", "w") as file:
                Image.fromarray(mask > 0).save(file, "PNG")
    return content.getvalue()


def _remove_stale_walks(
    directory: Path, camera: str, ledger: WalkLedger, current_paths: set[Path]
) -> None:
    """A walk that remained under an outdated label would enrol one person as another."""
    name_pattern = re.compile(rf"{re.escape(camera)}_track-?\d+_frame\d+\.zip")
    for path in set(directory.glob("*/*.zip")) - current_paths:
        if name_pattern.fullmatch(path.name) and ledger.contains_file(path):
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
