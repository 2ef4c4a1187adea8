"""CamStyle on Market-1501, with one StarGAN for all cameras.

The re-ID model is used only to check that the generated images preserve identity.

python launch.py --config configs/camstyle_market.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.recipe = "camstyle"
    config.data.update(root="data", name="market")
    config.model.init = "./models/source"
    config.train.update(epochs=50, batch_size=16, learning_rate=1e-4, weight_decay=0.0, warmup=0.0)
    return config
