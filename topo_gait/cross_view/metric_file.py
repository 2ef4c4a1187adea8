"""Serialises an `Encoder`, to a metric file or inside a gallery file.

docs/reference/gait-formats.md describes the format.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from topo_gait.cross_view.embeddings import CADENCE_OFFSET, STRIPS
from topo_gait.cross_view.encoder import CrossValidationScores, Encoder
from topo_gait.cross_view.histograms import CUE_COLUMNS, PROFILE_COLUMNS, PROFILE_ROWS
from topo_gait.cross_view.strip_projection import (
    CUE_WEIGHTS,
    STRIP_DIM,
    CueProjection,
    StripProjection,
)
from topo_gait.cross_view.view_estimation import ViewEstimator
from topo_gait.tensor_files import TensorFileFormat, TensorReader

METRIC_FORMAT = TensorFileFormat("metric", version=2, command="topo-gait fit")
_METRIC_KEY = "metric"  # The header entry, and the prefix of every tensor name.

# The stored key of each field. The keys are part of the file format, and their order determines
# `compute_fingerprint`.
_VIEW_ESTIMATOR_KEYS = {
    "logit_weights": "logits",
    "degradation_weights": "roughness",
    "view_basis": "modes",
    "view_similarity": "nearness",
}
_CUE_PROJECTION_KEYS = {"pca_axes": "axes", "view_means": "centres", "projection": "projection"}
_CUE_KEYS = {
    "body_x": "place in the body",
    "row_x": "place in the row",
    "speed": "speed",
    "curvature": "bend",
    "asymmetry": "twist",
    "row_width": "row_width",
}
_JOINT_KEYS = {"joint_axes": "joint/axes", "joint_projection": "joint/projection"}
_COHORT_KEY = f"{_METRIC_KEY}/cohort_factor"
_SCORE_KEYS = {
    "rank_one": "rank_one",
    "gallery_size": "among",
    "impostor_mean": "stranger_mean",
    "impostor_std": "stranger_spread",
}


def write_metric(path: Path, encoder: Encoder) -> None:
    """Writes a metric file. Raises `InputError` if `path` is a file of another format."""
    METRIC_FORMAT.write_file(path, *serialize_encoder(encoder))


def read_metric(path: Path) -> Encoder:
    with METRIC_FORMAT.open_file(path) as file:
        return deserialize_encoder(file)


def serialize_encoder(encoder: Encoder) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the tensors and the header entry that store `encoder`."""
    tensors = {
        f"{_METRIC_KEY}/{key}": getattr(encoder.view_estimator, field)
        for field, key in _VIEW_ESTIMATOR_KEYS.items()
    }
    for strip_index, strip in enumerate(encoder.projections):
        for cue, projection in zip(CUE_WEIGHTS, strip.cues, strict=True):
            compact = projection._replace(pca_axes=projection.pca_axes.astype(np.float16))
            for field, key in _CUE_PROJECTION_KEYS.items():
                tensors[f"{_get_cue_prefix(strip_index, cue)}/{key}"] = getattr(compact, field)
        compact_strip = strip._replace(joint_axes=strip.joint_axes.astype(np.float16))
        for field, key in _JOINT_KEYS.items():
            tensors[f"{_METRIC_KEY}/{strip_index}/{key}"] = getattr(compact_strip, field)
    tensors[_COHORT_KEY] = encoder.cohort_factor
    scores = {key: getattr(encoder.held_out, field) for field, key in _SCORE_KEYS.items()}
    metadata = {"views": encoder.views, "people": encoder.person_count, **scores}
    return tensors, {_METRIC_KEY: json.dumps(metadata)}


def has_encoder(file: TensorReader) -> bool:
    return _METRIC_KEY in file.metadata()


def deserialize_encoder(file: TensorReader) -> Encoder:
    """Reads the encoder from an open metric or gallery file."""
    tensors = {
        name: file.get_tensor(name).astype(np.float32)
        for name in file.keys()  # noqa: SIM118  # A safetensors file is not iterable.
        if name.startswith(f"{_METRIC_KEY}/")
    }
    metadata = json.loads(file.metadata()[_METRIC_KEY])
    if _COHORT_KEY not in tensors:
        tensors |= _create_version_2_tensors(tensors, len(metadata["views"]))

    def read_fields(prefix: str, keys: dict[str, str]) -> dict[str, np.ndarray]:
        return {field: tensors[f"{prefix}/{key}"] for field, key in keys.items()}

    projections = [
        StripProjection(
            cues=[
                CueProjection(**read_fields(_get_cue_prefix(index, cue), _CUE_PROJECTION_KEYS))
                for cue in CUE_WEIGHTS
            ],
            **read_fields(f"{_METRIC_KEY}/{index}", _JOINT_KEYS),
        )
        for index in range(len(STRIPS))
    ]
    scores = {field: metadata[key] for field, key in _SCORE_KEYS.items()}
    return Encoder(
        views=tuple(metadata["views"]),
        person_count=metadata["people"],
        held_out=CrossValidationScores(**scores),
        view_estimator=ViewEstimator(**read_fields(_METRIC_KEY, _VIEW_ESTIMATOR_KEYS)),
        projections=projections,
        cohort_factor=tensors[_COHORT_KEY],
    )


def compute_fingerprint(encoder: Encoder) -> str:
    """Hashes the parameters. Embeddings are comparable only if their encoders' hashes are equal."""
    hasher = hashlib.sha256()
    for tensor in serialize_encoder(encoder)[0].values():
        hasher.update(tensor.tobytes())
    return hasher.hexdigest()


def _create_version_2_tensors(
    tensors: dict[str, np.ndarray], view_count: int
) -> dict[str, np.ndarray]:
    """Returns the tensors that version 1 lacks, with values that change no similarity."""
    shapes = {_COHORT_KEY: (CADENCE_OFFSET, 0)}
    for index, strip in enumerate(STRIPS):
        prefix = _get_cue_prefix(index, "row_width")
        profile = np.empty((PROFILE_ROWS, PROFILE_COLUMNS))
        shapes[f"{prefix}/axes"] = profile[strip.rows, CUE_COLUMNS["row_width"]].size, 0
        shapes[f"{prefix}/centres"] = view_count + 1, 0
        shapes[f"{prefix}/projection"] = 0, STRIP_DIM
        component_count = sum(
            tensors[f"{_get_cue_prefix(index, cue)}/axes"].shape[1]
            for cue in CUE_WEIGHTS
            if cue != "row_width"
        )
        shapes[f"{_METRIC_KEY}/{index}/joint/axes"] = component_count, 0
        shapes[f"{_METRIC_KEY}/{index}/joint/projection"] = component_count, STRIP_DIM
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def _get_cue_prefix(strip_index: int, cue: str) -> str:
    return f"{_METRIC_KEY}/{strip_index}/{_CUE_KEYS[cue]}"
