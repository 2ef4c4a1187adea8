"""Image regions, addressed as W3C media fragments: `frame.jpg#xywh=10,20,64,128`."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from cefl_jax.data.records import read_file
from reid_core import images

_REGION = re.compile(r"(.*)#xywh=(\d+),(\d+),(\d+),(\d+)", re.DOTALL)


def format_region(path: str, box: Sequence[int]) -> str:
    """Returns the address of `box`: x, y, width and height in pixels, after EXIF orientation."""
    return f"{path}#xywh={','.join(map(str, box))}"


def parse_region(address: str) -> tuple[str, tuple[int, ...] | None]:
    """Returns the file path and the box of `address`. The box of a plain path is None."""
    match = _REGION.fullmatch(address)
    if not match or Path(address).exists():
        return address, None
    return match[1], tuple(map(int, match.groups()[1:]))


def read_region(address: str, read: Callable[[str], bytes] = read_file) -> bytes:
    """Returns the encoded image at `address`, which is a path for `read`, or a region of one."""
    path, box = parse_region(address)
    if box is None:
        return read(path)
    x, y, width, height = box
    buffer = io.BytesIO()
    images.decode_image(read(path)).crop((x, y, x + width, y + height)).save(buffer, "BMP")
    return buffer.getvalue()
