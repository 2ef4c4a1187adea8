"""ResNet (He et al., 2016), with optional IBN-a (Pan et al., 2018) and non-local blocks."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from cefl_jax.models.backbone import Backbone, Tensors, get_numbered_tensors
from cefl_jax.models.lazy import layers
from cefl_jax.ops.batch_norm_folding import apply_inplace_relu
from cefl_jax.ops.pooling import max_pool
from reid_core.settings import one_of

if TYPE_CHECKING:
    from cefl_jax.models.stage import Stage

BOTTLENECK_EXPANSION = 4  # A bottleneck's output channels per inner channel.
# The last stage that a CPU rematerialises. The stages up to it have most of a bottleneck network's
# activations, and few of its FLOPs.
_LAST_REMAT_STAGE = 2


class ResNet(Backbone):
    """A stem and four residual stages, under torchvision's tensor names."""

    blocks: tuple[int, ...] = (2, 2, 2, 2)
    """The number of residual blocks in each stage after the stem."""
    bottleneck: bool = False
    """Whether the blocks are bottlenecks, as from ResNet-50 on."""
    stem: int = 64
    """The stem's channel count."""
    stem_relu: bool = True
    """Whether a ReLU follows the stem's BatchNorm."""
    stem_pooling: str = one_of("padded", "ceil")
    """The stem's max pooling: with padding 1, or with PyTorch's `ceil_mode`."""
    non_local: tuple[tuple[int, ...], ...] = ((), (), (), ())
    """For each stage, the inner channel counts of the non-local blocks after its last blocks."""
    stages = 5
    he_initialised = True

    def prefers_onnxruntime(self) -> bool:
        return self.bottleneck

    def __call__(self, stage: Stage, x: Array, training: layers.Training | None) -> Array:
        target = layers.get_compile_target(stage)
        index = stage.index
        if index == 0:
            x = layers.Conv(self.stem, 7, 2, name="conv1")(x)
            x = layers.BatchNorm(name="bn1")(x, training)
            x = jax.nn.relu(x) if self.stem_relu else x
            return max_pool(x, self.stem_pooling == "ceil", target=target)
        stride = (1, 2, 2, stage.architecture.last_stride)[index - 1]
        block_count = self.blocks[index - 1]
        non_local_channels = self.non_local[index - 1]
        is_memory_bound = self.bottleneck and index <= _LAST_REMAT_STAGE
        use_remat = training and is_memory_bound and target.backend == "cpu"
        for block_index in range(block_count):
            block = build_residual_block(
                channels=self.stem << (index - 1),
                bottleneck=self.bottleneck,
                stride=stride if block_index == 0 else 1,
                ibn=stage.architecture.ibn and index < self.stages - 1,
                name=f"layer{index}.{block_index}",
            )
            x = layers.apply_with_remat(block, x, training) if use_remat else block(x, training)
            non_local_index = block_index - block_count + len(non_local_channels)
            if non_local_index >= 0:
                block = layers.Block(_apply_non_local, name=f"NL_{index}.{non_local_index}")
                x = block(x, training, non_local_channels[non_local_index])
        return x

    def recognise(self, tensors: Tensors) -> dict[str, Any] | None:
        stem = len(tensors.get("layer1.0.conv1.weight", ()))
        bottleneck = "layer1.0.conv3.weight" in tensors
        layer3_depth = len(get_numbered_tensors(tensors, "layer3.{}.conv1.weight"))
        if (stem, bottleneck, layer3_depth) != (self.stem, self.bottleneck, self.blocks[2]):
            return None
        return {"ibn": "layer1.0.bn1.IN.weight" in tensors}


def build_residual_block(
    channels: int, bottleneck: bool, stride: int = 1, ibn: bool = False, name: str | None = None
) -> layers.Block:
    """Returns a residual block, which is called as `block(x, training)`.

    Args:
        channels: The inner channel count.
        bottleneck: Whether it is a bottleneck, or else two 3x3 convolutions.
        stride: The stride of the first 3x3 convolution.
        ibn: Whether the first normalisation is IBN-a.
        name: The Flax module's name.
    """
    if bottleneck:
        shapes = [(channels, 1, 1), (channels, 3, stride), (BOTTLENECK_EXPANSION * channels, 1, 1)]
    else:
        shapes = [(channels, 3, stride), (channels, 3, 1)]
    function = functools.partial(_apply_residual_block, conv_shapes=shapes, stride=stride, ibn=ibn)
    return layers.Block(function, name=name)


def _apply_residual_block(
    _: layers.Block,
    x: Array,
    training: layers.Training | None,
    conv_shapes: list[tuple[int, int, int]],
    stride: int,
    ibn: bool,
) -> Array:
    """`conv_shapes` has each convolution's output channels, kernel size and stride."""
    y = x
    for number, shape in enumerate(conv_shapes, start=1):
        conv = layers.Conv(*shape, name=f"conv{number}")
        if number > 1:
            y = jax.nn.relu(y)
        if ibn and number == 1:
            y = layers.InstanceBatchNorm(name="bn1")(conv(y), training)
        else:
            norm = layers.BatchNorm(name=f"bn{number}")
            y = layers.apply_conv_batch_norm(conv, norm, y, training)
    if x.shape != y.shape:
        conv = layers.Conv(y.shape[-1], 1, stride, name="downsample.0")
        x = layers.apply_conv_batch_norm(conv, layers.BatchNorm(name="downsample.1"), x, training)
    return apply_inplace_relu(x + y)


def _apply_non_local(
    _: layers.Block, x: Array, training: layers.Training | None, inner_channels: int
) -> Array:
    """The dot-product non-local block of Wang et al. (2018)."""
    queries, keys, values = (
        layers.Conv(inner_channels, bias=True, name=name)(x).reshape(x.shape[0], -1, inner_channels)
        for name in ("theta", "phi", "g")
    )
    # Without a softmax, the product is associative, so no positions x positions matrix is needed.
    y = queries @ (keys.swapaxes(1, 2) @ values / keys.shape[1])
    y = layers.Conv(x.shape[-1], bias=True, name="W.0")(y.reshape(*x.shape[:3], inner_channels))
    return x + layers.BatchNorm(name="W.1")(y, training)


VARIANTS = {
    "resnet_tiny": ResNet(blocks=(1, 1, 1, 1), stem=16),  # For demos and tests.
    "resnet18": ResNet(),
    "resnet34": ResNet(blocks=(3, 4, 6, 3)),
    "resnet50": ResNet(blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet(blocks=(3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet(blocks=(3, 8, 36, 3), bottleneck=True),
}
