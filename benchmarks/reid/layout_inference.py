"""Measures layout inference on directories built from real datasets.

python -m benchmarks.reid.layout_inference MARKET_TRAIN CUHK03_TRAIN [--model WEIGHTS]
"""

import argparse
import collections
from pathlib import Path

import numpy as np

import cefl_jax
from cefl_jax.data.discovery.appearance_heuristics import (
    DirectoryContent,
    classify_directories,
    is_outer_level_camera,
)

OUTCOME_NAMES = {DirectoryContent.ONE_PERSON: "tracks", DirectoryContent.SEVERAL_PEOPLE: "cameras"}


def read_labels(directory):
    """Returns paths, identities and cameras. CUHK03's image slots 0 to 4 are one camera."""
    paths = sorted(Path(directory).glob("*.jpg"))
    cameras = [int(x.name[6]) if x.name[5] == "c" else int(x.name[5:7]) // 5 for x in paths]
    return np.array(paths, str), np.array([x.name[:4] for x in paths]), np.array(cameras)


def generate_layouts(paths, people, cameras, rng):
    """Yields the name and the directories of one random layout of each kind."""

    def sample_unique(values, count):
        return rng.permutation(np.unique(values))[:count]

    def sample_camera_paths(camera, count):
        is_in_camera = cameras == camera
        return paths[is_in_camera & np.isin(people, sample_unique(people[is_in_camera], count))]

    def sample_track_paths(person):
        return paths[(people == person) & (cameras == rng.choice(cameras[people == person]))]

    for count in 2, 3, 5, 50:
        yield (
            f"cameras, {count} people each",
            [sample_camera_paths(x, count) for x in sample_unique(cameras, 4)],
        )
    for count in 6, 60:
        yield (
            f"{count} tracks",
            [sample_track_paths(person) for person in sample_unique(people, count)],
        )
        yield (
            f"{count} people",
            [paths[people == person] for person in sample_unique(people, count)],
        )
    for count in 5, 30:
        days = {
            (str(x), day): sample_camera_paths(x, count)
            for x in sample_unique(cameras, 3)
            for day in "ab"
        }
        yield f"CAMERA/X, {count} people each", days
        yield f"X/CAMERA, {count} people each", {key[::-1]: x for key, x in days.items()}


def classify_layout(directories, embed):
    if isinstance(directories, dict):
        return "outer" if is_outer_level_camera(directories) else "rejected"
    return OUTCOME_NAMES.get(classify_directories(directories, embed), "rejected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    parser.add_argument("--model", help="re-identification weights; without them, colours decide")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    embed = cefl_jax.load(options.model).embed if options.model else None
    for directory in options.directories:
        data = read_labels(directory)
        rng = np.random.default_rng(1)
        outcome_counts = collections.defaultdict(collections.Counter)
        for _ in range(options.trials):
            for name, directories in generate_layouts(*data, rng):
                outcome_counts[name][classify_layout(directories, embed)] += 1
        print(directory, *(f"  {name}: {dict(x)}" for name, x in outcome_counts.items()), sep="\n")
