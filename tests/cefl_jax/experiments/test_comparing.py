"""Sweeps over grids and seeds, `cefl compare`, and a config's help text."""

import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import cefl_jax
from cefl_jax import InputError
from cefl_jax.experiments import sweep_grid
from cefl_jax.experiments.registry import get_used_settings, resolve_config
from cefl_jax.reports import plots
from cefl_jax.reports.scores import Mean
from cefl_jax.reports.table_formats import format_latex, format_markdown
from reid_core.settings import flatten_config

SPECIAL_CHARACTERS = "=a|b_*c* <i>$\\frac{1}$ & 5% [x](y) `z` &amp; ~^#"


@pytest.fixture
def store_run(tmp_path):
    """Writes a finished run's files, without training."""

    def write_run(name, score, model="0a", **overrides):
        config = cefl_jax.default_config()
        config.update_from_flattened_dict({"model.init": "start", **overrides})
        final = dict.fromkeys(("mean_ap", "rank1", "rank5", "rank10", "mean_inp"), score)
        splits = {split: {"checksum": "1b"} for split in ("train", "query", "gallery")}
        contents = {
            "config": get_used_settings(resolve_config(config)),
            "run": {"format": 1, "inputs": {"model": model, **splits}},
            "metrics": {"final": final | {"cmc": [score, 1]}, "seconds": 10 * score},
        }
        (directory := tmp_path / name).mkdir()
        for file, content in contents.items():
            (directory / f"{file}.json").write_text(json.dumps(content))
        (directory / "history.csv").write_text(
            f"epoch,step,loss,mAP\n1,5,{score},\n2,9,0,{score}\n"
        )
        return directory

    return write_run


def test_run_without_effective_activation_cache_is_a_separate_group(store_run):
    runs = [store_run(name, 0.5, **{"train.cache_frozen": True}) for name in "ab"]
    record = json.loads((runs[1] / "run.json").read_text())
    record["inputs"]["frozen maps"] = "not kept"
    (runs[1] / "run.json").write_text(json.dumps(record))
    assert "train.cache_frozen" in cefl_jax.compare(runs).table("csv")


def test_runs_that_differ_only_in_seed_are_aggregated(store_run, cefl, monkeypatch):
    scores = [0.5, 0.6, 0.9]
    runs = [store_run(f"a{seed}", x, seed=seed) for seed, x in enumerate(scores[:2])]
    runs.append(store_run("moved", 0.9, seed=2, **{"model.init": "b", "train.score_epochs": 1}))
    runs += [store_run("k", 0.25, **{"cefl.k": 5}), store_run("c", 0.75, recipe="cluster")]
    runs += [store_run("repeat", 0.5), unfinished := store_run("unfinished", 0, seed=7), runs[0]]
    (unfinished / "metrics.json").unlink()
    rows = list(csv.DictReader(io.StringIO(cefl("compare", *runs, "--format", "csv"))))
    assert [list(row.values())[:4] for row in rows] == [
        ["a0", "cefl", "25", "3"],
        ["k", "cefl", "5", "1"],
        ["c", "cluster", "", "1"],
    ]
    assert float(rows[0]["mAP"]) == pytest.approx(100 * np.mean(scores))
    assert float(rows[0]["mAP std"]) == pytest.approx(100 * np.std(scores, ddof=1))
    assert (rows[1]["mAP std"], rows[1]["Seconds"]) == ("", "2.5")
    assert re.split("  +|\n", cefl("compare", *runs[:3], "--score", "rank-1").strip()) == [
        *("Run", "Seeds", "Rank-1", "Seconds"),
        *("a0", "3", "66.7 ± 20.8", "6.7 ± 2.1"),
    ]
    plotted = {}
    monkeypatch.setattr(plots, "plot_mean_lines", lambda lines, x, y, _: plotted.update({y: lines}))
    cefl_jax.compare(runs).page()
    assert plotted["loss"]["a0"] == {1: Mean.from_values(scores), 2: (0, 0)}
    assert plotted["mAP"]["k"] == {2: (0.25, None)}


