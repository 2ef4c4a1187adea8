import shutil

import numpy as np
import pandas as pd
import pytest

import cefl_jax
from cefl_jax.cli import main


def test_tables_apply_corrections_and_omit_false_positives(walking_result, set_person):
    set_person(walking_result, 2, "Guard")
    set_person(walking_result, 3, "?")
    results = cefl_jax.load_results(walking_result.path)
    expected_columns = "camera frame seconds track person x y w h confidence time"
    assert list(results.boxes.columns) == expected_columns.split()
    assert results.boxes.groupby("track").size().to_dict() == {"1": 41, "2": 41, "3": 41}
    np.testing.assert_allclose(results.boxes.seconds, (results.boxes.frame - 1) / 10)
    assert results.tracks.person.fillna("missing").tolist() == ["1", "Guard", "missing"]
    assert results.people.person.tolist() == ["1", "Guard"]
    assert results.people.track_seconds.tolist() == [4, 4]
    assert results.people.start_time[1] == pd.Timestamp("2027-01-10T09:00:20Z")


def test_start_time_override_sets_the_time_zone(walking_result):
    results = cefl_jax.load_results(walking_result.path, {"Gate": "2027-03-01 08:00+01:00"})
    assert results.tracks.end_time[0].isoformat() == "2027-03-01T08:00:04+01:00"


@pytest.mark.parametrize(
    ("start_times", "message"),
    [
        ({"gate": "2027-03-01 08:00"}, "with a UTC offset"),
        ({"gate": "01/03/2027"}, "ISO 8601"),
        ({"hall": "2027-03-01 08:00Z"}, "the cameras are gate"),
        ({"gate": "2027-03-01 08:00Z", "Gate": "2027-03-01 09:00Z"}, "one camera twice"),
    ],
)
def test_ambiguous_start_time_raises(walking_result, start_times, message):
    with pytest.raises(cefl_jax.InputError, match=message):
        cefl_jax.load_results(walking_result.path, start_times)


def test_repeated_start_option_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(
            ["zones", "monday", "--start=gate=2027-03-01T08:00Z", "--start=gate=2027-03-01T09:00Z"]
        )
    assert "the camera 'gate' is given twice" in capsys.readouterr().err


def test_timestamps_are_interpolated_for_released_directories(walking_result, capsys):
    shutil.rmtree(walking_result.path / ".cameras")
    boxes = cefl_jax.load_results(walking_result.path).boxes
    np.testing.assert_allclose(boxes.seconds, (boxes.frame - 1) / 10)
    assert "time" not in boxes
    assert "interpolated" in "".join(capsys.readouterr())
