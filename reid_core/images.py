"""Decodes image files of any supported format, depth and orientation to 8-bit RGB."""

import io
import re

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from reid_core.errors import InputError

MAX_PIXELS = 50_000_000  # Per image. Limits the memory that one file can allocate.
# An allow-list, because Pillow runs external programs for some other formats.
_SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "AVIF": ".avif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "QOI": ".qoi",
}
_UNSUPPORTED_SUFFIXES = (
    ".heic .heif .hif .jxl .jxr .tga .pcx .dib .sgi .pam .pfm .psd .exr .hdr .dds .dcm "
    ".raw .dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
)
IMAGE_SUFFIXES = tuple(" ".join([*_SUFFIXES_BY_FORMAT.values(), _UNSUPPORTED_SUFFIXES]).split())
"""Includes unsupported formats, so that such files are reported rather than ignored."""
_BIT_DEPTHS = (8, 10, 12, 14, 16)  # Bits per channel.

Size = tuple[int, int]
"""Height and width, in pixels."""


def decode_image(content: bytes) -> Image.Image:
    """Decodes an image file.

    Args:
        content: The file's bytes.

    Returns:
        An 8-bit RGB image, with its EXIF orientation applied.

    Raises:
        InputError: If the file is damaged, too large or in an unsupported format.
    """
    try:
        file = _open_image(content)
        low_bytes = _decode_low_bytes(content) if _is_16_bit_colour(file) else None
        image: Image.Image = file
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError as error:
        reason = "not an image in a supported format, such as JPEG or PNG"
        raise InputError(reason if content else "an empty file") from error
    except Exception as error:  # Each of Pillow's decoders raises its own exception types.
        raise InputError(str(error)) from error
    if image.mode == "F":
        raise InputError("floating-point pixels, whose scale is unknown")
    if low_bytes is not None:
        image = _convert_to_8_bit(np.asarray(image, np.int32)[..., :3] << 8 | low_bytes)
    elif image.mode.startswith("I"):
        image = _convert_to_8_bit(np.asarray(image).clip(0, 65535))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: Image.Image, size: Size) -> np.ndarray:
    """Resizes an RGB `image` bilinearly, and returns uint8 pixels of shape `(*size, 3)`."""
    height, width = size
    # Horizontally first. Pillow would choose the order itself, which changes the rounding.
    for step_size in (width, image.height), (width, height):
        image = image.resize(step_size, Image.Resampling.BILINEAR)
    return np.asarray(image)


def _open_image(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=tuple(_SUFFIXES_BY_FORMAT))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} exceeds {MAX_PIXELS:,} pixels")
    if image.format == "PPM" and image.tile[0][::3] == ("ppm", ("RGB", 65535)):
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    return image


def _convert_to_8_bit(values: np.ndarray) -> Image.Image:
    """Infers the depth from the maximum: cameras store 10 to 14 bits in 16 without metadata."""
    depth = next(bits for bits in _BIT_DEPTHS if int(values.max()) < 2**bits)
    return Image.fromarray((values >> (depth - 8)).astype(np.uint8))


def _get_decoder_arguments(tile: ImageFile._Tile) -> tuple[object, ...]:
    """The first argument is Pillow's raw mode, such as `RGB;16B`."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _is_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    """Pillow decodes only the high bytes of such an image."""
    raw_modes = (str(_get_decoder_arguments(tile)[0]) for tile in image.tile[:1])
    return any(re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", raw_mode) for raw_mode in raw_modes)


def _decode_low_bytes(content: bytes) -> np.ndarray:
    """Decodes 16-bit colour with the opposite byte order."""
    image = _open_image(content)
    raw_mode = str(_get_decoder_arguments(image.tile[0])[0])
    is_grey = raw_mode == "LA;16B"  # Pillow has no other byte order for it, so read it as RGBA.
    swapped_mode = "RGBA" if is_grey else raw_mode[:-1] + ("L" if raw_mode[-1] == "B" else "B")
    image.tile = [
        tile._replace(args=(swapped_mode, *_get_decoder_arguments(tile)[1:])) for tile in image.tile
    ]
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)[..., [1, 1, 1] if is_grey else [0, 1, 2]]
