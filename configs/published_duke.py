"""CEFL as published, on DukeMTMC-reID. See published_market.py.

It has never been run. Put MSMT17 and DukeMTMC-reID in data/.

python launch.py --config configs/published_duke.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("published_market")
    config.data.name = "duke"
    return config
