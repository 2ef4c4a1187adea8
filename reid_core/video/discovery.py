"""Finds each camera's files in a directory tree, and the start times that their paths state."""

import contextlib
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from reid_core import files
from reid_core.errors import InputError, require
from reid_core.images import IMAGE_SUFFIXES
from reid_core.text import format_list, get_natural_sort_key
from reid_core.video.video_file import VIDEO_SUFFIXES
from reid_core.workdir import RUN_FILE

_EXPECTED = "Expected a video, a directory of videos, or a directory of frames."
_MAX_THUMBNAILS_PER_VIDEO = 2
_URL_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)  # `Path` collapses the `//`.
_DATE_DIRECTORY = re.compile(r"20\d\d([-_. T]?\d\d){0,5}")  # From YYYY to YYYY-MM-DD_HH-MM-SS.
_DATE_TIME = re.compile(r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D{0,4}(\d\d)\D?(\d\d)\D?(\d\d)")
_UNIX_TIME = re.compile(r"(?<!\d)(1[4-9]\d{8})(\d{3})?(?!\d)")  # From 2014, in s or ms.


class CameraFiles(NamedTuple):
    """One camera's files, in playback order. Exactly one of the two lists is non-empty."""

    name: str
    root: Path
    """The file or directory that the user passed."""
    video_paths: list[Path]
    image_paths: list[Path]


def find_cameras(source: str | os.PathLike[str]) -> list[CameraFiles]:
    """Lists the cameras in a file or directory.

    Subdirectories named by date or hour belong to one camera, and any others are cameras, as in
    `DATE/HOUR/CAMERA/*.mp4`. If a video lies outside all of those, the tree is one camera.

    Args:
        source: A video, a directory tree of videos, or a directory of frames.

    Returns:
        At least one camera, in natural order.
    """
    root = files.make_absolute(source)
    if not root.exists() and (url := _URL_SCHEME.match(os.fspath(source))):
        # The message omits the URL, which often contains a password.
        raise InputError(
            f"{url[1]}:// addresses are not supported. {_EXPECTED}",
            "Record it to a file first, for example: ffmpeg -i ADDRESS -t 600 -c copy gate.mkv",
        )
    require(root.exists(), f"{root} does not exist. {_EXPECTED}")
    if not root.is_dir():
        require(root.is_file(), f"{root} is not a regular file. {_EXPECTED}")
        require(root.suffix.lower() not in IMAGE_SUFFIXES, f"{root} is a single image. {_EXPECTED}")
        return [CameraFiles(root.stem, root, [root], [])]

    directory = root / "img1" if (root / "img1").is_dir() else root  # MOTChallenge's layout.
    entries = _list_directory(directory)
    image_paths = _filter_by_suffix(entries, IMAGE_SUFFIXES)
    video_paths = _find_videos(directory, set())
    if len(image_paths) > _MAX_THUMBNAILS_PER_VIDEO * len(video_paths):
        adjacent_videos = [path.name for path in video_paths if path.parent == directory]
        require(
            not adjacent_videos,
            f"{directory} has both frames and videos ({format_list(adjacent_videos)}). "
            "Pass one video, or move the videos out.",
        )
        name = root.parent.name if root.name == "img1" else root.name
        return [CameraFiles(name, root, [], image_paths)]
    contents = format_list(entry.name for entry in entries) or "nothing"
    require(video_paths, f"{directory} has no videos or frames, only: {contents}. {_EXPECTED}")
    return _group_by_camera(root, video_paths)


def parse_path_time(path: Path) -> float | None:
    """Parses the start time in a video's name and date directories.

    Args:
        path: For example `gate_20240131_120500.mp4`, `2024-01-31/12/gate/05.00.mp4` or
            `1706702700.mp4`.

    Returns:
        Seconds since 1970 in an unknown time zone, so only differences are meaningful; or `None`.
    """
    if unix_time := _UNIX_TIME.search(path.stem):
        return float(f"{unix_time[1]}.{unix_time[2] or 0}")
    date_digits, _ = _split_date_directories(path.parent.parts[-5:])
    candidates = [path.stem]
    if len(date_digits) >= len("YYYYMMDD"):
        candidates.append(f"{date_digits[:8]} {path.stem}")  # The name is HH.MM.SS.
    if len(date_digits) == len("YYYYMMDDHH") and re.fullmatch(r"\d\d(\D?\d\d)?", path.stem):
        candidates.append(f"{date_digits}{path.stem}00")  # The name is MM.SS or MM.
    for match in filter(None, map(_DATE_TIME.search, candidates)):
        with contextlib.suppress(ValueError):
            parsed = datetime.strptime("".join(match.groups()), "%Y%m%d%H%M%S")
            return parsed.replace(tzinfo=UTC).timestamp()
    return None


def _list_directory(directory: Path) -> list[Path]:
    try:
        entries = [x for x in directory.iterdir() if not files.is_system_file(x.name)]
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from error
    return sorted(
        entries,
        key=lambda x: get_natural_sort_key(x.name.casefold()) + get_natural_sort_key(x.name),
    )


def _filter_by_suffix(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]


def _find_videos(directory: Path, visited: set[Path]) -> list[Path]:
    """Searches depth-first. `visited` has the resolved directories, which stops symlink cycles."""
    visited.add(directory.resolve())
    paths = []
    for entry in _list_directory(directory):
        if not entry.is_dir():
            paths += _filter_by_suffix([entry], VIDEO_SUFFIXES)
        elif entry.resolve() not in visited and not _is_excluded_directory(entry):
            paths += _find_videos(entry, visited)
    return paths


def _is_excluded_directory(directory: Path) -> bool:
    """A result directory's `videos/` has rendered copies, which are not footage."""
    if directory.name in ("lost+found", "System Volume Information", "$RECYCLE.BIN"):
        return True
    return directory.name == "videos" and (directory.parent / RUN_FILE).exists()


def _split_date_directories(names: Iterable[str]) -> tuple[str, tuple[str, ...]]:
    """Returns the digits of the date and hour directories (YYYYMMDDHH), and the other names."""
    digits = ""
    other_names = []
    for name in names:
        if _DATE_DIRECTORY.fullmatch(name):
            digits = re.sub(r"\D", "", name)
        elif 0 < len(digits) < len("YYYYMMDDHH") and re.fullmatch(r"\d\d", name):
            digits += name
        else:
            other_names.append(name)
    return digits, tuple(other_names)


def _group_by_camera(root: Path, video_paths: list[Path]) -> list[CameraFiles]:
    if len({path.parent for path in video_paths}) > 1 and all(map(parse_path_time, video_paths)):
        video_paths = sorted(video_paths, key=lambda path: parse_path_time(path) or 0)
    root_date = [root.name] if _DATE_DIRECTORY.fullmatch(root.name) else []
    groups: dict[tuple[str, ...], list[Path]] = {}
    has_dates = True
    for path in video_paths:
        digits, key = _split_date_directories([*root_date, *path.relative_to(root).parent.parts])
        groups.setdefault(key, []).append(path)
        has_dates = has_dates and bool(digits)
    if () in groups or (len(groups) == 1 and not has_dates):
        return [CameraFiles(root.name, root, video_paths, [])]
    shared_names = set.intersection(*map(set, groups)) if len(groups) > 1 else set()
    cameras = [
        CameraFiles("_".join([x for x in key if x not in shared_names] or key), root, paths, [])
        for key, paths in groups.items()
    ]
    return sorted(cameras, key=lambda camera: get_natural_sort_key(camera.name))
