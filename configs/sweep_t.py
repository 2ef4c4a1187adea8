"""CEFL+ rank-1 against t, the rank threshold of negative mining (the paper's Figure 5).

python launch.py --config configs/sweep_t.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    return cefl_jax.sweep_config(cefl_jax.load_config("cefl_market"), "t", (1, 2, 5, 10, 15, 20))
