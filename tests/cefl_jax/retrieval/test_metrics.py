import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from cefl_jax.retrieval.metrics import evaluate
from reid_core.errors import InputError


def generate_problem(seed, queries=300, items=400):
    """Returns integer features, which give many ties, with junk and unmatched queries."""
    rng = np.random.default_rng(seed)
    return [
        part
        for count, people in ((queries, 45), (items, 40))
        for part in (
            rng.integers(0, 4, (count, 3)).astype(np.float32),
            rng.integers(-1, people, count),
            rng.integers(0, 3, count),
        )
    ]


def iter_sorted_hits(query, query_ids, query_cameras, gallery, gallery_ids, gallery_cameras):
    for row, person, camera in zip(cdist(query, gallery), query_ids, query_cameras, strict=True):
        order = np.argsort(row, kind="stable")
        ids = gallery_ids[order]
        cameras = gallery_cameras[order]
        hits = (ids == person)[(ids != -1) & ~((ids == person) & (cameras == camera))]
        if hits.any():
            yield hits


@pytest.mark.parametrize(("seed", "uses_jax"), [(0, False), (1, True)])
def test_metrics_equal_brute_force(seed, uses_jax, monkeypatch):
    if uses_jax:
        monkeypatch.setattr("cefl_jax.retrieval.metrics._MAX_NUMPY_PRODUCTS", 0)
    problem = generate_problem(seed)
    hit_masks = list(iter_sorted_hits(*problem))
    scores = evaluate(*problem)
    precisions = [average_precision_score(hits, -np.arange(len(hits))) for hits in hit_masks]
    penalties = [hits.sum() / (np.flatnonzero(hits)[-1] + 1) for hits in hit_masks]
    assert scores.mean_ap == pytest.approx(np.mean(precisions))
    assert scores.mean_inp == pytest.approx(np.mean(penalties))
    assert scores.cmc[:200] == pytest.approx(
        np.mean([h[:200].cumsum() > 0 for h in hit_masks], axis=0)
    )
    assert scores.skipped == 300 - len(hit_masks) > 0


def test_duplicate_gallery_items_rank_in_gallery_order(rng):
    query = rng.normal(size=(3, 130))
    gallery = np.tile(rng.normal(size=130), (37, 1))
    gallery[:20] = rng.normal(size=(20, 130)) + 9
    scores = evaluate(query, [20, 29, 36], [0] * 3, gallery, range(37), [1] * 37)
    assert scores.mean_ap == pytest.approx((1 + 1 / 10 + 1 / 17) / 3)


def test_metrics_equal_a_hand_computed_example():
    # Junk and same-camera matches are excluded, but not distractor 0, so the ranks are 2 and 3.
    problem = [[0]], [7], [1], [[1], [2], [3], [4], [5]], [-1, 7, 0, 7, 7], [2, 1, 2, 2, 3]
    summary = json.loads(json.dumps(evaluate(*problem).to_dict()))
    assert summary["mean_ap"] == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert (summary["rank1"], summary["rank5"], summary["rank10"]) == (0, 1, 1)
    trapezoid = evaluate(*problem, trapezoid=True)
    assert trapezoid.mean_ap == pytest.approx(((0 + 1 / 2) / 2 + (1 / 2 + 2 / 3) / 2) / 2)
    assert "trapezoid" in trapezoid.protocol


def test_string_and_integer_labels_are_equivalent():
    problem = generate_problem(0)
    text = [part.astype(str) if index in (2, 4, 5) else part for index, part in enumerate(problem)]
    assert evaluate(*text).to_dict() == evaluate(*problem).to_dict()


def test_metrics_are_translation_invariant():
    problem = generate_problem(0)
    shifted = [part + 1e5 if part.ndim == 2 else part for part in problem]
    assert evaluate(*shifted).to_dict() == evaluate(*problem).to_dict()


@pytest.mark.parametrize(
    ("query_cameras", "gallery_cameras", "protocol"),
    [(None, None, "no cameras"), ([1], None, "no cameras"), (["a"], ["a", "a"], "one camera")],
)
def test_without_cameras_every_match_counts(query_cameras, gallery_cameras, protocol):
    scores = evaluate([[0]], [1], query_cameras, [[1], [2]], [2, 1], gallery_cameras)
    assert scores.mean_ap == 0.5
    assert scores.protocol.startswith(protocol)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: [9]}, "none of the query ids"),
        ({2: [1]}, "own camera"),
        ({0: [[np.nan]]}, "query features contain NaN"),
        ({3: [[1, 1], [2, 2]]}, "1 dimensions, got 2"),
        ({4: [1]}, "2 gallery ids"),
        ({5: [1, 2, 3]}, "2 gallery cameras"),
        ({4: [1, np.nan]}, "gallery ids are missing"),
        ({5: [None, 1]}, "gallery cameras are missing"),
        ({4: [-1, -1]}, "no images"),
    ],
)
def test_invalid_input_is_rejected(change, message):
    valid_arguments = [[0]], [1], [0], [[1], [2]], [2, 1], [0, 1]
    with pytest.raises(InputError, match=message):
        evaluate(*(change.get(index, part) for index, part in enumerate(valid_arguments)))


@pytest.mark.parametrize("cameras", [None, ["gate"] * 200])
def test_image_never_matches_itself(rng, cameras):
    noise = rng.normal(size=(200, 16))
    ids = np.arange(200) // 2
    distances = np.linalg.norm(noise[:, None] - noise, axis=2) + 1e9 * np.eye(200)
    ranks = (distances <= distances[np.arange(200), np.arange(200) ^ 1, None]).sum(1)
    scores = evaluate(noise, ids, cameras, noise, ids, cameras)
    assert scores.mean_ap == pytest.approx(np.mean(1 / ranks))


def test_camera_spellings_and_one_unknown_camera_keep_the_standard_protocol(generate_crops):
    features, ids, cameras = generate_crops(noise=1.5, camera_bias=1)
    gallery = features[80:], ids[80:]
    expected = evaluate(features[1:80], ids[1:80], cameras[1:80], *gallery, cameras[80:])
    query_cameras = ["", *(f"c{x}" for x in cameras[1:80])]
    gallery_cameras = [f"Cam0{x}" for x in cameras[80:]]
    actual = evaluate(features[:80], ids[:80], query_cameras, *gallery, gallery_cameras)
    assert (actual.mean_ap, actual.skipped) == (expected.mean_ap, expected.skipped + 1)
    assert actual.protocol.startswith("standard") and "without a camera (1)" in actual.protocol
