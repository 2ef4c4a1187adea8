import json
import re
import runpy
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.io

from topo_gait import InputError, default_config, format_results, run_experiment, signature
from topo_gait.data.synthetic import CASIA_WALK_NAMES
from topo_gait.experiments import features
from topo_gait.experiments.config import PaperSignatureSettings
from topo_gait.experiments.reference_signatures import MAT_FIELDS
from topo_gait.reports import html

CONFIGS = Path(__file__).parents[3] / "configs"


def make_config(root, **settings):
    config = default_config()
    config.update_from_flattened_dict({"data.root": str(root), **settings})
    return config


@pytest.fixture
def skip_figures(monkeypatch):
    """Disables the rendering of the report's figures, which is slow."""
    monkeypatch.setattr(html, "_to_data_url", lambda figure: "")


@pytest.fixture
def dataset(tmp_path, get_walk, save_walks, skip_figures):
    """The root of a dataset of three people with two walks each."""
    walks = {f"p{person}/day{day}": get_walk(person, day) for person, day in np.ndindex(3, 2)}
    save_walks(tmp_path / "data", walks)
    return tmp_path / "data"


@pytest.mark.long
def test_demo_config_writes_metrics_and_report(tmp_path, capsys):
    config = runpy.run_path(str(CONFIGS / "gait_demo.py"))["get_config"]()
    config.data.generated_people = 5
    config.repeats = 2
    config.pca_components = 200
    metrics = run_experiment(config, tmp_path)
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert json.loads((tmp_path / "config.json").read_text()) == config.to_dict()
    tables = metrics["tables"]
    for key in ("fixed", "fixed_later_people", "experiment_1", "experiment_2", "unseen"):
        rows = tables[f"090/{key}"]["rows"]
        assert rows["Recognizer"]["mean"]["mean"] > 90
        assert sum(name.startswith("Baseline") for name in rows) == 3
    assert "30 walks among 5 people. So few walks support only 8" in tables["090/fixed"]["note"]
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 6
    assert not capsys.readouterr().out and metrics["seconds"] > 0
    assert re.search(r"Recognizer +100.0 ± 0.0", format_results(metrics))


def test_unusable_walks_are_reported(dataset, get_walk, save_walks, tmp_path):
    save_walks(dataset, {"<b>x/short": get_walk(5)[:3]})
    (dataset / "p0/corrupt.npy").write_bytes(b"")
    metrics = run_experiment(make_config(dataset), tmp_path / "run")
    assert (metrics["walks"], set(metrics["left_out"])) == (6, {"<b>x/short", "p0/corrupt"})
    assert metrics["tables"]["halves"]["rows"]["Recognizer"]["worst"]["mean"] == 100
    assert "Not run" in metrics["tables"]["unseen"]["note"]
    assert "&lt;b&gt;x/short" in (tmp_path / "run/report.html").read_text()


def test_unseen_protocol_is_skipped_with_two_training_people(
    dataset, get_walk, save_walks, tmp_path
):
    save_walks(dataset, {f"p3/day{day}": get_walk(3, day) for day in range(2)})
    config = make_config(dataset, methods="paper", protocols="unseen")
    metrics = run_experiment(config, tmp_path / "run")
    assert "there are 2 and 2" in metrics["tables"]["unseen"]["note"]


def test_cache_is_keyed_by_content_and_settings(dataset, tmp_path, monkeypatch):
    decode_spy = Mock(wraps=features.decode_walk)
    monkeypatch.setattr(features, "decode_walk", decode_spy)

    def count_decoded_walks(run_name, **settings):
        decode_spy.reset_mock()
        config = make_config(dataset, cache=str(tmp_path / "cache"), methods="paper", **settings)
        run_experiment(config, tmp_path / run_name)
        return len(decode_spy.call_args_list)

    assert count_decoded_walks("first") == 6
    (dataset / "p0").rename(dataset / "renamed")
    next((tmp_path / "cache").rglob("*.safetensors")).write_bytes(b"")
    assert count_decoded_walks("one corrupt entry") == 1
    assert count_decoded_walks("other settings", **{"signature.windows": 12}) == 6


