import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from cefl_jax.retrieval import index, index_file
from cefl_jax.retrieval.index import Index
from reid_core.errors import InputError

AXES = np.eye(32, dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "people.index"
    index.add(path, 2 * AXES[:3], ["a", "b", "c"], ["gate", None, "hall"], fingerprint="m")
    return path


def build_index(tmp_path, crops, rows=slice(None)):
    names = np.arange(len(crops.ids))[rows]
    arrays = crops.features[rows], names, crops.cameras[rows]
    return index.add(tmp_path / "site.index", *arrays, fingerprint="m")


def get_hit_indices(results):
    return np.array([[int(hit.name) for hit in hits] for hits in results])


def test_search_equals_brute_force(tmp_path, generate_crops):
    crops = generate_crops()
    queries = generate_crops(seed=1).features[:9]
    results = build_index(tmp_path, crops).search(
        3 * queries, 5, fingerprint="m", cameras=["0", "2"]
    )
    cosines = np.where(crops.cameras == 1, -1, queries @ crops.features.T)
    np.testing.assert_array_equal(get_hit_indices(results), np.argsort(-cosines)[:, :5])
    similarities = [[hit.similarity for hit in hits] for hits in results]
    np.testing.assert_allclose(similarities, -np.sort(-cosines)[:, :5], atol=1e-5)


@pytest.mark.parametrize("rerank", [False, True])
def test_fewer_items_than_k(path, rerank):
    options = {"fingerprint": "m", "rerank": rerank}
    results = Index(path).search(AXES[2:3], cameras="hall", **options)
    assert results == [[index.Hit("c", "hall", 1, None)]]
    assert index.remove(path, ["a", "b", "c"]).search(AXES[:1], **options) == [[]]


def test_reranking_improves_recall_and_is_independent_of_the_batch(tmp_path, generate_crops):
    crops = generate_crops(noise=0.9)
    gallery = build_index(tmp_path, crops, slice(60, None))
    queries = crops.features[:60]
    plain, reranked = (
        get_hit_indices(gallery.search(queries, fingerprint="m", rerank=rerank))
        for rerank in (False, True)
    )
    is_correct = crops.ids == crops.ids[:60, None]
    assert (
        np.take_along_axis(is_correct, reranked, 1).sum()
        > np.take_along_axis(is_correct, plain, 1).sum()
    )
    baseline = gallery.search(queries[:1], fingerprint="m", rerank=True)
    np.testing.assert_array_equal(get_hit_indices(baseline), reranked[:1])


def test_adding_an_existing_name_replaces_it(path):
    opened = Index(path)
    updated = index.add(path, AXES[3:6], ["a", "é \n\udcff", "a"], fingerprint="m")
    assert (updated.names, updated.cameras) == (
        ["b", "c", "é \n\udcff", "a"],
        [None, "hall", None, None],
    )
    np.testing.assert_array_equal(updated.features, AXES[[1, 2, 4, 5]])
    np.testing.assert_array_equal(opened.features, AXES[:3])


def test_removed_items_leave_no_bytes_on_disk(path, generate_crops):
    secret = index.add(path, generate_crops().features[:1], ["secret"], ["attic"], fingerprint="m")
    traces = secret.features[-1].tobytes(), b"secret", b"attic"
    assert all(trace in path.read_bytes() for trace in traces)
    path.with_name(f".{path.name}.partial").write_bytes(path.read_bytes())  # as a crash leaves it
    assert index.remove(path, ["secret"]).names == ["a", "b", "c"]
    assert not any(t in file.read_bytes() for file in path.parent.iterdir() for t in traces)


def test_failed_write_keeps_the_old_index(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        index.remove(path, ["a"])
    assert Index(path).names == ["a", "b", "c"]
    assert not list(path.parent.glob("*.partial"))


def test_rewrite_keeps_the_permissions(path):
    path.chmod(0o600)
    assert index.remove(path, ["a"]).path.stat().st_mode & 0o777 == 0o600


def test_concurrent_writers_lose_no_items(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: index.add(path, AXES[:1], [str(n)], fingerprint="m"), range(8)))
    assert len(Index(path)) == 3 + 8


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda p: Index(p).search(AXES, fingerprint="other"), "built with the model m"),
        (lambda p: Index(p).search(AXES, fingerprint="m", cameras=["roof"]), "no camera 'roof'"),
        (lambda p: index.add(p, AXES[:1], ["d"], fingerprint="other"), "built with the model m"),
        (lambda p: index.add(p, AXES[:1, :5], ["d"], fingerprint="m"), "32 dimensions, got 5"),
        (lambda p: index.add(p, AXES[:2], ["d"], fingerprint="m"), "2 features, 1 names"),
        (lambda p: index.add(p, 0 * AXES[:1], ["d"], fingerprint="m"), "all zeros"),
        (lambda p: index.add(p.parent, AXES[:1], ["d"], fingerprint="m"), "not an index"),
        (lambda p: index.remove(p, ["a", "typo"]), "typo"),
        (lambda p: index.remove(p / "missing", ["a"]), "no such file"),
        (lambda p: Index(p).threshold(0.01), "at least 99 images"),
        (lambda p: Index(p).threshold(0.2), "Pass --strangers"),
        (lambda p: Index(p).threshold(0.2, AXES), "3 of the strangers are in the index: a, b, c"),
        (lambda p: Index(p).threshold(5), "must be in .0, 1., got 5"),
    ],
)
def test_invalid_calls_raise_and_leave_the_file_unchanged(path, invalid_call, message):
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        invalid_call(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"my notes", "not an index"),
        (lambda data: data.replace(index_file.MAGIC + b"3", index_file.MAGIC + b"4"), "Upgrade"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:30], "damaged"),
        (lambda data: data + b"\0", "damaged"),
    ],
)
def test_invalid_files_are_never_overwritten(path, corrupt, message):
    corrupted = corrupt(path.read_bytes())
    path.write_bytes(corrupted)
    with pytest.raises(InputError, match=message):
        index.add(path, AXES[:1], ["d"], fingerprint="m")
    assert path.read_bytes() == corrupted


