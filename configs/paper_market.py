"""All three stages on Market-1501: source training on MSMT17, CamStyle, then CEFL+.

Put both datasets in data/, or in the one directory that data.root names.

python launch.py --config configs/paper_market.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    source = cefl_jax.load_config("source_msmt17")
    camstyle = cefl_jax.load_config("camstyle_market")
    adapt = cefl_jax.load_config("cefl_market")
    camstyle.data = adapt.data
    source.data.root = adapt.data.get_oneway_ref("root")
    camstyle.model.init = "@source"
    adapt.model.init = "@source"
    adapt.positives.folder = "@camstyle"
    return cefl_jax.pipeline_config(source=source, camstyle=camstyle, adapt=adapt)
