"""On-device data augmentation, and colour transfer between cameras."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from cefl_jax.config import Augment

ColourMap = Float[np.ndarray, "4 3"]
"""An affine RGB transform, stored as a 3x3 matrix above an offset: `rgb @ map[:3] + map[3]`."""
ColourStatistics = tuple[Float[np.ndarray, " 3"], Float[np.ndarray, "3 3"]]
"""The mean and covariance of RGB values."""

IDENTITY_COLOUR_MAP = np.eye(4, 3, dtype=np.float32)  # The identity `ColourMap`.
FILL_VALUE = 114  # Pixel value of padded and erased regions. Near zero after standardisation.
_MIN_ERASED_FRACTION = 0.02  # Of the image area.
_MAX_ERASED_FRACTION = 0.4  # Of the image area.
_MAX_ERASED_ASPECT_RATIO = 3.3  # Long side over short side.
_COVARIANCE_RIDGE = 4  # In squared pixel values. Keeps a greyscale camera's covariance invertible.


def compute_colour_statistics(images: UInt8[np.ndarray, "n h w 3"]) -> ColourStatistics:
    """Returns the RGB mean and regularised covariance of every fourth row and column."""
    pixels = images[:, ::4, ::4].reshape(-1, 3).astype(np.float64)
    return pixels.mean(0), np.cov(pixels.T, bias=True) + _COVARIANCE_RIDGE * np.eye(3)


def fit_colour_transfer(source: ColourStatistics, target: ColourStatistics) -> ColourMap:
    """Fits the optimal transport map between two Gaussian colour distributions.

    Args:
        source: The statistics of the images to transform.
        target: The statistics that they should have afterwards.

    Returns:
        The affine map with the least mean squared displacement, of shape `(4, 3)`.

    References:
        Pitié and Kokaram, "The linear Monge-Kantorovitch linear colour mapping", 2007.
    """
    source_mean, source_covariance = source
    target_mean, target_covariance = target
    root = _compute_matrix_sqrt(source_covariance)
    inverse_root = np.linalg.inv(root)
    matrix = inverse_root @ _compute_matrix_sqrt(root @ target_covariance @ root) @ inverse_root
    return np.vstack([matrix, target_mean - source_mean @ matrix]).astype(np.float32)


def augment(
    keys: Array, images: UInt8[Array, "n h w 3"], colours: Float[Array, "n 4 3"], settings: Augment
) -> Float[Array, "n h w 3"]:
    """Applies a random flip, translation, colour jitter and random erasing to each image.

    Args:
        keys: One PRNG key per image, of shape `(n,)`.
        images: uint8 RGB images of shape `(n, h, w, 3)`.
        colours: One affine colour map per image, of shape `(n, 4, 3)`, applied as
            `rgb @ map[:3] + map[3]`. `np.eye(4, 3)` is the identity.
        settings: The `augment` section of the config.

    Returns:
        float32 images of shape `(n, h, w, 3)`, with values in [0, 255].

    References:
        Zhong et al., "Random Erasing Data Augmentation", AAAI 2020.
    """

    def augment_image(key: Array, image: Array, colour_map: Array) -> Array:
        flip, shift, jitter, erase = jnp.split(jax.random.uniform(key, (10,)), [1, 3, 5])
        image = jnp.where(settings.flip & (flip[0] < 0.5), image[:, ::-1], image)
        image = _translate_randomly(image, shift, settings.shift, FILL_VALUE)
        image = apply_colour_map(image, colour_map, 1 + settings.jitter * (2 * jitter - 1))
        return _erase_rectangle(image, erase[0] < settings.erase, erase[1:], FILL_VALUE)

    return jax.vmap(augment_image)(keys, images, colours)


def augment_feature_maps(
    keys: Array,
    feature_maps: Float[Array, "n h w c"],
    fill_values: Float[Array, "n c"],
    settings: Augment,
) -> Float[Array, "n h w c"]:
    """Applies a random translation by whole cells and random erasing to each feature map.

    Args:
        keys: One PRNG key per feature map, of shape `(n,)`.
        feature_maps: Activations of shape `(n, h, w, c)`.
        fill_values: The value of each map's erased cells, of shape `(n, c)`.
        settings: The `augment` section of the config.

    Returns:
        float32 feature maps of shape `(n, h, w, c)`.
    """

    def augment_feature_map(key: Array, feature_map: Array, fill_value: Array) -> Array:
        shift, erase = jnp.split(jax.random.uniform(key, (7,)), [2])
        shifted = _translate_randomly(feature_map, shift, settings.shift, None).astype(jnp.float32)
        return _erase_rectangle(shifted, erase[0] < settings.erase, erase[1:], fill_value)

    return jax.vmap(augment_feature_map)(keys, feature_maps, fill_values)


def apply_colour_map(
    image: Array, colour_map: Array, jitter_factors: Array | Sequence[float] = (1.0, 1.0)
) -> Array:
    """Applies an affine colour map, and then scales brightness and contrast.

    Args:
        image: RGB values of shape `(..., 3)`.
        colour_map: A `ColourMap`, of shape `(4, 3)`.
        jitter_factors: The brightness factor and the contrast factor.

    Returns:
        float32 values of shape `(..., 3)`, clipped to [0, 255].
    """
    brightness, contrast = jitter_factors
    matrix = colour_map[:3] * brightness * contrast
    offset = (colour_map[3] * brightness - FILL_VALUE) * contrast + FILL_VALUE
    rgb = image.astype(jnp.float32)
    transformed = sum(rgb[..., channel, None] * matrix[channel] for channel in range(3))
    return jnp.clip(transformed + offset, 0, 255)


def _compute_matrix_sqrt(matrix: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "3 3"]:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return np.asarray(eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T)


def _translate_randomly(
    image: Array, uniforms: Float[Array, " 2"], max_width_fraction: float, fill_value: int | None
) -> Array:
    """Pads and crops at a random offset. A `fill_value` of None repeats the edge."""
    max_offset = round(max_width_fraction * image.shape[1])
    padding = [(max_offset, max_offset), (max_offset, max_offset), (0, 0)]
    if fill_value is None:
        padded = jnp.pad(image, padding, mode="edge")
    else:
        padded = jnp.pad(image, padding, constant_values=fill_value)
    top, left = (uniforms * (2 * max_offset + 1)).astype(jnp.int32)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def _erase_rectangle(
    image: Array, is_enabled: Array, uniforms: Float[Array, " 4"], fill_value: Array | int
) -> Array:
    """Fills a rectangle whose area, aspect ratio, top and left are set by `uniforms`."""
    size = jnp.array(image.shape[:2])
    fraction = _MIN_ERASED_FRACTION + uniforms[0] * (_MAX_ERASED_FRACTION - _MIN_ERASED_FRACTION)
    area = size.prod() * fraction
    aspect_ratio = _MAX_ERASED_ASPECT_RATIO ** (2 * uniforms[1] - 1)
    sides = jnp.minimum(jnp.sqrt(area * jnp.array([aspect_ratio, 1 / aspect_ratio])), size)
    start = uniforms[2:] * (size - sides)
    row_mask, column_mask = (
        (jnp.arange(length) >= start[axis]) & (jnp.arange(length) < start[axis] + sides[axis])
        for axis, length in enumerate(image.shape[:2])
    )
    return jnp.where((is_enabled & row_mask[:, None] & column_mask)[..., None], fill_value, image)
