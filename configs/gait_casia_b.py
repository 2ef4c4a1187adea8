"""The gait paper's two experiments on CASIA-B's side view, with baselines and the recogniser.

    python launch.py --config configs/gait_casia_b.py --config.data.root=data/casia-b

Add --config.data.reference=GaitSignatures.mat to compare with the authors' own signatures.
"""

from ml_collections import ConfigDict

import topo_gait


def get_config() -> ConfigDict:
    config = topo_gait.default_config()
    config.data.exclude = "005"  # Most of this subject's frames are missing; the paper uses 123.
    return config
