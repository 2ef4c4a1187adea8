"""A plug-in recipe: Cluster Contrast (Dai et al., 2021), with one memory slot per cluster.

cefl run --config examples/own_recipe.py --config.cluster_contrast.temperature=0.1
"""

import jax.numpy as jnp
import numpy as np
import optax

import cefl_jax
from cefl_jax import memory, parallel
from cefl_jax.data import samplers
from cefl_jax.retrieval import clustering, features


class ClusterContrast(cefl_jax.Recipe):
    temperature: float = cefl_jax.at_least(0.001, 0.05)
    """The softmax temperature."""
    rate: float = cefl_jax.between(0, 1, 0.8)
    """The weight of the batch's features in the momentum update of a centroid."""
    instances: int = cefl_jax.at_least(1, 4)
    """The number of images per cluster in a batch."""

    def check_with(self, config):
        config.train.check_instances("cluster_contrast.instances", self.instances)

    def trainer(self, run):
        return ClusterContrastLearner(run.model(), run.pixels(), run.config)


class ClusterContrastLearner(cefl_jax.Learner):
    def initial_memory(self):
        # One slot per image fits any clustering, and a step with fixed shapes compiles only once.
        count = len(self.pixels)
        return {"bank": memory.init(np.zeros((count, self.width))), "labels": np.full(count, -1)}

    def begin_epoch(self, state, epoch):
        embeddings = self.embed(state)
        centred = features.centre_by_camera(embeddings, self.cameras)
        labels = parallel.from_lead_host(clustering.cluster(centred, self.cameras).labels)
        if labels.max() < 1:
            raise cefl_jax.TrainingStopped("There are fewer than two clusters.")
        centroids = features.normalise(features.sums_by_label(embeddings, labels, len(labels)))
        state = state._replace(memory={"bank": memory.init(centroids), "labels": labels})
        return state, {"clusters": labels.max() + 1}  # Each metric is logged as a curve.

    def batches(self, state, rng, steps):
        labels = state.memory["labels"]
        batch_size = self.config.train.batch_size
        return samplers.balanced(rng, labels, steps, batch_size, self.settings.instances)

    def labels(self, indices, cluster_memory):
        return cluster_memory["labels"][indices]

    def losses(self, heads, indices, cluster_memory, extra):
        bank = cluster_memory["bank"]
        embeddings = heads.embedding()[:, 0]
        labels = self.labels(indices, cluster_memory)
        logits = embeddings @ bank.features.T / self.settings.temperature
        is_unused_slot = jnp.arange(logits.shape[1]) > cluster_memory["labels"].max()
        logits += jnp.where(is_unused_slot, -1e9, 0)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        # The bank must stay equal on all devices, so it is updated from the global batch.
        slots, all_embeddings = parallel.gather((labels, embeddings))
        bank = memory.update(bank, slots, all_embeddings, self.settings.rate, unit_length=True)
        return {"contrast loss": loss}, {**cluster_memory, "bank": bank}


def get_config():
    config = cefl_jax.load_config("cefl_demo")
    return cefl_jax.plug_in(config, cluster_contrast=ClusterContrast())
