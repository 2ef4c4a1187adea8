import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from cefl_jax import parallel
from cefl_jax.models import heads
from cefl_jax.models.backbones.resnet import build_residual_block
from cefl_jax.models.layers import BatchNorm, Block, Conv, Training, apply_with_remat, bind_module
from cefl_jax.ops.compile_target import ACCELERATOR, PORTABLE


def test_gem_pooling_matches_its_definition(rng):
    x = rng.random((2, 7, 6, 3), np.float32)
    np.testing.assert_allclose(heads.pool_globally(x, "gem"), np.cbrt((x**3).mean((1, 2))), 1e-5)


def test_erasing_mask_covers_a_third_of_the_height_at_any_offset():
    masks = [heads.sample_erasing_mask(jax.random.key(seed), 12) for seed in range(60)]
    bands = [np.flatnonzero(~mask) for mask in masks]
    assert all(np.array_equal(band, band[0] + np.arange(4)) for band in bands)
    assert {band[0] for band in bands} == set(range(9))


def test_batch_norm_normalises_each_group_and_tracks_unbiased_variance(rng):
    x = rng.normal(2, 3, (8, 3, 5)).astype(np.float32)
    variables = BatchNorm().init(jax.random.key(0), x, None)
    step = parallel.pmap(lambda x: BatchNorm().apply(variables, x, Training(4), mutable="stats"))
    y, updates = parallel.unreplicate(step(parallel.shard(x)))
    groups = x.reshape(2, 12, 5)
    expected = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    np.testing.assert_allclose(y.reshape(2, 12, 5), expected, atol=1e-4)
    variance = 0.9 + 0.1 * groups.var(1, ddof=1).mean(0)
    np.testing.assert_allclose(updates["stats"]["running_var"], variance, rtol=1e-5)


def test_compile_target_reaches_layers_inside_a_lifted_transform():
    block = Block(lambda _, x: nn.remat(Conv)(4)(x))
    x = jnp.zeros((1, 4, 4, 3))
    variables = jax.eval_shape(block.init, jax.random.key(0), x)

    def trace_block(target):
        return str(jax.make_jaxpr(lambda v: bind_module(block, v, target)(x))(variables))

    assert "conv_general_dilated" in trace_block(PORTABLE)
    assert "conv_general_dilated" not in trace_block(None)


@pytest.mark.parametrize("training", [None, Training(8), Training(4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_batch_norm_folding_preserves_outputs_statistics_and_gradients(rng, training, stride):
    block = build_residual_block(4, bottleneck=True, stride=stride)
    x = rng.random((8, 6, 5, 8), np.float32)
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), x, None))
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f"), shapes)
    stats = jax.tree.map(np.abs, variables["stats"])

    def compute_results(target):
        def apply_block(params, x):
            bound = bind_module(block, {"params": params, "stats": stats}, target, mutable=True)
            return ravel_pytree((bound(x, training), bound.variables["stats"]))[0]

        def compute_output_and_gradients(x):
            y, vjp = jax.vjp(apply_block, variables["params"], x)
            return y, vjp(jnp.cos(y))

        step = parallel.pmap(compute_output_and_gradients)
        return ravel_pytree(parallel.unreplicate(step(parallel.shard(x))))[0]

    actual = compute_results(ACCELERATOR)
    np.testing.assert_allclose(actual, compute_results(PORTABLE), atol=5e-3, rtol=1e-3)


@pytest.mark.long
def test_remat_preserves_outputs_statistics_and_gradients(rng):
    parent = Block(
        lambda _, x, call: call(build_residual_block(4, True, name="layer1.0"), x, Training(4))
    )
    x = rng.random((8, 4, 3, 16), np.float32)
    shapes = jax.eval_shape(lambda: parent.init(jax.random.key(0), x, lambda f, x, _: f(x, None)))
    variables = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32) - 0.4, shapes)

    def compute_results(call):
        def compute_loss(params, x):
            y, updates = parent.apply(variables | {"params": params}, x, call, mutable="stats")
            return jnp.sin(y).sum(), (y, updates)

        compute_gradients = jax.grad(compute_loss, (0, 1), has_aux=True)
        step = parallel.pmap(lambda x: compute_gradients(variables["params"], x))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(step(parallel.shard(x)))])

    expected = compute_results(lambda block, *inputs: block(*inputs))
    np.testing.assert_allclose(compute_results(apply_with_remat), expected, atol=1e-4, rtol=1e-4)


def test_bfloat16_batch_norm_preserves_the_gradient_through_the_mean(rng):
    x, cotangent = rng.normal(size=(2, 8, 2**16, 4)).astype(jnp.bfloat16)
    variables = BatchNorm().init(jax.random.key(0), x, None)
    variables["params"]["weight"] *= 0.7

    def compute_gradient(x, cotangent):
        def apply_batch_norm(x):
            return BatchNorm().apply(variables, x, Training(8), mutable="stats")[0]

        return jax.vjp(apply_batch_norm, x)[1](cotangent)[0]

    def compute_norm_of_sum(array):
        return np.linalg.norm(array.astype(float).sum((0, 1)))

    # The output is invariant to a shift of the input, so the gradient sums to zero.
    gradient = parallel.unshard(parallel.pmap(compute_gradient)(*parallel.shard((x, cotangent))))
    assert compute_norm_of_sum(gradient) < 0.05 * compute_norm_of_sum(cotangent)
