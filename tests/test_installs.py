"""Installation from a wheel and from a git URL, in a clean environment outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.long
@pytest.mark.parametrize("version", ["3.12", "3.15"])
@pytest.mark.parametrize("source_type", ["wheel", "git"])
def test_installed_package_runs_both_demos(source_type, version, tmp_path):
    def run_command(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    uv = (sys.executable, "-m", "uv")
    source = f"git+{ROOT.as_uri()}"
    if source_type == "wheel":
        run_command(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        source = next(tmp_path.glob("*.whl")).as_uri()
    run_command(*uv, "venv", "--python", version, "env")
    run_command(*uv, "pip", "install", "--python", "env", f"cefl-jax[video] @ {source}")
    for demo in "cefl_demo", "gait_demo":
        run_command(tmp_path / "env/bin/cefl", "run", "--config", demo)
        assert (tmp_path / "runs" / demo / "report.html").exists()
    model = "runs/cefl_demo/model"
    run_command(tmp_path / "env/bin/cefl", "export", "--model", model, "--out", "model.stablehlo")
    run_command(tmp_path / "env/bin/python", "-c", "import reid_core.video")
    metrics = json.loads((tmp_path / "runs/cefl_demo/metrics.json").read_text())
    assert metrics["final"]["mean_ap"] > metrics["initial"]["mean_ap"]
    assert len(list(tmp_path.glob("env/lib/*/site-packages/[ct]*_[jg]a*/py.typed"))) == 2
