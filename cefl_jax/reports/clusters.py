"""The part of an `adapt` report that shows the clusters, and the cameras that they connect."""

import numpy as np
from scipy.sparse import coo_array

from cefl_jax.data.records import Crops
from cefl_jax.reports import rendering
from cefl_jax.reports.rendering import Cell
from reid_core.text import format_count

_MAX_THUMBNAILS = 3000  # In the whole page.
_MAX_THUMBNAILS_PER_CLUSTER = 12
_MIN_THUMBNAILS_PER_CLUSTER = 3  # While the page's limit allows it.
_FULL_CLUSTER_COUNT = 12  # The largest clusters, which always get the maximum.
_MAX_CAMERAS = 40  # In the table of camera pairs.


def describe_clusters(labels: np.ndarray) -> str:
    """Returns the number and the sizes of the clusters as text. An outlier's label is -1."""
    sizes = np.bincount(labels[labels >= 0])
    images = format_count(len(labels), "image")
    if not len(sizes):
        return f"The adapted model finds no groups among {images}."
    outliers = format_count(int((labels < 0).sum()), "image")
    return (
        f"Among {images}, the adapted model finds {format_count(len(sizes), 'group')}, each of "
        f"which should be one person. The largest has {sizes.max():,} images, and the typical one "
        f"{np.median(sizes):,.0f}. Left out of all groups: {outliers}."
    )


def build_contact_sheets(crops: Crops, labels: np.ndarray) -> dict[str, list[list[Cell]]]:
    """Returns a row of thumbnails for each cluster, keyed by the sheet's heading.

    The largest come first, since they are the likeliest false merges. To limit the page's size,
    the smaller of many clusters get fewer thumbnails, or none.

    Args:
        crops: The clustered images.
        labels: `(n,)`, the cluster of each crop, or -1.
    """
    sizes = np.bincount(labels[labels >= 0])
    if not len(sizes):
        return {}
    cameras = crops.camera_numbers()
    outlier_count = (labels < 0).sum()
    members = np.split(np.lexsort((cameras, labels))[outlier_count:], np.cumsum(sizes))
    rows = []
    remaining_count = _MAX_THUMBNAILS
    for rank, label in enumerate(np.argsort(-sizes, kind="stable")):
        limit = _MAX_THUMBNAILS_PER_CLUSTER
        if rank >= _FULL_CLUSTER_COUNT:
            quota = max(remaining_count // (len(sizes) - rank), _MIN_THUMBNAILS_PER_CLUSTER)
            limit = min(limit, quota, remaining_count)
        indices = rendering.sample_evenly(members[label].tolist(), limit)
        remaining_count -= len(indices)
        camera_count = len(set(cameras[members[label]]))
        lines = (
            f"Group {rank + 1}",
            format_count(sizes[label], "image"),
            format_count(camera_count, "camera"),
        )
        cells = (
            Cell(
                rendering.load_thumbnail(crops, index), crops.cameras[index], "", crops.paths[index]
            )
            for index in indices
        )
        rows.append([Cell("", "\n".join(lines), "label"), *cells])
    heading = (
        f"All {format_count(len(sizes), 'group')}, the largest first, with each picture's camera"
    )
    return {heading: rows}


def build_camera_tables(crops: Crops, labels: np.ndarray) -> dict[str, list[list[str]]]:
    """Returns the number of clusters that each pair of cameras shares, keyed by a heading."""
    names = crops.camera_names()[:_MAX_CAMERAS]
    is_clustered = labels >= 0
    if len(names) < 2 or not is_clustered.any():
        return {}
    coordinates = labels[is_clustered], crops.camera_numbers()[is_clustered]
    shape = labels.max() + 1, len(crops.camera_names())
    image_counts = coo_array((np.ones(is_clustered.sum()), coordinates), shape).tocsr()
    incidence = (image_counts > 0).astype(int)
    shared_counts = (incidence.T @ incidence).toarray()[: len(names), : len(names)]
    rows = [
        [name, *(f"{count:,}" for count in counts)]
        for name, counts in zip(names, shared_counts, strict=True)
    ]
    return {"Groups that each pair of cameras share": [["Camera", *names], *rows]}
