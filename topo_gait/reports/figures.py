"""The report's figures. They do not use pyplot, so they do not affect a notebook's figures."""

from collections.abc import Iterable

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import Axes3D
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from reid_core.errors import require
from topo_gait.preprocessing.alignment import BODY, LEGS, align_band
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.reports.tables import Chart
from topo_gait.topology.barcodes import barcodes
from topo_gait.topology.cell_complex import find_full_cubes
from topo_gait.topology.filtrations import PLANES

_BLUE = "#2b6cb0"
_ORANGE = "#dd6b20"
_SILHOUETTE_HEIGHT = 96  # Pixels.


def plot_chart(chart: Chart) -> Figure:
    """Plots one line per method. The x axis is logarithmic unless its values are integers."""
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.add_subplot(xlabel=chart.x_label, ylabel=chart.y_label)
    for index, (name, line) in enumerate(chart.lines.items()):
        style = "--" if name.startswith("Baseline") else "-"
        colour = "black" if name == "Recognizer" else colormaps["tab20"](index)
        axes.plot(chart.x, line, style, label=name, color=colour)
    if chart.x.dtype.kind == "f":
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def plot_silhouettes(sequence: SilhouetteSequence) -> Figure:
    """Plots up to eight aligned frames side by side, with a line at the top of the legs."""
    band = BODY._replace(width=0.75)
    frames = align_band(sequence, band, _SILHOUETTE_HEIGHT, centred_on=LEGS)[:24:3]
    figure = Figure(figsize=(8, 1.5), layout="constrained")
    axes = figure.add_subplot()
    axes.imshow(np.hstack(list(frames)), cmap="gray_r")
    axes.axhline(LEGS.top * _SILHOUETTE_HEIGHT, color=_ORANGE, linewidth=1)
    axes.set_axis_off()
    return figure


def plot_surface(volume: np.ndarray) -> Figure:
    """Plots a volume's complex in 3D: the squares between its full cubes and the empty ones.

    Args:
        volume: A boolean `(t, h, w)` array, such as the result of `leg_volume`.

    Returns:
        A matplotlib figure.
    """
    cubes = find_full_cubes(np.asarray(volume, bool))
    squares = []
    for axis in range(3):
        u, v = np.delete(np.eye(3), axis, axis=0)
        origins = np.argwhere(np.diff(cubes, axis=axis)) - u - v
        squares.append(origins[:, None] + np.array([0 * u, u, u + v, v]))
    corners = np.concatenate(squares)[..., [0, 2, 1]] * [1, 1, -1]
    figure = Figure(figsize=(6, 3.6))
    axes = Axes3D(figure, (0, 0, 1, 1), xlabel="frame")
    figure.add_axes(axes)
    if len(corners):
        axes.add_collection3d(
            Poly3DCollection(corners, facecolors="#63a4e8", shade=True, antialiased=False)
        )
    axes.set(yticks=[], zticks=[])
    axes.set_box_aspect((3, 2, 1), zoom=1.15)
    return figure


def plot_barcodes(volume: np.ndarray) -> Figure:
    """Plots a volume's barcodes, with H0 in blue and H1 in orange.

    Args:
        volume: A boolean `(t, h, w)` array, such as the result of `leg_volume`.

    Returns:
        A matplotlib figure with one panel per plane. Essential classes extend to the right edge.

    >>> from topo_gait import generate_walk, leg_volume
    >>> len(plot_barcodes(leg_volume(generate_walk(0))).axes)
    8
    """
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(2, 4, sharex=True).flat
    for axes, plane, plane_barcodes in zip(panels, PLANES, barcodes(volume), strict=True):
        offset = 0
        for barcode, colour in zip(plane_barcodes, (_BLUE, _ORANGE), strict=True):
            birth, death = np.minimum(barcode[barcode[:, 0].argsort()], 2**0.5).T
            axes.hlines(offset + np.arange(len(birth)), birth, death, colour, linewidth=0.8)
            offset += len(birth)
        axes.set_title(plane, fontsize=9)
        axes.set_yticks([])
    return figure


def plot_signature(signature: np.ndarray, filtration_names: Iterable[str] = ()) -> Figure:
    """Plots a signature as a heat map, with one row per barcode.

    Args:
        signature: The result of `signature`.
        filtration_names: The names of the leading filtrations, such as `PLANES`. By default, all
            are numbered.

    Returns:
        A matplotlib figure.
    """
    require(
        np.ndim(signature) == 2,
        f"signature must have the shape (barcodes, entries), got {np.shape(signature)}",
    )
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="entry")
    figure.colorbar(axes.imshow(signature, cmap="Blues", aspect="auto"))
    names = [*filtration_names] or range(len(signature))
    labels = [f"{name} H{dimension}" for name in names for dimension in (0, 1)][: len(signature)]
    axes.set_yticks(range(len(labels)), labels, fontsize=7)
    return figure
