"""Optional dependencies: onnxruntime's telemetry, and the errors where a wheel is missing."""

import importlib.metadata
import os
import runpy
import sys
from unittest import mock

import pytest

from reid_core.dependencies import import_onnxruntime
from reid_core.errors import InputError
from topo_gait.data import tfds_records

# The real library would upload events if this test failed, so a stub records what it would see.
ONNXRUNTIME_STUB = """
import os

variable_at_import = os.environ.get("ORT_DISABLE_TELEMETRY")
events_enabled = True

def disable_telemetry_events():
    global events_enabled
    events_enabled = False
"""


@pytest.mark.parametrize("environment", [{}, {"ORT_DISABLE_TELEMETRY": "0"}])
def test_telemetry_is_disabled_before_onnxruntime_initialises(environment, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(ONNXRUNTIME_STUB)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch.dict(sys.modules):
        sys.modules.pop("onnxruntime", None)
        stub = import_onnxruntime()
    assert stub.variable_at_import == "1"
    assert not stub.events_enabled


def test_the_installed_onnxruntime_documents_the_variable():
    path = importlib.metadata.distribution("onnxruntime").locate_file("onnxruntime/Privacy.md")
    assert "`ORT_DISABLE_TELEMETRY=1`" in path.read_text(encoding="utf-8")


def test_missing_onnxruntime_names_the_python_versions_and_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"3\.12 to 3\.14, run: pip install '\.\[onnx\]'"):
        import_onnxruntime()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("package", ["cefl_jax", "topo_gait"])
def test_missing_tfds_is_reported_by_the_builders(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match="needs tensorflow_datasets"):
        runpy.run_module(f"{package}.data.tfds")


def test_missing_tfds_is_reported_by_the_record_reader(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match="needs tensorflow_datasets"):
        next(tfds_records.list_walks(tmp_path))
