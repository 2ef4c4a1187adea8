import numpy as np
import pytest

from topo_gait.recognition.descriptor_layout import ORIENTATION_BINS
from topo_gait.recognition.gradient_histograms import compute_gradient_histograms


def test_advancing_edge_has_one_orientation_and_only_gains_area():
    frames = (np.arange(32) < 10 + np.arange(8)[:, None, None]) * np.full((8, 1), 255)
    length, gained, lost = compute_gradient_histograms(frames, (4, 4)).sum(axis=(1, 2))
    assert length[ORIENTATION_BINS // 2] == pytest.approx(length.sum())
    assert gained[ORIENTATION_BINS // 2] > 0
    assert not lost.any()
