"""`cefl forget`: deletes people from a result directory."""

import argparse

from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "forget",
        "delete people from a result directory and its indexes",
        "cefl forget monday 7 12 --index site.index",
        run_command,
    )
    parser.add_argument("directory", metavar="DIR", help="created by cefl track or cefl people")
    parser.add_argument(
        "people",
        nargs="*",
        metavar="PERSON",
        help="IDs or names in people.csv; with none, --index is cleared of those forgotten earlier",
    )
    parser.add_argument(
        "--index",
        action="append",
        default=[],
        metavar="FILE",
        help="also remove their embeddings from this index; may be repeated",
    )


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax.results.deletion import forget

    for line in forget(options.directory, options.people, options.index).describe():
        print(escape_control_characters(line))
