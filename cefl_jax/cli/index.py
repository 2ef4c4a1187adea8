"""`cefl index`: adds images to an index, or removes them."""

import argparse

from cefl_jax import runtime
from cefl_jax.cameras import describe_cameras
from cefl_jax.cli import arguments
from reid_core.errors import InputError
from reid_core.text import escape_control_characters, format_count


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "index",
        "add images to a searchable index, or remove them",
        "cefl index crops/ --model site/model --index site.index\n"
        "cefl index --remove crops/gate/0042.jpg --index site.index",
        run_command,
    )
    arguments.add_image_arguments(parser, nargs="*")
    arguments.add_model_argument(parser, required=False)
    parser.add_argument(
        "--index", "--out", required=True, metavar="FILE", help="created if missing"
    )
    parser.add_argument("--remove", nargs="+", metavar="PATH", help="images or directories")


def run_command(options: argparse.Namespace) -> None:
    if bool(options.images) == bool(options.remove) or (options.images and not options.model):
        raise InputError("Give either images and --model, or --remove.")
    runtime.use_cores_as_devices()

    from cefl_jax.embedder import load
    from cefl_jax.search.gallery import Gallery, remove_images

    if options.remove:
        print(f"Removed {format_count(remove_images(options.index, options.remove), 'image')}.")
        return
    gallery = Gallery(options.index, load(options.model, cache=options.cache))
    added = gallery.add(options.images, options.pattern)
    summary = describe_cameras(added.cameras, added.tracks)
    print(
        escape_control_characters(
            f"Indexed {added.images:,} images; {added.unreadable} unreadable. {summary}"
        )
    )
    if added.moved:
        print(f"{added.moved:,} had moved, and their old paths were dropped.")
    print(escape_control_characters(f"{options.index} now holds {len(gallery):,}."))
