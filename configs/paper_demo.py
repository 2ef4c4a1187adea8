"""Source training, CamStyle and CEFL+ on synthetic data. It needs no dataset and no download.

python launch.py --config configs/paper_demo.py
"""

from ml_collections import ConfigDict

import cefl_jax


def get_config() -> ConfigDict:
    source = cefl_jax.load_config("cefl_demo")
    source.update(recipe="pretrain", seed=1)  # Another seed generates another domain.
    source.train.epochs = 4
    source.pretrain.head_width = 64

    camstyle = cefl_jax.load_config("cefl_demo")
    camstyle.recipe = "camstyle"
    camstyle.camstyle.update(channels=8, blocks=1, critic_steps=2, height=64, width=32)
    camstyle.camstyle.cycle_weight = 30.0
    camstyle.train.update(epochs=3, batch_size=16, learning_rate=1e-3, checkpoint_steps=72)
    camstyle.model.init = "@source"

    adapt = cefl_jax.load_config("cefl_demo")
    adapt.model.init = "@source"
    adapt.positives.folder = "@camstyle"
    camstyle.data = adapt.data
    return cefl_jax.pipeline_config(source=source, camstyle=camstyle, adapt=adapt)
