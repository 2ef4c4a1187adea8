"""CEFL+ on Market-1501, scaled down for a CPU, from OSNet x0.25 weights trained on MSMT17.

python launch.py --config configs/cefl_market_cpu.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.data.update(root="data", name="market")
    config.model.update(init="./models/source", height=256, width=128, drop_relu=True)
    config.train.update(epochs=10, batch_size=32, norm_group=16, learning_rate=2e-3)
    config.train.update(frozen_stages=2, cache_frozen=True, average=0.1)
    config.cefl.rate = 0.5
    return config
