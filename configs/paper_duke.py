"""All three stages on DukeMTMC-reID: source training on MSMT17, CamStyle, then CEFL+.

Put both datasets in data/.

python launch.py --config configs/paper_duke.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("paper_market")
    config.data.name = "duke"
    return config
