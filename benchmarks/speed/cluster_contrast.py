"""Cluster Contrast (Dai et al., 2021) in PyTorch, with the settings published for Market-1501.

It keeps the initial model's pooling and head, so that both methods start from the same mAP. It uses
this package's sparse Jaccard distance and sampler, which can only make it faster.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from benchmarks.speed import torch_images
from benchmarks.speed.baseline_imports import load_torchreid_module
from cefl_jax.data import samplers
from cefl_jax.models.model import Model
from cefl_jax.models.tensor_conversion import to_tensors
from cefl_jax.retrieval.clustering import cluster
from cefl_jax.retrieval.features import normalise, sums_by_label

EPOCHS = 50
STEPS_PER_EPOCH = 200
BATCH_SIZE = 256
INSTANCES = 16  # Images per cluster in a batch.
DBSCAN_EPS = 0.6  # In Jaccard distance.
TEMPERATURE = 0.05  # Of the contrastive softmax.
MOMENTUM = 0.1  # The weight of a centroid's old value in each update.
LEARNING_RATE = 3.5e-4
WEIGHT_DECAY = 5e-4
DECAY_EPOCHS = 20  # The learning rate falls tenfold at this interval.
_PADDING = 10  # Pixels on each side, before the random crop.

Embed = Callable[[Sequence[str | Path]], np.ndarray]


def to_torchreid_network(model: Model) -> nn.Module:
    """Returns torchreid's OSNet with the model's weights. It outputs features in training too."""
    osnet = load_torchreid_module("reid/models/osnet.py")
    network = getattr(osnet, model.architecture.backbone)(1, pretrained=False)
    network.classifier = nn.Identity()
    tensors = {
        name.replace("global_head.linear", "fc.0").replace("global_head.norm", "fc.1"): tensor
        for name, tensor in to_tensors(model.variables).items()
    }
    network.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    return network.to(memory_format=torch.channels_last)


class AugmentedDataset(torch_images.ImageDataset):
    def __getitem__(self, index: int) -> np.ndarray:
        image = super().__getitem__(index)
        draws = torch.rand(8).tolist()
        height, width = image.shape[:2]
        image = image[:, ::-1] if draws[0] < 0.5 else image
        padded = np.pad(image, [(_PADDING, _PADDING)] * 2 + [(0, 0)])
        top, left = (int(draw * (2 * _PADDING + 1)) for draw in draws[1:3])
        image = padded[top : top + height, left : left + width]
        if draws[3] < 0.5:
            area = height * width * (0.02 + 0.38 * draws[4])
            aspect = 0.3 + 3 * draws[5]
            erased_height = min(round(math.sqrt(area * aspect)), height)
            erased_width = min(round(math.sqrt(area / aspect)), width)
            top = int(draws[6] * (height - erased_height))
            left = int(draws[7] * (width - erased_width))
            mean_pixel = 255 * torch_images.MEAN.ravel().numpy()
            image[top : top + erased_height, left : left + erased_width] = mean_pixel
        return image


def train_model(model: Model, paths: Sequence[str]) -> Iterator[tuple[int, Embed]]:
    """Yields, after each step, the step count and a function that embeds with those weights."""
    torch.manual_seed(0)
    network = to_torchreid_network(model)
    rng = np.random.default_rng(0)
    steps = itertools.count(1)
    optimiser = torch.optim.Adam(
        network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, DECAY_EPOCHS, 0.1)

    def embed_files(images: Sequence[str | Path]) -> np.ndarray:
        return torch_images.embed_files(network.eval(), images)

    for _ in range(EPOCHS):
        features = embed_files(paths)
        labels, _, count = cluster(features, radius=DBSCAN_EPS)
        centroids = torch.tensor(normalise(sums_by_label(features, labels, count)))
        batches = samplers.balanced(rng, labels, STEPS_PER_EPOCH, BATCH_SIZE, INSTANCES)
        loader = torch.utils.data.DataLoader(
            AugmentedDataset(paths), batch_sampler=batches.tolist()
        )
        for indices, images in zip(batches, loader, strict=True):
            targets = torch.tensor(labels[indices], dtype=torch.long)
            batch = normalize(network.train()(torch_images.standardize_images(images)))
            optimiser.zero_grad()
            cross_entropy(batch @ centroids.T / TEMPERATURE, targets).backward()
            optimiser.step()
            _update_centroids(centroids, batch.detach(), targets)
            yield next(steps), embed_files
        schedule.step()


def _update_centroids(centroids: Tensor, features: Tensor, targets: Tensor) -> None:
    for feature, target in zip(features, targets.tolist(), strict=True):
        centroids[target] = normalize(feature.lerp(centroids[target], MOMENTUM), dim=0)
