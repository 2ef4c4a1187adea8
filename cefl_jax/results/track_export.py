"""`cefl export-tracks`: writes tracks with person IDs in other tools' formats."""

import itertools
import json
import os
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from cefl_jax.results import output_files
from cefl_jax.results.camera_info import CameraInfo
from cefl_jax.results.data_frames import Results, StartTimes, load_results
from reid_core import files
from reid_core.errors import require
from reid_core.text import escape_control_characters

FORMATS = ("mot", "cvat", "coco", "parquet")
_PERSON_IDS_FILE = "person_ids.csv"
_COCO_FILE = "coco.json"
_PARQUET_TABLES = ("boxes", "tracks", "people")
_PERSON_LABEL = "person"
_NUMERIC_ID = r"[1-9][0-9]{0,8}"  # Fits the 32-bit integers of other tools.
_PIXEL_DECIMALS = 2
_JSON_BATCH_SIZE = 1000  # Array items.


def export_tracks(
    directory: str | os.PathLike[str],
    out: str | os.PathLike[str],
    formats: str | Sequence[str] = "mot",
    *,
    start_times: StartTimes | None = None,
    force: bool = False,
) -> list[Path]:
    """Exports the boxes of a result directory, with the user's corrections applied.

    Args:
        directory: The result directory.
        out: The output directory.
        formats: Any of `mot`, `cvat`, `coco` and `parquet`, as a sequence or comma-separated.
        start_times: As for `load_results`. Only Parquet stores times.
        force: Whether to replace existing files.

    Returns:
        The paths that were written. `person_ids.csv` maps each track to its integer person ID.
    """
    names = formats.split(",") if isinstance(formats, str) else formats
    selected = {name.strip().lower() for name in names}
    require(
        selected and selected <= set(FORMATS),
        f"formats must be one or more of {', '.join(FORMATS)}, got {formats!r}.",
    )
    results = load_results(directory, start_times)
    _check_exportable(results, selected)
    stems = {camera: _get_file_stem(camera) for camera in results.cameras}
    paths = {
        "mot": [f"mot/{stem}.txt" for stem in stems.values()],
        "cvat": [f"cvat/{stem}.xml" for stem in stems.values()],
        "coco": [_COCO_FILE],
        "parquet": [f"{table}.parquet" for table in _PARQUET_TABLES],
    }
    written = [_PERSON_IDS_FILE, *(x for name in FORMATS if name in selected for x in paths[name])]
    root = output_files.prepare_output_directory(directory, out, written, force)

    person_ids = _assign_integer_ids(results.tracks)
    output_files.write_csv(root / _PERSON_IDS_FILE, person_ids)
    boxes = results.boxes.merge(person_ids.drop(columns="person"), on=["camera", "track"])
    for index, (camera, info) in enumerate(results.cameras.items()):
        camera_boxes = boxes[boxes.camera == camera]
        if "mot" in selected:
            files.write_bytes(root / paths["mot"][index], _encode_mot(camera_boxes))
        if "cvat" in selected:
            files.write_bytes(root / paths["cvat"][index], _encode_cvat(camera_boxes, camera, info))
    if "coco" in selected:
        files.write_bytes(root / _COCO_FILE, _encode_coco(boxes, results.cameras))
    if "parquet" in selected:
        for table, path in zip(_PARQUET_TABLES, paths["parquet"], strict=True):
            files.write_bytes(root / path, getattr(results, table).to_parquet(index=False))
    return [root / path for path in written]


def _check_exportable(results: Results, formats: set[str]) -> None:
    require(
        formats == {"parquet"} or len(results.boxes) or not len(results.tracks),
        "This result has no boxes, so only the format parquet applies. For the others, give "
        "`cefl people` a manifest with the columns frame, x, y, w and h.",
    )
    require(
        "coco" not in formats or all(results.cameras.values()),
        "The format coco needs frame sizes, which `cefl people` and version 0.2.0 do not store. "
        "Run `cefl track` with a new --out, or choose another format.",
    )


def _get_file_stem(camera: str) -> str:
    """A manifest's camera name may contain path separators, or be empty."""
    reserved = '%/\\:*?"<>|'
    escaped = (urllib.parse.quote(x, safe="") if x in reserved else x for x in camera)
    return escape_control_characters("".join(escaped)).replace("\\", "%") or "camera"


def _assign_integer_ids(tracks: pd.DataFrame) -> pd.DataFrame:
    """Numeric IDs are kept. Each name, and each unknown track, gets the next unused integer."""
    is_numeric = tracks.person.str.fullmatch(_NUMERIC_ID).fillna(False).astype(bool)
    id_by_person = {person: int(person) for person in tracks.person[is_numeric]}
    unused_ids = itertools.count(max(id_by_person.values(), default=0) + 1)
    for name in tracks.person[~is_numeric].dropna().unique():
        id_by_person[name] = next(unused_ids)
    ids = [id_by_person.get(person) or next(unused_ids) for person in tracks.person]
    return tracks[["camera", "track", "person"]].assign(person_id=np.array(ids, np.int64))


