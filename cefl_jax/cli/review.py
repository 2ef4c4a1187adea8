"""`cefl review`: serves a page on which to correct a result directory."""

import argparse
import contextlib

from cefl_jax.cli import arguments


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "review",
        "check uncertain links, and merge, split, cut and name people in a browser",
        "cefl review monday",
        run_command,
    )
    parser.add_argument("directory", metavar="DIR", help="created by cefl track or cefl people")
    parser.add_argument(
        "--footage",
        nargs="+",
        default=(),
        metavar="VIDEO",
        help="the cameras' footage, if it has moved since cefl track read it",
    )
    parser.add_argument(
        "--port", type=int, default=0, help="on the loopback address (default: any free one)"
    )


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax.results.review.server import review

    server = review(options.directory, footage=options.footage, port=options.port)
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"Open {server.url}")
        print("Changes are saved at once. Ctrl+C stops, and regenerates the report.", flush=True)
        server.wait()
