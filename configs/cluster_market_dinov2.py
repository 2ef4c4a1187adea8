"""The clustering recipe on Market-1501 from DINOv2-small, for an accelerator. Unmeasured.

Its weights have the Apache-2.0 licence, and need no re-ID dataset. The optimiser's settings are
usual for fine-tuning a ViT; they have not been tuned, and the config has never been trained.

python launch.py --config configs/cluster_market_dinov2.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cluster_market")
    # GeM pooling would discard a transformer's negative activations.
    config.model.update(init="facebook/dinov2-small", height=224, width=112, pooling="average")
    config.train.update(optimiser="adam", learning_rate=3e-5, weight_decay=0.05, warmup=0.1)
    config.train.frozen_stages = 1  # The patch embedding.
    return config
