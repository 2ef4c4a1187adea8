"""Search by image: a stored index, together with the model that computed its embeddings."""

import bisect
import io
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from cefl_jax.cameras import get_camera_key
from cefl_jax.data import loading, result_crops
from cefl_jax.data.crop_identity import CHECKSUM_COLUMN, resolve_parent_symlinks
from cefl_jax.data.discovery.crop_sources import (
    NO_LABELS,
    Source,
    Sources,
    find_crops,
    to_source_list,
)
from cefl_jax.data.records import Crops, Record, read_file
from cefl_jax.embedder import Embedder
from cefl_jax.retrieval import index, thresholds
from cefl_jax.retrieval.index import SAME_IMAGE_DISTANCE, Hit, Index
from cefl_jax.retrieval.neighbours import top_k
from cefl_jax.retrieval.thresholds import Threshold
from cefl_jax.search.hit_people import add_people
from cefl_jax.search.index_columns import build_columns
from cefl_jax.search.query_detection import ImageKind, detect_query_people
from reid_core import files, log
from reid_core.derived_outputs import record_derived_output
from reid_core.errors import InputError, require
from reid_core.text import format_list

if TYPE_CHECKING:
    from cefl_jax.video.detector import Detector


class Added(NamedTuple):
    """A summary of one call to `Gallery.add`."""

    images: int
    """The number of images that were stored."""
    unreadable: int
    """The number of images that were skipped."""
    cameras: set[str | None]
    tracks: int
    moved: int
    """The number of old entries that were replaced because their file has a new path."""


