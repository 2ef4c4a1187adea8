"""The record, inside a result directory, of the outputs that were derived from it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from reid_core import files, log

FORMAT_VERSION = 1
DERIVED_FILE = "derived.json"
_ENTRY_KEYS = ("kind", "path", "relative_path", "identifier")  # In the order of the fields.
Kind = Literal["adapt", "index", "result", "features", "page", "gait_gallery", "export"]


class DerivedOutput(NamedTuple):
    """An output that was derived from a result directory."""

    kind: Kind
    path: str
    """Absolute, at the time of recording."""
    relative_path: str
    """From the result directory. It still resolves after both have moved together."""
    identifier: str
    """Distinguishes the output from a later one at the same path. May be empty."""

    def find_paths(self, result_directory: Path) -> list[Path]:
        """Returns the existing paths at which the output may now be."""
        paths = Path(self.path), files.make_absolute(result_directory / self.relative_path)
        return [path for path in dict.fromkeys(paths) if path.exists()]


def read_derived_outputs(result_directory: Path) -> list[DerivedOutput]:
    """Returns the outputs that are recorded in `result_directory`."""
    path = result_directory / DERIVED_FILE
    entries = files.read_versioned_json(path, FORMAT_VERSION)["outputs"] if path.exists() else []
    return [DerivedOutput(*(entry[key] for key in _ENTRY_KEYS)) for entry in entries]


def record_derived_output(
    result_directories: Iterable[str | os.PathLike[str]],
    kind: Kind,
    output_path: str | os.PathLike[str],
    identifier: str = "",
) -> None:
    """Records an output in each of its sources, so that `cefl forget` can clean or name it.

    Args:
        result_directories: The sources. One that is not writable logs a warning.
        kind: The type of the output.
        output_path: A local path or a bucket URL.
        identifier: See `DerivedOutput.identifier`.
    """
    for directory in map(files.make_absolute, result_directories):
        if files.is_bucket(output_path):
            path = relative_path = str(output_path)
        else:
            path = str(files.make_absolute(output_path))
            is_same_drive = Path(path).drive == directory.drive
            relative_path = os.path.relpath(path, directory) if is_same_drive else path
        try:
            _append_output(directory, DerivedOutput(kind, path, relative_path, identifier))
        except OSError as error:
            log.warn(
                f"Cannot write {directory / DERIVED_FILE} ({error.strerror}), so `cefl forget` "
                f"will not find {path}."
            )


def _append_output(directory: Path, output: DerivedOutput) -> None:
    with files.get_file_lock(directory / DERIVED_FILE):
        outputs = read_derived_outputs(directory)
        if output not in outputs:
            entries = [dict(zip(_ENTRY_KEYS, entry, strict=True)) for entry in (*outputs, output)]
            files.write_json(
                directory / DERIVED_FILE, {"format": FORMAT_VERSION, "outputs": entries}
            )
