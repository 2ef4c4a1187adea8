"""Classifies directories from a sample of their images, by appearance and by background.

The thresholds were tuned on directories built from the training splits of Market-1501 and CUHK03,
with `benchmarks/reid/layout_inference.py`.
"""

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image

from cefl_jax.data import loading
from cefl_jax.data.records import read_file
from reid_core import images
from reid_core.errors import InputError

_Sample = list[UInt8[np.ndarray, "h w 3"]]
EmbedFunction = Callable[[_Sample], Float[np.ndarray, "n d"]]
"""Maps RGB images to re-ID embeddings."""

_MAX_SAMPLED_DIRECTORIES = 24  # Per classification.
_APPEARANCE_SAMPLE_SIZE = 12  # Images per directory.
_BACKGROUND_SAMPLE_SIZE = 48  # Images per directory.
_MAX_BACKGROUND_DIRECTORIES = 6  # Outer directories, and inner directories in each.
_MIN_SAMPLED_IMAGES = 8  # Over all directories. A smaller sample is not classified.
_TYPICAL_CAMERA_COUNT = 8  # More directories than this need stronger evidence to be cameras.
_MAX_UNVERIFIED_CAMERAS = 16  # Directories accepted as cameras if the sample is too small.

# Thresholds on the distance ratio: within a directory over between directories.
_MAX_ONE_PERSON_COLOUR_RATIO = 0.7  # Median, with colour descriptors.
_MAX_ONE_PERSON_EMBEDDING_RATIO = 0.76  # Median, with embeddings.
_MAX_ONE_PERSON_UPPER_RATIO = 0.88  # 80th percentile.
_MIN_SEVERAL_PEOPLE_RATIO = 0.87  # Median, for up to `_TYPICAL_CAMERA_COUNT` directories.
_MIN_SEVERAL_PEOPLE_STRICT_RATIO = 0.95  # Median, for more directories.
_MIN_CONFIDENT_COLOUR_RATIO = 0.98  # Median. Below it, one person in many cameras is possible.
_MIN_CONFIDENT_EMBEDDING_RATIO = 0.92  # The same, with embeddings.
_MIN_CONCLUSIVE_COLOUR_RATIO = 1.1  # Median. At or above it, embeddings are not computed.
# Background distance within an outer directory over that between outer directories.
_MAX_SAME_SCENE_RATIO = 0.6


class DirectoryContent(enum.Enum):
    """The number of people that each of several directories shows."""

    ONE_PERSON = enum.auto()
    SEVERAL_PEOPLE = enum.auto()
    PROBABLY_SEVERAL_PEOPLE = enum.auto()
    UNKNOWN = enum.auto()


def classify_directories(
    directories: Sequence[Sequence[str]], embed: EmbedFunction | None = None
) -> DirectoryContent:
    """Estimates whether each directory shows one person or several.

    Args:
        directories: The image paths in each directory.
        embed: Used if clothing colour alone is inconclusive.

    Returns:
        One classification for all the directories.
    """
    candidates = [paths for paths in directories if len(paths) > 1]
    samples = [
        _load_sample(paths, _APPEARANCE_SAMPLE_SIZE)
        for paths in _sample_items(candidates, _MAX_SAMPLED_DIRECTORIES)
    ]
    samples = [sample for sample in samples if len(sample) > 1]
    if len(samples) < 2 or sum(map(len, samples)) < _MIN_SAMPLED_IMAGES:
        are_few = len(directories) <= _MAX_UNVERIFIED_CAMERAS
        return DirectoryContent.SEVERAL_PEOPLE if are_few else DirectoryContent.UNKNOWN
    crops = list(itertools.chain(*samples))
    labels = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    ratios = _compute_distance_ratios(_compute_clothing_descriptors(crops), labels)
    max_one_person_ratio = _MAX_ONE_PERSON_COLOUR_RATIO
    min_confident_ratio = _MIN_CONFIDENT_COLOUR_RATIO
    if embed and np.median(ratios) < _MIN_CONCLUSIVE_COLOUR_RATIO:
        ratios = _compute_distance_ratios(embed(crops), labels)
        max_one_person_ratio = _MAX_ONE_PERSON_EMBEDDING_RATIO
        min_confident_ratio = _MIN_CONFIDENT_EMBEDDING_RATIO
    median_ratio, upper_ratio = np.quantile(ratios, [0.5, 0.8])
    are_many = len(directories) > _TYPICAL_CAMERA_COUNT
    if median_ratio >= (
        _MIN_SEVERAL_PEOPLE_STRICT_RATIO if are_many else _MIN_SEVERAL_PEOPLE_RATIO
    ):
        if median_ratio >= min_confident_ratio:
            return DirectoryContent.SEVERAL_PEOPLE
        return DirectoryContent.PROBABLY_SEVERAL_PEOPLE
    if median_ratio <= max_one_person_ratio and upper_ratio <= _MAX_ONE_PERSON_UPPER_RATIO:
        return DirectoryContent.ONE_PERSON
    return DirectoryContent.UNKNOWN


