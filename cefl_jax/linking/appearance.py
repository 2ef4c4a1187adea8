"""Track embeddings without their cameras' bias, and without the variation within one person."""

import dataclasses

import numpy as np
from jaxtyping import Float

from cefl_jax.linking.neighbours import Embeddings
from cefl_jax.linking.tracks import CropEmbeddings, Indices, Mask, Values
from cefl_jax.retrieval.features import normalise, sums_by_label

_DEFAULT_CROP_DISTANCE = 0.45  # Typical of re-ID models. Used if every track has a single crop.
_MIN_CROP_DISTANCE = 0.15  # Crops that differ less are near copies, and say nothing of the model.
_PRIOR_TRACKS = 4  # The weight of all cameras' crop distance in each camera's.
_MIN_RETAINED_MEAN = 0.15  # Fraction of the mean of all cameras that is not subtracted.
_MIN_SPREAD = 0.6  # Of the tracks, relative to their mean's norm. Below it, less is retained.
_MIN_WITHIN_VARIANCE = 0.01  # Of a track's crops. A poster's vary less, and so do its tracks.
_MAX_COPY_SAMPLES = 200  # Tracks with which all are compared to find copies.
_MAX_COPY_DISTANCE = 0.02  # Squared, as a fraction of that between the most different tracks.
_MAX_DIM = 128  # Principal components in which tracks are compared.
_MAX_PCA_SAMPLES = 5000  # Tracks from which they are estimated.
_CROPS_PER_CHUNK = 20_000  # Bounds the memory of centring.
_MATCHES_PER_DIRECTION = 8  # Matches needed to estimate one direction of within-person variation.
_WHITENING_SHRINKAGE = 0.3  # Added to that variation, in units of its mean eigenvalue.


@dataclasses.dataclass(frozen=True)
class TrackAppearance:
    """One row for each track. Tracks without crops have zeros."""

    embeddings: Embeddings
    """Camera-centred and L2-normalised."""
    crop_counts: Indices
    crop_distances: Values
    """The median cosine distance between two crops of one track, in each track's camera."""

    @property
    def has_crops(self) -> Mask:
        """Whether each track has an embedding."""
        return self.crop_counts > 0


def compute_track_appearance(crops: CropEmbeddings, domains: Indices) -> TrackAppearance:
    """Averages each track's crops, after subtracting its domain's mean.

    Args:
        crops: The embeddings.
        domains: Each track's camera, or another index of tracks that share lighting and background.
    """
    track_count = len(domains)
    crop_counts = np.bincount(crops.tracks, minlength=track_count)
    means = sums_by_label(crops.embeddings, crops.tracks, track_count)
    means /= np.maximum(crop_counts, 1)[:, None]
    # A poster's many tracks would otherwise determine its camera's statistics.
    is_copy = _detect_copies(means, crop_counts > 0)
    means[is_copy] = 0
    distinct_counts = np.where(is_copy, 0, crop_counts)
    biases = _estimate_domain_biases(means, distinct_counts, domains)
    del means
    sums = np.zeros((track_count, crops.embeddings.shape[1]), np.float32)
    for start in range(0, len(crops.tracks), _CROPS_PER_CHUNK):
        tracks = crops.tracks[start : start + _CROPS_PER_CHUNK]
        centred = crops.embeddings[start : start + _CROPS_PER_CHUNK] - biases[domains[tracks]]
        present, positions = np.unique(tracks, return_inverse=True)
        sums[present] += sums_by_label(normalise(centred), positions, len(present))
    crop_distances = _estimate_crop_distances(sums, distinct_counts, domains)
    return TrackAppearance(_reduce_dimension(sums), crop_counts, crop_distances)


