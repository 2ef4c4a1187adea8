"""Scores the linker on WILDTRACK, PETS and Market-1501, and on sites that must give no relation.

    python -m benchmarks.video.linking MODEL --market DIR --wildtrack CROPS CSV --pets VIDEOS CSV \
        --cache DIR [--only SECTION ...]

With --tuning, only the data on which settings may be chosen is scored.
"""

import argparse
import dataclasses
import functools

import numpy as np
import pandas as pd

from benchmarks.video import linking_data as data
from benchmarks.video.linking_data import LabelledSite
from cefl_jax.linking import (
    CameraCalibration,
    CropEmbeddings,
    LinkerConfig,
    LinkResult,
    link_tracks,
)

_TRIAL_COUNT = 5  # Of each random experiment.
_DUSK_FRAME = 101  # From which PETS is turned to greyscale.


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.config = LinkerConfig(min_probability=options.min_probability)

    @functools.cached_property
    def wildtrack(self) -> pd.DataFrame:
        boxes = self.add_embeddings(
            data.read_wildtrack(*self.options.wildtrack), self.options.crops
        )
        return boxes[boxes.frame <= data.TUNING_FRAMES] if self.options.tuning else boxes

    @functools.cached_property
    def market(self) -> pd.DataFrame:
        split = "train" if self.options.tuning else "test"
        return self.add_embeddings(data.read_market(self.options.market, split), None)

    @functools.cached_property
    def pets(self) -> pd.DataFrame:
        boxes = data.read_pets(*self.options.pets, self.options.cache)
        return self.add_embeddings(boxes, self.options.crops)

    def add_embeddings(
        self, boxes: pd.DataFrame, crop_count: int | None, greyscale: bool = False
    ) -> pd.DataFrame:
        options = self.options
        return data.add_embeddings(boxes, options.model, options.cache, crop_count, greyscale)

    def report_site(
        self,
        name: str,
        site: LabelledSite,
        use_time: bool = True,
        calibration: CameraCalibration | None = None,
    ) -> LinkResult:
        config = dataclasses.replace(self.config, use_time=use_time)
        result = link_tracks(site.table, config, calibration=calibration)
        scores = data.score_identities(site.people, result.identities, site.box_counts)
        cameras = result.calibration
        transit_count = sum(x.first_camera != x.second_camera for x in cameras.transits)
        print(f"| {name} | {scores} | {len(cameras.overlaps)} | {transit_count} |", flush=True)
        return result

    def run_wildtrack(self) -> None:
        boxes = self.wildtrack
        site = data.build_site(boxes)
        unlinked = data.score_identities(site.people, np.arange(len(site.people)), site.box_counts)
        print(f"| WILDTRACK, no linking | {unlinked} |")
        result = self.report_site("Appearance", site, use_time=False)
        print_reliability(site, result)
        self.report_site("Times, no boxes", data.build_site(boxes, "times"))
        print_reliability(site, self.report_site("Times and boxes", site))
        if not self.options.tuning:
            later = boxes[boxes.frame > data.TUNING_FRAMES]
            self.report_site("Frames 201-400", data.build_site(later))
            self.report_site("Frames 201-400, no boxes", data.build_site(later, "times"))
            earlier = data.build_site(boxes[boxes.frame <= data.TUNING_FRAMES])
            calibration = self.report_site("Frames 1-200", earlier).calibration
            clip = data.build_site(boxes[boxes.frame.between(301, 320)])
            self.report_site("Frames 301-320", clip)
            self.report_site(
                "The same, from frames 1-200's calibration", clip, calibration=calibration
            )

    def run_clocks(self) -> None:
        boxes = self.wildtrack
        cameras = np.unique(boxes.camera)
        for seed in range(_TRIAL_COUNT):
            shifts = pd.Series(np.random.default_rng(seed).uniform(-60, 60, len(cameras)), cameras)
            shifted = boxes.assign(seconds=boxes.seconds + boxes.camera.map(shifts))
            clocks = self.report_site("Shifted clocks", data.build_site(shifted)).calibration.clocks
            errors = shifts + [clocks[camera].offset for camera in cameras]
            print(f"|   largest error of an offset: {np.ptp(errors):.2f} s |")
        self.report_site("Shifted clocks, no boxes", data.build_site(shifted, "times"))
        is_kept = (shifted.camera != cameras[0]) | (shifted.frame % 2 == 0)
        self.report_site("Shifted clocks, one camera at 1 fps", data.build_site(shifted[is_kept]))

    def run_unearned(self) -> None:
        """Sites in which a relation would be false. Each is scored with and without relations."""
        boxes = self.wildtrack
        rng = np.random.default_rng(0)
        is_first = boxes.camera == boxes.camera.min()
        half = boxes.frame.max() // 2
        other_time = boxes[is_first == (boxes.frame > half)]
        other_time = other_time.assign(seconds=other_time.seconds % (half / 2))
        pair = boxes[boxes.camera != boxes.camera.max()]
        is_moved = pair.camera == pair.camera.min()
        delays = pd.Series(rng.uniform(0, half, boxes.person.max() + 1))
        sites = {
            "Two cameras at different times": other_time[other_time.camera != boxes.camera.max()],
            "The same people in another order": pair.assign(
                seconds=pair.seconds + is_moved * pair.person.map(delays) * 10
            ),
            "A camera that pans": pair.assign(x=pair.x + is_moved * 400 * np.sin(pair.seconds / 5)),
            "A camera that is moved once": pair.assign(
                x=pair.x + is_moved * 300 * (pair.frame > 1.4 * half)
            ),
            "Everyone on one line": pair.assign(y=300 - pair.h + rng.normal(0, 3, len(pair))),
            "Six people": boxes[boxes.person.isin(np.unique(boxes.person)[20:26])],
        }
        for name, rows in sites.items():
            self.report_site(name, data.build_site(rows))
            self.report_site("  by appearance alone", data.build_site(rows), use_time=False)

    def run_pets(self) -> None:
        boxes = self.pets
        self.report_site("PETS, true tracks", data.build_site(boxes))
        grey = self.add_embeddings(boxes, self.options.crops, greyscale=True)
        is_grey = boxes.frame >= _DUSK_FRAME
        dusk = data.build_site(
            boxes.assign(embedding=boxes.embedding.mask(is_grey, grey.embedding))
        )
        self.report_site("Greyscale from frame 101, not handled", dusk)
        site = data.build_site(grey)
        has_colour = (dusk.table.crops.embeddings != site.table.crops.embeddings).any(1)
        colour_crops = CropEmbeddings(*(column[has_colour] for column in dusk.table.crops))
        table = dataclasses.replace(
            site.table, crops=colour_crops, greyscale_crops=site.table.crops
        )
        self.report_site("Greyscale from frame 101", site._replace(table=table))

    def run_market(self) -> None:
        crops = self.market
        site = data.build_site(crops)
        print_reliability(site, self.report_site(f"Market, {len(site.people):,} visits", site))
        self.report_site("By appearance alone", site, use_time=False)

    def run_impostors(self) -> None:
        rng = np.random.default_rng(0)
        for name, boxes in ("Market", self.market), ("WILDTRACK", self.wildtrack):
            counts = []
            for camera in np.unique(boxes.camera):
                rows = data.keep_single_visits(boxes[boxes.camera == camera], rng)
                people = rows.person.unique()
                for _ in range(2 if len(people) >= 100 else 0):
                    chosen = rows[rows.person.isin(rng.choice(people, 100, replace=False))]
                    result = link_tracks(data.build_site(chosen).table, self.config)
                    counts.append(int(result.identities.max()) + 1)
            print(f"| 100 of {name}'s people who pass one camera once | {sorted(counts)} |")
        self.report_site(
            "Market, one visit each", data.build_site(data.keep_single_visits(self.market, rng))
        )
        view = self.pets[self.pets.camera == self.pets.camera.min()]
        self.report_site("PETS view 1", data.build_site(view))
        site = data.build_site(data.combine_sites(view, self.wildtrack))
        identities = link_tracks(site.table, self.config).identities
        is_pets = site.table.cameras == 0
        scores = data.score_identities(
            *(x[is_pets] for x in (site.people, identities, site.box_counts))
        )
        shared_count = len(set(identities[is_pets]) & set(identities[~is_pets]))
        print(f"| The same beside WILDTRACK | {scores} | {shared_count} shared identities |")


def print_reliability(site: LabelledSite, result: LinkResult) -> None:
    """Prints how often links and runners-up of each probability are right."""
    pairs, probabilities = map(np.concatenate, zip(result.links, result.runners_up, strict=True))
    links = pd.DataFrame({"p": probabilities, "right": np.equal(*site.people[pairs.T])})
    bins = links.groupby(pd.cut(links.p, [0, 0.1, 0.3, 0.6, 0.8, 0.95, 1]))
    cells = [f"{x.p.mean():.2f}: {x.right.mean():.2f} of {len(x)}" for _, x in bins]
    print(f"|   probability: fraction right | {', '.join(cells)} |")


def main() -> None:
    sections = ["wildtrack", "clocks", "unearned", "pets", "market", "impostors"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--crops", type=int, default=16, help="embedded for each track")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--min-probability", type=float, default=LinkerConfig.min_probability)
    data.add_data_arguments(parser)
    options = parser.parse_args()
    benchmark = Benchmark(options)
    print("| Site | IDF1 | Pairwise F | Precision | People | Overlaps | Transits |")
    for section in options.only:
        getattr(benchmark, f"run_{section}")()


if __name__ == "__main__":
    main()