def test_different_weights_at_the_same_path_form_separate_groups(store_run):
    groups = cefl_jax.compare([store_run("a", 0.5), store_run("b", 0.5, model="ff", seed=1)]).groups
    assert [x.settings for x in groups] == [{"model.init": f"start ({x})"} for x in ("0a", "ff")]


def test_setting_missing_from_an_old_run_gets_its_default(store_run):
    old = store_run("old", 0.5)
    config = json.loads((old / "config.json").read_text())
    del config["train"]["average"]
    (old / "config.json").write_text(json.dumps(config))
    groups = cefl_jax.compare([old, store_run("new", 0.5, seed=1, **{"train.average": 0.5})]).groups
    assert [group.settings for group in groups] == [{"train.average": x} for x in (0, 0.5)]


def test_user_text_is_escaped_in_every_output_format(store_run, cefl, refused, tmp_path):
    runs = (
        store_run("_$a^$ <b>", 0.5),
        store_run("b", 0.6, model="ff", **{"model.init": SPECIAL_CHARACTERS}),
    )
    for run in runs:
        (run / "history.csv").unlink()
    output = cefl("compare", *runs, "--format", "csv", "--html", page := tmp_path / "page.html")
    assert list(csv.reader(io.StringIO(output)))[2][1] == f"'{SPECIAL_CHARACTERS}"
    assert "<i>" not in page.read_text() and "&lt;i&gt;" in page.read_text()
    plot = base64.b64decode(re.search('base64,(.*?)"', page.read_text())[1]).decode()
    assert "_$a^$ &lt;b&gt;" in plot
    with refused("exists"):
        cefl("compare", *runs, "--html", page)

    markdown = format_markdown([["a"], [SPECIAL_CHARACTERS], ["two\nlines"]])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cells = [[(x.type, x.content) for x in token.children] for token in tokens if token.children]
    assert cells == [[("text", text)] for text in ("a", SPECIAL_CHARACTERS, "two\\nlines")]
    assert format_latex([["a"], ["[\\b{$_%&#}] --~", "1 ± 2"]]).splitlines()[4] == (
        r"{[}\textbackslash{}b\{\$\_\%\&\#\}{]} -{}-\textasciitilde{} & 1 $\pm$ 2 \\"
    )


def test_compare_rejects_invalid_runs_and_score_names(store_run, tmp_path):
    run = store_run("a", 0.5)
    with pytest.raises(InputError, match="not a run directory"):
        cefl_jax.compare(tmp_path)
    with pytest.raises(InputError, match="No score name contains 'nmi'"):
        cefl_jax.compare(run, "nmi")
    (run / "history.csv").write_text("epoch;loss\n1;0,5\n")
    with pytest.raises(InputError, match="no longer as its run wrote it"):
        cefl_jax.compare(run).page()
    (run / "config.json").write_text('{"task": "adapt"}')
    with pytest.raises(InputError, match="from `cefl adapt`"):
        cefl_jax.compare(run)


@pytest.mark.parametrize(
    "grid",
    [
        (["losses", "k"], [["erased", "all"], np.arange(3, 5)]),
        ({"losses": ("erased", "all"), "k": range(3, 5)},),
    ],
)
def test_grid_is_the_cartesian_product(grid):
    points = sweep_grid.expand_grid(cefl_jax.sweep_config(cefl_jax.default_config(), *grid))
    assert [x.name for x in points] == ["erased,k=3", "erased,k=4", "all,k=3", "all,k=4"]
    assert json.dumps([*points[1].overrides.values()]) == "[0.0, 1.0, 0.0, 4]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cefl_demo --vary train.epochs=1,x", "must be an integer"),
        ("cefl_demo --vary train.epochs", "needs values"),
        ("cefl_demo --vary train.epoch=1", "Did you mean train.epochs"),
        ("cefl_demo --vary seed=1,2 --seeds 2", "not both"),
        ("cefl_demo --seeds 0", "count from 1"),
        ("gait_demo --vary pca_components=5,0", "pca_components is 0"),
        ("gait_demo --vary data.views=090,180", "no walks from view 180"),
        ("gait_demo --vary data.generated_people=4,1", "at least 2 people"),
        ("paper_demo --vary k=3,5", "needs its stage.*adapt.cefl.k"),
        ("paper_demo --vary adapt.seed=1,2 --seeds 2", "not both"),
    ],
)
def test_invalid_sweep_arguments_write_nothing(cefl, refused, arguments, message, tmp_path):
    with refused(message):
        cefl("run", "--workdir", tmp_path, "--config", *arguments.split())
    assert not list(tmp_path.iterdir())


