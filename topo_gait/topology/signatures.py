"""The paper's signature: the number of bars alive at, and born in, each window of a barcode."""

import numpy as np
from numpy.typing import ArrayLike

from reid_core.errors import require
from topo_gait.arrays import Array, get_array_namespace
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.alignment import BODY, LEGS, align_band
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.masks import FOREGROUND_THRESHOLD
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.settings import SignatureSettings
from topo_gait.topology.cell_complex import intersect_cube_corners
from topo_gait.topology.persistence import (
    INFINITE_DEATH,
    Bars,
    compute_bars,
    compute_persistence,
    concatenate_barcodes,
)
from topo_gait.topology.tie_breaking import (
    compute_time_ordered_bars,
    compute_time_ordered_persistence,
)
from topo_gait.topology.vertex_values import VertexValues, rank_filtrations

_LEVELS_PER_WINDOW = 2**30  # Real filtration values are rounded to this resolution.


def signature(
    frames: ArrayLike,
    settings: SignatureSettings | None = None,
    *,
    planes: ArrayLike | None = None,
    values: VertexValues | None = None,
) -> np.ndarray:
    """Computes the topological signature of a walk.

    Reference: "Metric Learning to improve the persistent homology-based gait recognition".

    Args:
        frames: `(t, h, w)` masks.
        settings: The parameters. `None` follows the paper's text.
        planes: Normals, as for `barcodes`, which replace `settings.planes`. The windows span the
            distances from the plane to the farthest vertex.
        values: Instead of planes, values on the `leg_volume` or a function of it, as for
            `barcodes`. The windows span the vertices' values, or with `settings.fixed_frame` all.

    Returns:
        `(2 * filtrations, 2 * windows)` counts. Row `2p` is the H0 barcode of filtration `p`, by
        default in the order of `PLANES`, and row `2p + 1` is its H1 barcode.

    >>> from topo_gait import generate_walk
    >>> signature(generate_walk(0)).shape
    (16, 48)
    >>> signature(generate_walk(0), values=lambda volume: volume.mean(axis=0)).shape
    (2, 48)
    """
    sequence = preprocess_walk(frames)
    return compute_sequence_signature(sequence, _validate_settings(settings), planes, values)


def leg_volume(frames: ArrayLike, settings: SignatureSettings | None = None) -> np.ndarray:
    """Builds the paper's 3D binary image: the lowest quarter of each silhouette, stacked in time.

    Args:
        frames: `(t, h, w)` masks.
        settings: Its `body_rows` sets the scale, and its `centre` the alignment.

    Returns:
        A boolean `(t, rows, columns)` volume, for `barcodes`.

    >>> from topo_gait import generate_walk
    >>> leg_volume(generate_walk(0)).shape
    (48, 32, 128)
    """
    return build_leg_volume(preprocess_walk(frames), _validate_settings(settings))


def align_walk(frames: ArrayLike, body_rows: int = 64) -> np.ndarray:
    """Cleans, scales and centres a walk's silhouettes, as a start for your own feature.

    Noise and incomplete frames are removed, and a rightward walk is mirrored.

    Args:
        frames: `(t, h, w)` masks.
        body_rows: The body's height in pixels, from 16 to 512.

    Returns:
        `(t, body_rows, body_rows)` float32 masks from 0 to 1, centred on the body's centroid.

    >>> from topo_gait import generate_walk
    >>> align_walk(generate_walk(0)).shape
    (48, 64, 64)
    """
    settings = SignatureSettings(body_rows=body_rows)
    masks = align_band(preprocess_walk(frames), BODY, settings.body_rows, centred_on=BODY)
    return np.asarray(masks / 255, np.float32)


def compute_sequence_signature(
    sequence: SilhouetteSequence,
    settings: SignatureSettings,
    planes: ArrayLike | None = None,
    values: VertexValues | None = None,
) -> np.ndarray:
    """Returns `signature` for a preprocessed walk. Raises `UnusableWalk` if it has no complex."""
    volume = build_leg_volume(sequence, settings)
    counts = compute_volume_signature(volume, settings, planes, values)
    if not counts.any() and not intersect_cube_corners(volume).any():
        raise UnusableWalk("the complex is empty: the legs never overlap in consecutive frames")
    return counts