class Gallery:
    """A set of images, identified by absolute path, that can be searched by image.

    Args:
        path: The index file, which `add` creates. One from another model raises `InputError`.
        embedder: The model.
        detector: Finds the people in a query that is a whole frame. It is any callable from RGB
            pixels to `(n, 5)` rows of x, y, w, h and confidence. The default is YOLOX-nano.

    >>> from cefl_jax.data import synthetic
    >>> from cefl_jax.models.architecture import Architecture
    >>> from cefl_jax.models.model import Model
    >>> synthetic.write(synthetic.generate(people=4), "data")
    >>> gallery = Gallery("site.index", Embedder(Model.random(Architecture("resnet_tiny", 64, 32))))
    >>> gallery.add("data/bounding_box_test").images
    16
    >>> (hits,) = gallery.search("data/bounding_box_test/0005_c2_01.jpg", k=3).values()
    >>> len(hits), Path(hits[0].name).name, hits[0].camera, round(hits[0].similarity, 3)
    (3, '0005_c2_01.jpg', '2', 1.0)
    """

    def __init__(
        self, path: Source, embedder: Embedder, detector: "Detector | None" = None
    ) -> None:
        self.path = Path(*to_source_list(path))
        self.embedder = embedder
        self._detector = detector
        self._fingerprint = embedder.model.fingerprint()
        self._cached_index: Index | None = None
        self._cached_version: files.FileVersion = None
        if self.path.exists():
            self._open_index()

    def __len__(self) -> int:
        return len(self._open_index()) if self.path.exists() else 0

    def add(self, images: Sources, pattern: str = "") -> Added:
        """Embeds images, and stores them with their tracks, times and boxes.

        An image that has changed, or has moved from an indexed path, replaces its old entry.

        Args:
            images: Image files, directories, manifests or result directories.
            pattern: Where the paths hold `{camera}` and `{track}`. By default this is inferred.

        Returns:
            The counts `images`, `unreadable`, `tracks` and `moved`, and the set of `cameras`.
        """
        stored = self._open_index() if self.path.exists() else None
        all_crops = self.embedder.find_crops(images, pattern, stored.camera_names if stored else ())
        embedded, unreadable_count = self.embedder.embed_readable(all_crops)
        embeddings, crops, _, checksums = embedded
        names, cameras = _resolve_names_and_cameras(stored, crops)
        moved_names = _find_moved_entries(stored, embeddings) if stored else set()
        columns = build_columns(crops, names, stored)
        # Release the memory map, since adding reads the file again.
        del stored
        self._cached_index = None
        sources = result_crops.find_result_directories(crops.paths, crops.tables)
        record_derived_output(sources, "index", self.path)
        index.add(
            self.path,
            embeddings,
            names,
            cameras,
            fingerprint=self._fingerprint,
            columns={CHECKSUM_COLUMN: np.asarray(checksums), **columns},
            replacing=moved_names,
            result_directories=sources,
        )
        track_count = crops.track_count()
        return Added(len(crops), unreadable_count, set(cameras), track_count, len(moved_names))

    def remove(self, images: Sources) -> int:
        """Removes entries from the index.

        Args:
            images: Image files, or directories of them. They need not exist any more.

        Returns:
            The number of entries that were removed.
        """
        self._cached_index = None
        return remove_images(self.path, images)

    def threshold(
        self,
        false_match_rate: float,
        strangers: Sources | None = None,
        *,
        cameras: Collection[str] | None = None,
        pictures: ImageKind = "auto",
    ) -> Threshold:
        """Calibrates the similarity threshold for open-set search.

        Args:
            false_match_rate: The fraction of searches for an absent person that may return a
                match, which is the false positive identification rate (FPIR).
            strangers: Impostors: images of people who are not in the index. Too few for the rate
                raise `InputError`. A whole frame supplies every person in it.
            cameras: The `cameras` that will be passed to `search`.
            pictures: `crops` or `frames`, for impostor images whose size is ambiguous.

        Returns:
            The `threshold` to pass to `search`.
        """
        stored = self._open_index()
        impostors = Crops.of([]) if strangers is None else find_crops(strangers, NO_LABELS)
        impostors = detect_query_people(impostors, pictures, self._detector, only_if_ambiguous=True)
        thresholds.check_false_match_rate(false_match_rate, len(impostors))
        embedded, _ = self.embedder.embed_readable(impostors)
        return stored.threshold(false_match_rate, embedded.features, cameras=cameras)

    def search(
        self,
        images: Sources | np.ndarray | Iterable[np.ndarray],
        k: int = 10,
        *,
        cameras: Collection[str] | None = None,
        rerank: bool = False,
        threshold: Threshold | None = None,
        pictures: ImageKind = "auto",
    ) -> dict[str, list[Hit]]:
        """Finds the most similar entries for each query. A track counts as one hit.

        An indexed file whose content has changed is excluded, with a warning.

        Args:
            images: The paths of image files, directories or manifests; or uint8 RGB arrays, which
                are named `array 0`, `array 1` and so on. Each person in a whole frame is a query,
                named `PATH#xywh=X,Y,W,H`.
            k: The number of hits for each query.
            cameras: Restricts the search to these cameras.
            rerank: Whether to apply k-reciprocal re-ranking.
            threshold: From `Gallery.threshold`. It sets `is_match` in each hit.
            pictures: `crops`, `frames`, or `auto` to classify each query by its size.

        Returns:
            Each query's hits, best first, keyed by the query's name. A hit from a result directory
            has the `person` that its `people.csv` now gives.
        """
        stored = self._open_index()
        people = detect_query_people(_find_queries(images), pictures, self._detector)
        embeddings, queries, fingerprint, _ = self.embedder.embed_readable(people)[0]

        def search_index(should_skip: Callable[[int], bool]) -> list[list[Hit]]:
            return stored.search(
                embeddings,
                k,
                fingerprint=fingerprint,
                cameras=cameras,
                rerank=rerank,
                threshold=threshold,
                skip=should_skip,
            )

        # Files seldom change, so the first search only collects its rows, to verify in one batch.
        unverified_rows: dict[int, bool] = {}
        hit_lists = search_index(lambda row: unverified_rows.setdefault(row, False))
        changed_by_row = self._detect_changed_files(stored, unverified_rows)

        def has_changed(row: int) -> bool:
            if row not in changed_by_row:
                changed_by_row.update(self._detect_changed_files(stored, [row]))
            return changed_by_row[row]

        if any(changed_by_row.values()):
            hit_lists = search_index(has_changed)
        names = sorted({hit.name for hits in hit_lists for hit in hits})
        if missing_paths := [name for name in names if not Path(name).exists()]:
            log.warn(
                f"Missing files, moved or deleted since indexing: {format_list(missing_paths, 3)}"
            )
        hit_lists = add_people(hit_lists, stored.result_directories)
        return dict(zip(queries.paths, hit_lists, strict=True))

    def _open_index(self) -> Index:
        """Reopens a replaced file, so that entries that another process removed are not found."""
        version = files.read_file_version(self.path)
        if self._cached_index is None or self._cached_version != version:
            stored = Index(self.path)
            stored.check_model(self._fingerprint)
            self._cached_index = stored
            self._cached_version = version
        return self._cached_index

    def _detect_changed_files(self, stored: Index, rows: Iterable[int]) -> dict[int, bool]:
        """Returns whether each row's file now holds another image.

        Embeddings decide, because re-encoding changes the checksum, and an older index has none.
        """
        changed_by_row = dict.fromkeys(rows, False)
        suspect_rows = [row for row in changed_by_row if _has_unverified_content(stored, row)]
        if not suspect_rows:
            return changed_by_row
        crops = Crops.of(Record(stored.get_name(row)) for row in suspect_rows)
        embeddings, checksums = self.embedder.embed_checked(crops)
        is_same = (
            np.linalg.norm(embeddings - stored.features[suspect_rows], axis=1) < SAME_IMAGE_DISTANCE
        )
        for row in np.compress(~is_same | (checksums == loading.UNREADABLE), suspect_rows):
            changed_by_row[row] = True
            name = stored.get_name(row)
            log.warn(f"{name} has changed since it was indexed, and is excluded. Index it again.")
        return changed_by_row


