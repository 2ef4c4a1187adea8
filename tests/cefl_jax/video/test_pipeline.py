import csv
import json
import shutil

import numpy as np
import pytest

import cefl_jax
from cefl_jax.cli import main
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.video import boxes, scanning, synthetic
from reid_core.video import Footage, open_video_writer


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    return synthetic.write(tmp_path_factory.mktemp("footage"), fps=5)


@pytest.fixture(scope="module")
def command(cameras, model_directory):
    videos = [str(camera.video) for camera in cameras]
    detections = [str(camera.detections) for camera in cameras]
    return ["track", *videos, "--model", str(model_directory), "--detections", *detections, "--out"]


@pytest.fixture(scope="module")
def monday(cameras, model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / "monday"
    videos = [camera.video for camera in cameras]
    cefl_jax.track(videos, directory, model_directory, detections=[x.detections for x in cameras])
    return directory


def read_people_table(directory):
    with (directory / "people.csv").open() as file:
        return list(csv.DictReader(file))


def match_true_tracks(rows, truth):
    """Returns, for each predicted track, the true track that it matches most often."""
    iou = boxes.compute_iou(rows[:, None, 2:6], truth[:, 2:6])
    predicted, expected = np.nonzero((rows[:, :1] == truth[:, 0]) & (iou > 0.5))
    votes = np.zeros((int(rows[:, 1].max()) + 1, int(truth[:, 1].max()) + 1))
    np.add.at(votes, (rows[predicted, 1].astype(int), truth[expected, 1].astype(int)), 1)
    assert votes.max(1).sum() > 0.9 * len(truth)
    return votes.argmax(1)[1:].tolist()


def draw_frames(lefts):
    """Returns frames with a white box on grey at each x in `lefts`, or without one for None."""
    frames = np.full((len(lefts), 96, 256, 3), 70, np.uint8)
    for frame, left in zip(frames, lefts, strict=True):
        if left is not None:
            frame[20:80, left : left + 24] = 255
    return frames


def write_video(path, lefts, timestamps=None):
    with open_video_writer(path, (96, 256), 10) as write_frame:
        for index, frame in enumerate(draw_frames(lefts)):
            write_frame(frame, index / 10 if timestamps is None else timestamps[index])
    return path


class WhiteBoxDetector:
    def __init__(self, max_calls=None):
        self.call_count = 0
        self.max_calls = max_calls

    def __call__(self, frame):
        if self.call_count == self.max_calls:
            raise KeyboardInterrupt
        self.call_count += 1
        columns = np.flatnonzero(frame[50, :, 0] > 200)
        return [[columns[0], 20, 24, 60, 0.7]] if len(columns) else []


def test_each_crossing_is_one_track_with_its_times_confidence_and_crops(monday, cameras):
    for camera in cameras:
        name = camera.video.stem
        rows = ResultDirectory(monday).read_boxes(name)
        assert sorted(match_true_tracks(rows, camera.rows)) == sorted(camera.people)
        for row in (row for row in read_people_table(monday) if row["camera"] == name):
            frames = rows[rows[:, 1] == int(row["track"]), 0].tolist()
            assert frames == list(range(int(row["first_frame"]), int(row["last_frame"]) + 1))
            assert float(row["start_seconds"]) == pytest.approx((frames[0] - 1) / 5)
            assert 0.7 < float(row["confidence"]) <= 1
            assert 5 <= len(list((monday / "crops" / name / row["track"]).iterdir())) <= 16
    assert not (monday / ".work").exists()
    assert not monday.stat().st_mode & 0o077


def test_evaluate_scores_each_camera_against_its_ground_truth(
    monday, cameras, tmp_path, cefl, refused
):
    paths = [tmp_path / "gate.txt", tmp_path / "hall.txt"]
    for path, camera in zip(paths, cameras, strict=True):
        np.savetxt(path, camera.rows[:, :6], "%g", ",")
    scores = json.loads(cefl("evaluate", monday, "--ground-truth", *paths, "--json"))
    assert min(scores["gate"]["idf1"], scores["hall"]["idf1"]) > 0.9
    assert f"{100 * scores['hall']['hota']:.1f}" in cefl(
        "evaluate", monday, "--ground-truth", *paths
    )
    assert cefl_jax.evaluate_tracks(monday, paths[::-1])["gate"]["idf1"] < 0.7
    with refused("in this order: gate, hall"):
        cefl("evaluate", monday, "--ground-truth", paths[0])


def test_min_confidence_rejects_tracks_and_reports_their_count(monday, command, tmp_path, cefl):
    metrics = json.loads((monday / "metrics.json").read_text())
    output = cefl(*command, tmp_path / "out", "--min-confidence", 1)
    expected_count = metrics["tracks"] + metrics["rejected_tracks"]
    assert f"Left out: {expected_count} tracks under --min-confidence 1." in output
    assert not read_people_table(tmp_path / "out")


def test_second_call_renders_the_corrected_table_without_forgotten_people(
    monday, command, tmp_path, cefl
):
    directory = shutil.copytree(monday, tmp_path / "monday")
    lines = ["{camera}{track},{camera},{track}\n".format(**x) for x in read_people_table(directory)]
    (directory / "people.csv").write_text("person,camera,track\n" + "".join(lines))
    cefl_jax.forget(directory, "gate1")
    assert "10 people in 10 tracks, by the corrected table" in cefl(*command, directory, "--render")
    assert [path.name for path in (directory / "videos").iterdir()] == ["hall.mp4"]
    assert Footage(directory / "videos/hall.mp4").expected_frames == 100
    assert 1 not in ResultDirectory(directory).read_boxes("gate")[:, 1]
    assert not (directory / "crops/gate/1").exists()


def test_given_tracks_keep_their_ids_and_boxes(cameras, model_directory, tmp_path):
    rows = np.r_[cameras[0].rows * [1, 10, 1, 1, 1, 1, 0], [[100, 7, 5, 5, 20, 50, 0]]]
    np.savetxt(tmp_path / "tracks.txt", rows[:, :6], "%g")
    directory = tmp_path / "out"
    cefl_jax.track(cameras[0].video, directory, model_directory, detections=tmp_path / "tracks.txt")
    written = ResultDirectory(directory).read_boxes("gate")
    np.testing.assert_allclose(written[:, :6], rows[:, :6], atol=0.01)
    assert {int(row["track"]) for row in read_people_table(directory)} == {7, 10, 20, 30, 40, 50}


def test_duplicate_detections_and_other_classes_change_no_track(
    monday, cameras, model_directory, tmp_path, rng
):
    rows = np.c_[np.loadtxt(cameras[0].detections, delimiter=",")[:, :7]]
    duplicates = rows[rng.random(len(rows)) < 0.2] * [1, 1, 1, 1, 1, 1, 0.9] + [0, 0, 1, 1, 0, 0, 0]
    people = np.pad(np.r_[rows, duplicates], [(0, 0), (0, 1)])
    vehicles = [[frame, -1, 300, 5, 60, 30, 0.99, 2] for frame in range(1, 101)]
    path = tmp_path / "detections.csv"
    header = "frame,id,x,y,w,h,conf,class"
    np.savetxt(path, np.r_[people, vehicles], "%g", ",", header=header, comments="")
    cefl_jax.track(
        cameras[0].video, tmp_path / "out", model_directory, detections=path, classes=[0]
    )
    assert (tmp_path / "out/tracks/gate.txt").read_text() == (
        monday / "tracks/gate.txt"
    ).read_text()


def test_interrupted_run_resumes_to_the_same_tracks(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_SAMPLES_PER_CHUNK", 4)
    video = write_video(tmp_path / "a.mp4", range(0, 230, 3))
    whole = WhiteBoxDetector()
    cefl_jax.track(video, tmp_path / "whole", model_directory, detector=whole)
    with pytest.raises(KeyboardInterrupt):
        cefl_jax.track(video, tmp_path / "parts", model_directory, detector=WhiteBoxDetector(13))
    rest = WhiteBoxDetector()
    assert cefl_jax.track(video, tmp_path / "parts", model_directory, detector=rest)["tracks"] == 1
    assert rest.call_count == whole.call_count - 12
    assert whole.call_count < 50  # Of 77 frames.
    for name in "tracks/a.txt", "people.csv", "crops.csv":
        assert (tmp_path / "parts" / name).read_text() == (tmp_path / "whole" / name).read_text()


@pytest.mark.parametrize("left, person_count", [(None, 0), (100, 1)])
def test_still_footage_runs_the_detector_once(model_directory, tmp_path, left, person_count):
    video = write_video(tmp_path / "a.mp4", [left] * 198)
    detector = WhiteBoxDetector()
    metrics = cefl_jax.track(video, tmp_path / "out", model_directory, detector=detector)
    assert metrics["people"] == len(read_people_table(tmp_path / "out")) == person_count
    assert detector.call_count == 1
    assert len(ResultDirectory(tmp_path / "out").read_boxes("a")) == 198 * person_count


def test_video_is_decoded_once(model_directory, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", range(0, 90, 3))
    passes = []
    get_frames = Footage.frames
    monkeypatch.setattr(Footage, "frames", lambda *x, **y: passes.append(1) or get_frames(*x, **y))
    metrics = cefl_jax.track(video, tmp_path / "out", model_directory, detector=WhiteBoxDetector())
    assert metrics["crops"] > 0
    assert len(passes) == 1


def test_bursty_timestamps_and_arrays_give_the_walker_one_track(model_directory, tmp_path):
    lefts = np.arange(0, 200, 2)
    timestamps = [index // 5 * 0.2 + index % 5 * 0.001 for index in range(len(lefts))]
    video = write_video(tmp_path / "a.mp4", lefts, timestamps)
    for name, footage, fps in ("a", video, None), ("camera1", draw_frames(lefts), 25):
        cefl_jax.track(
            footage, tmp_path / name, model_directory, fps=fps, detector=WhiteBoxDetector()
        )
        rows = ResultDirectory(tmp_path / name).read_boxes(name)
        assert set(rows[:, 1]) == {1}
        assert len(rows) >= 95
        np.testing.assert_allclose(rows[:, 2], lefts[: len(rows)], atol=1.5)


def test_invalid_input_is_refused_before_anything_is_written(
    command, cameras, monday, tmp_path, refused
):
    out = str(tmp_path / "out")
    same_name = shutil.copy(cameras[1].video, tmp_path / "Gate.mp4")
    with refused("would both be the camera"):
        main([*command[:2], str(same_name), *command[3:], out])
    with refused("2 cameras and 1 file"):
        main([*command[:-2], "--out", out])
    with refused("not a video"):
        main(["track", str(cameras[0].detections), "--out", out])
    with refused("min_confidence must be from 0 to 1, got 45"):
        main([*command, out, "--min-confidence", "45"])
    with refused("detector_size has no effect"):
        main([*command, out, "--detector-size", "640"])
    with refused("classes selects rows"):
        main([*command[:2], "--out", out, "--classes", "0"])
    assert not (tmp_path / "out").exists()
    with refused("fps was None and is now 9"):
        main([*command, str(monday), "--fps", "9"])
    with refused("'min_confidence': 0.9"):
        main([*command, str(monday), "--min-confidence", "0.9"])
    with refused("other inputs"):
        main([*command[:2], *command[3:-2], "--out", str(monday)])


def test_empty_detections_file_is_reported(cameras, model_directory, tmp_path):
    path = tmp_path / "empty.txt"
    path.touch()
    metrics = cefl_jax.track(cameras[0].video, tmp_path / "out", model_directory, detections=path)
    assert metrics["remarks"] == ["gate: its file of detections holds no boxes."]


def test_detector_with_the_wrong_output_shape_is_refused(cameras, model_directory, tmp_path):
    with pytest.raises(cefl_jax.InputError, match=r"\(n, 5\) rows.*got shape \(1, 6\)"):
        cefl_jax.track(
            cameras[0].video, tmp_path, model_directory, detector=lambda _: np.ones((1, 6))
        )


def test_zones_file_masks_a_region_and_counts_crossings(model_directory, tmp_path):
    lefts = [200] * 20 + [None] * 15 + list(range(0, 150, 3))
    timestamps = [index / 10 + (index >= 30) for index in range(len(lefts))]
    video = write_video(tmp_path / "gate.mp4", lefts, timestamps)
    shapes = {
        "ignore": {"poster": [[190, 0], [256, 0], [256, 96], [190, 96]]},
        "lines": {"door": [[72, 0], [72, 96]]},
    }
    zones_path = tmp_path / "zones.json"
    zones_path.write_text(json.dumps({"cameras": {"gate": shapes}}))
    directory = tmp_path / "out"
    options = {"detector": WhiteBoxDetector(), "zones": zones_path}
    with pytest.raises(KeyboardInterrupt):
        cefl_jax.track(
            [video], directory, model_directory, detector=WhiteBoxDetector(0), zones=zones_path
        )
    user_path = directory / "zones/visits.csv"
    user_path.parent.mkdir()
    user_path.touch()
    with pytest.raises(cefl_jax.InputError, match=r"visits\.csv exists"):
        cefl_jax.track([video], directory, model_directory, **options)
    assert not options["detector"].call_count
    user_path.unlink()
    assert cefl_jax.track([video], directory, model_directory, **options)["tracks"] == 1
    results = cefl_jax.load_results(directory)
    assert (results.cameras["gate"].width, results.cameras["gate"].height) == (256, 96)
    np.testing.assert_allclose(results.boxes.seconds, (results.boxes.frame - 1) / 10 + 1, atol=2e-3)
    with (directory / "zones/crossings.csv").open() as file:
        (crossing,) = csv.DictReader(file)
    assert crossing["direction"] == "right"
    assert float(crossing["seconds"]) == pytest.approx(6.5, abs=0.1)
