"""CEFL's network, three losses and memory bank in a plain jitted loop, without a config.

python examples/own_loop.py
"""

import jax
import numpy as np
import optax

import cefl_jax
from cefl_jax import memory
from cefl_jax.data import loading, samplers, synthetic
from cefl_jax.losses.cefl import erased_loss, global_loss, joint_loss
from cefl_jax.losses.mining import mine_negatives
from cefl_jax.models.heads import unit
from cefl_jax.models.layers import Training

EPOCHS = 4
STEPS_PER_EPOCH = 24
BATCH_SIZE = 32

data = synthetic.generate(people=48)
architecture = cefl_jax.Architecture("resnet_tiny", height=64, width=32, erased_head="copy")
network = cefl_jax.Network(architecture)
optimiser = optax.adam(2e-3)
pixels = loading.Pixels(data.train, architecture.size)
cameras = data.train.camera_numbers()


def compute_loss(params, stats, bank, images, indices, key):
    gain_key, erase_key = jax.random.split(key)
    # A positive is the same image with a random gain on each colour channel.
    gains = jax.random.uniform(gain_key, (BATCH_SIZE, 1, 1, 3), minval=0.6, maxval=1.4)
    views = jax.numpy.concatenate([images, (images * gains).clip(0, 255)])
    variables = {"params": params, "stats": stats}
    heads, mutated = network.apply(
        variables, views, Training(len(views)), erase_key, mutable="stats"
    )
    anchors, positives = unit(heads.whole).reshape(2, BATCH_SIZE, -1)
    erased = unit(heads.erased[:BATCH_SIZE])
    negatives = mine_negatives(anchors, t=10)
    losses = global_loss(anchors, positives, negatives, margin=0.2, pair_margin=0.1)
    losses += erased_loss(erased, indices, bank.features, k=11, scale=10.0, cameras=cameras)
    losses += joint_loss(anchors, erased, negatives, margin=0.2)
    return losses.mean(), (mutated["stats"], erased)


@jax.jit
def train_step(variables, opt_state, bank, images, indices, key):
    (loss, (stats, erased)), gradient = jax.value_and_grad(compute_loss, has_aux=True)(
        variables["params"], variables["stats"], bank, images, indices, key
    )
    updates, opt_state = optimiser.update(gradient, opt_state)
    variables = {"params": optax.apply_updates(variables["params"], updates), "stats": stats}
    return variables, opt_state, memory.update(bank, indices, erased, 0.8, unit_length=True), loss


def embed_crops(variables, crops):
    return cefl_jax.Embedder(cefl_jax.Model(architecture, variables)).embed_crops(crops)


def compute_mean_ap(variables):
    query = embed_crops(variables, data.query), data.query.identities, data.query.cameras
    gallery = embed_crops(variables, data.gallery), data.gallery.identities, data.gallery.cameras
    return 100 * cefl_jax.evaluate(*query, *gallery).mean_ap


def main():
    rng = np.random.default_rng(0)
    variables = cefl_jax.Model.random(architecture).variables
    opt_state = optimiser.init(variables["params"])
    print(f"Before: {compute_mean_ap(variables):.1f} mAP")
    for epoch in range(EPOCHS):
        _, erased = np.split(embed_crops(variables, data.train), 2, axis=1)
        bank = memory.init(unit(erased))
        for indices in samplers.shuffled(rng, len(pixels), STEPS_PER_EPOCH, BATCH_SIZE):
            batch = pixels[indices], indices, jax.random.key(rng.integers(2**31))
            variables, opt_state, bank, loss = train_step(variables, opt_state, bank, *batch)
        print(f"Epoch {epoch + 1}: loss {loss:.3f}")
    print(f"After: {compute_mean_ap(variables):.1f} mAP")
    cefl_jax.Model(architecture, variables).save("runs/own_loop/model")


if __name__ == "__main__":
    main()
