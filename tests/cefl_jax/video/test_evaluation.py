import numpy as np
import pytest

from cefl_jax import InputError
from cefl_jax.video.detections import Detections
from cefl_jax.video.evaluation import read_ground_truth
from cefl_jax.video.metrics import score_tracks


def generate_sequence(seed):
    """Returns crowded ground truth with distractors, and tracks with misses and ID switches."""
    rng = np.random.default_rng(seed)
    frames, people = np.indices((40, 8)).reshape(2, -1) + 1
    positions = (
        rng.uniform(0, 90, (9, 2))[people] + rng.normal(0, 1, (9, 2))[people] * frames[:, None]
    )
    classes = np.array([0, 1, 1, 1, 1, 1, 1, 7, 3])[people]
    sizes = np.tile([30, 70], (len(frames), 1))
    truth = np.c_[frames, people, positions, sizes, classes == 1, classes, np.ones(len(frames))]
    tracks = np.c_[truth[:, :6], np.ones(len(truth))]
    tracks[:, 1] = (people + (frames > 25) * (people < 4) * 8 + 2 * (frames > 10)) % 20 + 1
    tracks[:, 2:6] += rng.normal(0, 4, (len(tracks), 4))
    is_tracked = (rng.random(len(tracks)) > 0.15) & (frames != 20)
    return truth[frames != 30].round(2), tracks[is_tracked].round(2)


def score_rows(directory, truth, tracks):
    np.savetxt(directory / "gt.txt", truth, "%g", ",")
    return score_tracks(read_ground_truth(directory / "gt.txt"), Detections.from_rows(tracks))


def test_one_id_switch_halfway_has_the_scores_of_the_definitions(tmp_path):
    truth = np.c_[np.arange(1, 11), np.tile([1, 5, 5, 20, 50, 1], (10, 1))]
    tracks = truth.copy()
    tracks[5:, 1] = 2
    assert score_rows(tmp_path, truth, tracks) == pytest.approx(
        (0.5**0.5, 1, 0.5, 0.5, 0.9, 1, 0, 0)
    )
    assert score_rows(tmp_path, truth, tracks[:0]) == (0, 0, 0, 0, 0, 0, 0, 10)


def test_scores_equal_those_recorded_from_trackers_eval(tmp_path):
    scores = score_rows(tmp_path, *generate_sequence(0))
    assert (scores.hota, scores.idf1, scores.mota) == pytest.approx(
        (0.32883747438, 0.43534482759, 0.53846153846), abs=1e-9
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_scores_equal_trackers_eval(tmp_path, seed):
    oracle = pytest.importorskip("trackers.eval")
    truth, tracks = generate_sequence(seed)
    scores = score_rows(tmp_path, truth, tracks)
    np.savetxt(tmp_path / "tracks.txt", tracks, "%g", ",")
    expected = oracle.evaluate_mot_sequence(
        tmp_path / "gt.txt", tmp_path / "tracks.txt", ["HOTA", "Identity", "CLEAR"]
    )
    assert (scores.hota, scores.idf1, scores.mota) == pytest.approx(
        (expected.HOTA.HOTA, expected.Identity.IDF1, expected.CLEAR.MOTA), abs=1e-9
    )


@pytest.mark.parametrize("extra_columns", ["", ",1,-1,-1,-1", ",1,-4.2,7.1,0", " 1 1 0.5"])
def test_mot15_and_other_ground_truth_layouts_are_scored(tmp_path, extra_columns):
    text = f"\ufeff2,1,5,5,20,50{extra_columns}\r\n1,1,5,5,20,50{extra_columns}\r\n\r\n"
    (tmp_path / "gt.txt").write_text(text, encoding="utf-8")
    truth = read_ground_truth(tmp_path / "gt.txt")
    assert truth.detections.frame[truth.is_scored].tolist() == [1, 2]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "empty"),
        ("1,1,5,5", "6 finite numbers"),
        ("1,1,5,5,20,tall", "tall"),
        ("1,-1,5,5,20,50", "file of detections"),
        ("1,1,5,5,20,50,1,3,1", "no box of class 1"),
    ],
)
def test_invalid_ground_truth_is_refused(tmp_path, text, message):
    (tmp_path / "gt.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_ground_truth(tmp_path / "gt.txt")
