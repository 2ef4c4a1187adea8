"""A persistent index of named embeddings, tied to the model that computed them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cefl_jax.cameras import get_camera_key, unify_camera_names
from cefl_jax.retrieval import index_file, thresholds
from cefl_jax.retrieval.features import (
    Features,
    IntVector,
    normalise,
    to_cosine_similarity,
    validate_features,
)
from cefl_jax.retrieval.index_file import NO_CAMERA, IndexContents, PackedNames
from cefl_jax.retrieval.knn.search_types import DeviceGallery
from cefl_jax.retrieval.neighbours import place, top_k
from cefl_jax.retrieval.thresholds import Threshold
from reid_core import files
from reid_core.errors import InputError, require
from reid_core.text import format_duration, format_list

_RERANK_SHORTLIST_SIZE = 500  # The number of nearest items that are re-ranked for each query.
SAME_IMAGE_DISTANCE = 1e-3  # The largest distance between two machines' embeddings of an image.
APPEARANCE_COLUMN = (
    "appearance"  # Items with the same non-negative value in this column are one hit.
)
HIT_COLUMNS = ("track", "frame", "seconds", "start_seconds", "end_seconds", "box")
"""The stored names of the columns that fill the fields of `Hit` from `track` on, in order."""
_MISSING_VALUES = {"f": np.nan, "i": -1, "S": b""}  # By NumPy dtype kind.


class Hit(NamedTuple):
    """One search result: the best item of a track, or an item without a track.

    The fields from `track` to `box` are the index's columns of those names, or None.
    """

    name: str
    camera: str | None
    similarity: float  # Cosine similarity, even after re-ranking.
    is_match: bool | None  # None if the search had no threshold.
    track: str | None = None
    frame: int | None = None
    seconds: float | None = None
    start_seconds: float | None = None  # Of the whole track.
    end_seconds: float | None = None
    box: tuple[float, ...] | None = None  # x, y, w and h in the frame, in pixels.
    person: str | None = None  # From a result directory's table. Only `Gallery.search` sets it.

    def format_time_range(self) -> str:
        """Returns the time range, such as `4:07 to 4:15`, or else the frame, or else ""."""
        times = [time for time in (self.start_seconds, self.end_seconds) if time is not None]
        times = times or [time for time in [self.seconds] if time is not None]
        frame_text = "" if self.frame is None else f"frame {self.frame}"
        return " to ".join(dict.fromkeys(map(format_duration, times))) or frame_text


class Index:
    """A read-only snapshot of an index file. `add` and `remove` modify the file.

    Args:
        path: The file.
        mapped: Whether to memory-map it rather than read it.

    >>> _ = add("people.index", np.eye(3), ["a", "b", "c"], ["gate"] * 3, fingerprint="mine")
    >>> [[hit]] = Index("people.index").search([[0, 2, 0]], k=1, fingerprint="mine")
    >>> hit.name, hit.camera, hit.similarity
    ('b', 'gate', 1.0)
    """

    def __init__(self, path: str | PathLike[str], mapped: bool = True) -> None:
        self.path = Path(path)
        self._contents = index_file.read_index(self.path, mapped)
        self.fingerprint = self._contents.fingerprint
        self.features = self._contents.features
        self.camera_names = list(self._contents.camera_names)
        self.columns = self._contents.columns
        self.result_directories = list(self._contents.result_directories)

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def names(self) -> list[str]:
        """Every item's name."""
        return self._contents.names.decode_rows(range(len(self)))

    @cached_property
    def cameras(self) -> list[str | None]:
        """Every item's camera."""
        return self._get_cameras(np.arange(len(self)))

    def get_name(self, row: int) -> str:
        """Returns the name of item `row`, without decoding the others."""
        return self._contents.names.decode_rows([row])[0]

    def check_model(self, fingerprint: str) -> None:
        """Raises `InputError` unless `fingerprint` is that of the model that built the index."""
        if fingerprint != self.fingerprint:
            raise InputError(
                f"The index {self.path} was built with the model {self.fingerprint}, not "
                f"{fingerprint}. Use that model, or build a new index."
            )

    def search(
        self,
        features: ArrayLike,
        k: int = 10,
        *,
        fingerprint: str,
        cameras: Collection[str] | None = None,
        rerank: bool = False,
        threshold: Threshold | None = None,
        skip: Callable[[int], bool] = lambda row: False,
    ) -> list[list[Hit]]:
        """Finds each query's most similar items.

        Of the items that share an `appearance`, only the most similar is returned.

        Args:
            features: Query embeddings of shape `(q, d)`.
            k: The maximum number of hits per query.
            fingerprint: That of the model that computed `features`.
            cameras: The cameras to search. By default, all are.
            rerank: Whether to apply k-reciprocal re-ranking to each query's nearest items.
            threshold: Sets each hit's `is_match`.
            skip: Receives an item's index. If it returns True, the next best item replaces it.

        Returns:
            A list of hits for each query, best first.
        """
        self.check_model(fingerprint)
        queries = _normalise_nonzero(features, self.features.shape[1])
        mask = self._build_camera_mask(cameras)
        if threshold:
            self._check_threshold(threshold, mask)

        candidate_count = max(k, _RERANK_SHORTLIST_SIZE) if rerank and k > 0 else k

        def search_to_depth(queries: Features, depth: int) -> Iterator[list[Hit]]:
            neighbours = top_k(queries, self._device_gallery, depth, mask=mask)
            for query, distances, rows in zip(queries, *neighbours, strict=True):
                rows = rows[rows >= 0]
                order = (
                    self._rerank_rows(query, rows, candidate_count) if rerank else range(len(rows))
                )
                positions = list(islice(self._iter_distinct_positions(rows, order, skip), k))
                if len(positions) < k and len(rows) == depth:
                    yield from search_to_depth(query[None], 4 * depth)
                else:
                    yield self._build_hits(
                        rows[positions], to_cosine_similarity(distances[positions]), threshold
                    )

        return list(search_to_depth(queries, candidate_count * self._items_per_appearance))

    def threshold(
        self,
        false_match_rate: float,
        strangers: ArrayLike | None = None,
        *,
        cameras: Collection[str] | None = None,
    ) -> Threshold:
        """Calibrates a match threshold on impostors.

        Args:
            false_match_rate: The FPIR: the fraction of searches for absent people that may match.
            strangers: Embeddings of people who are not in the index, of shape `(n, d)`.
            cameras: The value that will be passed to `search`.

        Returns:
            The threshold to pass to `search`.

        Raises:
            InputError: If there are too few impostors, or one of them is in the index.
        """
        embedding_dim = self.features.shape[1]
        mask = self._build_camera_mask(cameras)
        impostors = _normalise_nonzero(
            np.empty((0, embedding_dim)) if strangers is None else strangers, embedding_dim
        )
        thresholds.check_false_match_rate(false_match_rate, len(impostors))
        require(len(self), f"The index {self.path} is empty.")
        distances, rows = (
            field[:, 0] for field in top_k(impostors, self._device_gallery, 1, mask=mask)
        )
        duplicates = rows[
            np.linalg.norm(impostors - self.features[rows], axis=1) < SAME_IMAGE_DISTANCE
        ]
        require(
            not len(duplicates),
            f"{len(duplicates):,} of the strangers are in the index: "
            f"{format_list(self._contents.names.decode_rows(duplicates), 3)}. "
            "Pass only people who are not.",
        )
        calibrated = thresholds.calibrate_threshold(impostors, distances, false_match_rate)
        if mask is None:
            return calibrated._replace(searched=len(self))
        return calibrated._replace(searched=int(mask.sum()), cameras=self._get_camera_keys(mask))

    def _check_threshold(self, threshold: Threshold, mask: np.ndarray | None) -> None:
        """Rejects a threshold from a smaller search, whose FPIR would be exceeded."""
        searched_count = len(self) if mask is None else mask.sum()
        has_new_cameras = (
            threshold.cameras is not None and self._get_camera_keys(mask) - threshold.cameras
        )
        require(
            not has_new_cameras and searched_count <= (threshold.searched or searched_count),
            "The threshold was measured on fewer images or other cameras than this search covers. "
            "Measure it again, with the same cameras.",
        )

    def _get_camera_keys(self, mask: np.ndarray | None) -> frozenset[str]:
        codes = np.unique(self._contents.camera_codes[slice(None) if mask is None else mask])
        return frozenset(get_camera_key([*self.camera_names, ""][code]) for code in codes)

    @cached_property
    def _device_gallery(self) -> DeviceGallery:
        return place(self.features)

    def _get_cameras(self, rows: IntVector) -> list[str | None]:
        codes = self._contents.camera_codes[rows].tolist()
        return [None if code == NO_CAMERA else self.camera_names[code] for code in codes]

    def _build_camera_mask(self, cameras: Collection[str] | None) -> np.ndarray | None:
        if cameras is None:
            return None
        requested = {get_camera_key(camera): camera for camera in _to_strings(cameras)}
        keys = list(map(get_camera_key, self.camera_names))
        known_names = format_list(self.camera_names, 24)
        require(requested, "The list of cameras is empty. Omit it to search all cameras.")
        for key, camera in requested.items():
            require(
                key in keys, f"The index has no camera {camera!r}. It has: {known_names or 'none'}."
            )
        codes = [code for code, key in enumerate(keys) if key in requested]
        return np.isin(self._contents.camera_codes, codes)

    def _get_appearance_ids(self, rows: IntVector) -> IntVector:
        """Returns each item's appearance ID. An item without one gets a unique negative ID."""
        stored = self.columns[APPEARANCE_COLUMN][rows] if APPEARANCE_COLUMN in self.columns else -1
        return np.where(stored >= 0, stored, -1 - rows)

    @cached_property
    def _items_per_appearance(self) -> int:
        if APPEARANCE_COLUMN not in self.columns or not len(self):
            return 1
        return -(-len(self) // len(np.unique(self._get_appearance_ids(np.arange(len(self))))))

    def _iter_distinct_positions(
        self, rows: IntVector, order: Iterable[int], skip: Callable[[int], bool]
    ) -> Iterator[int]:
        """Yields the position in `rows` of each appearance's first item that is not skipped."""
        appearances = self._get_appearance_ids(rows).tolist()
        visited = set()
        for position in order:
            if appearances[position] not in visited and not skip(rows[position]):
                visited.add(appearances[position])
                yield position

    def _rerank_rows(self, query: np.ndarray, rows: IntVector, max_count: int) -> IntVector:
        """Returns the re-ranked order of `rows` for one query, independent of the batch.

        Each appearance is represented by its nearest item. Otherwise, its own frames would be its
        only neighbours.
        """
        from cefl_jax.retrieval.rerank import reranked_distances  # Imports Numba, which is slow.

        if not len(rows):
            return rows
        _, first_positions, inverse = np.unique(
            self._get_appearance_ids(rows), return_index=True, return_inverse=True
        )
        shortlist = np.sort(first_positions)[:max_count]
        reranked = np.full(len(rows), np.inf)
        (distances,) = reranked_distances(query[None], self.features[rows[shortlist]])
        reranked[shortlist] = distances[0]
        return np.argsort(reranked[first_positions[inverse]], kind="stable")

    def _build_hits(
        self, rows: IntVector, similarities: np.ndarray, threshold: Threshold | None
    ) -> list[Hit]:
        values = similarities.tolist()
        matches = [None if threshold is None else value > threshold.similarity for value in values]
        base_fields = (
            self._contents.names.decode_rows(rows),
            self._get_cameras(rows),
            values,
            matches,
        )
        optional_fields = (
            self.columns[name][rows] if name in self.columns else [None] * len(rows)
            for name in HIT_COLUMNS
        )
        return list(
            map(Hit, *base_fields, *(map(_decode_cell, column) for column in optional_fields))
        )


def add(
    path: str | PathLike[str],
    features: ArrayLike,
    names: Iterable[str | PathLike[str]],
    cameras: Iterable[str | None] | None = None,
    *,
    fingerprint: str,
    columns: Mapping[str, ArrayLike] | None = None,
    replacing: Collection[str] = (),
    result_directories: Collection[str] = (),
) -> Index:
    """Adds items to an index, which is created if it does not exist.

    Args:
        path: The index file.
        features: Embeddings of shape `(n, d)`. They are L2-normalised.
        names: One name per item. An existing item with the same name is replaced.
        cameras: One camera name, or None, per item.
        fingerprint: That of the model that computed `features`.
        columns: Extra numbers or strings, with a row per item: `appearance`, the optional fields
            of `Hit`, or your own. Items without a value get NaN, -1 or "".
        replacing: The names of items to remove in the same write.
        result_directories: The result directories that supplied the items. Each one records the
            search pages that are rendered from this index.

    Returns:
        The updated index.
    """
    vectors = _normalise_nonzero(features)
    item_names = _to_strings(names)
    item_cameras = [None] * len(vectors) if cameras is None else list(cameras)
    require(
        len(vectors) == len(item_names) == len(item_cameras),
        f"Got {len(vectors)} features, {len(item_names)} names and {len(item_cameras)} cameras, "
        "but the counts must be equal.",
    )
    column_arrays = {
        name: _validate_column(name, value, len(item_names))
        for name, value in (columns or {}).items()
    }
    camera_names = [None if value is None else str(value) for value in item_cameras]
    items = _Items(vectors, item_names, camera_names, column_arrays, list(result_directories))
    target = Path(path).resolve()
    with files.get_file_lock(target):
        if target.exists():
            items = _concatenate_items(_read_items(target, fingerprint)[1], items)
        last_row_by_name = {name: row for row, name in enumerate(items.names)}
        removed_names = set(replacing).difference(item_names)
        rows = sorted(row for name, row in last_row_by_name.items() if name not in removed_names)
        return _write_items(target, fingerprint, items, rows)


def remove(path: str | PathLike[str], names: Iterable[str | PathLike[str]]) -> Index:
    """Removes items, and rewrites the file without their data.

    Args:
        path: The index file.
        names: The names of the items.

    Returns:
        The updated index.

    Raises:
        InputError: If a name is not in the index. Nothing is removed in that case.
    """
    target = Path(path).resolve()
    removed_names = set(_to_strings(names))
    require(target.is_file(), f"{path} is not an index: there is no such file.")
    with files.get_file_lock(target):
        fingerprint, old = _read_items(target)
        if missing := sorted(removed_names.difference(old.names)):
            raise InputError(
                f"{len(missing)} of the names are not in {target}, such as {missing[0]!r}. "
                "Nothing was removed."
            )
        remaining_rows = [row for row, name in enumerate(old.names) if name not in removed_names]
        return _write_items(target, fingerprint, old, remaining_rows)


def create_missing_column(template: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` missing values, with the dtype and row shape of `template`."""
    return np.full(
        (count, *template.shape[1:]), _MISSING_VALUES[template.dtype.kind], template.dtype
    )


class _Items(NamedTuple):
    features: Features
    names: list[str]
    cameras: list[str | None]
    columns: Mapping[str, np.ndarray]
    result_directories: list[str]


def _read_items(path: Path, fingerprint: str | None = None) -> tuple[str, _Items]:
    old = Index(path, mapped=False)
    if fingerprint is not None:
        old.check_model(fingerprint)
    items = _Items(old.features, old.names, old.cameras, old.columns, old.result_directories)
    return old.fingerprint, items


def _validate_column(name: str, values: ArrayLike, count: int) -> np.ndarray:
    column = np.asarray(values)
    require(
        column.dtype.kind in "ifUS" and column.shape[:1] == (count,),
        f"The column {name} must contain floats, signed integers or strings, one row for each of "
        f"{count} items, got {column.dtype} of shape {column.shape}.",
    )
    return np.char.encode(column, errors="surrogatepass") if column.dtype.kind == "U" else column


def _decode_cell(cell: Any) -> Any:
    """Converts one cell of a column to a Python value, or to None if it is missing."""
    if cell is None or np.any((cell != cell) | (cell == _MISSING_VALUES[cell.dtype.kind])):
        return None
    if cell.dtype.kind == "S":
        return cell.decode(errors="surrogatepass")
    return tuple(cell.tolist()) if cell.ndim else cell.item()


def _concatenate_items(old: _Items, new: _Items) -> _Items:
    def get_column(items: _Items, name: str, template: np.ndarray) -> np.ndarray:
        shape = len(items.names), *template.shape[1:]
        values = (
            items.columns[name]
            if name in items.columns
            else create_missing_column(template, len(items.names))
        )
        require(
            values.shape == shape, f"The column {name} must have shape {shape}, got {values.shape}."
        )
        is_text = values.dtype.kind == "S"
        require(
            is_text == (template.dtype.kind == "S"), f"The column {name} mixes strings and numbers."
        )
        return values

    columns = {
        name: np.concatenate([get_column(old, name, template), get_column(new, name, template)])
        for name, template in {**new.columns, **old.columns}.items()
    }
    added = validate_features(new.features, embedding_dim=old.features.shape[1])
    features = np.concatenate([old.features, added])
    directories = list(dict.fromkeys(old.result_directories + new.result_directories))
    return _Items(features, old.names + new.names, old.cameras + new.cameras, columns, directories)


def _write_items(path: Path, fingerprint: str, items: _Items, rows: list[int]) -> Index:
    """Writes the items at `rows`, and only the camera names that they use."""
    item_cameras = unify_camera_names(items.cameras[row] or "" for row in rows)
    camera_names = sorted(set(item_cameras) - {""})
    code_by_camera = {"": NO_CAMERA} | {camera: code for code, camera in enumerate(camera_names)}
    codes = np.array([code_by_camera[camera] for camera in item_cameras], np.int32)
    features = items.features if len(rows) == len(items.names) else items.features[rows]
    names = PackedNames.from_strings(items.names[row] for row in rows)
    columns = {name: column[rows] for name, column in items.columns.items()}
    directories = items.result_directories
    index_file.write_index(
        path, IndexContents(fingerprint, features, names, codes, camera_names, columns, directories)
    )
    return Index(path)


def _to_strings(values: Iterable[object]) -> list[str]:
    """A single string is one name, not a sequence of characters."""
    return [str(value) for value in ([values] if isinstance(values, str) else values)]


def _normalise_nonzero(features: ArrayLike, embedding_dim: int | None = None) -> Features:
    vectors = validate_features(features, embedding_dim=embedding_dim)
    if len(zero_rows := np.flatnonzero(~vectors.any(axis=1))):
        raise InputError(
            f"Row {zero_rows[0]} of the features is all zeros, so it cannot be normalised."
        )
    return normalise(vectors)
