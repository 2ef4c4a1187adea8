"""Made `0.2.0-results.tar.xz`, and runs only with that release (commit 77c593d) on the path.

    PYTHONPATH=RELEASE python tests/released/make_0_2_0_results.py

The archive is never made again: it stands for what users have on their disks. Its model and source
crops are those of `0.1.0.tar.xz`.
"""

import contextlib
import shutil
import tarfile
import tempfile
from pathlib import Path

from cefl_jax.data.people_folder import PeopleFolder

import cefl_jax
from cefl_jax.video import synthetic

DIRECTORY = Path(__file__).resolve().parent
OUTPUTS = ("tracked", "tracked.index", "linked", "linked.index")


def name_tracks(directory):
    rows = [f"P{x.track},{x.camera},{x.track}\n" for x in PeopleFolder(directory).tracks()]
    Path(directory, "people.csv").write_text("person,camera,track\n" + "".join(rows))


def write_outputs():
    embedder = cefl_jax.load("plain")
    gate = synthetic.write("footage", fps=5)[0]
    cefl_jax.track(gate.video, "tracked", "plain", detections=gate.detections, silhouettes=True)
    name_tracks("tracked")
    cefl_jax.Gallery("tracked.index", embedder).add("tracked")
    cefl_jax.forget("tracked", "P1")

    cefl_jax.people("data/query", "linked", "plain")
    name_tracks("linked")
    shutil.move("data/query", "archive")
    cefl_jax.Gallery("linked.index", embedder).add("archive")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary, contextlib.chdir(temporary):
        with tarfile.open(DIRECTORY / "0.1.0.tar.xz") as archive:
            archive.extractall(filter="data")
        write_outputs()
        with tarfile.open(DIRECTORY / "0.2.0-results.tar.xz", "w:xz") as archive:
            for name in OUTPUTS:
                archive.add(name)
