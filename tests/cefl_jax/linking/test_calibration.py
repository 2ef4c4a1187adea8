"""Relations between cameras are found where they exist, and only there."""

import dataclasses
import json

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.video.generated_sites import SiteSettings, generate_site, project_ground_points
from cefl_jax.linking import CameraCalibration, ClockPriors, LinkerConfig, link_tracks
from cefl_jax.linking.homography import compute_transfer_errors
from cefl_jax.linking.trajectories import PointPairs
from cefl_jax.linking.transit import estimate_transit
from reid_core.errors import InputError

TWO_SQUARES = SiteSettings(person_count=80, square_count=2, squares_per_person=2, duration=900)


def score_linking(site, **options):
    result = link_tracks(site.table, **options)
    return adjusted_rand_score(site.people, result.identities), result.calibration


def score_appearance(site):
    return score_linking(site, config=LinkerConfig(use_time=False))[0]


def replace_columns(site, **columns):
    return site._replace(table=dataclasses.replace(site.table, **columns))


def delay_tracks(site, delays):
    boxes = site.table.boxes
    boxes = boxes._replace(times=boxes.times + delays[boxes.tracks])
    return replace_columns(site, seconds=site.table.seconds + delays[:, None], boxes=boxes)


@pytest.mark.parametrize("time_unit", ["seconds", "frames"])
def test_offset_and_homography_are_recovered_from_tracks(rng, time_unit):
    site = generate_site(SiteSettings(max_clock_offset=600, track_noise=0.95), rng)
    rate = 1
    if time_unit == "frames":
        rate = 25
        boxes = site.table.boxes._replace(times=site.table.boxes.times * rate)
        site = replace_columns(site, frames=site.table.seconds * rate, seconds=None, boxes=boxes)
    score, calibration = score_linking(site)
    assert score > 0.97 > score_appearance(site) and calibration.time_unit == time_unit
    offset = calibration.clocks["camera1"].offset / rate
    assert offset == pytest.approx(np.diff(site.clock_offsets)[0], abs=0.04)
    positions = rng.uniform(-4, 4, (50, 2))
    first, second = (project_ground_points(positions, view) for view in (0, 1))
    mapped = np.c_[first[0], np.ones(50)] @ calibration.overlaps[0].homography.T
    assert (np.abs(mapped[:, :2] / mapped[:, 2:] - second[0]).max(1) < 0.05 * second[1]).all()


def test_sampson_error_approximates_the_nearest_exact_correspondence():
    # Under x' = 3x, the residual 10 is split between both images in the ratio 3 : 1.
    points = PointPairs(np.array([[[10.0, 0, 100]]]), np.array([[[40.0, 0, 100]]]))
    expected = np.sqrt(2) * np.hypot(3, 1) / 100
    assert compute_transfer_errors(np.diag([3.0, 3, 1]), points) == pytest.approx([expected])


def test_given_offsets_are_kept_and_wrong_file_times_are_overruled(rng):
    site = generate_site(SiteSettings(max_clock_offset=100), rng)
    given = dict(zip(site.table.camera_names, site.clock_offsets, strict=True))
    calibration = score_linking(site, clocks=ClockPriors(given))[1]
    assert calibration.clocks == {name: (offset, "given") for name, offset in given.items()}
    assert calibration.overlaps[0].offset == given["camera0"] - given["camera1"]
    clocks = score_linking(site, clocks=ClockPriors({}, {"camera0": 0, "camera1": 3600}))[1].clocks
    assert clocks["camera1"] == (pytest.approx(np.diff(site.clock_offsets)[0], abs=0.04), "overlap")


def test_transit_times_are_learnt_between_cameras_that_do_not_overlap(rng):
    site = generate_site(dataclasses.replace(TWO_SQUARES, track_noise=1.05), rng)
    score, calibration = score_linking(site)
    assert [overlap[:2] for overlap in calibration.overlaps] == [
        ("camera0", "camera1"),
        ("camera2", "camera3"),
    ]
    transit = next(x for x in calibration.transits if x[:2] == ("camera0", "camera2"))
    assert (transit.forward_time, transit.backward_time) == pytest.approx((31.5, 31.5), abs=2)
    without_boxes = score_linking(replace_columns(site, boxes=None))[0]
    assert score >= without_boxes > score_appearance(site) + 0.05


def test_return_time_to_one_camera_is_learnt(rng):
    site = generate_site(dataclasses.replace(TWO_SQUARES, square_count=1, track_noise=0.4), rng)
    transit = next(x for x in score_linking(site)[1].transits if x[:2] == ("camera0", "camera0"))
    assert transit.forward_time == pytest.approx(31.5, abs=2)


def test_same_people_on_another_day_give_no_relation(rng):
    site = generate_site(SiteSettings(), rng)
    site = delay_tracks(site, site.table.cameras * rng.uniform(0, 1000, len(site.people)))
    score, calibration = score_linking(site)
    assert not calibration.overlaps and not calibration.transits
    assert score == score_appearance(site)


