"""A detector's AP at an IoU of 0.5, and its CPU time, at several input sizes.

    python -m benchmarks.video.detector MOT17-02-SDP MOT17-10-SDP --sizes 640 960 [--detector D]

It scores 6 frames of each sequence, on the people who are at least a quarter visible.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from cefl_jax.video.boxes import compute_iou
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import Detections
from cefl_jax.video.sources import load_detector_source

_FRAMES_PER_SEQUENCE = 6
_PERSON_CLASSES = (1, 2, 7, 8, 12)  # Pedestrians, and the distractors.


def read_samples(directory: Path) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Returns each sampled frame's pixels, its true boxes, and which of those must be found."""
    rows = np.loadtxt(directory / "gt/gt.txt", delimiter=",")
    rows = rows[np.isin(rows[:, 7], _PERSON_CLASSES)]
    samples = []
    for frame in np.linspace(1, rows[:, 0].max(), _FRAMES_PER_SEQUENCE).astype(int):
        pixels = cv2.imread(str(directory / f"img1/{frame:06d}.jpg"), cv2.IMREAD_COLOR_RGB)
        present = rows[rows[:, 0] == frame]
        samples.append((pixels, present[:, 2:6], (present[:, 7] == 1) & (present[:, 8] >= 0.25)))
    return samples


def match_detections(
    detections: Detections, true_boxes: np.ndarray, is_required: np.ndarray
) -> list[tuple[float, bool]]:
    """Returns the confidence and correctness of each box that matches no ignored person."""
    is_free = np.ones(len(true_boxes), bool)
    outcomes = []
    for row in np.argsort(-detections.confidence):
        iou = compute_iou(detections.boxes[row], true_boxes) * is_free
        is_match = bool(iou.max() >= 0.5)
        is_free[iou.argmax()] &= not is_match
        if not is_match or is_required[iou.argmax()]:
            outcomes.append((detections.confidence[row], is_match))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=[640, 960, 1280])
    parser.add_argument("--detector", default="")
    options = parser.parse_args()
    samples = [sample for directory in options.sequences for sample in read_samples(directory)]
    print("| Long side | AP | CPU ms a frame |")
    for size in options.sizes:
        source = load_detector_source(options.detector, TrackerConfig(detector_size=size))
        source.detect_people(1, samples[0][0].copy)  # Compiles.
        start = time.process_time()
        tables = [source.detect_people(1, pixels.copy) for pixels, _, _ in samples]
        milliseconds = 1000 * (time.process_time() - start) / len(samples)
        outcomes = [
            outcome
            for table, (_, boxes, is_required) in zip(tables, samples, strict=True)
            for outcome in match_detections(table, boxes, is_required)
        ]
        is_correct = np.array([is_match for _, is_match in sorted(outcomes, reverse=True)])
        precision = np.cumsum(is_correct) / np.arange(1, len(is_correct) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        average_precision = envelope[is_correct].sum() / sum(x[2].sum() for x in samples)
        print(f"| {size} | {100 * average_precision:.1f} | {milliseconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
