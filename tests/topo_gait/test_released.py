"""Files that release 0.1.0 wrote from synthetic walks still open, and give the same results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from topo_gait import Recognizer, default_config, run_experiment
from topo_gait.data.layout import find_records
from topo_gait.experiments.features import extract_dataset_features
from topo_gait.reports import html
from topo_gait.topology import signatures

RELEASED = Path(__file__).with_name("released")


def test_gallery_gives_same_labels(get_walk):
    recognizer = Recognizer.load(RELEASED / "staff.gallery")
    for person, expected in json.loads((RELEASED / "answers.json").read_text()).items():
        assert recognizer.identify(get_walk(int(person), 1)).label == expected["label"]


@pytest.mark.parametrize("version", ["1", "2"])
def test_older_gallery_is_refitted_on_load(get_walk, tmp_path, version):
    """Version 2 kept the version 1 scorer's tensors when a loaded gallery was saved."""
    with safetensors.safe_open(RELEASED / "staff.gallery", "numpy") as file:
        header = file.metadata() | {"version": version}
    tensors = safetensors.numpy.load_file(RELEASED / "staff.gallery")
    safetensors.numpy.save_file(tensors, tmp_path / "old", header)
    Recognizer.load(tmp_path / "old").save(tmp_path / "new")
    refitted = Recognizer().fit(map(get_walk, range(3)), ["Ana", "Bo", 7])
    probes = get_walk(0, 1), get_walk(0, 1, height=36, frames_a_stride=12), get_walk(20, view=0)
    for probe in probes:
        expected = refitted.identify(probe)
        for name in "old", "new":
            actual = Recognizer.load(tmp_path / name).identify(probe)
            assert (actual.label, actual.basis) == (expected.label, expected.basis)
            assert actual.threshold == pytest.approx(expected.threshold, abs=1e-3)


def test_gallery_supports_add_and_remove(get_walk, tmp_path):
    path = shutil.copy(RELEASED / "staff.gallery", tmp_path)
    Recognizer.load(path).add([get_walk(3)], ["Di"]).remove("Bo").save(path)
    labels = [Recognizer.load(path).identify(get_walk(person, 1)).label for person in range(4)]
    assert labels == ["Ana", None, 7, "Di"]


def test_stale_cache_entry_is_recomputed(tmp_path):
    shutil.unpack_archive(RELEASED / "walks.tar.gz", tmp_path / "walks", filter="data")
    cache = shutil.copytree(RELEASED / "run/cache", tmp_path / "cache")
    entry = safetensors.numpy.load_file(next(cache.rglob("*.safetensors")))
    extractors = {"body": lambda _: np.ones_like(entry["body"]), "legs": lambda _: np.ones(1)}
    dataset = extract_dataset_features(find_records(tmp_path / "walks"), extractors, cache)
    assert dataset.walks.features["legs"].tolist() == [[1]] * 4


def test_run_resumes_from_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signatures, "compute_volume_signature", None)
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    shutil.unpack_archive(RELEASED / "walks.tar.gz", "walks", filter="data")
    shutil.copytree(RELEASED / "run", "run")
    config = default_config()
    config.data.root = "walks"
    config.methods = "paper"
    expected = json.loads(Path("run/metrics.json").read_text())
    actual = run_experiment(config, "run")
    for metrics in expected, actual:
        metrics["tables"] = metrics["tables"]["halves"]["rows"]["Paper, angles"]
    assert {key: actual[key] for key in expected} == expected
    assert actual["seconds"] is None
