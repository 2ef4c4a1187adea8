"""Decodes the files of a walk into masks."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from reid_core import log
from reid_core.errors import InputError, require
from reid_core.text import format_list
from topo_gait.data.pickles import read_pickled_array
from topo_gait.data.sources import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    WalkSource,
    find_sources,
    has_suffix,
    read_source,
)
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.masks import (
    check_pixel_count,
    normalize_masks,
    stack_frames,
    to_single_channel,
)

# An allowlist, because Pillow runs external programs to decode some other formats.
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")
WALK_FORMATS_HELP = "a directory or archive of mask images, a .npy or .pkl array, or a video"
Walk = ArrayLike | str | os.PathLike[str]
"""`(t, h, w)` masks, or a path that `read_walk` accepts."""


def read_walk(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads one walk (a silhouette sequence).

    Args:
        path: A directory or archive of mask images, a .npy or .pkl file, or a video. It may point
            inside an archive of several walks, as in `001.tar.gz/001/nm-01/090`.

    Returns:
        `(t, h, w)` uint8 masks, white on black. Blank frames are kept.
    """
    source = find_single_walk(Path(path))
    contents = read_source(source)
    with add_error_location(source):
        return decode_walk(source, contents)


def load_frames(walk: Walk) -> ArrayLike:
    """Reads `walk` if it is a path, and otherwise returns it unchanged."""
    return read_walk(walk) if isinstance(walk, str | os.PathLike) else walk


@contextmanager
def add_error_location(source: WalkSource) -> Iterator[None]:
    """Prefixes the message of any `InputError` with the walk's path."""
    try:
        yield
    except InputError as error:
        raise error.add_prefix(f"{source.location}: ") from error


def find_single_walk(path: Path) -> WalkSource:
    """Returns the walk at `path`. Raises `InputError` if there is none, or more than one."""
    archive = next((parent for parent in path.parents if parent.is_file()), None)
    sources = find_sources(archive or path)
    if archive:
        sources = [x for x in sources if (x.container / x.files[0]).is_relative_to(path)]
    # A directory of frames may also contain the video from which they were extracted.
    sources = [x for x in sources if not x.name and len(x.files) > 1] or sources
    require(sources, f"{path} contains no walk; expected {WALK_FORMATS_HELP}")
    require(
        len(sources) == 1,
        f"{path} contains {len(sources)} walks; specify one, such as {sources[0].location}",
    )
    return sources[0]


def decode_walk(source: WalkSource, contents: list[bytes]) -> np.ndarray:
    """Decodes a walk's files into `(t, h, w)` masks. Raises `UnusableWalk` if they are invalid."""
    is_video = has_suffix(source.files[0], VIDEO_SUFFIXES)
    if is_video:
        # OpenCV is optional. Its absence must stop the command, instead of skipping the walk.
        from topo_gait.data.video import decode_video
    try:
        frames = decode_video(contents[0]) if is_video else _decode_frames(source, contents)
        return normalize_masks(frames)
    except InputError as error:
        raise UnusableWalk(*error.args) from error


def _decode_frames(source: WalkSource, contents: list[bytes]) -> np.ndarray:
    if has_suffix(source.files[0], IMAGE_SUFFIXES):
        return _decode_images(source, contents)
    if has_suffix(source.files[0], (".pkl",)):
        return read_pickled_array(contents[0])
    try:
        return np.lib.format.read_array(io.BytesIO(contents[0]), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise InputError(f"the file is not a numeric .npy array ({error})") from error


def _decode_images(source: WalkSource, contents: list[bytes]) -> np.ndarray:
    """Skips corrupt frames with a warning, provided that they are a minority."""
    frames = []
    corrupt_names = []
    pixel_count = 0
    for file, content in zip(source.files, contents, strict=True):
        frame = _try_decode_image(content)
        if frame is None:
            corrupt_names.append(Path(file).name)
            continue
        frames.append(frame)
        pixel_count += frame.size
        check_pixel_count(max(pixel_count, frames[0].size * len(contents)))
    message = f"corrupt, or not images: {format_list(corrupt_names)}"
    require(len(corrupt_names) < len(frames), message)
    if corrupt_names:
        log.warn(f"{source.location}: skipped frames that are {message}")
    return stack_frames(frames)


def _try_decode_image(content: bytes) -> np.ndarray | None:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS))
        if image.mode in ("1", "P", "CMYK"):
            image = image.convert("L" if image.mode == "1" else "RGBA")
        pixels = np.asarray(image)
    except Exception:  # Pillow's decoders raise many different exception types.
        return None
    return to_single_channel(pixels[None])[0, ...]
