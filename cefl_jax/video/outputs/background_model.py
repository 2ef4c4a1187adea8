"""Buffers recent background samples, and detects when the camera moves."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from cefl_jax.video.association.camera_motion import (
    MIN_CORNERS,
    detect_grid_corners,
    rasterise_boxes,
)
from reid_core.video import Frame

_FLOW_SIDE = 640  # The frame's long side for optical flow, in pixels.
_MAX_STATIC_SHIFT = 1.0  # Of a fixed camera's corners, in pixels at `_FLOW_SIDE`.
_MIN_CORNER_CONTRAST = 15  # Grey levels. Above the sensor noise, whose corners appear to move.
_SAMPLES_PER_REFERENCE = 20  # Lighting and parked objects change, so the reference is renewed.
_GAIN_SAMPLE_SIZE = 4096  # Pixels.


class BackgroundSample(NamedTuple):
    """One sampled frame."""

    frame_number: int
    pixels: np.ndarray
    """RGB. People's boxes keep the previous sample's pixels, which removes a stationary person."""
    person_boxes: np.ndarray
    """`(n, 4)`, in the footage's pixels."""
    pose_index: int
    """Incremented whenever the camera moves."""


class BackgroundBuffer:
    """A ring buffer of the last `capacity` samples."""

    def __init__(self, capacity: int) -> None:
        self.samples: deque[BackgroundSample] = deque(maxlen=capacity)
        self._reference: np.ndarray = np.empty((0, 0), np.uint8)
        self._reference_corners: np.ndarray = np.empty((0, 2), np.float32)
        self._reference_age = _SAMPLES_PER_REFERENCE
        self._pose_index = 0

    def add_sample(self, frame: Frame, pixels: np.ndarray, person_boxes: np.ndarray) -> None:
        """Appends a frame. It is compared with a reference frame, so that slow drift accumulates.

        Args:
            frame: The sampled frame.
            pixels: Its `(h, w, 3)` RGB pixels, at any scale.
            person_boxes: `(n, 4)` boxes in the footage's pixels.
        """
        grey = frame.grey(_FLOW_SIDE)
        background_mask = ~rasterise_boxes(
            grey.shape, person_boxes * max(grey.shape) / max(frame.shape)
        )
        has_moved = self._has_camera_moved(grey, background_mask)
        self._pose_index += has_moved
        self._reference_age += 1
        if has_moved or self._reference_age >= _SAMPLES_PER_REFERENCE:
            self._reference = grey
            self._reference_age = 0
            self._reference_corners = detect_grid_corners(
                grey, background_mask, _MIN_CORNER_CONTRAST
            )
        if self.samples and not has_moved:
            person_mask = rasterise_boxes(
                pixels.shape, person_boxes * max(pixels.shape) / max(frame.shape)
            )
            pixels = np.where(person_mask[..., None], self.samples[-1].pixels, pixels)
        self.samples.append(BackgroundSample(frame.number, pixels, person_boxes, self._pose_index))

    def _has_camera_moved(self, grey: np.ndarray, background_mask: np.ndarray) -> bool:
        columns, rows = self._reference_corners.astype(int).T
        corners = self._reference_corners[background_mask[rows, columns]]
        if len(corners) < MIN_CORNERS:  # Motion does not change a textureless background.
            return False
        matched = cv2.convertScaleAbs(grey, alpha=_estimate_gain(self._reference, grey))
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            self._reference, matched, corners, corners.copy()
        )
        shifts = np.where(status.ravel(), np.linalg.norm(moved - corners, axis=1), np.inf)
        return bool(np.mean(shifts > _MAX_STATIC_SHIFT) > 0.5)


def match_illumination(pixels: np.ndarray, reference: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Applies the per-channel gain that makes an image match a reference.

    Args:
        pixels: `(h, w, 3)` uint8 image.
        reference: The same view under the target illumination.
        mask: `(h, w)` pixels that show the background in both images.

    Returns:
        The corrected `(h, w, 3)` uint8 image.
    """
    if not mask.any():
        return pixels
    gains = [_estimate_gain(reference[mask, axis], pixels[mask, axis]) for axis in range(3)]
    return cv2.transform(pixels, np.diag(gains))


def _estimate_gain(reference: np.ndarray, pixels: np.ndarray) -> float:
    stride = max(1, reference.size // _GAIN_SAMPLE_SIZE) | 1
    return float(np.median((reference.ravel()[::stride] + 1.0) / (pixels.ravel()[::stride] + 1.0)))
