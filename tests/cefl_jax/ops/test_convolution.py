import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import correlate2d

from cefl_jax.ops import winograd
from cefl_jax.ops.compile_target import ACCELERATOR, ONNXRUNTIME, PORTABLE, CompileTarget
from cefl_jax.ops.convolution import convolve

CPU = CompileTarget("cpu", min_output_channels=64)


def assert_matches_xla(target, x, kernel, stride=1):
    """Compares the output and both gradients with those of XLA's own convolution."""

    def compute_output_and_gradients(x, kernel, target):
        y, vjp = jax.vjp(lambda x, kernel: convolve(x, kernel, stride, target=target), x, kernel)
        return y, *vjp(jnp.cos(y))

    compute = jax.jit(compute_output_and_gradients, static_argnums=2)
    for actual, expected in zip(
        compute(x, kernel, target), compute(x, kernel, PORTABLE), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (3, 1, 0), (5, 1, 2), (1, 2, 0)]
)
def test_depthwise_convolution_matches_scipy(rng, size, stride, padding):
    x = rng.random((1, 9, 6, 4), "f")
    kernel = rng.random((size, size, 1, 4), "f")
    channels = [
        correlate2d(np.pad(x[0, ..., c], padding), kernel[..., 0, c], "valid") for c in range(4)
    ]
    expected = np.stack(channels, axis=-1)[::stride, ::stride]
    actual = convolve(x, kernel, stride, padding, target=CPU)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("input_shape", "kernel_shape", "stride"),
    [
        ((8, 5, 7, 6), (3, 3, 1, 6), 1),
        ((3, 4, 2, 6), (3, 3, 1, 6), 1),
        ((2, 5, 7, 6), (1, 1, 6, 4), 2),
        ((2, 9, 16, 3), (7, 7, 3, 16), 2),
        ((2, 9, 6, 3), (7, 7, 3, 32), 1),
        ((2, 4, 2, 40), (3, 3, 40, 8), 1),
        ((2, 7, 4, 40), (3, 3, 40, 8), 2),
    ],
)
def test_cpu_convolution_matches_xla(rng, input_shape, kernel_shape, stride):
    x = rng.normal(size=input_shape).astype("f")
    kernel = rng.normal(size=kernel_shape).astype("f")
    assert_matches_xla(CPU, x, kernel, stride)


@pytest.mark.parametrize("size", [(16, 8), (14, 7), (3, 33)])
def test_winograd_convolution_matches_xla(rng, size):
    x = rng.random((8, *size, 128), "f")
    kernel = rng.normal(0, 0.03, (3, 3, 128, 130)).astype("f")
    assert winograd.is_faster(x, kernel)
    assert_matches_xla(CPU, x, kernel)


def test_small_map_winograd_convolution_matches_xla(rng):
    x = rng.random((2, 11, 9, 256), "f")
    kernel = rng.normal(0, 0.03, (3, 3, 256, 258)).astype("f")
    assert winograd.is_small_map_faster(x, kernel)
    expected = convolve(x, kernel, target=PORTABLE)
    actual = jax.jit(lambda *inputs: convolve(*inputs, target=ONNXRUNTIME))(x, kernel)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("size", [(10, 16), (9, 6)])
def test_accelerator_stem_convolution_matches_xla(rng, size):
    x = rng.normal(size=(2, *size, 3)).astype("f")
    kernel = rng.normal(size=(7, 7, 3, 8)).astype("f")
    assert_matches_xla(ACCELERATOR, x, kernel, stride=2)
