"""Unifies the spellings of camera names, and formats them for messages."""

from collections.abc import Iterable

from reid_core.people_table import get_camera_key as get_camera_key
from reid_core.text import format_list, get_natural_sort_key


def unify_camera_names(names: Iterable[str], known_names: Iterable[str] = ()) -> list[str]:
    """Gives each camera one spelling.

    Args:
        names: Camera names, in any spelling.
        known_names: Spellings that take precedence. Otherwise, the first in `names` is used.

    Returns:
        The canonical spelling of each of `names`.
    """
    names = list(names)
    name_by_key = {get_camera_key(name): name for name in known_names}
    canonical = {
        name: name_by_key.setdefault(get_camera_key(name), name) for name in dict.fromkeys(names)
    }
    return [canonical[name] for name in names]


def describe_cameras(cameras: Iterable[str | None], track_count: int) -> str:
    """Returns the summary line that lists `cameras` and `track_count`."""
    names = sorted({camera or "not named" for camera in cameras}, key=get_natural_sort_key)
    return f"Cameras: {format_list(names, 24)}. Tracks: {track_count:,}."
