from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gait.gudhi_baseline import assert_same_barcodes, compute_time_ordered_barcodes
from topo_gait import InputError, SignatureSettings, UnusableWalk, signature
from topo_gait.topology.persistence import INFINITE_DEATH, Bars, compute_bars
from topo_gait.topology.signatures import count_bars_per_window
from topo_gait.topology.tie_breaking import compute_time_ordered_bars


def generate_random_bars(seed, **options):
    return compute_bars(np.random.default_rng(seed).random((8, 9, 13)) < 0.9, **options)


def count_bars_by_definition(bars, window_count):
    counts = np.zeros((2 * len(bars.max_level), 2 * window_count), int)
    for barcode, birth, death in np.transpose(bars[:3]).tolist():
        width = Fraction(int(bars.max_level[barcode // 2]), window_count)
        for s in range(window_count):
            is_alive = birth <= s * width and (death == INFINITE_DEATH or s * width < death)
            counts[barcode, 2 * s] += is_alive
            counts[barcode, 2 * s + 1] += s * width < birth < (s + 1) * width
    return counts


@pytest.mark.parametrize("options", [{}, {"planes": 16, "fixed_frame": True}])
@pytest.mark.parametrize("window_count", [4, 7, 24])
def test_window_counts_match_definition(window_count, options):
    bars = generate_random_bars(window_count, **options)
    expected = count_bars_by_definition(bars, window_count)
    np.testing.assert_array_equal(count_bars_per_window(bars, window_count), expected)


def test_window_counts_support_jax_arrays():
    bars = generate_random_bars(0)
    counts = count_bars_per_window(Bars(*map(jnp.asarray, bars)), 24)
    assert isinstance(counts, jax.Array)
    np.testing.assert_array_equal(counts, count_bars_per_window(bars, 24))


@pytest.mark.parametrize(
    ("intervals", "expected"), [([(5, 20)], [0, 1, 1, 0]), ([(3, 7), (13, 17)], [0, 1, 0, 1])]
)
def test_window_counts_match_paper_examples(intervals, expected):
    bars = Bars(np.zeros(len(intervals), int), *np.transpose(intervals), np.array([20]), np.ones(1))
    assert count_bars_per_window(bars, 2)[0].tolist() == expected


def test_signature_is_invariant_to_translation_and_mirroring(get_walk):
    counts = signature(get_walk(1))
    assert counts.shape == (16, 48)
    np.testing.assert_array_equal(signature(np.pad(get_walk(1), [(0, 0), (9, 2), (30, 5)])), counts)
    np.testing.assert_array_equal(signature(get_walk(1)[:, :, ::-1]), counts)
    assert (signature(get_walk(2)) != counts).any()


def test_empty_complex_raises_unusable_walk():
    frames = np.zeros((10, 300, 400), bool)
    frames[:, 10:200, 180:220] = True
    frames[:, 200:290, 200] = True
    with pytest.raises(UnusableWalk, match="complex is empty"):
        signature(frames)


@pytest.mark.parametrize(
    "settings", [{"centre": "head"}, {"planes": 9}, {"windows": 0}, {"body_rows": 4}]
)
def test_error_names_invalid_setting(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        SignatureSettings(**settings)


@pytest.mark.parametrize("seed", range(3))
def test_time_ordered_bars_match_gudhi(seed):
    volume = np.random.default_rng(seed).random((7, 8, 10)) < 0.9
    bars = compute_time_ordered_bars(volume)
    for index, expected in enumerate(compute_time_ordered_barcodes(volume)):
        levels = np.stack([bars.birth, bars.death], axis=1)[bars.barcode_index == index]
        assert_same_barcodes([[levels * bars.distance_per_level[index // 2]]], [[expected]])
    assert (bars.birth == bars.death).any()
