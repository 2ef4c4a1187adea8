"""The whole gait experiment on synthetic silhouettes. It needs no dataset and takes seconds.

python launch.py --config configs/gait_demo.py
"""

from ml_collections import ConfigDict

import topo_gait


def get_config() -> ConfigDict:
    config = topo_gait.default_config()
    config.data.generated_people = 10
    config.pca_components = 15
    return config
