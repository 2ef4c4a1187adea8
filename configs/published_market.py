"""CEFL as published, on Market-1501: source training with both heads, CamStyle, then Eq. 1-6.

It uses the paper's values, and a missing part is an error. docs/methods/cefl.md lists the details
that the paper leaves open. It has not been run at full size. Put MSMT17 and Market-1501 in data/.

python launch.py --config configs/published_market.py

The paper's Table 3, Figure 5 and Figure 6 each need one more argument, and their own --workdir:
--vary adapt.losses, --vary adapt.t=1,2,5,10,15,20 and --vary adapt.k=5,15,25,35,50.
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("paper_market")
    literal = cefl_jax.load_config("cefl_literal")
    config.adapt.update(cefl=literal.cefl, train=literal.train)
    config.adapt.cefl.substitutes = False
    config.adapt.positives.source = "camstyle"
    return config
