"""The adversarial loss term that CamStyle's StarGAN needs beyond optax's losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cefl_jax.losses.mining import SQRT_EPSILON

Images = Float[Array, "n h w c"]


def compute_gradient_penalty(
    critic: Callable[[Images], Float[Array, " n"]],
    real: Images,
    fake: Images,
    real_weights: Float[Array, " n"],
) -> Float[Array, " n"]:
    """Computes the gradient penalty of WGAN-GP (Gulrajani et al., 2017).

    Args:
        critic: Maps `(n, h, w, c)` images to `(n,)` scores.
        real: `(n, h, w, c)` real images.
        fake: `(n, h, w, c)` generated images.
        real_weights: `(n,)` interpolation weights, from 0 (fake) to 1 (real).

    Returns:
        `(n,)` squared differences between 1 and the critic's gradient norm at each interpolate.
    """
    interpolates = fake + real_weights[:, None, None, None].astype(fake.dtype) * (real - fake)
    gradients = jax.grad(lambda images: critic(images).sum())(interpolates).astype(jnp.float32)
    return jnp.square(jnp.sqrt(jnp.square(gradients).sum((1, 2, 3)) + SQRT_EPSILON) - 1)