def is_outer_level_camera(directories: Mapping[tuple[str, str], Sequence[str]]) -> bool:
    """Returns whether, in `OUTER/INNER` directories, the background depends on the outer name.

    Args:
        directories: The image paths for each pair of outer and inner name.
    """
    from scipy.spatial.distance import pdist, squareform  # Most commands never need SciPy.

    keys_by_outer: dict[str, list[tuple[str, str]]] = {}
    for key in directories:
        keys_by_outer.setdefault(key[0], []).append(key)
    samples = {
        key: _load_sample(directories[key], _BACKGROUND_SAMPLE_SIZE)
        for keys in _sample_items(list(keys_by_outer.values()), _MAX_BACKGROUND_DIRECTORIES)
        for key in keys[:_MAX_BACKGROUND_DIRECTORIES]
    }
    scenes = {
        key: _compute_background_descriptors(sample)
        for key, sample in samples.items()
        if len(sample) > 1
    }
    # With too few images, the outer level is accepted unless an inner name recurs.
    are_inner_names_unique = len({inner for _, inner in directories}) == len(directories)
    if len(scenes) < 3:
        return are_inner_names_unique
    residuals = np.concatenate([scene - scene.mean(0) for scene in scenes.values()])
    whitening = np.linalg.cholesky(np.linalg.inv(np.cov(residuals.T) + 1e-3 * np.eye(12)))
    means = np.array([scene.mean(0) @ whitening for scene in scenes.values()])
    mean_variances = np.array(
        [(scene @ whitening).var(0, ddof=1).sum() / len(scene) for scene in scenes.values()]
    )
    distances = squareform(pdist(means, "sqeuclidean")) - mean_variances - mean_variances[:, None]
    same_outer, same_inner = (np.equal.outer(names, names) for names in np.array(list(scenes)).T)
    only_same_outer = same_outer & ~same_inner
    only_same_inner = same_inner & ~same_outer
    if not only_same_outer.any() or same_outer.all():
        return are_inner_names_unique
    between_outer = distances[only_same_inner if only_same_inner.any() else ~same_outer].mean()
    return bool(distances[only_same_outer].mean() < _MAX_SAME_SCENE_RATIO * between_outer)


def _sample_items[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:max_count]]


def _load_sample(paths: Sequence[str], max_count: int) -> _Sample:
    def load_image(path: str) -> np.ndarray | None:
        try:
            return images.resize_image(images.decode_image(read_file(path)), (256, 128))
        except (OSError, InputError):  # Reported later, when every image is validated.
            return None

    loaded = loading.map_with_prefetch(load_image, _sample_items(paths, max_count))
    return [pixels for pixels in loaded if pixels is not None]


def _compute_opponent_colours(crops: _Sample) -> Float[np.ndarray, "n 32 16 3"]:
    """Returns two log-chroma channels and the log-luminance, downsampled by 8."""
    thumbnails = np.stack([np.asarray(Image.fromarray(crop).reduce(8)) for crop in crops])
    to_opponent = np.array([[1, -1, 0], [-0.5, -0.5, 1], [1 / 3] * 3])
    return np.asarray(np.log(thumbnails + 16.0) @ to_opponent.T)


def _compute_clothing_descriptors(crops: _Sample) -> Float[np.ndarray, "n 18"]:
    """Returns the mean colour of six horizontal stripes in the centre of each crop."""
    colours = _compute_opponent_colours(crops)
    illumination = colours.mean((1, 2))[:, None] * [0.8, 0.8, 0.5]  # Mostly camera-dependent.
    stripes = colours[:, 5:29, 5:11].reshape(len(colours), 6, -1, 3).mean(2) - illumination
    stripes -= np.median(stripes, axis=0)
    # The signed square root keeps one saturated garment from dominating the distances.
    compressed: np.ndarray = np.sign(stripes) * np.sqrt(np.abs(stripes)) * [1, 1, 0.4]
    return compressed.reshape(len(stripes), -1)


def _compute_background_descriptors(crops: _Sample) -> Float[np.ndarray, "n 12"]:
    """Returns the mean colour of four horizontal stripes along the left and right edges."""
    edges = _compute_opponent_colours(crops)[:, :, [0, 1, -2, -1]]
    return np.reshape(edges.reshape(-1, 4, 32, 3).mean(2), (-1, 12))


def _compute_distance_ratios(
    descriptors: Float[np.ndarray, "n d"], labels: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " labels"]:
    """Returns each label's upper-quartile distance over the median distance between labels.

    The upper quartile is a distance between two people even if a directory shows only two.
    """
    from scipy.spatial.distance import pdist, squareform

    between = float(np.median(squareform(pdist(descriptors))[labels[:, None] != labels]))
    within = [np.quantile(pdist(descriptors[labels == label]), 0.75) for label in np.unique(labels)]
    return np.asarray((np.array(within) + 1e-6) / (between + 1e-6))
