"""Distils from an EMA teacher, as in Mean Teacher (Tarvainen and Valpola, 2017).

cefl run --config examples/own_teacher.py --config.distil.weight=0.5
"""

import jax
import jax.numpy as jnp
import optax

import cefl_jax


class Distil(cefl_jax.Loss):
    """Matches the teacher's distribution of similarities from each image to the rest of a batch."""

    temperature: float = cefl_jax.at_least(0.01, 0.2)
    """The softmax temperature."""
    uses_teacher = True

    def __call__(self, batch):
        teacher_embeddings = batch.teacher.embedding()[:, 0]
        self_mask = -1e9 * jnp.eye(len(teacher_embeddings))
        logits = batch.embeddings @ teacher_embeddings.T / self.temperature + self_mask
        targets = teacher_embeddings @ teacher_embeddings.T / self.temperature + self_mask
        return optax.softmax_cross_entropy(logits, jax.nn.softmax(targets))


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    # The teacher's decay is min(1 - 1 / step, 0.95). The teacher is also the saved model.
    config.train.update(average=1.0, average_decay=0.95)
    return cefl_jax.plug_in(config, distil=Distil())
