"""Formats, sorts and compares user-supplied names."""

import re
import unicodedata
from collections.abc import Iterable


def escape_control_characters(text: str) -> str:
    """Returns `text` with newlines and terminal control characters as backslash escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_list(names: Iterable[str], max_count: int = 8) -> str:
    """Joins the first `max_count` names with commas, and appends the count of the rest."""
    all_names = list(names)
    suffix = f" and {len(all_names) - max_count} more" if len(all_names) > max_count else ""
    return ", ".join(all_names[:max_count]) + suffix


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Returns `count` with the singular or plural `noun`: `1 track`, `1,200 tracks`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_duration(seconds: float) -> str:
    """Formats `seconds` as M:SS or H:MM:SS: `4:07`, `1:04:07`."""
    minutes, second = divmod(int(abs(seconds)), 60)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{'-' if seconds <= -1 else ''}{prefix}:{second:02}"


def get_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Returns a sort key that compares digit runs numerically: camera 2 before camera 12."""
    parts = re.findall(r"\d+|\D+", name)
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in parts]


def fold_name(name: object) -> str:
    """Returns the key by which people's names are compared.

    Args:
        name: A person's name or ID.

    Returns:
        Text that is equal for names that differ only in letter case, whitespace or Unicode form.

    >>> fold_name(" Ana  B") == fold_name("ANA b")
    True
    """
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())
