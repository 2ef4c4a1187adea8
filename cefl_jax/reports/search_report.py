"""The HTML page of a search: a summary of each query, its rank list and saliency maps."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from cefl_jax.data import image_regions, loading
from cefl_jax.data.records import JUNK, Crops, Record
from cefl_jax.embedder import Embedder
from cefl_jax.reports.rendering import Cell, encode_thumbnail, load_thumbnail, render_template
from cefl_jax.reports.saliency import compute_saliency_map
from cefl_jax.retrieval.index import Hit
from reid_core import images
from reid_core.errors import InputError
from reid_core.text import format_count

_MAX_QUERIES = 50  # With thumbnails. Every query has a summary.
_MAX_RANKS = 20  # Thumbnails for each query.
_MAX_LISTED_MATCHES = 8  # In a query's summary.
_OVERLAY_OPACITY = 0.6

# Both are keyed by `Hit.is_match`.
_CELL_KINDS = {True: "right", False: "wrong", None: ""}
_MATCH_CAPTIONS = {True: "match", False: "no match", None: ""}


def render_search_report(
    embedder: Embedder, hits_by_query: dict[str, list[Hit]], threshold_description: str
) -> bytes:
    """Returns the HTML of the page.

    Args:
        embedder: The gallery's model.
        hits_by_query: The result of `Gallery.search`.
        threshold_description: Empty if the search had no threshold.
    """
    has_threshold = bool(threshold_description)
    queries = Crops.of(map(Record, list(hits_by_query)[:_MAX_QUERIES]), image_regions.read_region)
    rank_lists = [
        _build_rank_list(embedder, name, embedding, hits_by_query[name][:_MAX_RANKS])
        for name, embedding in zip(queries.paths, embedder.embed_crops(queries), strict=True)
    ]
    answers = [
        (_format_query_title(name), _summarize_hits(hits, has_threshold))
        for name, hits in hits_by_query.items()
    ]
    return render_template(
        "search.html",
        headline=_format_headline(list(hits_by_query.values()), has_threshold),
        answers=answers,
        queries=rank_lists,
        threshold_description=threshold_description,
    )


def _format_headline(hit_lists: list[list[Hit]], has_threshold: bool) -> str:
    query_count = len(hit_lists)
    match_count = sum(any(hit.is_match for hit in hits) for hits in hit_lists)
    if not has_threshold:
        suffix = f" to {query_count:,} queries" if query_count > 1 else ""
        return f"The closest appearances{suffix}"
    if not match_count:
        return "No match"
    if query_count == 1:
        return "A match was found"
    return f"A match for {match_count:,} of {query_count:,} queries"


def _format_query_title(query: str) -> str:
    path, box = image_regions.parse_region(query)
    return Path(path).name + (f", the person at x {box[0]}, y {box[1]}" if box else "")


def _format_location(hit: Hit) -> str:
    fallback = f"track {hit.track}" if hit.track else Path(hit.name).name
    return ", ".join(
        filter(None, [_format_person(hit), hit.camera, hit.format_time_range() or fallback])
    )


def _format_person(hit: Hit) -> str:
    if hit.person == JUNK:
        return "not a person"
    return f"person {hit.person}" if hit.person else ""


def _summarize_hits(hits: list[Hit], has_threshold: bool) -> str:
    if not hits:
        return "There was nothing to compare with."
    closest = f"{_format_location(hits[0])} (similarity {hits[0].similarity:.2f})"
    if not has_threshold:
        return f"Closest: {closest}."
    matches = [hit for hit in hits if hit.is_match]
    if not matches:
        return f"No match. The closest was {closest}."
    locations = [_format_location(hit) for hit in matches[:_MAX_LISTED_MATCHES]]
    if len(matches) > _MAX_LISTED_MATCHES:
        locations.append("and more")
    advice = " A higher --top may find more." if len(matches) == len(hits) else ""
    return f"{format_count(len(matches), 'match', 'matches')}: {'; '.join(locations)}.{advice}"


def _build_rank_list(
    embedder: Embedder, query_name: str, query_embedding: np.ndarray, hits: list[Hit]
) -> tuple[list[Cell], list[Cell]]:
    """Returns the thumbnails of the query and its hits, without and with saliency overlays."""
    crops = Crops.of(
        map(Record, [query_name, *(hit.name for hit in hits)]), image_regions.read_region
    )
    cells = [Cell(load_thumbnail(crops, 0), "query", "query", query_name)]
    saliency_cells = [cells[0]._replace(caption="")]
    for index, hit in enumerate(hits, start=1):
        lines = (
            f"{hit.similarity:.2f}",
            _MATCH_CAPTIONS[hit.is_match],
            _format_person(hit),
            hit.camera,
            hit.track and f"track {hit.track}",
            hit.format_time_range(),
            "" if Path(hit.name).exists() else "file missing",
        )
        caption = "\n".join(filter(None, lines))
        thumbnail = load_thumbnail(crops, index)
        cells.append(Cell(thumbnail, caption, _CELL_KINDS[hit.is_match], hit.name))
        overlay = _render_saliency_overlay(embedder, crops, index, query_embedding)
        saliency_cells.append(Cell(overlay, "", "", hit.name))
    return cells, saliency_cells


def _render_saliency_overlay(
    embedder: Embedder, crops: Crops, index: int, query_embedding: np.ndarray
) -> str:
    try:
        pixels = images.resize_image(loading.open_image(crops, index), embedder.size)
    except InputError:
        return load_thumbnail(crops, index)
    saliency = compute_saliency_map(embedder, pixels, query_embedding)
    colours = colormaps["inferno"](saliency, bytes=True)[..., :3]
    overlay = Image.fromarray(images.resize_image(Image.fromarray(colours), embedder.size))
    return encode_thumbnail(Image.blend(Image.fromarray(pixels), overlay, _OVERLAY_OPACITY))
