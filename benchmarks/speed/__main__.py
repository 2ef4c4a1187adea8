"""Times every feature through every interface against its baseline, and writes a Markdown table.

    python -m benchmarks.speed [--out speed.md] [--only embed search] [--rows "osnet.*cefl"]

The inputs are synthetic. Run it on an idle machine.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

from benchmarks.speed import gait, networks, results, retrieval, video
from benchmarks.speed.timing import BenchmarkRow, CommandBenchmark


def generate_help_rows(_: Path) -> list[BenchmarkRow]:
    commands = ("cefl", "topo-gait")
    return [BenchmarkRow("`--help`", "", CommandBenchmark(name, "--help")) for name in commands]


GROUPS = {
    "embed": networks.generate_embedding_rows,
    "step": networks.generate_step_rows,
    "run": networks.generate_run_rows,
    "evaluate": retrieval.iter_evaluation_rows,
    "rerank": retrieval.iter_reranking_rows,
    "cluster": retrieval.iter_clustering_rows,
    "search": retrieval.iter_search_rows,
    "gallery": networks.generate_gallery_rows,
    "track": video.build_tracking_rows,
    "people": video.build_linking_rows,
    "results": results.iter_result_rows,
    "topology": gait.build_topology_rows,
    "lda": gait.build_lda_rows,
    "gait": gait.build_recognition_rows,
    "fit": gait.build_fitting_rows,
    "help": generate_help_rows,
}
# Column heading to Markdown alignment.
COLUMNS = {
    "Task": "---",
    "Input": "---",
    "Interface": "---",
    "Cold, s": "---:",
    "Warm, s": "---:",
    "Peak, GB": "---:",
    "Baseline": "---",
    "Baseline, s": "---:",
    "Baseline, GB": "---:",
    "Speed-up": "---:",
    "Result": "---",
}


def measure_row(row: BenchmarkRow) -> list[str]:
    """Runs a row's benchmarks, and returns its table cells."""
    actual = row.benchmark.measurement
    cells = [row.task, row.input_size, row.benchmark.name, f"{actual.cold_seconds:.3g}"]
    cells += [f"{actual.warm_seconds:.3g}" if actual.warm_seconds else "", f"{actual.peak_gb:.2f}"]
    if not row.baseline:
        return [*cells, "", "", "", "", actual.result]
    baseline = row.baseline.measurement
    result = actual.result
    if isinstance(row.benchmark, CommandBenchmark):
        baseline_seconds = baseline.process_seconds
    else:
        baseline_seconds = baseline.warm_seconds or baseline.cold_seconds
        if baseline.result:
            result = (
                f"both {result}" if result == baseline.result else f"{result}; {baseline.result}"
            )
    speed_up = baseline_seconds / (actual.warm_seconds or actual.cold_seconds)
    cells += [row.baseline.name, f"{baseline_seconds:.3g}", f"{baseline.peak_gb:.2f}"]
    return [*cells, f"{speed_up:.2f}", result]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rows", default="", help="a regular expression for the first 3 columns")
    parser.add_argument("--out", type=Path, default=Path("runs", "speed.md"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    start_time = time.monotonic()
    lines = []

    def write_row(cells: list[str]) -> None:
        lines.append(f"| {' | '.join(cells)} |\n")
        print(lines[-1], end="", flush=True)
        options.out.write_text("".join(lines))

    write_row(list(COLUMNS))
    write_row(list(COLUMNS.values()))
    with tempfile.TemporaryDirectory() as directory:
        os.environ["NUMBA_CACHE_DIR"] = f"{directory}/numba"  # Empty, as after an installation.
        for group in options.only:
            for row in GROUPS[group](Path(directory)):
                if re.search(options.rows, f"{row.task} {row.input_size} {row.benchmark.name}"):
                    write_row(measure_row(row))
    print(f"Wrote {options.out} in {(time.monotonic() - start_time) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
