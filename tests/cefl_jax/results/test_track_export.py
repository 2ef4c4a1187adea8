import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import cefl_jax
from cefl_jax.cli import main

NAME = "=<b>Zoë"


@pytest.fixture
def exported(walking_result, set_person, tmp_path):
    set_person(walking_result, 3, NAME)
    path = tmp_path / "exported"
    formats = "mot,cvat,coco,parquet"
    main(["export-tracks", str(walking_result.path), "--format", formats, "--out", str(path)])
    return path


def test_every_format_has_the_boxes_with_person_ids(walking_result, exported):
    source_rows = walking_result.read_boxes("gate").tolist()
    id_by_track = {1: 1, 2: 1, 3: 2}
    expected = sorted(
        (frame, id_by_track[track], x, y, w, h)
        for frame, track, x, y, w, h, _ in source_rows
        if track in id_by_track
    )

    mot_rows = np.loadtxt(exported / "mot/gate.txt", delimiter=",")
    assert mot_rows.shape[1] == 10
    np.testing.assert_allclose(mot_rows[:, :6], expected)

    cvat = ElementTree.parse(exported / "cvat/gate.xml")
    cvat_rows = []
    for box in cvat.findall("track/box[@outside='0']"):
        left, top, right, bottom = (float(box.get(x)) for x in ("xtl", "ytl", "xbr", "ybr"))
        key = int(box.get("frame")) + 1, int(box.findtext("attribute[@name='person_id']"))
        cvat_rows.append((*key, left, top, right - left, bottom - top))
    np.testing.assert_allclose(sorted(cvat_rows), expected)
    assert [box.get("frame") for box in cvat.findall("track/box[@outside='1']")] == [
        "41",
        "51",
        "241",
    ]
    assert NAME in {element.text for element in cvat.findall("track/box/attribute")}

    coco = json.loads((exported / "coco.json").read_text())
    frame_by_image = {image["id"]: image["frame_id"] for image in coco["images"]}
    coco_rows = [
        (frame_by_image[box["image_id"]], box["track_id"], *box["bbox"])
        for box in coco["annotations"]
    ]
    np.testing.assert_allclose(sorted(coco_rows), expected)
    assert {(image["width"], image["height"]) for image in coco["images"]} == {(320, 240)}

    boxes = cefl_jax.load_results(walking_result.path).boxes
    pd.testing.assert_frame_equal(pd.read_parquet(exported / "boxes.parquet"), boxes)
    assert f"gate,3,'{NAME},2" in (exported / "person_ids.csv").read_text("utf-8-sig")


def test_mot_has_one_box_per_person_and_frame(walking_result, set_person, tmp_path):
    set_person(walking_result, 3, "1")
    cefl_jax.export_tracks(walking_result.path, tmp_path / "out")
    frames = np.loadtxt(tmp_path / "out/mot/gate.txt", delimiter=",")[:, 0]
    assert frames.tolist() == [*range(1, 52), *range(201, 242)]


def test_existing_files_need_force_and_forget_names_the_export(walking_result, exported):
    with pytest.raises(cefl_jax.InputError, match="--force"):
        cefl_jax.export_tracks(walking_result.path, exported)
    with pytest.raises(cefl_jax.InputError, match="result directory"):
        cefl_jax.export_tracks(walking_result.path, walking_result.path, force=True)
    assert str(exported) in "\n".join(cefl_jax.forget(walking_result.path, ["1"]).describe())
    cefl_jax.export_tracks(walking_result.path, exported, force=True)
    assert len(np.loadtxt(exported / "mot/gate.txt", delimiter=",")) == 41
