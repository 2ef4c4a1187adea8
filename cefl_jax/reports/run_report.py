"""The report of one training run: scores, curves and rank lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cefl_jax.data.records import JUNK, Crops, Dataset
from cefl_jax.reports import plots
from cefl_jax.reports.rendering import Cell, load_thumbnail, render_template
from cefl_jax.retrieval.metrics import select_match_filter
from cefl_jax.retrieval.neighbours import top_k

_QUERY_COUNT = 8  # The number of rank lists.
_RANK_COUNT = 10  # The gallery images in each.


def build_rank_lists(
    dataset: Dataset, query: np.ndarray, gallery: np.ndarray, cameras: list[np.ndarray]
) -> list[list[Cell]]:
    """Returns rank lists of evenly spaced queries, under the evaluation protocol.

    Args:
        dataset: Supplies the images and their labels.
        query: `(queries, embedding_dim)`, the embeddings of `dataset.query`.
        gallery: `(items, embedding_dim)`, those of `dataset.gallery`.
        cameras: The query cameras and the gallery cameras, as they were passed to the evaluation.

    Returns:
        For each query, its thumbnail followed by those of its nearest gallery images.
    """
    tracks = dataset.query.tracks, dataset.gallery.tracks
    is_valid_match, _ = select_match_filter(query, cameras[0], gallery, cameras[1], tracks)
    rows = []
    for index in np.unique(np.linspace(0, len(dataset.query) - 1, _QUERY_COUNT).astype(int)):
        is_same_person = dataset.gallery.identities == dataset.query.identities[index]
        valid_mask = dataset.gallery.identities != JUNK
        valid_mask[is_same_person] &= is_valid_match(index, np.flatnonzero(is_same_person))
        nearest = top_k(query[index, None], gallery, _RANK_COUNT, mask=valid_mask).indices[0]
        cells = [
            _build_cell(dataset.gallery, item, "right" if is_same_person[item] else "wrong")
            for item in nearest[nearest >= 0]
        ]
        rows.append([_build_cell(dataset.query, index, "query"), *cells])
    return rows


def render_run_report(
    metrics: dict[str, Any],
    curves: Mapping[str, plots.Points],
    sheets: Mapping[str, list[list[Cell]]],
    tables: Mapping[str, list[list[str]]] | None = None,
) -> bytes:
    """Returns the HTML of a run's report.

    Args:
        metrics: The contents of `metrics.json`.
        curves: Pairs of step and value, by name.
        sheets: Rows of thumbnails, by heading.
        tables: Rows of text, by heading.
    """
    scores = {name: metrics[name] for name in ("initial", "final") if metrics.get(name)}
    figures = plots.plot_training_curves(curves)
    if scores:
        cmc = {name: plots.get_cmc_points(score["cmc"]) for name, score in scores.items()}
        figures = {"CMC": plots.plot_lines(cmc, *plots.CMC_AXIS_LABELS), **figures}
    return render_template(
        "run.html",
        metrics=metrics,
        scores=scores,
        figures=figures,
        sheets=sheets,
        tables=tables or {},
    )


def _build_cell(crops: Crops, index: int, kind: str) -> Cell:
    title = f"person {crops.identities[index]}, camera {crops.cameras[index]}"
    return Cell(load_thumbnail(crops, index), kind, kind, title)
