import dataclasses
import itertools

import numpy as np
import pytest

from cefl_jax import InputError, TrackerConfig
from cefl_jax.video.association.hierarchy import compute_link_probabilities
from cefl_jax.video.association.link_features import Links
from cefl_jax.video.association.observations import normalise_rows
from cefl_jax.video.association.smoothing import fit_spline
from cefl_jax.video.association.tracker import track_scan
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.detections import NO_TRACK, Detections
from cefl_jax.video.scan import Scan

FRAME_COUNT = 60
SECONDS = np.arange(FRAME_COUNT) / 5
IMAGE_SIZE = (400, 900)


def make_path(start, speed, top=100):
    """Returns the boxes of a walker who is 80 pixels tall. `speed` is in pixels a second."""
    return np.c_[start + speed * SECONDS, np.tile([top, 30, 80], (FRAME_COUNT, 1))]


def limit_path(path, first_frame, last_frame):
    frames = np.arange(1, FRAME_COUNT + 1)[:, None]
    return np.where((frames >= first_frame) & (frames <= last_frame), path, np.nan)


def make_scan(paths, missed=(), outfits=None, confidences=0.95, shifts=None, seed=0):
    """Returns a scan of `paths`, where NaN is out of view, and each detection's path index."""
    rng = np.random.default_rng(seed)
    shifts = np.zeros((FRAME_COUNT, 2)) if shifts is None else shifts
    frames, people = np.array(
        [
            (frame, person)
            for frame in range(1, FRAME_COUNT + 1)
            for person, path in enumerate(paths)
            if (person, frame) not in missed and not np.isnan(path[frame - 1, 0])
        ]
    ).T
    boxes = np.array(paths)[people, frames - 1] + rng.normal(0, 1.5, (len(frames), 4))
    boxes[:, :2] += np.cumsum(shifts, axis=0)[frames - 1]
    confidence = np.broadcast_to(confidences, len(paths))[people]
    clothes = rng.normal(size=(20, 32))[people if outfits is None else np.take(outfits, people)]
    scan = Scan(
        seconds=SECONDS,
        camera_motion=np.c_[shifts, np.zeros(FRAME_COUNT)],
        is_keyframe=np.ones(FRAME_COUNT, bool),
        detections=Detections.from_columns(frames, boxes, confidence),
        has_crop=np.ones(len(frames), bool),
        embeddings=normalise_rows(1 + clothes + rng.normal(0, 0.5, clothes.shape)).astype("f2"),
        is_greyscale=np.zeros(len(frames), bool),
        speeds=np.full(9, 0.85),
    )
    return scan, people


def run_tracker(scan, **settings):
    return track_scan(scan, IMAGE_SIZE, TrackerConfig(**settings))


def list_tracks_by_person(scan, people):
    tracks = run_tracker(scan).detection_tracks
    return [set(tracks[people == person].tolist()) for person in np.unique(people)]


def test_link_probabilities_equal_exact_marginals_on_a_tree():
    links = Links(np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1]))
    odds = np.array([2, 5, 3, 0.5])
    subsets = np.array(list(itertools.product([False, True], repeat=4)))
    matchings = [x for x in subsets if all(len(set(ends[x])) == x.sum() for ends in links)]
    expected = np.average(matchings, axis=0, weights=[odds[x].prod() for x in matchings])
    np.testing.assert_allclose(compute_link_probabilities(links, np.log(odds)), expected)


