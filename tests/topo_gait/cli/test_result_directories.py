"""`topo-gait enrol` of the walks in result directories of `cefl track`."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from reid_core.derived_outputs import read_derived_outputs
from topo_gait.cli import main
from topo_gait.data.layout import find_records
from topo_gait.recognition.gallery_file import read_labels


@pytest.fixture
def write_result_directory(tmp_path, monkeypatch, get_walk):
    """Returns a function that writes a directory whose track N has person ID N and one walk."""
    monkeypatch.chdir(tmp_path)

    def write_directory(name, seeds):
        directory = Path(name)
        for track, seed in enumerate(seeds, start=1):
            (directory / f"walks/{track}").mkdir(parents=True)
            np.save(content := io.BytesIO(), get_walk(*seed))
            path = directory / f"walks/{track}/cam%3A1_track{track}_frame9.zip"
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(f"{path.stem}.npy", content.getvalue())
        (directory / "config.json").write_text('{"task": "track"}')
        (directory / "run.json").write_text(json.dumps({"format": 1, "inputs": {"files": name}}))
        for table in "people.csv", "uncorrected.csv":
            write_table(directory / table, range(1, len(seeds) + 1))

    return write_directory


def write_table(path, people):
    rows = [f"{person},cam:1,{track}" for track, person in enumerate(people, start=1)]
    Path(path).write_text("\n".join(["person,camera,track", *rows]), encoding="utf-8")


def enrol_walks(*paths):
    assert main(["enrol", "g", *paths]) == 0
    return list(read_labels(Path("g")))


@pytest.mark.parametrize("in_one_command", [False, True])
def test_numeric_ids_are_scoped_by_directory_and_names_are_global(
    write_result_directory, in_one_command
):
    write_result_directory("monday", [(0, 0), (1, 0)])
    write_result_directory("tuesday", [(2, 0), (1, 1)])
    write_table("monday/people.csv", [1, "Ana"])
    write_table("tuesday/people.csv", [1, "ANA"])
    if not in_one_command:
        enrol_walks("monday/walks")
    paths = ["monday/walks"] * in_one_command + ["tuesday/walks"]
    assert enrol_walks(*paths) == ["monday/1", "Ana", "tuesday/1", "Ana"]


def test_prefix_is_stable_when_directory_moves(write_result_directory):
    write_result_directory("a/out", [(0, 0)])
    write_result_directory("b/out", [(1, 0)])
    assert enrol_walks("a/out/walks", "b/out") == ["out/1", "out-2/1"]
    shutil.move("b/out", "archive")
    Path("link").symlink_to("archive/walks")
    assert enrol_walks("link", "archive/people.csv") == ["out/1", "out-2/1"]


def test_corrected_table_overrides_directory_names(write_result_directory):
    write_result_directory("monday", [(person, 0) for person in range(5)])
    rows = ["Track;Camera;Person", "1;CAM:1;Zoë", "2.0;cam:1;-1", "3;cam:1;?", "4;cam:1;7.0"]
    Path("monday/people.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    assert enrol_walks("monday/walks") == ["Zoë", "monday/7"]
    assert [record.person for record in find_records(Path("monday/walks"))] == ["Zoë", "7"]


def test_enrolling_again_applies_later_corrections(write_result_directory, capsys):
    write_result_directory("monday", [(person, 0) for person in range(4)])
    enrol_walks("monday/walks")
    write_table("monday/people.csv", [2, 1, -1, "Ana"])
    shutil.rmtree("monday/walks/4")
    assert enrol_walks("monday/walks") == ["monday/2", "monday/1", "Ana"]
    assert "relabelled: 3; removed: 1" in capsys.readouterr().out
    write_table("monday/people.csv", [-1] * 4)
    assert enrol_walks("monday/walks") == []


def test_forgotten_track_is_removed_despite_a_stale_row(write_result_directory):
    write_result_directory("monday", [(0, 0), (1, 0)])
    enrol_walks("monday/walks")
    assert [x.path for x in read_derived_outputs(Path("monday"))] == [str(Path("g").absolute())]
    write_table("monday/uncorrected.csv", [1])
    Path("monday/forgotten.csv").touch()
    assert enrol_walks("monday/walks") == ["monday/1"]


def test_ambiguous_labels_are_rejected(write_result_directory, capsys):
    write_result_directory("monday", [(0, 0), (1, 0)])
    shutil.copytree("monday/walks", "copy")
    assert main(["enrol", "g", "copy"]) == 2
    assert "only with that run's people.csv" in capsys.readouterr().err
    Path("monday/people.csv").write_text("person,camera,track\n1,01-Jan,1")
    assert main(["enrol", "g", "monday/walks"]) == 2
    assert "no track '1' in the camera '01-Jan'" in capsys.readouterr().err
    assert not Path("g").exists()
