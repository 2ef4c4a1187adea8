"""Fits `LinkWeights`, and prints them.

    python -m benchmarks.video.fit_linker SMALL_MODEL LARGE_MODEL MARKET_MODEL --market DIR \
        --wildtrack CROPS CSV --pets VIDEOS CSV --cache DIR

Sites of many shapes are drawn from Market's training people, WILDTRACK's frames 1-200 and PETS.
Each round links them with the current weights, records the candidates that come up, and refits, so
the model is calibrated on the states that it reaches itself (DAgger; Ross et al., AISTATS 2011).
MARKET_MODEL was trained with Market's labels, and stands for a model that suits its site well.
"""

import argparse
import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

from benchmarks.video import linking_data as data
from benchmarks.video.linking_data import LabelledSite
from cefl_jax.linking import LinkWeights, link_tracks
from cefl_jax.linking.features import CandidatePairs
from cefl_jax.linking.linker import compute_log_odds
from cefl_jax.retrieval.features import normalise

_SUBSET_CROPS = 2400  # Market crops for each of the two further models.
_LARGE_MODEL_CROPS = 6  # For each track of the footage.
_MIN_RECORDED_LOG_ODDS = -4.0
# By data set. Footage has few sites, but its tracks are the kind that the tracker gives.
_SITE_WEIGHTS = {"WILDTRACK": 2.0, "PETS": 4.0, "unrelated": 2.0}
_FEATURE_NAMES = [field.name for field in dataclasses.fields(LinkWeights)]
# What makes a track, the number of cameras (0: random), and the numbers of people.
_MARKET_SHAPES = [
    ("visit", 0, (1, 2, 4, 6, 12, 25, 60, 120, 450)),
    ("visit", 1, (1, 2, 3, 5, 7, 10, 30, 100)),
    ("visit", 2, (2, 4, 8, 15, 60)),
    ("camera", 0, (1, 2, 3, 6, 10, 40, 100)),
    ("crop", 0, (3, 15)),
    ("regular", 6, (1, 2, 5, 8)),
    ("staff", 0, (8, 20, 60)),
    ("once", 0, (2, 3, 5, 8, 12, 20, 30, 60, 100, 250, 600)),
    ("once", 1, (2, 3, 4, 6, 8, 12, 20, 40, 100, 100)),
    ("mostly once", 0, (5, 10, 20, 30, 120, 300)),
    ("untimed visit", 0, (100, 200, 400)),
    ("lookalike", 1, (3, 4, 6, 10, 20)),
]
# What makes a track, the numbers of frames and cameras, and the evidence.
_WILDTRACK_SHAPES = [
    *(("true", 200, 3, evidence) for evidence in ("boxes", "times", "appearance")),
    *(("true", frames, 3, "boxes") for frames in (30, 100, 150)),
    ("true", 150, 2, "boxes"),
    ("true", 150, 3, "times"),
    ("true", 100, 2, "times"),
    ("true", 120, 3, "appearance"),
    ("true", 200, 2, "times"),
    ("true", 200, 1, "boxes"),
    ("fragment", 120, 3, "boxes"),
    ("fragment", 100, 3, "times"),
    *(("fragment", frames, count, "boxes") for frames in (30, 100) for count in (1, 2)),
    *(("once", 200, count, "boxes") for count in (1, 3)),
    ("once", 200, 1, "appearance"),
    ("once", 60, 1, "boxes"),
    *(("few", 200, count, "boxes") for count in (1, 2, 3)),
    *[("lookalike", 200, 1, "appearance")] * 4,
]
# The numbers of cameras and people, and whether tracks are cut into fragments.
_PETS_SHAPES = [
    *((count, 10, is_cut) for count in (1, 2) for is_cut in (False, True)),
    (2, 4, True),
    (1, 3, True),
    (2, 6, False),
    *((count, 1, True) for count in (1, 1, 1, 2, 2)),
    (1, 2, True),
    (1, 6, True),
]


