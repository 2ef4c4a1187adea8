import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

from cefl_jax.retrieval.clustering import cluster
from cefl_jax.retrieval.dbscan import run_dbscan
from cefl_jax.retrieval.features import centre_by_camera
from reid_core.errors import InputError


def compute_ari(ids, labels):
    return adjusted_rand_score(ids, np.where(labels < 0, -1 - np.arange(len(labels)), labels))


@pytest.mark.parametrize("min_samples", [2, 5])
def test_dbscan_matches_scikit_learn_with_borders_at_their_nearest_core(min_samples):
    points = np.random.default_rng(0).random((300, 2))
    distances = cdist(points, points)
    edges = coo_array((distances.ravel(), np.indices(distances.shape).reshape(2, -1)))
    labels = run_dbscan(edges, 0.06, min_samples)
    reference = DBSCAN(0.06, min_samples=min_samples, metric="precomputed").fit(distances)
    cores = reference.core_sample_indices_
    nearest_core = cores[distances[:, cores].argmin(axis=1)]
    expected = np.where(reference.labels_ < 0, -1, reference.labels_[nearest_core])
    np.testing.assert_array_equal(labels < 0, expected < 0)
    assert adjusted_rand_score(expected, labels) == 1


@pytest.mark.parametrize(
    ("people", "crops", "cameras"), [(100, 4, 2), (40, 10, 2), (25, 18, 6), (40, 10, 1), (5, 6, 3)]
)
def test_identities_are_recovered_for_any_crop_count(generate_crops, people, crops, cameras):
    features, ids, camera_ids = generate_crops(people, crops, cameras, camera_bias=1.0)
    result = cluster(centre_by_camera(features, camera_ids), camera_ids)
    assert compute_ari(ids, result.labels) > 0.9
    assert set(result.labels) - {-1} == set(range(result.count))


def test_explicit_radius_is_used(generate_crops):
    features, ids, cameras = generate_crops(25, 18, 6, noise=0.8)
    default_eps = cluster(features, cameras, 0.5)
    small_eps = cluster(features, cameras, 0.05)
    assert default_eps.radius == 0.5
    assert compute_ari(ids, default_eps.labels) > 0.9 > compute_ari(ids, small_eps.labels)


def test_single_camera_equals_no_cameras(generate_crops):
    features = generate_crops(noise=1.0).features
    single_camera = cluster(features, np.zeros(len(features), int))
    np.testing.assert_array_equal(single_camera.labels, cluster(features).labels)


def test_long_tracks_are_merged_across_cameras(generate_crops):
    features, ids, cameras = generate_crops(40, crops=3, cameras=3)
    tracks = np.repeat(np.arange(len(ids)), 40)
    frames = features[tracks] + 0.02 * np.random.default_rng(0).normal(size=(len(tracks), 32))
    assert compute_ari(ids[tracks], cluster(frames, cameras[tracks], tracks=tracks).labels) > 0.9


def test_crops_of_a_track_share_one_label(generate_crops):
    features, _, cameras = generate_crops()
    tracks = np.full(len(features), -1)
    tracks[:60] = np.arange(60) // 3 * 1000
    by_track = cluster(features, cameras, tracks=tracks).labels[:60].reshape(-1, 3)
    assert (by_track == by_track[:, :1]).all()
    assert (by_track >= 0).all()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_fewer_crops_than_neighbours(generate_crops, count):
    features, _, cameras = (part[:count] for part in generate_crops())
    assert cluster(centre_by_camera(features, cameras), cameras).labels.shape == (count,)


def test_centring_removes_camera_bias_and_preserves_a_single_image(generate_crops):
    unbiased = generate_crops()
    biased = generate_crops(camera_bias=1.0)
    cameras = np.where(np.arange(len(unbiased.ids)) == 0, 9, unbiased.cameras)
    centred = centre_by_camera(biased.features, cameras)
    before, after = (
        (features * unbiased.features).sum(1) for features in (biased.features, centred)
    )
    assert before.mean() < 0.8 < 0.95 < after.mean()
    assert after[0] > 0.5
    np.testing.assert_allclose(np.linalg.norm(centred, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"radius": 1.5}, "radius"), ({"cameras": [0]}, "3 cameras"), ({"tracks": [0]}, "3 tracks")],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        cluster(np.eye(3), **arguments)


def test_string_tracks_are_scoped_by_camera(generate_crops):
    features, ids, cameras = generate_crops()
    within_camera = np.array(
        [f"t{(person + 5 * c) % 40}" for person, c in zip(ids, cameras, strict=True)], object
    )
    within_camera[:2] = "", None
    assert compute_ari(ids, cluster(features, cameras, tracks=within_camera).labels) > 0.9
