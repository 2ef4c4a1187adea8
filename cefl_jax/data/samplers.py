"""Batch samplers. Each returns an epoch of training set indices, of shape `(steps, batch)`."""

import numpy as np
from jaxtyping import Int

Batches = Int[np.ndarray, "steps batch"]


def shuffled(rng: np.random.Generator, count: int, steps: int, batch: int) -> Batches:
    """Samples uniformly without replacement, and reshuffles after each pass over the images.

    Args:
        rng: The random generator.
        count: The number of images.
        steps: The number of batches.
        batch: The batch size.

    Returns:
        Indices below `count`, of shape `(steps, batch)`.

    >>> indices = shuffled(np.random.default_rng(0), count=6, steps=2, batch=3)
    >>> indices.shape, sorted(indices.ravel().tolist())
    ((2, 3), [0, 1, 2, 3, 4, 5])
    """
    return _sample_batches(rng, np.arange(count), steps, batch)


def balanced(
    rng: np.random.Generator, labels: Int[np.ndarray, " n"], steps: int, batch: int, instances: int
) -> Batches:
    """Samples P labels per batch and K images per label (PK sampling).

    Args:
        rng: The random generator.
        labels: Each image's label, of shape `(n,)`. The label -1 is never sampled.
        steps: The number of batches.
        batch: The batch size, a multiple of `instances`.
        instances: K. The images of a label with fewer are repeated.

    Returns:
        Image indices of shape `(steps, batch)`.

    References:
        Hermans et al., "In Defense of the Triplet Loss for Person Re-Identification", 2017.
    """
    order = np.argsort(labels, kind="stable")
    unique_labels, starts = np.unique(labels[order], return_index=True)
    groups = np.split(order, starts[1:])
    sampled = _sample_batches(rng, np.flatnonzero(unique_labels >= 0), steps, batch // instances)
    indices = [np.resize(rng.permutation(groups[group]), instances) for group in sampled.ravel()]
    return np.reshape(indices, (steps, batch))


def paired(
    rng: np.random.Generator,
    neighbours: Int[np.ndarray, "n k"],
    cameras: Int[np.ndarray, " n"],
    steps: int,
    batch: int,
) -> Batches:
    """Samples anchors, each followed by one of its neighbours, from another camera if possible.

    Images without neighbours are sampled only if no image has any, and are paired with themselves.

    Args:
        rng: The random generator.
        neighbours: Each image's neighbours, of shape `(n, k)`, padded with `n`.
        cameras: Each image's camera index, of shape `(n,)`.
        steps: The number of batches.
        batch: The batch size.

    Returns:
        Image indices of shape `(steps, batch)`, with the anchors in the even columns.
    """
    image_count = len(neighbours)
    eligible = np.flatnonzero(neighbours[:, 0] < image_count)
    if not len(eligible):
        eligible = np.arange(image_count)
    anchors = _sample_batches(rng, eligible, steps, -(-batch // 2)).ravel()
    candidates = np.where(neighbours[anchors] < image_count, neighbours[anchors], anchors[:, None])
    is_other_image = candidates != anchors[:, None]
    is_other_camera = cameras[candidates] != cameras[anchors, None]
    priorities = 1.0 * is_other_image + is_other_camera + rng.random(candidates.shape)
    positives = candidates[np.arange(len(anchors)), priorities.argmax(1)]
    return np.stack([anchors, positives], axis=1).reshape(steps, -1)[:, :batch]


def _sample_batches(
    rng: np.random.Generator, items: Int[np.ndarray, " n"], steps: int, batch_size: int
) -> Batches:
    """Splits repeated shuffles of `items` into batches, and drops each shuffle's remainder."""
    if len(items) < batch_size:
        return np.stack([np.resize(rng.permutation(items), batch_size) for _ in range(steps)])
    batches_per_pass = len(items) // batch_size
    pass_count = -(-steps // batches_per_pass)
    passes = [rng.permutation(items)[: batches_per_pass * batch_size] for _ in range(pass_count)]
    return np.concatenate(passes).reshape(-1, batch_size)[:steps]
