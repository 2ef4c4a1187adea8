"""Line plots, as SVG data URLs."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cefl_jax.reports.scores import Mean
from reid_core.html_pages import encode_figure
from reid_core.text import escape_control_characters

Points = Sequence[Sequence[float]]
"""Pairs of x and y."""

CMC_AXIS_LABELS = ("rank", "queries matched, %")
_MAX_CMC_RANK = 20
_FIGURE_WIDTH = 4.2  # Inches.
_FIGURE_HEIGHT = 2.8  # Inches, without a legend.
_LEGEND_ROW_HEIGHT = 0.21  # Inches.
_MAX_LOSS_POINTS = 60  # A longer loss curve is averaged in this many bins.
_MAX_MARKER_POINTS = 11  # A line with more points has no markers.
_MAX_LABEL_LENGTH = 44  # Characters.
_MAX_LARGE_LABEL_LENGTH = 30  # Characters. A longer y label gets a small font.
_LOG_SCALE_RATIO = 30  # Of the largest x to the smallest, as for learning rates.
_COLOUR_COUNT = 10  # In Matplotlib's cycle. Further lines change their style.
_LINE_STYLES = ("-", "--", ":", "-.")


def get_cmc_points(cmc: Sequence[float]) -> list[tuple[float, float]]:
    """Converts the first ranks of a CMC curve from fractions to pairs of rank and percentage."""
    return [(rank, 100 * fraction) for rank, fraction in enumerate(cmc[:_MAX_CMC_RANK], start=1)]


def plot_lines(series: Mapping[str, Points], x_label: str, y_label: str) -> str:
    """Plots one named line for each of the `series`. A `y_label` of `loss` smooths them."""
    figure = Figure(figsize=(_FIGURE_WIDTH, _FIGURE_HEIGHT), layout="constrained")
    axes = figure.subplots()
    for name, points in series.items():
        values = np.array(points, float)
        if y_label == "loss":
            bins = np.array_split(values, min(len(values), _MAX_LOSS_POINTS))
            values = np.array([bin_values.mean(0) for bin_values in bins])
        axes.plot(*values.T, label=name, marker="o" if len(values) <= _MAX_MARKER_POINTS else "")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        axes.legend(frameon=False)
    return encode_figure(figure)


def plot_mean_lines(
    series: Mapping[str, Mapping[float, Mean]],
    x_label: str,
    y_label: str,
    all_names: Sequence[str] = (),
    reference: tuple[str, float] | None = None,
) -> str:
    """Plots each series as a line of means, with a band of one standard deviation.

    Args:
        series: For each line's name, the mean at each x.
        x_label: Plain text.
        y_label: Plain text.
        all_names: Fixes the colours, so that a name has the same one in several plots.
        reference: The label and the x of a vertical line.
    """
    names = list(all_names or series)
    legend_names = list(series) if len(names) > 1 or reference else []
    if reference:
        legend_names.append(reference[0])
    height = _FIGURE_HEIGHT + _LEGEND_ROW_HEIGHT * len(legend_names)
    figure = Figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    handles = []
    for name, points in series.items():
        x = sorted(points)
        y, std = np.array([(points[key].mean, points[key].std or 0) for key in x]).T
        style_index, colour_index = divmod(names.index(name), _COLOUR_COUNT)
        colour = f"C{colour_index}"
        marker = "o" if len(x) <= _MAX_MARKER_POINTS else ""
        style = marker + _LINE_STYLES[style_index % len(_LINE_STYLES)]
        handles += axes.plot(x, y, style, color=colour, markersize=4)
        if len(x) > 1:
            axes.fill_between(x, y - std, y + std, color=colour, alpha=0.15, linewidth=0)
        else:
            axes.vlines(x, y - std, y + std, color=colour, alpha=0.3, linewidth=6)
    if reference:
        handles.append(axes.axvline(reference[1], color="grey", linestyle="--"))
    all_x = [x for points in series.values() for x in points]
    if all(float(x).is_integer() for x in all_x):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    elif 0 < _LOG_SCALE_RATIO * min(all_x) <= max(all_x):
        axes.set_xscale("log")
    axes.spines[["top", "right"]].set_visible(False)
    font_size = "small" if len(y_label) > _MAX_LARGE_LABEL_LENGTH else None
    texts = [
        axes.set_xlabel(_truncate_label(x_label)),
        axes.set_ylabel(_truncate_label(y_label), fontsize=font_size),
    ]
    if legend_names:
        # Matplotlib hides a label that starts with an underscore, so each starts with a space.
        labels = [f" {_truncate_label(name)}" for name in legend_names]
        texts += figure.legend(handles, labels, loc="outside lower left", frameon=False).get_texts()
    for text in texts:
        text.set_parse_math(False)
    return encode_figure(figure)


def plot_training_curves(series: Mapping[str, Points]) -> dict[str, str]:
    """Returns one plot of all the losses against the step, and one of each other series."""
    losses = {name: points for name, points in series.items() if name.endswith("loss")}
    figures = {"loss": plot_lines(losses, "step", "loss")} if losses else {}
    for name in sorted(series.keys() - losses.keys()):
        figures[name] = plot_lines({name: series[name]}, "step", name)
    return figures


def _truncate_label(label: str) -> str:
    text = escape_control_characters(label)
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
