import csv
import io
import json
import os
import shutil
import sys

import numpy as np
import pytest

from cefl_jax.cli import main
from cefl_jax.models.model import Model


@pytest.fixture
def index_arguments(cefl, market, model_directory, tmp_path):
    """Builds an index of the training crops and two with special characters in their paths."""
    for camera, path in zip(("=1+1", "<b>x"), sorted((market / "query").iterdir()), strict=False):
        (tmp_path / "special" / camera).mkdir(parents=True)
        shutil.copy(path, tmp_path / "special" / camera / "crop.jpg")
    arguments = "--model", model_directory, "--index", tmp_path / "site.index"
    assert "holds 240" in cefl("index", market / "bounding_box_train", *arguments)
    assert "holds 242" in cefl("index", tmp_path / "special", *arguments)
    return arguments


@pytest.mark.parametrize(
    "command",
    [
        "adapt",
        "compare",
        "embed",
        "evaluate",
        "export",
        "forget",
        "index",
        "people",
        "run",
        "search",
    ],
)
def test_help_has_an_example_and_does_not_import_jax(command, python):
    process = python("-X", "importtime", "-m", "cefl_jax", command, "--help")
    output = process.communicate()[0]
    assert process.returncode == 0 and f"example:\n  cefl {command}" in output
    assert " jax\n" not in output and " argparse\n" in output


def test_embed_writes_the_same_embeddings_in_every_format(
    refused, cefl, market, model_directory, embedder, tmp_path
):
    for name in "f.npz", "f.npy", "f.csv":
        cefl("embed", market / "query", "--model", model_directory, "--out", tmp_path / name)
    stored = np.load(tmp_path / "f.npz")
    expected = embedder.embed(stored["paths"].tolist())
    rows = list(csv.reader((tmp_path / "f.csv").read_text().splitlines()))[1:]
    for actual in stored["features"], np.load(tmp_path / "f.npy"), [row[3:] for row in rows]:
        np.testing.assert_array_equal(np.array(actual, np.float32), expected)
    with refused("--force"):
        cefl("embed", market / "query", "--model", model_directory, "--out", tmp_path / "f.npz")


def test_evaluate_scores_datasets_directories_and_embeddings_equally(
    refused, cefl, market, model_directory, tmp_path
):
    model = ("--model", model_directory)
    query = market / "query"
    gallery = market / "bounding_box_test"
    cefl("embed", query, *model, "--out", tmp_path / "q.npz")
    cefl("embed", gallery, *model, "--out", tmp_path / "g.npz")
    stored = "--query", tmp_path / "q.npz", "--gallery", tmp_path / "g.npz"
    expected = json.loads(cefl("evaluate", market, *model, "--json"))
    assert (
        json.loads(cefl("evaluate", "--query", query, "--gallery", gallery, *model, "--json"))
        == expected
    )
    assert json.loads(cefl("evaluate", *stored, "--json")) == expected
    assert (
        json.loads(cefl("evaluate", *stored, "--json", "--rerank"))["mean_ap"]
        != expected["mean_ap"]
    )
    with refused("needs identities"):
        cefl(
            "evaluate", "--query", query, "--gallery", gallery, *model, "--pattern", "*_c{camera}_*"
        )


def test_search_finds_an_indexed_image_and_escapes_names(cefl, index_arguments, tmp_path):
    page = tmp_path / "page.html"
    output = cefl(
        "search",
        tmp_path / "special",
        *index_arguments,
        "--top",
        2,
        "--format",
        "csv",
        "--html",
        page,
    )
    best = [row for row in csv.DictReader(io.StringIO(output)) if row["rank"] == "1"]
    assert [row["camera"] for row in best] == ["<b>x", "'=1+1"]
    assert all(row["query"] == row["image"] and float(row["similarity"]) > 0.999 for row in best)
    assert "&lt;b&gt;x" in page.read_text() and "<b>" not in page.read_text()
    filtered = json.loads(
        cefl("search", tmp_path / "special", *index_arguments, "--camera", 3, "--format", "json")
    )
    assert {hit["camera"] for hit in filtered[0]["hits"]} == {"3"}


def test_impostor_match_rate_is_at_most_the_requested_rate(cefl, index_arguments, market, tmp_path):
    impostors = market / "bounding_box_test"
    threshold_arguments = "--false-match-rate", 0.1, "--strangers", impostors
    actual = json.loads(
        cefl("search", impostors, *index_arguments, *threshold_arguments, "--format", "json")
    )
    assert 0 < np.mean([query["match"] for query in actual]) <= 0.1
    table = cefl("search", impostors, *index_arguments, *threshold_arguments)
    assert ": no match" in table and "measured on 80 images of strangers" in table
    assert ": no match" not in cefl(
        "search", tmp_path / "special", *index_arguments, *threshold_arguments
    )


def test_index_removes_entries_and_rejects_another_model(
    refused, cefl, index_arguments, model, market, tmp_path
):
    shutil.rmtree(tmp_path / "special")
    assert "Removed 2" in cefl("index", "--remove", tmp_path / "special", *index_arguments[2:])
    assert b"crop.jpg" not in index_arguments[3].read_bytes()
    Model.random(model.architecture, seed=1).save(tmp_path / "other")
    with refused("built with the model"):
        cefl("search", market / "query", "--model", tmp_path / "other", *index_arguments[2:])


