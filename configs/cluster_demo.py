"""The clustering recipe on synthetic data. It needs no dataset and no download.

python launch.py --config configs/cluster_demo.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cefl_demo")
    config.recipe = "cluster"
    return config
