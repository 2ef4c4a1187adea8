"""Open-set rejection: impostors in any mix of views, non-walking shapes, and two-person clips."""

import numpy as np
import pytest

from benchmarks.gait.robustness import draw_moving_shape
from topo_gait import Recognizer, UnusableWalk, generate_walk
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.descriptors import extract_gait_features
from topo_gait.recognition.enrolment import Enrolment
from topo_gait.recognition.open_set import estimate_threshold, raise_threshold


def pad_columns(frames, left):
    """Widens the frames by 200 columns, of which `left` are on the left."""
    return np.pad(frames, [(0, 0), (0, 0), (left, 200 - left)])


@pytest.fixture(scope="module")
def population_features():
    """The features of one walk for each of 120 synthetic people."""
    walks = map(generate_walk, range(1000, 1120))
    return [extract_gait_features(preprocess_walk(walk)) for walk in walks]


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.2])
def test_threshold_bounds_false_match_rate_of_normal_scores(rate):
    calibration_scores, test_scores = np.random.default_rng(0).normal(0.6, 0.08, (2, 20_000))
    threshold = estimate_threshold(calibration_scores, 500, rate)
    assert rate / 10 < np.mean(test_scores >= threshold.score) <= rate


@pytest.mark.parametrize("person_count", [2, 5, 10, 25])
def test_false_match_rate_holds_with_one_walk_per_person(population_features, person_count):
    rng = np.random.default_rng(0)
    is_accepted = []
    for _ in range(8):
        walks = [population_features[index] for index in rng.permutation(len(population_features))]
        ranker = Enrolment().add_walks(walks[:person_count], range(person_count)).fit_ranker()
        results = ranker.identify_walks(walks[person_count:], top=1, false_match_rate=0.01)
        is_accepted += [result.label is not None for result in results]
    assert np.mean(is_accepted) <= 0.01


def test_threshold_rises_with_held_out_impostor_scores():
    """A population of similar people must raise the threshold, even for noisy masks."""
    enrolled, impostors = np.split(np.random.default_rng(0).normal(0.7, 0.05, 20_050), [50])
    base = estimate_threshold(np.empty(0), 9, 0.01)
    assert np.mean(impostors >= raise_threshold(base, enrolled, 0.55, 0.01).score) <= 0.01
    assert raise_threshold(base, enrolled - 0.16, 0.55, 0.01) == base


def test_one_person_view_group_rejects_impostors(get_walk):
    recognizer = Recognizer().fit([*map(get_walk, range(4)), get_walk(4, view=0)], range(5))
    impostors = [get_walk(person, view=0) for person in range(20, 26)]
    assert [recognizer.identify(walk).label for walk in impostors] == [None] * 6
    assert recognizer.identify(get_walk(4, 1, view=0)).label == 4
    assert recognizer.identify(get_walk(2, 1)).label == 2


def test_small_view_group_does_not_rank_first_for_low_quality_probes(get_walk):
    walks = [*map(get_walk, range(8)), get_walk(8, view=30), get_walk(9, view=30)]
    probes = [get_walk(person, 1, height=24, frames_a_stride=6) for person in range(8)]
    assert Recognizer().fit(walks, range(10)).predict(probes).max() < 8


def test_enrolling_second_view_does_not_change_first_view_results(get_walk, tmp_path):
    recognizer = Recognizer().fit(map(get_walk, range(5)), range(5))
    expected = [recognizer.identify(get_walk(person, 1), top=1) for person in range(5)]
    recognizer.add([get_walk(person, view=0) for person in range(5)], range(5)).save(tmp_path / "g")
    recognizer = Recognizer.load(tmp_path / "g")
    assert [recognizer.identify(get_walk(person, 1), top=1) for person in range(5)] == expected
    assert [result.label for result in expected] == [*range(5)]
    assert recognizer.identify(get_walk(4, 1, view=0)).label == 4


def test_basis_reports_unenrolled_view(recognizer, get_walk):
    assert "view does not seem to be enrolled" in recognizer.identify(get_walk(1, view=0)).basis
    assert "view does not" not in recognizer.identify(get_walk(25)).basis


@pytest.mark.parametrize(
    ("shape", "amplitude"), [("rectangle", 0), ("rectangle", 5), ("ellipse", 5)]
)
def test_non_walking_shape_is_rejected(recognizer, shape, amplitude):
    frames = draw_moving_shape(shape, 14, amplitude)
    result = recognizer.identify(frames, false_match_rate=0.5)
    assert result.label is None and "not applied" in result.basis
    with pytest.warns(UserWarning, match="skipped walk 0"):
        assert not Recognizer().add([frames], ["box"]).people


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: np.maximum(pad_columns(a, 0), pad_columns(b, 200)),
        lambda a, b: np.maximum(pad_columns(a, 0), pad_columns(b, 36)),
        lambda a, b: np.maximum(a, b[:, :, ::-1]),
        lambda a, b: np.maximum(a, np.pad(b[:, ::2, ::2], [(0, 0), (0, 43), (0, 101)])),
        lambda a, b: np.vstack([a, b]),
        lambda a, b: np.vstack([a, b[:, :, ::-1]]),
    ],
    ids=["apart", "close", "passing", "distant", "consecutive", "consecutive and opposite"],
)
def test_two_person_clip_raises_unusable_walk(recognizer, get_walk, combine):
    with pytest.raises(UnusableWalk, match="two people"):
        recognizer.identify(combine(get_walk(1, 1), get_walk(4, 1)))


def test_static_object_and_repeated_crossing_are_not_a_second_person(recognizer, get_walk):
    with_static_object = pad_columns(get_walk(1, 1), 60)
    with_static_object[:, 30:80, 10:16] = 255
    for frames in with_static_object, np.vstack([get_walk(1, 1), get_walk(1, 2)]):
        assert recognizer.identify(frames).label == 1


def test_track_with_identity_switch_is_unknown(recognizer, get_walk):
    track = np.vstack([pad_columns(get_walk(1, 1), 115), pad_columns(get_walk(4, 1), 0)])
    result = recognizer.identify(track, false_match_rate=0.5)
    assert result.label is None and "different people" in result.basis
