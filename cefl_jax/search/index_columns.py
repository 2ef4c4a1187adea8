"""The index columns that store each crop's track, time and box."""

import hashlib

import numpy as np

from cefl_jax.data import result_crops
from cefl_jax.data.records import Crops
from cefl_jax.retrieval.index import APPEARANCE_COLUMN, HIT_COLUMNS, Index, create_missing_column

_Columns = dict[str, np.ndarray]


def build_columns(crops: Crops, names: list[str], existing_index: Index | None) -> _Columns:
    """Returns the columns to store with the `crops`, each of shape `(len(crops), ...)`.

    Args:
        crops: The crops to add.
        names: The name of each crop in the index.
        existing_index: A file that is added again without metadata keeps its values from here.
    """
    columns = _build_track_columns(crops, names) if any(crops.tracks) else {}
    if crops.sightings is not None:
        columns["frame"] = np.nan_to_num(crops.sightings[:, 0], nan=-1).astype(np.int64)
        columns["seconds"] = crops.sightings[:, 1]
        columns["box"] = crops.sightings[:, 2:]
    if existing_index:
        return _merge_existing_values(columns, crops, names, existing_index)
    return columns


def _build_track_columns(crops: Crops, names: list[str]) -> _Columns:
    track_indices = crops.track_numbers()
    indices = np.flatnonzero(track_indices >= 0)
    _, first_indices, inverse = np.unique(
        track_indices[indices], return_index=True, return_inverse=True
    )
    # Track names repeat between recordings, so a track's ID is a hash of its first crop's name.
    track_ids = np.array([_hash_name(names[index]) for index in indices[first_indices]])
    appearance_ids = np.full(len(crops), -1, np.int64)
    appearance_ids[indices] = track_ids[inverse]
    spans = [(track.start_seconds, track.end_seconds) for track in result_crops.list_tracks(crops)]
    times = np.full((len(crops), 2), np.nan)
    times[indices] = np.array(spans, float)[inverse]
    return {
        APPEARANCE_COLUMN: appearance_ids,
        "track": np.char.encode(crops.tracks, errors="surrogatepass"),
        "start_seconds": times[:, 0],
        "end_seconds": times[:, 1],
    }


def _hash_name(name: str) -> int:
    """Seven bytes make a non-negative int64."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:7])


def _merge_existing_values(
    columns: _Columns, crops: Crops, names: list[str], existing_index: Index
) -> _Columns:
    row_by_name = {name: row for row, name in enumerate(existing_index.names)}
    existing_rows = np.array([row_by_name.get(name, -1) for name in names])
    keep_mask = (crops.tracks == "") & (existing_rows >= 0)
    if crops.sightings is not None:
        keep_mask &= np.isnan(crops.sightings).all(axis=1)
    for name in sorted(existing_index.columns.keys() & {APPEARANCE_COLUMN, *HIT_COLUMNS}):
        existing_values = existing_index.columns[name]
        new_values = (
            columns[name] if name in columns else create_missing_column(existing_values, len(names))
        )
        mask = keep_mask.reshape(-1, *[1] * (existing_values.ndim - 1))
        columns[name] = np.where(mask, existing_values[existing_rows], new_values)
    return columns
