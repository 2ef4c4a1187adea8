"""`cefl adapt`: unsupervised domain adaptation to the user's crops."""

import argparse

from cefl_jax import runtime
from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "adapt",
        "adapt a model to your cameras, from unlabelled crops",
        "cefl adapt crops/ --out site --minutes 10",
        run_command,
    )
    arguments.add_image_arguments(parser)
    parser.add_argument(
        "--init",
        default="",
        metavar="MODEL",
        help="a directory, file, short name or hub name (default: OSNet trained on MSMT17)",
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the directory for model/ and report.html"
    )
    parser.add_argument(
        "--minutes",
        type=arguments.make_positive_parser(float),
        default=10.0,
        help="the time budget (default: 10); a larger one than before continues a run",
    )
    parser.add_argument(
        "--labelled", nargs="+", metavar="IMAGES", help="a few other people, for model selection"
    )
    parser.add_argument(
        "--labelled-pattern", default="", metavar="PATTERN", help="such as '{identity}/*'"
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")


def run_command(options: argparse.Namespace) -> None:
    runtime.use_cores_as_devices()

    from cefl_jax.adaptation.pipeline import adapt

    metrics = adapt(
        options.images,
        options.out,
        init=options.init,
        minutes=options.minutes,
        pattern=options.pattern,
        seed=options.seed,
        labelled=options.labelled,
        labelled_pattern=options.labelled_pattern,
    )
    output_directory = escape_control_characters(options.out.rstrip("/"))
    print(metrics["verdict"])
    print(f"Model: {output_directory}/model")
    print(f"Report: {output_directory}/report.html")
