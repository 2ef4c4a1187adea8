"""Whether a view metric transfers to other datasets.

    python -m benchmarks.gait.cross_dataset casia.metric data/casia-a data/MOT15/train/PETS09-S2L1

CASIA-A is an outdoor side view, in both directions. PETS 2009 is a surveillance camera at 7 frames
per second, with people walking in all directions. Its masks are computed here, by background
subtraction inside the ground-truth boxes.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from topo_gait import ViewMetric
from topo_gait.data.layout import find_records
from topo_gait.data.parallel_loading import map_walks
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.enrolment import Enrolment

# MOTChallenge assigns a new track ID at each re-entry. These merges are model-labelled.
PERSON_BY_TRACK = {9: 5, 10: 6, 11: 3, 12: 4, 13: 2, 14: 8, 15: 8, 18: 8, 19: 1}
WALK_FRAMES = 20
GALLERY_COUNT = 20  # Random galleries per configuration.
BOX_MARGIN = 4  # Pixels.
METRIC_NAMES = ("rank-1", "DIR", "misidentified", "FPIR")


def extract_pets_masks(scene):
    """Returns each person's (frame number, ground position, mask) in every unoccluded frame."""
    paths = sorted((scene / "img1").iterdir())
    background = np.median([cv2.imread(str(x)) for x in paths[::40]], axis=0).astype(np.uint8)
    frame_height, frame_width = background.shape[:2]
    ground_truth = np.loadtxt(scene / "gt/gt.txt", delimiter=",")[:, :6]
    tracks = defaultdict(list)
    for frame, path in enumerate(paths, start=1):
        is_foreground = cv2.absdiff(cv2.imread(str(path)), background).max(axis=2) > 35
        boxes = ground_truth[ground_truth[:, 0] == frame]
        for _, track, x, y, w, h in boxes:
            start = np.array([x, y]) - BOX_MARGIN
            end = np.array([x + w, y + h]) + BOX_MARGIN
            overlaps = (boxes[:, 2:4] < end) & (boxes[:, 2:4] + boxes[:, 4:] > start)
            left, top, right, bottom = map(int, (x - 0.15 * h, start[1], x + w + 0.15 * h, end[1]))
            is_inside = min(left, top, frame_width - right, frame_height - bottom) >= 0
            if is_inside and overlaps.all(axis=1).sum() == 1:
                mask = np.pad(is_foreground[top:bottom, left:right], BOX_MARGIN).astype(np.uint8)
                mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
                position = np.array([x + w / 2, 2.5 * (y + h)])  # Depth is foreshortened.
                tracks[PERSON_BY_TRACK.get(track, track)].append((frame, position, mask))
    return tracks


def extract_pets_walks(scene):
    """Yields (person, masks) for each segment in which the person moves at least their height."""
    for person, track in extract_pets_masks(scene).items():
        while len(track) >= WALK_FRAMES:
            frames, positions, masks = zip(*track[:WALK_FRAMES], strict=True)
            distance = np.linalg.norm(positions[-1] - positions[0])
            has_moved = distance > len(masks[0]) - 4 * BOX_MARGIN
            is_walk = has_moved and frames[-1] - frames[0] < WALK_FRAMES + 4
            if is_walk:
                yield str(person), list(masks)
            track = track[WALK_FRAMES if is_walk else 2 :]


def run_trial(empty_enrolment, people, features, gallery_size, walks_per_person, rng):
    """Evaluates one random gallery.

    Returns:
        `(2, len(METRIC_NAMES), 2)`: without and with the metric, each numerator and denominator.
    """
    enrolled = rng.permutation(np.unique(people))[:gallery_size]
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(people == x))[:walks_per_person] for x in enrolled]
    )
    enrolment = empty_enrolment.add_walks([features[row] for row in rows], people[rows].tolist())
    metric_ranker = enrolment.fit_ranker()
    is_impostor = ~np.isin(people, enrolled)
    is_genuine = ~is_impostor & ~np.isin(np.arange(len(people)), rows)
    counts = []
    for ranker in metric_ranker._replace(cross_view_matcher=None), metric_ranker:
        results = ranker.identify_walks(features, top=1)
        is_correct = people == [result.candidates[0][0] for result in results]
        is_accepted = np.array([result.label is not None for result in results])
        outcomes = (
            is_correct[is_genuine],
            (is_accepted & is_correct)[is_genuine],
            (is_accepted & ~is_correct)[is_genuine],
            is_accepted[is_impostor],
        )
        counts.append([(outcome.sum(), len(outcome)) for outcome in outcomes])
    return np.array(counts)


def evaluate_dataset(name, empty_enrolment, labelled_features, configurations):
    usable = [(person, walk) for person, walk in labelled_features if not walk.rejection_reason]
    people, features = zip(*usable, strict=True)
    print(f"{name}: {len(features)} walks of {len(set(people))} people.")
    for size, walks_per_person in configurations:
        rng = np.random.default_rng(size)
        counts = sum(
            run_trial(empty_enrolment, np.array(people), features, size, walks_per_person, rng)
            for _ in range(GALLERY_COUNT)
        )
        columns = (" ".join(f"{100 * a / max(b, 1):.1f}" for a, b in row) for row in counts)
        print(f"  {size} people, {walks_per_person} walks each:", " | ".join(columns), flush=True)


def main(metric, casia_a, pets):
    empty = Enrolment(encoder=ViewMetric.load(metric).encoder_)
    print(f"Percent, without the metric | with it: {', '.join(METRIC_NAMES)}.")
    person_by_source = {record.source: record.person for record in find_records(casia_a)}
    results = map_walks(person_by_source, lambda _, sequence: empty.extract_features(sequence))
    walks = [(person_by_source[source], features) for source, features in results]
    evaluate_dataset("CASIA-A", empty, walks, [(2, 1), (15, 2)])
    walks = [
        (person, empty.extract_features(preprocess_walk(masks)))
        for person, masks in extract_pets_walks(pets)
    ]
    evaluate_dataset("PETS", empty, walks, [(2, 1), (7, 1)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in "metric", "casia_a", "pets":
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
