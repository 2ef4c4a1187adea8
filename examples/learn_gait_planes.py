"""Learns the directions of the paper's eight planes by gradient descent through persistence.

python examples/learn_gait_planes.py data/casia-b runs/planes [SEED]

It trains on the side view of CASIA-B's people 001 to 074, and runs the paper's method with fixed,
learned and, as a control, randomly tilted planes. Compare them on people 075 to 124.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

import topo_gait

SETTINGS = topo_gait.SignatureSettings(body_rows=64)
PAPER_ANGLES = np.array([np.arctan2(y, x) for x, y in topo_gait.PLANES.values()])


def to_normals(angles):
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def compute_soft_signature(angles, volume):
    """The paper's counts are piecewise constant, so each window's edge becomes a sigmoid."""
    distances = topo_gait.compute_plane_distances(volume, to_normals(angles))
    bars = topo_gait.compute_differentiable_barcodes(volume, distances, max_bars=256)
    ends = jnp.stack([bars.births, bars.deaths]) / bars.deaths.max(axis=(1, 2), keepdims=True)
    is_past = jax.nn.sigmoid(4 * (jnp.arange(25) - 24 * ends[..., None]))  # 24 windows.
    born, dead = (is_past * bars.mask[..., None]).sum(axis=-2)
    counts = jnp.stack([(born - dead)[..., :-1], jnp.diff(born)])
    return jnp.sqrt(counts.ravel() + 1)


def compute_loss(angles, volumes, people):
    """Neighbourhood components analysis: each walk should be nearest to its own person's."""
    features = jax.vmap(compute_soft_signature, (None, 0))(angles, volumes)
    features = (features - features.mean(axis=0)) / jnp.sqrt(features.var(axis=0) + 0.01)
    features /= jnp.linalg.norm(features, axis=1, keepdims=True)
    is_other = ~jnp.eye(len(people), dtype=bool)
    log_probabilities = jax.nn.log_softmax(10 * features @ features.T, where=is_other)
    is_positive = is_other & (people == people[:, None])
    return -jax.nn.logsumexp(log_probabilities, axis=1, where=is_positive).mean()


def learn_planes(walks_by_person, seed, steps=100):
    volumes = [[topo_gait.leg_volume(x, SETTINGS) for x in walks] for walks in walks_by_person]
    frame_count = max(len(volume) for person in volumes for volume in person)
    volumes = [[np.pad(x, [(0, frame_count - len(x)), (0, 0), (0, 0)]) for x in v] for v in volumes]
    rng = np.random.default_rng(seed)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, steps))
    angles = jnp.asarray(PAPER_ANGLES)
    state = optimiser.init(angles)
    compute_gradient = jax.jit(jax.value_and_grad(compute_loss))
    for step in range(steps):
        people = rng.permutation(len(volumes))[:12]
        batch = np.concatenate([rng.choice(volumes[person], 4, replace=False) for person in people])
        loss, gradient = compute_gradient(angles, batch, people.repeat(4))
        updates, state = optimiser.update(gradient, state)
        angles = optax.apply_updates(angles, updates)
        if step % 10 == 9:
            print(f"step {step}: loss {loss:.3f}, degrees {np.degrees(angles).round()}")
    return np.asarray(to_normals(angles), float)


def main(root, workdir, seed="0"):
    people = sorted(path for path in Path(root).iterdir() if path.is_dir())
    training = [path for path in people[: round(len(people) * 74 / 124)] if path.name != "005"]
    walks = ([*map(topo_gait.read_walk, sorted(path.glob("*/090")))] for path in training)
    tilted = PAPER_ANGLES + np.radians(6) * np.random.default_rng(int(seed)).normal(size=8)
    variants = {"fixed": 8, "learned": learn_planes(walks, int(seed)), "tilted": to_normals(tilted)}
    config = topo_gait.default_config()
    config.update(methods="baselines", protocols="fixed,unseen")
    config.data.update(root=str(root), exclude="005")
    for counting in "authors", "text":
        for name, planes in variants.items():
            counts = topo_gait.SignatureTransformer(body_rows=64, planes=planes, counting=counting)
            paper = make_pipeline(counts, topo_gait.LDA(200), NearestCentroid())
            topo_gait.plug_in(config, **{f"{name}_{counting}": paper})
    print(topo_gait.format_results(topo_gait.run_experiment(config, workdir)))


if __name__ == "__main__":
    main(*sys.argv[1:])
