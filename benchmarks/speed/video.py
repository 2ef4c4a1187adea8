"""`track` and `people` on generated footage and crops, with an OSNet of random weights.

The boxes are given, because the detector is a download. `benchmarks.video.detector` times it.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.networks import OSNET, SMALL_IMAGE_COUNT, write_crops, write_model
from benchmarks.speed.timing import (
    BenchmarkRow,
    CommandBenchmark,
    PythonBenchmark,
    Workload,
    run_in_subprocess,
)

_CLIP_SECONDS = 20
_FRAME_RATE = 10
_SINGLE_RUN_SECONDS = 8  # A call that takes longer is not repeated.


def write_footage(directory: Path, clip_count: int) -> tuple[list[Path], list[Path]]:
    """Writes two cameras, each a directory with copies of one clip, and their detections."""
    from cefl_jax.video import mot_format, synthetic

    directory /= f"{clip_count} clips"
    cameras = []
    for generated in synthetic.write(directory, fps=_FRAME_RATE):
        cameras.append(camera := generated.video.with_suffix(""))
        camera.mkdir()
        rows = np.tile(mot_format.read_mot_file(generated.detections), (clip_count, 1, 1))
        for clip in range(clip_count):
            shutil.copy(generated.video, camera / f"{clip}.mp4")
            rows[clip, :, mot_format.FRAME] += clip * _CLIP_SECONDS * _FRAME_RATE
        mot_format.write_mot_file(generated.detections, np.concatenate(rows))
    return cameras, [camera.with_suffix(".txt") for camera in cameras]


def build_python_workload(
    name: str, source: object, model: Path, options: dict[str, object]
) -> Workload:
    import cefl_jax

    def run_command() -> object:
        metrics = getattr(cefl_jax, name)(source, tempfile.mkdtemp(dir="."), model, **options)
        return partial("{tracks:,} tracks".format, **metrics)

    return run_command


def build_tracking_rows(directory: Path, sizes: Sequence[int] = (1, 3)) -> Iterator[BenchmarkRow]:
    model = run_in_subprocess(write_model, directory, OSNET)
    for clip_count in sizes:
        videos, boxes = run_in_subprocess(write_footage, directory, clip_count)
        call = PythonBenchmark(
            build_python_workload,
            "track",
            videos,
            model,
            {"detections": boxes},
            max_repeated_seconds=_SINGLE_RUN_SECONDS,
        )
        options = "--model", model, "--out", "who", "--detections", *boxes
        for benchmark in call, CommandBenchmark("cefl", "track", *videos, *options):
            yield BenchmarkRow(
                "Tracking given boxes", f"2 x {clip_count * _CLIP_SECONDS} s", benchmark
            )


def build_linking_rows(
    directory: Path, sizes: Sequence[int] = (SMALL_IMAGE_COUNT, 1200)
) -> Iterator[BenchmarkRow]:
    model = run_in_subprocess(write_model, directory, OSNET)
    for count in sizes:
        crops = run_in_subprocess(write_crops, directory, count)
        call = PythonBenchmark(
            build_python_workload,
            "people",
            crops,
            model,
            {},
            max_repeated_seconds=_SINGLE_RUN_SECONDS,
        )
        for benchmark in (
            call,
            CommandBenchmark("cefl", "people", crops, "--model", model, "--out", "who"),
        ):
            yield BenchmarkRow("Linking crops into people", f"{count:,} JPEGs", benchmark)
