"""The clustering recipe on MSMT17 at full size, for an accelerator.

python launch.py --config configs/cluster_msmt17.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cluster_market")
    config.data.name = "msmt"
    config.train.steps_per_epoch = 400
    return config
