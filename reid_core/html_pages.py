"""Self-contained HTML pages, which load no external resources."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from reid_core.text import format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIME_SUBTYPES = {"svg": "svg+xml", "png": "png"}
# A line of `base.html`, in every release.
_SIGNATURE = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_SIGNATURE_SEARCH_BYTES = 1024


def render_page(package: str, template: str, **values: object) -> bytes:
    """Renders a Jinja template with autoescaping, so that user-supplied names stay text.

    Args:
        package: The package whose `templates/` directory contains the template.
        template: Its file name. It may extend `base.html`.
        **values: The template's variables.

    Returns:
        The page, encoded as UTF-8.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, "reid_core")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda fraction: f"{100 * fraction:.1f}"
    environment.filters["counted"] = format_count
    defaults: dict[str, object] = {"tables": {}, "figures": {}, "sheets": {}}
    return environment.get_template(template).render(defaults | values).encode(errors="replace")


def is_generated_page(path: Path) -> bool:
    """Returns whether `path` is a page that this package rendered."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(_SIGNATURE_SEARCH_BYTES)


def encode_data_url(content: bytes, subtype: str) -> str:
    """Returns a data URL for the image `content`, of MIME type `image/<subtype>`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def encode_figure(figure: "Figure", image_format: str = "svg") -> str:
    """Returns a matplotlib figure as a data URL. `image_format` is `svg` or `png`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=130, metadata={"Date": None, "Creator": None})
    return encode_data_url(buffer.getvalue(), _MIME_SUBTYPES[image_format])
