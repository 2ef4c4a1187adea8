"""Trains a plug-in backbone: a small network of depthwise separable convolutions.

cefl run --config examples/own_backbone.py --config.separable.channels=24

Other commands can load the model if `--plugin` names the file that defines its backbone:

cefl export --plugin examples/own_backbone.py --model runs/own_backbone/model --out model.onnx
"""

import flax.linen as nn

import cefl_jax
from cefl_jax.models.layers import BatchNorm, Conv


class Separable(cefl_jax.Backbone):
    channels: int = cefl_jax.at_least(4, 32)
    """The number of channels in the first stage. Each later stage doubles it."""

    mean = (0.5, 0.5, 0.5)
    std = (0.25, 0.25, 0.25)
    stages = 3
    renames = {r"^features\.": ""}  # noqa: RUF012  Accepts tensor names like features.stem.weight.

    def __call__(self, stage, x, training):
        if stage.index == 0:
            x = Conv(self.channels, size=3, stride=2, name="stem")(x)
            return nn.relu(BatchNorm(name="stem_norm")(x, training))
        name = f"block{stage.index}"
        x = Conv(2 * x.shape[-1], size=3, stride=2, name=f"{name}.down")(x)
        x = nn.relu(BatchNorm(name=f"{name}.norm1")(x, training))
        residual = Conv(x.shape[-1], size=3, depthwise=True, name=f"{name}.spatial")(x)
        residual = Conv(x.shape[-1], name=f"{name}.mix")(residual)
        return nn.relu(x + BatchNorm(name=f"{name}.norm2")(residual, training))


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, separable=Separable())