def cut_tracks(boxes: pd.DataFrame, mean_length: int, rng: np.random.Generator) -> pd.DataFrame:
    """Cuts tracks at random boxes, and drops some boxes after each cut, as an occlusion does."""
    boxes = boxes.sort_values(["camera", "track", "frame"])
    is_cut = rng.random(len(boxes)) < 1 / mean_length
    is_kept = np.ones(len(boxes), bool)
    for index in np.flatnonzero(is_cut):
        is_kept[index : index + rng.integers(mean_length // 2)] = False
    return boxes.assign(track=np.cumsum(is_cut | ~boxes.duplicated(["camera", "track"])))[is_kept]


def draw_people(boxes: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draws people with consecutive numbers, who were there at about the same time."""
    people = np.unique(boxes.person)
    start = rng.integers(max(len(people) - count, 0) + 1)
    return boxes[boxes.person.isin(people[start : start + count])]


def draw_lookalikes(boxes: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draws one track of each of the people who most resemble a random one, as if in uniform."""
    boxes = data.keep_single_visits(boxes, rng)
    means = boxes.dropna(subset="embedding").groupby("person").embedding.sum()
    embeddings = normalise(np.stack(means))
    nearest = np.argsort(-embeddings @ rng.choice(embeddings))[:count]
    return boxes[boxes.person.isin(means.index[nearest])]


def draw_cameras(boxes: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    return boxes[boxes.camera.isin(rng.choice(np.unique(boxes.camera), count, replace=False))]


def draw_market_site(
    crops: pd.DataFrame, kind: str, camera_count: int, person_count: int, rng: np.random.Generator
) -> LabelledSite:
    camera_count = camera_count or (6 if person_count > 100 else rng.choice([2, 3, 6]))
    crops = draw_cameras(crops, camera_count, rng)
    regulars = rng.permutation(crops.person.value_counts().index[:25])
    crop_pairs = crops.assign(track=-1 - crops.person * len(crops) - np.arange(len(crops)) // 2)
    site = draw_people(crops, person_count, rng)
    if kind == "camera" or (kind == "once" and rng.random() < 0.5):
        site = site.assign(track=site.person)
    if kind == "crop":
        site = site.assign(track=site.index)
    elif kind == "lookalike":
        site = draw_lookalikes(crops.assign(track=crops.person), person_count, rng)
    elif kind == "regular":
        site = crop_pairs[crop_pairs.person.isin(regulars[:person_count])]
    elif kind == "staff":
        customers = data.keep_single_visits(site[~site.person.isin(regulars[:2])], rng)
        site = pd.concat([customers, crop_pairs[crop_pairs.person.isin(regulars[:2])]])
    elif kind.endswith("once"):
        site = data.keep_single_visits(site, rng, 1.0 if kind == "once" else 0.8)
    has_times = kind in ("visit", "mostly once") and (person_count >= 200 or rng.random() < 0.6)
    return data.build_site(site, "times" if has_times else "appearance", crop_count=8)


def draw_footage_sites(
    wildtrack: pd.DataFrame, pets: pd.DataFrame, market: pd.DataFrame, rng: np.random.Generator
) -> Iterator[tuple[str, LabelledSite]]:
    for kind, frame_count, camera_count, evidence in _WILDTRACK_SHAPES:
        start = rng.integers(data.TUNING_FRAMES - frame_count + 1)
        boxes = wildtrack[wildtrack.frame.between(start + 1, start + frame_count)]
        boxes = draw_cameras(boxes, camera_count, rng)
        if kind == "few":
            boxes = cut_tracks(draw_people(boxes, 10, rng), 30, rng)
        elif kind == "fragment":
            boxes = cut_tracks(boxes, 20, rng)
        elif kind == "lookalike":
            boxes = draw_lookalikes(boxes, rng.integers(4, 10), rng)
        elif kind == "once":
            boxes = data.keep_single_visits(boxes, rng)
        crop_count = rng.choice([4, 8, 16])
        yield f"WILDTRACK {kind}", data.build_site(boxes, evidence, crop_count)
    for camera_count, person_count, is_cut in _PETS_SHAPES:
        boxes = draw_people(draw_cameras(pets, camera_count, rng), person_count, rng)
        yield "PETS", data.build_site(cut_tracks(boxes, 120, rng) if is_cut else boxes)
    for person_count in 3, 4, 6, 10:
        boxes = draw_lookalikes(draw_cameras(pets, 1, rng), person_count, rng)
        yield "PETS lookalike", data.build_site(boxes)
    for person_count in 3, 6, 10, 20:
        parts = (wildtrack, pets, market)
        parts = [
            draw_people(draw_cameras(x, rng.integers(1, 3), rng), person_count, rng) for x in parts
        ]
        yield "unrelated cameras", data.build_site(data.combine_sites(*parts))
    for large in draw_people(wildtrack, 100, rng), draw_people(market, 40, rng):
        for small in pets, cut_tracks(draw_cameras(pets, 1, rng), 120, rng):
            boxes = data.combine_sites(small, large)
            yield "unrelated cameras", data.build_site(boxes, "appearance")


def draw_sites(options: argparse.Namespace) -> Iterator[tuple[str, LabelledSite]]:
    rng = np.random.default_rng(0)
    all_crops = data.read_market(options.market, "train")
    wildtrack = data.read_wildtrack(*options.wildtrack)
    pets = data.read_pets(*options.pets, options.cache)
    for model, crops, crop_count in (
        (options.small_model, all_crops, None),
        (options.large_model, all_crops[:_SUBSET_CROPS], _LARGE_MODEL_CROPS),
        (options.market_model, all_crops[_SUBSET_CROPS : 2 * _SUBSET_CROPS], None),
    ):
        market = data.add_embeddings(crops, model, options.cache, None)
        for kind, camera_count, person_counts in _MARKET_SHAPES:
            for person_count in person_counts[:: 3 if model == options.market_model else 1]:
                yield (
                    f"Market {kind}",
                    draw_market_site(market, kind, camera_count, person_count, rng),
                )
        if model != options.market_model:
            footage = [
                data.add_embeddings(x, model, options.cache, crop_count) for x in (wildtrack, pets)
            ]
            tuning_boxes = footage[0][footage[0].frame <= data.TUNING_FRAMES]
            yield from draw_footage_sites(tuning_boxes, footage[1], market, rng)


class ExampleRecorder:
    """Scores candidates, and keeps those on which the last pass decides.

    These are the merges and the pairs that remain apart. A candidate that lapses, because one of
    its groups merges with a third, is right less often, and would bias the probabilities.
    """

    def __init__(self, people: np.ndarray, weights: LinkWeights) -> None:
        self._people = people
        self._weights = weights
        self._group_count = 0

    def __call__(self, candidates: CandidatePairs) -> np.ndarray:
        labels = candidates.labels
        sizes = np.bincount(labels, minlength=len(labels))
        log_odds = compute_log_odds(self._weights, candidates)
        is_recorded = log_odds > _MIN_RECORDED_LOG_ODDS
        first, second = np.sort(candidates.pairs[is_recorded], axis=1).T
        members = csr_array((np.ones(len(labels)), (labels, self._people)))
        is_match = 2 * (members[first] * members[second]).sum(1) > sizes[first] * sizes[second]
        features = [candidates.features[name][is_recorded] for name in _FEATURE_NAMES]
        rows = np.stack([first, second, sizes[first], sizes[second], is_match, *features], axis=1)
        if np.count_nonzero(sizes) > self._group_count:  # A new pass has started.
            self._merged = self._pending = rows[:0]
        self._group_count = np.count_nonzero(sizes)
        pairs = self._pending[:, :2].astype(int)
        is_merged = labels[pairs[:, 0]] == labels[pairs[:, 1]]
        is_unchanged = (sizes[pairs] == self._pending[:, 2:4]).all(1)
        self._merged = np.concatenate([self._merged, self._pending[is_merged]])
        self._pending = np.concatenate([self._pending[is_unchanged], rows])
        return log_odds

    def get_examples(self) -> pd.DataFrame:
        """Returns the features, `is_match` and `weight`."""
        keys = ["first", "second", "first_size", "second_size"]
        rows = np.concatenate([self._merged, self._pending])
        examples = pd.DataFrame(rows, columns=[*keys, "is_match", *_FEATURE_NAMES])
        examples = examples.drop_duplicates(keys, keep="last")
        # Large groups and small sites count more than their number of examples would make them.
        group_weights = (examples.first_size * examples.second_size) ** 0.25
        return examples.assign(weight=group_weights * len(self._people) ** -0.35)


def fit_weights(examples: pd.DataFrame) -> LinkWeights:
    model = LogisticRegression(alpha=0.01, fit_intercept=False, solver="newton-cholesky")
    model.fit(examples[_FEATURE_NAMES], examples.is_match, examples.weight)
    return LinkWeights(*model.coef_[0].round(2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "small_model", "large_model", "market_model":
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    data.add_data_arguments(parser)
    options = parser.parse_args()
    sites = list(draw_sites(options))
    print(f"{len(sites)} sites with {sum(len(site.people) for _, site in sites):,} tracks")
    weights = LinkWeights()
    examples = []
    for _ in range(options.rounds):
        rows = []
        for name, site in sites:
            recorder = ExampleRecorder(site.people, weights)
            identities = link_tracks(site.table, score_pairs=recorder).identities
            recorded = recorder.get_examples()
            site_weight = _SITE_WEIGHTS.get(name.split()[0], 1.0)
            examples.append(recorded.assign(weight=site_weight * recorded.weight))
            scores = data.score_identities(site.people, identities, np.ones_like(identities))
            rows.append((name, scores.idf1, scores.identity_count / scores.person_count))
        table = pd.DataFrame(rows, columns=["site", "IDF1 of tracks", "identities per person"])
        weights = fit_weights(pd.concat(examples))
        print(table.groupby("site").mean().round(2), weights, sep="\n", flush=True)


if __name__ == "__main__":
    main()
