"""Writes `0.2.0.tar.xz`. It runs only with that release (commit 77c593d) on the path.

    PYTHONPATH=RELEASE python tests/released/make_0_2_0.py tests/released/0.2.0.tar.xz

The archive is never regenerated: it stands for the files that users have stored. All its data is
generated. `expected/*.json` in it holds the release's results for those files.
"""

import contextlib
import csv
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
import topo_gait
from cefl_jax import runtime
from cefl_jax.cli import main
from cefl_jax.data import synthetic
from cefl_jax.models import tensors
from cefl_jax.training.checkpoints import Checkpoints
from cefl_jax.video import synthetic as synthetic_video
from topo_gait.cli import main as gait_main

NONZERO_CHANNELS = 8  # Of each layer. The others stay zero in training, and compress well.
INTERRUPTED_STEP = 3  # In the middle of the second epoch.
DATA_FLAGS = "--config.data.source=folder --config.data.root=data --config.model.init=two_heads"
TRAIN_FLAGS = (
    "--config.train.epochs=3 --config.train.steps_per_epoch=2 --config.train.batch_size=16 "
    "--config.train.checkpoint_steps=1"
)
RECIPE_FLAGS = {
    "cefl": "--config.train.average=0.5",
    "cluster": "--config.train.frozen_stages=1",
    "pretrain": "--config.pretrain.head_width=8",
    "camstyle": "--config.camstyle.channels=4 --config.camstyle.blocks=1 "
    "--config.camstyle.critic_steps=1 --config.camstyle.height=32 --config.camstyle.width=16 "
    "--config.camstyle.min_identity=0",
}
SWEEP_CONFIG = """import cefl_jax


def get_config():
    first, second = (cefl_jax.load_config("cefl_demo") for _ in range(2))
    for stage, init in (first, "two_heads"), (second, "@first"):
        stage.recipe = "instant"
        stage.data.update(source="folder", root="data")
        stage.model.init = init
    pipeline = cefl_jax.pipeline_config(first=first, second=second)
    return cefl_jax.sweep_config(pipeline, "second.trapezoid_map", (False, True), seeds=1)
"""


def run_command(command, entry_point=main):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert not entry_point(command.split())
    return output.getvalue()


def run_until_checkpoint(command, min_step):
    """Interrupts `command` after its first checkpoint from `min_step`, and returns that step."""
    save = Checkpoints.save
    saved_steps = []

    def save_and_interrupt(self, step, *arguments):
        save(self, step, *arguments)
        if step >= min_step:
            saved_steps.append(step)
            raise KeyboardInterrupt

    with (
        mock.patch.object(Checkpoints, "save", save_and_interrupt),
        contextlib.suppress(SystemExit),
    ):
        run_command(command)
    return saved_steps[0]


def read_json(path):
    return json.loads(Path(path).read_text())


def write_expected(name, **values):
    Path("expected").mkdir(exist_ok=True)
    Path("expected", f"{name}.json").write_text(json.dumps(values))


def describe_model(path):
    embedder = cefl_jax.load(path)
    queries = sorted(Path("data/query").iterdir())[:4]
    return {
        "fingerprint": embedder.model.fingerprint(),
        "embeddings": embedder.embed(queries).tolist(),
        "camera_2_embeddings": embedder.embed(queries, ["2"] * 4).tolist(),
    }


def write_sparse_model(architecture, directory):
    weights = {name: np.array(x) for name, x in tensors.random_tensors(architecture, 0).items()}
    for name, array in weights.items():
        if not name.endswith("running_var"):
            array[NONZERO_CHANNELS:] = 0
        if array.ndim > 1:
            array[:, NONZERO_CHANNELS:] = 0
    cefl_jax.Model.from_tensors(architecture, weights).save(directory)


