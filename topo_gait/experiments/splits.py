"""Gallery and development splits. A gallery mask is true for enrolled walks, false for probes."""

from collections import defaultdict
from itertools import combinations
from math import comb

import numpy as np

from topo_gait.data.layout import CASIA_WALK_PATTERN
from topo_gait.experiments.features import WalkTable

CONDITION_NAMES = {"nm": "normal", "bg": "bag", "cl": "coat"}
_CASIA_GALLERY_WALKS = ("nm-01", "nm-02", "nm-03", "nm-04")
_DEVELOPMENT_FRACTION = 74 / 124  # Of the people: CASIA-B's standard training split.
_MAX_HALF_SPLITS = 6


def has_casia_names(walks: WalkTable) -> bool:
    return all(CASIA_WALK_PATTERN.fullmatch(name) for name in set(walks.walk))


def get_condition_masks(walks: WalkTable) -> dict[str, np.ndarray]:
    """Returns a mask per CASIA-B condition, or one mask, `all`, if the walks have other names."""
    if not has_casia_names(walks):
        return {"all": np.ones(len(walks.walk), bool)}
    return {name: np.char.startswith(walks.walk, code) for code, name in CONDITION_NAMES.items()}


def get_fixed_gallery_mask(walks: WalkTable) -> np.ndarray:
    """Selects nm-01 to nm-04, or with other names the first half of each person's walks."""
    if has_casia_names(walks):
        return np.isin(walks.walk, _CASIA_GALLERY_WALKS)
    return list_half_gallery_masks(walks)[0]


def sample_gallery_mask(
    walks: WalkTable, counts: dict[str, int], rng: np.random.Generator
) -> np.ndarray:
    """Samples `counts[condition]` walks of each person, always leaving a probe per condition."""
    is_gallery = np.zeros(len(walks.walk), bool)
    condition_masks = get_condition_masks(walks)
    for person in np.unique(walks.person):
        for condition, count in counts.items():
            indices = np.flatnonzero((walks.person == person) & condition_masks[condition])
            is_gallery[rng.permutation(indices)[: min(count, len(indices) - 1)]] = True
    return is_gallery


def list_half_gallery_masks(walks: WalkTable) -> list[np.ndarray]:
    """Lists up to six ways to enrol half of each person's walks, starting with the first half.

    All views of one walk are on the same side of each split.
    """
    indices_by_person: dict[str, dict[str, int]] = defaultdict(dict)
    walk_indices = [
        indices_by_person[person].setdefault(walk, len(indices_by_person[person]))
        for person, walk in zip(walks.person, walks.walk, strict=True)
    ]
    walk_count = int(np.median([len(indices) for indices in indices_by_person.values()]))
    gallery_count = max(walk_count // 2, 1)
    if comb(walk_count, gallery_count) <= _MAX_HALF_SPLITS:
        subsets = combinations(range(walk_count), gallery_count)
        return [np.isin(walk_indices, subset) for subset in subsets]
    starts = np.unique(np.arange(_MAX_HALF_SPLITS) * walk_count // _MAX_HALF_SPLITS)
    return [
        np.isin(walk_indices, (start + np.arange(gallery_count)) % walk_count) for start in starts
    ]


def select_development_people(people: list[str]) -> list[str]:
    """Returns 001 to 074 for CASIA-B, and the same leading fraction for another dataset."""
    return people[: round(len(people) * _DEVELOPMENT_FRACTION)]