def whiten_appearance(appearance: TrackAppearance, identities: Indices) -> TrackAppearance:
    """Shrinks the main directions in which the tracks of one identity differ.

    Only directions that many identities share are used, so a wrong link does not confirm itself.
    This is within-class covariance normalisation (Hatch et al., Interspeech 2006) of low rank.
    """
    embeddings = appearance.embeddings[appearance.has_crops]
    _, labels, sizes = np.unique(
        identities[appearance.has_crops], return_inverse=True, return_counts=True
    )
    rank = min(int((sizes - 1).clip(max=3).sum()) // _MATCHES_PER_DIRECTION, embeddings.shape[1])
    if not rank:
        return appearance
    means = sums_by_label(embeddings, labels, len(sizes)) / sizes[:, None].astype(np.float32)
    residuals = embeddings - means[labels]
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    variances = variances.clip(variances[-rank]) + _WHITENING_SHRINKAGE * variances.mean() + 1e-9
    whitened = normalise(appearance.embeddings @ (directions / np.sqrt(variances)))
    return dataclasses.replace(appearance, embeddings=whitened)


def _detect_copies(means: Embeddings, has_crops: Mask) -> Mask:
    """Marks the tracks that nearly equal an earlier one of a sample of the tracks."""
    sample = np.flatnonzero(has_crops)
    sample = sample[:: len(sample) // _MAX_COPY_SAMPLES + 1]
    squared_norms = np.vecdot(means, means)
    distances = squared_norms[:, None] + squared_norms[sample] - 2 * (means @ means[sample].T)
    is_near = distances < _MAX_COPY_DISTANCE * np.quantile(distances[sample], 0.99)
    return np.asarray((is_near & (sample < np.arange(len(means))[:, None])).any(1))


def _estimate_domain_biases(
    means: Embeddings, crop_counts: Indices, domains: Indices
) -> Float[np.ndarray, "domains dim"]:
    squared_norms = np.vecdot(means, means)
    sizes = np.bincount(domains, crop_counts > 0)
    domain_means = sums_by_label(means, domains, len(sizes)) / np.maximum(sizes, 1)[:, None]
    track_count = sizes.sum()
    overall_mean = sizes @ domain_means / track_count
    within_scatters = np.bincount(domains, crop_counts * (1 - squared_norms))
    within_counts = np.bincount(domains, np.maximum(crop_counts - 1, 0))
    within_variance = within_scatters.sum() / max(within_counts.sum(), 1)

    # James-Stein shrinkage: part of a domain's deviation is due to who happens to be in it.
    scatters = np.bincount(domains, squared_norms) - sizes * np.vecdot(domain_means, domain_means)
    pooled_variance = scatters.sum() / max(track_count - np.count_nonzero(sizes), 1)
    deviations = domain_means - overall_mean
    squared_deviations = np.maximum(np.vecdot(deviations, deviations), 1e-9)
    sampling_variances = pooled_variance * (1 / np.maximum(sizes, 1) - 1 / track_count)
    factors = np.maximum(1 - sampling_variances / squared_deviations, 0) * sizes / (sizes + 1)
    domain_variances = (within_scatters + within_variance) / (within_counts + 1)
    factors *= 1 - _weigh_single_person(scatters / np.maximum(sizes - 1, 1), domain_variances)

    total_variance = squared_norms.sum() / track_count - overall_mean @ overall_mean
    # Among people in uniform, a fixed fraction of the mean would outweigh their differences.
    spread = np.sqrt(max(total_variance, 0) / max(overall_mean @ overall_mean, 1e-9))
    retained = max(1 / (track_count**0.5 + 1), _MIN_RETAINED_MEAN) * min(spread / _MIN_SPREAD, 1)
    retained = max(retained, float(_weigh_single_person(total_variance, within_variance)))
    biases = (1 - retained) * overall_mean + factors[:, None] * deviations
    return np.asarray(biases, np.float32)


def _weigh_single_person(between_variance: Values, within_variance: Values) -> Values:
    """Is near 1 if tracks differ less than one track's crops do.

    Their mean is then one person's appearance, and subtracting it would leave only noise.
    """
    ratio = np.maximum(between_variance, 0) / np.maximum(within_variance, _MIN_WITHIN_VARIANCE)
    return np.asarray(1 / (1 + (2 * ratio) ** 3))


def _estimate_crop_distances(sums: Embeddings, crop_counts: Indices, domains: Indices) -> Values:
    has_pairs = crop_counts > 1
    if not has_pairs.any():
        return np.full(len(sums), _DEFAULT_CROP_DISTANCE)
    pair_counts = (crop_counts * (crop_counts - 1))[has_pairs]
    distances = 1 - (np.vecdot(sums, sums) - crop_counts)[has_pairs] / pair_counts
    prior = np.full(_PRIOR_TRACKS, np.median(distances))
    medians = [
        np.median(np.append(distances[domains[has_pairs] == domain], prior))
        for domain in range(domains.max() + 1)
    ]
    return np.asarray(np.maximum(medians, _MIN_CROP_DISTANCE)[domains])


def _reduce_dimension(sums: Embeddings) -> Embeddings:
    if sums.shape[1] <= _MAX_DIM:
        return normalise(sums)
    sample = normalise(sums[:: len(sums) // _MAX_PCA_SAMPLES + 1])
    if len(sample) <= _MAX_DIM:
        return normalise(sums @ np.linalg.qr(sample.T)[0])
    return normalise(sums @ np.linalg.eigh(sample.T @ sample)[1][:, -_MAX_DIM:])
