import jax
import numpy as np
import pytest

from cefl_jax.ops.compile_target import ACCELERATOR, PORTABLE, CompileTarget
from cefl_jax.ops.pooling import average_pool, max_pool

CPU = CompileTarget("cpu")


@pytest.mark.parametrize("target", [CPU, PORTABLE])
def test_pooling_matches_numpy(rng, target):
    x = rng.random((2, 7, 6, 3), np.float32)
    np.testing.assert_allclose(max_pool(x, target=target)[:, 1, 0], x[:, 1:4, :2].max((1, 2)))
    expected = x[:, 4:6, 2:4].mean((1, 2))
    np.testing.assert_allclose(average_pool(x, target=target)[:, 2, 1], expected, 1e-6)


@pytest.mark.parametrize("target", [CPU, ACCELERATOR])
@pytest.mark.parametrize("size", [(8, 6), (7, 5)])
def test_max_pool_and_its_gradient_match_xla_including_ties(rng, size, target):
    x = rng.integers(3, size=(2, *size, 4)).astype(np.float32)
    cotangent = rng.normal(size=(2, 4, 3, 4)).astype(np.float32)

    def compute_output_and_gradient(x, target):
        y, vjp = jax.vjp(lambda x: max_pool(x, target=target), x)
        return y, *vjp(cotangent)

    compute = jax.jit(compute_output_and_gradient, static_argnums=1)
    for actual, expected in zip(compute(x, target), compute(x, PORTABLE), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("target", [CPU, PORTABLE])
@pytest.mark.parametrize(("ceil_mode", "start", "shape"), [(False, -1, (4, 3)), (True, 0, (3, 3))])
def test_max_pool_of_negative_values_ignores_padding(rng, ceil_mode, start, shape, target):
    x = -rng.uniform(1, 2, size=(1, 7, 6, 1)).astype(np.float32)
    corners = start + 2 * np.array(list(np.ndindex(shape)))
    expected = [x[0, max(i, 0) : i + 3, max(j, 0) : j + 3].max() for i, j in corners]
    actual = jax.jit(lambda x: max_pool(x, ceil_mode, target=target))(x)
    np.testing.assert_array_equal(actual.ravel(), expected)
