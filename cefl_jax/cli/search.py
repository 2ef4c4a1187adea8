"""`cefl search`: finds a person in an index."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from cefl_jax.cli import arguments
from reid_core import table_output
from reid_core.errors import require
from reid_core.text import escape_control_characters

if TYPE_CHECKING:
    from cefl_jax.retrieval.index import Hit
    from cefl_jax.retrieval.thresholds import Threshold

type _HitsByQuery = dict[str, list[Hit]]

# Column names of every output format.
_RANK_COLUMNS = ("rank", "image", "camera", "similarity", "match")
_TRACK_COLUMNS = ("track", "frame", "seconds", "start_seconds", "end_seconds")
_BOX_COLUMNS = ("x", "y", "w", "h")
_OPTIONAL_COLUMNS = ("match", "track", "time", "person")  # The table omits them if they are empty.


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "search",
        "find where and when someone appeared, from a crop or a whole frame",
        "cefl search someone.jpg --model site/model --index site.index --html matches.html",
        run_command,
    )
    parser.add_argument(
        "images", nargs="+", metavar="QUERY", help="images, directories or manifests"
    )
    arguments.add_model_argument(parser)
    parser.add_argument("--index", required=True, metavar="FILE")
    parser.add_argument(
        "--top",
        type=arguments.make_positive_parser(int),
        default=10,
        help="hits per query (default: 10)",
    )
    parser.add_argument(
        "--camera", action="append", help="search only this camera; may be repeated"
    )
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking")
    parser.add_argument(
        "--false-match-rate",
        type=arguments.make_positive_parser(float),
        metavar="RATE",
        help="report 'no match' at a threshold that this fraction of searches for an absent "
        "person exceed (FPIR), such as 0.05; needs --strangers",
    )
    parser.add_argument(
        "--strangers",
        metavar="IMAGES",
        help="impostors: people who are not indexed, to calibrate that threshold on",
    )
    parser.add_argument(
        "--pictures",
        choices=("auto", "crops", "frames"),
        default="auto",
        help="whether each query is one person, or a whole frame to find people in; "
        "by default its size decides",
    )
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table")
    arguments.add_output_arguments(
        parser, "--html", "also write a page of rank lists", required=False
    )


def run_command(options: argparse.Namespace) -> None:
    rate = options.false_match_rate
    require(rate or not options.strangers, "--strangers needs --false-match-rate.")
    require(
        options.strangers or not rate,
        "--false-match-rate needs --strangers to measure the rate on: images of people from these "
        "cameras who are not in the index.",
    )
    if options.html:
        arguments.check_output(options.html, options.force, arguments.HTML_SUFFIXES)

    from cefl_jax.embedder import load
    from cefl_jax.search.gallery import Gallery

    gallery = Gallery(options.index, load(options.model, cache=options.cache))
    threshold = None
    if rate:
        threshold = gallery.threshold(
            rate, options.strangers, cameras=options.camera, pictures=options.pictures
        )
    results = gallery.search(
        options.images,
        options.top,
        cameras=options.camera,
        rerank=options.rerank,
        threshold=threshold,
        pictures=options.pictures,
    )
    if options.html:  # Before printing, which ends the process if the pipe is closed.
        from cefl_jax.reports.search_report import render_search_report

        description = threshold.describe() if threshold else ""
        _write_page(options, render_search_report(gallery.embedder, results, description), results)
    formatter = {"table": _format_table, "csv": _format_csv, "json": _format_json}[options.format]
    text = formatter(results, threshold).rstrip("\r\n")
    # CSV keeps names exact for programs, but a terminal would interpret escape sequences in them.
    print(
        "\n".join(map(escape_control_characters, text.splitlines()))
        if sys.stdout.isatty()
        else text
    )


def _write_page(options: argparse.Namespace, content: bytes, results: _HitsByQuery) -> None:
    from cefl_jax.data.result_crops import find_result_directories
    from cefl_jax.data.result_directory import is_result_directory
    from cefl_jax.retrieval.index import Index
    from reid_core import files
    from reid_core.derived_outputs import record_derived_output

    arguments.check_output(options.html, options.force, arguments.HTML_SUFFIXES)
    image_paths = [*results, *(hit.name for hits in results.values() for hit in hits)]
    sources = [*Index(options.index).result_directories, *find_result_directories(image_paths)]
    existing_sources = {source for source in sources if is_result_directory(Path(source))}
    record_derived_output(existing_sources, "page", options.html)
    files.write_bytes(options.html, content)


def _get_rank_cells(rank: int, hit: "Hit") -> list[object]:
    return [rank, hit.name, hit.camera, round(hit.similarity, 4), hit.is_match]


def _get_hit_fields(rank: int, hit: "Hit") -> dict[str, object]:
    track_cells = [hit.track, hit.frame, hit.seconds, hit.start_seconds, hit.end_seconds]
    cells = _get_rank_cells(rank, hit) + track_cells
    return dict(zip(_RANK_COLUMNS + _TRACK_COLUMNS, cells, strict=True), person=hit.person)


def _get_threshold_fields(threshold: "Threshold | None") -> dict[str, object]:
    if threshold is None:
        return {}
    return {
        "threshold": threshold.similarity,
        "false_match_rate": threshold.false_match_rate,
        "basis": threshold.basis,
    }


def _format_csv(results: _HitsByQuery, threshold: "Threshold | None") -> str:
    threshold_fields = _get_threshold_fields(threshold)
    header = ["query", *_RANK_COLUMNS, *threshold_fields, *_TRACK_COLUMNS, *_BOX_COLUMNS, "person"]
    rows = []
    for query, hits in results.items():
        for rank, hit in enumerate(hits, start=1):
            fields = {"query": query, **_get_hit_fields(rank, hit), **threshold_fields}
            fields.update(zip(_BOX_COLUMNS, hit.box or (), strict=False))
            rows.append([fields.get(name) for name in header])
    return table_output.format_csv([header, *rows])


def _format_json(results: _HitsByQuery, threshold: "Threshold | None") -> str:
    queries = [
        {
            "query": query,
            "match": any(hit.is_match for hit in hits) if threshold else None,
            **_get_threshold_fields(threshold),
            "hits": [
                {**_get_hit_fields(rank, hit), "box": hit.box}
                for rank, hit in enumerate(hits, start=1)
            ],
        }
        for query, hits in results.items()
    ]
    return json.dumps(queries, indent=2)


def _format_table(results: _HitsByQuery, threshold: "Threshold | None") -> str:
    blocks = []
    for query, hits in results.items():
        suffix = ": no match" if threshold and not any(hit.is_match for hit in hits) else ""
        rows: list[list[object]] = [[*_RANK_COLUMNS, "track", "time", "person"]]
        for rank, hit in enumerate(hits, start=1):
            time = hit.format_time_range() or None
            rows.append([*_get_rank_cells(rank, hit), hit.track, time, hit.person])
        columns = [
            (name, *cells)
            for name, *cells in zip(*rows, strict=True)
            if name not in _OPTIONAL_COLUMNS or any(cell is not None for cell in cells)
        ]
        table = table_output.format_text_table(zip(*columns, strict=True))
        blocks.append(f"{escape_control_characters(query)}{suffix}\n{table}")
    return "\n\n".join([*blocks, threshold.describe() if threshold else ""])
