"""Pseudo-labels: identities that are estimated from embeddings, without annotations."""

import functools
from pathlib import Path

import numpy as np

from cefl_jax import parallel
from cefl_jax.data.discovery.name_patterns import parse_benchmark_frame
from cefl_jax.data.records import Crops
from cefl_jax.linking import link_tracks
from cefl_jax.linking.crop_times import CropTimes, fit_time_affinity
from cefl_jax.linking.crop_tracks import build_track_table, list_unsampled_tracks
from cefl_jax.retrieval.clustering import Clustering, cluster
from cefl_jax.retrieval.features import centre_by_camera
from reid_core.errors import require


def read_crop_times(crops: Crops) -> CropTimes:
    """Returns the crops' seconds, or else their frames, from a manifest or benchmark file names.

    Raises:
        InputError: If no crop has a time, or if the crops have tracks.
    """
    require(
        (crops.tracks == "").all(),
        "cluster.use_times is for crops without tracks. Tracks with times are linked without it.",
    )
    sequences, frames = zip(
        *(parse_benchmark_frame(Path(x).name) for x in crops.paths), strict=True
    )
    times = np.array(frames)
    if crops.sightings is not None and np.isfinite(crops.sightings[:, :2]).any():
        has_seconds = np.isfinite(crops.sightings[:, 1]).any()
        times = crops.sightings[:, int(has_seconds)]
        sequences = ("",) * len(crops)
    require(
        np.isfinite(times).any(),
        f"cluster.use_times needs times, but none of the {len(crops):,} training images has one.",
        "Give a manifest with a 'frame' or 'seconds' column, or Market-1501's file names.",
    )
    clocks = np.stack([crops.cameras, sequences], axis=1)
    return CropTimes(np.unique(clocks, axis=0, return_inverse=True)[1], times)


def has_timed_tracks(crops: Crops) -> bool:
    """Returns whether every crop has a track, and a frame or time."""
    has_times = crops.sightings is not None and np.isfinite(crops.sightings[:, :2]).any(1).all()
    return bool(has_times and (crops.tracks != "").all())


def assign_pseudo_labels(
    embeddings: np.ndarray, crops: Crops, radius: float = 0.0, times: CropTimes | None = None
) -> Clustering:
    """Clusters camera-centred embeddings. All hosts must call it, since they share the kNN search.

    If every crop has a track and a frame or time, and `radius` is 0, the tracks are linked instead.
    Two tracks in one frame then never get the same label, and overlapping cameras give positive
    pairs that appearance alone would miss.

    Args:
        embeddings: `(n, d)` L2-normalised embeddings.
        crops: The n crops, which provide cameras, tracks, frames, times and boxes.
        radius: DBSCAN eps, as a Jaccard distance. 0 estimates it from the data.
        times: If given, transit times are learnt from the clusters, and the crops are clustered
            again with them.

    Returns:
        The lead host's clustering: `(n,)` labels with -1 for outliers, eps and the cluster count.
    """
    cameras = crops.camera_numbers()
    tracks = crops.track_numbers()
    if radius or not has_timed_tracks(crops):
        centred = centre_by_camera(embeddings, cameras)
        cluster_crops = functools.partial(
            cluster, centred, cameras, radius or None, tracks, across_hosts=True
        )
        labels, radius, _ = cluster_crops()
        if times:
            labels, radius, _ = cluster_crops(affinity=fit_time_affinity(times, labels))
    else:
        directories = [table.directory for table in crops.tables]
        table = build_track_table(crops, embeddings, list_unsampled_tracks(crops), directories)
        labels = link_tracks(table).identities[table.crops.tracks].astype(np.int32)
    labels, radius = parallel.from_lead_host((labels, radius))
    return Clustering(labels, float(radius), int(labels.max()) + 1)
