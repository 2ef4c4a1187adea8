"""Writes files that are derived from a result directory."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from reid_core import files, table_output
from reid_core.derived_outputs import record_derived_output
from reid_core.errors import require
from reid_core.workdir import RUN_FILE


def prepare_output_directory(
    source: str | os.PathLike[str], out: str | os.PathLike[str], names: Iterable[str], force: bool
) -> Path:
    """Checks that the files `names` may be written under `out`, and records it for `cefl forget`.

    Args:
        source: The result directory.
        out: The output directory, which need not exist.
        names: File paths relative to `out`.
        force: Whether existing files may be replaced.

    Returns:
        The absolute path of `out`.
    """
    directory = files.make_absolute(out)
    require(not directory.is_file(), f"out must be a directory, but {directory} is a file.")
    require(
        not (directory / RUN_FILE).exists(),
        f"out must not be a run or result directory, but {directory} is one. "
        "Choose a new directory, which may be inside it.",
    )
    for name in names:
        path = directory / name
        require(
            not os.path.lexists(path) or (force and path.is_file()),
            f"{path} exists. Choose another output directory, or replace its files with --force.",
        )
    files.make_private_directory(directory)
    record_derived_output([source], "export", directory)
    return directory


def list_table_rows(table: pd.DataFrame) -> list[list[object]]:
    """Returns the header and the rows of `table`, with None for each missing value."""
    cells = table.round(dict.fromkeys(table.select_dtypes(float), 3)).astype(object)
    return [list(table.columns), *cells.where(table.notna(), None).to_numpy().tolist()]


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Writes `table` so that a spreadsheet reads its accents, and evaluates none of its text."""
    files.write_bytes(path, table_output.encode_csv(list_table_rows(table)))
