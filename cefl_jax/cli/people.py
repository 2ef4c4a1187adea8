"""`cefl people`."""

import argparse
import math
from typing import Any

from cefl_jax import runtime
from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters, format_count


def register_command(commands: Any) -> None:
    """Adds the `people` command to the subparsers `commands`."""
    parser = arguments.add_command(
        commands,
        "people",
        "link crops or tracks from another tool into people",
        "cefl people crops/ --out monday\n"
        "cefl people monday --out monday    # regenerates the report from a corrected people.csv",
        run_command,
    )
    arguments.add_image_arguments(parser)
    add_linking_arguments(parser)


def add_linking_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that `cefl track` has too."""
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="gets people.csv and report.html"
    )
    parser.add_argument("--model", default="", help="default: OSNet trained on MSMT17")
    parser.add_argument(
        "--minutes",
        type=arguments.make_positive_parser(float),
        default=0.0,
        help="adapt the model to the crops first, for this long",
    )
    parser.add_argument(
        "--clock-offset",
        action=arguments.CameraValueAction,
        parse_value=_parse_seconds,
        dest="clock_offsets",
        metavar="CAMERA=SECONDS",
        help="when this camera's recording starts on a common clock; repeat it for each camera "
        "(default: estimated)",
    )
    parser.add_argument(
        "--calibration",
        default="",
        metavar="DIR",
        help="an earlier result of the same cameras, whose camera graph is the starting point",
    )
    parser.add_argument(
        "--known",
        nargs="+",
        default=(),
        metavar="DIR",
        help="earlier results, whose people keep their names and IDs if they return",
    )


def _parse_seconds(text: str) -> float:
    if not math.isfinite(seconds := float(text)):
        raise ValueError(f"seconds must be finite, got {text!r}")
    return seconds


def run_command(options: argparse.Namespace) -> None:
    """Runs `cefl_jax.people`, and prints its result."""
    if options.minutes:
        runtime.use_cores_as_devices()

    from cefl_jax.video.crop_linking import people

    names = "images", "out", "model", "minutes", "pattern", "clock_offsets", "calibration", "known"
    metrics = people(**{name: getattr(options, name) for name in names}, cache=options.cache)
    print_result(metrics, options.out)


def print_result(metrics: dict[str, Any], out: str) -> None:
    """Prints the number of people, and the paths of the table and the report."""
    person_count = format_count(metrics["people"], "person", "people")
    basis = ", by the corrected table" if metrics["corrected"] else ""
    print(f"{person_count} in {format_count(metrics['tracks'], 'track')}{basis}.")
    for label, name in ("Table", "people.csv"), ("Report", "report.html"):
        print(f"{label}: {escape_control_characters(out.rstrip('/'))}/{name}")
