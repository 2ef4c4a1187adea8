"""From a scan to tracks that have a confidence, and a box in every frame."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from cefl_jax.video.association.hierarchy import associate_observations
from cefl_jax.video.association.models import AssociationModels, load_default_models
from cefl_jax.video.association.observations import Observations
from cefl_jax.video.association.smoothing import smooth_track
from cefl_jax.video.association.track_features import compute_track_features
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import NO_TRACK, Detections, group_indices
from cefl_jax.video.scan import Scan


class TrackingResult(NamedTuple):
    """One camera's tracks, with IDs from 1 in order of their first frames.

    Attributes:
        tracks: The smoothed and interpolated boxes.
        detection_tracks: The track of each of the scan's detections, or `NO_TRACK`.
        confidences: Each track's confidence, by ID: the expected fraction of its boxes that are
            on a person whom no other track follows.
        rejected_count: The number of tracks under `TrackerConfig.min_confidence`.
    """

    tracks: Detections
    detection_tracks: np.ndarray
    confidences: dict[int, float]
    rejected_count: int


def track_scan(
    scan: Scan,
    image_size: tuple[int, int],
    config: TrackerConfig,
    models: AssociationModels | None = None,
) -> TrackingResult:
    """Associates a scan's detections, and returns the tracks that are probably people.

    Args:
        scan: One camera's detections.
        image_size: The frames' height and width.
        config: The tracker's settings.
        models: The learned models. By default, those that the package includes.
    """
    if not len(scan.detections):
        return TrackingResult(scan.detections, np.empty(0, int), {}, 0)
    link_model, track_model = models or load_default_models()
    observations = Observations.from_scan(scan, image_size, config)
    labels = associate_observations(
        observations, lambda features, *_: link_model.predict_log_odds(features), config
    )
    features = compute_track_features(observations, labels, config)
    confidences = expit(track_model.predict_log_odds(features))
    # Without a crop, a track could be neither linked nor shown. Only the weakest boxes lack one.
    members = select_track_members(observations, labels)
    has_crop = [scan.has_crop[observations.scan_rows[rows]].any() for rows in members]
    accepted = np.flatnonzero((confidences >= config.min_confidence) & has_crop).tolist()
    accepted.sort(key=lambda label: members[label][0])
    detection_tracks = np.full(len(scan.detections), NO_TRACK)
    for track, label in enumerate(accepted, start=1):
        detection_tracks[observations.scan_rows[members[label]]] = track
    return TrackingResult(
        tracks=build_track_boxes(observations, [members[label] for label in accepted], config),
        detection_tracks=detection_tracks,
        confidences=dict(enumerate(confidences[accepted].tolist(), start=1)),
        rejected_count=len(members) - len(accepted),
    )


def select_track_members(observations: Observations, labels: np.ndarray) -> list[np.ndarray]:
    """Returns each track's detections in order of time: the most confident of each keyframe."""
    members = []
    for rows in group_indices(labels):
        ordered = rows[np.lexsort((-observations.confidence[rows], observations.keys[rows]))]
        members.append(ordered[np.diff(observations.keys[ordered], prepend=-1) > 0])
    return members


def build_track_boxes(
    observations: Observations, members: list[np.ndarray], config: TrackerConfig
) -> Detections:
    """Returns a box for every frame of each track in `members`, with track IDs from 1."""
    tables = []
    for track, rows in enumerate(members, start=1):
        frame_indices, boxes = smooth_track(observations, rows, config)
        detected = observations.detections[rows]
        confidence = np.interp(frame_indices + 1, detected.frame, detected.confidence)
        tables.append(Detections.from_columns(frame_indices + 1, boxes, confidence, track))
    return Detections.concatenate(tables)
