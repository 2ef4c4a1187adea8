"""Every file format of release 0.2.0 opens whole, and gives the results that it gave then.

`make_0_2_0.py` wrote the files and the expected results.
"""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors

import cefl_jax
import topo_gait
from cefl_jax import runtime
from cefl_jax.cli import main
from cefl_jax.retrieval.index import Index
from topo_gait.cli import main as gait_main

# Keys whose values are prose, which a later release may reword.
IGNORED_KEYS = {"protocol", "basis", "caveat"}


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    """Extracts the stored files into the current directory."""
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "prepare_process", lambda: None)
    monkeypatch.setattr(runtime, "use_cores_as_devices", lambda *_: None)
    crops = Path("people/crops.csv")  # It names the user's images by absolute path.
    placeholder = read_expected("root")["placeholder"]
    crops.write_bytes(crops.read_bytes().replace(placeholder.encode(), bytes(tmp_path)))


@pytest.fixture
def run_command(capsys):
    """A function that runs a `cefl` command, and returns its captured `out` and `err`."""

    def run(command):
        capsys.readouterr()
        main(command.split())
        return capsys.readouterr()

    return run


def read_json(path):
    return json.loads(Path(path).read_text())


def read_expected(name):
    return read_json(f"expected/{name}.json")


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_files(directory, pattern):
    contents = {path: path.read_bytes() for path in Path(directory).rglob(pattern)}
    assert contents
    return contents


