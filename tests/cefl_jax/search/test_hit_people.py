import csv
import json

import pytest

from cefl_jax import Gallery


@pytest.fixture
def gallery(result_directory, embedder, tmp_path):
    gallery = Gallery(tmp_path / "site.index", embedder)
    gallery.add(result_directory.path)
    return gallery


def search_person(gallery, result):
    (hits,) = gallery.search(result.get_crop_path("gate", 2, 2), k=1).values()
    return hits[0].person


def test_person_follows_the_table(gallery, result_directory, caplog):
    assert search_person(gallery, result_directory) == "1"
    path = result_directory.path / "people.csv"
    original_text = path.read_text()
    for cell, expected in ("Ana", "Ana"), ("?", None), ("-1", "-1"):
        path.write_text(original_text.replace("\n1,", f"\n{cell},"))
        assert search_person(gallery, result_directory) == expected
    path.write_text("no header")
    assert search_person(gallery, result_directory) is None
    assert "have no person" in caplog.text


def test_ids_of_several_directories_are_prefixed(gallery, make_result_directory, tmp_path):
    tuesday = make_result_directory(tmp_path / "tuesday")
    gallery.add(tuesday.path)
    assert search_person(gallery, tuesday) == "tuesday/1"


def test_every_format_has_the_person(gallery, result_directory, model_directory, cefl, tmp_path):
    path = result_directory.path / "people.csv"
    path.write_text(path.read_text().replace("\n1,", "\n=<Ana>,"))
    query = result_directory.get_crop_path("gate", 2, 2)
    command = "search", query, "--model", model_directory, "--index", gallery.path, "--top", 1
    assert "=<Ana>" in cefl(*command, "--html", tmp_path / "hits.html")
    assert "person =&lt;Ana&gt;" in (tmp_path / "hits.html").read_text()
    assert json.loads(cefl(*command, "--format", "json"))[0]["hits"][0]["person"] == "=<Ana>"
    (row,) = csv.DictReader(cefl(*command, "--format", "csv").splitlines())
    assert row["person"] == "'=<Ana>"
