"""CEFL+ on DukeMTMC-reID at the paper's input size, from a ResNet-50 trained on MSMT17.

CEFL+ is our modification of CEFL (docs/methods/cefl.md); published_duke.py is the paper's.
Put the dataset in data/. Put the source model in models/source/, or name it with
--config.model.init: the model/ that source_msmt17.py trains, a toolkit's ResNet-50 trained on
MSMT17 (docs/guides/models.md), or osnet_x1_0_msmt17, which is downloaded automatically but is not
the paper's network.

python launch.py --config configs/cefl_duke.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cefl_market")
    config.data.name = "duke"
    return config
