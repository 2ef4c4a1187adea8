"""CEFL's equations and values on Market-1501, from any source model, as a baseline for CEFL+.

Where they are missing, a copy of the global head replaces BFENet's, which leaves the joint loss
near 0, and colour transfer replaces CamStyle. The run lists these departures; published_market.py
has none. It did not improve the model in our small runs: see docs/results/reid.md.

python launch.py --config configs/cefl_literal.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("cefl_market")
    config.train.update(optimiser="sgd", learning_rate=1e-3)
    config.cefl.update(scale=0.5, neighbours="nearest", per_camera=False)
    config.cefl.update(refresh_bank=False, unit_bank=False)
    config.cefl.update(pairs=False, t=10, margin=0.2, pair_margin=0.1, global_weight=1.0)
    return config
