import itertools

import cv2
import numpy as np
import pytest

from cefl_jax.video.association.camera_motion import estimate_camera_motion

NO_BOXES = np.empty((0, 4))


def estimate_motion(before, after, boxes=NO_BOXES):
    return estimate_camera_motion(before.copy(), after.copy(), boxes, static_tolerance=0.3)


@pytest.fixture
def scene(rng):
    return cv2.GaussianBlur(rng.integers(0, 255, (200, 300), np.uint8), (0, 0), 2)


def test_translation_and_zoom_are_recovered(scene):
    transform = cv2.getRotationMatrix2D((150, 100), 0, 1.03) + np.array([[0, 0, -6], [0, 0, 3]])
    motion = estimate_motion(scene, cv2.warpAffine(scene, transform, (300, 200)))
    np.testing.assert_allclose(motion[:2], [-6, 3], atol=0.15)
    assert motion[2] == pytest.approx(np.log(1.03), abs=0.002)


def test_moving_vehicle_or_blank_frame_is_no_camera_motion(scene):
    before = scene[20:170, 20:260]
    assert not estimate_motion(before, np.c_[scene[20:170, 25:155], before[:, 130:]]).any()
    assert not estimate_motion(before * 0, before).any()


@pytest.mark.parametrize("contrast", [30, 50, 100])
def test_burnt_in_caption_does_not_hide_a_pan(rng, contrast):
    blocks = cv2.resize(rng.uniform(100, 100 + contrast, (20, 34)), (510, 300), interpolation=0)
    scene = cv2.GaussianBlur(blocks, (0, 0), 0.8).astype(np.uint8)
    views = scene[3:, :-6].copy(), scene[:-3, 6:].copy()
    for view, y, (grey, thickness) in itertools.product(views, (14, 290), [(0, 3), (255, 1)]):
        cv2.putText(view, "CAM 01 GATE 2027-01-04 12:30:55", (4, y), 0, 0.5, grey, thickness)
    np.testing.assert_allclose(estimate_motion(*views), [-6, 3, 0], atol=0.1)
    assert not estimate_motion(*views, np.array([[-5, -5, 600, 400]])).any()
