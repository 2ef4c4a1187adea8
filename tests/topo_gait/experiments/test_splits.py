import numpy as np

from topo_gait.data.synthetic import CASIA_WALK_NAMES
from topo_gait.experiments.features import WalkTable
from topo_gait.experiments.splits import list_half_gallery_masks, sample_gallery_mask


def test_random_gallery_has_requested_counts_and_leaves_a_probe():
    names = [*CASIA_WALK_NAMES, "nm-01", "nm-02", "bg-01"]
    walks = WalkTable(np.array([*"a" * 10, *"bbb"]), np.array(names), np.full(13, ""), {})
    rng = np.random.default_rng(0)
    masks = [sample_gallery_mask(walks, {"normal": 4, "bag": 1, "coat": 1}, rng) for _ in range(5)]
    for mask in masks:
        assert [part.sum() for part in np.split(mask, [6, 8, 10, 12])] == [4, 1, 1, 1, 0]
    assert len({mask.tobytes() for mask in masks}) > 1


def test_half_splits_probe_every_walk_and_keep_its_views_together():
    names = np.repeat([f"day{day}" for day in range(10)], 2)
    masks = list_half_gallery_masks(WalkTable(np.full(20, "a"), names, np.tile(["x", "y"], 10), {}))
    assert masks[0].tolist() == [True] * 10 + [False] * 10
    assert set(np.sum(masks, axis=0)) <= {2, 3, 4}
    assert all(mask.sum() == 10 and (mask[::2] == mask[1::2]).all() for mask in masks)
