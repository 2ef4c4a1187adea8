"""Validation and transforms of feature matrices and their labels."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from cefl_jax.cameras import get_camera_key
from reid_core.errors import InputError
from reid_core.threads import map_row_slices

Features = Float[np.ndarray, "n d"]
IntVector = Int[np.ndarray, " n"]
Labels = Shaped[np.ndarray, " n"]
"""Identities, cameras or tracks, as numbers or strings."""

CAMERA_MEAN_PRIOR = 4  # The weight of the global mean in each camera's mean, in images.
_MIN_VALUES_PER_THREAD = 1 << 19  # A pass over fewer values is faster than starting a thread.
_MIN_NORM = 1e-12  # Prevents division by zero.


def validate_features(
    values: ArrayLike, name: str = "features", embedding_dim: int | None = None
) -> Features:
    """Validates a feature matrix.

    Args:
        values: Numbers of shape `(n, d)`.
        name: What they are, for error messages.
        embedding_dim: The required `d`, if any.

    Returns:
        A contiguous float32 array of shape `(n, d)`. It is a copy only if conversion is needed.

    Raises:
        InputError: If the shape is wrong, or a value is not finite.
    """
    return validate_features_with_norms(values, name, embedding_dim)[0]


def validate_features_with_norms(
    values: ArrayLike, name: str, embedding_dim: int | None = None
) -> tuple[Features, Float[np.ndarray, " n"]]:
    """Returns the validated feature matrix, and the squared norms that validation computes."""
    try:
        features = np.ascontiguousarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be a matrix of numbers: {error}") from error
    if features.ndim != 2 or not features.shape[1]:
        raise InputError(f"The {name} must have shape (images, dimensions), got {features.shape}.")
    if embedding_dim is not None and features.shape[1] != embedding_dim:
        raise InputError(
            f"The {name} must have {embedding_dim} dimensions, got {features.shape[1]}."
        )
    norms = compute_squared_norms(features)
    invalid_rows = np.flatnonzero(~np.isfinite(norms))
    if invalid_rows.size:
        raise InputError(
            f"The {name} contain NaN, infinite or overflowing values in {invalid_rows.size} of "
            f"{len(features)} rows, first in row {invalid_rows[0]}."
        )
    return features, norms


def validate_labels(values: ArrayLike, image_count: int, name: str) -> Labels:
    """Returns `values` as an array of shape `(image_count,)`. `name` is for error messages."""
    labels = np.asarray(values)
    if labels.shape != (image_count,):
        raise InputError(f"Expected {image_count} {name}, one per image, got shape {labels.shape}.")
    if labels.dtype.kind in "fO" and any(
        label is None or label != label for label in labels.tolist()
    ):
        raise InputError(f"Some of the {name} are missing (None or NaN).")
    return labels


def encode_label_pair(first: Labels, second: Labels) -> tuple[IntVector, IntVector]:
    """Encodes two label arrays jointly as integers from 0. Mixed types are compared as strings."""
    labels = np.concatenate([first, second])
    comparable = labels.astype(str) if labels.dtype == object else labels
    codes = np.unique(comparable, return_inverse=True)[1]
    return codes[: len(first)], codes[len(first) :]


def encode_cameras(*camera_arrays: Labels) -> list[IntVector]:
    """Encodes arrays of camera names jointly as integers from 0.

    All spellings of a name get the same code. An empty name is an unknown camera, and gets -1.
    """
    all_names = np.concatenate([cameras.astype(str) for cameras in camera_arrays])
    names, inverse = np.unique(all_names, return_inverse=True)
    keys = np.array([get_camera_key(name) for name in names])
    codes = np.unique(keys, return_inverse=True)[1] - ("" in keys)
    boundaries = np.cumsum([len(cameras) for cameras in camera_arrays[:-1]], dtype=int)
    return np.split(codes[inverse], boundaries)


def map_row_chunks[Result](function: Callable[[slice], Result], features: Features) -> list[Result]:
    """Applies `function` to consecutive row slices of `features`, on threads if it is large."""
    return map_row_slices(
        function, len(features), _MIN_VALUES_PER_THREAD // max(1, features.shape[1])
    )


def gather_rows(features: Features, indices: IntVector) -> Features:
    """Returns `features[indices]`, copied on several threads."""
    output = np.empty((len(indices), features.shape[1]), features.dtype)
    map_row_chunks(lambda chunk: features.take(indices[chunk], 0, output[chunk], "clip"), output)
    return output


def compute_squared_norms(features: Features) -> Float[np.ndarray, " n"]:
    """Returns each row's squared L2 norm."""
    return np.concatenate(
        map_row_chunks(lambda rows: np.einsum("nd,nd->n", features[rows], features[rows]), features)
    )


def normalise(features: Features) -> Features:
    """L2-normalises each row.

    Args:
        features: Vectors of shape `(n, d)`.

    Returns:
        Unit vectors of shape `(n, d)`. A row of zeros stays zero.
    """
    features = np.asarray(features)
    norms = np.maximum(np.sqrt(compute_squared_norms(features)), _MIN_NORM)[:, None]
    output: Features = np.empty_like(features, norms.dtype)
    map_row_chunks(lambda rows: np.divide(features[rows], norms[rows], out=output[rows]), features)
    return output


def to_cosine_similarity(distances: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Converts Euclidean distances between unit vectors to cosine similarities."""
    return np.asarray(1 - distances**2 / 2)


def sums_by_label(
    features: Features, labels: IntVector, count: int
) -> Float[np.ndarray, "count d"]:
    """Sums the rows of each label.

    Args:
        features: Vectors of shape `(n, d)`.
        labels: Integers below `count`, of shape `(n,)`. Rows labelled -1 are excluded.
        count: The number of labels.

    Returns:
        The sums, of shape `(count, d)`.
    """
    from scipy.sparse import csr_array  # Slow to import, and a search does not need it.

    indices = np.flatnonzero(labels >= 0)
    ones = np.ones(len(indices), np.float32)
    membership = csr_array((ones, (labels[indices], indices)), (count, len(labels)))
    return np.asarray(membership @ features)


def compute_camera_means(
    features: Features, cameras: IntVector, prior: float
) -> Float[np.ndarray, "c d"]:
    """Computes each camera's mean feature, shrunk towards the global mean.

    Args:
        features: Vectors of shape `(n, d)`.
        cameras: Camera indices of shape `(n,)`.
        prior: The weight of the global mean, in images. It stabilises cameras with few images.

    Returns:
        The means, of shape `(cameras.max() + 1, d)`.
    """
    counts = np.bincount(cameras).astype(np.float32)[:, None]
    sums = sums_by_label(features, cameras, len(counts))
    return np.asarray((sums + prior * sums.sum(0) / len(features)) / (counts + prior))


def centre_by_camera(features: ArrayLike, cameras: ArrayLike | None) -> Features:
    """Subtracts each camera's mean feature, which encodes its illumination and background.

    Args:
        features: Vectors of shape `(n, d)`. They are L2-normalised first.
        cameras: Camera labels of shape `(n,)`, or None for a single camera.

    Returns:
        Unit vectors of shape `(n, d)`.
    """
    vectors = normalise(validate_features(features))
    if not len(vectors):
        return vectors
    labels = np.zeros(len(vectors)) if cameras is None else cameras
    codes = np.unique(validate_labels(labels, len(vectors), "cameras"), return_inverse=True)[1]
    means = compute_camera_means(vectors, codes, CAMERA_MEAN_PRIOR)
    map_row_chunks(
        lambda rows: np.subtract(vectors[rows], means[codes[rows]], out=vectors[rows]), vectors
    )
    return normalise(vectors)
