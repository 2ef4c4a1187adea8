"""CEFL+ on Market-1501 at the paper's input size, from a ResNet-50 trained on MSMT17.

CEFL+ is our modification of CEFL (docs/methods/cefl.md); published_market.py is the paper's.
Put the dataset in data/, and the source model in models/source/.

python launch.py --config configs/cefl_market.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.data.update(root="data", name="market")
    config.model.update(init="./models/source", height=384, width=128)
    config.train.update(epochs=60, batch_size=40, optimiser="adam", learning_rate=3.5e-4)
    config.cefl.update(k=25, rate=0.1)
    return config
