"""Simulates a user who answers `cefl review` truly, on WILDTRACK linked by appearance alone.

    python -m benchmarks.video.review MODEL --wildtrack CROPS CSV --cache DIR [--tuning]

The baseline asks about the same open links in a random order, and applies answers in the same way.
With --tuning, only the frames on which settings may be chosen are scored.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.video import linking_data as data
from benchmarks.video.linking_data import LabelledSite
from cefl_jax.linking import LinkerConfig, Links, link_tracks
from cefl_jax.results.review.link_queue import SIZE_EXPONENT, Answer, LinkQueue, get_track_sizes

_CROPS_PER_TRACK = 6
_ANSWER_COUNTS = (50, 100, 200)
_RANDOM_TRIALS = 20


def simulate_review(
    site: LabelledSite,
    queue: LinkQueue,
    labels: np.ndarray,
    size_exponent: float,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Returns IDF1 and the number of corrected errors after each of `_ANSWER_COUNTS`."""
    labels = labels.copy()
    answers = []
    error_count = 0
    scores = []
    for answer_count in range(1, _ANSWER_COUNTS[-1] + 1):
        if len(order := queue.rank_links(labels, answers, size_exponent)):
            first, second = queue.links.pairs[rng.choice(order) if rng else order[0]].tolist()
            is_same = site.people[first] == site.people[second]
            error_count += is_same != (labels[first] == labels[second])
            members = np.flatnonzero(labels == labels[second]).tolist()
            if is_same:
                labels[members] = labels[first]
            elif first in members:
                labels[queue.split_tracks(members, first, second, answers)] = labels.max() + 1
                labels = np.unique(labels, return_inverse=True)[1]
            answers.append(Answer(first, second, is_same))
        if answer_count in _ANSWER_COUNTS:
            idf1 = data.score_identities(site.people, labels, site.box_counts).idf1
            scores.append((idf1, error_count))
    return np.array(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--wildtrack", type=Path, nargs=2, metavar=("CROPS", "CSV"), required=True)
    parser.add_argument("--cache", type=Path, required=True, help="for embeddings")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--size-exponent", type=float, nargs="+", default=[SIZE_EXPONENT])
    options = parser.parse_args()
    boxes = data.read_wildtrack(*options.wildtrack)
    boxes = boxes[boxes.frame <= data.TUNING_FRAMES] if options.tuning else boxes
    boxes = data.add_embeddings(boxes, options.model, options.cache, _CROPS_PER_TRACK)
    site = data.build_site(boxes)
    linked = link_tracks(site.table, LinkerConfig(use_time=False))
    links = Links(*map(np.concatenate, zip(linked.links, linked.runners_up, strict=True)))
    sizes = get_track_sizes(site.table.frames)
    queue = LinkQueue(links, linked.identities, sizes, site.table.find_cooccurring_pairs())
    start = data.score_identities(site.people, linked.identities, site.box_counts).idf1
    print(f"{len(sizes)} tracks, {len(links.pairs)} candidates, IDF1 {start:.1f}")

    rngs = map(np.random.default_rng, range(_RANDOM_TRIALS))
    baseline = np.mean([simulate_review(site, queue, linked.identities, 0, x) for x in rngs], 0)
    print("| Exponent | Answers | IDF1 | Random | Ratio of gains | Errors | Random | Ratio |")
    for exponent in options.size_exponent:
        scores = simulate_review(site, queue, linked.identities, exponent)
        for count, (idf1, errors), (random_idf1, random_errors) in zip(
            _ANSWER_COUNTS, scores, baseline, strict=True
        ):
            print(
                f"| {exponent} | {count} | {idf1:.1f} | {random_idf1:.1f} | "
                f"{(idf1 - start) / (random_idf1 - start):.1f} | {errors:.0f} | "
                f"{random_errors:.1f} | {errors / random_errors:.1f} |"
            )


if __name__ == "__main__":
    main()
