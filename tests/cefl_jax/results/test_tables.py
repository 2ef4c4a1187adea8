import csv
import json
import re

import numpy as np
import pytest

import cefl_jax
from cefl_jax import Crops, InputError, Record
from cefl_jax.cli import main
from cefl_jax.data.discovery.crop_sources import find_crops
from cefl_jax.data.records import CropLocation
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.reports import people_report as report
from cefl_jax.results.writer import regenerate_report, write_results
from reid_core.workdir import Workdir

SPAN_COLUMNS = ["first_frame", "last_frame", "start_seconds", "end_seconds"]


def read_table(result_directory):
    return list(csv.reader((result_directory.path / "people.csv").read_text().splitlines()))


def read_people(result_directory):
    return {track[:2]: track.person for track in result_directory.read_tracks()}


def test_global_ids_follow_the_order_of_appearance(result_directory):
    assert read_table(result_directory) == [
        ["person", "camera", "track", *SPAN_COLUMNS, "confidence"],
        ["1", "gate", "2", "1", "20", "0.1", "2", ""],
        ["2", "'=hall", "007", "5", "9", "0.5", "0.9", ""],
        ["3", "gate", "1", "30", "40", "3", "4", ""],
        ["3", "'=hall", "1", "700", "900", "70", "90.25", ""],
    ]
    assert "<h1>3 people</h1>" in (result_directory.path / "report.html").read_text()
    assert not result_directory.is_corrected()


def test_moved_directory_resolves_its_crop_paths(result_directory, tmp_path):
    moved = result_directory.path.rename(tmp_path / "moved")
    records = list(find_crops(moved).records())
    location = CropLocation(899, 89.9, -1, 4, 20.5, 60)
    assert len(records) == 8
    assert Record(str(moved / "crops/=hall/1/899.jpg"), "=hall", "3", "1", location) in records