def _encode_mot(boxes: pd.DataFrame) -> bytes:
    """MOTChallenge allows one box per ID and frame, so a merged person keeps the most confident."""
    ordered = boxes.sort_values(["frame", "person_id", "confidence"], ascending=[True, True, False])
    rows = ordered.drop_duplicates(["frame", "person_id"]).fillna({"confidence": 1.0})
    columns = rows[["frame", "person_id", "x", "y", "w", "h", "confidence"]]
    padded = columns.assign(world_x=-1, world_y=-1, world_z=-1)
    return str(padded.to_csv(header=False, index=False, lineterminator="\n")).encode()


def _encode_cvat(boxes: pd.DataFrame, camera: str, info: CameraInfo | None) -> bytes:
    """Returns "CVAT for video 1.1" XML, whose frames count from 0."""
    frame_count = len(info.seconds) if info else int(boxes.frame.to_numpy().max(initial=0))
    root = ElementTree.Element("annotations")
    _add_text_elements(root, version="1.1")
    task = ElementTree.SubElement(ElementTree.SubElement(root, "meta"), "task")
    _add_text_elements(task, name=camera, size=frame_count, mode="interpolation")
    label = ElementTree.SubElement(ElementTree.SubElement(task, "labels"), "label")
    _add_text_elements(label, name=_PERSON_LABEL)
    attributes = ElementTree.SubElement(label, "attributes")
    for name in "person_id", "person":
        attribute = ElementTree.SubElement(attributes, "attribute")
        _add_text_elements(
            attribute, name=name, mutable=False, input_type="text", default_value="", values=""
        )
    if info:
        size = ElementTree.SubElement(task, "original_size")
        _add_text_elements(size, width=info.width, height=info.height)
    header = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    closing_tag = b"</annotations>"
    tracks = boxes.fillna({"person": ""}).groupby("track", sort=False)
    elements = [_encode_cvat_track(i, rows, frame_count) for i, (_, rows) in enumerate(tracks)]
    return b"".join([header.removesuffix(closing_tag), *elements, closing_tag])


def _encode_cvat_track(index: int, rows: pd.DataFrame, frame_count: int) -> bytes:
    """CVAT extends a box to later frames until one is marked `outside`, so each gap gets one.

    Formatting the boxes as text is several times faster than building an element for each.
    """
    attributes = ""
    for name in "person_id", "person":
        attribute = ElementTree.Element("attribute", name=name)
        attribute.text = escape_control_characters(str(rows[name].iloc[0]))
        attributes += ElementTree.tostring(attribute, "unicode")
    frames, first_rows = np.unique(rows.frame, return_index=True)
    is_before_gap = ~np.isin(frames + 1, frames) & (frames < frame_count)
    columns = (rows[name].to_numpy()[first_rows].tolist() for name in "xywh")
    elements = [
        f'<box xtl="{x:.2f}" ytl="{y:.2f}" xbr="{x + w:.2f}" ybr="{y + h:.2f}" '
        f'frame="{frame - 1 + outside}" outside="{outside}" occluded="0" keyframe="1">'
        f"{attributes}</box>"
        for frame, has_gap, x, y, w, h in zip(
            frames.tolist(), is_before_gap.tolist(), *columns, strict=True
        )
        for outside in range(1 + has_gap)
    ]
    return f'<track id="{index}" label="{_PERSON_LABEL}">{"".join(elements)}</track>'.encode()


def _add_text_elements(parent: ElementTree.Element, /, **texts: object) -> None:
    for tag, text in texts.items():
        ElementTree.SubElement(parent, tag).text = escape_control_characters(str(text))


def _encode_coco(boxes: pd.DataFrame, cameras: dict[str, CameraInfo | None]) -> bytes:
    """Returns COCO detection JSON, with one image for each frame that has a box."""
    boxes = boxes.assign(image_id=boxes.groupby(["camera", "frame"], sort=False).ngroup() + 1)
    infos = {camera: info for camera, info in cameras.items() if info}
    images = (
        {
            "id": row.image_id,
            "file_name": f"{_get_file_stem(row.camera)}/{row.frame:06d}.jpg",
            "width": infos[row.camera].width,
            "height": infos[row.camera].height,
            "camera": row.camera,
            "frame_id": row.frame,
        }
        for row in boxes.drop_duplicates("image_id").itertuples()
    )
    annotations = (
        {
            "id": annotation_id,
            "image_id": row.image_id,
            "category_id": 1,
            "bbox": [row.x, row.y, row.w, row.h],
            "area": round(row.w * row.h, _PIXEL_DECIMALS),
            "iscrowd": 0,
            "score": row.confidence,
            "track_id": row.person_id,
        }
        for annotation_id, row in enumerate(boxes.itertuples(), start=1)
    )
    categories = [{"id": 1, "name": _PERSON_LABEL, "supercategory": _PERSON_LABEL}]
    arrays = map(_encode_json_array, (categories, images, annotations))
    template = b'{"info": {}, "licenses": [], "categories": %b, "images": %b, "annotations": %b}'
    return template % tuple(arrays)


def _encode_json_array(items: Iterable[object]) -> bytes:
    """Encodes in batches, because a dict takes several times the memory of its JSON."""
    batches = itertools.batched(items, _JSON_BATCH_SIZE)
    return b"[%b]" % b", ".join(json.dumps(x, allow_nan=False)[1:-1].encode() for x in batches)
