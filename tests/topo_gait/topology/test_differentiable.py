from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gait.gudhi_baseline import assert_same_barcodes, compute_cubical_barcodes
from topo_gait import InputError, barcodes, compute_differentiable_barcodes, compute_plane_distances

VOLUMES = np.random.default_rng(0).random((2, 5, 6, 7)) < 0.9
STEP = 1e-7  # Of the central differences.


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def compute_loss(volume, values):
    bars = compute_differentiable_barcodes(volume, values, 64)
    return ((bars.deaths - bars.births) ** 2 * jnp.cos(bars.births)).sum(where=~bars.is_essential)


def compute_numpy_loss(volume, **filtration):
    bars = np.concatenate([bars for pair in barcodes(volume, **filtration) for bars in pair])
    births, deaths = bars[np.isfinite(bars[:, 1])].T
    return ((deaths - births) ** 2 * np.cos(births)).sum()


def compute_central_differences(function, x):
    steps = STEP * np.eye(x.size).reshape(-1, *x.shape)
    differences = [function(x + step) - function(x - step) for step in steps]
    return np.reshape(differences, x.shape) / (2 * STEP)


@pytest.mark.parametrize("shape", [(5, 6, 7), (2, 1, 6, 7)])
def test_gradient_in_values_matches_finite_differences(shape):
    values = np.random.default_rng(1).normal(size=shape)
    gradient = jax.jit(jax.grad(partial(compute_loss, VOLUMES[0])))(values)
    expected = compute_central_differences(
        lambda x: compute_numpy_loss(VOLUMES[0], values=x), values
    )
    assert np.count_nonzero(expected) > 5
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_batched_gradient_in_planes_matches_finite_differences():
    def compute_plane_loss(planes, volume):
        return compute_loss(volume, compute_plane_distances(volume, planes))

    planes = np.random.default_rng(2).normal(size=(2, 3))
    gradients = jax.jit(jax.vmap(jax.grad(compute_plane_loss), (None, 0)))(planes, VOLUMES)
    for volume, gradient in zip(VOLUMES, gradients, strict=True):
        expected = compute_central_differences(
            lambda x, volume=volume: compute_numpy_loss(volume, planes=x), planes
        )
        assert expected.any()
        np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_nested_vmap_matches_gudhi():
    values = np.random.default_rng(3).normal(size=(3, 5, 6, 7)).round(1)
    over_values = jax.vmap(partial(compute_differentiable_barcodes, max_bars=64), (None, 0))
    bars = jax.device_get(jax.jit(jax.vmap(over_values, (0, None)))(VOLUMES, values))
    intervals = np.stack([bars.births, np.where(bars.is_essential, np.inf, bars.deaths)], axis=-1)
    for index, volume in enumerate(VOLUMES):
        actual = [
            [intervals[index, row, 0, dim][bars.mask[index, row, 0, dim]] for dim in (0, 1)]
            for row in range(3)
        ]
        assert_same_barcodes(actual, compute_cubical_barcodes(volume, values))
    assert not intervals[~bars.mask].any()


def test_truncation_keeps_longest_bars_and_reports_count():
    compute_bars = jax.jit(partial(compute_differentiable_barcodes, max_bars=2))
    volume = np.ones((2, 2, 5), bool)
    bars = jax.device_get(compute_bars(volume, np.array([[3.0, 4, 0, 9, 1]])))
    assert (bars.births[0, 0].tolist(), bars.deaths[0, 0].tolist()) == ([0, 1], [9, 9])
    assert bars.is_essential[0, 0].tolist() == [True, False] and bars.counts[0, 0] == 3
    assert np.isnan(compute_bars(volume, np.array([[3, np.nan, 0, 9, 1]])).births).any()
    assert not np.any(compute_bars(~volume, np.array([[3.0, 4, 0, 9, 1]])).mask)


def test_invalid_arguments_raise_input_error():
    with pytest.raises(InputError, match="max_bars must be a positive integer, and static"):
        jax.jit(compute_differentiable_barcodes)(VOLUMES[0], np.ones((6, 7)), 4)
    with pytest.raises(InputError, match="use compute_differentiable_barcodes"):
        jax.jit(lambda planes: barcodes(VOLUMES[0], planes=planes))(np.ones((1, 2)))
    with pytest.raises(InputError, match=r"got \(7, 6\)"):
        compute_differentiable_barcodes(VOLUMES[0], np.ones((7, 6)), 4)
