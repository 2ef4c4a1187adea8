"""One camera's footage: video files, a directory of frames, or an array of frames."""

import configparser
import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

import av
import numpy as np

from reid_core import images
from reid_core.errors import InputError, require
from reid_core.text import format_list
from reid_core.video.concatenation import concatenate_videos
from reid_core.video.discovery import CameraFiles, find_cameras
from reid_core.video.frame import DisplayTransform, Frame
from reid_core.video.video_file import VideoFile

FootageSource = str | os.PathLike[str] | np.ndarray | Sequence[np.ndarray]
"""A video, a directory of videos or frames, or one camera's `(h, w, 3)` RGB uint8 frames."""
FootageSources = FootageSource | Iterable[FootageSource]

_EXPECTED = "Expected a path, or RGB frames as an (n, height, width, 3) uint8 array or a list"


class Footage:
    """One camera's frames, decoded lazily: upright, with square pixels and at a constant size.

    Args:
        path: A video, a directory of one camera's videos, a directory of frames, or an
            `(n, h, w, 3)` uint8 array or a list of RGB frames.
        fps: The frame rate. If given, it replaces the frames' timestamps.

    Raises:
        InputError: If no frame can be read, or if `fps` is needed and missing.
    """

    name: str
    """The file's stem, or the directory's name."""
    path: Path | None
    """The file or directory that was passed; `None` for an array."""
    frame_shape: tuple[int, int]
    """The height and width of every frame, taken from the first."""
    stretch: tuple[float, float] = (1, 1)
    """The factors that map x and y from stored pixels to displayed ones."""
    expected_frames: int
    """The frame count estimated from the headers, for progress bars. It is not an upper bound."""
    start_time: datetime | None = None
    """The timezone-aware time of the first frame, if the first file's tags state one."""
    problems: list[str]
    """A message for each unreadable part or assumed pause. Complete once `frames` is exhausted."""

    def __init__(self, path: FootageSource | CameraFiles, fps: float | None = None) -> None:
        require(fps is None or 0 < fps < math.inf, f"--fps must be finite and above 0, got {fps}.")
        self.fps = fps
        self.problems = []
        self._videos: list[VideoFile] = []
        self._paths: list[Path] = []
        self._arrays: list[np.ndarray] = []
        if isinstance(path, str | os.PathLike):
            path = _find_single_camera(path)
        if not isinstance(path, CameraFiles):
            self._open_arrays(path)
            return
        self.name = path.name
        self.path = path.root
        self._paths = path.video_paths or path.image_paths
        if path.video_paths:
            self._open_videos()
        else:
            self._open_images()

    @property
    def is_seekable(self) -> bool:
        """Whether `frames(first)` starts at `first` without decoding the earlier frames."""
        return not self._videos

    def identity(self) -> str:
        """Returns a SHA-256 of `fps`, and of the arrays or the files' names, sizes and mtimes."""
        stats = [(path.name, path.stat()) for path in self._paths]
        entries = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        digest = hashlib.sha256(json.dumps([float(self.fps or 0), entries]).encode())
        for array in self._arrays:
            digest.update(array.tobytes())
        return digest.hexdigest()

    def count_frames(self) -> int:
        """Counts the frames. It reads each video in full, but does not decode it."""
        return sum(video.count_packets() for video in self._videos) or self.expected_frames

    def frames(self, first: int = 1, allow_skipping: bool = False) -> Iterator[Frame]:
        """Yields the frames in order.

        Args:
            first: The number of the first frame to yield. A video's earlier frames are still
                decoded, because seeking does not give exact frame numbers.
            allow_skipping: Whether frames may have `is_skipped`, which saves decoding the
                non-reference frames of H.264 above 45 fps. Numbers and times are the same.
        """
        if self.is_seekable:
            return self._iter_still_frames(max(first, 1))
        frames = concatenate_videos(self._videos, self.fps, self._report_problem, allow_skipping)
        return (frame for frame in frames if frame.number >= first)

    def preview_frames(self, first: int) -> Iterator[Frame]:
        """Like `frames`, but seeks in MP4 and Matroska files, for display.

        After seeking, `seconds` is NaN, and packets that cannot be decoded count as frames.
        """
        if self.is_seekable or not all(video.seek_index for video in self._videos):
            yield from self.frames(first)
            return
        start = 1
        for video in self._videos:
            index = max(first - start, 0)
            frames = video.seek_frames(index) if index < len(video.seek_index) else ()
            for number, decoded in enumerate(frames, start + index):
                yield Frame(number, math.nan, self.frame_shape, decoded, video.display_transform)
            start += len(video.seek_index)

    def _report_problem(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def _open_videos(self) -> None:
        for path in self._paths:
            try:
                self._videos.append(VideoFile(path))
            except InputError as error:
                self._report_problem(error.args[0])
        require(self._videos, *self.problems)
        for video in self._videos:
            require(
                video.has_timestamps or self.fps, f"{video.path} has no timestamps: pass --fps."
            )
        self.frame_shape = self._videos[0].frame_shape
        self.start_time = self._videos[0].start_time
        pixel_aspect, is_transposed, _ = self._videos[0].display_transform
        self.stretch = (1, pixel_aspect) if is_transposed else (pixel_aspect, 1)
        self.expected_frames = max(1, sum(video.expected_frames for video in self._videos))

    def _open_images(self) -> None:
        directory = self._paths[0].parent
        if directory.name == "img1":  # MOTChallenge's layout.
            self.fps = self.fps or _read_sequence_fps(directory.parent / "seqinfo.ini")
        require(self.fps, f"{self.path} is a directory of frames with no frame rate: pass --fps.")
        first_frame = self._decode_first_readable(self._paths)
        self.frame_shape = first_frame.height, first_frame.width
        self.expected_frames = len(self._paths)

    def _open_arrays(self, frames: np.ndarray | Sequence[np.ndarray]) -> None:
        require(
            isinstance(frames, np.ndarray | Sequence), f"{_EXPECTED}, got {type(frames).__name__}."
        )
        if isinstance(frames, np.ndarray):
            require(frames.ndim == 4, f"{_EXPECTED}, got the shape {frames.shape}.")
        self._arrays = [np.asarray(frame) for frame in frames]
        require(self._arrays, f"{_EXPECTED}, got no frames.")
        for array in self._arrays:
            require(
                array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3 and array.size,
                f"{_EXPECTED}, got a {array.dtype} frame of shape {array.shape}.",
            )
        require(self.fps, "An array of frames has no frame rate: pass fps.")
        self.name = "camera"
        self.path = None
        self.frame_shape = self._arrays[0].shape[:2]
        self.expected_frames = len(self._arrays)

    def _iter_still_frames(self, first: int) -> Iterator[Frame]:
        """An adjacent frame replaces an unreadable file, so that numbers match the files' order."""
        assert self.fps
        paths = self._paths
        decoded = None
        for index in range(first - 1, self.expected_frames):
            try:
                pixels = self._arrays[index] if self._arrays else _read_image_file(paths[index])
                decoded = _wrap_rgb_array(pixels)
            except InputError as error:
                self._report_problem(f"{self.name}: an adjacent frame replaces {error.args[0]}.")
                if decoded is None:
                    decoded = self._decode_first_readable(paths[:index][::-1] + paths[index:])
            yield Frame(index + 1, index / self.fps, self.frame_shape, decoded, DisplayTransform())

    def _decode_first_readable(self, paths: Iterable[Path]) -> av.VideoFrame:
        for path in paths:
            with contextlib.suppress(InputError):
                return _wrap_rgb_array(_read_image_file(path))
        raise InputError(f"None of the frames in {self.path} can be read.")


def open_footage(sources: FootageSources, fps: float | None = None) -> list[Footage]:
    """Opens every camera in the sources, and raises `InputError` for any that is unusable.

    Args:
        sources: One or several of: a video, a directory of frames, a directory tree with one or
            more cameras' videos, or one camera's RGB frames in memory.
        fps: The frame rate of all cameras. If given, it replaces the frames' timestamps.

    Returns:
        One `Footage` per camera, in order. Arrays are named `camera1`, `camera2`, by position.
    """
    source_list: list[FootageSource]
    if isinstance(sources, str | os.PathLike | np.ndarray) or not isinstance(sources, Iterable):
        source_list = [sources]
    else:
        source_list = list(sources)
        require(source_list, "Give at least one video.")
        frames = [x for x in source_list if isinstance(x, np.ndarray) and x.ndim == 3]
        if len(frames) == len(source_list):
            source_list = [frames]
    footages = []
    for source in source_list:
        if isinstance(source, str | os.PathLike):
            footages += [Footage(camera, fps) for camera in find_cameras(source)]
        else:
            footages.append(Footage(source, fps))
            footages[-1].name = f"camera{len(footages)}"
    return footages


def _find_single_camera(path: str | os.PathLike[str]) -> CameraFiles:
    cameras = find_cameras(path)
    require(
        len(cameras) == 1,
        f"{cameras[0].root} has several cameras ({format_list(x.name for x in cameras)}). "
        "Open them with open_footage.",
    )
    return cameras[0]


def _read_sequence_fps(seqinfo_path: Path) -> float | None:
    parser = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):
        parser.read(seqinfo_path, encoding="utf-8-sig")
        if 0 < (fps := parser.getfloat("Sequence", "frameRate")) < math.inf:
            return fps
    return None


def _read_image_file(path: Path) -> np.ndarray:
    try:
        return np.asarray(images.decode_image(path.read_bytes()))
    except (InputError, OSError) as error:
        raise InputError(f"{path.name} ({error})") from error


def _wrap_rgb_array(pixels: np.ndarray) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
