"""A decoded frame, converted to upright pixels on demand."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import Interpolation, VideoReformatter

from reid_core.video.timestamps import SkippedFrame, SourceFrame

Size = tuple[int, int]
"""Height and width, in pixels."""

# A reformatter takes longer to initialise than to run, and is not thread-safe.
_reformatters = threading.local()


class DisplayTransform(NamedTuple):
    """Maps stored pixels to displayed ones: scale the width, then transpose, then flip."""

    pixel_aspect: float = 1.0
    is_transposed: bool = False
    flipped_axes: tuple[int, ...] = ()

    def get_display_size(self, frame: av.VideoFrame) -> Size:
        """Returns the frame's height and width after the transform."""
        width = max(1, round(frame.width * self.pixel_aspect))
        return (width, frame.height) if self.is_transposed else (frame.height, width)


@dataclass(frozen=True)
class Frame:
    """One frame of footage. It stays valid after iteration continues, and is thread-safe."""

    number: int
    """Consecutive, from 1."""
    seconds: float
    """Time after the first frame; strictly increasing."""
    shape: Size
    """Height and width, equal for all frames of the footage."""
    _source: SourceFrame
    _display_transform: DisplayTransform

    @property
    def is_skipped(self) -> bool:
        """Whether the frame was not decoded, so that its pixels are those of an earlier one."""
        return isinstance(self._source, SkippedFrame)

    @property
    def _decoded(self) -> av.VideoFrame:
        return self._source.substitute if isinstance(self._source, SkippedFrame) else self._source

    def rgb(self, longest_side: int | None = None) -> np.ndarray:
        """Converts the frame to RGB.

        Args:
            longest_side: If given, a larger frame is downscaled to this many pixels.

        Returns:
            A new `(h, w, 3)` uint8 array.
        """
        return self._convert_pixels("rgb24", longest_side)

    def grey(self, longest_side: int | None = None) -> np.ndarray:
        """Converts the frame to greyscale.

        Args:
            longest_side: If given, a larger frame is downscaled to this many pixels.

        Returns:
            A new `(h, w)` uint8 array.
        """
        return self._convert_pixels("gray", longest_side)

    def _convert_pixels(self, pixel_format: str, longest_side: int | None) -> np.ndarray:
        scale = min(1, longest_side / max(self.shape)) if longest_side else 1
        output_size = _scale_size(self.shape, scale)
        display_size = self._display_transform.get_display_size(self._decoded)
        fit_scale = min(self.shape[0] / display_size[0], self.shape[1] / display_size[1])
        fitted_size = _scale_size(display_size, fit_scale * scale)
        padding = np.subtract(output_size, fitted_size)
        if np.abs(padding).max() <= 1:
            return self._reformat_upright(pixel_format, output_size)
        # The aspect ratio changed mid-stream. Letterboxing preserves people's proportions.
        pixels = self._reformat_upright(pixel_format, fitted_size)
        margins = [(total // 2, total - total // 2) for total in padding]
        return np.pad(pixels, [*margins, (0, 0)][: pixels.ndim])

    def _reformat_upright(self, pixel_format: str, size: Size) -> np.ndarray:
        source = self._decoded
        transform = self._display_transform
        height, width = size[::-1] if transform.is_transposed else size
        reformatter = vars(_reformatters).setdefault(pixel_format, VideoReformatter())
        pixels: np.ndarray = reformatter.reformat(
            _extract_top_field(source) if source.interlaced_frame else source,
            width,
            height,
            pixel_format,
            interpolation=Interpolation.AREA,
            dst_color_range="JPEG",
            threads=1,
        ).to_ndarray()
        if transform.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return np.flip(pixels, transform.flipped_axes).copy()


def _scale_size(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _extract_top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Deinterlaces by keeping the even lines, so that moving people show no combing artefacts."""
    graph = Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}",
    )
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
