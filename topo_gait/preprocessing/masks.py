"""Normalises the many encodings of masks to white-on-black uint8."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from reid_core.errors import InputError, require

FOREGROUND_THRESHOLD = 127  # Grey levels above this are foreground.

_MAX_PIXELS = 2**31  # Over all frames of a walk.
_SAMPLED_FRAMES = 16  # The encoding is inferred from about this many frames.
_MAX_MID_GREY_FRACTION = 0.25  # Of the pixels. Frames with more are photographs.
_MAX_PART_LABELS = 64  # More distinct values than this are grey levels, not body-part labels.
_MIN_DIM_FRACTION = 0.02  # Of the body's interior, to imply part labels. A head is larger.
_OPENCV_SHADOW_LEVEL = 127  # The grey level with which OpenCV's subtractors mark shadows.


def normalize_masks(frames: ArrayLike) -> np.ndarray:
    """Converts masks to a white foreground on black, preserving anti-aliased edges.

    Args:
        frames: `(t, h, w)` or `(t, h, w, channels)`, of any numeric dtype, range and polarity.
            All body-part labels count as foreground. Frames in a list may vary in size.

    Returns:
        `(t, h, w)` uint8 masks.
    """
    array = stack_frames(frames) if isinstance(frames, list | tuple) else np.asarray(frames)
    masks = _scale_to_uint8(_binarize_part_labels(to_single_channel(array)))
    sample = _sample_frames(masks)[:, ::2, ::2]
    if not is_nearly_binary(sample):
        raise InputError(
            "the frames look like photographs, not masks: pass masks, or footage as a video file"
        )
    is_inverted = _get_border_pixels(sample).mean() > FOREGROUND_THRESHOLD
    return np.ascontiguousarray(255 - masks if is_inverted else masks)


def stack_frames(frames: Sequence[ArrayLike]) -> np.ndarray:
    """Stacks frames. Crops of varying size are centred, and padded with their background value."""
    crops = [np.asarray(frame) for frame in frames]
    if len({crop.shape for crop in crops}) <= 1:
        return np.array(crops)
    crops = [to_single_channel(crop[None])[0] for crop in crops]
    size: np.ndarray = np.max([crop.shape for crop in crops], axis=0)
    check_pixel_count(size.prod() * len(crops))
    background = _find_mode(np.concatenate([_get_border_pixels(crop[None]) for crop in crops]))
    stacked = np.full((len(crops), *size), background)
    for frame, crop in zip(stacked, crops, strict=True):
        top, left = (size - crop.shape) // 2
        frame[top : top + len(crop), left : left + crop.shape[1]] = crop
    return stacked


def check_pixel_count(pixel_count: int) -> None:
    require(pixel_count <= _MAX_PIXELS, "the walk has over 2^31 pixels: trim or downscale it")


def is_nearly_binary(frames: np.ndarray) -> bool:
    """Returns whether uint8 frames are mostly black and white, as masks are."""
    return bool(((frames > 40) & (frames < 215)).mean() < _MAX_MID_GREY_FRACTION)


def to_single_channel(frames: np.ndarray) -> np.ndarray:
    """Reduces `(t, h, w)` or `(t, h, w, channels)` frames to `(t, h, w)`."""
    has_channels = frames.ndim == 4 and 1 <= frames.shape[-1] <= 4
    if frames.dtype.kind not in "buif" or not (frames.ndim == 3 or has_channels) or not frames.size:
        raise InputError(
            "a walk must be a non-empty numeric array shaped (frames, height, width), got "
            f"{frames.dtype} {frames.shape}"
        )
    if not has_channels:
        return frames
    if frames.shape[-1] in (2, 4):
        alpha = frames[..., -1]
        if not alpha.all():  # A cut-out: the alpha channel is the mask.
            return alpha
        frames = frames[..., :-1]
    # The maximum over channels, so that a pure red mask has full intensity.
    brightest: np.ndarray = np.maximum.reduce(list(np.moveaxis(frames, -1, 0)))
    return brightest


def _binarize_part_labels(frames: np.ndarray) -> np.ndarray:
    """Returns boolean masks if `frames` are body-part labels, and otherwise `frames` unchanged.

    An anti-aliased mask is dim only along its contour. A part with a low label is dim and constant
    in its interior.
    """
    sample = _sample_frames(frames)
    levels = np.unique(sample[sample != 0])
    max_level = sample.max()
    if len(levels) < 2 or min(sample.shape[1:]) < 5:
        return frames
    is_lossy = ((levels > 0.97 * max_level) & (levels < max_level)).sum() >= 2
    background = _find_mode(_get_border_pixels(sample))
    if len(levels) > _MAX_PART_LABELS or is_lossy or background > max_level / 2 or levels[0] < 0:
        return frames
    is_foreground = sample != background
    inner = sample[:, 2:-2, 2:-2]
    is_interior = (
        is_foreground[:, 2:-2, 2:-2] & is_foreground[:, :-4, 2:-2] & is_foreground[:, 4:, 2:-2]
    )
    is_interior &= (inner == sample[:, 2:-2, :-4]) & (inner == sample[:, 2:-2, 4:])
    is_dim = is_interior & (inner <= 0.9 * max_level)
    if is_dim.sum() <= _MIN_DIM_FRACTION * is_interior.sum():
        return frames
    shadow_level = _find_shadow_level(inner, is_interior, is_dim)
    masks: np.ndarray = frames > shadow_level if shadow_level else frames != background
    return masks


def _find_shadow_level(sample: np.ndarray, is_interior: np.ndarray, is_dim: np.ndarray) -> float:
    """Returns the grey level with which a background subtractor marked shadows, or 0 for none."""
    levels = np.unique(sample[is_interior])
    if len(levels) != 2 or levels[1] != 255 or levels[0] > FOREGROUND_THRESHOLD:
        return 0
    is_near_ground = is_dim.nonzero()[1].mean() > is_interior.nonzero()[1].mean()
    return levels[0] if is_near_ground or levels[0] == _OPENCV_SHADOW_LEVEL else 0


def _find_mode(values: np.ndarray) -> float:
    """Returns the most frequent value, as a scalar of the dtype of `values`."""
    levels, counts = np.unique(values, return_counts=True)
    mode: float = levels[counts.argmax()]
    return mode


def _scale_to_uint8(frames: np.ndarray) -> np.ndarray:
    max_level = frames.max()
    if not np.isfinite(max_level) or frames.min() < 0:
        raise InputError("the masks contain negative values, NaN or infinity")
    if frames.dtype == np.uint8 and max_level == 255:
        return frames
    if max_level in (0, 1) and frames.dtype.kind != "f":
        return frames.astype(np.uint8) * np.uint8(255)
    return np.asarray(np.rint(frames * np.float32(255 / (max_level or 1))), np.uint8)


def _sample_frames(frames: np.ndarray) -> np.ndarray:
    return frames[:: max(1, len(frames) // _SAMPLED_FRAMES)]


def _get_border_pixels(masks: np.ndarray) -> np.ndarray:
    return np.concatenate([masks[:, [0, -1]].ravel(), masks[:, :, [0, -1]].ravel()])