def compute_volume_signature(
    volume: np.ndarray,
    settings: SignatureSettings,
    planes: ArrayLike | None = None,
    values: VertexValues | None = None,
) -> np.ndarray:
    """Returns `signature` for a boolean `(t, h, w)` volume."""
    if planes is None and values is None:
        find_bars = compute_time_ordered_bars if settings.counting == "authors" else compute_bars
        bars = find_bars(volume, settings.planes, settings.fixed_frame)
    else:
        bars = _compute_rounded_bars(volume, settings, planes, values)
    counts: np.ndarray = count_bars_per_window(bars, settings.windows)
    return np.sqrt(counts / len(volume)) if settings.root_of_rate else counts


def build_leg_volume(sequence: SilhouetteSequence, settings: SignatureSettings) -> np.ndarray:
    """Returns `leg_volume` for a preprocessed walk."""
    centred_on = {"body": BODY, "legs": LEGS}[settings.centre]
    return align_band(sequence, LEGS, settings.body_rows, centred_on) > FOREGROUND_THRESHOLD


def count_bars_per_window(bars: Bars, window_count: int) -> Array:
    """Vectorises barcodes. Integer arithmetic keeps births on a window boundary exact.

    Args:
        bars: The bars, as NumPy or JAX arrays.
        window_count: The number of windows, each of width `h`, from 0 to the maximum level.

    Returns:
        `(barcodes, 2 * window_count)` counts. Entry `2s` counts the bars with
        `birth <= s * h < death`, and entry `2s + 1` those with `s * h < birth < (s + 1) * h`.
    """
    xp = get_array_namespace(bars.birth)
    max_level = xp.maximum(bars.max_level, 1)[bars.barcode_index // 2]
    overflow_bin = window_count  # Collects the bars that are not counted.

    def count_by_window(window: Array) -> Array:
        bin_count = window_count + 1
        size = 2 * len(bars.max_level) * bin_count
        counts = xp.bincount(bars.barcode_index * bin_count + window, minlength=size)
        return counts.reshape(-1, bin_count)[:, :-1]

    first_alive = -(-bars.birth * window_count // max_level)  # Ceiling division.
    first_dead = -(-bars.death * window_count // max_level)
    first_dead = xp.where(bars.death == INFINITE_DEATH, overflow_bin, first_dead)
    alive_counts = xp.cumsum(count_by_window(first_alive) - count_by_window(first_dead), axis=1)
    is_born_on_boundary = bars.birth * window_count % max_level == 0
    birth_counts = count_by_window(xp.where(is_born_on_boundary, overflow_bin, first_alive - 1))
    return xp.stack([alive_counts, birth_counts], axis=-1).reshape(len(alive_counts), -1)


def _compute_rounded_bars(
    volume: np.ndarray,
    settings: SignatureSettings,
    planes: ArrayLike | None,
    values: VertexValues | None,
) -> Bars:
    """Rounds the bars of real filtrations to integers, so that a window's boundary is exact."""
    is_time_ordered = settings.counting == "authors"
    find_bars = compute_time_ordered_persistence if is_time_ordered else compute_persistence
    cells, filtrations = rank_filtrations(
        volume, planes, values, settings.fixed_frame, keep_all_cells=is_time_ordered
    )
    max_level = settings.windows * _LEVELS_PER_WINDOW
    intervals = []
    for vertex_levels, level_values, (low, high) in filtrations:
        fractions = (level_values - low) / (high - low or 1)
        rounded = np.append(np.rint(fractions * max_level), INFINITE_DEATH).astype(np.int64)
        intervals += [rounded[bars] for bars in find_bars(cells, vertex_levels, len(level_values))]
    max_levels = np.full(len(filtrations), max_level, np.int64)
    return concatenate_barcodes(intervals, max_levels, 1 / max_levels)


def _validate_settings(settings: SignatureSettings | None) -> SignatureSettings:
    require(
        isinstance(settings, SignatureSettings | None),
        f"settings must be SignatureSettings or None, got a {type(settings).__name__}; "
        "pass a filtration as planes= or values=",
    )
    return settings or SignatureSettings()