def assert_contains(actual, expected, tolerance=1e-4):
    """Compares JSON values recursively. Mappings in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - IGNORED_KEYS:
            assert_contains(actual[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance)
    else:
        assert actual == expected


def assert_same_embeddings(model_path, expected, tolerance=1e-4):
    embedder = cefl_jax.load(model_path)
    queries = sorted(Path("data/query").iterdir())[:4]
    for cameras, key in (None, "embeddings"), (["2"] * 4, "camera_2_embeddings"):
        np.testing.assert_allclose(embedder.embed(queries, cameras), expected[key], atol=tolerance)


@pytest.mark.parametrize("path", ["two_heads", "calibrated"])
def test_model_keeps_fingerprint_and_embeddings(path):
    expected = read_expected("models")[path]
    assert cefl_jax.load(path).model.fingerprint() == expected["fingerprint"]
    assert_same_embeddings(path, expected)


def test_pth_export_keeps_fingerprint():
    fingerprint = cefl_jax.load("exported.pth").model.fingerprint()
    assert fingerprint == read_expected("export")["fingerprint"]


@pytest.mark.parametrize(
    "recipe",
    [
        "cefl",
        pytest.param("cluster", marks=pytest.mark.long),
        pytest.param("pretrain", marks=pytest.mark.long),
        pytest.param("camstyle", marks=pytest.mark.long),
    ],
)
def test_interrupted_run_resumes_to_same_result(recipe, run_command):
    expected = read_expected(recipe)
    log = run_command(f"{expected['command']} --workdir {recipe}").err
    assert f"resuming from step {expected['step']}" in log.lower()
    assert read_json(f"{recipe}/metrics.json")["steps"] == expected["metrics"]["steps"]
    history = read_csv(f"{recipe}/history.csv")
    for row, expected_row in zip(history, expected["history"], strict=True):
        losses = {name: float(x) for name, x in expected_row.items() if "loss" in name and x}
        assert {name: float(row[name]) for name in losses} == pytest.approx(losses, rel=1e-2)
    assert losses
    if "model" in expected:
        assert_same_embeddings(f"{recipe}/model", expected["model"], tolerance=2e-3)


def test_finished_run_is_not_modified(run_command):
    before = read_files("cefl_finished", "*.safetensors") | read_files(".", "metrics.json")
    run_command(f"{read_expected('cefl')['command']} --workdir cefl_finished")
    assert {path: path.read_bytes() for path in before} == before
    (group,) = cefl_jax.compare(["cefl_finished"]).groups
    expected = 100 * read_expected("cefl")["metrics"]["final"]["mean_ap"]
    assert group.scores["mAP"][0] == pytest.approx(expected)


@pytest.mark.long
def test_finished_run_extends_to_more_epochs(run_command):
    expected = read_expected("cefl")
    command = expected["command"].replace("epochs=3", "epochs=4")
    run_command(f"{command} --workdir cefl_finished")
    history = read_csv("cefl_finished/history.csv")
    assert len(history) == 4
    assert_contains(history[:2], expected["history"][:2])


@pytest.mark.long
def test_interrupted_adapt_run_resumes(run_command):
    """The schedule follows the clock, so the weights are not compared."""
    expected = read_expected("adapt")
    log = run_command(f"{expected['command']} --out adapt").err
    assert f"resuming from step {expected['step']}" in log.lower()
    metrics = read_json("adapt/metrics.json")
    assert metrics["steps"] > expected["step"]
    assert_contains(metrics["plan"], expected["metrics"]["plan"])


def test_finished_adapt_run_is_not_modified(run_command):
    expected = read_expected("adapt")
    before = read_files("adapt_finished", "*.safetensors")
    run_command(f"{expected['command']} --out adapt_finished")
    assert read_files("adapt_finished", "*.safetensors") == before
    assert read_json("adapt_finished/metrics.json") == expected["metrics"]
    assert_same_embeddings("adapt_finished/adapted", expected["model"])


def test_swept_pipeline_rebuilds_summary_from_stored_runs(run_command):
    Path("sweep/metrics.json").unlink()
    before = read_files("sweep", "metrics.json")
    run_command("run --config sweep_config.py --workdir sweep")
    assert {path: path.read_bytes() for path in before} == before
    metrics = read_json("sweep/metrics.json")
    expected = read_expected("sweep")["metrics"]
    for key in "vary", "seeds", "runs", "scores":
        assert_contains(metrics[key], expected[key])


def test_features_file_gives_same_scores(run_command):
    output = run_command("evaluate --query track.npz --gallery track.npz --json").out
    assert_contains(json.loads(output), read_expected("features")["scores"])


def test_index_gives_same_hits_and_threshold(run_command):
    placeholder = read_expected("root")["placeholder"]
    for command, expected in read_expected("index").items():
        output = run_command(command).out.replace(str(Path.cwd()), placeholder)
        assert_contains(json.loads(output), expected)


def test_index_keeps_items_and_columns_when_rewritten():
    before = Index("site.index")
    expected = {name: np.array(column) for name, column in before.columns.items()}
    assert {"track", "frame", "seconds", "start_seconds", "end_seconds", "box"} <= expected.keys()
    gallery = cefl_jax.Gallery("site.index", cefl_jax.load("two_heads"))
    gallery.add("data/query")
    gallery.remove("data/query")
    after = Index("site.index")
    assert len(after) == len(before) == len(read_csv("track/crops.csv"))
    for name, column in expected.items():
        np.testing.assert_array_equal(after.columns[name], column)


@pytest.mark.parametrize("directory", ["track", "people"])
def test_result_directory_keeps_corrections_and_tombstones(directory, run_command):
    tables = {path: read_csv(path) for path in Path(directory).glob("*.csv")}
    assert tables.pop(Path(directory, "forgotten.csv"))  # It is migrated to salted hashes.
    expected_metrics = read_json(f"{directory}/metrics.json")
    expected_metrics.pop("seconds", None)
    assert expected_metrics["forgotten_tracks"]
    Path(directory, "report.html").unlink()
    run_command(f"people {directory} --out {directory}")
    assert "blé" in Path(directory, "report.html").read_text(encoding="utf-8")
    assert_contains(read_json(f"{directory}/metrics.json"), expected_metrics)
    for path, rows in tables.items():
        assert_contains(read_csv(path), rows)


@pytest.mark.parametrize("directory", ["track", "people"])
def test_result_directory_gives_same_features_and_scores(directory, run_command):
    run_command(f"embed {directory} --model two_heads --out actual.npz")
    with np.load("actual.npz") as actual, np.load(f"{directory}.npz") as expected:
        for name in "features", "cameras", "identities", "tracks", "model", "corrected":
            assert_contains(actual[name].tolist(), expected[name].tolist())
    output = run_command(f"evaluate {directory} --model two_heads --json").out
    assert_contains(json.loads(output), read_expected(directory)["scores"])


def generate_probes():
    keys = read_expected("gait")["probes"]
    return [topo_gait.generate_walk(person, take, view=view) for person, take, view in keys]


def assert_keeps_tensors(actual_path, expected_path):
    with (
        safetensors.safe_open(actual_path, "np") as actual,
        safetensors.safe_open(expected_path, "np") as expected,
    ):
        assert expected.metadata().keys() <= actual.metadata().keys()
        for name in expected.keys():  # noqa: SIM118  The file is not iterable.
            np.testing.assert_array_equal(actual.get_tensor(name), expected.get_tensor(name), name)


def test_view_metric_gives_same_similarities():
    metric = topo_gait.ViewMetric.load("views.metric")
    probes = generate_probes()
    expected = read_expected("gait")["similarity"]
    np.testing.assert_allclose(metric.similarity(probes, probes), expected, atol=1e-3)
    metric.save("saved.metric")
    assert_keeps_tensors("saved.metric", "views.metric")


@pytest.mark.parametrize(
    ("path", "thresholds"),
    [
        ("plain.gallery", [0.756, 0.788, 0.756, 0.756]),
        ("metric.gallery", [0.772, 0.804, 1.109, 1.173]),
    ],
)
def test_gait_gallery_gives_same_identifications(path, thresholds):
    """Labels and scores are unchanged. Only the thresholds have been recalibrated."""
    recognizer = topo_gait.Recognizer.load(path)
    actual = [recognizer.identify(probe)._asdict() for probe in generate_probes()]
    expected = read_expected("gait")[path]
    for result, threshold in zip(expected, thresholds, strict=True):
        result["threshold"] = threshold
    assert_contains(actual, expected, tolerance=1e-3)
    recognizer.save("saved.gallery")
    assert_keeps_tensors("saved.gallery", path)


def test_gait_metrics_are_formatted():
    metrics = read_json("gait_run/metrics.json")
    text = topo_gait.format_results(metrics)
    rows = [row for table in metrics["tables"].values() for row in table["rows"].items()]
    assert rows
    for method, cells in rows:
        assert method in text
        assert all(f"{cell['mean']:.1f}" in text for cell in cells.values())


def test_gait_cache_is_reused_and_gives_same_scores():
    before = read_files("gait_run/cache", "*.safetensors")
    assert gait_main(["evaluate", "walks", "--workdir", "new", "--cache", "gait_run/cache"]) == 0
    assert read_files("gait_run/cache", "*.safetensors") == before
    actual = read_json("new/metrics.json")
    expected = read_json("gait_run/metrics.json")
    assert actual["data_digest"] == expected["data_digest"]
    for name, table in expected["tables"].items():
        assert_contains(actual["tables"][name]["rows"], table["rows"])