def write_models():
    synthetic.write(synthetic.generate(people=24, cameras=2), "data")
    for path in Path("data").rglob("*.jpg"):
        Image.open(path).resize((32, 64)).save(path, optimize=True)
    architecture = cefl_jax.Architecture(
        "resnet_tiny", 64, 32, head_width=8, head_relu=False, erased_head="bfe"
    )
    write_sparse_model(architecture, "two_heads")
    run_command(f"run --config cefl_demo {DATA_FLAGS} --config.recipe=instant --workdir instant")
    shutil.move("instant/model", "calibrated")
    shutil.rmtree("instant")
    write_expected("models", **{name: describe_model(name) for name in ("two_heads", "calibrated")})


def write_export():
    write_sparse_model(cefl_jax.Architecture("osnet_x0_25", 64, 32), "osnet")
    run_command("export --model osnet --out exported.pth")
    write_expected("export", fingerprint=cefl_jax.load("osnet").model.fingerprint())
    shutil.rmtree("osnet")


def write_runs(recipes=tuple(RECIPE_FLAGS)):
    """Leaves each recipe's run interrupted, and a finished copy of CEFL's."""
    for recipe in recipes:
        command = f"run --config cefl_demo {DATA_FLAGS} {TRAIN_FLAGS} --config.recipe={recipe}"
        command = f"{command} {RECIPE_FLAGS[recipe]}"
        step = run_until_checkpoint(f"{command} --workdir {recipe}", INTERRUPTED_STEP)
        finished = shutil.copytree(recipe, Path(f"{recipe}_finished"))
        run_command(f"{command} --workdir {finished}")
        with (finished / "history.csv").open() as file:
            history = list(csv.DictReader(file))
        expected = {"command": command, "step": step, "history": history}
        expected["metrics"] = read_json(finished / "metrics.json")
        if recipe != "camstyle":
            expected["model"] = describe_model(finished / "model")
        write_expected(recipe, **expected)
        if recipe != "cefl":
            shutil.rmtree(finished)


def write_adapt_runs():
    command = "adapt data/bounding_box_train data/bounding_box_test data/query --init two_heads"
    command = f"{command} --minutes 120"  # Ample: the limit on passes ends the training.
    step = run_until_checkpoint(f"{command} --out adapt", 1)
    shutil.copytree("adapt", "adapt_finished")
    run_command(f"{command} --out adapt_finished")
    metrics = read_json("adapt_finished/metrics.json")
    model = describe_model("adapt_finished/adapted")
    write_expected("adapt", command=command, step=step, metrics=metrics, model=model)


def write_sweep():
    Path("sweep_config.py").write_text(SWEEP_CONFIG)
    run_command("run --config sweep_config.py --workdir sweep")
    write_expected("sweep", metrics=read_json("sweep/metrics.json"))


