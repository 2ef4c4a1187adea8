"""Folds BatchNorm into the preceding 1x1 convolution during training, on accelerators.

A training step there is bound by memory bandwidth, mostly BatchNorm's passes over the wide outputs
of 1x1 convolutions. Those outputs are linear in a narrower input, so their batch statistics follow
from the input's mean and covariance. The normalisation can then be folded into the kernel, and the
unnormalised output is never written, read or stored for the gradient.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cefl_jax.ops.compile_target import ACCELERATOR
from cefl_jax.ops.convolution import convolve


@jax.custom_jvp
def apply_inplace_relu(x: Array) -> Array:
    """Returns `relu(x)`. The gradient is computed from the output, so `x` need not be stored."""
    return jnp.maximum(x, 0)


# XLA would rewrite `y > 0` as a comparison of the input.
apply_inplace_relu.defjvps(lambda tangent, y, _: jnp.where(y != 0, tangent, 0))


def compute_output_moments(
    x: Float[Array, "n h w i"], matrix: Float[Array, "i o"]
) -> Float[Array, "1 2 o"]:
    """Returns the first and second moments of `x @ matrix`, without computing that product."""
    mean, covariance = _compute_mean_and_covariance(x)
    output_mean = (mean[:, None] * matrix).sum(0)
    output_variance = (covariance @ matrix * matrix).sum(0)
    return jnp.stack([output_mean, output_variance + jnp.square(output_mean)])[None]


@jax.custom_vjp
def _compute_mean_and_covariance(x: Array) -> tuple[Array, Array]:
    samples = x.reshape(-1, x.shape[-1])
    mean = samples.mean(0, jnp.float32)
    gram = jnp.einsum("ni,nj->ij", samples, samples, preferred_element_type=jnp.float32)
    return mean, gram / len(samples) - jnp.outer(mean, mean)


def _compute_covariance_forward(x: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    mean, covariance = _compute_mean_and_covariance(x)
    return (mean, covariance), (x, mean)


def _compute_covariance_vjp(
    residuals: tuple[Array, Array], cotangents: tuple[Array, Array]
) -> tuple[Array]:
    """One convolution in the input's dtype, where autodiff would derive two in float32."""
    x, mean = residuals
    mean_cotangent, covariance_cotangent = cotangents
    sample_count = x.size // x.shape[-1]
    matrix = (covariance_cotangent + covariance_cotangent.T) / sample_count
    offset = mean_cotangent / sample_count - (mean[:, None] * matrix).sum(0)
    product = convolve(x, matrix[None, None].astype(x.dtype), target=ACCELERATOR)
    return (product + offset.astype(x.dtype),)


_compute_mean_and_covariance.defvjp(_compute_covariance_forward, _compute_covariance_vjp)
