"""Adaptation without backpropagation: camera centring, LDA on clusters and per-camera maps."""

import dataclasses
from typing import Any

import numpy as np

from cefl_jax.data.loading import Pixels
from cefl_jax.data.records import Crops
from cefl_jax.embedder import Embedder
from cefl_jax.models.calibration import Calibration, apply_calibration_batched
from cefl_jax.models.model import Model
from cefl_jax.retrieval.features import compute_camera_means, normalise, sums_by_label
from cefl_jax.training.loop import Trained
from cefl_jax.training.pseudo_labels import assign_pseudo_labels
from cefl_jax.training.recipe import Outcome, Recipe
from cefl_jax.training.runs import Run
from reid_core.settings import at_least, between
from topo_gait import LDA

# The weight of the global mean in each camera's mean, in images. It regularises small cameras.
_PRIOR_IMAGE_COUNT = 10
_OUTPUT_DIM_FRACTION = 1 / 6  # The LDA's output dimension, as a fraction of its input's.
_MIN_OUTPUT_DIM = 64  # The lower bound of that dimension.
_CAMERA_CLASSIFIER_SHRINKAGE = 0.1  # Of the within-camera covariance, from 0 to 1.


class InstantRecipe(Recipe):
    """Embeds the images once, and fits a calibration of the embeddings in closed form."""

    shrinkage: float = between(0, 1, 0.6)
    """The shrinkage of the LDA's within-cluster covariance."""
    ridge: float = at_least(0.01, 0.3)
    """The ridge penalty that pulls each camera's linear map towards the identity, in images per
    dimension."""
    rounds: int = between(0, 10, 2)
    """The number of rounds of clustering and fitting. 0 only subtracts the camera means."""
    reads = ()

    def trainer(self, run: Run) -> None:
        return None

    def finish(self, run: Run, trained: Trained[Any]) -> Outcome:
        model = run.model()
        crops = run.dataset.train.unlabelled()
        embeddings = Embedder(model).embed_pixels(Pixels(crops, model.architecture.size))
        return Outcome(calibrate_model(model, embeddings, crops, self))


def calibrate_model(
    model: Model, embeddings: np.ndarray, crops: Crops, settings: InstantRecipe
) -> Model:
    """Returns `model` with a calibration that is fitted to its `(n, d)` embeddings of `crops`."""
    calibration = fit_calibration(embeddings, crops, settings)
    return dataclasses.replace(model, calibration=calibration, cameras=crops.camera_names())


def fit_calibration(embeddings: np.ndarray, crops: Crops, settings: InstantRecipe) -> Calibration:
    """Fits camera means, and then alternates between clustering and fitting the projections.

    Args:
        embeddings: `(n, d)` L2-normalised, uncalibrated embeddings.
        crops: The n crops, which provide cameras and tracks.
        settings: The shrinkage, the ridge penalty and the number of rounds.

    Returns:
        The calibration. It only centres by camera if there are too few clusters for an LDA.
    """
    cameras = crops.camera_numbers()
    embedding_dim = embeddings.shape[1]
    output_dim = max(_MIN_OUTPUT_DIM, round(_OUTPUT_DIM_FRACTION * embedding_dim))
    output_dim = min(embedding_dim, output_dim)
    calibration = _fit_camera_centring(embeddings, cameras)
    centred = normalise(embeddings - calibration.camera_means[cameras])
    for _ in range(settings.rounds):
        current_embeddings = apply_calibration_batched(calibration, embeddings, cameras)
        labels, _, cluster_count = assign_pseudo_labels(current_embeddings, crops)
        if cluster_count < 2 * output_dim:  # The LDA would overfit to the training identities.
            break
        is_clustered = labels >= 0
        labels = labels[is_clustered]
        lda = LDA(shrinkage=settings.shrinkage).fit(centred[is_clustered], labels)
        projection = np.asarray(lda.projection_[:, :output_dim], np.float32)
        projected = normalise(centred[is_clustered] @ projection)
        camera_maps = _fit_camera_maps(
            projected, labels, cameras[is_clustered], cameras.max() + 1, settings.ridge
        )
        calibration = calibration._replace(projection=projection, camera_maps=camera_maps)
    return calibration


def fit_camera_classifier(
    features: np.ndarray, cameras: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a linear (LDA) classifier that predicts the camera of an image.

    Args:
        features: `(n, d)` features.
        cameras: `(n,)` camera indices.
        means: `(c, d)` mean feature of each camera.

    Returns:
        `(d, c)` weights and `(c,)` biases, which give log-likelihoods up to a shared term.
    """
    if len(means) == 1:
        return np.zeros(means.T.shape), np.zeros(1)
    lda = LDA(shrinkage=_CAMERA_CLASSIFIER_SHRINKAGE).fit(features, cameras)
    centroids = lda.transform(means)
    weights = lda.projection_ @ centroids.T
    return weights, -lda.mean_ @ weights - np.square(centroids).sum(1) / 2


def _fit_camera_centring(embeddings: np.ndarray, cameras: np.ndarray) -> Calibration:
    """Returns a calibration with camera means and a camera classifier, but no projection."""
    means = compute_camera_means(embeddings, cameras, _PRIOR_IMAGE_COUNT)
    weights, bias = fit_camera_classifier(embeddings, cameras, means)
    bias += np.log(np.bincount(cameras))
    arrays = means, weights, bias, np.eye(embeddings.shape[1]), np.empty(0)
    return Calibration(*(np.asarray(array, np.float32) for array in arrays))


def _fit_camera_maps(
    features: np.ndarray, labels: np.ndarray, cameras: np.ndarray, camera_count: int, ridge: float
) -> np.ndarray:
    """Returns `(camera_count, d, d)` linear maps, each fitted by ridge regression.

    An image's regression target is the centroid of its cluster's images from the other cameras.
    """
    cluster_count = labels.max() + 1
    cluster_sums = sums_by_label(features, labels, cluster_count)
    cluster_sizes = np.bincount(labels)
    identity = np.eye(features.shape[1], dtype=np.float32)
    penalty = ridge * len(identity) * identity
    maps = []
    for camera in range(camera_count):
        camera_features = features[cameras == camera]
        camera_labels = labels[cameras == camera]
        sizes_in_camera = np.bincount(camera_labels, minlength=cluster_count)
        is_cross_camera = (cluster_sizes > sizes_in_camera)[camera_labels]
        other_sums = cluster_sums - sums_by_label(camera_features, camera_labels, cluster_count)
        inputs = camera_features[is_cross_camera]
        residuals = normalise(other_sums[camera_labels[is_cross_camera]]) - inputs
        maps.append(identity + np.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ residuals))
    return np.stack(maps)
