import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cefl_jax

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# test_extension_points.py runs the callback, with a mock of wandb.
# tests/topo_gait/test_examples.py runs the gait examples.
CONFIGS = [
    path
    for path in EXAMPLES
    if path.stem not in ("own_loop", "own_callback") and "gait" not in path.stem
]


def get_stem(path):
    return path.stem


@pytest.mark.parametrize("path", EXAMPLES, ids=get_stem)
def test_example_is_short_and_uses_only_documented_names(path):
    source = path.read_text()
    reference = (ROOT / "docs/api.md").read_text()
    assert len(source.splitlines()) < 90
    imported = {"cefl_jax": "cefl_jax"}
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("cefl_jax", "reid_core")):
            imported |= {alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    used_names = {*imported.values()} | {
        f"{imported[node.value.id]}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in imported
    }
    assert not [name for name in used_names - {"cefl_jax"} if f"`{name}`" not in reference]


@pytest.mark.long
def test_example_plugins_train_together(tmp_path):
    config = cefl_jax.load_config("cefl_demo")
    for stem in "own_backbone", "own_dataset", "own_loss", "own_recipe":
        example = cefl_jax.load_config(ROOT / f"examples/{stem}.py")
        for name, cls in example.plugins.items():
            cefl_jax.plug_in(config, **{name: cls()})
    config.data.people = 16
    config.train.epochs = 6
    config.separable.channels = 8
    metrics = cefl_jax.run(config, tmp_path)
    assert (metrics["recipe"], metrics["data"]) == ("cluster_contrast", "an archive")
    assert metrics["final"]["mean_ap"] > metrics["initial"]["mean_ap"] + 0.1


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Installs the wheel in a clean virtual environment. Returns its directory and a runner."""
    directory = tmp_path_factory.mktemp("installed")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command, **variables):
        options = {
            "cwd": directory,
            "env": environment | variables,
            "stdout": subprocess.PIPE,
            "text": True,
        }
        return subprocess.run(command, check=True, **options).stdout

    uv = sys.executable, "-m", "uv"
    run_command(*uv, "build", "--wheel", "--out-dir", directory, ROOT)
    run_command(*uv, "venv", "--python", sys.executable, "env")
    run_command(*uv, "pip", "install", "--python", "env", f"{next(directory.glob('*.whl'))}[onnx]")

    def run_installed(program, *arguments, **variables):
        return run_command(directory / "env/bin" / program, *arguments, **variables)

    return directory, run_installed


@pytest.mark.long
@pytest.mark.parametrize("path", CONFIGS, ids=get_stem)
def test_example_config_runs_from_the_wheel_on_two_devices(installed, path):
    directory, run = installed
    for command in re.findall(r"^cefl (.*)", path.read_text().split('"""')[1], re.MULTILINE):
        arguments = command.replace("examples/", f"{path.parent}/").split()
        run("cefl", *(x for x in arguments if "people.zip" not in x), JAX_NUM_CPU_DEVICES="2")
    metrics = json.loads((directory / "runs" / path.stem / "metrics.json").read_text())
    if path.stem == "own_debugging":
        assert metrics["steps"] == 2
    else:
        assert metrics["final"]["mean_ap"] > metrics["initial"]["mean_ap"] + 0.2


@pytest.mark.long
def test_example_loop_runs_from_the_wheel(installed):
    output = installed[1]("python", ROOT / "examples/own_loop.py")
    before, after = map(float, re.findall(r"(\S+) mAP", output))
    assert after > before + 20
