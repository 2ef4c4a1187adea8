"""Reviewing, counting, exporting and loading a generated result directory of `cefl track`."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.timing import (
    BenchmarkRow,
    CommandBenchmark,
    PythonBenchmark,
    Workload,
    run_in_subprocess,
)

TRACK_COUNTS = (1000, 10_000)
_CAMERAS = [f"c{index}" for index in range(10)]
_BOXES_PER_TRACK = 100
_CROPS_PER_TRACK = 6
_FRAME_RATE = 10
_SHAPES = {
    "zones": {"desk": [[200, 100], [440, 100], [440, 400], [200, 400]]},
    "lines": {"door": [[320, 0], [320, 480]]},
}


def write_result(directory: Path, track_count: int) -> Path:
    """Each person crosses two cameras. The crop files do not exist, as nothing timed reads them."""
    from cefl_jax.data.records import CropLocation, Crops, Record
    from cefl_jax.data.result_directory import FORMAT_KEY, FORMAT_VERSION, ResultDirectory, Track
    from cefl_jax.linking import CameraCalibration, LinkResult, Links
    from cefl_jax.results.camera_info import CameraInfo, write_camera_info
    from cefl_jax.results.link_files import write_link_files
    from cefl_jax.video.mot_format import write_mot_file
    from reid_core.workdir import Workdir

    rng = np.random.default_rng(0)
    result = ResultDirectory(directory / f"{track_count} tracks")
    tracks = []
    records = []
    boxes = {camera: [] for camera in _CAMERAS}
    for index, camera in zip(range(track_count), itertools.cycle(_CAMERAS)):
        frames = 1 + 3 * index + np.arange(_BOXES_PER_TRACK)
        ends = frames[[0, -1]].tolist()
        seconds = [(frame - 1) / _FRAME_RATE for frame in ends]
        tracks.append(Track(camera, str(index + 1), *ends, *seconds, str(index // 2 + 1)))
        corners = np.linspace(*rng.uniform(0, (600, 380), (2, 2)), _BOXES_PER_TRACK)
        columns = frames, index + 1, *corners.T, 40, 100, 0.9
        boxes[camera].append(np.column_stack(np.broadcast_arrays(*columns)))
        for frame in frames[:_CROPS_PER_TRACK].tolist():
            path = result.get_crop_path(camera, index + 1, frame)
            records.append(Record(str(path), camera, "", str(index + 1), CropLocation(frame)))
    merges = np.arange(track_count).reshape(-1, 2)
    runners_up = rng.integers(track_count, size=(track_count * 3 // 2, 2))
    links = [Links(pairs, rng.random(len(pairs))) for pairs in (merges, runners_up)]
    info = CameraInfo(640, 480, np.arange(tracks[-1].last_frame) / _FRAME_RATE, None)
    workdir = Workdir(result.path, {"task": "track"})
    with workdir.acquire_lock({"cameras": _CAMERAS}):
        workdir.set_metadata(FORMAT_KEY, FORMAT_VERSION)
        for camera, rows in boxes.items():
            write_mot_file(result.get_boxes_path(camera), np.concatenate(rows))
            write_camera_info(result, camera, info)
        result.write_tables(Crops.of(records), tracks)
        write_link_files(workdir, tracks, LinkResult(merges, *links, CameraCalibration()))
    zones = {"cameras": dict.fromkeys(_CAMERAS, _SHAPES)}
    (result.path / "zones.json").write_text(json.dumps(zones))
    return result.path


def prepare_loading(directory: Path) -> Workload:
    from cefl_jax import load_results

    return lambda: load_results(directory)


def prepare_review(directory: Path, is_answer: bool) -> Workload:
    """Times the server's work for the first page, or for one answer and its undo."""
    from cefl_jax.data.result_directory import ResultDirectory
    from cefl_jax.results.review.editor import Editor
    from cefl_jax.results.review.server import create_app

    def open_page() -> Workload:
        editor = Editor(ResultDirectory(directory))
        client = create_app(editor, "token").test_client()
        assert client.get("/token/api/links").status_code == 200

        def answer_and_undo() -> None:
            for path, body in (
                ("answer", {"first": 0, "second": 500, "is_same": True}),
                ("undo", {}),
            ):
                request = {"revision": editor.revision, **body}
                assert client.post(f"/token/api/{path}", json=request).status_code == 200

        return answer_and_undo

    return open_page() if is_answer else lambda: open_page() and None


def iter_result_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for track_count in TRACK_COUNTS:
        result = run_in_subprocess(write_result, directory, track_count)
        export = "cefl", "export-tracks", result, "--out", "export", "--format"
        benchmarks = {
            "`load_results`": PythonBenchmark(prepare_loading, result),
            "Review, first page": PythonBenchmark(prepare_review, result, False),
            "Review, answer and undo": PythonBenchmark(prepare_review, result, True),
            "Zones": CommandBenchmark("cefl", "zones", result, "--out", "zones"),
            **{
                f"Export, {name}": CommandBenchmark(*export, name)
                for name in ("mot", "cvat", "coco", "parquet")
            },
        }
        size = f"{track_count:,} tracks, {track_count * _BOXES_PER_TRACK:,} boxes"
        for task, benchmark in benchmarks.items():
            yield BenchmarkRow(task, size, benchmark)
