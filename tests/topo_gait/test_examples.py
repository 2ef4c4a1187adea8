import re
import runpy
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import topo_gait
from cefl_jax.cli import main
from topo_gait.reports import html

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_own_feature_example_recognises_generated_people(tmp_path, monkeypatch):
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    config = runpy.run_path(str(EXAMPLES / "own_gait_feature.py"))["get_config"]()
    config.update(methods="widths,images", protocols="fixed")
    config.data.generated_people = 3
    rows = topo_gait.run_experiment(config, tmp_path)["tables"]["090/fixed"]["rows"]
    assert rows["widths"]["normal"]["mean"] == 100 and rows["images"]["mean"]["mean"] > 50


@pytest.mark.long
def test_own_feature_example_sweeps_from_command_line(tmp_path, capsys):
    arguments = ["--config", str(EXAMPLES / "own_gait_feature.py"), "--workdir", str(tmp_path)]
    arguments += ["--config.data.generated_people=5", "--config.methods=widths"]
    main(["run", *arguments, "--vary", "widths.profile__bands=4,8"])
    assert "bands=8" in capsys.readouterr().out
    assert len(list(tmp_path.glob("cache/transformers/*"))) == 2
    assert all("widths" in path.read_text() for path in tmp_path.glob("*/report.html"))


@pytest.mark.long
def test_plane_example_lowers_its_loss(get_short_walk, save_frames, tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLES / "learn_gait_planes.py"))
    walks = [[get_short_walk(person, 90, take) for take in range(5)] for person in range(4)]
    for person, take in np.ndindex(4, 5):
        save_frames(tmp_path / f"data/00{person + 1}/nm-0{take + 1}/090", walks[person][take])
    normals = example["learn_planes"](walks, seed=0, steps=10)
    volumes = np.array([topo_gait.leg_volume(x, example["SETTINGS"]) for w in walks for x in w])
    before, after = (
        example["compute_loss"](angles, volumes, np.arange(4).repeat(5))
        for angles in (example["PAPER_ANGLES"], np.arctan2(*normals.T[::-1]))
    )
    assert after < before
    learn_planes = Mock(return_value=normals)
    monkeypatch.setitem(example["main"].__globals__, "learn_planes", learn_planes)
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    example["main"](tmp_path / "data", tmp_path / "run")
    assert len(list(learn_planes.call_args.args[0])) == 2  # The development people.
    assert "learned_authors" in capsys.readouterr().out


@pytest.mark.long
def test_extension_guide_snippets_run(tmp_path, monkeypatch):
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    guide = (EXAMPLES.parent / "docs/guides/extending-gait.md").read_text()
    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(snippet, namespace)
    assert namespace["features"].shape == (1, 16 * 20 * 20) and namespace["gradient"].all()
    config = namespace["get_config"]()
    config.update(methods="mine", protocols="fixed")
    config.data.generated_people = 3
    rows = topo_gait.run_experiment(config, tmp_path)["tables"]["090/fixed"]["rows"]
    assert rows["mine"]["normal"]["mean"] == 100
