"""Scores the tracks of a result directory against MOTChallenge ground truth."""

from pathlib import Path

import numpy as np

from cefl_jax.data.discovery.crop_sources import Source, Sources, to_source_list
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.video.detections import Detections
from cefl_jax.video.metrics import GroundTruth, score_tracks
from reid_core import files
from reid_core.errors import InputError, require
from reid_core.text import format_count, format_list

_PEDESTRIAN_CLASS = 1
_DISTRACTOR_CLASSES = (2, 7, 8, 12)  # A rider, a static person, a distractor and a reflection.
_CLASSES = np.arange(1, 14)
_EXPECTED_ROWS = (
    "Expected rows of frame, ID, x, y, width and height, then optionally flag and class."
)


def evaluate_tracks(directory: Source, ground_truth: Sources) -> dict[str, dict[str, float]]:
    """Computes HOTA, IDF1 and MOTA of each camera's tracks, as TrackEval does.

    Args:
        directory: A result directory of `cefl track`.
        ground_truth: For each camera in order, a MOTChallenge `gt.txt` or its sequence directory.

    Returns:
        By camera name: the fractions `hota`, `detection_accuracy`, `association_accuracy`, `idf1`
        and `mota`, and the counts `id_switches`, `false_positives` and `false_negatives`.
    """
    result = ResultDirectory(directory)
    require(result.is_from_footage(), f"{result.path} has no boxes: `cefl track` did not write it.")
    cameras = result.list_cameras()
    paths = to_source_list(ground_truth)
    require(
        len(paths) == len(cameras),
        f"ground_truth has {format_count(len(paths), 'file')}. Give one for each camera, in this "
        f"order: {format_list(cameras)}.",
    )
    truths = [read_ground_truth(files.make_absolute(path)) for path in paths]
    return {
        camera: score_tracks(truth, Detections.from_rows(result.read_boxes(camera)))._asdict()
        for camera, truth in zip(cameras, truths, strict=True)
    }


def read_ground_truth(path: Path) -> GroundTruth:
    """Reads a MOTChallenge `gt.txt`, or that of a sequence directory.

    Column 7 is 0 for a box that is not scored. Column 8 is MOT16's class if all its values are
    classes, because MOT15 has a world coordinate there.

    Raises:
        InputError: If the file is not such a table, repeats an ID in a frame, or has no pedestrian.
    """
    path = path / "gt" / "gt.txt" if path.is_dir() else path
    try:
        lines = path.read_text(encoding="utf-8-sig").replace(",", " ").splitlines()
        require(any(map(str.strip, lines)), "it is empty")
        rows = np.loadtxt(lines, ndmin=2)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the ground truth {path}: {error}", _EXPECTED_ROWS) from error
    require(
        rows.shape[1] >= 6 and np.isfinite(rows[:, :6]).all(),
        f"{path} does not start every row with 6 finite numbers. {_EXPECTED_ROWS}",
    )
    require(
        len(np.unique(rows[:, :2], axis=0)) == len(rows) and rows[:, 1].min() >= 0,
        f"{path} has a negative ID, or one ID twice in a frame, as a file of detections does.",
    )
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    frames = rows[:, 0] + (rows[0, 0] == 0)
    is_scored = rows[:, 6] != 0 if rows.shape[1] > 6 else np.ones(len(rows), bool)
    classes = np.full(len(rows), _PEDESTRIAN_CLASS)
    if rows.shape[1] > 7 and np.isin(rows[:, 7], _CLASSES).all():
        classes = rows[:, 7]
    is_scored &= classes == _PEDESTRIAN_CLASS
    require(is_scored.any(), f"{path} has no box of class 1 with a non-zero flag in column 7.")
    detections = Detections.from_columns(frames, rows[:, 2:6], track=rows[:, 1])
    return GroundTruth(detections, is_scored, np.isin(classes, _DISTRACTOR_CLASSES))
