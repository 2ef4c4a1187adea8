"""Decodes a video into masks, by background subtraction unless its frames are already masks."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reid_core import log
from reid_core.errors import InputError, require
from reid_core.video import Footage
from reid_core.video.background import estimate_background, make_background_subtractor
from topo_gait.preprocessing.masks import is_nearly_binary, to_single_channel

MAX_FRAMES = 2000
_MAX_SIDE = 960  # Pixels. Larger frames are downscaled.
_MIN_SAMPLED_FRAMES = 16  # Up to twice as many frames are sampled to estimate the background.


def decode_video(content: bytes) -> np.ndarray:
    """Returns the `(t, h, w)` masks of a video of masks, or of one person and a fixed camera."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "A video"  # Decoder warnings start with this name.
        path.write_bytes(content)
        try:
            footage = Footage(path, fps=1)  # The timestamps are not used.
        except InputError as error:
            raise InputError(error.args[0].replace(str(path), "the file").rstrip(".")) from error
        sample = _sample_evenly(_read_frames(footage))
        for problem in footage.problems:
            log.warn(problem)
        to_mask = (
            _to_grey_mask
            if _is_mask_video(sample)
            else make_background_subtractor(estimate_background(sample))
        )
        return np.stack([to_mask(frame) for frame in _read_frames(footage)])


def _read_frames(footage: Footage) -> Iterator[np.ndarray]:
    for frame in footage.frames():
        require(
            frame.number <= MAX_FRAMES,
            f"the video has over {MAX_FRAMES} frames: trim it to one walk",
        )
        yield frame.rgb(_MAX_SIDE)


def _sample_evenly(frames: Iterator[np.ndarray]) -> np.ndarray:
    """Samples in one pass, because the frame count in a video's header is unreliable."""
    sample = []
    step = 1
    for index, frame in enumerate(frames):
        if index % step == 0:
            sample.append(frame)
        if len(sample) == 2 * _MIN_SAMPLED_FRAMES:
            sample = sample[::2]
            step *= 2
    return np.stack(sample)


def _is_mask_video(sample: np.ndarray) -> bool:
    """Dark or letterboxed footage is also mostly black, but its other pixels are mostly grey."""
    values = sample[:, ::2, ::2].max(axis=-1)
    bin_edges = np.array([0, 0.16, 0.84, 1]) * values.max()
    dark_count, grey_count, bright_count = np.histogram(values, bin_edges)[0]
    return is_nearly_binary(sample) and bool(grey_count <= min(dark_count, bright_count))


def _to_grey_mask(frame: np.ndarray) -> np.ndarray:
    return to_single_channel(frame[None])[0, ...]
