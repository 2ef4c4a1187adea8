"""Downloads, against a mock Hugging Face Hub on the loopback address."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import pytest
import safetensors.numpy
from huggingface_hub import constants

import cefl_jax
from cefl_jax import InputError, parallel
from cefl_jax.models.tensor_conversion import to_tensors
from cefl_jax.weights import hub
from cefl_jax.weights.model_loading import get_default_model_name, read_model

NAME = "osnet_x0_25_msmt17"


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        content = self.server.files.get(self.path)
        revision = self.path.partition("/resolve/")[2].partition("/")[0].encode()
        commit = revision.decode() if len(revision) == 40 else hashlib.sha1(revision).hexdigest()
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The library reads HF_ENDPOINT and HF_HUB_CACHE into these constants when it is imported."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files = {}
        server.requested_paths = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        values = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": constants.DEFAULT_DOWNLOAD_TIMEOUT,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in values.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def weights(model):
    return safetensors.numpy.save(to_tensors(model.variables))


@pytest.fixture
def published_path(server, weights, monkeypatch):
    """Serves the short name's file with a matching pinned hash, and returns its URL path."""
    digest = hashlib.sha256(weights).hexdigest()
    pinned = hub.SHORT_NAMES[NAME]._replace(file="w.safetensors", sha256=digest)
    monkeypatch.setitem(hub.SHORT_NAMES, NAME, pinned)
    path = f"/kaiyangzhou/osnet/resolve/{pinned.revision}/w.safetensors"
    server.files[path] = weights
    return path


def test_default_model_depends_on_the_backend(monkeypatch):
    for on_cpu, name in (True, NAME), (False, "osnet_ain_x1_0_msmt17"):
        monkeypatch.setattr(parallel, "is_cpu_backend", lambda on_cpu=on_cpu: on_cpu)
        assert get_default_model_name() == name and name in hub.SHORT_NAMES


def test_short_name_is_downloaded_once(server, published_path, model):
    assert read_model(NAME).rebuilt(height=64, width=32).fingerprint() == model.fingerprint()
    assert published_path in server.requested_paths
    server.requested_paths.clear()
    read_model(Path(NAME))
    assert not server.requested_paths


def test_checksum_mismatch_raises_until_the_file_is_deleted(server, published_path, weights):
    server.files[published_path] = weights[:-1] + b"!"
    with pytest.raises(InputError, match="not the published") as error:
        read_model(NAME)
    Path(error.value.args[1].strip()).unlink()
    server.files[published_path] = weights
    assert read_model(NAME).architecture.backbone == "resnet_tiny"


def test_offline_error_gives_the_url_and_cache_directory(published_path, weights, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=re.escape(published_path)) as error:
        read_model(NAME)
    (directory := Path(error.value.args[-1].strip())).mkdir(parents=True)
    (directory / "w.safetensors").write_bytes(weights)
    assert read_model(NAME).architecture.backbone == "resnet_tiny"


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("lab/net", "main/model.safetensors"),
        ("lab/net@v2", "v2/model.safetensors"),
        ("lab/net:old/w.safetensors", "main/old/w.safetensors"),
        ("lab/net@v2:w.safetensors", "v2/w.safetensors"),
    ],
)
def test_hub_name_accepts_a_revision_and_a_file(server, weights, name, path):
    server.files[f"/lab/net/resolve/{path}"] = weights
    assert read_model(name).architecture.backbone == "resnet_tiny"
    with pytest.raises(InputError, match=r"absent\.pth could not be fetched"):
        read_model("lab/net:absent.pth")


def test_hub_config_determines_pixel_statistics_and_architecture(server, weights):
    for name in "resnet18", "resnetaa50":
        config = {"architecture": name, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
        server.files[f"/lab/{name}/resolve/main/model.safetensors"] = weights
        server.files[f"/lab/{name}/resolve/main/config.json"] = json.dumps(config).encode()
    assert read_model("lab/resnet18").architecture.definition.std == (0.25, 0.25, 0.25)
    with pytest.raises(InputError, match="timm's resnetaa50"):
        read_model("lab/resnetaa50")
    server.files["/timm/resnetaa50.a1h_in1k/resolve/main/model.safetensors"] = weights
    with pytest.raises(InputError, match="timm's resnetaa50"):  # The repository has no config.
        read_model("timm/resnetaa50.a1h_in1k")


@pytest.mark.parametrize(
    ("stored", "expected_repository"),
    [
        (None, "kaiyangzhou/osnet"),
        ({}, "timm/resnet18.tv_in1k"),  # As 0.1.0 wrote it.
        ({"init": "lab/net"}, "lab/net"),
    ],
)
def test_adapt_downloads_the_default_model_or_the_stored_runs_model(
    server, stored, expected_repository, tmp_path
):
    (output_directory := tmp_path / "site").mkdir()
    if stored is not None:
        config = {"task": "adapt", "minutes": 10.0, "seed": 0, **stored}
        (output_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=expected_repository):
        cefl_jax.adapt(tmp_path, output_directory)
    assert any(path.startswith(f"/{expected_repository}/") for path in server.requested_paths)
