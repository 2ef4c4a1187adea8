"""Thumbnails for a regenerated report: from the crop files, or else from the previous report."""

import functools
import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cefl_jax.data.crop_identity import CropChecksums, read_checksums
from cefl_jax.data.records import Crops
from cefl_jax.reports.rendering import load_thumbnail

_IMAGE_TAG = re.compile(r'<img src="(data:image/jpeg;base64,[\w+/=]*)" alt="([^"]*)">')


class ThumbnailSource:
    """Supplies the thumbnails of one report.

    Call `is_available` for every crop to show before any page is overwritten.

    Args:
        crops: The crops of the report.
        checksums: By path. A file with other content is a different image, and is not shown.
        previous_pages: The pages of the report that is being replaced.
    """

    def __init__(
        self, crops: Crops, checksums: Mapping[str, CropChecksums], previous_pages: Sequence[Path]
    ) -> None:
        self._crops = crops
        self._checksums = checksums
        self._previous_pages = previous_pages
        self._is_intact: dict[str, bool] = {}

    def is_available(self, index: int) -> bool:
        """Returns whether the crop at `index` has a thumbnail."""
        path = self._crops.paths[index]
        if path not in self._is_intact:
            actual = read_checksums(path).sha256
            self._is_intact[path] = bool(actual) and self._checksums[path].sha256 in ("", actual)
        return self._is_intact[path] or path in self._previous_thumbnails

    def get_thumbnail(self, index: int) -> str:
        """Returns the data URL of an available crop."""
        path = self._crops.paths[index]
        if self._is_intact[path]:
            return load_thumbnail(self._crops, index)
        return self._previous_thumbnails[path]

    def list_missing_paths(self) -> list[str]:
        """Returns the paths that `is_available` found to be missing or changed."""
        return [path for path, is_intact in self._is_intact.items() if not is_intact]

    @functools.cached_property
    def _previous_thumbnails(self) -> dict[str, str]:
        return {
            html.unescape(path): url
            for previous_page in self._previous_pages
            for url, path in _IMAGE_TAG.findall(previous_page.read_text("utf-8", "replace"))
        }
