"""Trains a plug-in head: one feature per horizontal stripe, as in PCB (Sun et al., 2018).

cefl run --config examples/own_head.py --config.stripes.count=2

It fits any backbone. For part features on a ViT, load `cluster_market_dinov2` in `get_config`.
Other commands can load the model if `--plugin` names the file that defines its head:

cefl export --plugin examples/own_head.py --model runs/own_head/model --out stripes.onnx
"""

import jax.numpy as jnp

import cefl_jax
from cefl_jax.models.layers import Linear


class Stripes(cefl_jax.Head):
    count: int = cefl_jax.at_least(1, 4)
    """The number of stripes. It must divide the height of the feature maps."""
    features: int = cefl_jax.at_least(1, 32)
    """The output dimension of each stripe."""

    def __call__(self, module, maps, training):
        parts = [
            Linear(self.features, name=f"stripe{index}")(stripe.mean((1, 2)))
            for index, stripe in enumerate(jnp.split(maps, self.count, axis=1))
        ]
        return jnp.concatenate([maps.mean((1, 2)), *parts], axis=1)


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, stripes=Stripes())
