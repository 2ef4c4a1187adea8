"""Sends a run's metrics to Weights & Biases. It needs `pip install wandb`.

cefl run --config examples/own_callback.py --config.tracker.project=my-paper

The default mode writes to `wandb/` and uploads nothing. `--config.tracker.mode=online` uploads the
settings and the metrics.
"""

import wandb

import cefl_jax


class WeightsAndBiases(cefl_jax.Callback):
    project: str = "cefl"
    mode: str = cefl_jax.one_of("offline", "online")

    def begin_run(self, directory, settings):
        wandb.init(project=self.project, name=directory, config=settings, mode=self.mode)

    def log_metrics(self, step, metrics):
        wandb.log(metrics, step=step)

    def end_run(self, is_finished):
        wandb.finish(exit_code=0 if is_finished else 1)


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, tracker=WeightsAndBiases())
