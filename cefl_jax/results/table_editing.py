"""Changes rows of `people.csv`, and keeps the user's order, delimiter and further columns."""

import codecs
import csv
import io
from collections.abc import Collection, Mapping, Sequence

from cefl_jax.data.result_directory import ResultDirectory, Track, format_track
from reid_core import csv_reader, files, people_table, table_output
from reid_core.errors import InputError
from reid_core.people_table import PEOPLE_FILE, TABLE_COLUMNS, TrackKey


def edit_people_table(
    result: ResultDirectory,
    keys: Collection[TrackKey],
    changes: Sequence[Track],
    removed_keys: Collection[TrackKey] = (),
    columns: Collection[str] = ("person",),
) -> None:
    """Rewrites the table as it now is on disk. The caller must hold the lock.

    Args:
        result: The directory.
        keys: Every track that the table may have a row for.
        changes: Tracks with their new values. One without a row gets a row at the end.
        removed_keys: The tracks whose rows are deleted.
        columns: The columns to change in existing rows.
    """
    result.restore_people_table()
    path = result.path / PEOPLE_FILE
    content = path.read_bytes()
    lines = [line.decode() for line in content.removeprefix(codecs.BOM_UTF8).splitlines(True)]
    newline = "\r\n" if b"\r\n" in content else "\n"
    delimiter, roles = csv_reader.read_layout(path, TABLE_COLUMNS)

    def format_row(cells: Sequence[object], values: Mapping[str, object]) -> str:
        padded = [*cells, *[""] * (len(roles) - len(cells))]
        for index, role in enumerate(roles):
            if role and role in values:
                padded[index] = table_output.escape_cell(values[role])
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter).writerow(padded)
        return buffer.getvalue().removesuffix("\r\n") + newline

    values_by_key = {track.key: format_track(track) for track in changes}
    unlisted = dict(values_by_key)
    for key, row in people_table.match_rows(path, keys):
        if key not in values_by_key and key not in removed_keys:
            continue
        start = row.lines.start - 1
        stop = row.lines.stop - 1
        cells = next(csv.reader(lines[start:stop], delimiter=delimiter, skipinitialspace=True))
        lines[start:stop] = [""] * len(row.lines)
        if key in values_by_key:
            lines[start] = format_row(cells, {name: values_by_key[key][name] for name in columns})
            unlisted.pop(key, None)
    text = "".join(lines)
    text += "" if text.endswith(("\n", "\r")) else newline
    text += "".join(format_row([], values) for values in unlisted.values())
    try:
        # Without a byte-order mark, Excel misreads accents, and saves in another encoding.
        files.write_bytes(path, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"{path} cannot be rewritten: {error.strerror}. Close it in other programs, and make "
            "it writable."
        ) from error
