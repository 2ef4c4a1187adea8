"""The clustering recipe on Market-1501 in 30 minutes on a CPU, from OSNet x0.25 weights.

python launch.py --config configs/cluster_market_cpu.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cefl_market_cpu")
    config.recipe = "cluster"
    config.model.pooling = "gem"
    config.train.update(minutes=30.0, epochs=1000, steps_per_epoch=400, learning_rate=2.5e-3)
    config.cluster.update(instances=1, temperature=0.1, calibrate=True)
    return config
