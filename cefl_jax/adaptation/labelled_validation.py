"""The optional labelled images for model selection. Training never sees their identities."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.adaptation.gain_estimation import (
    MIN_IDENTITIES,
    Mask,
    encode_identities,
    find_matchable_labels,
)
from cefl_jax.adaptation.validation_split import (
    MAX_EVALUATION_IMAGES,
    MAX_HELD_OUT_FRACTION,
    sample_groups,
)
from cefl_jax.data import loading, result_crops
from cefl_jax.data.discovery.crop_sources import NO_LABELS, Sources, is_manifest, to_source_list
from cefl_jax.data.records import JUNK, Crops
from cefl_jax.data.result_directory import is_result_directory
from cefl_jax.embedder import Embedder
from reid_core import files
from reid_core.errors import InputError, require
from reid_core.text import format_list

_REQUIREMENT = (
    f"--labelled needs {MIN_IDENTITIES} or more people who each have two images from different "
    "tracks"
)


class LabelledSet(NamedTuple):
    """Labelled images. They are matched to the adaptation images by checksum."""

    crops: Crops
    checksums: np.ndarray
    """`(n,)`, one for each crop."""
    digest: str
    """Identifies the whole set."""

    def select_held_out_mask(self, image_checksums: np.ndarray) -> Mask:
        """Returns a mask of the adaptation images that must be excluded from training.

        These are all the labelled ones, unless they are over half of the images, as when one
        result directory supplies both. Then they are whole identities, with about a third.
        """
        labelled_mask = np.isin(image_checksums, self.checksums)
        if labelled_mask.mean() <= MAX_HELD_OUT_FRACTION:
            return labelled_mask
        labels = encode_identities(self.crops)
        _, matchable = find_matchable_labels(labels, self.crops, np.ones(len(labels), bool))
        image_counts = np.bincount(labels, np.isin(self.checksums, image_checksums))
        shuffled = np.random.default_rng(0).permutation(matchable)
        selected = shuffled[np.cumsum(image_counts[shuffled]) <= len(image_checksums) / 3]
        if len(selected) < MIN_IDENTITIES:
            smallest_first = np.argsort(image_counts[matchable], kind="stable")
            selected = matchable[smallest_first[:MIN_IDENTITIES]]
        return np.isin(image_checksums, self.checksums[np.isin(labels, selected)])

    def select_queries(self, train_checksums: np.ndarray) -> tuple[Crops, Mask]:
        """Returns the crops, and a mask of the identities that have no training image."""
        identities = self.crops.identities
        train_identities = identities[np.isin(self.checksums, train_checksums)]
        query_mask = ~np.isin(identities, train_identities)
        require(
            _has_enough_identities(self.crops, query_mask),
            f"{_REQUIREMENT}, and most of these are among the images trained on.",
            "Label other people, or exclude these from the images and choose a new --out.",
        )
        return self.crops, query_mask


def read_labelled_set(images: Sources, pattern: str, embedder: Embedder) -> LabelledSet:
    """Returns the readable images of whole identities, up to `MAX_EVALUATION_IMAGES`.

    Args:
        images: The sources of `--labelled`.
        pattern: The value of `--labelled-pattern`, or empty to infer the layout.
        embedder: Used to infer the layout.
    """
    crops = result_crops.select_identified(_find_labelled_crops(images, pattern, embedder))
    require(
        all(crops.identities),
        f"--labelled needs identities, and these images have none: "
        f"{format_list(crops.paths[crops.identities == ''], 3)}",
        "Give a CSV file with an 'identity' column, or --labelled-pattern '{identity}/*'.",
    )
    crops = crops[crops.identities != JUNK]
    rng = np.random.default_rng(0)
    crops = crops[sample_groups(encode_identities(crops), MAX_EVALUATION_IMAGES, rng)]
    checked = loading.validate_images(crops)
    # A copy of a file would be a trivial match.
    unique_indices = np.sort(np.unique(checked.checksums, return_index=True)[1])
    crops = checked.crops[unique_indices]
    require(_has_enough_identities(crops, np.ones(len(crops), bool)), f"{_REQUIREMENT}.")
    return LabelledSet(crops, checked.checksums[unique_indices], checked.digest)


def _find_labelled_crops(images: Sources, pattern: str, embedder: Embedder) -> Crops:
    """Without other labels, sibling directories are identities, unless inferred to be cameras."""
    if pattern or any(
        is_manifest(source) or is_result_directory(files.make_absolute(source))
        for source in to_source_list(images)
    ):
        return embedder.find_crops(images, pattern)
    with contextlib.suppress(InputError):  # Its message would recommend --pattern.
        crops = embedder.find_crops(images)
        if any(crops.identities) or not all(crops.tracks):
            return crops
    crops = embedder.find_crops(images, NO_LABELS)
    if len({Path(path).parent.parent for path in crops.paths}) > 1:
        return crops
    return embedder.find_crops(images, "{identity}/*")


def _has_enough_identities(crops: Crops, query_mask: Mask) -> bool:
    if not crops:
        return False
    _, matchable = find_matchable_labels(encode_identities(crops), crops, query_mask)
    return len(matchable) >= MIN_IDENTITIES
