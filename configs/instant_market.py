"""Instant adaptation on Market-1501: one embedding pass, and no backpropagation.

python launch.py --config configs/instant_market.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.recipe = "instant"
    config.data.update(root="data", name="market")
    config.model.init = "./models/source"
    return config
