"""The loss ablation of CEFL+ (the paper's Table 3): global, erased, both, and all three losses.

python launch.py --config configs/sweep_losses.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    return cefl_jax.sweep_config(cefl_jax.load_config("cefl_market"), "losses")
