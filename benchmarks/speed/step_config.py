"""The configuration of a timed training step. It imports neither JAX nor PyTorch."""

from typing import NamedTuple


class StepConfig(NamedTuple):
    recipe: str
    backbone: str
    height: int
    batch_size: int
    bank_size: int = 12_936
    """Entries in the memory bank. The default is the size of Market-1501's training set."""
    frozen_stages: int = 0
    head_width: int = 512
    """The linear head's output dimension, for OSNet and for CEFL. Others have no linear head."""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, min(128, self.height // 2)

    def __str__(self) -> str:
        frozen = f", {self.frozen_stages} stages frozen" if self.frozen_stages else ""
        shape = f"{self.height}x{self.size[1]}, batch {self.batch_size}"
        return f"{self.recipe}, {self.backbone}, {shape}{frozen}"
