"""Lists the image files in directories, without duplicates and in a deterministic order."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path

from cefl_jax.data.records import check_image_count
from reid_core import files, log
from reid_core.images import IMAGE_SUFFIXES
from reid_core.text import format_list


def list_images(directories: Iterable[Path], recursive: bool = True) -> list[str]:
    """Lists image files, and logs the number of other files by suffix.

    Args:
        directories: The directories to search.
        recursive: Whether to search their subdirectories too.

    Returns:
        The image paths. A file that is also reachable through a symbolic link is listed once,
        under its real name: with `latest -> south`, it is in `south`.
    """
    paths: list[str] = []
    link_paths: list[str] = []
    other_suffix_counts: collections.Counter[str] = collections.Counter()
    visited: set[str] = set()
    queue = collections.deque(sorted(map(str, directories), key=os.path.islink))

    def scan_directory(directory: str) -> None:
        real_path = os.path.realpath(directory)
        if real_path in visited:
            return
        visited.add(real_path)
        for entry in _list_entries(directory):
            if entry.is_dir():
                if recursive and entry.is_symlink():
                    queue.append(entry.path)
                elif recursive:
                    scan_directory(entry.path)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                paths.append(entry.path)
                if entry.is_symlink():
                    link_paths.append(entry.path)
            else:
                other_suffix_counts[Path(entry.name).suffix.lower() or "no suffix"] += 1
        check_image_count(len(paths))

    while queue:
        scan_directory(queue.popleft())
    if other_suffix_counts:
        counts = (f"{count:,} {suffix}" for suffix, count in other_suffix_counts.most_common())
        log.info(f"Skipped files without an image suffix: {format_list(counts)}.")
    duplicates = {link for link in link_paths if _is_target_listed(link, visited)}
    return [path for path in paths if path not in duplicates]


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    """Returns the files and then the subdirectories, each sorted by name."""
    try:
        with os.scandir(directory) as iterator:
            entries = [entry for entry in iterator if not files.is_system_file(entry.name)]
    except PermissionError:
        log.warn(f"No permission to list {directory}. Skipped.")
        return []
    return sorted(entries, key=lambda entry: (entry.is_dir(), entry.name))


def _is_target_listed(link_path: str, visited_directories: set[str]) -> bool:
    target = Path(os.path.realpath(link_path))
    is_image = target.name.lower().endswith(IMAGE_SUFFIXES) and not files.is_system_file(
        target.name
    )
    return is_image and str(target.parent) in visited_directories and target.exists()
