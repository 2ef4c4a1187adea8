import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from topo_gait import InputError, UnusableWalk
from topo_gait.preprocessing.alignment import BODY, LEGS, align_band, compute_centroids
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import (
    _encode_runs,
    _label_components,
    extract_person,
)


def make_part_labels(part_count):
    """Returns a label from 1 to `part_count` for each row of a synthetic walk."""
    return 1 + np.arange(86)[:, None] * part_count // 86


def align_walk(frames):
    return align_band(preprocess_walk(frames), BODY, 64, centred_on=LEGS).astype(int)


@pytest.mark.parametrize("seed", range(10))
def test_connected_components_match_scipy(seed):
    mask = np.random.default_rng(seed).random((20, 31)) < 0.4
    runs = _encode_runs(mask * np.uint8(255), np.empty((mask.size, 3), int))
    labels = _label_components(runs)
    expected_labels, expected_count = ndimage.label(mask, np.ones((3, 3)))
    pairs = set(zip(labels, expected_labels[runs[:, 0], runs[:, 1]], strict=True))
    assert len(pairs) == len(set(labels)) == expected_count
    assert (runs[:, 2] - runs[:, 1]).sum() == mask.sum()


@pytest.mark.parametrize("size", [32, 128])
def test_resampling_matches_pillow(get_walk, size):
    sequence = extract_person(get_walk(0))
    top = sequence.top[5]
    height = sequence.height[5]
    centroid = compute_centroids(sequence, BODY)[5]
    body = Image.fromarray(sequence.masks[5, top : top + height])
    box = (centroid - height / 2, 0, centroid + height / 2, height)
    expected = np.asarray(body.resize((size, size), Image.Resampling.BILINEAR, box), int)
    assert abs(align_band(sequence, BODY, size, BODY)[5] - expected)[1:-1].max() <= 1
    assert centroid == pytest.approx(ndimage.center_of_mass(sequence.masks[5])[1] + 0.5)


@pytest.mark.parametrize(
    "encode",
    [
        lambda m: m,
        lambda m: m.astype(np.uint8),
        lambda m: m.astype(np.float32),
        lambda m: m * np.uint16(65535),
        lambda m: ~m,
        lambda m: m[..., None] * np.uint8([128, 0, 0]),
        lambda m: np.where(m[..., None], np.uint8([9, 40, 20, 255]), np.uint8([255, 255, 255, 0])),
        lambda m: list(m),
        lambda m: m * make_part_labels(10),
        lambda m: m * make_part_labels(10).astype(np.float32) / 10,
        lambda m: m * (make_part_labels(10) * 25).astype(np.uint8),
        lambda m: m * (25 - make_part_labels(24)),
        lambda m: m * make_part_labels(2),
        lambda m: m * np.where(make_part_labels(5) == 1, 1, 14),
        lambda m: m * (8 + make_part_labels(2)),
        lambda m: np.where(m, 255, 127 * np.roll(m, 9, axis=2)).astype(np.uint8),  # OpenCV's shadow
    ],
)
def test_every_mask_encoding_gives_same_silhouettes(get_walk, encode):
    masks = get_walk(0) > 127
    np.testing.assert_array_equal(align_walk(encode(masks)), align_walk(masks * np.uint8(255)))


def test_blank_and_truncated_frames_are_dropped(get_walk):
    frames = np.pad(get_walk(0)[:, :, 60:], [(3, 4), (0, 0), (0, 0)])
    is_complete = frames.any(axis=(1, 2)) & ~(frames[:, :, 0] > 127).any(axis=1)
    assert 10 < is_complete.sum() < len(get_walk(0))
    assert extract_person(frames).dropped_frame_count == (~is_complete).sum()


def test_all_white_frame_does_not_drop_small_person(get_walk):
    frames = np.pad(get_walk(0), [(0, 0), (250, 0), (150, 150)])
    frames[7] = 255
    assert extract_person(frames).dropped_frame_count == 1


def test_tight_crop_may_touch_borders(get_walk):
    assert extract_person(align_walk(get_walk(0))[:, :, 20:44]).dropped_frame_count == 0


def test_speckle_noise_does_not_change_alignment(get_walk):
    clean = np.pad(get_walk(0), [(0, 0), (30, 30), (0, 0)])
    noisy = clean.copy()
    for region in np.s_[:, 3:7, 100:104], np.s_[:, -9:-6, 90:93], np.s_[:, 100:104, 2:6]:
        noisy[region] = 255
    np.testing.assert_array_equal(align_walk(noisy), align_walk(clean))


def test_head_is_kept_when_torso_is_missing(get_walk):
    frames = get_walk(0).copy()
    frames[10:20, 24:40] = 0
    np.testing.assert_array_equal(extract_person(frames).height, extract_person(get_walk(0)).height)


def test_frame_with_only_legs_is_dropped(get_walk):
    frames = get_walk(0).copy()
    frames[10:13, :45] = 0
    assert extract_person(frames).dropped_frame_count == 3


def test_ground_shadow_is_removed(get_walk):
    clean = extract_person(get_walk(0))
    frames = get_walk(0).copy()
    ground_rows = clean.top + clean.height
    for frame, ground, x in zip(frames, ground_rows, compute_centroids(clean, LEGS), strict=True):
        frame[ground : ground + 4, int(x) - 25 : int(x) + 35] = 255
    np.testing.assert_array_equal(align_walk(frames), align_walk(get_walk(0)))


def test_direction_of_centred_frames_is_inferred_from_feet(get_walk):
    centred = align_band(extract_person(get_walk(3)), BODY, 64, BODY)
    for frames in (centred, centred[:, :, ::-1]):
        np.testing.assert_array_equal(preprocess_walk(frames).masks, extract_person(centred).masks)


@pytest.mark.parametrize("frame_count", [1, 3])
def test_short_walk_error_reports_frame_count(get_walk, frame_count):
    with pytest.raises(UnusableWalk, match=f"{frame_count} of {frame_count} frames"):
        extract_person(get_walk(0)[:frame_count])


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((9, 40, 40)), "0 of 9 frames"),
        (np.zeros((40, 40)), "shaped"),
        (np.zeros((0, 40, 40)), "shaped"),
        (np.full((9, 40, 40), np.nan), "NaN"),
        (np.random.default_rng(0).integers(256, size=(9, 40, 40, 3)), "photographs"),
    ],
)
def test_invalid_frames_raise_input_error(frames, message):
    with pytest.raises(InputError, match=message):
        extract_person(frames)
