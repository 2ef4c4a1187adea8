import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cefl_jax
from cefl_jax import runtime
from cefl_jax.cli import main
from cefl_jax.data import synthetic
from cefl_jax.data.records import CropLocation, Crops, Record
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.model import Model
from cefl_jax.results.writer import write_results
from reid_core.workdir import Workdir

ROOT = Path(__file__).parents[2]
TINY = Architecture("resnet_tiny", 64, 32)
CLOCK_MODULES = (
    "cefl_jax.experiments.experiment",
    "cefl_jax.adaptation.pipeline",
    "cefl_jax.adaptation.planning",
    "cefl_jax.adaptation.rounds",
    "cefl_jax.training.checkpoints",
    "cefl_jax.training.time_budget",
    "cefl_jax.training.loop",
)
CLOCK_TICK = 0.001  # Seconds that the fake clock advances on each read.
RESULT_TRACKS = [
    Track("gate", "1", 30, 40, 3.0, 4.0),
    Track("gate", "2", 1, 20, 0.1, 2.0),
    Track("=hall", "1", 700, 900, 70.0, 90.25),
    Track("=hall", "007", 5, 9, 0.5, 0.9),
]


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    """Makes training schedules and time limits independent of the machine's speed."""
    read_clock = itertools.count(step=CLOCK_TICK).__next__
    clock = SimpleNamespace(monotonic=read_clock, process_time=read_clock)
    for module_name in CLOCK_MODULES:
        monkeypatch.setattr(f"{module_name}.time", clock)


@pytest.fixture(autouse=True)
def unchanged_process_settings(monkeypatch):
    """Disables the commands' process-wide settings, which are tested in subprocesses."""
    monkeypatch.setattr(runtime, "prepare_process", lambda: None)
    monkeypatch.setattr(runtime, "use_cores_as_devices", lambda *_: None)


@pytest.fixture
def refused(capsys):
    """Returns a context that expects exit status 2, and an error that matches a pattern."""

    @contextlib.contextmanager
    def expect_error(pattern):
        with pytest.raises(SystemExit, match=r"^2$"):
            yield
        assert re.search(pattern, capsys.readouterr().err)

    return expect_error


@pytest.fixture
def cefl(capsys):
    """Returns a function that runs a `cefl` command in this process, and returns its stdout."""

    def run_command(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def dataset():
    return synthetic.generate(people=20)


@pytest.fixture(scope="session")
def market(dataset, tmp_path_factory):
    """A synthetic dataset in Market-1501's directory layout. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("data") / "Market-1501"
    synthetic.write(dataset, directory)
    return directory


@pytest.fixture(scope="session")
def model():
    return Model.random(TINY)


@pytest.fixture(scope="session")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    model.save(directory)
    return directory


@pytest.fixture(scope="session")
def embedder(model):
    return cefl_jax.Embedder(model)


@pytest.fixture
def config(market, model_directory):
    """A CEFL config with 14 steps."""
    config = cefl_jax.load_config("cefl_demo")
    config.data.update(source="folder", root=str(market))
    config.model.init = str(model_directory)
    config.train.update(epochs=2, checkpoint_steps=4)
    return config


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """Returns a function that starts a Python subprocess with simulated CPU devices."""
    cache_directory = tmp_path_factory.mktemp("cache")

    def start_process(*arguments, devices=1):
        variables = {"JAX_NUM_CPU_DEVICES": str(devices), "XDG_CACHE_HOME": str(cache_directory)}
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start_process


@pytest.fixture
def make_result_directory(market):
    """Writes the output of `cefl track`. Each track has two crops, one frame inside its ends."""
    image_paths = iter(sorted((market / "query").iterdir()))

    def write_result_directory(path, people=(0, 1, 0, 2)):
        result = ResultDirectory(path)
        workdir = Workdir(path, {"task": "track"})
        records = []
        with workdir.acquire_lock({"cameras": ["gate", "=hall"]}):
            for track in RESULT_TRACKS:
                for frame in track.first_frame + 1, track.last_frame - 1:
                    crop_path = result.get_crop_path(track.camera, track.track, frame)
                    crop_path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(next(image_paths), crop_path)
                    location = CropLocation(frame, frame / 10, -1, 4, 20.5, 60)
                    records.append(Record(str(crop_path), track.camera, "", track.track, location))
            write_results(workdir, Crops.of(records), RESULT_TRACKS, people)
        return result

    return write_result_directory


@pytest.fixture
def result_directory(make_result_directory, tmp_path):
    return make_result_directory(tmp_path / "monday")
