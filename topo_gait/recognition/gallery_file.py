"""Reads and writes gallery files. docs/reference/gait-formats.md describes the format."""

import glob
import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from topo_gait.cross_view.metric_file import deserialize_encoder, has_encoder, serialize_encoder
from topo_gait.recognition.descriptor_layout import DESCRIPTOR_DIM, PART_WEIGHTS
from topo_gait.recognition.enrolment import Enrolment, TrackOrigin, check_person_count
from topo_gait.recognition.ranking import Label, Ranker
from topo_gait.recognition.score_fusion import DEFAULT_SHRINKAGE, FusionMatcher, PartProjection
from topo_gait.recognition.view_groups import ViewGroup
from topo_gait.tensor_files import TensorFileFormat, TensorReader

GALLERY_FORMAT = TensorFileFormat("gallery", version=3, command="topo-gait enrol")

# The stored key of each field. The keys are part of the file format.
_DESCRIPTORS_KEY = "descriptors"
_EMBEDDINGS_KEY = "codes"
_IMPOSTOR_STATISTICS_KEY = "strangers across views"
_VIEW_GROUP_KEYS = {
    "rows": "rows",
    "person_indices": "owners",
    "centroid": "fan",
    "templates": "templates",
    "impostor_scores": "strangers",
    "impostor_medians": "impostor_medians",
    "half_similarity": "half_similarity",
}
_PART_PROJECTION_KEYS = {
    "mean": "mean",
    "projection": "projection",
    "outlier_penalty": "strangeness",
}
_ORIGIN_FIELDS = ("run_id", "prefix", "camera", "track")  # Stored as a JSON list, in this order.


def write_gallery(
    path: Path, enrolment: Enrolment, shrinkage: float, ranker: Ranker | None = None
) -> None:
    """Writes a gallery file, including its view metric.

    Args:
        path: The output file. If it exists, it must be a gallery.
        enrolment: The enrolled walks.
        shrinkage: The LDA shrinkage.
        ranker: The result of `enrolment.fit_ranker(shrinkage)`. It is fitted here if omitted.
    """
    GALLERY_FORMAT.check_output_path(path)
    if ranker is None and len(enrolment.people) >= 2:
        ranker = enrolment.fit_ranker(shrinkage)
    tensors, header = serialize_encoder(enrolment.encoder) if enrolment.encoder else ({}, {})
    tensors[_DESCRIPTORS_KEY] = enrolment.descriptors
    tensors[_EMBEDDINGS_KEY] = enrolment.walk_embeddings
    if ranker and ranker.cross_view_matcher:
        tensors[_IMPOSTOR_STATISTICS_KEY] = ranker.cross_view_matcher.impostor_statistics
    for index, group in enumerate(ranker.groups if ranker else []):
        tensors |= _serialize_group(group, index)
    origins = [
        [getattr(origin, field) for field in _ORIGIN_FIELDS] if origin else None
        for origin in enrolment.origins
    ]
    header["labels"] = json.dumps(enrolment.labels)
    header["shrinkage"] = str(shrinkage)
    header["origins"] = json.dumps(origins)
    _delete_stale_temporary_files(path.resolve())
    GALLERY_FORMAT.write_file(path, tensors, header)


def lock_gallery(path: Path) -> AbstractContextManager[object]:
    """Returns an inter-process lock, which prevents lost updates between concurrent commands."""
    from reid_core import files  # Slow to import, and `identify` takes no lock.

    return files.get_file_lock(path)


def read_labels(path: Path) -> tuple[Label, ...]:
    """Returns the label of each enrolled walk."""
    with GALLERY_FORMAT.open_file(path) as file:
        return _deserialize_labels(file)


def read_enrolment(path: Path) -> tuple[Enrolment, float]:
    """Returns the enrolled walks, and the LDA shrinkage."""
    with GALLERY_FORMAT.open_file(path) as file:
        shrinkage = float(file.metadata().get("shrinkage", DEFAULT_SHRINKAGE))
        # Version 1 has additional columns, for topology.
        descriptors = file.get_tensor(_DESCRIPTORS_KEY)[:, :, :DESCRIPTOR_DIM]
        return _deserialize_enrolment(file, descriptors), shrinkage


