"""Arguments and argument checks that several commands share."""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from reid_core.errors import InputError
from reid_core.files import make_absolute

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

HTML_SUFFIXES = (".html", ".htm")
_RUN_FILES = (  # Even --force does not replace these in a run's or a result directory.
    "report.html",
    "history.csv",
    "people.csv",
    "uncorrected.csv",
    "crops.csv",
    "forgotten.csv",
)


class CameraValueAction(argparse.Action):
    """Collects a repeated `CAMERA=VALUE` option in a dictionary, with one value for each camera.

    Args:
        parse_value: Converts the text of a value, or raises `ValueError`.
    """

    def __init__(
        self, *args: Any, parse_value: Callable[[str], object] = str, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._parse_value = parse_value

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        value_by_camera = getattr(namespace, self.dest) or {}
        camera, _, text = str(values).rpartition("=")
        format_error = argparse.ArgumentError(self, f"expected {self.metavar}, got {values!r}")
        if not camera:
            raise format_error
        if camera in value_by_camera:
            raise argparse.ArgumentError(self, f"the camera {camera!r} is given twice")
        try:
            setattr(namespace, self.dest, value_by_camera | {camera: self._parse_value(text)})
        except ValueError as error:
            raise format_error from error


def add_command(
    commands: Subparsers,
    name: str,
    summary: str,
    example: str,
    handler: Callable[[argparse.Namespace], None],
) -> argparse.ArgumentParser:
    """Adds a subcommand, and returns its parser.

    Args:
        commands: The subparsers of `cefl`.
        name: The subcommand's name.
        summary: One line, in lower case and without a full stop.
        example: Command lines, which end the help.
        handler: Runs the subcommand.
    """
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(handler=handler)
    return parser


def add_image_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    """Adds the positional `IMAGES`, and `--pattern`."""
    parser.add_argument(
        "images", nargs=nargs, metavar="IMAGES", help="directories, images or CSV manifests"
    )
    add_pattern_argument(parser)


def add_pattern_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--pattern`."""
    parser.add_argument(
        "--pattern",
        default="",
        help="where paths hold {camera}, {track} or {identity}, such as '{camera}_{track}_*.jpg'; "
        "'*' if they hold none",
    )


def add_model_argument(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds `--model`."""
    parser.add_argument(
        "--model", required=required, help="a model directory, weights file, short name or hub name"
    )


def add_output_arguments(
    parser: argparse.ArgumentParser, flag: str, help_text: str, required: bool = True
) -> None:
    """Adds an output file under the given `flag`, and `--force`."""
    parser.add_argument(flag, type=Path, required=required, metavar="FILE", help=help_text)
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")


def add_result_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the positional result directory, `--start` and `--force`."""
    parser.add_argument("directory", metavar="DIR", help="created by cefl track or cefl people")
    parser.add_argument(
        "--start",
        action=CameraValueAction,
        metavar="CAMERA=TIME",
        help="the wall-clock time of a camera's first frame, such as gate=2027-01-10T09:00+01:00",
    )
    parser.add_argument("--force", action="store_true", help="replace existing output files")


def check_output(
    path: Path, force: bool, suffixes: tuple[str, ...], input_paths: Iterable[str] = ()
) -> None:
    """Raises `InputError` unless the command may write `path`.

    Call it before the work starts, and again before writing: the file may appear in between.

    Args:
        path: The output file.
        force: Whether an existing file may be replaced.
        suffixes: The accepted suffixes, in lower case.
        input_paths: Files and directories that the command reads. Even with `force`, none of these
            files is replaced, nor any table or report of a result directory.
    """
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}.")
    if path.is_dir() or (path.exists() and not force):
        raise InputError(f"{path} exists. Choose another name, or replace a file with --force.")
    existing_inputs = filter(Path.exists, map(make_absolute, input_paths))
    if path.exists() and any(map(path.samefile, existing_inputs)):
        raise InputError(f"{path} is an input of this command. Choose another name.")
    target = path.resolve()
    if target.name in _RUN_FILES and (target.parent / "run.json").exists():
        raise InputError(f"{path} belongs to the run in {target.parent}. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def make_positive_parser[Number: (int, float)](
    number_type: type[Number],
) -> Callable[[str], Number]:
    """Returns an argparse `type` that accepts finite numbers above 0."""

    def parse_number(text: str) -> Number:
        try:
            value = number_type(text)
        except ValueError:
            message = f"expected {number_type.__name__}, got {text!r}"
            raise argparse.ArgumentTypeError(message) from None
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and > 0, got {text}")
        return value

    return parse_number
