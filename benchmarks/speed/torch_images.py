"""Loads image files through a PyTorch DataLoader, as the baselines do."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MEAN = torch.tensor((0.485, 0.456, 0.406))[:, None, None]
STD = torch.tensor((0.229, 0.224, 0.225))[:, None, None]
_BATCH_SIZE = 32  # On 2 cores, smaller batches and worker processes slow it down.


class ImageDataset(torch.utils.data.Dataset):
    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize((128, 256), Image.Resampling.BILINEAR))


def standardize_images(images: Tensor) -> Tensor:
    """Converts uint8 `(n, h, w, 3)` images to standardised NCHW in channels-last memory format."""
    return images.permute(0, 3, 1, 2).float().sub_(255 * MEAN).div_(255 * STD)


@torch.inference_mode()
def embed_files(network: Callable[[Tensor], Tensor], paths: Sequence[str | Path]) -> np.ndarray:
    loader = torch.utils.data.DataLoader(ImageDataset(paths), _BATCH_SIZE)
    features = torch.cat([network(standardize_images(images)) for images in loader])
    return torch.nn.functional.normalize(features).numpy()
