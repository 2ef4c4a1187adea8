import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from cefl_jax import Gallery, InputError
from cefl_jax.cli import main
from cefl_jax.retrieval import index
from cefl_jax.retrieval.features import normalise
from cefl_jax.search.query_detection import classify_query_image


@pytest.fixture
def gallery(result_directory, embedder, tmp_path):
    gallery = Gallery(tmp_path / "site.index", embedder, lambda rgb: BOXES)
    gallery.add(result_directory.path)
    return gallery


BOXES = np.array([[300, 100, 64, 128, 0.9], [-5, 20, 69, 128, 0.8], [700, 0, 9, 9, 0.9]])


@pytest.fixture
def frame(result_directory, tmp_path):
    """Two indexed people, in the first two `BOXES`."""
    image = Image.new("RGB", (640, 360))
    image.paste(Image.open(result_directory.get_crop_path("gate", 1, 31)), (300, 100))
    image.paste(Image.open(result_directory.get_crop_path("=hall", 1, 899)), (0, 20))
    image.save(tmp_path / "frame.png")
    return tmp_path / "frame.png"


@pytest.mark.parametrize("rerank", [False, True])
def test_search_returns_the_best_item_of_each_track(tmp_path, rng, rerank):
    track_ids = np.concatenate([np.zeros(300, int), rng.integers(-1, 12, 100)])
    features = normalise(rng.normal(size=(13, 8))[track_ids] + rng.normal(0, 0.2, (400, 8)))
    columns = {"appearance": track_ids, "track": track_ids.astype(str)}
    stored = index.add(
        tmp_path / "i", features, map(str, range(400)), fingerprint="m", columns=columns
    )
    k = 100 if rerank else 7
    query = features[0]
    (hits,) = stored.search([query], k, fingerprint="m", rerank=rerank, skip=lambda row: row == 0)
    best_by_track = {}
    for row in np.argsort(-features @ query)[1:]:
        best_by_track.setdefault(track_ids[row] if track_ids[row] >= 0 else -1 - row, str(row))
    names = [hit.name for hit in hits]
    expected = list(best_by_track.values())[:k]
    assert sorted(names) == sorted(expected) if rerank else names == expected
    assert [hit.track for hit in hits] == [str(track_ids[int(name)]) for name in names]


def test_every_output_format_includes_track_and_time(
    gallery, result_directory, model_directory, capsys
):
    query = result_directory.get_crop_path("=hall", 1, 899)
    page = result_directory.path.parent / "page.html"

    def search(*options):
        arguments = query, "--model", model_directory, "--index", gallery.path, *options
        main(["search", *map(str, arguments)])
        return capsys.readouterr().out

    hits = json.loads(search("--format", "json", "--html", page))[0]["hits"]
    rows = list(csv.DictReader(io.StringIO(search("--format", "csv"))))
    table = search().splitlines()[2:]
    expected = {
        "track": "1",
        "frame": 899,
        "seconds": 89.9,
        "start_seconds": 70.0,
        "end_seconds": 90.25,
    }
    assert len(hits) == len(rows) == len(table) == 4
    assert hits[0].items() >= {**expected, "camera": "=hall", "box": [-1, 4, 20.5, 60]}.items()
    assert rows[0].items() >= {name: str(x) for name, x in {**expected, "w": 20.5}.items()}.items()
    assert table[0].endswith("1:10 to 1:30  3")
    assert "Closest: person 3, =hall, 1:10 to 1:30" in page.read_text()


def test_same_track_name_in_another_directory_is_a_separate_hit(
    gallery, result_directory, make_result_directory, tmp_path
):
    query = result_directory.get_crop_path("gate", 1, 31)
    gallery.add(make_result_directory(tmp_path / "tuesday").path)
    before = gallery.search(query, 20)
    assert len(before[str(query)]) == 8
    gallery.add(query, "*")  # With this pattern, the file has no track.
    assert gallery.search(query, 20) == before


def test_each_person_in_a_whole_frame_is_a_query(gallery, frame, capsys):
    top_hits = {name: hits[0] for name, hits in gallery.search(frame).items()}
    assert list(top_hits) == [f"{frame}#xywh=0,20,64,128", f"{frame}#xywh=300,100,64,128"]
    assert [(x.frame, round(x.similarity, 4)) for x in top_hits.values()] == [(899, 1), (31, 1)]
    assert "a whole frame, with 2 people" in capsys.readouterr().err
    assert list(gallery.search(frame, pictures="crops")) == [str(frame)]
    with pytest.raises(InputError, match="2 of the strangers are in the index"):
        gallery.threshold(0.5, frame, pictures="crops")


def test_ambiguous_or_empty_query_image_raises(gallery, frame, embedder):
    Image.open(frame).crop((0, 0, 400, 400)).save(frame)
    with pytest.raises(InputError, match="--pictures crops or --pictures frames"):
        gallery.search(frame)
    assert len(gallery.search(frame, pictures="frames")) == 2
    with pytest.raises(InputError, match="No person was detected"):
        Gallery(gallery.path, embedder, lambda rgb: []).search(frame, pictures="frames")


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("crops", [(64, 128), (256, 256), (120, 90), (310, 470), (420, 1050), (384, 768)]),
        ("frames", [(320, 240), (352, 288), (768, 576), (3840, 2160)]),
        ("auto", [(512, 512), (720, 1280), (3024, 4032), (1170, 2532)]),
    ],
)
def test_query_images_are_classified_by_size(kind, sizes):
    assert {classify_query_image(*size) for size in sizes} == {kind}
