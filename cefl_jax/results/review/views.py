"""The JSON documents that the review page displays. Each is one page of a long list at most."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cefl_jax.reports.rendering import sample_evenly
from cefl_jax.results.camera_info import read_camera_info
from cefl_jax.results.corrections import is_identified
from cefl_jax.results.review.scenes import FrameReader, read_camera_boxes
from cefl_jax.results.review.snapshot import Snapshot
from cefl_jax.results.review.zone_editing import list_shapes
from reid_core.errors import require
from reid_core.people_table import get_camera_key, get_track_key
from reid_core.text import fold_name, format_duration, get_natural_sort_key

Document = dict[str, Any]

_PEOPLE_PER_PAGE = 30
_TRACKS_PER_PAGE = 20
_CROPS_PER_TRACK = 10
_CROPS_PER_LINK_TRACK = 6
_CROPS_PER_SUMMARY = 4  # Of a person in the list, and of a linked person's other tracks.


def describe_link(snapshot: Snapshot, skipped_count: int) -> Document:
    """Describes the next open link, after `skipped_count` that the user passed over."""
    order = snapshot.rank_links()
    document: Document = {
        "open_count": len(order),
        "has_links": len(snapshot.queue.links.pairs) > 0,
    }
    if not len(order):
        return document
    row = order[skipped_count % len(order)]
    pair = snapshot.queue.links.pairs[row].tolist()
    groups = snapshot.group_tracks()
    sides = []
    for index in pair:
        others = [x for x in groups[snapshot.tracks[index].person] if x not in pair]
        track = _describe_track(snapshot, index, _CROPS_PER_LINK_TRACK)
        sides.append(track | {"other_crops": _sample_crops(snapshot, others)})
    return document | {"probability": snapshot.queue.links.probabilities[row], "tracks": sides}


def describe_people(snapshot: Snapshot, query: str, page: int) -> Document:
    """Lists the people whose ID or name contains `query`, names first."""
    groups = snapshot.group_tracks()
    people = [person for person in groups if fold_name(query) in fold_name(person)]
    people.sort(key=lambda x: (not is_identified(x), x.isdecimal(), get_natural_sort_key(x)))
    visible_people, paging = _select_page(people, page, _PEOPLE_PER_PAGE)
    entries = [
        {"person": x, "track_count": len(groups[x]), "crops": _sample_crops(snapshot, groups[x])}
        for x in visible_people
    ]
    return paging | {"people": entries, "person_count": sum(map(is_identified, people))}


def describe_person(snapshot: Snapshot, person: str, page: int) -> Document:
    """Lists one person's tracks, in order of time."""
    indices = snapshot.group_tracks().get(person, [])
    indices.sort(key=lambda index: snapshot.tracks[index].start_seconds or 0)
    visible_indices, paging = _select_page(indices, page, _TRACKS_PER_PAGE)
    tracks = [_describe_track(snapshot, index, _CROPS_PER_TRACK) for index in visible_indices]
    return paging | {"indices": indices, "tracks": tracks}


def describe_zones(snapshot: Snapshot, camera: str | None) -> Document:
    """Lists the shapes of `camera`, by default the first."""
    require(snapshot.result.is_from_footage(), "Zones need a result of `cefl track`.")
    camera = camera or snapshot.result.list_cameras()[0]
    return {"camera": camera, "shapes": [x._asdict() for x in list_shapes(snapshot.result, camera)]}


def describe_scene(
    snapshot: Snapshot, readers: Mapping[str, FrameReader], camera: str, frame: int
) -> Document:
    """Describes one frame: its size, its boxes, and why it has no image if it has none."""
    result = snapshot.result
    require(
        result.is_from_footage() and camera in result.list_cameras(),
        f"{result.path} has no footage of the camera {camera!r}.",
    )
    rows = read_camera_boxes(result, camera)
    boxes = [
        {"index": index, "person": snapshot.tracks[index].person, "box": row[2:6].tolist()}
        for row in rows[rows[:, 0] == frame]
        if (index := snapshot.index_by_key.get(get_track_key(camera, int(row[1])))) is not None
    ]
    if camera in readers:
        size = list(readers[camera].footage.frame_shape[::-1])
    elif info := read_camera_info(result, camera):
        size = [info.width, info.height]
    else:
        size = np.ceil((rows[:, 2:4] + rows[:, 4:6]).max(0, initial=1)).tolist()
    return {
        "size": size,
        "boxes": boxes,
        "notice": explain_missing_image(snapshot, readers, camera),
    }


def explain_missing_image(
    snapshot: Snapshot, readers: Mapping[str, FrameReader], camera: str
) -> str:
    """Returns why the `camera`'s frames are not shown, or "" if they are."""
    if snapshot.tombstones.contains("camera", get_camera_key(camera)):
        return "This footage shows someone who was forgotten, so only boxes are drawn."
    return "" if camera in readers else "To see the footage, pass it to cefl review with --footage."


def _describe_track(snapshot: Snapshot, index: int, crop_count: int) -> Document:
    track = snapshot.tracks[index]
    times = [format_duration(x) for x in (track.start_seconds, track.end_seconds) if x is not None]
    return {
        "index": index,
        "person": track.person,
        "camera": track.camera,
        "track": track.track,
        "time": " to ".join(times),
        "frames": [track.first_frame, track.last_frame],
        "seconds": [track.start_seconds, track.end_seconds],
        "crops": [
            {"hash": crop.checksums.sha256, "frame": crop.record.sighting.frame}
            for crop in sample_evenly(snapshot.crops[index], crop_count)
        ],
    }


def _sample_crops(snapshot: Snapshot, indices: Sequence[int]) -> list[str]:
    crops = [crop for index in indices for crop in snapshot.crops[index]]
    return [crop.checksums.sha256 for crop in sample_evenly(crops, _CROPS_PER_SUMMARY)]


def _select_page[Item](items: list[Item], page: int, size: int) -> tuple[list[Item], Document]:
    page_count = max(1, -(-len(items) // size))
    page = min(max(page, 0), page_count - 1)
    paging = {"page": page, "page_count": page_count, "total": len(items)}
    return items[page * size : (page + 1) * size], paging
