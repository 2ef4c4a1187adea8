"""Made `0.1.0.tar.xz`, and runs only with that release (commit 771be7d) on the path.

    PYTHONPATH=RELEASE python tests/released/make_0_1_0.py tests/released/0.1.0.tar.xz

The archive is never made again: it stands for what users have on their disks.
"""

import contextlib
import io
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import cefl_jax
from cefl_jax import runtime
from cefl_jax.cli import main
from cefl_jax.data import synthetic
from cefl_jax.models import tensors
from cefl_jax.models.architecture import Architecture
from cefl_jax.models.model import Model
from cefl_jax.retrieval import index
from cefl_jax.training.checkpoints import Checkpoints

LIVE_CHANNELS, KILLED_AT = 12, 6
COMMON = "--config.data.source=folder --config.data.root=data --config.model.init=plain"
SHORT = "--config.train.epochs=3 --config.train.batch_size=16 --config.train.checkpoint_steps=2"


def run_cefl(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(command.split())
    return printed.getvalue()


def build_sparse_model():
    """Most channels are zero, and training leaves them so, which makes the archive small."""
    architecture = Architecture("resnet_tiny", 64, 32)
    weights = {name: np.array(x) for name, x in tensors.random_tensors(architecture, 0).items()}
    for name, array in weights.items():
        if not name.endswith("running_var"):
            array[LIVE_CHANNELS:] = 0
        if array.ndim == 4:
            array[:, LIVE_CHANNELS:] = 0
    return Model.from_tensors(architecture, weights)


def run_until_interrupted(command):
    save = Checkpoints.save

    def save_then_die(self, step, *rest):
        save(self, step, *rest)
        if step == KILLED_AT:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_then_die), contextlib.suppress(SystemExit):
        run_cefl(command)


def describe_model(directory, queries):
    embedder = cefl_jax.load(directory)
    return {
        "fingerprint": embedder.model.fingerprint(),
        "vectors": embedder.embed(queries).tolist(),
        "vectors_in_camera_2": embedder.embed(queries, ["2"] * len(queries)).tolist(),
    }


def write_fixtures():
    synthetic.write(synthetic.generate(people=12, cameras=2), "data")
    for path in Path("data").rglob("*.jpg"):
        Image.open(path).resize((32, 64)).save(path)
    queries = sorted(Path("data/query").iterdir())[:4]
    build_sparse_model().save("plain")
    instant = f"run --config cefl_demo {COMMON} --config.recipe=instant --workdir instant"
    run_cefl(instant)
    shutil.copytree("instant/model", "calibrated")
    answers = {name: describe_model(name, queries) for name in ("plain", "calibrated")}
    answers["instant"] = {"command": instant}

    for recipe in "cefl", "cluster":
        command = f"run --config {recipe}_demo {COMMON} {SHORT} --workdir {recipe}"
        run_until_interrupted(command)
        shutil.copytree(recipe, "ended")
        run_cefl(f"{command.rpartition(' ')[0]} ended")
        metrics = json.loads(Path("ended/metrics.json").read_text())
        answers[recipe] = {"command": command, "step": KILLED_AT, "metrics": metrics}
        answers[recipe]["vectors"] = describe_model("ended/model", queries)["vectors"]
        shutil.rmtree("ended")

    # Both kinds of file hold absolute paths, which here become those of a made-up site.
    for name, directory in ("query", "query"), ("gallery", "bounding_box_test"):
        run_cefl(f"embed data/{directory} --model plain --out {name}.npz")
        stored = dict(np.load(f"{name}.npz"))
        stored["paths"] = np.array([x.replace(str(Path.cwd()), "/site") for x in stored["paths"]])
        np.savez(f"{name}.npz", **stored)
    answers["scores"] = json.loads(
        run_cefl("evaluate --query query.npz --gallery gallery.npz --json")
    )
    columns = (stored[name] for name in ("features", "paths", "cameras"))
    made = index.add("site.index", *columns, fingerprint=str(stored["model"]))
    for name, cameras in ("hits", None), ("hits_in_camera_2", ["2"]):
        answers[name] = made.search(
            answers["plain"]["vectors"], 5, fingerprint=made.fingerprint, cameras=cameras
        )
    Path("answers.json").write_text(json.dumps(answers))


def strip_owner(member):
    """Leaves out the owner, locks, and TensorBoard's files, which are named after the host."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "tfevents" in member.name or member.name.endswith(".lock") else member


if __name__ == "__main__":
    runtime.use_cores_as_devices = lambda *_: None
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_fixtures()
        for marker in Path().rglob("commit_success.txt"):  # Orbax notes the absolute path in them.
            marker.write_text(marker.read_text().replace(str(Path.cwd()), "/site"))
        with tarfile.open(target, "w:xz") as archive:
            archive.add(".", filter=strip_owner)
