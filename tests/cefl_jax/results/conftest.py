import csv
from datetime import UTC, datetime

import numpy as np
import pytest

from cefl_jax.data.records import CropLocation, Crops, Record
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.linking import CameraCalibration, LinkResult, Links
from cefl_jax.results import link_files
from cefl_jax.results.camera_info import CameraInfo, write_camera_info
from cefl_jax.results.writer import write_results
from reid_core.workdir import Workdir


@pytest.fixture
def walking_result(tmp_path, market):
    """A 320x240 camera at 10 fps with four tracks of 41 frames, whose feet are at y = 200.

    Tracks 1 and 2 are person 1, who walks from x = 20 to 300, and returns 16 s later.
    Track 3 is person 2, who stands at x = 160. Track 4 is a false positive at the same position.
    """
    result = ResultDirectory(tmp_path / "monday")
    image_path = next((market / "query").iterdir())
    foot_positions = [np.linspace(20, 300, 41), np.linspace(300, 20, 41), [160] * 41, [160] * 41]
    seconds = np.arange(300) / 10
    rows = []
    tracks = []
    records = []
    workdir = Workdir(result.path, {"task": "track"})
    with workdir.acquire_lock({"cameras": ["gate"]}):
        for track, (first, xs) in enumerate(zip((1, 201, 11, 11), foot_positions, strict=True), 1):
            rows += [(first + i, track, x - 20, 100, 40, 100, 0.9) for i, x in enumerate(xs)]
            span = first, first + 40, seconds[first - 1], seconds[first + 39]
            tracks.append(Track("gate", str(track), *span))
            crop_path = result.get_crop_path("gate", track, first)
            crop_path.parent.mkdir(parents=True)
            crop_path.write_bytes(image_path.read_bytes() + bytes([track]))
            location = CropLocation(first, seconds[first - 1], xs[0] - 20, 100, 40, 100)
            records.append(Record(str(crop_path), "gate", "", str(track), location))
        result.get_boxes_path("gate").parent.mkdir()
        np.savetxt(result.get_boxes_path("gate"), sorted(rows), fmt="%g", delimiter=",")
        start_time = datetime(2027, 1, 10, 9, tzinfo=UTC)
        write_camera_info(result, "gate", CameraInfo(320, 240, seconds, start_time))
        write_results(workdir, Crops.of(records), tracks, [0, 0, 1, -1])
    return result


@pytest.fixture
def set_person():
    def replace_person(result, track, person):
        path = result.path / "people.csv"
        rows = [line.split(",") for line in path.read_text("utf-8").splitlines()]
        edited = [[person, *row[1:]] if row[2] == str(track) else row for row in rows]
        path.write_text("\n".join(map(",".join, edited)), "utf-8")

    return replace_person


@pytest.fixture
def set_people():
    """Returns a function that edits `people.csv`, given new people by camera and track."""

    def edit_table(directory, people):
        path = directory / "people.csv"
        header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
        for row in rows:
            row[0] = people.get((row[1].removeprefix("'"), row[2]), row[0])
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])

    return edit_table


@pytest.fixture
def write_links():
    """Returns a function that stores `{(row, row): probability}` as a directory's links."""

    def write_link_files(result: ResultDirectory, probabilities):
        links = Links(np.array(list(probabilities)), np.array(list(probabilities.values())))
        no_links = Links(np.empty((0, 2), int), np.empty(0))
        workdir = Workdir(result.path, result.read_config())
        with workdir.acquire_lock():
            linked = LinkResult(None, links, no_links, CameraCalibration())
            link_files.write_link_files(workdir, result.read_tracks(), linked)

    return write_link_files
