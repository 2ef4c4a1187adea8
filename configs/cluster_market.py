"""The clustering recipe on Market-1501 at full size: ResNet-50 from ImageNet, for an accelerator.

python launch.py --config configs/cluster_market.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.default_config()
    config.recipe = "cluster"
    config.data.update(root="data", name="market")
    config.model.update(init="timm/resnet50.tv_in1k", pooling="gem")
    config.train.update(epochs=50, steps_per_epoch=200, batch_size=64, average=0.05)
    # Chosen on the CPU proxy sweep_decay.py, whose batches also have 32 proxies.
    config.train.weight_decay = 0.5
    config.cluster.update(instances=2, temperature=0.1, calibrate=True)
    return config
