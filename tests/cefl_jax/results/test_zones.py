import json

import numpy as np
import pandas as pd
import pytest
import shapely

import cefl_jax
from cefl_jax.cli import main
from cefl_jax.results.zone_events import Trajectory, find_crossings, find_visits

TILL = [[90, 150], [230, 150], [230, 240], [90, 240]]
DOOR = [[125, 240], [125, 0]]


def write_zones(result, **sections):
    (result.path / "zones.json").write_text(json.dumps({"cameras": {"Gate": sections}}))


def make_trajectory(xs, y=200):
    points = np.column_stack([xs, np.full(len(xs), y)]).astype(float)
    return Trajectory(np.arange(len(xs), dtype=float), points, np.full(len(xs), 100.0))


def test_counts_match_the_known_trajectories(walking_result):
    empty_zone = [[0, 0], [9, 0], [9, 9]]
    write_zones(walking_result, zones={"till": TILL, "roof": empty_zone}, lines={"door": DOOR})
    counts = cefl_jax.count_zones(walking_result.path)
    assert counts.zones[["zone", "visits", "people"]].to_numpy().tolist() == [
        ["till", 3, 2],
        ["roof", 0, 0],
    ]
    np.testing.assert_allclose(counts.visits.dwell_seconds.sort_values(), [2, 2, 4])
    assert counts.crossings.direction.tolist() == ["right", "left"]
    np.testing.assert_allclose(counts.crossings.seconds, [1.5, 22.5])
    assert counts.crossings.time[0] == pd.Timestamp("2027-01-10T09:00:01.5Z")
    assert counts.lines.crossings.tolist() == [1, 1]


def test_command_escapes_names_and_replaces_only_its_own_files(walking_result, tmp_path, capsys):
    poster = [[135, 90], [185, 90], [185, 210], [135, 210]]
    write_zones(walking_result, zones={"=<b>$^$": TILL}, ignore={"poster": poster})
    for _ in range(2):
        main(["zones", str(walking_result.path)])
    assert "median_seconds" in capsys.readouterr().out
    page = (walking_result.path / "zones/report.html").read_text()
    assert "=&lt;b&gt;$^$" in page
    assert page.count("data:image/png") == 2
    assert "gate,'=<b>$^$,2,1," in (walking_result.path / "zones/zones.csv").read_text()
    (tmp_path / "visits.csv").write_text("the user's own")
    with pytest.raises(cefl_jax.InputError, match=r"visits\.csv exists"):
        cefl_jax.count_zones(walking_result.path, out=tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_jitter_on_a_boundary_counts_once(seed):
    jitter = np.random.default_rng(seed).uniform(-8, 8, 200)
    crossing = make_trajectory([60, 90, *(125 + jitter), 160, 190])
    assert [x for _, x in find_crossings(crossing, shapely.LineString(DOOR))] == ["right"]
    visit = make_trajectory([20, *(90 + jitter), 20])
    assert len(list(find_visits(visit, shapely.Polygon(TILL)))) == 1


@pytest.mark.parametrize("seed", range(5))
def test_net_crossings_equal_the_change_of_side(seed):
    xs = 125 + np.random.default_rng(seed).normal(0, 9, 300).cumsum()
    directions = [x for _, x in find_crossings(make_trajectory(xs), shapely.LineString(DOOR))]
    expected = int(xs[-1] > 125) - int(xs[0] > 125)
    assert directions.count("right") - directions.count("left") == expected


def test_passing_beyond_the_end_of_a_line_is_not_a_crossing():
    assert not list(find_crossings(make_trajectory([60, 190], y=300), shapely.LineString(DOOR)))


def test_direction_does_not_depend_on_the_order_of_points():
    descent = Trajectory(np.array([0.0, 1]), np.array([[50.0, 0], [50, 100]]), np.full(2, 50.0))
    for points in [[0, 40], [99, 60]], [[99, 60], [0, 40]]:
        assert [x for _, x in find_crossings(descent, shapely.LineString(points))] == ["down"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ('{"zones": {"a": [[0.1, 0.1], [0.9, 0.1], [0.9, 0.9]]}}', "must be in pixels"),
        ('{"zones": {"a": [[0, 0], [9, 9], [9, 0], [0, 9]]}}', "Self-intersection"),
        ('{"zones": {"a": [[900, 0], [990, 0], [990, 90]]}}', "outside the 320x240 frame"),
        ('{"lines": {"a": [[0, 0], [9, 9], [9, 0]]}}', "list of 2"),
        ('{"lines": {"a": [[0, 0], [9, 9]], "a": [[1, 0], [9, 9]]}}', "'a' is repeated"),
        ('{"line": {}}', "accepts the keys zones, lines, ignore"),
        ("{,}", "not valid JSON"),
    ],
)
def test_invalid_zones_raise_before_any_output(walking_result, sections, message):
    (walking_result.path / "zones.json").write_text(f'{{"cameras": {{"gate": {sections}}}}}')
    with pytest.raises(cefl_jax.InputError, match=message):
        cefl_jax.count_zones(walking_result.path)
    assert not (walking_result.path / "zones").exists()
