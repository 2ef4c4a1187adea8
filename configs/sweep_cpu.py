"""The loss ablation of CEFL+ (the paper's Table 3) in short CPU runs, on the validation split.

For the sweep of Figure 5, add --config.vary=t --config.points=1,10,20.

python launch.py --config configs/sweep_cpu.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    experiment = cefl_jax.load_config("cefl_market_cpu")
    experiment.model.update(height=192, width=96)
    experiment.train.update(epochs=1, steps_per_epoch=250)
    experiment.data.holdout = 5
    return cefl_jax.sweep_config(experiment, "losses", seeds=3)
