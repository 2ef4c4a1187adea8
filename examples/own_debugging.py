"""Inspects the arrays inside a loss with NumPy, in the debug mode.

cefl run --config examples/own_debugging.py
"""

import numpy as np

import cefl_jax


class Spread(cefl_jax.Loss):
    def __call__(self, batch):
        similarities = batch.embeddings @ batch.embeddings.T
        values = np.asarray(similarities)  # `breakpoint()` works here too.
        print(f"Step {batch.progress.step}: median similarity {np.median(values):.3f}")
        return similarities**2  # No gradient would flow through `values`.


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    config.train.update(debug=True, epochs=1, steps_per_epoch=2)
    return cefl_jax.plug_in(config, spread=Spread())
