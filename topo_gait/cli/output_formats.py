"""Prints the commands' results. `output_format` is "table", "csv" or "json"."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from reid_core.table_output import format_csv, format_text_table
from reid_core.text import escape_control_characters
from topo_gait.recognition.ranking import Identification, Label
from topo_gait.topology.filtrations import BARCODE_NAMES

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def print_people(output_format: str, labels: Sequence[Label]) -> None:
    _print_rows(output_format, ("name", "walks"), list(Counter(labels).items()))


def print_signature(output_format: str, counts: list[list[int]]) -> None:
    counts_by_barcode = dict(zip(BARCODE_NAMES, counts, strict=True))
    if output_format == "json":
        print(json.dumps(counts_by_barcode))
    elif output_format == "csv":
        header = ["barcode", *map(str, range(len(counts[0])))]
        rows = [(name, *row) for name, row in counts_by_barcode.items()]
        _print_rows(output_format, header, rows)
    else:
        for name, row in counts_by_barcode.items():
            print(f"{name:15}", *(f"{count:3}" for count in row))


def print_identifications(
    output_format: str, result_by_path: dict[str, Identification], false_match_rate: float
) -> None:
    if output_format == "json":
        records = [
            {
                "walk": path,
                "name": result.label,
                "threshold": result.threshold,
                "false_match_rate": false_match_rate,
                "threshold_basis": result.basis,
                "candidates": [{"name": name, "score": score} for name, score in result.candidates],
            }
            for path, result in result_by_path.items()
        ]
        print(json.dumps(records, indent=2))
        return
    header: tuple[str, ...] = ("walk", "decision", "candidate", "rank", "score")
    rows = []
    thresholds = []
    for path, result in result_by_path.items():
        decision = "unknown" if result.label is None else "match"
        for rank, (name, score) in enumerate(result.candidates, start=1):
            rows.append((path, decision if rank == 1 else "", name, rank, f"{score:.3f}"))
            thresholds.append((f"{result.threshold:.3f}", false_match_rate, result.basis))
    if output_format == "csv":
        header += ("threshold", "false_match_rate", "threshold_basis")
        csv_rows = [row + threshold for row, threshold in zip(rows, thresholds, strict=True)]
        _print_rows(output_format, header, csv_rows)
        return
    _print_rows(output_format, header, rows)
    for threshold, _, basis in dict.fromkeys(thresholds):
        print(f"Threshold {threshold}, for a false-match rate of {false_match_rate:g}: {basis}.")


def _print_rows(
    output_format: str, header: Sequence[str], rows: Sequence[Sequence[object]]
) -> None:
    if output_format == "json":
        print(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=2))
    elif output_format == "csv":
        text = format_csv(map(_escape_cells, [header, *rows]))
        print(text.replace("\r\n", "\n"), end="")
    else:
        print(format_text_table([header, *rows]))


def _escape_cells(row: Sequence[object]) -> list[object]:
    """Escapes only control characters: CSV may go to a terminal, but names must stay unchanged."""
    return [
        _CONTROL_CHARACTER_PATTERN.sub(lambda match: escape_control_characters(match[0]), cell)
        if isinstance(cell, str)
        else cell
        for cell in row
    ]
