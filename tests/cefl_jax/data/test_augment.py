import jax
import numpy as np

from cefl_jax.config import Augment
from cefl_jax.data import augment

NO_AUGMENTATION = {"flip": False, "shift": 0.0, "erase": 0.0, "jitter": 0.0}


def augment_copies(image, colours=augment.IDENTITY_COLOUR_MAP, **settings):
    keys = jax.random.split(jax.random.key(0), 64)
    batch = np.tile(image, (64, 1, 1, 1)), np.tile(colours, (64, 1, 1))
    return np.asarray(augment.augment(keys, *batch, Augment(**{**NO_AUGMENTATION, **settings})))


def test_flip_shift_and_erasing_apply_independently(rng):
    image = rng.integers(100, size=(20, 10, 3), dtype=np.uint8)
    assert (augment_copies(image) == image).all()
    flipped = augment_copies(image, flip=True)
    is_flipped = (flipped == image[:, ::-1]).all((1, 2, 3))
    assert 16 < is_flipped.sum() < 48 and (flipped[~is_flipped] == image).all()
    centres = {x[5, 5].tobytes() for x in augment_copies(image, shift=0.1).astype(np.uint8)}
    assert centres == {pixel.tobytes() for pixel in image[4:7, 4:7].reshape(-1, 3)}
    erased = augment_copies(image, erase=1.0)
    is_erased = (erased == augment.FILL_VALUE).all(-1)
    assert is_erased.any((1, 2)).all() and is_erased.mean((1, 2)).max() < 0.5
    assert (erased == image)[~is_erased].all()


def test_colour_transfer_matches_the_target_mean_and_covariance(rng):
    source = rng.normal(120, 20, (40, 32, 16, 3)).astype(np.uint8)
    target = (source @ [[0.8, 0.2, 0], [0, 0.7, 0.1], [0.1, 0, 1.1]] + 9).astype(np.uint8)
    (mean, covariance), target_statistics = map(augment.compute_colour_statistics, (source, target))
    colours = augment.fit_colour_transfer((mean, covariance), target_statistics)
    np.testing.assert_allclose(mean @ colours[:3] + colours[3], target_statistics[0], rtol=1e-5)
    np.testing.assert_allclose(
        colours[:3].T @ covariance @ colours[:3], target_statistics[1], rtol=1e-4
    )
    expected = source[0] @ colours[:3] + colours[3]
    np.testing.assert_allclose(augment_copies(source[0], colours)[0], expected, atol=1e-3)


def test_feature_maps_shift_by_whole_cells_and_erase_with_the_fill_value(rng):
    feature_map = rng.random((20, 10, 2), np.float32)
    keys = jax.random.split(jax.random.key(0), 64)
    batch = np.tile(feature_map, (64, 1, 1, 1)), np.full((64, 2), [7, 8], np.float32)
    shifted, erased = (
        np.asarray(augment.augment_feature_maps(keys, *batch, Augment(**NO_AUGMENTATION | change)))
        for change in ({"shift": 0.1}, {"erase": 1.0})
    )
    assert {x[5, 5, 0] for x in shifted} == set(feature_map[4:7, 4:7, 0].ravel())
    is_erased = (erased == [7, 8]).all(-1)
    assert is_erased.any((1, 2)).all() and (erased == feature_map)[~is_erased].all()
