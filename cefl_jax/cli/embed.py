"""`cefl embed`: writes embeddings to a file."""

import argparse

from cefl_jax import runtime
from cefl_jax.cli import arguments
from reid_core.text import escape_control_characters

_SUFFIXES = (".npz", ".csv", ".npy")


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "embed",
        "write an embedding for each image",
        "cefl embed crops/ --model site/model --out features.npz",
        run_command,
    )
    arguments.add_image_arguments(parser)
    arguments.add_model_argument(parser)
    arguments.add_output_arguments(parser, "--out", ".npz or .csv with the paths, or a bare .npy")


def run_command(options: argparse.Namespace) -> None:
    input_paths = [*options.images, options.model]
    arguments.check_output(options.out, options.force, _SUFFIXES, input_paths)
    runtime.use_cores_as_devices()

    from cefl_jax.data import feature_files, result_crops
    from cefl_jax.data.discovery.crop_sources import NO_LABELS
    from cefl_jax.embedder import load
    from reid_core.derived_outputs import record_derived_output

    embedder = load(options.model, cache=options.cache)
    is_bare_array = options.out.suffix.lower() == ".npy"
    crops = embedder.find_crops(options.images, NO_LABELS if is_bare_array else options.pattern)
    error_message = "A bare .npy cannot record which images were skipped. Write .npz or .csv."
    embedded, unreadable_count = embedder.embed_readable(
        crops, error_message if is_bare_array else ""
    )
    arguments.check_output(options.out, options.force, _SUFFIXES, input_paths)
    sources = result_crops.find_result_directories(crops.paths, crops.tables)
    record_derived_output(sources, "features", options.out)
    feature_files.write_feature_file(options.out, embedded)
    summary = f"Wrote {len(embedded.features):,} embeddings to {options.out}"
    print(escape_control_characters(f"{summary}; {unreadable_count} images were unreadable."))
    if not is_bare_array:
        print(escape_control_characters(embedded.crops.describe()))
