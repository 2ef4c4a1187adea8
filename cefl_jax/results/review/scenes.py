"""The footage and the boxes around a track, for the review page."""

import functools
import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from cefl_jax.data.discovery.crop_sources import Sources, to_source_list
from cefl_jax.data.result_directory import ResultDirectory
from reid_core import files, log
from reid_core.errors import InputError, require
from reid_core.text import format_list
from reid_core.workdir import RUN_FILE

if TYPE_CHECKING:
    from reid_core.video import Footage, Frame

_MAX_FRAME_SIDE = 1280  # Pixels, as sent to the page.
_MAX_FORWARD_FRAMES = 100  # A later frame is reached by opening the footage again.
_JPEG_QUALITY = 85
_CACHED_CAMERAS = 4  # Whose boxes stay in memory.


class FrameReader:
    """Reads one camera's frames by number. Playback continues the same decoder."""

    def __init__(self, footage: "Footage") -> None:
        self.footage = footage
        self._lock = threading.Lock()
        self._frames: Iterator[Frame] = iter(())
        self._frame: Frame | None = None

    def read_jpeg(self, number: int) -> bytes:
        """Returns the frame `number`, from 1, as a JPEG."""
        with self._lock:
            frame = self._frame
            if frame is None or not 0 <= number - frame.number <= _MAX_FORWARD_FRAMES:
                self._frames = self.footage.preview_frames(number)
                frame = None
            if frame is None or frame.number != number:
                frame = next((x for x in self._frames if x.number == number), None)
            self._frame = frame
        if frame is None:
            raise InputError(f"{self.footage.name} has no frame {number}.")
        buffer = io.BytesIO()
        Image.fromarray(frame.rgb(_MAX_FRAME_SIDE)).save(buffer, "JPEG", quality=_JPEG_QUALITY)
        return buffer.getvalue()


def open_frame_readers(result: ResultDirectory, footage: Sources) -> dict[str, FrameReader]:
    """Opens the given `footage`, and that which is unchanged at the paths that `cefl track` read.

    Raises:
        InputError: If the given footage is not that of a camera of `result`.
    """
    sources = to_source_list(footage)
    if not result.is_from_footage():
        require(not sources, f"--footage needs a result of `cefl track`, unlike {result.path}.")
        return {}
    metadata = files.read_json(result.path / RUN_FILE)
    stored_paths = [path for path in metadata.get("footage", {}).values() if Path(path).exists()]
    if not (sources or stored_paths):
        return {}
    from reid_core.video import open_footage  # It needs the `video` extra.

    fps = result.read_config().get("fps")
    cameras = result.list_cameras()
    readers = {}
    for path in dict.fromkeys(stored_paths):
        try:
            for opened in open_footage(path, fps):
                expected = metadata["inputs"]["files"].get(opened.name, {}).get("footage")
                if opened.identity() == expected:
                    readers[opened.name] = FrameReader(opened)
        except InputError as error:
            log.warn(str(error))
    for opened in open_footage(sources, fps) if sources else ():
        require(
            opened.name in cameras,
            f"--footage must be named after a camera ({format_list(cameras)}), got {opened.name}.",
        )
        readers[opened.name] = FrameReader(opened)
    return readers


def read_camera_boxes(result: ResultDirectory, camera: str) -> np.ndarray:
    """Returns `(n, 7)` rows of frame, track, x, y, w, h and confidence, which may be none."""
    version = files.read_file_version(result.get_boxes_path(camera))
    if version is None or not result.is_from_footage():
        return np.empty((0, 7))
    return _read_boxes(result, camera, version)


@functools.lru_cache(_CACHED_CAMERAS)
def _read_boxes(result: ResultDirectory, camera: str, _version: files.FileVersion) -> np.ndarray:
    return result.read_boxes(camera)
