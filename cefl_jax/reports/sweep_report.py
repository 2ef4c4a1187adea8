"""The table and the report of a sweep, with the CEFL paper's results where they apply."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cefl_jax.reports import plots
from cefl_jax.reports.rendering import render_template
from cefl_jax.reports.scores import (
    Mean,
    average_scores,
    convert_to_rows,
    extract_scores,
    transpose_if_wide,
)

_PAPER_OPTIMA = {"t": 10, "k": 25, "cefl.t": 10, "cefl.k": 25}  # The paper's best values.
_PAPER_COLUMNS = ("Paper, Market mAP", "Paper, Duke mAP")
_PAPER_MAP = {  # The loss ablation in its Table 3, with a ResNet-50.
    "global": ["20.2", "18.8"],
    "erased": ["23.5", "32.3"],
    "both": ["39.7", "48.2"],
    "all": ["47.6", "55.4"],
}
_MAX_PLOTS = 12  # The scores that vary most are plotted. A gait run has about 100.


class Variant(NamedTuple):
    """One point of the grid, with its results."""

    point: dict[str, Any]
    """The value of each varied setting."""
    runs: list[dict[str, Any]]
    """The metrics of each seed."""


VariantsByName = Mapping[str, Variant]
"""The variants, by name."""


def average_main_scores(runs: Sequence[Mapping[str, Any]]) -> dict[str, Mean]:
    """Returns the main scores in percent, averaged over the metrics of several `runs`."""
    return average_scores([extract_scores(run, ("mAP", "Rank-1")) for run in runs])


def build_sweep_table(variants: VariantsByName) -> list[list[str]]:
    """Returns a header and a row for each variant, after a row for a shared initial score."""
    initial_runs = {
        name: [run.get("initial", {}) for run in variant.runs] for name, variant in variants.items()
    }
    final_runs = {
        name: [run.get("final", run) for run in variant.runs] for name, variant in variants.items()
    }
    baseline = next(iter(initial_runs.values()))
    has_shared_baseline = bool(baseline[0]) and all(
        average_main_scores(runs) == average_main_scores(baseline) for runs in initial_runs.values()
    )
    runs_by_row = {"starting model": baseline, **final_runs} if has_shared_baseline else final_runs
    input_sizes = {
        str(runs[0]["size"])
        for runs in (*initial_runs.values(), *runs_by_row.values())
        if "size" in runs[0]
    }
    records = []
    for name, runs in runs_by_row.items():
        record = {"": name} | {
            column: str(score) for column, score in average_main_scores(runs).items()
        }
        if not has_shared_baseline and initial_runs[name][0]:
            record["Starting mAP"] = str(average_main_scores(initial_runs[name])["mAP"])
        if len(input_sizes) > 1:
            record["Input"] = "x".join(map(str, runs[0].get("size", ())))
        record.update(zip(_PAPER_COLUMNS, _PAPER_MAP.get(name, ()), strict=False))
        records.append(record)
    return convert_to_rows(records)


def render_sweep_report(variants: VariantsByName, curve_figures: Mapping[str, str]) -> bytes:
    """Returns the HTML of the report, which ends with the data URLs in `curve_figures`."""
    point, runs = next(iter(variants.values()))
    figures = {f"{name} by setting": url for name, url in _plot_sensitivity(variants).items()}
    methods = {variant.runs[0].get("method", "") for variant in variants.values()}
    return render_template(
        "sweep.html",
        tables={"Scores, %": transpose_if_wide(build_sweep_table(variants))},
        figures={**figures, **curve_figures},
        vary=", ".join(point) or "the seed",
        data=runs[0].get("data"),
        methods=sorted(methods - {""}),
        seeds=len(runs),
    )


def _plot_sensitivity(variants: VariantsByName) -> dict[str, str]:
    """Plots each score against the first numeric setting, with a line for each other setting."""
    points = [variant.point for variant in variants.values()]
    numeric_settings = [
        name for name in points[0] if all(type(point[name]) in (int, float) for point in points)
    ]
    if not numeric_settings:
        return {}
    x_setting = numeric_settings[0]
    series_by_score: dict[str, dict[str, dict[float, Mean]]] = defaultdict(dict)
    for point, runs in variants.values():
        other_settings = (f"{name}={value}" for name, value in point.items() if name != x_setting)
        line_name = ", ".join(other_settings) or "here"
        for name, score in average_main_scores(runs).items():
            series_by_score[name].setdefault(line_name, {})[point[x_setting]] = score
    optimum = _PAPER_OPTIMA.get(x_setting.removeprefix("adapt."))
    reference = None if optimum is None else ("the paper's best", optimum)

    def compute_range(name: str) -> float:
        values = [score.mean for line in series_by_score[name].values() for score in line.values()]
        return max(values) - min(values)

    plotted_names = sorted(series_by_score, key=compute_range, reverse=True)[:_MAX_PLOTS]
    return {
        name: plots.plot_mean_lines(series, x_setting, f"{name}, %", reference=reference)
        for name, series in series_by_score.items()
        if name in plotted_names
    }