def test_other_building_gives_no_relation(rng):
    site = generate_site(SiteSettings(square_count=2, person_count=100), rng)
    calibration = score_linking(site)[1]
    pairs = {relation[:2] for relation in (*calibration.overlaps, *calibration.transits)}
    assert pairs == {("camera0", "camera1"), ("camera2", "camera3")}


@pytest.mark.parametrize(
    "settings",
    [
        SiteSettings(person_count=5),
        SiteSettings(heading_range=0, path_spread=0),
        SiteSettings(heading_range=0, path_spread=0, speed_range=(1.3, 1.3), duration=2000),
        SiteSettings(heading_range=0, speed_range=(1.3, 1.3)),
    ],
    ids=["few people", "one line", "one line at one speed", "uniform flow"],
)
def test_undetermined_geometry_gives_no_overlap(rng, settings):
    site = generate_site(settings, rng)
    score, calibration = score_linking(site)
    assert not calibration.overlaps and score >= score_appearance(site)


@pytest.mark.parametrize(
    "compute_shift",
    [lambda times: 400 * np.sin(times / 7), lambda times: 300 * (times > 500)],
    ids=["pans", "is moved near the end"],
)
def test_moving_camera_gives_no_overlap(rng, compute_shift):
    site = generate_site(SiteSettings(person_count=120, duration=600), rng)
    tracks, times, boxes = site.table.boxes
    boxes[:, 0] += site.table.cameras[tracks] * compute_shift(times)
    score, calibration = score_linking(site)
    assert not calibration.overlaps and score >= score_appearance(site)


@pytest.mark.parametrize("traffic", ["even", "bursts", "whole minutes"])
def test_transit_test_accepts_no_random_matches(rng, traffic):
    site = generate_site(SiteSettings(duration=600), rng)
    config = LinkerConfig(significance_level=0.01)
    accepted_count = 0
    for _ in range(40):
        times = rng.uniform(0, 600, 120)
        if traffic != "even":
            times = times // 200 * 200 + (rng.uniform(0, 5, 120) if traffic == "bursts" else 0)
        table = dataclasses.replace(site.table, seconds=np.c_[times, times])
        matches = np.c_[np.arange(60), 60 + rng.permutation(60)]
        accepted_count += estimate_transit(table, (0, 1), matches, [0.0], None, config) is not None
    assert accepted_count <= 1


def test_stored_calibration_helps_few_people_and_is_dropped_once_it_is_wrong(rng):
    calibration = score_linking(generate_site(SiteSettings(), rng))[1]
    stored = CameraCalibration.from_json(json.loads(json.dumps(calibration.to_json())))
    assert stored.to_json() == calibration.to_json()
    site = generate_site(SiteSettings(person_count=7, max_clock_offset=50, track_noise=0.4), rng)
    assert not score_linking(site)[1].overlaps
    score, confirmed = score_linking(site, calibration=stored)
    offset = confirmed.clocks["camera1"].offset
    assert score == 1 and offset == pytest.approx(np.diff(site.clock_offsets)[0], abs=0.1)
    site.table.boxes.boxes[:, 0] += 300 * site.table.cameras[site.table.boxes.tracks]
    assert not score_linking(site, calibration=stored)[1].overlaps


FORMAT_1 = """{"format": 1, "time_unit": "seconds",
  "clocks": {"a": {"offset": 0.0, "source": "unknown"}, "b": {"offset": 2.0, "source": "overlap"}},
  "overlaps": [{"first_camera": "a", "second_camera": "b", "offset": -2.0,
    "homography": [[1, 0, 5], [0, 1, 0], [0, 0, 1]], "match_count": 20, "inlier_count": 18,
    "chance_rate": 0.03, "match_error": 0.05, "match_error_scale": 0.3, "impostor_error": 1.5,
    "outlier_rate": 0.1}],
  "transits": [{"first_camera": "a", "second_camera": "b", "offset": -2.0, "gaps": [-3, 4],
    "match_count": 2, "log10_evidence": 5.0, "forward_count": 1, "forward_time": 3.0,
    "backward_time": 2.0}]}"""


def test_format_1_is_read_and_written_unchanged():
    calibration = CameraCalibration.from_json(json.loads(FORMAT_1))
    assert calibration.overlaps[0].inlier_count == 18 and calibration.transits[0].forward_time == 3
    assert calibration.to_json() == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    "old, new",
    [
        ('"format": 1', '"format": 2'),
        ("[-3, 4]", "[]"),
        ("[1, 0, 5]", "[NaN, 0, 5]"),
        ('"gaps"', '"other"'),
        ('"b": {', '"c": {'),
    ],
)
def test_malformed_calibration_raises_input_error(old, new):
    with pytest.raises(InputError, match="calibration"):
        CameraCalibration.from_json(json.loads(FORMAT_1.replace(old, new)))
