"""Reads the authors' stored signatures of CASIA-B's side view, and compares with them."""

from pathlib import Path

import numpy as np
import scipy.io

from reid_core.errors import InputError, require
from topo_gait.arrays import normalize_l2
from topo_gait.data.layout import Record
from topo_gait.reports.tables import Cell, Table

_VIEW = "090"
_WALK_ORDER = ("bg-01", "bg-02", "cl-01", "cl-02", *(f"nm-0{take}" for take in range(1, 7)))
# In the order of `PLANES`. C is H0 (components), and T is H1 (tunnels).
MAT_FIELDS = [
    f"PersistentHomology{axis}{side}{dimension}"
    for axis in ("X", "Y", "XY", "YX")
    for side in "LR"
    for dimension in "CT"
]
_ENTRY_SUBSETS = {
    "all": np.s_[:, :, :],
    "H0, bars crossing": np.s_[:, ::2, ::2],
    "H0, bars beginning": np.s_[:, ::2, 1::2],
    "H1, bars crossing": np.s_[:, 1::2, ::2],
    "H1, bars beginning": np.s_[:, 1::2, 1::2],
}


def read_reference_signatures(path: Path, records: list[Record]) -> dict[Record, np.ndarray]:
    """Returns each record's `(16, 48)` signature, from the authors' GaitSignatures.mat."""
    try:
        content = scipy.io.loadmat(str(path), simplify_cells=True)["GaitSignatures"]
        signatures = np.stack([content[name] for name in MAT_FIELDS], axis=1).astype(float)
    except (OSError, ValueError, LookupError, scipy.io.matlab.MatReadError) as error:
        raise InputError(f"{path} is not the authors' GaitSignatures.mat ({error})") from error
    signature_by_key = {
        (f"{label:03}", _WALK_ORDER[row % len(_WALK_ORDER)], _VIEW): signatures[row]
        for row, label in enumerate(content["Labels"])
    }
    for record in records:
        require(
            record.key in signature_by_key,
            f"the authors' signatures do not include {'/'.join(record.key)}: they cover CASIA-B's "
            f"view {_VIEW}, without person 005",
        )
    return {record: signature_by_key[record.key] for record in records}


def compare_signatures(computed: np.ndarray, reference: np.ndarray, people: np.ndarray) -> Table:
    """Measures the agreement between two sets of signatures of the same walks.

    Args:
        computed: `(n, 16, 48)` signatures from this package.
        reference: `(n, 16, 48)` signatures from the authors.
        people: `(n,)` person of each walk.

    Returns:
        A table with a row for each subset of the entries.
    """
    table = Table(
        "agreement",
        "Our signatures against the authors'",
        "Correlations of square-rooted counts, in percent: a walk's with theirs, and again after "
        "each side's mean signature is taken away. Then how often the best correlated of all "
        "their walks is the same person's, and our total count as a share of theirs.",
    )
    for name, subset in _ENTRY_SUBSETS.items():
        roots = [np.sqrt(x[subset]).reshape(len(x), -1) for x in (computed, reference)]
        correlations = _compute_correlations(*roots)
        centred_correlations = _compute_correlations(*(x - x.mean(axis=0) for x in roots))
        is_same_person = people[centred_correlations.argmax(axis=1)] == people
        table.rows[name] = {
            "correlation": Cell.from_fractions(np.diag(correlations)),
            "without the mean": Cell.from_fractions(np.diag(centred_correlations)),
            "same person": Cell.from_fractions(np.mean(is_same_person)),
            "total": Cell.from_fractions(computed[subset].sum() / reference[subset].sum()),
        }
    return table


def _compute_correlations(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the Pearson correlation of every row of `left` with every row of `right`."""
    left = normalize_l2(left - left.mean(axis=1, keepdims=True))
    right = normalize_l2(right - right.mean(axis=1, keepdims=True))
    return np.asarray(left @ right.T)
