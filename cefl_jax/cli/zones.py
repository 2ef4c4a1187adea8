"""`cefl zones`: counts visits, dwell time and line crossings."""

import argparse
from typing import TYPE_CHECKING

from cefl_jax.cli import arguments
from reid_core.table_output import format_text_table
from reid_core.text import escape_control_characters

if TYPE_CHECKING:
    from cefl_jax.results.zone_counts import ZoneCounts


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "zones",
        "count visits, dwell time and line crossings",
        "cefl zones monday --zones zones.json",
        run_command,
    )
    arguments.add_result_output_arguments(parser)
    parser.add_argument(
        "--zones", default="", metavar="FILE", help="polygons and lines (default: DIR/zones.json)"
    )
    parser.add_argument(
        "--out", default="", metavar="PATH", help="the output directory (default: DIR/zones)"
    )


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax.results.zone_counts import count_zones, get_output_path
    from reid_core.workdir import REPORT_FILE

    counts = count_zones(
        options.directory,
        options.zones,
        options.out,
        start_times=options.start,
        force=options.force,
    )
    _print_summaries(counts)
    report_path = get_output_path(options.directory, options.out) / REPORT_FILE
    print(escape_control_characters(f"Report: {report_path}"))


def _print_summaries(counts: "ZoneCounts") -> None:
    from cefl_jax.results.output_files import list_table_rows

    for table in counts.zones, counts.lines:
        if len(table):
            print(format_text_table(list_table_rows(table)))