def test_reindexing_one_camera_directory_keeps_its_camera(cefl, index_arguments, tmp_path):
    directory = tmp_path / "special" / "<b>x"
    shutil.copy(directory / "crop.jpg", directory / "new.jpg")
    (directory / "broken.jpg").touch()
    assert "Indexed 2 images; 1 unreadable. Cameras: <b>x." in cefl(
        "index", directory, *index_arguments
    )
    actual = cefl(
        "search", directory / "new.jpg", *index_arguments, "--camera", "<b>x", "--format", "json"
    )
    assert len(json.loads(actual)[0]["hits"]) == 2


def test_ineffective_arguments_are_rejected(
    refused, cefl, index_arguments, model_directory, tmp_path
):
    with refused("needs --false-match-rate"):
        cefl("search", tmp_path / "special", *index_arguments, "--strangers", tmp_path / "special")
    (tmp_path / "empty.jpg").touch()
    with refused("None of the images"):
        cefl(
            "embed", tmp_path / "empty.jpg", "--model", model_directory, "--out", tmp_path / "f.npz"
        )
    with refused("Pass a local path"):
        cefl("export", "--model", "unknown://model", "--out", tmp_path / "model.onnx")


def test_every_output_format_includes_the_threshold_basis(
    refused, cefl, index_arguments, market, tmp_path
):
    query = tmp_path / "special"
    page = tmp_path / "page.html"
    with refused("needs --strangers"):
        cefl("search", query, *index_arguments, "--false-match-rate", 0.1)
    threshold_arguments = (
        *index_arguments,
        "--false-match-rate",
        0.1,
        "--strangers",
        market / "bounding_box_test",
        "--top",
        1,
    )
    (row, _) = csv.DictReader(
        io.StringIO(cefl("search", query, *threshold_arguments, "--format", "csv"))
    )
    (entry, _) = json.loads(
        cefl("search", query, *threshold_arguments, "--format", "json", "--html", page)
    )
    assert float(row["threshold"]) == entry["threshold"] and entry["false_match_rate"] == 0.1
    for text in row["basis"], entry["basis"], page.read_text():
        assert "measured on 80 images of strangers" in text


@pytest.mark.parametrize("name_format", ["cam0{}", "gate {}", "part{}"])
def test_nested_gallery_scores_the_same_as_a_flat_one(
    cefl, market, model_directory, tmp_path, name_format
):
    for path in (market / "bounding_box_test").iterdir():
        (tmp_path / name_format.format(path.name[6])).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / name_format.format(path.name[6]))
    command = "evaluate", "--model", model_directory, "--json", "--query", market / "query"
    flat = cefl(*command, "--gallery", market / "bounding_box_test")
    assert cefl(*command, "--gallery", tmp_path) == flat


@pytest.mark.parametrize(
    ("identity", "camera", "message"),
    [("007", "1", "identity 007, and the gallery has 7"), ("7", "gate", "Name them alike")],
)
def test_incompatible_labels_are_rejected(refused, cefl, tmp_path, identity, camera, message):
    np.savez(tmp_path / "q.npz", features=[[1.0]], identities=[identity], cameras=[camera])
    np.savez(tmp_path / "g.npz", features=[[1.0], [2.0]], identities=[7, 7], cameras=[1, 2])
    with refused(message):
        cefl("evaluate", "--query", tmp_path / "q.npz", "--gallery", tmp_path / "g.npz")


@pytest.mark.parametrize("blank", [["--remove", ""], ["--remove="], ["--remove", "special", " "]])
def test_blank_argument_is_rejected(refused, cefl, index_arguments, tmp_path, monkeypatch, blank):
    monkeypatch.chdir(tmp_path)
    before = index_arguments[3].read_bytes()
    with refused("is empty"):
        cefl("index", *blank, *index_arguments[2:])
    assert index_arguments[3].read_bytes() == before


def test_html_is_written_despite_a_broken_pipe(cefl, index_arguments, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        with pytest.raises(SystemExit, match="141"):
            cefl(
                "search",
                tmp_path / "special",
                *index_arguments,
                "--top",
                1,
                "--html",
                tmp_path / "m.html",
            )
    assert (tmp_path / "m.html").exists()


def test_outputs_are_private_and_control_characters_are_escaped(
    index_arguments, market, tmp_path, capsys
):
    special = tmp_path / "a\x1b[2J\nb"
    shutil.copytree(tmp_path / "special", special / special.name)
    (special / special.name / "=1+1").rename(special / special.name / special.name)
    (special / special.name / special.name / "empty.jpg").touch()
    outputs = special / "f.npz", special / "site.index", special / "m.html"
    for command in (
        ["embed", "--out", outputs[0]],
        ["index", "--index", outputs[1]],
        ["search", "--index", outputs[1], "--html", outputs[2]],
    ):
        main(list(map(str, [*command, special / special.name, *index_arguments[:2]])))
    printed = "".join(capsys.readouterr())
    assert "a\\x1b[2J\\nb" in printed and "\x1b" not in printed and "\nb" not in printed
    assert {path.stat().st_mode & 0o777 for path in outputs} == {0o600}


def test_export_with_force_never_replaces_the_input_model(refused, cefl, tmp_path):
    checkpoint = tmp_path / "model.pth"
    checkpoint.write_bytes(b"weights")
    (tmp_path / "link.pth").symlink_to(checkpoint)
    for model in checkpoint, tmp_path / "link.pth":
        with refused("is an input"):
            cefl("export", "--model", model, "--out", checkpoint, "--force")
    assert checkpoint.read_bytes() == b"weights"
