"""The result of the single decoding pass over one camera's footage."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from cefl_jax.video.detections import Detections
from reid_core import files

FORMAT_VERSION = 2
"""Of a stored chunk. Release 0.2.0's chunks, in `scans/`, lack the crops, and are recomputed."""
_FRAME_COLUMNS = ("seconds", "camera_motion", "is_keyframe")
_DETECTION_COLUMNS = ("frame", "track", "boxes", "confidence")
_OTHER_COLUMNS = ("has_crop", "embeddings", "is_greyscale", "speeds")


@dataclasses.dataclass(frozen=True)
class Scan:
    """Detections, embeddings and camera motion of consecutive frames.

    Attributes:
        seconds: `(frames,)` timestamps.
        camera_motion: `(frames, 3)` motion of the background since the previous frame: the
            displacement of the image centre in x and y, and the logarithm of the zoom factor.
        is_keyframe: `(frames,)`, true where people were searched for.
        detections: The `n` boxes of the keyframes.
        has_crop: `(n,)`, true for the `m` detections that were cropped and embedded.
        embeddings: `(m, embedding_dim)` float16 unit vectors.
        is_greyscale: `(m,)`, true for a crop from a frame without colour.
        speeds: Samples of people's speeds, in body heights a second.
    """

    seconds: np.ndarray
    camera_motion: np.ndarray
    is_keyframe: np.ndarray
    detections: Detections
    has_crop: np.ndarray
    embeddings: np.ndarray
    is_greyscale: np.ndarray
    speeds: np.ndarray

    @classmethod
    def concatenate(cls, chunks: Sequence["Scan"]) -> Self:
        """Joins consecutive chunks."""
        columns = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in _FRAME_COLUMNS + _OTHER_COLUMNS
        }
        detections = Detections.concatenate(chunk.detections for chunk in chunks)
        return cls(detections=detections, **columns)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a chunk, without its crops."""
        with safe_open(path, "np") as file:
            files.check_format_version(path, int(file.metadata()["format"]), FORMAT_VERSION)
            detections = Detections(*map(file.get_tensor, _DETECTION_COLUMNS))
            columns = {name: file.get_tensor(name) for name in _FRAME_COLUMNS + _OTHER_COLUMNS}
        return cls(detections=detections, **columns)

    def write(self, path: Path, crops: Sequence[bytes]) -> None:
        """Stores a chunk, with the JPEG file of each of its `m` crops."""
        tensors = {name: getattr(self, name) for name in _FRAME_COLUMNS + _OTHER_COLUMNS}
        tensors |= {name: getattr(self.detections, name) for name in _DETECTION_COLUMNS}
        tensors["crop_bytes"] = np.frombuffer(b"".join(crops), np.uint8)
        tensors["crop_offsets"] = np.cumsum([0, *map(len, crops)])
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        files.write_bytes(path, save(tensors, {"format": str(FORMAT_VERSION)}))


def list_chunk_paths(directory: Path) -> list[Path]:
    """Returns the chunks in a scan's directory, in order."""
    paths = (directory / f"{index}.safetensors" for index in itertools.count())
    return list(itertools.takewhile(Path.exists, paths))


def read_crops(path: Path) -> list[bytes]:
    """Returns the JPEG files that `Scan.write` stored in a chunk."""
    with safe_open(path, "np") as file:
        content = file.get_tensor("crop_bytes").tobytes()
        offsets = file.get_tensor("crop_offsets").tolist()
    return [content[start:end] for start, end in itertools.pairwise(offsets)]


def estimate_walking_speed(speeds: np.ndarray) -> float:
    """Returns the speed of the people who walk, from samples that include people who stand."""
    return float(np.quantile(speeds, 0.7)) if len(speeds) else 0.0