def test_extra_columns_stay_aligned_with_items(path):
    boxes = np.arange(8.0).reshape(2, 4)
    index.add(path, AXES[3:5], ["d", "e"], fingerprint="m", columns={"box": boxes, "track": [7, 8]})
    index.add(path, AXES[5:6], ["f"], fingerprint="m")
    columns = index.remove(path, ["a", "b", "d"]).columns
    assert columns["track"].tolist() == [-1, 8, -1]
    np.testing.assert_array_equal(columns["box"], [[np.nan] * 4, boxes[1], [np.nan] * 4])


def test_camera_filter_accepts_any_spelling(path):
    cameras = ["Cafe\u0301", "cam01", "1"]
    updated = index.add(path, AXES[3:6], ["d", "e", "f"], cameras, fingerprint="m")
    (hits,) = updated.search(AXES[:1], fingerprint="m", cameras=["Caf\u00e9", "c1"])
    assert [hit.camera for hit in hits] == ["Cafe\u0301", "cam01", "cam01"]


def test_file_is_not_memory_mapped_on_windows(path, monkeypatch):
    monkeypatch.setattr(index_file, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(index_file, "mmap")
    assert index.remove(path, ["a"]).search(AXES[1:2], 1, fingerprint="m")[0][0].name == "b"


def test_skipped_items_are_replaced_by_the_next_best(tmp_path, generate_crops):
    gallery = build_index(tmp_path, generate_crops())
    queries = generate_crops(seed=1).features[:3]
    full_ranking = get_hit_indices(gallery.search(queries, 480, fingerprint="m"))
    results = get_hit_indices(gallery.search(queries, 5, fingerprint="m", skip=lambda row: row % 7))
    assert results.tolist() == [rows[rows % 7 == 0][:5].tolist() for rows in full_ranking]


@pytest.fixture
def gallery_and_people(generate_crops, tmp_path):
    """An index of 10 identities with 4 crops and 190 with one, and features by identity."""
    crops = generate_crops(people=1400, crops=5, noise=0.4)
    by_person = np.argsort(crops.ids, kind="stable").reshape(1400, 5)
    gallery = build_index(tmp_path, crops, np.append(by_person[:10, :4], by_person[10:200, 0]))
    return gallery, crops.features[by_person]


@pytest.mark.parametrize("options", [{}, {"cameras": ["0"]}, {"rerank": True}])
def test_impostors_match_at_the_target_fpir(gallery_and_people, options):
    gallery, people = gallery_and_people
    threshold = gallery.threshold(0.1, people[200:1000, 0], cameras=options.get("cameras"))

    def compute_match_rate(queries):
        results = gallery.search(queries, fingerprint="m", threshold=threshold, **options)
        return np.mean([any(hit.is_match for hit in hits) for hits in results])

    assert 0.06 < compute_match_rate(people[1000:, 0]) < 0.14
    assert compute_match_rate(people[:10, 4]) >= 0.9


def test_near_duplicate_impostors_count_once(gallery_and_people, rng):
    gallery, people = gallery_and_people

    def generate_frames(rows):
        return np.repeat(people[rows, 0], 30, axis=0) + rng.normal(0, 0.01, (30 * len(rows), 32))

    with pytest.raises(InputError, match=r"count as 12, and a false-match rate of 0\.01 needs 99"):
        gallery.threshold(0.01, generate_frames(range(200, 212)))
    least_similar = 300 + np.argmin((people[300:, 0] @ gallery.features.T).max(1))
    baseline = gallery.threshold(0.1, people[200:300, 0])
    with_duplicates = gallery.threshold(
        0.1, np.vstack([people[200:300, 0], generate_frames([least_similar] * 20)])
    )
    assert with_duplicates.similarity == pytest.approx(baseline.similarity, abs=1e-6)


def test_threshold_is_rejected_for_a_larger_search(gallery_and_people):
    gallery, people = gallery_and_people
    all_cameras, one_camera = (
        gallery.threshold(0.1, people[200:300, 0], cameras=x) for x in (None, ["0"])
    )
    updated = index.add(gallery.path, people[400], list("abcde"), fingerprint="m")
    for searched, threshold, cameras in (gallery, one_camera, ["1"]), (updated, all_cameras, None):
        with pytest.raises(InputError, match="Measure it again"):
            searched.search(people[0], fingerprint="m", threshold=threshold, cameras=cameras)


def test_single_query_search_needs_no_compilation_or_numba(python, tmp_path):
    index.add(tmp_path / "index", np.eye(3), ["a", "b", "c"], fingerprint="mine")
    script = f"""
import sys, jax
from cefl_jax.retrieval.index import Index
jax.config.update("jax_log_compiles", True)
[[hit]] = Index({str(tmp_path / "index")!r}).search([[0, 1, 0]], 1, fingerprint="mine")
print(hit.name, [name for name in ("numba", "scipy.sparse", "flax") if name in sys.modules])
"""
    assert python("-c", script).communicate(timeout=60)[0] == "b []\n"
