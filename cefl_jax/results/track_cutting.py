"""Cuts a track in two where it changes person, and joins the parts again.

Crop files keep their paths, so indexes and derived directories still find them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.data.result_crops import find_result_directories
from cefl_jax.data.result_directory import ResultDirectory, StoredCrop, Track
from cefl_jax.results.correction_file import (
    check_corrections_path,
    read_corrections,
    write_corrections,
)
from cefl_jax.results.table_editing import edit_people_table
from reid_core import files
from reid_core.errors import InputError, require
from reid_core.people_table import SPAN_COLUMNS, get_track_key


class Cut(NamedTuple):
    """What `cut_track` did."""

    original: Track
    """With its frames before the cut."""
    later_part: Track
    deleted_walks: dict[Path, bytes]
    """The track's silhouette sequences, which mix two people. `--silhouettes` writes new ones."""


def cut_track(result: ResultDirectory, track: Track, frame: int, person: str) -> Cut:
    """Moves a track's crops and boxes from `frame` on to a new track of `person`.

    Args:
        result: The locked directory.
        track: With its current person.
        frame: The first frame of the new track.
        person: The new track's ID or name.

    Raises:
        InputError: If a part would have no crop, or the track belongs to another directory.
    """
    crops = result.read_stored_crops()
    records = [crop.record for crop in crops if _is_in_track(crop, track)]
    if sources := set(find_result_directories(x.path for x in records)) - {str(result.path)}:
        raise InputError(f"Cut this track in {min(sources)}, which holds its boxes.")
    frames = [record.sighting.frame for record in records if record.sighting.frame is not None]
    require(frames and len(frames) == len(records), "Only a track with frame numbers can be cut.")
    require(
        min(frames) < frame <= max(frames),
        f"Each part needs a crop, so frame must be above {min(frames):.0f} and at most "
        f"{max(frames):.0f}, got {frame}.",
    )
    check_corrections_path(result)
    predictions = result.read_uncorrected_tracks()
    has_boxes = result.is_from_footage() and result.get_boxes_path(track.camera).exists()
    boxes = result.read_boxes(track.camera) if has_boxes else np.empty((0, 2))
    if has_boxes:
        frames += boxes[boxes[:, 1] == int(track.track), 0].tolist()
    stamps = [record.sighting[:2] for record in records]
    stamps += [(track.first_frame, track.start_seconds), (track.last_frame, track.end_seconds)]
    known_stamps = np.array(sorted(stamp for stamp in stamps if None not in stamp), float)

    def estimate_seconds(number: float) -> float | None:
        return float(np.interp(number, *known_stamps.T)) if len(known_stamps) else None

    last_frame = int(max(number for number in frames if number < frame))
    first_frame = int(min(number for number in frames if number >= frame))
    earlier = track._replace(last_frame=last_frame, end_seconds=estimate_seconds(last_frame))
    later = track._replace(
        track=_find_unused_name(result, track.camera, predictions, int(boxes[:, 1].max(initial=0))),
        first_frame=first_frame,
        start_seconds=estimate_seconds(first_frame),
        person=person,
    )

    def split_prediction(predicted: Track) -> list[Track]:
        """Both parts keep the predicted person, which makes the cut a correction."""
        if predicted.key != track.key:
            return [predicted]
        return [part._replace(person=predicted.person) for part in (earlier, later)]

    result.write_uncorrected_tracks(part for row in predictions for part in split_prediction(row))
    try:
        keys = {row.key for row in [*predictions, later]}
        edit_people_table(result, keys, [earlier, later], columns=SPAN_COLUMNS)
    except InputError:
        result.write_uncorrected_tracks(predictions)
        raise
    walks = {path: path.read_bytes() for path, key in result.iter_walk_files() if key == track.key}
    for path in walks:
        path.unlink()
    _move_rows(result, crops, track, later.track, lambda number: number >= frame)
    stored = read_corrections(result)
    stored.cuts.append((track.key, later.key))
    write_corrections(result, stored)
    return Cut(track, later, walks)


def undo_cut(result: ResultDirectory, cut: Cut) -> None:
    """Returns the later part's crops and boxes to the original track, in a locked directory."""
    original, later, walks = cut
    predictions = result.read_uncorrected_tracks()
    keys = {row.key for row in predictions}
    require(keys >= {original.key, later.key}, "A part of that track has been forgotten.")
    edit_people_table(result, keys, [original], [later.key], SPAN_COLUMNS)
    _move_rows(result, result.read_stored_crops(), later, original.track, lambda _: True)
    result.write_uncorrected_tracks(
        original._replace(person=row.person) if row.key == original.key else row
        for row in predictions
        if row.key != later.key
    )
    for path, content in walks.items():
        if path.parent.is_dir() and not path.exists():
            files.write_bytes(path, content)
    stored = read_corrections(result)
    stored.cuts = [pair for pair in stored.cuts if pair[1] != later.key]
    write_corrections(result, stored)


def _is_in_track(crop: StoredCrop, track: Track) -> bool:
    return get_track_key(crop.record.camera, crop.record.track) == track.key


def _find_unused_name(
    result: ResultDirectory, camera: str, tracks: list[Track], max_box_track: int
) -> str:
    numbers = [int(row.track) for row in tracks if row.camera == camera and row.track.isdecimal()]
    number = max([max_box_track, *numbers]) + 1
    tombstones = result.read_tombstones()
    while tombstones.contains("track", *get_track_key(camera, number)) or tombstones.contains(
        "unpadded_track", *get_track_key(camera, number)
    ):
        number += 1
    return str(number)


def _move_rows(
    result: ResultDirectory,
    crops: list[StoredCrop],
    source: Track,
    target_name: str,
    is_moved: Callable[[float], bool],
) -> None:
    """Gives the track `target_name` the crops and boxes of `source` whose frame `is_moved`."""
    result.write_stored_crops(
        crop._replace(record=crop.record._replace(track=target_name))
        if _is_in_track(crop, source) and is_moved(crop.record.sighting.frame or 0)
        else crop
        for crop in crops
    )
    path = result.get_boxes_path(source.camera)
    if not (result.is_from_footage() and path.exists()):
        return
    with files.replace_atomically(path) as output, path.open("rb") as lines:
        for line in lines:
            cells = line.split(b",", 2)
            if line.strip() and float(cells[1]) == int(source.track) and is_moved(float(cells[0])):
                cells[1] = target_name.encode()
            output.write(b",".join(cells))