def correct_people(directory):
    """Names three people in `people.csv`, and marks one track unknown and one as no person."""
    with Path(directory, "people.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    for index, row in enumerate(rows):
        row[0] = ("red", "green", "blé")[index % 3]
    rows[-1][0] = "?"
    rows[-2][0] = "-1"
    with Path(directory, "people.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([header, *rows])


def write_results():
    """Writes both kinds of result directory, an index with deletions, and a features file."""
    model = "--model two_heads"
    synthetic_video.write("footage", fps=5)
    videos = "footage/gate.mp4 footage/hall.mp4 --detections footage/gate.txt footage/hall.txt"
    run_command(f"track {videos} --out track {model}")
    shutil.rmtree("footage")
    rows = ["path,camera,track,frame,seconds,x,y,w,h"]
    for index, path in enumerate(sorted(Path("data/bounding_box_test").iterdir())[:24]):
        camera = path.name.split("_")[1]
        rows.append(f"{path},{camera},{index // 2},{10 * index + 1},{index / 2},{index},5,32,64")
    Path("manifest.csv").write_text("\n".join(rows))
    run_command(f"people manifest.csv --out people {model}")
    run_command(f"index track {model} --index site.index")
    for directory in "track", "people":
        correct_people(directory)
        run_command(f"forget {directory} red" + " --index site.index" * (directory == "track"))
        run_command(f"people {directory} --out {directory}")
        run_command(f"embed {directory} {model} --out {directory}.npz")
        scores = json.loads(run_command(f"evaluate {directory} {model} --json"))
        write_expected(directory, scores=scores)
    scores = json.loads(run_command("evaluate --query track.npz --gallery track.npz --json"))
    write_expected("features", scores=scores)
    query = sorted(Path("track/crops").rglob("*.jpg"))[0]
    search = f"search {query} {model} --index site.index --format json"
    threshold = "--false-match-rate 0.2 --strangers data/query"
    commands = search, f"{search} --camera hall", f"{search} {threshold}"
    write_expected("index", **{command: json.loads(run_command(command)) for command in commands})


def write_gait_files():
    def generate_walks(keys):
        return [topo_gait.generate_walk(person, take, view=view) for person, take, view in keys]

    keys = [(person, 0, view) for person in range(100, 106) for view in (30, 90)]
    people, _, views = zip(*keys, strict=True)
    metric = topo_gait.ViewMetric().fit(generate_walks(keys), people, views)
    for strip in metric.encoder_.maps:  # Zeros compress; the full arrays take megabytes.
        for axes, _, projection in strip:
            axes[:, 2:] = 0
            axes[np.arange(len(axes)) % 4 > 0] = 0
            projection[:, 3:] = 0
    metric.save("views.metric")
    metric = topo_gait.ViewMetric.load("views.metric")
    probe_keys = [(0, 5, 90), (1, 5, 30), (2, 5, 60), (25, 0, 90)]
    probes = generate_walks(probe_keys)
    expected = {"probes": probe_keys, "similarity": metric.similarity(probes, probes).tolist()}
    keys = [(person, take, view) for person in range(3) for take in (0, 1) for view in (30, 90)]
    labels = [f"person {person}" for person, _, _ in keys]
    for name, gallery_metric in ("plain.gallery", None), ("metric.gallery", metric):
        topo_gait.Recognizer(metric=gallery_metric).fit(generate_walks(keys), labels).save(name)
        recognizer = topo_gait.Recognizer.load(name)
        expected[name] = [recognizer.identify(probe)._asdict() for probe in probes]
    write_expected("gait", **expected)

    for person, take in np.ndindex(3, 2):
        Path(f"walks/{person}").mkdir(parents=True, exist_ok=True)
        np.save(f"walks/{person}/{take}.npy", topo_gait.generate_walk(person, take, strides=1.2))
    run_command("evaluate walks --workdir gait_run", gait_main)


def anonymize_paths():
    """Replaces the current directory's absolute path by a placeholder of the same length."""
    root = str(Path.cwd())
    placeholder = "/site".ljust(len(root), "_")
    write_expected("root", placeholder=placeholder)
    for path in Path().rglob("*"):
        if path.suffix == ".npz":
            arrays = dict(np.load(path))
            for name in "paths", "tables":
                arrays[name] = np.char.replace(arrays[name], root, placeholder)
            np.savez(path, **arrays)
        elif path.is_file():
            path.write_bytes(path.read_bytes().replace(root.encode(), placeholder.encode()))


def filter_member(member):
    """Drops the owner, locks, and TensorBoard's files, which are named after the host."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "tfevents" in member.name or member.name.endswith(".lock") else member


def write_archive(path):
    anonymize_paths()
    for report in Path().rglob("report.html"):  # Only the head is read back.
        report.write_bytes(report.read_bytes()[:1024])
    with tarfile.open(path, "w:xz", preset=9) as archive:
        archive.add(".", filter=filter_member)


if __name__ == "__main__":
    runtime.use_cores_as_devices = lambda *_: None
    archive_path = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_models()
        write_export()
        write_runs()
        write_adapt_runs()
        write_sweep()
        write_results()
        write_gait_files()
        write_archive(archive_path)
