"""Linking by appearance, under constraints."""

import dataclasses

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

from benchmarks.video.generated_sites import SiteSettings, generate_embeddings
from cefl_jax.linking import (
    ClockPriors,
    CropEmbeddings,
    LinkConstraints,
    LinkerConfig,
    LinkWeights,
    TrackTable,
    groups,
    link_tracks,
    neighbours,
)
from cefl_jax.linking.appearance import TrackAppearance
from cefl_jax.linking.linker import compute_log_odds
from cefl_jax.linking.tracks import find_intersecting_intervals
from cefl_jax.retrieval.features import normalise
from reid_core.errors import InputError


def make_table(rng, people, cameras, track_noise=0.3, **columns):
    people = np.asarray(people)
    cameras = np.asarray(cameras)
    settings = SiteSettings(track_noise=track_noise, crops_per_track=6)
    crops = generate_embeddings(people, cameras, settings, rng)
    return TrackTable(tuple(map(str, range(cameras.max() + 1))), cameras, crops, **columns)


@pytest.mark.parametrize(
    "person_count, tracks_per_person, camera_count",
    [(1, 1, 1), (1, 5, 1), (2, 1, 1), (2, 4, 1), (100, 1, 1), (12, 4, 2), (5, 60, 2), (1, 150, 1)],
)
def test_person_count_is_recovered(rng, person_count, tracks_per_person, camera_count):
    people = np.arange(person_count).repeat(tracks_per_person)
    table = make_table(rng, people, np.arange(len(people)) % camera_count)
    assert adjusted_rand_score(people, link_tracks(table).identities) == 1


def test_recurring_crowd_is_linked_by_weak_appearance(rng):
    people = np.arange(60).repeat(6)
    table = make_table(rng, people, np.arange(360) % 6, track_noise=0.9)
    assert adjusted_rand_score(people, link_tracks(table).identities) > 0.9


def test_reranked_neighbours_give_the_identities_of_an_exact_search(rng, monkeypatch):
    people = np.arange(30).repeat(3)
    table = make_table(rng, people, np.arange(90) % 3, track_noise=0.5)
    monkeypatch.setattr(groups, "_MAX_EXACT_TRACKS", 0)
    assert adjusted_rand_score(people, link_tracks(table).identities) == 1


def test_empty_table_gives_empty_result():
    no_indices = np.empty(0, int)
    result = link_tracks(TrackTable((), no_indices, CropEmbeddings(no_indices, np.empty((0, 8)))))
    assert result.identities.shape == (0,) and result.links.pairs.shape == (0, 2)


@pytest.mark.parametrize("other_count", [0, 10])
def test_static_false_positive_is_one_identity(rng, other_count):
    people = np.r_[[0] * 200, np.arange(other_count) + 1]
    table = make_table(rng, people, np.zeros_like(people))
    embeddings = table.crops.embeddings
    lighting = rng.normal(0, 0.002, (200, embeddings.shape[1])).repeat(6, axis=0)
    embeddings[:1200] = normalise(embeddings[0] + lighting + rng.normal(0, 0.001, lighting.shape))
    assert adjusted_rand_score(people, link_tracks(table).identities) == 1


