import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import cefl_jax
from cefl_jax import parallel
from cefl_jax.config import Positives
from cefl_jax.data import camstyle_files, synthetic
from cefl_jax.data.loading import Pixels
from cefl_jax.data.records import Crops, Record
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.experiments.registry import resolve_config
from cefl_jax.models.calibration import apply_calibration_batched
from cefl_jax.models.network import Features
from cefl_jax.models.tensor_conversion import to_tensors
from cefl_jax.recipes import cluster, instant
from cefl_jax.recipes.cefl import find_reciprocal_neighbours
from cefl_jax.retrieval.clustering import Clustering
from cefl_jax.retrieval.features import normalise
from cefl_jax.training.camera_styles import select_positive_style
from cefl_jax.training.loop import build_parallel_step, build_step_control
from cefl_jax.training.trainer import Progress


@pytest.fixture
def pixels(dataset):
    return Pixels(dataset.train.unlabelled(), (64, 32), cache_gb=1)


def build_trainer(config, directory):
    run = prepare_run(config, directory)
    return run.config.parts[config.recipe].trainer(run)


def generate_camera_biased_features(rng, identity_count=300):
    """Each camera applies its own affine distortion, and half of the dimensions are noise."""
    identities = np.arange(identity_count * 12) // 12
    cameras = np.arange(identity_count * 12) % 3
    appearances = rng.normal(size=(identity_count, 64))[identities] * (np.arange(64) < 32)
    distortions = np.eye(64) + 0.07 * rng.normal(size=(3, 64, 64))
    features = np.einsum("nd,nde->ne", appearances, distortions[cameras])
    features += rng.normal(size=(3, 64))[cameras]
    features += rng.normal(size=features.shape) * np.where(np.arange(64) < 32, 0.3, 0.8)
    return normalise(features.astype(np.float32)), identities, cameras


def test_instant_adaptation_improves_held_out_map_with_or_without_camera_ids(rng):
    features, identities, cameras = generate_camera_biased_features(rng)
    crops = Crops.of(Record("", str(camera)) for camera in cameras)
    is_train = identities < 200

    def compute_test_map(embeddings):
        test_split = embeddings[~is_train], identities[~is_train], cameras[~is_train]
        return cefl_jax.evaluate(*test_split, *test_split).mean_ap

    def compute_calibrated_map(rounds, camera_ids):
        settings = instant.InstantRecipe(rounds=rounds)
        calibration = instant.fit_calibration(features[is_train], crops[is_train], settings)
        return compute_test_map(apply_calibration_batched(calibration, features, camera_ids))

    without_ids = compute_calibrated_map(2, None)
    assert (
        compute_test_map(features) + 0.1 < compute_calibrated_map(0, cameras) < without_ids - 0.05
    )
    assert compute_calibrated_map(2, cameras) == pytest.approx(without_ids, abs=0.02)


def test_saved_calibration_is_applied_by_the_embedder(model, embedder, dataset, tmp_path):
    features = embedder.embed_crops(dataset.train)
    fitted = instant.calibrate_model(model, features, dataset.train, instant.InstantRecipe())
    fitted.save(tmp_path)
    loaded = cefl_jax.load(tmp_path)
    for crops, camera_ids in (
        (dataset.train, dataset.train.camera_numbers()),
        (dataset.train.anonymous(), None),
    ):
        expected = apply_calibration_batched(fitted.calibration, features, camera_ids)
        np.testing.assert_allclose(loaded.embed_crops(crops), expected, atol=1e-4)


