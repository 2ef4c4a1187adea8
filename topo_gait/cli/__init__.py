"""The `topo-gait` argument parser. `commands` is imported lazily, so that `--help` is fast."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from reid_core.commands import run_command
from topo_gait.settings import (
    DEFAULT_FALSE_MATCH_RATE,
    DEFAULT_METHOD_GROUPS,
    METRIC_METHOD_GROUP,
    PROTOCOLS,
)

_WALK_HELP = "a directory or archive of masks, a .npy or .pkl array, or a video"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = vars(_build_parser().parse_args(argv))
    from topo_gait.cli.commands import COMMANDS

    command = COMMANDS[arguments.pop("command")]
    return run_command(lambda: command(**arguments))


def _build_parser() -> argparse.ArgumentParser:
    """Each argument's `dest` is the name of a parameter of the command's function."""
    parser = argparse.ArgumentParser(prog="topo-gait", description="Recognise people by gait.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, has_gallery: bool = False) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if has_gallery:
            subparser.add_argument("gallery", type=Path, help="the gallery file")
        return subparser

    fit = add_command("fit", "fit a cross-view metric on people recorded from several views")
    fit.add_argument("metric", type=Path, help="the output file, for enrol --metric")
    fit.add_argument("root", type=Path, help="a directory with the layout PERSON/WALK/VIEW")
    fit.add_argument("--first", type=int, metavar="N", help="use only the first N people")
    fit.add_argument("--exclude", default="", help="people to omit, as in 005,034")

    enrol = add_command("enrol", "add walks to a gallery, creating it if needed", has_gallery=True)
    enrol.add_argument("walks", type=Path, nargs="+", metavar="walk", help=_WALK_HELP)
    enrol.add_argument(
        "--name",
        help="the person in all the walks; without it, pass directories with the layout "
        "PERSON/WALK, or result directories of cefl track",
    )
    enrol.add_argument(
        "--metric",
        type=Path,
        help="a metric file from fit, for cross-view identification; it is stored in the gallery",
    )

    identify = add_command("identify", "rank the enrolled people for each walk", has_gallery=True)
    identify.add_argument("walks", type=Path, nargs="+", metavar="walk", help=_WALK_HELP)
    identify.add_argument("--top", type=int, default=5, help="candidates to list (default: 5)")
    identify.add_argument(
        "--false-match-rate",
        type=float,
        default=DEFAULT_FALSE_MATCH_RATE,
        metavar="RATE",
        help="fraction of impostors' walks that may be accepted (default: %(default)s)",
    )
    _add_format_argument(identify)

    remove = add_command("remove", "delete people, and refit the gallery", has_gallery=True)
    remove.add_argument("names", nargs="+", metavar="name")

    _add_format_argument(add_command("people", "list the enrolled people", has_gallery=True))

    signature = add_command("signature", "print the paper's 16 x 48 signature of a walk")
    signature.add_argument("walk", type=Path, help=_WALK_HELP)
    _add_format_argument(signature)

    evaluate = add_command("evaluate", "evaluate every method on a dataset, and write a report")
    _add_experiment_arguments(evaluate)
    return parser


def _add_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", dest="output_format", choices=("table", "csv", "json"), default="table"
    )


def _add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", help="a directory with the layout PERSON/WALK or PERSON/WALK/VIEW")
    parser.add_argument("--workdir", type=Path, default="runs/gait", help="default: %(default)s")
    for name, summary in {
        "views": "as in 072,090 or all (default: 090)",
        "exclude": "people to omit, as in 005,034",
        "methods": f"any of {','.join(DEFAULT_METHOD_GROUPS)} (default: all), which run with the "
        f"baselines; or {METRIC_METHOD_GROUP}, to score only the metric in cross_view",
        "protocols": f"any of {','.join(PROTOCOLS)} (default: all but cross_view)",
        "reference": "the authors' GaitSignatures.mat, to compare with",
        "cache": "a feature cache directory, which runs can share",
    }.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=summary)
