"""A closed-form correction of embeddings: subtract the camera's mean, then project."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cefl_jax.models.backbone import Tensors
from cefl_jax.ops.normalization import l2_normalize

UNKNOWN_CAMERA = -1  # The camera index of an image whose camera is not known.
_BATCH_SIZE = 4096  # Embeddings per compiled call.
# Tensor name in a model file to field name.
_STORED_FIELDS = {
    "calibration.camera_means": "camera_means",
    "calibration.camera_weights": "camera_weights",
    "calibration.camera_bias": "camera_bias",
    "calibration.projection": "projection",
    "calibration.camera_maps": "camera_maps",
}


class Calibration(NamedTuple):
    """The parameters of the correction, as NumPy arrays or, while tracing, JAX arrays."""

    camera_means: Float[np.ndarray, "cameras d"]
    camera_weights: Float[np.ndarray, "d cameras"]
    """With `camera_bias`, a linear classifier that predicts an embedding's camera."""
    camera_bias: Float[np.ndarray, " cameras"]
    projection: Float[np.ndarray, "d outputs"]
    camera_maps: Float[np.ndarray, "cameras outputs outputs"]
    """Per-camera linear maps towards the other cameras' embeddings; shape `(0,)` for none."""

    @classmethod
    def pop_from_tensors(cls, tensors: Tensors) -> "Calibration":
        """Removes the output of `to_tensors` from `tensors`, and returns its calibration."""
        return cls(**{field: tensors.pop(name) for name, field in _STORED_FIELDS.items()})

    def to_tensors(self) -> Tensors:
        """Returns the float32 arrays under their names in a model file."""
        return {
            name: np.ascontiguousarray(getattr(self, field), np.float32)
            for name, field in _STORED_FIELDS.items()
        }


@jax.default_matmul_precision("highest")  # type: ignore[untyped-decorator]
def apply_calibration(
    calibration: Calibration, features: Float[Array, "n d"], cameras: Int[Array, " n"] | None
) -> Float[Array, "n outputs"]:
    """Returns the calibrated, L2-normalised embeddings.

    Args:
        calibration: The parameters.
        features: Uncalibrated embeddings.
        cameras: Camera indices. Where one is `UNKNOWN_CAMERA`, or for `None`, each camera's
            correction is weighted by its predicted probability.
    """
    probabilities = jax.nn.softmax(features @ calibration.camera_weights + calibration.camera_bias)
    if cameras is not None:
        one_hot = jax.nn.one_hot(cameras, len(calibration.camera_bias))
        probabilities = jnp.where(cameras[:, None] == UNKNOWN_CAMERA, probabilities, one_hot)
    projected = (features - probabilities @ calibration.camera_means) @ calibration.projection
    if len(calibration.camera_maps):
        mapped = jnp.einsum("nd,cde->nce", projected, calibration.camera_maps)
        projected = (probabilities[:, :, None] * mapped).sum(1)
    return l2_normalize(projected)


_apply_calibration_jitted = jax.jit(apply_calibration)


def apply_calibration_batched(
    calibration: Calibration,
    features: Float[np.ndarray, "n d"],
    cameras: Int[np.ndarray, " n"] | None = None,
) -> Float[np.ndarray, "n outputs"]:
    """Equals `apply_calibration` for NumPy arrays, in batches that bound the device memory."""
    cameras = np.full(len(features), UNKNOWN_CAMERA) if cameras is None else cameras
    batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(features), _BATCH_SIZE)]
    return np.concatenate(
        [_apply_calibration_jitted(calibration, features[x], cameras[x]) for x in batches]
    )
