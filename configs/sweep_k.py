"""CEFL+ rank-1 against k, the number of neighbours in the memory bank (the paper's Figure 6).

python launch.py --config configs/sweep_k.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    return cefl_jax.sweep_config(cefl_jax.load_config("cefl_market"), "k", (5, 15, 25, 35, 50))
