"""Evaluates a model's retrieval accuracy on a dataset's query and gallery splits."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cefl_jax.data import result_crops
from cefl_jax.data.discovery.name_patterns import is_functional_dependency, parse_benchmark_labels
from cefl_jax.data.records import Crops, Dataset
from cefl_jax.retrieval.features import encode_label_pair
from cefl_jax.retrieval.metrics import Scores, evaluate
from reid_core.errors import InputError
from reid_core.people_table import get_camera_key
from reid_core.text import format_list

if TYPE_CHECKING:
    from cefl_jax.models.model import Model

ScoreSummary = dict[str, Any]
"""Scores in the form that `metrics.json` stores."""


class Evaluation(NamedTuple):
    """A model's scores, and the embeddings that they were computed from."""

    summary: ScoreSummary
    query: np.ndarray
    gallery: np.ndarray


def score_features(
    query_embeddings: np.ndarray,
    query: Crops,
    gallery_embeddings: np.ndarray,
    gallery: Crops,
    **options: bool,
) -> Scores:
    """Computes mAP, CMC and mINP from embeddings.

    Args:
        query_embeddings: `(q, d)` embeddings.
        query: The q query crops, with identities.
        gallery_embeddings: `(g, d)` embeddings.
        gallery: The g gallery crops, with identities.
        **options: `rerank` and `trapezoid`, as for `evaluate`.

    Returns:
        The scores.
    """
    for crops in query, gallery:
        if unlabelled_paths := crops.paths[crops.identities == ""].tolist():
            raise InputError(
                "Scoring needs identities, and these have none: "
                f"{format_list(unlabelled_paths, 3)}",
                "Give a manifest with an 'identity' column, or a --pattern with {identity}.",
            )
    query, gallery = result_crops.qualify_local_ids(query, gallery)
    _check_identity_padding(set(query.identities.tolist()), set(gallery.identities.tolist()))
    query_cameras, gallery_cameras = resolve_camera_labels(query, gallery)
    return evaluate(
        query_embeddings,
        query.identities,
        query_cameras,
        gallery_embeddings,
        gallery.identities,
        gallery_cameras,
        query_tracks=query.tracks,
        gallery_tracks=gallery.tracks,
        **options,
    )


def _check_identity_padding(query_identities: set[str], gallery_identities: set[str]) -> None:
    """Raises `InputError` if the two splits pad numeric identities differently.

    Otherwise 1 to 999 would silently fail to match 0001 to 0999, while 1000 would match.
    """
    gallery_only = gallery_identities - query_identities
    by_unpadded_name = {name.lstrip("0"): name for name in gallery_only if name.isdecimal()}
    for query_name in sorted(query_identities - gallery_identities):
        if gallery_name := by_unpadded_name.get(query_name.lstrip("0")):
            raise InputError(
                f"The queries have the identity {query_name}, and the gallery has {gallery_name}. "
                "Spell an identity the same way in both."
            )


def resolve_camera_labels(query: Crops, gallery: Crops) -> list[np.ndarray]:
    """Returns the `(q,)` query cameras and the `(g,)` gallery cameras in one naming scheme.

    One split may name a camera by its directory, and the other by its number. The cameras in the
    file names are then used, if they are consistent with both.

    Raises:
        InputError: If the schemes differ and cannot be reconciled.
    """
    cameras = [query.cameras, gallery.cameras]
    query_keys, gallery_keys = (set(map(get_camera_key, np.unique(x))) - {""} for x in cameras)
    if not query_keys or not gallery_keys:
        return cameras
    are_disjoint = not query_keys & gallery_keys
    filename_cameras = [
        [parse_benchmark_labels(Path(path).name)[0] for path in crops.paths]
        for crops in (query, gallery)
    ]
    if all(
        all(parsed)
        and is_functional_dependency(given, parsed)
        and (are_disjoint or is_functional_dependency(parsed, given))
        for given, parsed in zip((x.tolist() for x in cameras), filename_cameras, strict=True)
    ):
        return list(map(np.array, filename_cameras))
    is_query_numeric = all(map(str.isdecimal, query_keys))
    is_gallery_numeric = all(map(str.isdecimal, gallery_keys))
    has_mixed_schemes = are_disjoint and is_query_numeric != is_gallery_numeric
    if has_mixed_schemes or _has_conflicting_cameras(query, gallery):
        raise InputError(
            f"The queries' cameras ({format_list(query.camera_names())}) and the gallery's "
            f"({format_list(gallery.camera_names())}) are named in different ways, so same-camera "
            "matches cannot be excluded. Name them alike in both splits."
        )
    return cameras


