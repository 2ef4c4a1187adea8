"""Files that release 0.1.0 stored still open, and give the results that they gave then."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import cefl_jax
from cefl_jax import runtime
from cefl_jax.cli import main
from cefl_jax.retrieval.index import Index


@pytest.fixture
def expected_results(tmp_path, monkeypatch):
    """Extracts the stored files into the working directory, and returns the recorded results."""
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "prepare_process", lambda: None)
    monkeypatch.setattr(runtime, "use_cores_as_devices", lambda *_: None)
    return json.loads(Path("answers.json").read_text())


def list_query_paths():
    return sorted(Path("data/query").iterdir())[:4]


def assert_same_hits(actual, expected):
    for hits, old in zip(actual, expected, strict=True):
        assert [(hit.name, hit.camera) for hit in hits] == [tuple(hit[:2]) for hit in old]
        assert [hit.similarity for hit in hits] == pytest.approx([hit[2] for hit in old], abs=1e-5)


@pytest.mark.parametrize("name", ["plain", "calibrated"])
def test_model_keeps_its_fingerprint_and_embeddings(name, expected_results):
    embedder = cefl_jax.load(name)
    old = expected_results[name]
    assert embedder.model.fingerprint() == old["fingerprint"]
    np.testing.assert_allclose(embedder.embed(list_query_paths()), old["vectors"], atol=1e-4)
    with_cameras = embedder.embed(list_query_paths(), ["2"] * 4)
    np.testing.assert_allclose(with_cameras, old["vectors_in_camera_2"], atol=1e-4)


@pytest.mark.parametrize("recipe", ["cefl", pytest.param("cluster", marks=pytest.mark.long)])
def test_interrupted_run_resumes_to_the_same_result(recipe, expected_results, capsys):
    old = expected_results[recipe]
    main(old["command"].split())
    assert f"resuming from step {old['step']}." in capsys.readouterr().err
    metrics = json.loads(Path(recipe, "metrics.json").read_text())
    assert metrics["steps"] == old["metrics"]["steps"]
    assert metrics["initial"]["mean_ap"] == old["metrics"]["initial"]["mean_ap"]
    vectors = cefl_jax.load(f"{recipe}/model").embed(list_query_paths())
    np.testing.assert_allclose(vectors, old["vectors"], atol=2e-3)


def test_finished_run_is_not_modified(expected_results):
    paths = [Path("instant/metrics.json"), *Path("instant/model").iterdir()]
    before = [path.read_bytes() for path in paths]
    main(expected_results["instant"]["command"].split())
    assert [path.read_bytes() for path in paths] == before


def test_index_returns_the_same_hits(expected_results):
    gallery = cefl_jax.Gallery("site.index", cefl_jax.load("plain"))
    assert_same_hits(gallery.search(list_query_paths(), 5).values(), expected_results["hits"])
    filtered = gallery.search(list_query_paths(), 5, cameras=["2"])
    assert_same_hits(filtered.values(), expected_results["hits_in_camera_2"])


def test_index_keeps_its_items_when_rewritten(expected_results):
    old = Index("site.index")
    gallery = cefl_jax.Gallery("site.index", cefl_jax.load("plain"))
    names = old.names
    cameras = old.cameras
    features = np.array(old.features)
    gallery.add("data/query")
    gallery.remove("data/query")
    new = Index("site.index")
    assert (new.names, new.cameras) == (names, cameras)
    np.testing.assert_array_equal(new.features, features)


def test_feature_files_give_the_same_scores(expected_results, capsys):
    main(["evaluate", "--query", "query.npz", "--gallery", "gallery.npz", "--json"])
    scores = json.loads(capsys.readouterr().out)
    for name, old in expected_results["scores"].items():
        assert scores[name] == pytest.approx(old)
