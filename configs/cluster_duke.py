"""The clustering recipe on DukeMTMC-reID at full size, for an accelerator.

python launch.py --config configs/cluster_duke.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cluster_market")
    config.data.name = "duke"
    return config
