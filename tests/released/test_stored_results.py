"""Result directories and indexes of release 0.2.0 open whole, and `forget` migrates them."""

import json
import re
import tarfile
from pathlib import Path

import pytest

import cefl_jax
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.retrieval.index import Index


@pytest.fixture(autouse=True)
def unpack_archives(tmp_path, monkeypatch):
    for name in "0.1.0.tar.xz", "0.2.0-results.tar.xz":
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_index_tracks(path):
    return set(Index(path).columns["track"].astype(str).tolist())


def test_a_result_directory_opens_with_every_crop():
    result = ResultDirectory("tracked")
    assert {track.person for track in result.read_tracks()} == {"P2", "P3", "P4", "P5"}
    assert {Path(x.path) for x in result.read_records()} == set(result.path.glob("crops/*/*/*.jpg"))


def test_forget_migrates_tombstones_that_still_clear_an_old_index():
    old_hashes = set(re.findall(r"h\w{24}", Path("tracked/forgotten.csv").read_text()))
    assert read_index_tracks("tracked.index") == set("12345")
    assert cefl_jax.forget("tracked", "p1", "tracked.index").tracks == 1
    assert read_index_tracks("tracked.index") == set("2345")
    text = Path("tracked/forgotten.csv").read_text()
    assert old_hashes and "gate" not in text and not any(x in text for x in old_hashes)
    assert json.loads(Path("tracked/run.json").read_text())["people_format"] == 2


def test_forget_deletes_the_crops_and_walks_of_an_old_directory():
    assert list(Path("tracked/walks").glob("*/gate_track2_*"))
    cefl_jax.forget("tracked", "P2", "tracked.index")
    assert not list(Path("tracked/walks").glob("*/gate_track2_*"))
    assert not Path("tracked/crops/gate/2").exists()
    assert read_index_tracks("tracked.index") == set("345")


def test_crops_that_moved_before_the_upgrade_are_relocated_and_then_forgotten():
    def read_thumbnails():
        return set(re.findall('src="(.*?)"', Path("linked/report.html").read_text()))

    thumbnails = read_thumbnails()
    cefl_jax.people("linked", "linked")
    assert read_thumbnails() == thumbnails and len(thumbnails) > 1
    with pytest.raises(cefl_jax.InputError, match="moved before their checksums were recorded"):
        cefl_jax.forget("linked", "P1", "linked.index")
    cefl_jax.people("data/query", "linked", "plain")
    expected = {
        Path(x.path).name for x in ResultDirectory("linked").read_records() if x.identity != "P1"
    }
    assert len(expected) < len(Index("linked.index"))
    cefl_jax.forget("linked", "P1", "linked.index")
    assert {Path(name).name for name in Index("linked.index").names} == expected
