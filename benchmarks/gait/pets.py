"""Gait-only re-identification of people who re-enter the scene, in PETS 2009 S2L1, view 1.

    python -m benchmarks.gait.pets View_001.mp4 people.csv --out runs/pets_gait

The table has the columns camera, frame, person, track, x, y, w and h, with a new track at each
re-entry. Each person's first track with a walk is enrolled, and later tracks' walks are probes.
"""

import argparse
import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

import topo_gait
from cefl_jax.video.outputs.silhouettes import write_walks
from reid_core import log
from reid_core.video import Footage

FPS = 7  # The video's header wrongly says 30.


class WalkFile(NamedTuple):
    first_frame: int
    track: int
    person: str
    path: Path


def read_ground_truth(table, camera):
    """Returns the camera's `(n, 7)` MOT rows, sorted by frame, and each track's person."""
    with table.open(newline="") as file:
        records = [row for row in csv.DictReader(file) if row["camera"] == camera]
    rows = np.array([[row[x] for x in ("frame", "track", *"xywh")] + [1] for row in records], float)
    person_by_track = {int(record["track"]): record["person"] for record in records}
    return rows[rows[:, 0].argsort(kind="stable")], person_by_track


def list_walks(directory, camera):
    """Returns the camera's walks in chronological order."""
    walks = []
    for path in directory.glob(f"*/{camera}_*"):
        track, first_frame = map(int, re.search(r"track(\d+)_frame(\d+)", path.name).groups())
        walks.append(WalkFile(first_frame, track, path.parent.name, path))
    return sorted(walks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video")
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    log.show()
    footage = Footage(arguments.video, FPS)
    rows, person_by_track = read_ground_truth(arguments.table, footage.name)
    write_walks(footage, rows, person_by_track, arguments.out)
    walks = list_walks(arguments.out, footage.name)
    first_tracks = {walk.person: walk.track for walk in reversed(walks)}
    gallery = [walk for walk in walks if walk.track == first_tracks[walk.person]]
    probes = [walk for walk in walks if walk.track != first_tracks[walk.person]]

    recognizer = topo_gait.Recognizer().fit([x.path for x in gallery], [x.person for x in gallery])
    expected = [probe.person for probe in probes]
    correct_count = int((recognizer.predict(x.path for x in probes) == np.array(expected)).sum())
    labels = [recognizer.identify(probe.path).label for probe in probes]
    true_accepts = sum(label == person for label, person in zip(labels, expected, strict=True))
    unknown_count = labels.count(None)
    false_accepts = len(probes) - true_accepts - unknown_count
    low, high = binomtest(correct_count, len(probes)).proportion_ci()

    track_count = len({walk.track for walk in walks})
    print(f"{len(walks)} walks from {track_count} of {len(person_by_track)} tracks.")
    print(f"Gallery: {len(gallery)} walks of {len(first_tracks)} people.")
    print(f"Probes: {len(probes)} walks of {len(set(expected))} people who re-entered.")
    print(
        f"Rank-1: {correct_count} ({correct_count / len(probes):.0%}; 95% interval {low:.0%} to "
        f"{high:.0%}, assuming independent walks). Chance: {1 / len(first_tracks):.0%}."
    )
    print(f"Accepted: {true_accepts} correct, {false_accepts} wrong. Unknown: {unknown_count}.")


if __name__ == "__main__":
    main()
