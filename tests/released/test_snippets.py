"""The commands and Python in release 0.1.0's manual still run, apart from the changelog's breaks.

`snippets-0.1.0.md` contains them verbatim. Here they run with synthetic data, a tiny network
and the smallest budgets. Those that install, benchmark or need a cluster are omitted.
"""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import cefl_jax
import topo_gait
from cefl_jax import InputError, runtime
from cefl_jax.cli import main as cefl
from cefl_jax.data import synthetic
from topo_gait.cli import main as gait
from topo_gait.data.synthetic import write_dataset

ROOT = Path(__file__).parents[2]
PAGE = Path(__file__).with_name("snippets-0.1.0.md").read_text(encoding="utf-8")
SNIPPETS = dict(re.findall(r"^## (.*?)\n\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
TINY = cefl_jax.Architecture("resnet_tiny", 64, 32)
SMALLER = {
    "weights.pth": "weights",
    "WEIGHTS": "weights",
    "--minutes 10": "--minutes 0.1",
    "minutes=10": "minutes=0.1",
    '/start", 2': '/start", 0.1',
    "configs/": f"{ROOT.as_posix()}/configs/",
}
SHORT_RUN = {
    "model.init": "weights",
    "model.height": 64,
    "model.width": 32,
    "train.epochs": 1,
    "train.steps_per_epoch": 2,
    "train.minutes": 0,
}
long = pytest.mark.long


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "prepare_process", lambda: None)
    monkeypatch.setattr(runtime, "use_cores_as_devices", lambda *_: None)


def get_snippet(name):
    text = SNIPPETS[name]
    for original, replacement in SMALLER.items():
        text = text.replace(original, replacement)
    return text


def run_commands(name, *extra_arguments):
    programs = {
        "cefl": cefl,
        "topo-gait": gait,
        "launch.py": lambda arguments: cefl(["run", *arguments]),
    }
    for line in get_snippet(name).splitlines():
        program, *arguments = shlex.split(line.removeprefix("python "), comments=True)
        try:
            status = programs[program]([*arguments, *extra_arguments])
        except SystemExit as exit_error:
            status = exit_error.code
        assert not status, line


def run_python(name):
    exec(get_snippet(name), namespace := {})
    return namespace


@pytest.fixture
def crops():
    """Creates every file that the manual's commands read."""
    people = synthetic.generate(people=20)
    synthetic.write(people, "data/Market-1501")
    for number, path in enumerate(people.train.paths):
        camera = ["north gate", "yard", "hall", "dock"][int(people.train.cameras[number]) - 1]
        Path("crops", camera).mkdir(parents=True, exist_ok=True)
        Path("crops", camera, f"{412 + number:04}.jpg").write_bytes(people.train.read(path))
    for name, split in ("query", people.query), ("gallery", people.gallery):
        rows = zip("data/Market-1501/" + split.paths, split.cameras, split.identities, strict=True)
        Path(f"{name}.csv").write_text("\n".join(["path,camera,identity", *map(",".join, rows)]))
    shutil.copy("crops/yard/0415.jpg", "someone.jpg")
    shutil.copytree("data/Market-1501/query", "queries")
    shutil.copytree("data/Market-1501/bounding_box_test", "others")
    cefl_jax.Model.random(TINY).save("weights")


@pytest.fixture
def adapted_model(crops):
    shutil.copytree("weights", "site/model")


def save_video(path, walk):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 25, walk.shape[:0:-1])
    for frame in walk:
        writer.write(np.dstack([frame] * 3))
    writer.release()


@long
def test_quickstart_commands_produce_an_export(crops):
    run_commands("First commands")
    assert Path("matches.html").exists() and Path("site.onnx").exists()


@long
def test_quickstart_python_produces_an_export(crops):
    (hits,) = run_python("First steps in Python")["matches"].values()
    assert hits[0].name.endswith("0415.jpg") and Path("site.onnx").exists()


def test_embed_and_evaluate_commands_run(adapted_model, capsys):
    for name in "query", "gallery":
        cefl(["embed", f"{name}.csv", "--model", "weights", "--out", f"{name}.npz"])
    run_commands("Embedding and scoring")
    assert (
        capsys.readouterr().out.count("mAP") == 2 and len(np.load("features.npz")["paths"]) == 240
    )


def test_search_commands_run(adapted_model, capsys):
    cefl(["index", "crops", "--model", "weights", "--index", "site.index"])
    run_commands("Searching")
    output = capsys.readouterr().out
    assert ",north gate," in output and "rate of 5%" in output and "Removed 1 " in output


def test_index_snippet_needs_only_the_upgrade_step():
    with pytest.raises(InputError, match="strangers="):
        run_python("The index")
    strangers = "strangers=np.random.default_rng(1).normal(size=(100, 64))"
    exec(get_snippet("The index").replace("=0.05)", f"=0.05, {strangers})"), namespace := {})
    assert namespace["hits"][0].name == "crop_0.jpg" and namespace["hits"][0].is_match


def test_missing_dataset_error_names_the_dataset(capsys):
    with pytest.raises(AssertionError, match="cefl_duke"):
        run_commands("The paper")
    assert "No duke data" in capsys.readouterr().err


@long
@pytest.mark.parametrize(
    ("name", "extra_settings"),
    [
        ("The paper", {}),
        ("Clustering", {}),
        ("On a GPU", {}),
        ("A sweep", {}),
        ("CamStyle", {"camstyle.min_identity": 0}),
        ("A shipped config", {}),
    ],
)
def test_experiment_commands_write_a_report(crops, name, extra_settings):
    shutil.copytree("data/Market-1501", "data/DukeMTMC-reID")
    run_commands(name, *(f"--config.{key}={x}" for key, x in (SHORT_RUN | extra_settings).items()))
    assert list(Path("runs").glob("*/report.html"))


@long
def test_tfds_snippet_prepares_records(crops):
    assert len(run_python("TFDS")["tfds"].read_dataset("records", "market").train) == 240


@long
@pytest.mark.parametrize("name", ["your_images", "cefl", "gait"])
def test_notebook_code_runs(name, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = run_python(f"Notebook {name}")
    assert namespace.keys() & {"page", "recognizer"}


def test_gait_in_python():
    recognizer = run_python("Gait in Python")["recognizer"]
    assert list(recognizer.predict([topo_gait.generate_walk(1, take=1)])) == ["Bo"]
    assert Path("staff.gallery").exists()


def test_gait_commands(capsys):
    for person, take in np.ndindex(5, 2):
        Path("staff", f"p{person}").mkdir(parents=True, exist_ok=True)
        np.save(f"staff/p{person}/{take}.npy", topo_gait.generate_walk(person, take))
    for take, name in enumerate(["monday.mp4", "gate.mp4"]):
        save_video(name, topo_gait.generate_walk(9, take))
    run_commands("Gait commands")
    assert "Ana" in capsys.readouterr().out


@long
def test_gait_experiments():
    write_dataset(Path("data/casia-b"), 6)
    shutil.copytree("data/casia-b", "data/casia-a")
    for person, name in enumerate(["ana", "bo", "cy", "di"]):
        for take, day in enumerate(["monday", "tuesday", "friday", "sunday"]):
            (directory := Path("my-walks", name, day)).mkdir(parents=True)
            for number, frame in enumerate(topo_gait.generate_walk(person, take)):
                Image.fromarray(frame).save(directory / f"{number}.png")
    run_commands("Gait experiments")
    assert len(list(Path("runs").glob("*/report.html"))) == 4