def test_released_gait_run_is_comparable_with_a_current_one(tmp_path):
    old = Path(__file__).parents[2] / "topo_gait/released/run"
    new = shutil.copytree(old, tmp_path / "new")
    config, metrics = (json.loads((old / f"{x}.json").read_text()) for x in ("config", "metrics"))
    config["signature"]["counting"] = "authors"
    (new / "config.json").write_text(json.dumps(config))
    (new / "metrics.json").write_text(json.dumps(metrics | {"seconds": 2.5}))
    assert [(x.settings, x.seconds) for x in cefl_jax.compare([old, new]).groups] == [
        ({"signature.counting": "text"}, None),
        ({"signature.counting": "authors"}, (2.5, None)),
    ]


@pytest.mark.long
def test_sweep_over_seeds_reports_means_and_reuses_runs(cefl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "run --config cefl_demo --config.recipe=instant --vary data.people=8,10"
    command = [*command.split(), "--vary", "trapezoid_map=true"]
    cefl(*command)
    first = (directory := tmp_path / "runs/cefl_demo_sweep") / "data.people=8,trapezoid_map=True"
    modified_time = (first / "metrics.json").stat().st_mtime_ns
    output = cefl(*command, "--seeds", 2)
    assert (first / "metrics.json").stat().st_mtime_ns == modified_time
    paths = directory.glob("data.people=8,*/metrics.json")
    scores = [100 * json.loads(path.read_text())["final"]["mean_ap"] for path in paths]
    expected = np.mean(scores), np.std(scores, ddof=1)
    assert len({*scores}) == 2 and "{:.1f} ± {:.1f}".format(*expected) in output
    saved = json.loads((directory / "metrics.json").read_text())["scores"][first.name]["mAP"]
    groups = cefl_jax.compare(directory).groups
    assert (saved["mean"], saved["std"]) == pytest.approx(expected) == groups[0].scores["mAP"]
    assert [(x.settings, x.seeds) for x in groups] == [
        ({"data.people": x}, [0, 1]) for x in (8, 10)
    ]


@pytest.mark.long
def test_gait_experiment_supports_sweep_and_compare(tmp_path):
    config = cefl_jax.load_config("gait_demo")
    config.update(protocols="repeated", methods="paper", repeats=1)
    config.data.generated_people = 4
    metrics = cefl_jax.run(cefl_jax.sweep_config(config, "pca_components", (1, 6), 2), tmp_path)
    assert [row[0] for row in metrics["table"][1:]] == ["pca_components=1", "pca_components=6"]
    groups = cefl_jax.compare(tmp_path, ["experiment_1"]).groups
    assert [(x.settings, x.seeds) for x in groups] == [
        ({"pca_components": x}, [0, 1]) for x in (1, 6)
    ]
    name, score = next(iter(groups[0].scores.items()))
    table, method, column = re.fullmatch("(.*?): (.*): (.*)", name).groups()
    runs = list(metrics["runs"].values())[:2]
    values = [run["tables"][table]["rows"][method][column]["mean"] for run in runs]
    assert score == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert [path.parent for path in tmp_path.glob("**/cache")] == [tmp_path]
    assert groups[0].seconds.mean == pytest.approx(np.mean([run["seconds"] for run in runs]))


@pytest.mark.long
def test_pipeline_sweep_runs_each_shared_stage_once(tmp_path, monkeypatch):
    first, later = (cefl_jax.load_config("cefl_demo") for _ in range(2))
    for seed, stage in zip((5, 0), (first, later), strict=True):
        stage.recipe = "instant"
        stage.seed = seed
        stage.data.people = 8
    later.model.init = "@first"
    pipeline = cefl_jax.pipeline_config(first=first, later=later)
    for grid, message in [
        ({"later.k": (3,)}, "pipeline run does not read later.cefl.k"),
        ({"later.model.init": ("@first", "mistyped")}, "stage later: No model at mistyped"),
    ]:
        with pytest.raises(InputError, match=message):
            cefl_jax.run(cefl_jax.sweep_config(pipeline, grid), tmp_path)
    assert not list(tmp_path.iterdir())

    grid = {"first.data.people": (8, 10), "later.trapezoid_map": (False, True)}
    sweep = cefl_jax.sweep_config(pipeline, grid, seeds=2)
    metrics = cefl_jax.run(sweep, tmp_path / "sweep")
    shared = {path.parent.name: path for path in tmp_path.glob("**/first")}
    assert {*shared} == {f"first.data.people={x},seed={y}" for x in (8, 10) for y in (5, 6)}
    start = cefl_jax.load(shared["first.data.people=10,seed=6"] / "model").model.fingerprint()
    records = tmp_path.glob("sweep/first.data.people=10,*,seed=1/later/run.json")
    assert [json.loads(x.read_text())["inputs"]["model"] for x in records] == [start] * 2
    monkeypatch.delattr(cefl_jax.Run, "finish")
    assert cefl_jax.run(sweep, tmp_path / "sweep") == metrics
    groups = cefl_jax.compare((tmp_path / "sweep").rename(tmp_path / "moved")).groups
    assert [(x.settings, x.seeds) for x in groups] == [
        (dict(zip(grid, (x, y), strict=True)), [0, 1]) for x in (8, 10) for y in (False, True)
    ]


def test_evaluate_scores_one_model_on_several_datasets(
    cefl, refused, market, model_directory, tmp_path
):
    subset = shutil.copytree(market, tmp_path / "fewer", ignore=shutil.ignore_patterns("*_c[34]_*"))
    command = "evaluate", "--model", model_directory
    scores_by_path = json.loads(cefl(*command, market, subset, "--json"))
    assert (
        scores_by_path[str(market)]
        != scores_by_path[str(subset)]
        == json.loads(cefl(*command, subset, "--json"))
    )
    _, row = csv.reader(io.StringIO(cefl(*command, subset, "--format", "csv")))
    assert row[:2] == [str(subset), str(100 * scores_by_path[str(subset)]["mean_ap"])]
    with refused(r"^error: No re-identification data"):
        cefl(*command, market, tmp_path / "mistyped")


def test_show_lists_every_setting_with_its_documentation(cefl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import cefl_jax\n"
        "class Mine(cefl_jax.Loss):\n"
        "    reach: float = 0.5\n"
        "    '''The pull radius.'''\n"
        "    def __call__(self, batch): ...\n"
        "def get_config(): return cefl_jax.plug_in(cefl_jax.default_config(), mine=Mine())\n"
    )
    help_text = cefl("run", "--config", "mine.py", "--config.cefl.k=7", "--show")
    documented = {*re.findall(r"^(\S+) = .*\n    \S", help_text, re.MULTILINE)}
    assert documented == {*flatten_config(cefl_jax.default_config()), "mine.reach", "mine.weight"}
    used, unused = help_text.split("does not read")
    assert "mine.reach = 0.5\n    The pull radius." in used and "cluster.radius" in unused
    assert (
        "cefl.k = 7\n    The maximum number of neighbours" in used
        and not (tmp_path / "runs").exists()
    )
    assert "adapt.cefl.k = " in cefl("run", "--config", "paper_demo", "--show")
    help_text = cefl("run", "--config", "gait_demo", "--seeds", 2, "--show")
    documented = re.findall(
        r"^experiment\.(\S+) = .*\n    (?!One of|At least|From)", help_text, re.MULTILINE
    )
    assert {*documented} == {*flatten_config(cefl_jax.load_config("gait_demo"))}
