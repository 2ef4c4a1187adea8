"""Renders the HTML templates, and encodes thumbnails as data URLs."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from cefl_jax.data import loading
from cefl_jax.data.records import Crops
from reid_core import html_pages
from reid_core.errors import InputError

_THUMBNAIL_SIZE = (64, 128)  # Width and height, in pixels.
_JPEG_QUALITY = 85


class Cell(NamedTuple):
    """One thumbnail of a contact sheet. The templates read these fields by name."""

    picture: str
    """A data URL."""
    caption: str
    kind: str = ""
    """The CSS class: `query`, `right`, `wrong`, or `label` for a caption without an image."""
    title: str = ""
    """The tooltip."""


def render_template(template: str, **variables: object) -> bytes:
    """Returns the HTML of the named `template` in this package's `templates/` directory."""
    return html_pages.render_page("cefl_jax.reports", template, **variables)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Splits the `items` into up to `max_count` equal intervals, and returns their midpoints."""
    count = min(max_count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def encode_thumbnail(image: Image.Image) -> str:
    """Returns a JPEG thumbnail of an RGB `image`, as a data URL."""
    pixels = image.resize(_THUMBNAIL_SIZE).tobytes()  # Copying only these drops the metadata.
    buffer = io.BytesIO()
    Image.frombytes("RGB", _THUMBNAIL_SIZE, pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return html_pages.encode_data_url(buffer.getvalue(), "jpeg")


def load_thumbnail(crops: Crops, index: int) -> str:
    """Returns the data URL of the crop at `index`, or of a grey placeholder if it is unreadable."""
    try:
        return encode_thumbnail(loading.open_image(crops, index))
    except InputError:
        return encode_thumbnail(Image.new("RGB", _THUMBNAIL_SIZE, "lightgrey"))