def _has_conflicting_cameras(query: Crops, gallery: Crops) -> bool:
    """Returns whether a file that is in both splits has two different cameras."""
    gallery_cameras = dict(zip(gallery.paths, gallery.cameras.tolist(), strict=True))
    return any(
        camera
        and gallery_cameras.get(path)
        and get_camera_key(camera) != get_camera_key(gallery_cameras[path])
        for path, camera in zip(query.paths, query.cameras.tolist(), strict=True)
        if os.path.isabs(path)  # noqa: PTH117
    )


def check_scorable(query: Crops, gallery: Crops) -> None:
    """Raises `InputError` now if evaluation would, by evaluating placeholder embeddings."""
    if not query or not gallery:
        raise InputError(
            f"There are {len(query)} query and {len(gallery)} gallery images to score; "
            "each split needs at least 1."
        )
    query = query[query.first_views(by_track=True)]
    gallery = gallery[gallery.first_views(by_track=True)]
    query_codes, gallery_codes = encode_label_pair(query.identities, gallery.identities)
    score_features(query_codes[:, None], query, gallery_codes[:, None], gallery)


def evaluate_model(model: "Model", dataset: Dataset, trapezoid: bool = False) -> Evaluation:
    """Embeds and evaluates a dataset's query and gallery splits.

    Args:
        model: The model. A calibrated one is evaluated with camera IDs at test time, and again
            without them, under the summary's key `without_cameras`.
        dataset: The dataset.
        trapezoid: Whether to compute mAP with the trapezoid rule.

    Returns:
        The scores, and the `(q, d)` and `(g, d)` embeddings.
    """
    # These import JAX, which scoring stored embeddings does not need.
    from cefl_jax.embedder import Embedder
    from cefl_jax.models.calibration import apply_calibration_batched

    def evaluate_embeddings(query: np.ndarray, gallery: np.ndarray) -> Evaluation:
        scores = score_features(query, dataset.query, gallery, dataset.gallery, trapezoid=trapezoid)
        return Evaluation(scores.to_dict(), query, gallery)

    embedder = Embedder(model.uncalibrated())
    query = embedder.embed_crops(dataset.query)
    gallery = embedder.embed_crops(dataset.gallery)
    calibration = model.calibration
    if not calibration:
        return evaluate_embeddings(query, gallery)
    with_cameras = evaluate_embeddings(
        apply_calibration_batched(
            calibration, query, model.camera_numbers(dataset.query.cameras.tolist())
        ),
        apply_calibration_batched(
            calibration, gallery, model.camera_numbers(dataset.gallery.cameras.tolist())
        ),
    )
    without_cameras = evaluate_embeddings(
        apply_calibration_batched(calibration, query),
        apply_calibration_batched(calibration, gallery),
    )
    summary = {**with_cameras.summary, "without_cameras": without_cameras.summary}
    return with_cameras._replace(summary=summary)


def format_scores(summary: ScoreSummary) -> str:
    """Formats the main scores on one line, as percentages."""
    labels = {"mean_ap": "mAP", "rank1": "rank-1", "rank5": "rank-5", "mean_inp": "mINP"}
    text = "  ".join(f"{label} {100 * summary[key]:5.1f}" for key, label in labels.items())
    if without_cameras := summary.get("without_cameras"):
        text += f"  (with camera IDs; mAP {100 * without_cameras['mean_ap']:.1f} without them)"
    return text
