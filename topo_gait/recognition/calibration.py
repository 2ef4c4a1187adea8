"""Measures impostor scores on the enrolled people, for the open-set thresholds."""

import math
from dataclasses import replace

import numpy as np

from topo_gait.recognition.descriptor_layout import merge_halves
from topo_gait.recognition.open_set import MIN_CALIBRATION_PEOPLE
from topo_gait.recognition.view_clustering import compute_adjacency
from topo_gait.recognition.view_groups import ViewGroup, compute_descriptor_similarity

_MAX_PROBES_PER_GROUP = 5000  # Walks; a larger group is subsampled evenly.
_MAX_NOISE_SAMPLES = 50  # Walks of a group on which the noise level is measured.


def calibrate_groups(groups: list[ViewGroup], descriptors: np.ndarray) -> list[ViewGroup]:
    """Adds to each group the scores of enrolled walks that are held out as impostors.

    Differences in body shape can split one camera's walks into several small groups, and an
    impostor is compared with all of them. So walks are also scored against the adjacent groups.

    Args:
        groups: The fitted groups of a gallery.
        descriptors: `(walks, 2, d)`, of the whole gallery.

    Returns:
        The groups, with `impostor_scores`, `impostor_medians` and `half_similarity` set.
    """
    group_indices = np.full(len(descriptors), -1)
    people = np.zeros(len(descriptors), int)
    for index, group in enumerate(groups):
        group_indices[_subsample_rows(group.rows, _MAX_PROBES_PER_GROUP)] = index
        people[group.rows] = group.person_indices
    adjacency = compute_adjacency(np.stack([group.centroid for group in groups]))
    probe_rows = [np.flatnonzero(np.isin(group_indices, np.flatnonzero(x))) for x in adjacency]
    top_scores = np.full(len(descriptors), np.nan, np.float32)
    calibrated = []
    for index, (group, rows) in enumerate(zip(groups, probe_rows, strict=True)):
        scores = group.compute_impostor_scores(descriptors, rows, people[rows])
        top_scores[rows] = np.fmax(top_scores[rows], scores)
        keep_mask = (group_indices[rows] == index) & (len(group.people) >= MIN_CALIBRATION_PEOPLE)
        samples = descriptors[_subsample_rows(group.rows, _MAX_NOISE_SAMPLES)]
        half_similarity = _compute_half_similarity(samples)
        calibrated.append(
            replace(group, impostor_scores=scores[keep_mask], half_similarity=half_similarity)
        )
    return [
        replace(group, impostor_medians=_compute_person_medians(top_scores[rows], people[rows]))
        for group, rows in zip(calibrated, probe_rows, strict=True)
    ]


def _subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / max_count)]


def _compute_half_similarity(descriptors: np.ndarray) -> np.ndarray:
    similarities = [
        compute_descriptor_similarity(merge_halves(halves[None, :1]), halves[None, 1:])
        for halves in descriptors
    ]
    return np.asarray(np.median(similarities, axis=0), np.float32)


def _compute_person_medians(scores: np.ndarray, people: np.ndarray) -> np.ndarray:
    is_valid = ~np.isnan(scores)
    scores = scores[is_valid]
    people = people[is_valid]
    return np.array([np.median(scores[people == x]) for x in np.unique(people)], np.float32)