@pytest.mark.parametrize(
    "text",
    [
        "person,camera,track\nAna,gate,2\n-1,'=hall,007\nAna,gate,1\n,'=hall,1\n",
        "\ufeffMonday\r\n\r\nTrack;Camera;Person;start_seconds;Notes\r\n2;Gate;Ana;0,1;tall\r\n"
        "7;=hall;-1.0;;\r\n1.0;gate;ana\xa0;3;\r\n1;'=hall;?\r\n;;;;\r\n",
        "person,camera,track\nAna,gate,2\n-1,'=hall,007\nAna,gate,1\n",
    ],
)
def test_corrected_table_is_read_and_never_overwritten(result_directory, text):
    (result_directory.path / "people.csv").write_bytes(text.encode())
    assert read_people(result_directory) == {
        ("gate", "1"): "Ana",
        ("gate", "2"): "Ana",
        ("=hall", "1"): "",
        ("=hall", "007"): "-1",
    }
    metrics = regenerate_report(result_directory)
    assert (result_directory.path / "people.csv").read_bytes() == text.encode()
    assert [metrics[x] for x in ("people", "unknown_tracks", "not_people", "corrected")] == [1] * 4
    assert "<h1>1 person</h1>" in (result_directory.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("person,camera,track\n1,gate,3\n", "line 2: there is no track '3' in the camera 'gate'"),
        ("person,camera,track\n1,gate,1\n2,gate,1\n", "line 3: track 1 is listed again"),
        ("who,camera,track\n1,gate,1\n", "needs a header with 'person'"),
    ],
)
def test_invalid_table_error_names_the_cause(result_directory, text, message):
    (result_directory.path / "people.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        find_crops(result_directory.path)


def test_no_tracks_give_an_empty_table(tmp_path):
    workdir = Workdir(tmp_path, {"task": "track"})
    with workdir.acquire_lock():
        assert write_results(workdir, Crops.of([]), [], [])["people"] == 0
    assert len(read_table(ResultDirectory(tmp_path))) == 1
    assert "<h1>No people</h1>" in (tmp_path / "report.html").read_text()


def test_combined_directories_share_names_but_not_ids_or_tracks(
    result_directory, make_result_directory, tmp_path
):
    tuesday = make_result_directory(tmp_path / "tuesday")
    for result in result_directory, tuesday:
        path = result.path / "people.csv"
        path.write_text(path.read_text().replace("\n1,", "\nAna,"))
    (result_directory.path / "screenshot.png").touch()
    for sources in tmp_path, [result_directory.path, tuesday.path / "people.csv"]:
        crops = find_crops(sources)
        assert (len(crops), crops.track_count(), crops.camera_names()) == (16, 8, ("=hall", "gate"))
        assert set(crops.identities) == {"Ana", "monday/2", "monday/3", "tuesday/2", "tuesday/3"}
    assert find_crops(result_directory.path / "crops/gate").tracks.tolist() == ["1", "1", "2", "2"]


@pytest.fixture
def evaluate(model_directory, capsys):
    def run_evaluate(*arguments):
        main(["evaluate", *map(str, arguments), "--model", str(model_directory), "--json"])
        return json.loads(capsys.readouterr().out)

    return run_evaluate


def test_only_a_corrected_table_gives_accuracy(
    result_directory, evaluate, model_directory, tmp_path, capsys
):
    def evaluate_is_accuracy():
        features = tmp_path / "features.npz"
        main(
            [
                "embed",
                str(result_directory.path),
                "--model",
                str(model_directory),
                f"--out={features}",
                "--force",
            ]
        )
        capsys.readouterr()
        stored = evaluate("--query", features, "--gallery", features)
        assert stored == evaluate(
            "--query", result_directory.path, "--gallery", result_directory.path
        )
        return stored["is_accuracy"], evaluate(result_directory.path)["is_accuracy"]

    assert evaluate_is_accuracy() == (False, False)
    path = result_directory.path / "people.csv"
    path.write_text(path.read_text().replace("\n1,", "\n,"))
    assert evaluate_is_accuracy() == (True, True)


def test_evaluation_excludes_matches_within_a_track(result_directory, evaluate, embedder, refused):
    gate = (
        "--query",
        result_directory.path / "crops/gate",
        "--gallery",
        result_directory.path / "crops/gate",
    )
    with refused("from the query's own track"):
        evaluate(*gate)
    (result_directory.path / "people.csv").write_text(
        "person,camera,track\nAna,gate,1\nAna,gate,2\n"
    )
    assert evaluate(*gate)["protocol"].endswith("own picture and track")
    features = [[0.5], [0.6], [2.5], [3.5]]
    people = list("aaba")
    tracks = ["1", "1", "", ""]
    scores = cefl_jax.evaluate(
        features[:1], ["a"], None, features, people, None, query_tracks=["1"], gallery_tracks=tracks
    )
    assert scores.mean_ap == 0.5


def test_global_ids_of_two_directories_do_not_match(
    result_directory, make_result_directory, evaluate, refused, tmp_path
):
    with refused("none of the query ids"):
        evaluate(
            "--query",
            result_directory.path,
            "--gallery",
            make_result_directory(tmp_path / "tuesday").path,
        )


def test_paginated_report_has_sections_links_and_timelines(result_directory, monkeypatch):
    monkeypatch.setattr(report, "_THUMBNAILS_PER_PAGE", 10)
    (result_directory.path / "people.csv").write_text(
        "person,camera,track\n<b>x,gate,1\n2,gate,2\n10,=hall,1\n-1,=hall,007\n"
    )
    regenerate_report(result_directory)
    pages = [result_directory.path / "report.html", result_directory.path / "report/2.html"]
    texts = [page.read_text() for page in pages]
    titles = [re.findall(r"<h2>(.*?) <", text) for text in texts]
    assert titles == [["&lt;b&gt;x", "Person 2"], ["Person 10", "Not people"]]
    for page, text, other in zip(pages, texts, pages[::-1], strict=True):
        assert {(page.parent / x).resolve() for x in re.findall('href="(.*?)"', text)} == {other}
    bar = re.search(r'left:(.*?)%;width:(.*?)%" title="track 1: 1:10 to 1:30', texts[1])
    np.testing.assert_allclose(
        [*map(float, bar.groups())], np.divide([69.9, 20.25], 0.9015), atol=0.01
    )
    monkeypatch.undo()
    regenerate_report(result_directory)
    assert not pages[1].exists()
