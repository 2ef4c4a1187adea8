"""Renders the footage with each person's box and label."""

import colorsys
import functools
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cefl_jax.data.result_directory import RENDERED_VIDEO_COMMENT
from cefl_jax.video.frame_iteration import estimate_frame_rate, iter_frames_with_boxes
from cefl_jax.video.mot_format import BOX, TRACK
from reid_core.text import escape_control_characters
from reid_core.video import Footage, open_video_writer

_HUE_STEP = 0.618034  # The golden ratio, which gives consecutive IDs distant hues.
_MAX_LABEL_LENGTH = 30  # Characters.


def render_tracks(
    footage: Footage, rows: np.ndarray, labels: Mapping[int, str], path: str | os.PathLike[str]
) -> None:
    """Writes an MP4 with the footage's frame times and no audio, readable only by its owner.

    Args:
        footage: The footage to annotate.
        rows: `(n, 7)` MOT rows sorted by frame.
        labels: Each track's label, which also determines its colour. Other tracks are not drawn.
        path: The output file.
    """
    font_size = max(12, min(footage.frame_shape) // 32)
    # DejaVu has accented letters, which Pillow's default font lacks.
    import matplotlib  # Slow to import, and needed only with `--render`.

    font_path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf")
    font = ImageFont.truetype(font_path, font_size)
    get_label_image = functools.lru_cache(256)(functools.partial(_draw_label, font))
    fps = estimate_frame_rate(footage)
    with open_video_writer(path, footage.frame_shape, fps, RENDERED_VIDEO_COMMENT) as write_frame:
        for frame, frame_rows in iter_frames_with_boxes(footage, rows, "Rendering"):
            image = Image.fromarray(frame.rgb())
            people = [(labels[int(x[TRACK])], x[BOX]) for x in frame_rows if x[TRACK] in labels]
            for label, (x, y, width, height) in people:
                corners = x, y, x + width, y + height
                colour = get_label_colour(label)
                ImageDraw.Draw(image).rectangle(corners, outline=colour, width=font_size // 6)
            for label, (x, y, _, _) in people:  # After all boxes, so that none crosses a label.
                label_image = get_label_image(label)
                left = max(0, min(round(x), image.width - label_image.width))
                image.paste(label_image, (left, max(0, round(y) - label_image.height)))
            write_frame(np.asarray(image), frame.seconds)


def get_label_colour(label: str) -> tuple[int, ...]:
    """Returns a light RGB colour that depends only on the label, so it is equal in all cameras."""
    number = int(label[-9:]) if label.isdecimal() else zlib.crc32(label.encode(errors="replace"))
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * _HUE_STEP % 1, 0.65, 1))


def _draw_label(font: ImageFont.FreeTypeFont, label: str) -> Image.Image:
    text = escape_control_characters(label)[:_MAX_LABEL_LENGTH]
    width = round(font.getlength(text) + font.size / 2)
    height = round(1.25 * font.size)
    image = Image.new("RGB", (width, height), get_label_colour(label))
    ImageDraw.Draw(image).text((width / 2, height / 2), text, "black", font, anchor="mm")
    return image
