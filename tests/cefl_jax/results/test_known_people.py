import json
import shutil

import numpy as np
import pytest
from PIL import Image

import cefl_jax
from cefl_jax import Embedder, InputError
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.linking import CropEmbeddings, Links, TrackTable, link_tracks
from cefl_jax.results.known_matching import NEWCOMER, KnownTracks, match_known_people
from cefl_jax.results.review.editor import Editor

PERSON_EMBEDDINGS = np.random.default_rng(0).normal(size=(64, 128))


def generate_embeddings(people, seeds):
    noise = [np.random.default_rng(seed).normal(0, 0.5, 128) for seed in seeds]
    embeddings = (PERSON_EMBEDDINGS[people] + noise).astype(np.float32)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


@pytest.fixture
def link_day(tmp_path, model_directory, monkeypatch):
    """Links generated crops. An image's red value is its person, and its green value a seed."""

    def embed_crops(self, crops):
        pixels = np.array([Image.open(path).getpixel((0, 0)) for path in crops.paths])
        return generate_embeddings(pixels[:, 0], pixels.tolist())

    monkeypatch.setattr(Embedder, "embed_crops", embed_crops)
    seeds = iter(range(1 << 16))

    def run_people(name, people, **options):
        """Each person passes both cameras, on a track that is named after them."""
        directory = tmp_path / f"{name}-crops"
        directory.mkdir()
        rows = ["path,camera,track"]
        for person in people:
            for camera in ["gate", "hall"] * 3:
                seed = next(seeds)
                Image.new("RGB", (8, 16), (person, *divmod(seed, 256))).save(
                    directory / f"{seed}.png"
                )
                rows.append(f"{seed}.png,{camera},{person}")
        (directory / "crops.csv").write_text("\n".join(rows))
        cefl_jax.people(directory / "crops.csv", tmp_path / name, model_directory, **options)
        return tmp_path / name

    return run_people


def read_people(directory):
    return {track[:2]: track.person for track in ResultDirectory(directory).read_tracks()}


def test_corrections_survive_combining_twice(link_day, set_people, model_directory, tmp_path):
    monday = link_day("monday", range(8))
    tuesday = link_day("tuesday", range(6))
    before = read_people(monday)
    assert len(set(before.values())) == 8
    set_people(
        monday,
        {
            **dict.fromkeys([("gate", "0"), ("hall", "0")], "Ana"),
            ("hall", "1"): "99",
            **dict.fromkeys([("gate", "2"), ("hall", "2")], before["gate", "3"]),
            ("gate", "4"): "-1",
            ("gate", "5"): "",
            ("gate", "7"): "Bo",
        },
    )
    set_people(tuesday, {("gate", "2"): "BO"})
    cefl_jax.people([monday, tuesday], tmp_path / "week", model_directory)
    cefl_jax.people(tmp_path / "week", tmp_path / "again", model_directory)
    for directory in tmp_path / "week", tmp_path / "again":
        people = read_people(directory)
        assert people["gate", "monday/0"] == people["hall", "tuesday/0"] == "Ana"
        assert people["gate", "monday/1"] != people["hall", "monday/1"]
        assert people["gate", "monday/2"] == people["hall", "monday/3"]
        assert (people["gate", "monday/4"], people["gate", "monday/5"]) == ("-1", "")
        assert people["gate", "monday/7"] == people["gate", "tuesday/2"] == "Bo"
        assert people["hall", "monday/4"] == people["hall", "tuesday/4"]


def test_reviewed_answers_are_constraints_unless_the_table_contradicts_them(
    link_day, set_people, model_directory, tmp_path, caplog
):
    monday = link_day("monday", range(4))
    before = read_people(monday)
    editor = Editor(ResultDirectory(monday))
    indices = editor.get_snapshot().index_by_key
    for track in "01":
        editor.answer_link(indices["gate", track], indices["hall", track], is_same=False)
    set_people(monday, {key: before[key] for key in [("gate", "1"), ("hall", "1")]})
    cefl_jax.people(monday, tmp_path / "new", model_directory)
    people = read_people(tmp_path / "new")
    assert people["gate", "0"] != people["hall", "0"]
    assert people["gate", "1"] == people["hall", "1"]
    set_people(monday, {("gate", "3"): "Ana"})
    cefl_jax.people(monday, tmp_path / "new", model_directory)
    assert "changed after" in caplog.text


