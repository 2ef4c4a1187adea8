"""`cefl export-tracks`: writes tracks in other tools' formats."""

import argparse

from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "export-tracks",
        "write tracks with person IDs as MOT, CVAT, COCO or Parquet",
        "cefl export-tracks monday --format mot,parquet --out exported",
        run_command,
    )
    arguments.add_result_output_arguments(parser)
    parser.add_argument(
        "--format", default="mot", help="any of mot,cvat,coco,parquet (default: mot)"
    )
    parser.add_argument("--out", required=True, metavar="PATH", help="the output directory")


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax.results.track_export import export_tracks

    paths = export_tracks(
        options.directory,
        options.out,
        options.format,
        start_times=options.start,
        force=options.force,
    )
    for path in paths:
        print(escape_control_characters(str(path)))
