"""The backbone interface: layers, input statistics, stages and checkpoint tensor names."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jax import Array

from reid_core.settings import Settings

if TYPE_CHECKING:
    from cefl_jax.models.layers import Training
    from cefl_jax.models.stage import Stage

Tensors = dict[str, np.ndarray]
"""A state dict: arrays by dotted name, in PyTorch's layout."""
Size = tuple[int, int]
"""`(height, width)`."""

NORM_EPSILON = 1e-5  # Added to the variance in BatchNorm and InstanceNorm, as in PyTorch.

# Flax names of a network's submodules. They are stored in model files and checkpoints.
STAGE_PREFIX = "stages_"
GLOBAL_HEAD = "global_head"
ERASED_HEAD = "erased_head"


def get_numbered_tensors(tensors: Tensors, name_template: str) -> list[np.ndarray]:
    """Returns the tensors named `name_template.format(i)` for consecutive `i` from 0."""
    names = map(name_template.format, itertools.count())
    return [tensors[name] for name in itertools.takewhile(tensors.__contains__, names)]


class Backbone(Settings):
    """Maps images to feature maps. A subclass's settings are stored with each model."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    """The RGB mean that standardises the input, for values from 0 to 1. Defaults to ImageNet's."""
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    """The RGB standard deviation, on the same scale."""
    stages: ClassVar[int] = 1
    """The number of stages. `train.frozen_stages` freezes the first ones."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Regular expression substitutions from a checkpoint's tensor names to this backbone's. A
    tensor whose name becomes empty is dropped."""
    he_initialised: ClassVar[bool] = False
    """Whether to draw He-initialised weights in NumPy, which needs no compilation. It is valid only
    for the layers in `cefl_jax.models.layers`."""

    def prefers_onnxruntime(self) -> bool:
        """Returns whether a CPU embeds faster in onnxruntime. Only built-in backbones are asked."""
        return False

    def __call__(self, stage: "Stage", x: Array, training: "Training | None") -> Array:
        """Applies one stage. Create layers inline, as in a compact Flax module.

        Args:
            stage: The enclosing Flax module, with the stage's `index` and the `architecture`.
            x: The previous stage's output. The first stage gets standardised `(n, h, w, 3)` images.
            training: `None` in inference and in a frozen stage. Pass it to `BatchNorm`.

        Returns:
            The stage's output. The last stage must return `(n, h, w, c)` feature maps.
        """
        raise NotImplementedError

    def recognise(self, tensors: Tensors) -> dict[str, Any] | None:
        """Detects whether a checkpoint belongs to this backbone.

        By default every checkpoint is tried, and is accepted if all names and shapes match.

        Args:
            tensors: The checkpoint's tensors, after `renames`.

        Returns:
            The `Architecture` fields that the tensors imply, or `None` for another backbone's.
        """
        return {}

    def resized(self, tensors: Tensors, old: Size | None, new: Size) -> Tensors:
        """Adapts tensors whose shape depends on the input size, such as position embeddings.

        Args:
            tensors: The network's tensors by name.
            old: The `(height, width)` that they are for; `None` if a checkpoint does not tell.
            new: The new `(height, width)`.

        Returns:
            The tensors for `new`. By default they are unchanged.
        """
        return tensors