def remove_images(index_path: Source, images: Sources) -> int:
    """Removes entries from an index, without loading its model.

    Args:
        index_path: The index file.
        images: Image files, or directories of them. They need not exist any more.

    Returns:
        The number of removed entries, including those of copies whose files no longer exist.
    """
    paths = list(map(files.make_absolute, to_source_list(images)))
    stored = Index(index_path, mapped=False)
    spellings = [*stored.names, *resolve_parent_symlinks(stored.names)]
    entries = sorted(
        (_normalise_unicode(name), position % len(stored))
        for position, name in enumerate(spellings)
    )

    def find_rows_in_range(start: str, stop: str) -> set[int]:
        first = bisect.bisect_left(entries, (start,))
        last = bisect.bisect_left(entries, (stop,))
        return {row for _, row in entries[first:last]}

    def find_rows_under(path: str) -> set[int]:
        path = _normalise_unicode(path)
        descendants = find_rows_in_range(f"{path}{os.sep}", f"{path}{chr(ord(os.sep) + 1)}")
        return find_rows_in_range(path, f"{path}\0") | descendants

    rows: set[int] = set()
    for path in paths:
        matching_rows = find_rows_under(str(path)) or find_rows_under(os.path.realpath(path))
        require(matching_rows, f"{path} is not in {index_path}. Nothing was removed.")
        rows |= matching_rows
    names = set(map(stored.get_name, rows)) | _find_moved_entries(
        stored, stored.features[list(rows)]
    )
    del stored  # Removing reads the embeddings again.
    index.remove(index_path, names)
    return len(names)


def _find_queries(images: object) -> Crops:
    """Returns the images at the given paths, or the given arrays as `array 0`, `array 1`..."""
    is_one_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
    if is_one_array or isinstance(images, str | bytes) or not isinstance(images, Iterable):
        images = [images]
    items: list[Any] = list(images)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return find_crops(items, NO_LABELS)
    contents = {}
    for position, item in enumerate(items):
        is_array = isinstance(item, np.ndarray)
        if not (is_array and item.dtype == np.uint8 and item.shape[2:] == (3,) and item.size):
            actual = f"{item.dtype} of shape {item.shape}" if is_array else type(item).__name__
            raise InputError(
                "images must be all paths, or all uint8 RGB arrays of shape (height, width, 3), "
                f"got {actual}."
            )
        buffer = io.BytesIO()
        Image.fromarray(item).save(buffer, "BMP")
        contents[f"array {position}"] = buffer.getvalue()
    return Crops.of(map(Record, contents), contents.__getitem__)


def _has_unverified_content(stored: Index, row: int) -> bool:
    """Returns whether the row's file is readable, and has no matching checksum in the index."""
    try:
        content = read_file(stored.get_name(row))
    except OSError:
        return False
    checksums = stored.columns.get(CHECKSUM_COLUMN)
    return checksums is None or bool(checksums[row] != loading.compute_checksum(content))


def _normalise_unicode(path: str) -> str:
    """macOS stores accented letters decomposed (NFD), and keyboards type them composed (NFC)."""
    return unicodedata.normalize("NFC", path)


def _find_moved_entries(stored: Index, embeddings: np.ndarray) -> set[str]:
    """Returns the entries that equal one of the `embeddings`, and whose file no longer exists."""
    missing_rows = [
        row
        for row, name in enumerate(stored.names)
        if not os.path.exists(name)  # noqa: PTH110
    ]
    if not missing_rows:
        return set()
    missing_embeddings = stored.features[missing_rows]
    nearest = embeddings[top_k(missing_embeddings, embeddings, 1).indices[:, 0]]
    is_same = np.linalg.norm(missing_embeddings - nearest, axis=1) < SAME_IMAGE_DISTANCE
    return {stored.names[row] for row in np.compress(is_same, missing_rows)}


def _resolve_names_and_cameras(
    stored: Index | None, crops: Crops
) -> tuple[list[str], list[str | None]]:
    """Returns the name and the camera to store for each crop.

    An indexed file keeps its name. A crop without a camera takes that of its old entry, or else
    that of an ancestor directory that is named after an indexed camera.
    """
    paths: list[str] = crops.paths.tolist()
    cameras: list[str | None] = [camera or None for camera in crops.cameras.tolist()]
    if not stored:
        return paths, cameras
    entries = zip(stored.names, stored.cameras, strict=True)
    entry_by_real_path = dict(zip(resolve_parent_symlinks(stored.names), entries, strict=True))
    directory_cameras = {
        (real_path.rpartition(os.sep)[0], camera)
        for real_path, (_, camera) in entry_by_real_path.items()
        if camera
    }
    camera_by_directory = {
        ancestor: camera
        for directory, camera in directory_cameras
        for ancestor in (Path(directory), *Path(directory).parents)
        if get_camera_key(ancestor.name) == get_camera_key(camera)
    }
    names = []
    for position, real_path in enumerate(resolve_parent_symlinks(paths)):
        name, stored_camera = entry_by_real_path.get(real_path, (paths[position], None))
        ancestor_cameras = filter(None, map(camera_by_directory.get, Path(real_path).parents))
        names.append(name)
        cameras[position] = cameras[position] or stored_camera or next(ancestor_cameras, None)
    return names, cameras
