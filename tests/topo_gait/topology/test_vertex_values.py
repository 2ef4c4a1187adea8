import numpy as np
import pytest

from benchmarks.gait.gudhi_baseline import assert_same_barcodes, compute_cubical_barcodes
from topo_gait import PLANES, InputError, SignatureSettings, barcodes, leg_volume, signature
from topo_gait.topology.filtrations import PLANE_NORMALS


def generate_volume(seed):
    volume = np.random.default_rng(seed).random((6, 7, 8)) < 0.9
    return np.pad(volume, [(0, 1), (2, 0), (1, 1)])


@pytest.mark.parametrize("shape", [(3, 7, 9, 10), (3, 1, 9, 10), (7, 9, 10), (9, 10), (7, 1, 1)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_vertex_values_match_gudhi(shape, has_ties):
    volume = generate_volume(len(shape))
    values = np.random.default_rng(0).normal(size=shape).round(0 if has_ties else 9)
    expected = compute_cubical_barcodes(volume, values + np.zeros((1, *volume.shape)))
    assert_same_barcodes(barcodes(volume, values=values), expected)
    assert_same_barcodes(barcodes(volume, values=lambda _: values), expected)


def test_oblique_plane_matches_gudhi():
    volume = generate_volume(0)
    t, y, x = np.indices(volume.shape)
    distances = (0.31 * (x - 1) / 7 - 0.83 * ((y - 2) / 6 - 1) + 0.47 * t / 5)[None]
    normal = np.array([0.31, -0.83, 0.47])
    expected = compute_cubical_barcodes(volume, distances / np.linalg.norm(normal))
    assert_same_barcodes(barcodes(volume, planes=[normal]), expected)


@pytest.mark.parametrize("options", [{}, {"counting": "authors"}, {"fixed_frame": True}], ids=str)
def test_real_normals_give_signature_of_integer_normals(get_short_walk, options):
    walk = get_short_walk(1, 90)
    settings = SignatureSettings(planes=32, body_rows=64, **options)
    angles = np.arctan2(*PLANE_NORMALS.T[::-1])
    normals = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    expected = signature(walk, settings)
    np.testing.assert_array_equal(signature(walk, settings, planes=normals), expected)


def test_signature_of_column_values_equals_left_plane(get_short_walk):
    walk = get_short_walk(1, 90)
    counts = signature(walk, values=lambda volume: 0.1 * np.indices(volume.shape)[2] - 3)
    np.testing.assert_array_equal(counts, signature(walk)[:2])
    volume = leg_volume(walk)
    assert_same_barcodes(barcodes(volume, planes=PLANES), barcodes(volume))


def test_constant_values_give_only_essential_classes(get_short_walk):
    counts = signature(get_short_walk(1, 90), values=[[5]])
    assert counts[0, 0] > 0 and (counts[:, ::2] == counts[:, :1]).all()


@pytest.mark.parametrize("shape", [(4, 4, 4), (1, 4, 4), (0, 4, 4)])
def test_empty_complex_has_no_bars(shape):
    volume = np.zeros(shape, bool)
    for filtration in {"planes": [(1, 2, 3)]}, {"values": np.ones((4, 4))}:
        assert [bars.shape for bars in barcodes(volume, **filtration)[0]] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"planes": (1, 0)}, r"\(p, 2\) normals .* got the shape \(2,\)"),
        ({"planes": ["left"]}, r"normals .* got \['left'\]"),
        ({"planes": 9}, "8, 16, 32"),
        ({"planes": [(0, 0)]}, "non-zero"),
        ({"planes": [(1, np.nan)]}, "finite"),
        ({"planes": [(1, 0)], "values": [[1]]}, "not both"),
        ({"values": np.ones(3)}, r"volume's shape \(3, 3, 3\) .* got \(3,\)"),
        ({"values": np.ones((2, 3, 3))}, r"got \(2, 3, 3\)"),
        ({"values": [[1, np.nan, 2]]}, "filtration 0 contains NaN"),
        ({"values": lambda volume: None}, "real numbers"),
        ({"volume": np.full((3, 3, 3), np.nan)}, "volume must not contain NaN"),
    ],
)
def test_invalid_filtration_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        barcodes(**{"volume": np.ones((3, 3, 3), bool)} | arguments)
