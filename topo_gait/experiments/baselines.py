"""Baseline features that use no topology."""

import numpy as np

from topo_gait.preprocessing.alignment import Band, align_band
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.settings import IMPROVED_SIGNATURE
from topo_gait.topology.cell_complex import find_full_cubes
from topo_gait.topology.filtrations import PLANE_NORMALS, compute_filtrations
from topo_gait.topology.signatures import build_leg_volume


def compute_gait_energy_image(sequence: SilhouetteSequence, band: Band) -> np.ndarray:
    """Returns the gait energy image (GEI; Han and Bhanu, 2006) of `band`, centred on that band."""
    frames = align_band(sequence, band, 64, centred_on=band)
    return np.asarray(frames.mean(axis=0, dtype=np.float32) / 255)


def count_surface_vertices(sequence: SilhouetteSequence) -> np.ndarray:
    """Ablates persistence from the improved signature, by binning vertices instead of bars.

    Returns:
        `(planes, 2 * windows)` square roots of the vertex counts per frame.
    """
    cube_counts = find_full_cubes(build_leg_volume(sequence, IMPROVED_SIGNATURE)).view(np.uint8)
    # Sum the eight cubes around each vertex.
    cube_counts = cube_counts[1:] + cube_counts[:-1]
    cube_counts = cube_counts[:, 1:] + cube_counts[:, :-1]
    cube_counts = cube_counts[:, :, 1:] + cube_counts[:, :, :-1]
    frequency = ((cube_counts > 0) & (cube_counts < 8)).mean(axis=0)
    normals = PLANE_NORMALS[: IMPROVED_SIGNATURE.planes]
    filtrations = compute_filtrations(np.argwhere(frequency), normals, frequency.shape)
    bin_count = 2 * IMPROVED_SIGNATURE.windows
    bins = filtrations.levels * bin_count // (filtrations.max_level[:, None] + 1)
    weights = frequency[frequency > 0]
    return np.sqrt(np.stack([np.bincount(plane_bins, weights, bin_count) for plane_bins in bins]))
