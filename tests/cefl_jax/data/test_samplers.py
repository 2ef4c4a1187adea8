import numpy as np

from cefl_jax.data import samplers


def test_shuffled_samples_without_replacement_and_drops_the_remainder(rng):
    batches = samplers.shuffled(rng, count=42, steps=9, batch=10)
    assert batches.shape == (9, 10)
    assert len(set(batches[:4].ravel())) == len(set(batches[4:8].ravel())) == 40


def test_balanced_samples_k_instances_per_label_and_no_outliers(rng):
    labels = np.array([-1] * 5 + [0] * 30 + [1] * 2 + [2] * 4 + [7] * 9)
    groups = labels[samplers.balanced(rng, labels, 20, 8, instances=4)].reshape(-1, 4)
    assert (groups == groups[:, :1]).all()
    assert dict(zip(*np.unique(groups[:, 0], return_counts=True), strict=True)) == dict.fromkeys(
        (0, 1, 2, 7), 10
    )


def test_paired_prefers_cross_camera_neighbours(rng):
    neighbours = np.array([[1, 2, 3], [0, 5, 5], [0, 3, 5], [2, 5, 5], [5, 5, 5]])
    pairs = samplers.paired(rng, neighbours, np.array([0, 0, 1, 1, 2]), 50, 4).reshape(-1, 2)
    assert set(map(tuple, pairs.tolist())) == {(0, 2), (0, 3), (1, 0), (2, 0), (3, 2)}


def test_images_without_neighbours_are_paired_with_themselves(rng):
    batches = samplers.paired(rng, np.full((9, 2), 9), np.zeros(9, int), steps=3, batch=5)
    assert batches.shape == (3, 5) and (batches[:, [0, 2]] == batches[:, [1, 3]]).all()
    assert len(set(batches[:, ::2].ravel())) == 9
