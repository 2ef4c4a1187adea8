"""Builds a validation split without labels, so that few people are on both sides of it.

Images are clustered coarsely by appearance, and whole groups are held out.
"""

from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from cefl_jax.adaptation.gain_estimation import Embeddings, Labels, Mask
from cefl_jax.data.records import Crops
from cefl_jax.retrieval.features import centre_by_camera, normalise, sums_by_label
from cefl_jax.retrieval.neighbours import top_k

MAX_EVALUATION_IMAGES = 2000  # Every candidate model embeds these.
MAX_HELD_OUT_FRACTION = 0.5  # Of the images, including labelled ones.
_VALIDATION_FRACTION = 0.2  # Of the images.
_MAX_VALIDATION_IMAGES = 700
_MAX_LINKAGE_POINTS = 4000  # Hierarchical clustering needs the distance of every pair.
# As a fraction of the median distance. A high value is safe: it seldom splits a person.
_LINKAGE_THRESHOLD = 0.75


class ValidationSplit(NamedTuple):
    """The images on which candidate models are calibrated and evaluated."""

    crops: Crops
    validation_mask: Mask
    """The crops that are excluded from training and calibration."""
    evaluation_mask: Mask
    """Validation crops, which are the queries, and other crops as distractors."""
    labelled: tuple[Crops, Mask] | None
    """Labelled images, which replace the evaluation crops, and the mask of their queries."""

    @property
    def is_large(self) -> bool:
        """Whether the data set is large enough to trust the trained weights more."""
        return len(self.crops) > 2 * MAX_EVALUATION_IMAGES


def group_by_appearance(embeddings: Embeddings, crops: Crops, rng: np.random.Generator) -> Labels:
    """Clusters the crops coarsely, by average linkage on cosine distance.

    Args:
        embeddings: One for each crop.
        crops: Supplies cameras and tracks. A track is never split.
        rng: Samples the points to cluster. The others join their nearest point's group.

    Returns:
        The group of each crop.
    """
    track_indices = crops.track_numbers()
    keys = np.where(track_indices >= 0, track_indices, -1 - np.arange(len(crops)))
    unique_keys, point_indices = np.unique(keys, return_inverse=True)
    if len(unique_keys) < 2:
        return point_indices
    centred = centre_by_camera(embeddings, crops.camera_numbers())
    points = normalise(sums_by_label(centred, point_indices, len(unique_keys)))
    sample = points[rng.permutation(len(points))[:_MAX_LINKAGE_POINTS]]
    distances = squareform(np.maximum(1 - sample @ sample.T, 0), checks=False)
    dendrogram = hierarchy.linkage(distances, "average")
    threshold = _LINKAGE_THRESHOLD * np.median(distances)
    groups: Labels = hierarchy.fcluster(dendrogram, threshold, "distance") - 1
    nearest: Labels = top_k(points, sample, 1).indices[point_indices, 0]
    return np.asarray(groups[nearest])


def select_validation_mask(groups: Labels, labelled_mask: Mask, rng: np.random.Generator) -> Mask:
    """Returns a mask of random whole groups, with up to a fifth of the images.

    Args:
        groups: The group of each image.
        labelled_mask: Images to hold out as well. The first option that leaves half of the images
            for training applies: add their groups, add only them, or hold out nothing else.
        rng: Samples the groups.
    """
    max_images = int(min(_VALIDATION_FRACTION * len(groups), _MAX_VALIDATION_IMAGES))
    random_mask = sample_groups(groups, max_images, rng)
    options = (
        random_mask | np.isin(groups, groups[labelled_mask]),
        random_mask | labelled_mask,
        labelled_mask,
    )
    return next((mask for mask in options if mask.mean() <= MAX_HELD_OUT_FRACTION), random_mask)


def select_evaluation_mask(groups: Labels, validation_mask: Mask, rng: np.random.Generator) -> Mask:
    """Returns a mask of whole groups, with at most `MAX_EVALUATION_IMAGES` images.

    Args:
        groups: The group of each image.
        validation_mask: These images are sampled first, up to half of the limit.
        rng: Samples the groups.
    """
    half_limit = MAX_EVALUATION_IMAGES // 2
    train_mask = ~validation_mask
    mask = np.zeros(len(groups), bool)
    mask[validation_mask] = sample_groups(groups[validation_mask], half_limit, rng)
    remaining_count = MAX_EVALUATION_IMAGES - int(mask.sum())
    mask[train_mask] = sample_groups(groups[train_mask], remaining_count, rng)
    if not mask[train_mask].any():  # One group has nearly all the images.
        mask[rng.permutation(np.flatnonzero(train_mask))[:half_limit]] = True
    return mask


def sample_groups(groups: Labels, max_images: int, rng: np.random.Generator) -> Mask:
    """Returns a mask of random whole `groups`, with at most `max_images` images in total."""
    sizes = np.bincount(groups)
    selected_groups = []
    remaining_count = max_images
    for group in rng.permutation(len(sizes)):
        if sizes[group] <= remaining_count:
            selected_groups.append(group)
            remaining_count -= sizes[group]
    return np.isin(groups, selected_groups)
