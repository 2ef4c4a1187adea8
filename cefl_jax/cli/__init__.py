"""The `cefl` command. Each subcommand imports JAX only once its arguments are parsed."""

import argparse
import atexit
import gc
import io
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from cefl_jax import runtime
from cefl_jax.cli import (
    adapt,
    compare,
    embed,
    evaluate,
    export,
    export_tracks,
    forget,
    index,
    people,
    review,
    run,
    search,
    track,
    zones,
)
from reid_core.commands import run_command
from reid_core.text import escape_control_characters

_COMMAND_REGISTRARS = (  # In the order of `cefl --help`.
    track.register_command,
    people.register_command,
    review.register_command,
    zones.register_command,
    export_tracks.register_command,
    adapt.register_command,
    index.register_command,
    search.register_command,
    forget.register_command,
    embed.register_command,
    evaluate.register_command,
    export.register_command,
    run.register_command,
    compare.register_command,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the subcommand in `arguments` (default: `sys.argv`). Invalid input exits with 2."""
    parser = _build_parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    if description := _find_blank_argument(arguments):
        parser.error(f"{description} is empty. Is a shell variable not set?")
    options, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments and "overrides" not in options:
        parser.error(
            f"unrecognized arguments: {escape_control_characters(' '.join(unknown_arguments))}"
        )
    options.overrides = unknown_arguments
    cache_directory = runtime.prepare_process()
    atexit.register(gc.freeze)  # Collecting JAX's objects at exit takes a sixth of a search's time.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the output's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if status := run_command(lambda: _run_subcommand(options, cache_directory)):
        sys.exit(status)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cefl", description="Recognise people across cameras by their appearance."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for register_command in _COMMAND_REGISTRARS:
        register_command(commands)
    for command_parser in commands.choices.values():
        command_parser.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE",
            help="a Python file to run first, which defines the model's backbone or head",
        )
    return parser


def _find_blank_argument(arguments: Sequence[str]) -> str:
    """Describes the first blank argument, which as a path would mean the current directory."""
    for previous, argument in itertools.pairwise(["cefl", *arguments]):
        has_value = argument.startswith("--") and "=" in argument
        name, _, value = argument.partition("=") if has_value else (previous, "", argument)
        if not value.strip() and not name.startswith(("--config.", "--pattern")):
            return f"the argument after {escape_control_characters(name)}"
    return ""


def _run_subcommand(options: argparse.Namespace, cache_directory: Path | None) -> None:
    options.cache = None
    # The cache's keys do not cover a plug-in's code.
    if cache_directory and not options.plugin:
        from cefl_jax.executable_cache import ExecutableCache

        options.cache = ExecutableCache(cache_directory)
    for path in options.plugin:
        from cefl_jax.experiments.configs import execute_python_file

        execute_python_file(Path(path))
    options.handler(options)
