"""The frame size and timestamps of each camera in a result directory."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data.result_directory import ResultDirectory
from reid_core import files

_FORMAT_VERSION = 1


class CameraInfo(NamedTuple):
    """What `cefl track` read from one camera's footage."""

    width: int
    """Of a frame, in pixels."""
    height: int
    """Of a frame, in pixels."""
    seconds: np.ndarray
    """`(frames,)` timestamps, from the start of the footage."""
    start_time: datetime | None
    """The timezone-aware time of the first frame, if the footage states it."""


def write_camera_info(result: ResultDirectory, camera: str, info: CameraInfo) -> None:
    """Stores `info` for the named `camera`."""
    with files.replace_atomically(_get_path(result, camera)) as file:
        np.savez_compressed(
            file,
            format=_FORMAT_VERSION,
            size=(info.width, info.height),
            seconds=info.seconds,
            start_time=info.start_time.isoformat() if info.start_time else "",
        )


def read_camera_info(result: ResultDirectory, camera: str) -> CameraInfo | None:
    """Returns the stored info, or None if `cefl people` or version 0.2.0 wrote the directory."""
    path = _get_path(result, camera)
    if not path.exists():
        return None
    with np.load(path) as stored:
        files.check_format_version(path, int(stored["format"]), _FORMAT_VERSION)
        width, height = stored["size"].tolist()
        start_text = str(stored["start_time"])
        start_time = datetime.fromisoformat(start_text) if start_text else None
        return CameraInfo(width, height, stored["seconds"], start_time)


def _get_path(result: ResultDirectory, camera: str) -> Path:
    return result.path / ".cameras" / f"{camera}.npz"