def test_reciprocal_neighbours_share_the_identity_across_cameras(rng):
    features, identities, cameras = generate_camera_biased_features(rng, identity_count=60)
    neighbours = find_reciprocal_neighbours(features, cameras, 11, 0.6)
    sources, ranks = np.nonzero(neighbours < len(identities))
    targets = neighbours[sources, ranks]
    assert (targets != sources).all() and len(targets) > 5 * len(identities)
    assert (identities[targets] == identities[sources]).mean() > 0.9
    assert (cameras[targets] != cameras[sources]).mean() > 0.5


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_step_updates_only_batch_slots_and_unfrozen_stages(config, tmp_path, precision):
    config.train.update(batch_size=16, frozen_stages=2, precision=precision)
    config.cefl.margin = 2.0  # Large enough that every hinge is active.
    learner = build_trainer(config, tmp_path)
    before, _ = learner.begin_epoch(learner.init(), 0)
    indices = np.arange(16) * 5
    batch = learner.load(indices, np.zeros(16))
    step_info = 0, 10, np.zeros(2, np.uint32)
    inputs = parallel.replicate(before), parallel.shard(batch), parallel.replicate(step_info)
    after, metrics = parallel.unreplicate(
        build_parallel_step(learner)(*inputs, build_step_control())
    )
    is_updated = (after.memory.bank.features != np.asarray(before.memory.bank.features)).any(1)
    assert np.flatnonzero(is_updated).tolist() == indices.tolist()
    terms = [metrics[f"{name} loss"] for name in ("global", "erased", "joint")]
    assert metrics["loss"] == pytest.approx(sum(terms)) and min(terms) > 0
    old = to_tensors(learner.model(before).variables)
    new = to_tensors(learner.model(after).variables)
    unchanged = {name.split(".")[0] for name in old if np.array_equal(old[name], new[name])}
    assert unchanged == {"conv1", "bn1", "layer1"}


def test_pair_members_are_mutual_positives_and_neighbours_are_not_negatives(config, tmp_path):
    config.cefl.update(erased_weight=0.0, global_weight=1.0, margin=1.0, pair_margin=0.0)
    learner = build_trainer(config, tmp_path)
    indices = np.arange(6) + 10
    memory = learner.initial_memory()
    memory.neighbours[10:12, :2] = [12, 13]  # The first two pairs have the same identity.
    angles = np.array([0.0, 0.1, 0.3, 0.4, 1.0, 1.1])
    features = np.zeros((6, 1, learner.width // 2), np.float32)
    features[:, 0, 0] = np.cos(angles)
    features[:, 0, 1] = np.sin(angles)
    losses = jax.jit(jax.vmap(lambda *x: learner.losses(*x, {})[0], axis_name=parallel.AXIS))(
        *jax.tree.map(lambda x: x[None], (Features(features, features), indices, memory))
    )
    # Each negative is the nearest image of another identity. The pair hinge is inactive.
    positive = 2 * np.sin(0.1 / 2)
    negative = 2 * np.sin(np.array([10, 9, 7, 6, 6, 7]) / 20)
    assert losses["global loss"][0] == pytest.approx(np.mean(positive - negative + 1), abs=1e-4)
    assert losses["joint loss"][0] == pytest.approx(np.mean(1 - negative), abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"cefl.pairs": False}, ["none", "colour"]),
        ({"cefl.pairs": False, "positives.source": "none"}, ["none", "none"]),
        ({"cefl.pairs": False, "cefl.global_weight": 0.0}, ["none"]),
        ({}, ["none"]),
        ({"positives.source": "none"}, ["none"]),
        ({"positives.source": "colour"}, ["none", "colour"]),
    ],
)
def test_views_without_camstyle_images(config, tmp_path, overrides, expected):
    config.update_from_flattened_dict(overrides)
    assert [style.name for style in build_trainer(config, tmp_path).views] == expected


