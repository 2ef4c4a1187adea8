"""CamStyle on Market-1501, with a StarGAN that is small enough for a CPU.

The re-ID model is used only to check that the generated images preserve identity.

python launch.py --config configs/camstyle_market_cpu.py --config.model.init=osnet_x0_25_msmt17.pth
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    config = cefl_jax.load_config("camstyle_market")
    config.camstyle.update(channels=12, blocks=2, critic_steps=2, height=128, width=64)
    config.train.update(epochs=4, steps_per_epoch=200, learning_rate=1e-3)
    return config
