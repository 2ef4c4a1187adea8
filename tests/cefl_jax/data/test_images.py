import io
import runpy
import shutil
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image

from cefl_jax import InputError
from cefl_jax.data import loading
from cefl_jax.data.discovery.crop_sources import find_crops
from reid_core import images


@pytest.fixture
def image(rng):
    """Grey, in RGB, so that every mode can represent it exactly."""
    return Image.fromarray(rng.integers(256, size=(40, 20), dtype=np.uint8)).convert("RGB")


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "BMP"), ("LA", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "WEBP")],
)
def test_every_mode_decodes_to_the_same_rgb_pixels(image, mode, image_format):
    content = encode_image(image.convert(mode), image_format, lossless=True)
    np.testing.assert_array_equal(images.decode_image(content), image)


def test_palette_with_transparency_is_decoded(image):
    content = encode_image(image.convert("L").convert("P"), "PNG", transparency=b"\x80\xff")
    np.testing.assert_array_equal(images.decode_image(content), image)


@pytest.mark.parametrize(("dtype", "image_format"), [("<u2", "PNG"), (">u2", "TIFF")])
def test_16_bit_images_are_scaled_not_clipped(image, dtype, image_format):
    pixels_16_bit = Image.fromarray((np.asarray(image)[..., 0].astype(int) * 257).astype(dtype))
    np.testing.assert_array_equal(
        images.decode_image(encode_image(pixels_16_bit, image_format)), image
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "channels"), [(".png", 1), (".png", 3), (".png", 4), (".tif", 3), (".ppm", 3)]
)
def test_bit_depth_is_inferred_in_16_bit_files(rng, bits, suffix, channels):
    pixels = rng.integers(256, size=(40, 20, channels))
    pixels_16_bit = np.round(pixels * (2**bits - 1) / 255).astype(np.uint16)
    content = cv2.imencode(suffix, pixels_16_bit)[1].tobytes()  # Pillow cannot write 16-bit colour.
    expected = pixels[..., [0, 0, 0] if channels == 1 else [2, 1, 0]]
    np.testing.assert_array_equal(images.decode_image(content), expected)


def test_unsupported_and_non_image_files_are_reported(image, tmp_path, capsys):
    for name in "a.ppm", "b.jp2", "c.jpe":
        image.save(tmp_path / name)
    for name in "d.HEIC", "e.xyz":
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    validated = loading.validate_images(find_crops(tmp_path))
    assert (len(validated.crops), validated.skipped) == (3, [str(tmp_path / "d.HEIC")])
    assert "without an image suffix: 1 .xyz" in capsys.readouterr().err


def test_import_does_not_change_warning_filters():
    with warnings.catch_warnings():
        before = list(warnings.filters)
        runpy.run_path(images.__file__)
        assert warnings.filters == before


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied(image, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(image.rotate(90, expand=True), image_format, exif=exif)
    np.testing.assert_array_equal(images.decode_image(content), image)


def test_oversized_images_and_eps_are_rejected(image):
    with pytest.raises(InputError, match="exceeds 50,000,000 pixels"):
        images.decode_image(encode_image(Image.new("1", (8000, 8000)), "PNG"))
    with pytest.raises(InputError, match="not an image"):
        images.decode_image(encode_image(image, "EPS"))


def test_system_files_are_ignored_and_unusual_names_are_read(image, tmp_path):
    valid_names = ["a.jpg.jpg", "b.JPG", "c d é.jpeg", "e.png", "f.webp", "g.bmp", "h.tiff"]
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "loop").symlink_to(tmp_path)
    for name in valid_names:
        image.save(tmp_path / name)
    for name in "Thumbs.db", ".DS_Store", "._a.jpg", "__MACOSX/b.jpg", "notes.txt":
        (tmp_path / name).write_bytes(b"junk")
    validated = loading.validate_images(find_crops(tmp_path))
    assert validated.crops.paths.tolist() == [str(tmp_path / name) for name in valid_names]
    assert validated.skipped == []


def test_corrupt_images_are_logged_once_and_skipped(image, tmp_path, capsys):
    content = encode_image(image, "JPEG")
    for name, data in ("a.jpg", content), ("cut.jpg", content[:-200]), ("empty.jpg", b""):
        (tmp_path / name).write_bytes(data)
    validated = loading.validate_images(find_crops(tmp_path))
    assert validated.skipped == [str(tmp_path / "cut.jpg"), str(tmp_path / "empty.jpg")]
    assert len(validated.crops) == 1
    messages = capsys.readouterr().err
    assert messages.count("cut.jpg") == messages.count("empty.jpg: an empty file") == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_header_byte_decodes_or_raises_input_error(image, rng):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x010F: "maker"})
    content = encode_image(image, "JPEG", exif=exif)
    rejected_count = 0
    for offset in range(2, 200):
        try:
            damaged = content[:offset] + rng.bytes(1) + content[offset + 1 :]
            assert images.decode_image(damaged).mode == "RGB"
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 198


def test_digest_depends_on_content_not_on_path(market, image, tmp_path):
    copy = shutil.copytree(market / "query", tmp_path / "moved")
    digest = loading.validate_images(find_crops(market / "query")).digest
    assert loading.validate_images(find_crops(copy)).digest == digest
    image.save(next(copy.iterdir()))
    assert loading.validate_images(find_crops(copy)).digest != digest