def test_strong_camera_bias_does_not_split_people(rng):
    people = np.tile(np.arange(20), 2)
    table = make_table(rng, people, np.arange(40) // 20)
    embeddings = table.crops.embeddings
    embeddings[120:] = normalise(embeddings[120:] + rng.normal(0, 0.12, embeddings.shape[1]))
    assert adjusted_rand_score(people, link_tracks(table).identities) == 1


def test_unrelated_cameras_do_not_change_a_small_cameras_identities(rng):
    people = np.r_[np.arange(6).repeat(2), np.arange(6, 106).repeat(2)]
    table = make_table(rng, people, np.r_[[0] * 12, np.arange(200) % 2 + 1])
    embeddings = table.crops.embeddings
    embeddings[:72] = normalise(embeddings[:72] + rng.normal(0, 0.2, embeddings.shape[1]))
    crops = CropEmbeddings(*(column[:72] for column in table.crops))
    expected = link_tracks(TrackTable(("0",), table.cameras[:12], crops)).identities
    assert len(set(expected)) == 6
    np.testing.assert_array_equal(link_tracks(table).identities[:12], expected)


def test_greyscale_tracks_are_linked_in_the_greyscale_space(rng):
    people = np.tile(np.arange(10), 4)
    table = make_table(rng, people, np.zeros_like(people))
    greyscale_crops = make_table(rng, people, np.zeros_like(people)).crops
    colour_crops = CropEmbeddings(*(column[:120] for column in table.crops))
    table = dataclasses.replace(table, crops=colour_crops, greyscale_crops=greyscale_crops)
    assert adjusted_rand_score(people, link_tracks(table).identities) == 1


def test_people_who_differ_only_in_colour_stay_apart(rng):
    people = np.tile(np.arange(10), 3)
    table = make_table(rng, people, np.zeros_like(people))
    greyscale_crops = make_table(rng, np.maximum(people, 1), np.zeros_like(people)).crops
    colour_crops = CropEmbeddings(*(column[:120] for column in table.crops))
    table = dataclasses.replace(table, crops=colour_crops, greyscale_crops=greyscale_crops)
    assert adjusted_rand_score(people[:20], link_tracks(table).identities[:20]) == 1


def test_no_chain_of_merges_joins_tracks_that_share_a_frame(rng):
    cameras = np.arange(60) % 2
    starts = rng.integers(0, 300, 60)
    frames = np.c_[starts, starts + rng.integers(0, 30, 60)].astype(float)
    frames[:5] = np.nan
    expected = (frames[:, :1] <= frames[:, 1]) & (frames[:, 1:] >= frames[:, 0])
    expected &= (cameras[:, None] == cameras) & ~np.eye(60, dtype=bool)
    table = make_table(rng, rng.integers(0, 3, 60), cameras, frames=frames)
    assert sorted(table.find_cooccurring_pairs().tolist()) == np.argwhere(expected).tolist()
    identities = link_tracks(table).identities
    assert not (expected & (identities[:, None] == identities)).any() and identities.max() < 20


def test_constraints_override_appearance_and_cooccurrence(rng):
    people = np.arange(8).repeat(3)
    frames = np.arange(24.0).repeat(2).reshape(-1, 2)
    frames[3] = frames[0]
    table = make_table(rng, people, np.zeros_like(people), frames=frames)
    result = link_tracks(table, constraints=LinkConstraints([[0, 3]], [[6, 7]]))
    assert result.identities[0] == result.identities[3]
    assert result.identities[6] != result.identities[7]
    assert result.identities[8] in result.identities[6:8]
    assert not np.isin(result.runners_up.pairs, [6, 7, 8]).all(1).any()
    assert adjusted_rand_score(people[9:], result.identities[9:]) == 1


def test_links_span_the_identities_and_runners_up_join_different_ones(rng):
    people = np.arange(60).repeat(3)
    config = LinkerConfig(runner_up_count=1)
    identities, links, runners_up, _ = link_tracks(
        make_table(rng, people, np.arange(180) % 3, track_noise=0.9), config
    )
    graph = csr_array((links.probabilities, tuple(links.pairs.T)), (180, 180))
    np.testing.assert_array_equal(connected_components(graph)[1], identities)
    assert len(links.pairs) == 180 - len(set(identities))
    assert links.probabilities.min() > config.min_probability >= runners_up.probabilities.max()
    assert np.not_equal(*identities[runners_up.pairs.T]).all()
    assert len(runners_up.pairs) <= len(set(identities))
    assert (np.diff(links.probabilities) <= 0).all()


def test_each_weight_has_one_feature_of_its_name(rng):
    def score_pairs(candidates):
        names.update(candidates.features)
        return compute_log_odds(LinkWeights(), candidates)

    names = set()
    link_tracks(make_table(rng, [0, 0, 1], [0, 1, 1]), score_pairs=score_pairs)
    assert names == set(vars(LinkWeights()))


def test_invalid_input_names_the_parameter(rng):
    table = make_table(rng, [0, 0, 1], [0, 1, 1])
    nan_crops = table.crops._replace(embeddings=table.crops.embeddings * np.nan)
    for message, call in {
        "must_link joins": lambda: link_tracks(
            table, constraints=LinkConstraints([[0, 1], [1, 2]], [[0, 2]])
        ),
        "cannot_link must be": lambda: link_tracks(
            table, constraints=LinkConstraints([], [[0, 3]])
        ),
        "gate=1": lambda: link_tracks(table, clocks=ClockPriors({"gate": 1})),
        "seconds must have shape": lambda: dataclasses.replace(table, seconds=np.zeros((2, 2))),
        "crops must be finite": lambda: dataclasses.replace(table, crops=nan_crops),
        "3 has none": lambda: dataclasses.replace(table, cameras=np.zeros(4, int)),
        "min_probability": lambda: LinkerConfig(min_probability=1),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_intersecting_intervals_equal_brute_force(rng):
    first, second = (np.sort(rng.integers(0, 20, (count, 2)), axis=1) for count in (30, 40))
    expected = np.argwhere((first[:, :1] <= second[:, 1]) & (first[:, 1:] >= second[:, 0]))
    assert sorted(find_intersecting_intervals(first, second).tolist()) == expected.tolist()


@pytest.mark.parametrize("gallery_size", [3, 100, 1001])
def test_nearest_neighbours_equal_brute_force(rng, monkeypatch, gallery_size):
    monkeypatch.setattr(neighbours, "_MAX_SIMILARITIES", 7000)
    queries = rng.normal(size=(50, 8)).astype(np.float32)
    gallery = rng.normal(size=(gallery_size, 8)).astype(np.float32)
    expected = np.sort(np.argsort(-queries @ gallery.T)[:, :5])
    np.testing.assert_array_equal(np.sort(neighbours.find_nearest(queries, gallery, 5)), expected)


@pytest.mark.parametrize("max_exact_groups", [0, 1000])
def test_merged_groups_have_the_distances_of_their_centroids(rng, monkeypatch, max_exact_groups):
    monkeypatch.setattr(groups, "_MAX_EXACT_GROUPS", max_exact_groups)
    embeddings = normalise(rng.normal(size=(230, 16))).astype(np.float32)
    partition = groups.TrackGroups(TrackAppearance(embeddings, np.ones(230), np.ones(230)))
    for merge_count in 1, 38, 1:
        changed = partition.merge(*rng.choice(partition.get_indices(), (2, merge_count), False))
        centroids = normalise(np.eye(230)[partition.labels].T @ embeddings)
        distances = 1 - centroids @ centroids.T + 9 * np.eye(230)
        listed = partition.neighbours[changed]
        assert np.isin(listed, [*partition.labels, groups.NO_NEIGHBOUR]).all()
        expected = distances[changed[:, None], listed]
        actual = partition.distances[changed]
        np.testing.assert_allclose(actual[listed >= 0], expected[listed >= 0], atol=1e-5)
        if max_exact_groups:
            np.testing.assert_allclose(actual, np.sort(distances[changed])[:, :20], atol=1e-5)
