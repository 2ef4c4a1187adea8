"""Encodes MP4 files that common players can open."""

import contextlib
import os
from collections.abc import Callable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from reid_core import files

_TICKS_PER_SECOND = 60_000  # MPEG-4 allows at most 65,535.
_MAX_FRAME_TICKS = 2**31 - 1  # MP4's limit on one frame's duration, about 10 hours.
_BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M, the matrix of the conversion from RGB.


@contextlib.contextmanager
def open_video_writer(
    path: str | os.PathLike[str], size: tuple[int, int], fps: float = 25, comment: str = ""
) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Opens an MP4 file for writing: H.264, or MPEG-4 if FFmpeg was built without libx264.

    The file is readable only by its owner, and appears atomically when the context exits.
    In a pause of 10 hours or more, the last frame is repeated every 5 hours.

    Args:
        path: The output file.
        size: The frames' height and width. An odd side is padded by one pixel.
        fps: The nominal frame rate, for the header.
        comment: The container's comment tag.

    Yields:
        `write_frame(rgb, seconds)`, for `(h, w, 3)` uint8 frames in order of time.
    """
    with files.replace_atomically(path) as file, av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = _add_video_stream(container, size, fps)
        reformatter = VideoReformatter()
        last_pts = -1
        last_frame: av.VideoFrame | None = None

        def encode_frame(frame: av.VideoFrame, pts: int) -> None:
            nonlocal last_frame, last_pts
            last_frame = frame
            last_pts = frame.pts = pts
            frame.time_base = Fraction(1, _TICKS_PER_SECOND)
            frame.duration = min(round(_TICKS_PER_SECOND / fps), _MAX_FRAME_TICKS)
            container.mux(stream.encode(frame))

        def write_frame(rgb: np.ndarray, seconds: float) -> None:
            pts = max(last_pts + 1, round(seconds * _TICKS_PER_SECOND))
            while last_frame is not None and pts - last_pts >= _MAX_FRAME_TICKS:
                encode_frame(last_frame, last_pts + _MAX_FRAME_TICKS // 2)
            if size[0] % 2 or size[1] % 2:
                rgb = np.pad(rgb, [(0, size[0] % 2), (0, size[1] % 2), (0, 0)], mode="edge")
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(rgb, "rgb24"),
                format="yuv420p",
                dst_colorspace="ITU601",
                dst_color_range="MPEG",
            )
            encode_frame(frame, pts)

        yield write_frame
        container.mux(stream.encode())


def _add_video_stream(
    container: av.container.OutputContainer, size: tuple[int, int], fps: float
) -> av.VideoStream:
    rate = Fraction(fps).limit_denominator(1001)
    if "libx264" in av.codecs_available:
        # No B-frames: their reordering corrupts the duration of a variable-frame-rate file.
        stream = container.add_stream(
            "libx264", rate, {"preset": "veryfast", "crf": "20", "bf": "0"}
        )
    else:
        stream = container.add_stream("mpeg4", rate, {"qmin": "3", "qmax": "3"})
    context = stream.codec_context
    context.height, context.width = (side + side % 2 for side in size)
    context.pix_fmt = "yuv420p"
    context.colorspace = _BT601
    context.time_base = Fraction(1, _TICKS_PER_SECOND)
    return stream
