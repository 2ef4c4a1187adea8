"""Finds the crops of other people that also show a person who is being deleted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cefl_jax.data.records import Record
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.data.tombstones import Tombstones
from reid_core.people_table import get_track_key

MIN_VISIBLE_FRACTION = 0.5  # Of the area of the person's box, or of their head.
HEAD_HEIGHT_FRACTION = 0.2  # Of the height of the person's box, from its top.

_FrameKey = tuple[str, str, float | None]
"""The prefix of a recording, as in `monday/17`, a camera, and a frame number."""


def find_bystander_crops(
    result: ResultDirectory, crops: Sequence[Record], tombstones: Tombstones
) -> list[Record]:
    """Returns the crops of remaining tracks that contain half of a deleted person or their head.

    Args:
        result: Supplies the boxes of every frame, if `cefl track` created it.
        crops: The rows of `crops.csv`, including those of the tracks that are being deleted.
        tombstones: Includes those tracks.
    """
    deleted_boxes: defaultdict[_FrameKey, list[Sequence[float]]] = defaultdict(list)
    candidates = []
    for crop in crops:
        frame, _, *box = crop.sighting
        if frame is None or None in box:
            continue
        if tombstones.contains("track", *get_track_key(crop.camera, crop.track)):
            deleted_boxes[_get_frame_key(crop)].append(np.array(box).tolist())
        else:
            candidates.append((crop, np.array(box)))
    if result.is_from_footage():
        for camera in {crop.camera for crop, _ in candidates}:
            for frame, _, x, y, w, h, _ in _read_deleted_rows(result, camera, tombstones):
                deleted_boxes["", camera, frame].append((x, y, w, h))
    return [
        crop
        for crop, crop_box in candidates
        if (person_boxes := deleted_boxes.get(_get_frame_key(crop)))
        and _contains_person(crop_box, np.array(person_boxes))
    ]


def _get_frame_key(crop: Record) -> _FrameKey:
    return crop.track.rpartition("/")[0], crop.camera, crop.sighting.frame


def _read_deleted_rows(
    result: ResultDirectory, camera: str, tombstones: Tombstones
) -> Iterator[list[float]]:
    if result.get_boxes_path(camera).exists():
        rows = result.read_boxes(camera)
        track_ids = rows[:, 1]
        for track_id in np.unique(track_ids):
            if tombstones.contains("track", *get_track_key(camera, int(track_id))):
                yield from rows[track_ids == track_id].tolist()


def _contains_person(crop_box: np.ndarray, person_boxes: np.ndarray) -> bool:
    """`crop_box` is `(4,)` and `person_boxes` is `(n, 4)`, as x, y, w, h."""
    regions = np.concatenate([person_boxes, person_boxes * [1, 1, 1, HEAD_HEIGHT_FRACTION]])
    origins, sizes = np.hsplit(regions, 2)
    top_left = np.maximum(crop_box[:2], origins)
    bottom_right = np.minimum(crop_box[:2] + crop_box[2:], origins + sizes)
    intersections = np.maximum(bottom_right - top_left, 0).prod(axis=1)
    is_visible = intersections >= MIN_VISIBLE_FRACTION * sizes.prod(axis=1)
    return bool((is_visible & (intersections > 0)).any())