def read_ranker(path: Path, enrolment: Enrolment | None = None) -> Ranker:
    """Returns the fitted gallery. Without its `enrolment`, descriptors are read on demand."""
    with GALLERY_FORMAT.open_file(path) as file:
        # Version 1 has one LDA for all views, and version 2 lacks the thresholds' calibration.
        if int(file.metadata()["version"]) < GALLERY_FORMAT.version:
            enrolment, shrinkage = read_enrolment(path)
            return enrolment.fit_ranker(shrinkage)
        if enrolment is None:
            # A second handle, which stays open for as long as the ranker refers to the slice.
            handle = safetensors.safe_open(path, "numpy")
            descriptors = handle.get_slice(_DESCRIPTORS_KEY)  # type: ignore[no-untyped-call]
            enrolment = _deserialize_enrolment(file, descriptors)
        return _deserialize_ranker(file, enrolment)


def _delete_stale_temporary_files(path: Path) -> None:
    """An interrupted write by release 0.1.0 left a copy, which would retain removed people."""
    for candidate in path.parent.glob(f".{glob.escape(path.name)}.{'[a-z0-9_]' * 8}"):
        with candidate.open("rb") as file:
            prefix = file.read(9)
        if prefix[8:] in (b"{", b""):  # A complete or truncated safetensors file.
            candidate.unlink()


def _serialize_group(group: ViewGroup, index: int) -> dict[str, np.ndarray]:
    tensors = {f"{index}/{key}": getattr(group, field) for field, key in _VIEW_GROUP_KEYS.items()}
    for part, projection in group.matcher.projections.items():
        for field, key in _PART_PROJECTION_KEYS.items():
            tensors[f"{index}/{part}/{key}"] = getattr(projection, field)
    return tensors


def _deserialize_group(file: TensorReader, index: int) -> ViewGroup:
    def read_fields(prefix: str, keys: dict[str, str]) -> dict[str, np.ndarray]:
        return {field: file.get_tensor(f"{prefix}/{key}") for field, key in keys.items()}

    fields = read_fields(str(index), _VIEW_GROUP_KEYS)
    parts = list(PART_WEIGHTS) if fields["templates"].size else []
    projections = {
        part: PartProjection(**read_fields(f"{index}/{part}", _PART_PROJECTION_KEYS))
        for part in parts
    }
    return ViewGroup(matcher=FusionMatcher(projections=projections), **fields)


def _deserialize_labels(file: TensorReader) -> tuple[Label, ...]:
    return tuple(json.loads(file.metadata()["labels"]))


def _deserialize_enrolment(file: TensorReader, descriptors: np.ndarray) -> Enrolment:
    labels = _deserialize_labels(file)
    origins = tuple(
        TrackOrigin(**dict(zip(_ORIGIN_FIELDS, values, strict=True))) if values else None
        for values in json.loads(file.metadata().get("origins", "[]"))
    )
    if not has_encoder(file):
        return Enrolment(descriptors, labels, origins=origins)
    embeddings = file.get_tensor(_EMBEDDINGS_KEY)
    return Enrolment(descriptors, labels, deserialize_encoder(file), embeddings, origins)


def _deserialize_ranker(file: TensorReader, enrolment: Enrolment) -> Ranker:
    people = enrolment.people
    check_person_count(len(people))
    tensor_names = file.keys()
    group_count = sum(name.endswith(f"/{_VIEW_GROUP_KEYS['rows']}") for name in tensor_names)
    groups = [_deserialize_group(file, index) for index in range(group_count)]
    matcher = enrolment.build_cross_view_matcher()
    if matcher:
        matcher = replace(matcher, impostor_statistics=file.get_tensor(_IMPOSTOR_STATISTICS_KEY))
    return Ranker(people, enrolment.descriptors, groups, matcher)