def test_proxy_bank_grows_when_there_are_more_proxies_than_slots():
    features = np.ones((6000, 2), np.float32)
    cameras = np.zeros(6000, int)
    memories = [cluster.make_proxies(features, np.arange(6000) // n, cameras) for n in (9, 3, 2)]
    assert [len(memory.bank.features) for memory in memories] == [2048, 2048, 4096]


@pytest.mark.long
def test_cluster_calibrate_saves_a_calibrated_model(config, tmp_path):
    config.update(recipe="cluster")
    config.cluster.update(calibrate=True, instances=1)
    config.train.update(frozen_stages=3, cache_frozen=True)
    final = cefl_jax.run(config, tmp_path)["final"]
    assert len(cefl_jax.load(tmp_path / "model").model.cameras) == 4 and "without_cameras" in final


def test_proxy_is_the_centroid_of_one_cluster_in_one_camera(rng):
    features = normalise(rng.normal(size=(6, 4)).astype(np.float32))
    labels = np.array([1, 0, -1, 1, 1, 0])
    memory = cluster.make_proxies(features, labels, np.array([0, 2, 0, 0, 1, 2]))
    assert memory.image_proxies[:6].tolist() == [1, 0, -1, 1, 2, 0]
    assert (memory.image_proxies[6:] == -1).all()
    assert memory.proxy_clusters[:4].tolist() == [0, 1, 1, -1]
    assert memory.proxy_cameras[:3].tolist() == [2, 0, 1]
    expected = normalise(features[:1] + features[3:4])[0]
    np.testing.assert_allclose(memory.bank.features[1], expected, 1e-5)


def test_datasets_of_similar_size_lower_to_the_same_program(config, tmp_path):
    def trace_step(identity_count, camera_count):
        class SyntheticSource(cefl_jax.DataSource):
            def read(self, data, seed):
                return synthetic.generate(identity_count, camera_count)

        learner = build_trainer(cefl_jax.plug_in(config, synthetic=SyntheticSource()), tmp_path)
        progress = Progress(0, 0.0, jax.random.key(0))
        inputs = learner.init(), learner.load(np.arange(32), np.zeros(32)), progress
        step = jax.jit(jax.vmap(learner.step, axis_name=parallel.AXIS))
        return step.lower(*jax.tree.map(lambda x: jnp.asarray(x)[None], inputs)).as_text()

    config.recipe = "cluster"
    assert trace_step(6, 2) == trace_step(9, 4)


@pytest.mark.parametrize("label", [-1, 0])
def test_collapse_carries_the_last_good_model(config, model, pixels, label, tmp_path, monkeypatch):
    config.recipe = "cluster"
    learner = build_trainer(config, tmp_path)
    state, _ = learner.begin_epoch(learner.init(), 0)
    collapsed = Clustering(np.full(len(pixels), label), 0.5, label + 1)
    monkeypatch.setattr(cluster, "assign_pseudo_labels", lambda *_: collapsed)
    with pytest.raises(cluster.Collapse, match="epoch 2") as error:
        learner.begin_epoch(state._replace(weights=state.weights * 0), 1)
    assert error.value.last_good_model.fingerprint() == model.fingerprint()


def test_timed_tracks_keep_the_labels_of_the_first_epoch(config, model, pixels, monkeypatch):
    indices = np.arange(len(pixels))
    crops = dataclasses.replace(
        pixels.crops, tracks=indices.astype(str), sightings=np.ones((len(pixels), 6))
    )
    config.recipe = "cluster"
    learner = cluster.ClusterLearner(model, Pixels(crops, pixels.size), resolve_config(config))
    clusterings = iter(Clustering(indices % count, 0.0, count) for count in (50, 40))
    monkeypatch.setattr(cluster, "assign_pseudo_labels", lambda *_: next(clusterings))
    state, _ = learner.begin_epoch(learner.init(), 0)
    state, _ = learner.begin_epoch(state, 1)
    np.testing.assert_array_equal(learner.labels(indices, state.memory), indices % 50)


def test_camstyle_files_are_used_for_the_images_that_have_them(pixels, tmp_path):
    assert select_positive_style(Positives(), pixels, tmp_path, is_required=False) is None
    get_filename = camstyle_files.build_file_namer(pixels.crops)
    directory = tmp_path / camstyle_files.CAMSTYLE_DIRECTORY
    directory.mkdir()
    for camera, intensity in (1, 0), (3, 255):
        Image.new("L", (256, 256), intensity).save(directory / get_filename(0, camera))
    style = select_positive_style(Positives(), pixels, tmp_path, is_required=False)
    images, _ = style.load_images(np.array([0, 0, 1]), np.array([0.1, 0.9, 0.5]))
    assert (images[0] == 0).all() and (images[1] == 255).all()
    np.testing.assert_array_equal(images[2], pixels[np.array([1])][0])
