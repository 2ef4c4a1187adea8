"""`cefl evaluate`: mAP and CMC of a model or of embeddings; HOTA, IDF1 and MOTA of tracks."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cefl_jax.cli import arguments
from cefl_jax.reports.scores import convert_to_rows, extract_scores
from cefl_jax.reports.table_formats import FORMATTERS
from reid_core import log
from reid_core.errors import InputError, require

if TYPE_CHECKING:
    from cefl_jax.data.feature_files import Embedded
    from cefl_jax.data.records import Crops
    from cefl_jax.embedder import Embedder

type _Split = Crops | Embedded
"""The queries or the gallery, as images or as stored embeddings."""

_UNCORRECTED_CAVEAT = (
    "This is not accuracy: nobody has corrected people.csv, so its people are a model's own "
    "prediction. Correct it, or, if it is right, give one person a name."
)
_CORRECTED_CAVEAT = "The people are those of people.csv. Any error left in it favours its model."
_TRACKING_COLUMNS = {
    "HOTA": "hota",
    "DetA": "detection_accuracy",
    "AssA": "association_accuracy",
    "IDF1": "idf1",
    "MOTA": "mota",
}


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "evaluate",
        "score a model, stored embeddings or tracks, on people whose identities are known",
        "cefl evaluate data/Market-1501 --model site/model\n"
        "cefl evaluate data/Market-1501 data/MSMT17_V1 --model site/model --format latex\n"
        "cefl evaluate monday --model site/model\n"
        "cefl evaluate --query query.csv --gallery gallery.csv --model site/model\n"
        "cefl evaluate --query query.npz --gallery gallery.npz --rerank\n"
        "cefl evaluate monday --ground-truth gate/gt.txt hall/gt.txt",
        run_command,
    )
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help="data sets with a test split, or result directories"
    )
    for flag in "--query", "--gallery":
        parser.add_argument(flag, type=Path, help="a directory, a manifest or .npz embeddings")
    parser.add_argument(
        "--ground-truth",
        nargs="+",
        metavar="FILE",
        help="score a result directory's tracks against MOT ground truth, one file for each camera",
    )
    arguments.add_pattern_argument(parser)
    arguments.add_model_argument(parser, required=False)
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking")
    parser.add_argument(
        "--trapezoid", action="store_true", help="trapezoidal AP, as in Market's MATLAB code"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with scores as fractions")
    parser.add_argument("--format", choices=FORMATTERS, help="print a table, one row per data set")


def run_command(options: argparse.Namespace) -> None:
    if [options.query, options.gallery].count(None) != (2 if options.data else 0):
        raise InputError("Give either a data set, or both --query and --gallery.")
    require(not (options.json and options.format), "Give either --json or --format.")
    if options.ground_truth:
        _print_tracking_scores(options)
        return

    embedder = None
    if not (_is_embedding_file(options.query) and _is_embedding_file(options.gallery)):
        require(options.model, "Scoring images needs --model. Stored embeddings must be .npz.")

        from cefl_jax.embedder import load

        embedder = load(options.model, cache=options.cache)
    # Validate every data set first, so that an error in the last is reported at once.
    splits = {name: _read_splits(name, embedder, options) for name in options.data or [""]}
    results = {name: _score_splits(*pair, embedder, options) for name, pair in splits.items()}
    single_result = next(iter(results.values())) if len(results) == 1 else None
    if options.json:
        print(json.dumps(single_result or results, indent=2))
    elif single_result and not options.format:
        _print_result(single_result)
    else:
        _print_table(results, options.format or "text")


def _print_tracking_scores(options: argparse.Namespace) -> None:
    require(len(options.data) == 1, "--ground-truth scores one result directory of `cefl track`.")
    require(
        not (options.model or options.pattern or options.rerank or options.trapezoid),
        "--model, --pattern, --rerank and --trapezoid have no effect with --ground-truth.",
    )

    from cefl_jax.video.evaluation import evaluate_tracks

    scores_by_camera = evaluate_tracks(options.data[0], options.ground_truth)
    if options.json:
        print(json.dumps(scores_by_camera, indent=2))
        return
    records: list[dict[str, object]] = [
        {
            "Camera": camera,
            **{column: f"{100 * scores[key]:.1f}" for column, key in _TRACKING_COLUMNS.items()},
            "ID switches": scores["id_switches"],
        }
        for camera, scores in scores_by_camera.items()
    ]
    print(FORMATTERS[options.format or "text"](convert_to_rows(records)))


def _read_splits(
    source: str, embedder: "Embedder | None", options: argparse.Namespace
) -> tuple[_Split, _Split]:
    """Returns the queries and the gallery of `source`, or of `--query` and `--gallery`."""
    from cefl_jax.data import result_crops
    from cefl_jax.data.discovery import public_datasets
    from cefl_jax.data.records import Crops
    from cefl_jax.data.result_directory import is_result_directory
    from cefl_jax.experiments import model_evaluation
    from reid_core import files

    splits: tuple[_Split, _Split]
    if not source:
        splits = (
            _read_split(options.query, embedder, options.pattern),
            _read_split(options.gallery, embedder, options.pattern),
        )
    elif is_result_directory(files.make_absolute(source)):
        assert embedder
        crops = result_crops.select_identified(embedder.find_crops(source))
        splits = crops[crops.first_views(by_track=True)], crops
    else:
        dataset = public_datasets.read_dataset(public_datasets.locate_dataset(source))
        splits = dataset.query, dataset.gallery
    if embedder:
        query, gallery = (split if isinstance(split, Crops) else split.crops for split in splits)
        try:
            model_evaluation.check_scorable(query, gallery)
        except InputError as error:
            raise error.add_prefix(f"In {source}: " if source else "") from error
    return splits


def _read_split(path: Path, embedder: "Embedder | None", pattern: str) -> _Split:
    from cefl_jax.data import feature_files, result_crops

    if _is_embedding_file(path):
        stored = feature_files.read_feature_file(path)
        mask = result_crops.get_identified_mask(stored.crops)
        return stored._replace(features=stored.features[mask], crops=stored.crops[mask])
    assert embedder
    return result_crops.select_identified(embedder.find_crops(path, pattern))


def _embed_split(split: _Split, embedder: "Embedder | None") -> "tuple[Embedded, int]":
    """Returns the embeddings, and the number of unreadable images."""
    from cefl_jax.data.feature_files import Embedded

    if isinstance(split, Embedded):
        return split, 0
    assert embedder
    return embedder.embed_readable(split)


def _score_splits(
    query_split: _Split,
    gallery_split: _Split,
    embedder: "Embedder | None",
    options: argparse.Namespace,
) -> dict[str, Any]:
    from cefl_jax.experiments import model_evaluation

    query, unreadable_queries = _embed_split(query_split, embedder)
    gallery, unreadable_gallery_images = _embed_split(gallery_split, embedder)
    if len({query.model, gallery.model} - {""}) > 1:
        raise InputError("The query and the gallery were embedded by different models.")
    for name, crops in ("Queries", query.crops), ("Gallery", gallery.crops):
        log.info(f"{name}: {len(crops):,} images. {crops.describe()}")
    scores = model_evaluation.score_features(
        query.features,
        query.crops,
        gallery.features,
        gallery.crops,
        rerank=options.rerank,
        trapezoid=options.trapezoid,
    )
    result: dict[str, Any] = {}
    if query.crops.tables or gallery.crops.tables:
        is_predicted = query.crops.is_models_opinion() or gallery.crops.is_models_opinion()
        result["is_accuracy"] = not is_predicted
        result["caveat"] = _UNCORRECTED_CAVEAT if is_predicted else _CORRECTED_CAVEAT
    unreadable_count = unreadable_queries + unreadable_gallery_images
    return {**result, **scores.to_dict(), "unreadable": unreadable_count}


def _print_result(result: dict[str, Any]) -> None:
    from cefl_jax.experiments.model_evaluation import format_scores

    prefix = "" if result.get("is_accuracy", True) else "Agreement with the table: "
    print(prefix + format_scores(result), *_format_notes(result), sep="\n")


def _print_table(results: dict[str, dict[str, Any]], table_format: str) -> None:
    records = []
    for name, result in results.items():
        record: dict[str, object] = {"Data": name}
        for column, score in extract_scores(result).items():
            record[column] = score if table_format == "csv" else f"{score:.1f}"
        if not result.get("is_accuracy", True):
            record["Note"] = "agreement, not accuracy"
        records.append(record)
        log.info(f"{name or 'Scores'}: {' '.join(_format_notes(result))}")
    print(FORMATTERS[table_format](convert_to_rows(records)))


def _format_notes(result: dict[str, Any]) -> list[str]:
    return [
        *([result["caveat"]] if "caveat" in result else []),
        f"Protocol: {result['protocol']}.",
        f"Excluded: {result['skipped']} queries with no match, "
        f"{result['unreadable']} unreadable images.",
    ]


def _is_embedding_file(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npz"