def test_spline_equals_dense_least_squares(rng):
    seconds = np.cumsum(rng.uniform(0.03, 1, 12))
    values = rng.normal(size=(12, 2))
    weights = rng.uniform(0.1, 1, 12)
    slopes = np.diff(np.eye(12), axis=0) / np.diff(seconds)[:, None]
    spans = (seconds[2:] - seconds[:-2])[:, None] / 2
    accelerations = np.diff(slopes, axis=0) / spans
    system = np.diag(weights) + 0.4**4 * accelerations.T @ (spans * accelerations)
    expected = np.linalg.solve(system, weights[:, None] * values)
    np.testing.assert_allclose(fit_spline(seconds, values, weights, 0.4), expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("outfits, clock_error", [(None, 1), ([0, 0], 1), (None, 5)])
def test_identities_survive_a_crossing_with_occlusion(seed, outfits, clock_error):
    """Also in identical clothes, and with a frame rate that is five times too high."""
    paths = [make_path(20, 65), make_path(740, -60, top=96)]
    scan, people = make_scan(paths, {(1, frame) for frame in range(26, 35)}, outfits, seed=seed)
    scan = dataclasses.replace(
        scan, seconds=scan.seconds / clock_error, speeds=scan.speeds * clock_error
    )
    assert list_tracks_by_person(scan, people) == [{1}, {2}]
    tracks = run_tracker(scan).tracks
    assert compute_iou(tracks.boxes[tracks.track == 2], paths[1]).min() > 0.7


def test_appearance_resolves_ambiguous_motion():
    """Two people meet, are occluded together, and each walks back."""
    progress = np.minimum(np.minimum(SECONDS, 10 - SECONDS), 4.3)
    paths = [make_path(0, 0), make_path(0, 0)]
    paths[0][:, 0] = 130 + 65 * progress
    paths[1][:, 0] = 710 - 65 * progress
    scan, people = make_scan(paths, set(itertools.product((0, 1), range(22, 31))))
    assert list_tracks_by_person(scan, people) == [{1}, {2}]


def test_camera_shake_is_compensated(rng):
    paths = [make_path(start, 40) for start in (100, 150, 200)]
    shifts = np.diff(rng.normal(0, 25, (FRAME_COUNT + 1, 2)), axis=0)
    scan, people = make_scan(paths, outfits=[0] * 3, shifts=shifts)
    assert list_tracks_by_person(scan, people) == [{1}, {2}, {3}]
    tracks = run_tracker(scan).tracks
    assert compute_iou(tracks.boxes, scan.detections.boxes).min() > 0.6


@pytest.mark.parametrize("confidences", [(0.8, 0.998, 0.998), (0.4, 0.9, 0.9), (0.3, 0.6, 0.6)])
def test_low_confidence_walker_is_kept(confidences):
    paths = [make_path(20, 65), make_path(800, -60, top=200), make_path(100, 50, top=300)]
    assert list_tracks_by_person(*make_scan(paths, confidences=confidences)) == [{1}, {2}, {3}]


def test_brief_person_is_kept_and_weak_clutter_is_counted_as_rejected():
    railing = np.tile([600.0, 20, 50, 45], (FRAME_COUNT, 1))
    paths = [make_path(300, 0), limit_path(make_path(20, 60, top=110), 20, 22), railing]
    missed = {(2, frame) for frame in range(1, FRAME_COUNT + 1, 3)}
    scan, people = make_scan(paths, missed, confidences=(0.85, 0.85, 0.25))
    assert list_tracks_by_person(scan, people) == [{1}, {2}, {NO_TRACK}]
    result = run_tracker(scan)
    assert result.rejected_count == 1
    assert result.confidences[1] > result.confidences[2] >= TrackerConfig.min_confidence
    assert len(run_tracker(scan, min_confidence=0.0).confidences) == 3


def test_weak_clutter_in_an_empty_scene_is_no_person():
    missed = {(0, frame) for frame in range(1, FRAME_COUNT + 1, 2)}
    scan, _ = make_scan([make_path(300, 0)], missed, confidences=0.2)
    assert not len(run_tracker(scan).tracks)


def test_overlapping_duplicate_does_not_split_a_track():
    paths = [limit_path(make_path(20, 60), 1, 31), limit_path(make_path(32, 60), 30, FRAME_COUNT)]
    tracks = run_tracker(make_scan(paths, outfits=[0, 0])[0]).tracks
    assert tracks.frame.tolist() == list(range(1, FRAME_COUNT + 1))
    assert set(tracks.track) == {1}


def test_tracks_that_alternate_on_one_person_are_merged():
    """For 3 s the detector returns a box on either side of the person, and sometimes both."""
    paths = [limit_path(make_path(20, 60), 1, 40), limit_path(make_path(36, 60), 25, FRAME_COUNT)]
    missed = {(0, frame) for frame in range(26, 40, 3)} | {(1, frame) for frame in range(27, 40, 3)}
    scan, _ = make_scan([*paths, make_path(800, -10, top=300)], missed, outfits=[0, 0, 1])
    assert len(run_tracker(scan).confidences) == 2


def test_companions_in_identical_clothes_stay_two_tracks():
    paths = [make_path(20, 20), limit_path(make_path(38, 20), 10, 50), make_path(800, -10, top=300)]
    track_sets = list_tracks_by_person(*make_scan(paths, outfits=[0, 0, 1]))
    assert track_sets == [{1}, {3}, {2}]


def test_height_of_a_track_ignores_boxes_without_legs():
    body = make_path(20, 60)
    partial = body.copy()
    partial[::3, 3] *= 0.7
    tracks = run_tracker(make_scan([partial])[0]).tracks
    np.testing.assert_allclose(tracks.boxes[5:-5, [1, 3]], body[5:-5, [1, 3]], atol=2.5)


@pytest.mark.parametrize("torso_confidence", [0.6, 0.95])
def test_torso_box_and_body_box_are_one_person(torso_confidence):
    body = make_path(20, 60)
    torso = limit_path(body * [1, 1, 1, 0.55], 25, 35)
    scan, _ = make_scan([body, torso], confidences=(0.85, torso_confidence))
    tracks = run_tracker(scan).tracks
    assert set(tracks.track) == {1}
    assert compute_iou(tracks.boxes, body).min() > 0.6


def test_tracks_continue_when_the_footage_turns_greyscale(rng):
    paths = [make_path(20, 65), make_path(800, -60, top=200), make_path(100, 50, top=300)]
    scan, people = make_scan(paths)
    is_greyscale = scan.detections.frame > 30
    shifted = scan.embeddings + is_greyscale[:, None] * rng.normal(0, 0.4, 32)
    embeddings = normalise_rows(shifted).astype("f2")
    scan = dataclasses.replace(scan, embeddings=embeddings, is_greyscale=is_greyscale)
    assert list_tracks_by_person(scan, people) == [{1}, {2}, {3}]


def test_no_track_bridges_a_pause_between_event_clips():
    """After the pause, another person happens to continue the first one's path."""
    path = make_path(20, 60)
    scan, people = make_scan([limit_path(path, 1, 30), limit_path(path, 31, FRAME_COUNT)])
    scan = dataclasses.replace(scan, seconds=SECONDS + 10 * (np.arange(FRAME_COUNT) >= 30))
    assert list_tracks_by_person(scan, people) == [{1}, {2}]


def test_time_lapse_keeps_everyone_and_mixes_nobody(rng):
    paths = [make_path(0, 0, top) for top in (100, 105, 110)]
    for path in paths:
        path[:, 0] = rng.uniform(50, 800, FRAME_COUNT)
    scan, people = make_scan([limit_path(path, 1, 12) for path in paths])
    scan = dataclasses.replace(scan, seconds=5.0 * np.arange(FRAME_COUNT), speeds=np.empty(0))
    track_sets = list_tracks_by_person(scan, people)
    assert NO_TRACK not in set.union(*track_sets)
    assert len(set.union(*track_sets)) == sum(map(len, track_sets))


def test_person_who_leaves_and_returns_starts_a_new_track():
    path = make_path(0, 0)
    path[:, 0] = 70 * (np.abs(SECONDS - 6) - 1.5)
    path[path[:, 0] < 0] = np.nan
    assert list_tracks_by_person(*make_scan([path])) == [{1, 2}]


def test_tracks_do_not_depend_on_the_resolution():
    scan, _ = make_scan([make_path(20, 65), make_path(740, -60, top=96)])
    doubled = dataclasses.replace(scan.detections, boxes=2 * scan.detections.boxes)
    result = track_scan(dataclasses.replace(scan, detections=doubled), (800, 1800), TrackerConfig())
    np.testing.assert_allclose(result.tracks.boxes, 2 * run_tracker(scan).tracks.boxes, atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_random_detections_give_at_most_one_box_per_track_and_frame(seed):
    rng = np.random.default_rng(seed)
    paths = rng.uniform([0, 0, 10, 20], [200, 60, 80, 120], (1 + seed, FRAME_COUNT, 4))
    paths[:, 1:][rng.random((1 + seed, FRAME_COUNT - 1)) < 1 - seed / 8] = np.nan
    scan, _ = make_scan(paths, confidences=rng.random(1 + seed) * (seed > 1))
    tracks = run_tracker(scan, min_confidence=0.0).tracks
    assert len(set(zip(tracks.frame, tracks.track, strict=True))) == len(tracks) > 0
    assert np.isfinite(tracks.boxes).all()


@pytest.mark.parametrize(
    "name, value", [("min_confidence", 45), ("max_gap", np.nan), ("detector_size", 8)]
)
def test_invalid_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value}"):
        TrackerConfig(**{name: value})
