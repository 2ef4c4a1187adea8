"""Compares the latency of `cefl search` and `cefl embed` with an earlier checkout's.

    python -m benchmarks.speed.compare_checkouts CHECKOUT

The earlier code writes the index, since it may not read a newer format. Use an idle machine.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.__main__ import COLUMNS, measure_row
from benchmarks.speed.networks import OSNET, SMALL_IMAGE_COUNT, write_crops, write_model
from benchmarks.speed.timing import BenchmarkRow, CommandBenchmark, run_in_subprocess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve(strict=True)
    with tempfile.TemporaryDirectory() as directory:
        crops = run_in_subprocess(write_crops, Path(directory), SMALL_IMAGE_COUNT)
        index = Path(directory, "site.index")
        model = "--model", run_in_subprocess(write_model, Path(directory), OSNET)
        CommandBenchmark(
            "cefl", "index", crops, *model, "--index", index, source=checkout
        ).run_command(directory)
        commands = {
            "Search by image": ("search", min(crops.iterdir()), *model, "--index", index),
            "Embedding": ("embed", crops, *model, "--out", "features.npz"),
        }
        for heading in COLUMNS, COLUMNS.values():
            print(f"| {' | '.join(heading)} |")
        for task, arguments in commands.items():
            benchmarks = (
                CommandBenchmark("cefl", *arguments, source=x, repeats=3) for x in (None, checkout)
            )
            row = BenchmarkRow(task, f"{SMALL_IMAGE_COUNT} JPEGs", *benchmarks)
            print(f"| {' | '.join(measure_row(row))} |", flush=True)


if __name__ == "__main__":
    main()
