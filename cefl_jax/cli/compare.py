"""`cefl compare`: a table of several runs."""

import argparse

from cefl_jax.cli import arguments
from cefl_jax.reports.table_formats import FORMATTERS
from reid_core import log


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "compare",
        "compare runs: the settings that differ, the scores and the time",
        "cefl compare runs/*\n"
        "cefl compare runs/mine runs/baseline --format latex --html curves.html",
        run_command,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run or sweep directory")
    parser.add_argument("--format", choices=FORMATTERS, default="text", help="the table format")
    parser.add_argument(
        "--score",
        action="append",
        default=[],
        metavar="TEXT",
        help="show only the scores whose names contain this text; may be repeated",
    )
    arguments.add_output_arguments(
        parser, "--html", "a page with the overlaid curves", required=False
    )


def run_command(options: argparse.Namespace) -> None:
    if options.html:
        arguments.check_output(options.html, options.force, arguments.HTML_SUFFIXES)

    from cefl_jax.experiments.run_comparison import compare

    comparison = compare(options.runs, options.score)
    if options.html:
        from reid_core import files

        files.write_bytes(options.html, comparison.page())
        log.info(f"Curves: {options.html}")
    print(comparison.table(options.format))