def test_returning_people_keep_names_and_ids_and_newcomers_get_unused_ids(link_day, set_people):
    monday = link_day("monday", range(12))
    set_people(monday, dict.fromkeys([("gate", "3"), ("hall", "3")], "Ana"))
    tuesday = link_day("tuesday", [3, 4, 5, 20, 21, 22], known=monday)
    wednesday = link_day("wednesday", [4, 11, 20, 30], known=[monday, tuesday])
    first, second, third = map(read_people, (monday, tuesday, wednesday))
    assert [second["hall", x] for x in "345"] == ["Ana", first["gate", "4"], first["gate", "5"]]
    assert {second["gate", x] for x in ("20", "21", "22")} == {"13", "14", "15"}
    expected = [first["gate", "4"], first["gate", "11"], second["gate", "20"], "16"]
    assert [third["gate", x] for x in ("4", "11", "20", "30")] == expected


def test_equal_ids_of_unrelated_directories_stay_two_people(link_day):
    known = [link_day("monday", range(6)), link_day("tuesday", range(10, 16))]
    people = read_people(link_day("wednesday", [0, 10, 20], known=known))
    assert [people["gate", x] for x in ("0", "10", "20")] == ["1", "7", "8"]


def test_forgotten_person_is_not_recognised_and_later_results_are_reported(link_day, set_people):
    monday = link_day("monday", range(12))
    set_people(monday, dict.fromkeys([("gate", "3"), ("hall", "3")], "Ana"))
    tuesday = link_day("tuesday", [3, 4, 20], known=monday)
    assert any(str(tuesday) in line for line in cefl_jax.forget(monday, "Ana").out_of_reach)
    assert "Ana" not in read_people(link_day("wednesday", [3, 4, 20], known=monday)).values()
    notices = cefl_jax.forget(tuesday, read_people(tuesday)["gate", "4"]).out_of_reach
    assert not any("Other files" in line for line in notices)
    assert json.loads((tuesday / "corrections.json").read_text())["id_origins"] == {}


def test_unusable_known_directory_is_rejected_before_any_output(link_day, tmp_path, cefl, refused):
    monday = link_day("monday", range(3))
    with pytest.raises(InputError, match="not a result directory"):
        link_day("tuesday", range(3), known=tmp_path / "monday-crops")
    with refused("was finished without --known"):
        cefl("people", monday, "--out", monday, "--known", tmp_path / "sunday")
    shutil.rmtree(tmp_path / "monday-crops")
    with pytest.raises(InputError, match="18 crops missing"):
        link_day("wednesday", range(3), known=monday)
    assert not (tmp_path / "tuesday").exists()
    assert not (tmp_path / "wednesday").exists()


def test_name_does_not_spread_along_an_uncertain_link():
    def generate_crops(people, first_seed):
        tracks = np.arange(len(people)).repeat(4)
        seeds = range(first_seed, first_seed + len(tracks))
        return CropEmbeddings(tracks, generate_embeddings(np.array(people)[tracks], seeds))

    known = KnownTracks(np.arange(12), np.zeros(12, int), generate_crops(range(12), 0))
    table = TrackTable(("gate",), np.zeros(4, int), generate_crops([3, 20, 4, 21], 100))
    linked = link_tracks(table)._replace(
        identities=np.array([0, 0, 1, 2]), links=Links(np.array([[0, 1]]), np.array([0.7]))
    )
    assert match_known_people(table, linked, known).tolist() == [3, NEWCOMER, 4, NEWCOMER]
