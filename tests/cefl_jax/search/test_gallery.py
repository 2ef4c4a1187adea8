import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cefl_jax import Gallery, InputError
from cefl_jax.retrieval import index
from cefl_jax.search.gallery import remove_images


@pytest.fixture
def crops(market, tmp_path):
    for number, path in enumerate(sorted((market / "query").iterdir())[:16]):
        directory = tmp_path / "crops" / ("north", "Cafe\u0301")[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(directory / f"{number}.png")
    return tmp_path / "crops"


@pytest.fixture
def gallery(crops, embedder, tmp_path):
    gallery = Gallery(tmp_path / "site.index", embedder)
    gallery.add(crops)
    return gallery


def search_paths(gallery, query, k=3):
    (hits,) = gallery.search(query, k).values()
    return [Path(hit.name) for hit in hits]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_changed_image_is_excluded_until_reindexed(gallery, crops, tmp_path, capsys, has_checksums):
    if not has_checksums:
        stored = index.Index(gallery.path)
        gallery.path.unlink()
        index.add(
            gallery.path,
            stored.features,
            stored.names,
            stored.cameras,
            fingerprint=stored.fingerprint,
        )
    image = crops / "north/0.png"
    query = shutil.copy(image, tmp_path / "query.png")
    Image.open(query).save(image, compress_level=0)  # Different bytes, same pixels.
    first, *rest = search_paths(gallery, query, 4)
    assert first == image
    shutil.copy(crops / "north/14.png", image)
    assert search_paths(gallery, query) == rest and "0.png has changed" in capsys.readouterr().err
    gallery.add(crops)
    assert len(gallery) == 16 and image in search_paths(gallery, image, 2)


def test_moved_directory_replaces_its_old_entries(gallery, crops, tmp_path, capsys):
    moved = crops.rename(tmp_path / "moved")
    query = moved / "north/0.png"
    assert search_paths(gallery, query)[0] == crops / "north/0.png"
    assert "Missing" in capsys.readouterr().err
    assert gallery.add(moved).moved == len(gallery) == 16
    gallery.remove(query)
    assert "0.png" not in [path.name for path in search_paths(gallery, query, 16)]


def test_remove_also_drops_entries_of_deleted_copies(gallery, crops, tmp_path):
    copy = shutil.copytree(crops, tmp_path / "copy")
    gallery.add(copy)
    assert gallery.remove(copy / "north/2.png") == 1
    shutil.rmtree(crops)
    assert gallery.remove(copy / "north/0.png") == 2


def test_symlinks_and_unicode_variants_resolve_to_the_same_entries(gallery, crops):
    (crops / "latest").symlink_to("north")
    assert gallery.add(crops / "latest").cameras == {"north"} and len(gallery) == 16
    assert gallery.remove([crops / "latest/0.png", crops / "Caf\u00e9"]) == 9


def test_search_sees_a_removal_by_another_process(gallery, crops):
    image = crops / "north/0.png"
    assert search_paths(gallery, image)[0] == image
    remove_images(gallery.path, image)
    assert image not in search_paths(gallery, image)


def test_remove_rejects_an_empty_path(gallery, crops, monkeypatch):
    monkeypatch.chdir(crops)
    with pytest.raises(InputError, match="empty"):
        gallery.remove("")
    assert len(gallery) == 16


def test_search_accepts_rgb_arrays_and_an_array_of_paths(gallery, crops):
    path = crops / "north/0.png"
    image = Image.open(path)
    pixels = np.asarray(image)
    (expected,) = gallery.search(path).values()
    assert gallery.search(pixels) == gallery.search([pixels]) == {"array 0": expected}
    assert list(gallery.search(np.stack([pixels, pixels]))) == ["array 0", "array 1"]
    frame = np.zeros((300, 400, 3), np.uint8)
    height, width, _ = pixels.shape
    frame[:height, :width] = pixels
    gallery = Gallery(gallery.path, gallery.embedder, lambda _: [[0, 0, width, height, 1]])
    assert gallery.search(frame) == {f"array 0#xywh=0,0,{width},{height}": expected}
    for query in pixels / 255, pixels[..., 0], [pixels, path], image, path.read_bytes():
        with pytest.raises(InputError, match="must be all paths, or all uint8 RGB arrays"):
            gallery.search(query)
    assert search_paths(gallery, np.array([str(path)]))[0] == path
