"""Compares training on cached activations with running the frozen stages in every step."""

import dataclasses

import numpy as np
import pytest

from cefl_jax import parallel
from cefl_jax.experiments.experiment import prepare_run
from cefl_jax.models.network import Network
from cefl_jax.training.activation_cache import ActivationStore
from cefl_jax.training.loop import build_parallel_step, build_step_control

INDICES = np.arange(16) * 5


@pytest.fixture
def build_learner(config, tmp_path):
    """Returns a factory of learners. Its config overrides accumulate over calls."""
    config.train.update(batch_size=16, frozen_stages=4, optimiser="sgd", cache_frozen=True)

    def build_with_overrides(overrides=None, store=None):
        config.update_from_flattened_dict(overrides or {})
        run = prepare_run(config, tmp_path)
        if store:
            run = dataclasses.replace(run, activation_store=store)
        return run.config.parts[config.recipe].trainer(run)

    return build_with_overrides


def test_cached_activations_and_embeddings_match_the_images_and_their_flips(build_learner):
    cached = build_learner()
    uncached = build_learner({"train.cache_frozen": False})
    state = cached.init()
    np.testing.assert_allclose(cached.embed(state), uncached.embed(state), atol=1e-3)
    model = cached.model(state)
    (image,) = uncached.pixels[np.array([3])]
    expected = Network(model.architecture, frozen_stages=4).apply(
        model.variables, np.stack([image, image[:, ::-1]]), method=Network.compute_frozen_maps
    )
    actual = cached.load(np.array([3, 3]), np.array([0.2, 0.7])).activations[:, 0]
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.long
def test_cached_step_matches_uncached_step_without_augmentation(build_learner):
    def compute_update(learner):
        state, _ = learner.begin_epoch(learner.init(), 0)
        batch = learner.load(INDICES, np.zeros(16))
        step_info = 5, 10, np.zeros(2, np.uint32)
        inputs = parallel.replicate(state), parallel.shard(batch), parallel.replicate(step_info)
        new_state, _ = parallel.unreplicate(
            build_parallel_step(learner)(*inputs, build_step_control())
        )
        return new_state.weights - state.weights

    no_augmentation = {f"augment.{name}": 0.0 for name in ("shift", "erase", "jitter")}
    actual = compute_update(build_learner(no_augmentation | {"augment.flip": False}))
    expected = compute_update(build_learner({"train.cache_frozen": False}))
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_two_views_are_flipped_independently(build_learner):
    learner = build_learner({"cefl.pairs": False, "positives.source": "none"})
    activations = learner.load(np.full(4, 3), np.array([0.1, 0.3, 0.6, 0.9])).activations
    are_views_equal = (activations[:, 0] == activations[:, 1]).all((1, 2, 3))
    assert are_views_equal.tolist() == [True, False, False, True]


def test_image_pipeline_passes_draws_to_the_style_unchanged(build_learner):
    learner = build_learner({"train.cache_frozen": False, "positives.source": "colour"})
    draws = np.linspace(0, 0.99, 16)
    _, expected = learner.views[1].load_images(INDICES, draws)
    np.testing.assert_array_equal(learner.load(INDICES, draws).colour_transforms[:, 1], expected)


def test_store_reuses_activations_only_for_the_same_inputs(build_learner):
    def get_cache(overrides=None, store=None):
        return build_learner(overrides, store)._pipeline.view_caches[0]

    store = ActivationStore()
    first = get_cache(store=store)
    assert get_cache({"seed": 1, "cefl.k": 3}, store) is first
    assert get_cache({"data.holdout": 5}, store) is not first
    assert get_cache() is not get_cache()


@pytest.mark.parametrize("overrides", [{"data.cache_gb": 1e-5}, {"train.frozen_stages": 0}])
def test_fallback_to_images_is_recorded_in_the_inputs(build_learner, overrides):
    cached = build_learner()
    uncached = build_learner(overrides)
    assert uncached.load(INDICES, np.zeros(16)).images.shape == (16, 1, 64, 32, 3)
    assert uncached.inputs["frozen maps"] != cached.inputs["frozen maps"]
