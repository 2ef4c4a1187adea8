"""Supervised training of the source model on MSMT17, or on any labelled dataset at data.root.

python launch.py --config configs/source_msmt17.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.recipe = "pretrain"
    config.data.update(root="data", name="msmt")
    config.model.update(init="timm/resnet50.tv_in1k", height=384, width=128)
    config.train.update(epochs=120, batch_size=64, warmup=0.08)
    return config
