"""The report of `cefl zones`: heat maps, occupancy and cumulative line crossings."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.dates import DateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cefl_jax.reports.rendering import render_template
from reid_core import html_pages

TITLE = "Zones and lines"
_FIGURE_INCHES = (4.8, 3.4)
# As fractions of the figure. An automatic layout would draw each figure several times.
_MARGINS = {"left": 0.14, "right": 0.93, "bottom": 0.22, "top": 0.91}
_HEAT_MAP_COLUMNS = 48
_HEAT_MAP_GAMMA = 0.4  # Keeps paths visible beside the spots where people stand.
_LABEL_BOX = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}


class CameraPlot(NamedTuple):
    """What one camera's heat map shows."""

    camera: str
    size: tuple[int, int] | None
    """The frame's width and height, if known."""
    points: pd.DataFrame
    """Foot points, in the columns `x` and `y`."""
    zones: Mapping[str, shapely.Polygon]
    lines: Mapping[str, shapely.LineString]


def render_zone_report(
    plots: Sequence[CameraPlot],
    summaries: Mapping[str, Sequence[Sequence[object]]],
    visits: pd.DataFrame,
    crossings: pd.DataFrame,
    start_times: Mapping[str, datetime],
) -> bytes:
    """Returns the HTML page, which has no images or names of people.

    Args:
        plots: One for each camera.
        summaries: Tables by heading. The first row of each is its header.
        visits: See `ZoneCounts.visits`.
        crossings: See `ZoneCounts.crossings`.
        start_times: The wall-clock start of each camera that has one.
    """
    charts = {}
    with matplotlib.rc_context({"text.parse_math": False}):  # Names may contain dollar signs.
        for plot in plots:
            camera = plot.camera
            figures = {"Heat map": _plot_heat_map(plot)}
            occupancy = {
                zone: _compute_occupancy(rows)
                for zone, rows in visits[visits.camera == camera].groupby("zone")
            }
            totals = {
                f"{line}, {direction}": (rows.seconds.to_numpy(), np.arange(len(rows)) + 1)
                for (line, direction), rows in crossings[crossings.camera == camera].groupby(
                    ["line", "direction"]
                )
            }
            for title, series in ("People in each zone", occupancy), ("Total crossings", totals):
                if series:
                    figures[title] = _plot_steps(title, series, start_times.get(camera))
            charts[camera] = {
                title: html_pages.encode_figure(figure, "png") for title, figure in figures.items()
            }
    tables = {
        heading: [["" if cell is None else cell for cell in row] for row in rows]
        for heading, rows in summaries.items()
        if len(rows) > 1
    }
    return render_template("zones.html", title=TITLE, summaries=tables, charts=charts)


def _compute_occupancy(visits: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Returns the time of each entry and exit, and the number of people inside after it."""
    seconds = np.concatenate([visits.start_seconds, visits.end_seconds])
    order = np.argsort(seconds, kind="stable")
    return seconds[order], np.cumsum(np.repeat([1, -1], len(visits))[order])


def _create_axes(title: str) -> tuple[Figure, Axes]:
    figure = Figure(_FIGURE_INCHES)
    figure.subplots_adjust(**_MARGINS)
    return figure, figure.add_subplot(title=title)


def _plot_heat_map(plot: CameraPlot) -> Figure:
    figure, axes = _create_axes("Foot points")
    shapes = [*plot.zones.items(), *plot.lines.items()]
    points = plot.points[["x", "y"]].to_numpy()
    vertices = shapely.get_coordinates([shape for _, shape in shapes])
    width, height = plot.size or np.vstack([points, vertices]).max(axis=0, initial=1)
    bins = _HEAT_MAP_COLUMNS, int(np.clip(_HEAT_MAP_COLUMNS * height / width, 1, 200))
    *_, mesh = axes.hist2d(
        points[:, 0],
        points[:, 1],
        bins,
        range=[[0, width], [0, height]],
        cmap="YlOrRd",
        norm=PowerNorm(_HEAT_MAP_GAMMA, vmin=0),
    )
    figure.colorbar(mesh, label="boxes", shrink=0.7)
    for name, shape in shapes:
        axes.plot(*shapely.get_coordinates(shape).T, color="#2563c9")
        label_point = shape.representative_point() if shape.area else shape.centroid
        axes.text(label_point.x, label_point.y, name, ha="center", bbox=_LABEL_BOX, clip_on=True)
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    return figure


def _plot_steps(
    title: str, series: Mapping[str, tuple[np.ndarray, np.ndarray]], start: datetime | None
) -> Figure:
    figure, axes = _create_axes(title)
    curves = []
    end = max(seconds[-1] for seconds, _ in series.values())
    for seconds, counts in series.values():
        times = np.concatenate([[0], seconds, [end]])
        x_values = pd.Timestamp(start) + pd.to_timedelta(times, unit="s") if start else times
        curves += axes.step(x_values, [0, *counts, counts[-1]], where="post")
    axes.legend(curves, list(series))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel(f"time ({start.tzname()}), from {start:%Y-%m-%d}" if start else "seconds")
    if start:
        axes.xaxis.set_major_formatter(DateFormatter("%H:%M:%S", start.tzinfo))
        axes.tick_params("x", labelrotation=30)
    return figure
