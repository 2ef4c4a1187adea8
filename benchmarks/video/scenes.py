"""The MOTChallenge scenes of the tracking benchmarks."""

import argparse
import configparser
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefl_jax.video import mot_format
from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.detections import Detections
from cefl_jax.video.evaluation import read_ground_truth
from cefl_jax.video.metrics import GroundTruth, match_boxes, score_tracks

MOT17 = ("MOT17-02", "MOT17-04", "MOT17-05", "MOT17-09", "MOT17-10", "MOT17-13")
MOT17_HELD_OUT = ("MOT17-09", "MOT17-13")
MOT15 = ("TUD-Campus", "TUD-Stadtmitte", "KITTI-17", "PETS09-S2L1")
RAW_SCENES = ("MOT17-02", "MOT17-09", "MOT17-10")
"""These are also tracked from MP4 files, with a detector."""


class Scene(NamedTuple):
    """A sequence directory, its public detections, and where its MP4 file is kept."""

    name: str
    directory: Path
    detections_path: Path
    video_path: Path

    def read_truth(self) -> GroundTruth:
        return read_ground_truth(self.directory)

    def read_detections(self) -> Detections:
        return Detections.from_rows(mot_format.read_mot_file(self.detections_path))

    def read_frame_rate(self) -> float:
        parser = configparser.ConfigParser()
        parser.read(self.directory / "seqinfo.ini")
        return parser.getfloat("Sequence", "frameRate")

    def count_found_people(self, tracks: Detections) -> tuple[int, int]:
        """Returns how many people are found, and how many are ever a quarter visible.

        A person is found if a box matches them in a fifth of the frames in which they are.
        """
        rows = np.loadtxt(self.directory / "gt/gt.txt", delimiter=",")
        if self.name in MOT15:
            rows[:, 7:9] = 1
        rows = rows[(rows[:, 6] != 0) & (rows[:, 7] == 1)]
        people = Detections.concatenate([Detections.from_rows(rows[:, [0, 1, 2, 3, 4, 5, 8]])])
        is_matched = np.zeros(len(people), bool)
        for span in people.iterate_frame_slices():
            boxes = tracks.select_frame(people.frame[span.start]).boxes
            is_matched[span][match_boxes(compute_iou(people.boxes[span, None], boxes))[0]] = True
        is_visible = people.confidence >= 0.25
        visible_counts = np.bincount(people.track, is_visible)
        matched_counts = np.bincount(people.track, is_visible & is_matched)
        is_present = visible_counts > 0
        return int(np.sum(is_present & (matched_counts >= visible_counts / 5))), int(
            is_present.sum()
        )

    def encode_video(self) -> Path:
        """Returns the scene as a 30 fps H.264 file, after encoding it if it is absent."""
        import av
        import cv2

        if self.video_path.exists():
            return self.video_path
        self.video_path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(self.video_path, "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "23"})
            context = stream.codec_context
            context.width = 1920
            context.height = 1080
            context.colorspace = 6  # BT.601, which OpenCV's conversion uses.
            for path in sorted((self.directory / "img1").glob("*.jpg")):
                planes = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2YUV_I420)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
            container.mux(stream.encode())
        return self.video_path


def add_scene_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mot17", type=Path, required=True, help="holds MOT17-02-SDP, ...")
    parser.add_argument("--mot15", type=Path, required=True, help="holds TUD-Campus, ...")
    parser.add_argument("--sort", type=Path, required=True, help="data/train of SORT's repository")
    parser.add_argument("--out", type=Path, required=True, help="keeps work that is done")
    parser.add_argument("--model", default="", help="the re-identification model")


def locate_scene(name: str, options: argparse.Namespace) -> Scene:
    video_path = options.out / "videos" / f"{name}.mp4"
    if name in MOT15:
        return Scene(name, options.mot15 / name, options.sort / name / "det/det.txt", video_path)
    directory = options.mot17 / f"{name}-SDP"
    return Scene(name, directory, directory / "det/det.txt", video_path)


def print_scores(title: str, runs: Sequence[tuple[Scene, Detections, float]]) -> None:
    """Prints a row for each scene's tracks and CPU seconds, then the mean scores and the totals."""
    print(f"| {title} | IDF1 | HOTA | MOTA | Found | People | Tracks | CPU seconds |")
    row_format = "| {} | {:.1f} | {:.1f} | {:.1f} | {:.0f} | {:.0f} | {:.0f} | {:.0f} |"
    rows = []
    for scene, tracks, cpu_seconds in runs:
        scores = score_tracks(scene.read_truth(), tracks)
        percentages = [100 * scores.idf1, 100 * scores.hota, 100 * scores.mota]
        counts = [*scene.count_found_people(tracks), len(np.unique(tracks.track))]
        rows.append([*percentages, *counts, cpu_seconds])
        print(row_format.format(scene.name, *rows[-1]))
    summary = [*np.mean(rows, axis=0)[:3], *np.sum(rows, axis=0)[3:]]
    print(row_format.format("Mean, or sum", *summary), flush=True)
