"""Supervised source training on a CPU: ResNet-18 from ImageNet, on any labelled dataset.

python launch.py --config configs/source_cpu.py --config.data.root=DIRECTORY
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("source_msmt17")
    config.data.name = ""
    config.model.update(init="timm/resnet18.tv_in1k", height=128, width=64, last_stride=2)
    config.train.update(epochs=3, batch_size=32, norm_group=16, learning_rate=7e-4, frozen_stages=2)
    return config
