import numpy as np
import pytest

from benchmarks.gait.gudhi_baseline import (
    assert_same_barcodes,
    compute_cubical_barcodes,
    compute_simplex_tree_barcodes,
)
from topo_gait import PLANES, InputError, barcodes


def make_ball(radius=5):
    return ((np.indices([2 * radius + 1] * 3) - radius) ** 2).sum(axis=0) <= radius**2


def make_torus():
    volume = np.ones((4, 9, 12), bool)
    volume[:, 3:6, 3:9] = False
    return volume


def make_hollow_box():
    volume = np.ones((7, 7, 7), bool)
    volume[3, 3, 3] = False
    return volume


def make_two_boxes(offset):
    volume = np.zeros((8, 8, 8), bool)
    volume[:3, :3, :3] = True
    volume[tuple(slice(start, start + 3) for start in offset)] = True
    return volume


SHAPES = {  # Each volume, and the Betti numbers b0 and b1 of its surface.
    "ball": (make_ball(), 1, 0),
    "torus": (make_torus(), 1, 2),
    "rotated torus": (make_torus().swapaxes(0, 1), 1, 2),
    "hollow box": (make_hollow_box(), 2, 0),
    "one cube": (np.ones((2, 2, 2), bool), 1, 0),
    "disjoint boxes": (make_two_boxes((4, 4, 4)), 2, 0),
    "touching at a corner": (make_two_boxes((2, 2, 2)), 1, 0),
    "touching along time": (make_two_boxes((0, 2, 2)), 1, 0),
    "touching along a column": (make_two_boxes((2, 0, 2)), 1, 0),
    "touching along a row": (make_two_boxes((2, 2, 0)), 1, 0),
}


@pytest.mark.parametrize("name", SHAPES)
def test_essential_classes_equal_betti_numbers(name):
    volume, *betti_numbers = SHAPES[name]
    actual = barcodes(volume)
    for plane in actual:
        assert [np.isinf(bars[:, 1]).sum() for bars in plane] == betti_numbers
    assert_same_barcodes(actual, compute_simplex_tree_barcodes(volume))


@pytest.mark.parametrize("seed", range(60))
def test_random_volume_matches_gudhi(seed):
    rng = np.random.default_rng(seed)
    volume = rng.random(rng.integers(5, 15, size=3)) < rng.uniform(0.8, 0.97)
    assert_same_barcodes(barcodes(volume), compute_simplex_tree_barcodes(volume))


def test_leg_volume_matches_gudhi(get_walk):
    volume = get_walk(0)[:20, 50:] > 127
    assert_same_barcodes(barcodes(volume), compute_simplex_tree_barcodes(volume))


def test_random_volume_matches_gudhi_cubical_complex():
    volume = np.random.default_rng(0).random((7, 8, 9)) < 0.9
    assert_same_barcodes(barcodes(volume), compute_cubical_barcodes(volume))


@pytest.mark.parametrize("volume", [np.zeros((4, 4, 4)), np.ones((1, 5, 5)), np.ones((0, 5, 5))])
def test_empty_complex_has_no_bars(volume):
    shapes = [bars.shape for plane in barcodes(volume) for bars in plane]
    assert shapes == [(0, 2)] * 2 * len(PLANES)


def test_two_dimensional_input_is_rejected():
    with pytest.raises(InputError, match="time, height, width"):
        barcodes(np.ones((5, 5), bool))
