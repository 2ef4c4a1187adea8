"""`cefl export`: writes a model as ONNX, StableHLO or a PyTorch checkpoint."""

import argparse

from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "export",
        "write a model for a tracker, another runtime or PyTorch, and verify its output",
        "cefl export --model site/model --target boxmot --out site.onnx\n"
        "cefl export --model site/model --out site.pth",
        run_command,
    )
    arguments.add_model_argument(parser)
    arguments.add_output_arguments(parser, "--out", ".onnx, .stablehlo or .pth")
    parser.add_argument(
        "--target",
        choices=("boxmot", "ultralytics", "opencv", "tensorrt"),
        help="the program that will run the ONNX file (default: uint8 images of any size)",
    )


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax.embedder import load
    from cefl_jax.export import SUFFIXES, export_model, export_usage

    arguments.check_output(options.out, options.force, SUFFIXES, [options.model])
    embedder = load(options.model)
    target = options.target or ""
    max_error = export_model(embedder, options.out, target)
    name = escape_control_characters(str(options.out))
    print(f"Wrote {name}. It differs from the model by at most {max_error:.1e}.")
    if usage := export_usage(embedder, options.out, target):
        print("To use it:\n", *map(escape_control_characters, usage.splitlines()), sep="\n")
