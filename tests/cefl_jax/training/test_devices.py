"""Results are the same on 1, 4 or 8 devices, and on 2 hosts with 2 devices each."""

import json
import socket

import numpy as np
import orbax.checkpoint as ocp
import pytest

long = pytest.mark.long
# The second step reads what the first wrote to every shard of the bank. The optimiser is SGD,
# because Adam is invariant to a wrongly scaled gradient.
TWO_STEPS = {"epochs": 1, "steps_per_epoch": 2, "optimiser": "sgd", "warmup": 0, "norm_group": 16}


def launch_run(python, arguments, devices, hosts=1):
    flags = [[]]
    if hosts > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = [["--coordinator", address, "--hosts", hosts, "--host", i] for i in range(hosts)]
    for process in [
        python("launch.py", *arguments, *host_flags, devices=devices) for host_flags in flags
    ]:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output


@long
@pytest.mark.parametrize("recipe", ["cefl", "cluster", "pretrain", "camstyle"])
def test_steps_are_independent_of_device_and_host_count(recipe, python, tmp_path):
    settings = {f"train.{name}": value for name, value in TWO_STEPS.items()}
    settings |= {"recipe": recipe, "data.people": 8, "train.learning_rate": 0.01}
    camstyle = {"channels": 4, "blocks": 1, "critic_steps": 1, "height": 32, "width": 16}
    if recipe == "camstyle":
        settings |= {f"camstyle.{name}": x for name, x in (camstyle | {"min_identity": 0}).items()}
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    states = []
    for devices, hosts in (1, 1), (4 if recipe == "cefl" else 8, 1), (2, 2):
        workdir = tmp_path / f"{hosts}x{devices}"
        launch_run(
            python, ["--config", "cefl_demo", *overrides, "--workdir", workdir], devices, hosts
        )
        device_info = json.loads((workdir / "run.json").read_text())["environment"]["devices"]
        assert (device_info["count"], device_info["hosts"]) == (devices * hosts, hosts)
        states.append(ocp.StandardCheckpointer().restore(workdir / "checkpoints/2/state"))
    variable_names = [name for name in states[0] if "optimiser" not in name]
    for other in states[1:]:
        for name in variable_names:
            np.testing.assert_allclose(
                other[name], states[0][name], atol=1e-5, rtol=1e-5, err_msg=name
            )


@long
def test_demo_map_is_independent_of_device_and_host_count(python, tmp_path):
    scores = []
    for devices, hosts in (1, 1), (4, 1), (2, 2):
        workdir = tmp_path / f"{hosts}x{devices}"
        launch_run(python, ["--config", "cefl_demo", "--workdir", workdir], devices, hosts)
        scores.append(json.loads((workdir / "metrics.json").read_text())["final"]["mean_ap"])
    assert np.ptp(scores) < 0.02, scores


@long
def test_two_hosts_extend_a_sweep_and_retain_its_checkpoints(python, tmp_path):
    command = ["--config", "cluster_demo", "--workdir", tmp_path, "--seeds", 1]
    command += ["--config.data.people=8", "--config.train.frozen_stages=5"]
    for epochs in 1, 2:
        settings = f"--config.train.epochs={epochs}", "--config.train.keep_epochs=1"
        launch_run(python, [*command, *settings], 1, 2)
    run = tmp_path / "seed=0"
    assert len((run / "history.csv").read_text().splitlines()) == 3
    assert len(list(run.glob("*/*/model/model.json"))) == 3  # 2 checkpoints and 1 archive.
