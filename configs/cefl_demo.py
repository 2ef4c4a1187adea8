"""CEFL+ on synthetic data, from a tiny random network. It needs no dataset and no download.

python launch.py --config configs/cefl_demo.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.data.source = "generated"
    config.model.update(backbone="resnet_tiny", height=64, width=32)
    config.train.update(epochs=8, batch_size=32, norm_group=8, learning_rate=2e-3)
    config.train.checkpoint_steps = 18
    config.cefl.update(k=11, rate=0.8)
    return config
