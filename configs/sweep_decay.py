"""Weight decay in the clustering recipe, in CPU runs of four minutes each.

It is a proxy for cluster_market.py, on the validation split. Its learning rates have about the same
sum over the run, so a decoupled decay shrinks the weights about as much.

python launch.py --config configs/sweep_decay.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    experiment = cefl_jax.load_config("cluster_market_cpu")
    experiment.model.update(height=128, width=64)
    experiment.train.update(minutes=0.0, epochs=5, steps_per_epoch=280)
    experiment.data.holdout = 5
    return cefl_jax.sweep_config(experiment, {"train.weight_decay": (5e-4, 0.5)}, seeds=1)
