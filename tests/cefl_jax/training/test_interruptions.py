"""Resuming after SIGKILL and SIGTERM, in subprocesses."""

import hashlib
import random
import signal
import time

import numpy as np
import pytest

import cefl_jax

SHORT_RUN = [
    "--config",
    "cefl_demo",
    "--config.data.people=16",
    "--config.train.checkpoint_steps=3",
]
# Runs `cefl run`, and signals itself just before it commits a checkpoint at or after `first_step`.
SIGNAL_DURING_SAVE = """
import os, sys
from cefl_jax.cli import main

signal_number, first_step = map(int, sys.argv[1:3])

def send_signal(event, arguments):
    name = os.path.basename(arguments[1]) if event == "os.rename" else ""
    if name.isdecimal() and int(name) >= first_step:
        os.kill(os.getpid(), signal_number)

sys.addaudithook(send_signal)
main(["run", *sys.argv[3:]])
"""


def list_saved_steps(workdir):
    return [int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal()]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def wait_for_success(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def embed_queries(workdir, dataset):
    return cefl_jax.load(workdir / "model").embed_crops(dataset.query)


@pytest.mark.long
def test_killed_and_resumed_run_matches_an_uninterrupted_one(python, dataset, tmp_path):
    uninterrupted = tmp_path / "uninterrupted"
    killed = tmp_path / "killed"
    wait_for_success(python("launch.py", *SHORT_RUN, "--workdir", uninterrupted))

    process = python(
        "-c", SIGNAL_DURING_SAVE, int(signal.SIGKILL), 6, *SHORT_RUN, "--workdir", killed
    )
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL, output
    assert list(killed.glob("checkpoints/*tmp*"))

    saved_step = max(list_saved_steps(killed))
    process = python(
        "-c", SIGNAL_DURING_SAVE, int(signal.SIGTERM), 12, *SHORT_RUN, "--workdir", killed
    )
    output = process.communicate()[0]
    assert f"resuming from step {saved_step}." in output and process.returncode != 0
    assert "Traceback" not in output

    output = wait_for_success(python("launch.py", *SHORT_RUN, "--workdir", killed))
    assert "resuming from step" in output
    np.testing.assert_allclose(
        embed_queries(killed, dataset), embed_queries(uninterrupted, dataset), atol=1e-6
    )


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4)])
def test_checkpoint_resumes_on_a_different_device_count(before, after, python, tmp_path):
    process = python("launch.py", *SHORT_RUN, "--workdir", tmp_path, devices=before)
    wait_until(lambda: list_saved_steps(tmp_path), process)
    process.kill()
    process.communicate()
    output = wait_for_success(python("launch.py", *SHORT_RUN, "--workdir", tmp_path, devices=after))
    assert "resuming from step" in output and list_saved_steps(tmp_path) == [48]


def hash_outputs(workdir):
    files = sorted([*workdir.glob("model/*"), *workdir.glob("*camstyle/*.jpg")])
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["cefl", "cluster", "pretrain", "camstyle"])
def test_outputs_are_identical_after_twenty_random_kills(recipe, python, tmp_path):
    camstyle = {"channels": 4, "blocks": 1, "height": 32, "width": 16, "min_identity": 0}
    command = ["launch.py", *SHORT_RUN, f"--config.recipe={recipe}", "--config.train.epochs=30"]
    command += [f"--config.camstyle.{name}={value}" for name, value in camstyle.items()]
    uninterrupted = tmp_path / "uninterrupted"
    killed = tmp_path / "killed"
    rng = random.Random(0)
    wait_for_success(python(*command, "--workdir", uninterrupted))
    for _ in range(20):
        process = python(*command, "--workdir", killed)
        if rng.random() < 0.7:  # Otherwise it is killed during start-up.
            last = max(list_saved_steps(killed), default=0)
            wait_until(lambda last=last: max(list_saved_steps(killed), default=0) > last, process)
            time.sleep(rng.uniform(0, 0.25))
        else:
            time.sleep(rng.uniform(0, 4))
        assert process.poll() is None
        process.kill()
        process.communicate()
    wait_for_success(python(*command, "--workdir", killed))
    assert hash_outputs(killed) == hash_outputs(uninterrupted) != {}
