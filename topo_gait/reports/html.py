"""Renders an experiment's report as one self-contained HTML file."""

from dataclasses import replace

from matplotlib.figure import Figure

from reid_core import html_pages
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.reports import figures
from topo_gait.reports.tables import Table, format_table_rows
from topo_gait.settings import SignatureSettings
from topo_gait.topology.filtrations import PLANES
from topo_gait.topology.signatures import build_leg_volume, compute_volume_signature

_MAX_SURFACE_FRAMES = 48
_MAX_BARCODE_FRAMES = 200


def render_report(
    notes: list[str], tables: list[Table], example: SilhouetteSequence, settings: SignatureSettings
) -> bytes:
    """Renders the report.

    Args:
        notes: Text to show above the tables.
        tables: The results.
        example: A walk on which to illustrate each step of the signature.
        settings: The signature's settings.

    Returns:
        The HTML document.
    """
    volume = build_leg_volume(example, settings)[:_MAX_BARCODE_FRAMES]
    coarse_volume = build_leg_volume(example, replace(settings, body_rows=64))[:_MAX_SURFACE_FRAMES]
    step_figures = {
        "Aligned silhouettes. The legs are below the line.": figures.plot_silhouettes(example),
        "The legs stacked in time, at a coarser scale.": figures.plot_surface(coarse_volume),
        "Barcodes for each plane: H0 in blue, H1 in orange.": figures.plot_barcodes(volume),
        "The signature.": figures.plot_signature(
            compute_volume_signature(volume, settings), PLANES
        ),
    }
    results = []
    for table in tables:
        chart_url = _to_data_url(figures.plot_chart(table.chart)) if table.chart else None
        results.append((table, format_table_rows(table.to_json()), chart_url))
    steps = {caption: _to_data_url(figure) for caption, figure in step_figures.items()}
    return html_pages.render_page(
        "topo_gait", "report.html", notes=notes, results=results, steps=steps
    )


def _to_data_url(figure: Figure) -> str:
    return html_pages.encode_figure(figure, "png")
