"""Adds a plug-in loss to a built-in recipe. It aligns the cameras' mean embeddings.

cefl run --config examples/own_loss.py --config.camera_gap.weight=0.5
"""

import jax
import jax.numpy as jnp

import cefl_jax


class CameraGap(cefl_jax.Loss):
    # Each field is a setting. Every loss also inherits `weight`.
    tolerance: float = cefl_jax.between(0, 2, 0.1)
    """A camera whose mean is within this distance of the batch mean has zero loss."""

    def __call__(self, batch: cefl_jax.LossInputs) -> jax.Array:
        same_camera = batch.cameras[:, None] == batch.cameras
        camera_means = same_camera @ batch.embeddings / same_camera.sum(1, keepdims=True)
        squared_gaps = jnp.square(camera_means - batch.embeddings.mean(0)).sum(1)
        return jax.nn.relu(squared_gaps - self.tolerance**2)  # One value per image.


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, camera_gap=CameraGap(weight=0.2))
