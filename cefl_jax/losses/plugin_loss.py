"""The base class and the inputs of plug-in losses, which are added to a recipe's loss."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from reid_core.settings import Settings, at_least

if TYPE_CHECKING:
    from cefl_jax.models.network import Features
    from cefl_jax.training.trainer import Progress


class LossInputs(NamedTuple):
    """The global batch of n images, gathered from all devices."""

    embeddings: Float[Array, "n d"]
    """`(n, d)` L2-normalised embeddings."""
    cameras: Int[Array, " n"]
    """`(n,)` camera indices, from 0."""
    labels: Int[Array, " n"] | None
    """`(n,)` identities in `pretrain`, pseudo-labels in `cluster`, and `None` in `cefl`."""
    rows: Int[Array, " n"]
    """`(n,)` indices of the images in the training set."""
    features: "Features"
    """The heads' unnormalised outputs, each of shape `(n, views, width)`.

    View 0 is the image itself. CEFL adds a style-transferred view if `positives` provides one.
    """
    weights: dict[str, Array]
    """This loss's trainable parameters, with the structure that `initial_weights` returned."""
    progress: "Progress"
    """The step's `Progress`, which includes its PRNG key."""
    teacher: "Features | None" = None
    """For a loss that `uses_teacher`, the EMA model's `features`, without a gradient. It runs in
    inference mode, on its own augmentation of the same images."""


class Loss(Settings):
    """A plug-in loss term. It is added to the recipe's loss, and logged as its own curve."""

    weight: float = at_least(0, 1.0)
    """The weight of this term in the total loss. 0 disables it."""
    uses_teacher: ClassVar[bool] = False
    """Set it to receive `batch.teacher`. It needs `train.average`, and one more forward pass."""

    def __call__(self, batch: LossInputs) -> Array:
        """Computes the loss. JAX traces this method.

        Args:
            batch: The global batch.

        Returns:
            A scalar, or an array of any shape that is then averaged.
        """
        raise NotImplementedError

    def initial_weights(self, width: int, cameras: int, images: int) -> dict[str, ArrayLike]:
        """Initialises parameters that are trained with the model but not saved in it.

        Args:
            width: The embedding dimension.
            cameras: The number of cameras.
            images: The number of training images.

        Returns:
            Arrays by name; by default none.
        """
        return {}