def test_workdir_rejects_changed_config_or_data(dataset, tmp_path):
    config = make_config(dataset, methods="paper")
    workdir = tmp_path / "run"
    assert run_experiment(config, workdir) == run_experiment(config, workdir)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        run_experiment(make_config(dataset, methods="paper", seed=1), workdir)
    with pytest.raises(InputError, match="other files"):
        run_experiment(config, dataset)
    shutil.rmtree(dataset / "p2")
    with pytest.raises(InputError, match="walks have changed"):
        run_experiment(config, workdir)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.root": "nowhere"}, "PERSON/WALK"),
        ({"methods": "magic"}, "paper, departures"),
        ({"protocols": "cross_view"}, "two views"),
        ({"repeats": 0}, "repeats"),
        ({"data.exclude": "p0, p1"}, "2 people"),
        ({"data.reference": "missing.mat"}, "missing.mat"),
    ],
)
def test_invalid_config_fails_before_writing(dataset, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run_experiment(make_config(dataset, **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_cross_view_excludes_same_view_pairs(skip_figures, get_walk, save_walks, tmp_path):
    """The last two people are swapped between the views, so only same-view pairs could match."""
    seeds_by_view = {"072": [0, 1, 2, 3, 4], "090": [0, 1, 2, 4, 3]}
    walks = {
        f"00{person}/{name}/{view}": get_walk(seed, take)
        for view, seeds in seeds_by_view.items()
        for person, seed in enumerate(seeds)
        for take, name in enumerate(["nm-01", "nm-05"])
    }
    save_walks(tmp_path / "views", walks)
    config = make_config(tmp_path / "views", protocols="fixed,cross_view", methods="recognizer")
    config.data.views = "all"
    tables = run_experiment(config, tmp_path / "run")["tables"]
    assert tables["072/fixed"]["rows"]["Recognizer"]["normal"]["mean"] == 100
    assert tables["cross_view"]["rows"]["Recognizer"]["normal"]["mean"] == 0
    config.data.views = "072,180"
    with pytest.raises(InputError, match="view 180; found 072, 090"):
        run_experiment(config, tmp_path / "other")


def test_reference_signatures_align_with_walks(skip_figures, get_walk, save_walks, tmp_path):
    signatures = np.zeros((20, 16, 48))
    for person in (1, 2):
        for take, name in enumerate(CASIA_WALK_NAMES[3:7]):
            frames = get_walk(person, person + take)
            save_walks(tmp_path / "casia", {f"00{person}/{name}/090": frames})
            row = 10 * (person - 1) + sorted(CASIA_WALK_NAMES).index(name)
            signatures[row] = signature(frames, PaperSignatureSettings())
    fields = dict(zip(MAT_FIELDS, signatures.swapaxes(0, 1), strict=True))
    content = {"GaitSignatures": fields | {"Labels": np.repeat([1, 2], 10)}}
    scipy.io.savemat(tmp_path / "authors.mat", content)
    config = make_config(tmp_path / "casia", protocols="fixed", methods="paper")
    config.data.reference = str(tmp_path / "authors.mat")
    cells = run_experiment(config, tmp_path / "run")["tables"]["agreement"]["rows"]["all"]
    assert [cell["mean"] for cell in cells.values()] == pytest.approx([100] * 4)


def test_archives_give_same_results_as_directories(dataset, tmp_path):
    for person, archive_format in {"p0": "gztar", "p1": "zip", "p2": "tar"}.items():
        shutil.make_archive(tmp_path / "archives" / person, archive_format, dataset, person)
    expected = run_experiment(make_config(dataset, methods="paper"), tmp_path / "run1")
    actual = run_experiment(make_config(tmp_path / "archives", methods="paper"), tmp_path / "run2")
    assert actual | {"seconds": 0} == expected | {"seconds": 0}


def test_partial_dataset_runs_only_feasible_protocols(skip_figures, get_walk, save_walks, tmp_path):
    walks = {f"00{x}/nm-0{take}/090": get_walk(x, take) for x in range(5) for take in (1, 2)}
    save_walks(tmp_path / "partial", walks)
    config = make_config(tmp_path / "partial", methods="paper", **{"data.exclude": "4"})
    metrics = run_experiment(config, tmp_path / "run")
    tables = metrics["tables"]
    skipped = {key for key, table in tables.items() if table["note"].startswith("Not run")}
    assert set(tables) - skipped == {"090/experiment_1"} and len(skipped) == 3
    assert "nobody has that name" in format_results(metrics)


def test_misspelt_config_key_raises_attribute_error():
    with pytest.raises(AttributeError, match="views"):
        default_config().data.view = "072"
