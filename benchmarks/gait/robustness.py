"""The recogniser's robustness to altered probes, two-person clips and non-walking shapes.

    python -m benchmarks.gait.robustness data/casia-b [--metric casia.metric]

It evaluates the 50 people from 075, on whom nothing was tuned; `--first 6` starts from 006.
"""

import argparse
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from topo_gait import Recognizer, UnusableWalk, ViewMetric, read_walk
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.enrolment import Enrolment

FOLD_COUNT = 5  # Each fold of people is left out of one gallery, to serve as its impostors.
GALLERY_WALKS = ("nm-01", "nm-02", "nm-03", "nm-04")
PROBE_WALKS = ("nm-05", "nm-06", "bg-01", "bg-02", "cl-01", "cl-02")


def resize_and_binarize(walk, size):
    images = (Image.fromarray(x).resize((size, size), Image.Resampling.BILINEAR) for x in walk)
    return np.stack(list(images)) > 127


def to_part_labels(walk):
    """Labels the foreground from 1 to 10, from the head down."""
    return (walk > 127) * (1 + np.arange(walk.shape[1]) * 10 // walk.shape[1])[:, None]


def crop_to_body_width(walk):
    boxes = (Image.fromarray(frame).getbbox() for frame in walk)
    return [frame[:, box[0] : box[2]] for frame, box in zip(walk, boxes, strict=True) if box]


def translate_walk(walk, start, speed=-3):
    """Moves a centred walk across a wide frame from column `start`, at `speed` pixels per frame."""
    padded = np.pad(walk, [(0, 0), (8, 8), (0, 560)])
    return np.stack([np.roll(frame, start + speed * t, axis=1) for t, frame in enumerate(padded)])


def overlay_walks(first, second, second_start, second_speed=-3):
    first = translate_walk(first, 400)
    second = translate_walk(second, second_start, second_speed)
    return np.maximum(first[: len(second)], second[: len(first)])


def draw_moving_shape(shape, half_width, amplitude):
    """Draws a "rectangle" or "ellipse" that moves left, and whose half-width oscillates."""
    frames = [Image.new("L", (320, 120)) for _ in range(60)]
    for t, frame in enumerate(frames):
        x = 260 - 3 * t
        radius = half_width + amplitude * np.sin(t / 2)
        getattr(ImageDraw.Draw(frame), shape)((x - radius, 20, x + radius, 100), 255)
    return np.stack(frames)


PROBE_TRANSFORMS = {
    "unchanged": lambda walk: walk,
    "mirrored": lambda walk: walk[:, :, ::-1],
    "a third of the frame rate": lambda walk: walk[::3],
    "one stride (25 frames)": lambda walk: walk[:25],
    "binary, 40 rows": lambda walk: resize_and_binarize(walk, 40),
    "body-part labels": to_part_labels,
    "crops of varying size": crop_to_body_width,
}
TWO_PERSON_CLIPS = {
    "apart": lambda a, b: overlay_walks(a, b, 520),
    "close behind": lambda a, b: overlay_walks(a, b, 430),
    "overlapping": lambda a, b: overlay_walks(a, b, 414),
    "passing each other": lambda a, b: overlay_walks(a, b[:, :, ::-1], 250, 3),
    "one after the other": lambda a, b: np.vstack([translate_walk(a, 400), translate_walk(b, 400)]),
    "one after the other, centred": lambda a, b: np.vstack([a, b]),
    "a third as long after the other, centred": lambda a, b: np.vstack([a, b[: len(a) // 3]]),
}
NON_WALKING_SHAPES = {
    "sliding rectangles": lambda index, _: draw_moving_shape("rectangle", 8 + index, 0),
    "pulsing ellipses": lambda index, _: draw_moving_shape("ellipse", 8 + index, 4),
    "an enrolled person's frame, sliding": lambda _, walk: translate_walk(walk[[-2] * 50], 400),
    "an enrolled person, upside down": lambda _, walk: walk[:, ::-1],
}


def count_outcome(counts, result, person):
    counts["correct at rank 1"] += result.candidates[0][0] == person
    counts["true accepts" if result.label == person else "false accepts"] += bool(result.label)


def print_counts(title, counts):
    print(f"{title}:", ", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)


def report_outcomes(title, recognizer, probes):
    """Prints the outcome counts for (walk, true person) pairs."""
    counts = Counter()
    for walk, person in probes:
        counts["walks"] += 1
        try:
            count_outcome(counts, recognizer.identify(walk), person)
        except UnusableWalk:
            counts["unusable"] += 1
    print_counts(title, counts)


def report_altered_probes(gallery, probes, metric):
    """Prints the outcome counts for each of `PROBE_TRANSFORMS`, without and with the metric."""
    empty = Enrolment(encoder=metric.encoder_ if metric else None)

    def extract_features(pairs, transform):
        features = []
        for walk, person in pairs:
            with suppress(UnusableWalk):
                features.append((empty.extract_features(preprocess_walk(transform(walk))), person))
        return features

    enrolled = extract_features(gallery, PROBE_TRANSFORMS["unchanged"])
    enrolled = [(walk, person) for walk, person in enrolled if not walk.rejection_reason]
    people = sorted({person for _, person in enrolled})
    trials = []  # A ranker, and the people whose walks are its probes.
    for held_out in [], *(people[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)):
        walks, labels = zip(*(pair for pair in enrolled if pair[1] not in held_out), strict=True)
        trials.append((empty.add_walks(walks, labels).fit_ranker(), held_out or people))
    for name, transform in PROBE_TRANSFORMS.items():
        features = extract_features(probes, transform)
        for uses_metric in (False, True) if metric else (False,):
            counts = Counter(walks=len(probes), unusable=len(probes) - len(features))
            for ranker, probe_people in trials:
                ranker = ranker if uses_metric else ranker._replace(cross_view_matcher=None)
                walks, labels = zip(*(x for x in features if x[1] in probe_people), strict=True)
                for result, person in zip(ranker.identify_walks(walks, 5), labels, strict=True):
                    if person in ranker.people:
                        count_outcome(counts, result, person)
                    else:
                        counts["accepted as impostors"] += result.label is not None
            suffix = "with" if uses_metric else "without"
            print_counts(f"Fifty from the side, {suffix} a metric; {name}", counts)


def main(root, first, metric):
    people = [f"{number:03}" for number in range(first, first + 50)]

    def load_walks(subset, names, view="090"):
        paths = ((root / person / name / view, person) for person in subset for name in names)
        return [(read_walk(path), person) for path, person in paths if path.exists()]

    def enrol_walks(pairs):
        return Recognizer(metric=metric).fit(*zip(*pairs, strict=True))

    side_walks = load_walks(people[:4], GALLERY_WALKS)
    recognizer = enrol_walks(side_walks + load_walks(people[4:5], GALLERY_WALKS, "000"))
    probes = load_walks(people[10:], ["nm-05"], "000")
    report_outcomes("Four from the side, one from the front; frontal impostors", recognizer, probes)

    recognizer = enrol_walks(load_walks(people[:5], GALLERY_WALKS))
    probes = load_walks(people[:5], PROBE_WALKS[:2])
    report_outcomes("Five from the side; their side walks", recognizer, probes)
    recognizer.add(*zip(*load_walks(people[:5], GALLERY_WALKS, "000"), strict=True))
    report_outcomes("The same five, also from the front", recognizer, probes)

    recognizer = enrol_walks(load_walks(people[:20], GALLERY_WALKS, "054"))
    oblique_walks = load_walks(people[:20], GALLERY_WALKS[:1], "054")
    for name, make_shape in NON_WALKING_SHAPES.items():
        shapes = ((make_shape(index, walk), None) for index, (walk, _) in enumerate(oblique_walks))
        report_outcomes(f"Twenty at 54 degrees; {name}", recognizer, shapes)

    gallery = load_walks(people, GALLERY_WALKS)
    probes = load_walks(people, PROBE_WALKS)
    report_altered_probes(gallery, probes, metric)

    recognizer = enrol_walks(gallery)
    for name, combine in TWO_PERSON_CLIPS.items():
        pairs = zip(probes[:120:6], probes[120:240:6], strict=True)
        clips = ((combine(a, b), None) for (a, _), (b, _) in pairs)
        report_outcomes(f"Two people, {name}", recognizer, clips)

    by_view = [load_walks(people, ["nm-05"], view) for view in ("018", "054", "144")]
    turns = (
        (np.vstack([walk for walk, _ in segments]), segments[0][1])
        for segments in zip(*by_view, strict=True)
    )
    report_outcomes("Fifty from the side; a turn through 18, 54 and 144 degrees", recognizer, turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--first", type=int, default=75, help="the first person's number")
    parser.add_argument("--metric", type=ViewMetric.load, help="fitted on other people")
    main(**vars(parser.parse_args()))
