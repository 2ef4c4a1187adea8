"""Target domains that are unlike a benchmark, sampled from Market-1501 and CUHK03."""

import random
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageEnhance

_JUNK_FRACTION = 0.2  # Of the crops in `market-junk`.
_TRACK_GAP = 300  # Frames. Market-1501's crops of one track are 25 or 50 apart.


class Crop(NamedTuple):
    path: str
    camera: str
    identity: str
    track: str = ""


class SourceDataset(NamedTuple):
    """The identities that scenarios are sampled from, and others to evaluate on."""

    train: list[Crop]
    test_crops: list[Crop]
    junk: list[Crop]


def read_market(directory: Path, use_validation_split: bool) -> SourceDataset:
    def read_split(split: str) -> list[Crop]:
        paths = sorted((directory / split).glob("*.jpg"))
        return [
            Crop(str(path), path.name.split("_")[1][1], path.name.split("_")[0]) for path in paths
        ]

    test = read_split("bounding_box_test")
    junk = [crop for crop in test if int(crop.identity) <= 0]
    people = [crop for crop in test if int(crop.identity) > 0]
    return _split_dataset(
        read_split("bounding_box_train"),
        _select_first_identities(people, 150),
        junk,
        use_validation_split,
    )


def read_cuhk03(directory: Path, use_validation_split: bool) -> SourceDataset:
    def read_split(split: str) -> list[Crop]:
        paths = sorted((directory / split).glob("*.jpg"))
        return [Crop(str(path), str(int(path.stem[5:]) // 5 + 1), path.stem[:4]) for path in paths]

    return _split_dataset(read_split("train"), read_split("val"), [], use_validation_split)


def _split_dataset(
    train: list[Crop], test: list[Crop], junk: list[Crop], use_validation_split: bool
) -> SourceDataset:
    if not use_validation_split:
        return SourceDataset(train, test, junk)
    validation_crops = [crop for crop in train if int(crop.identity) % 5 == 0]
    return SourceDataset([crop for crop in train if int(crop.identity) % 5], validation_crops, junk)


def _select_first_identities(crops: list[Crop], count: int) -> list[Crop]:
    identities = set(list(dict.fromkeys(crop.identity for crop in crops))[:count])
    return [crop for crop in crops if crop.identity in identities]


def _shuffle_by_identity(crops: list[Crop], rng: random.Random) -> list[Crop]:
    sort_keys = {person: rng.random() for person in sorted({crop.identity for crop in crops})}
    return sorted(crops, key=lambda crop: (sort_keys[crop.identity], rng.random()))


def _filter_cameras(crops: Iterable[Crop], cameras: str) -> list[Crop]:
    return [crop for crop in crops if crop.camera in cameras]


def _select_largest_identities(crops: list[Crop], count: int) -> list[Crop]:
    identities = dict(Counter(crop.identity for crop in crops).most_common(count))
    return [crop for crop in crops if crop.identity in identities]


def _sample_shared_identities(
    crops: list[Crop], people: int, cameras: str, crops_per_camera: int = 2
) -> list[Crop]:
    """Returns identities that occur in all the `cameras`, with `crops_per_camera` in each."""
    crops, selected_counts = _filter_cameras(crops, cameras), Counter[tuple[str, str]]()
    crop_counts = Counter((crop.identity, crop.camera) for crop in crops)
    crops = [crop for crop in crops if all(crop_counts[crop.identity, x] >= 2 for x in cameras)]
    selected_crops = []
    for crop in _select_first_identities(crops, people):
        selected_counts[crop.identity, crop.camera] += 1
        selected_crops += [crop] * (selected_counts[crop.identity, crop.camera] <= crops_per_camera)
    return selected_crops


def _assign_tracks(crops: list[Crop]) -> list[Crop]:
    """Assigns one track to an identity's crops in one sequence, up to a gap of `_TRACK_GAP`."""
    tracked = []
    last = ("", "", 0)
    number = 0
    for crop in sorted(crops):
        person, sequence, frame, _ = Path(crop.path).name.split("_")
        number += (person, sequence) != last[:2] or int(frame) - last[2] > _TRACK_GAP
        last = person, sequence, int(frame)
        tracked.append(crop._replace(track=str(number)))
    return tracked


def _make_cameras_disjoint(crops: list[Crop], cameras: str, count: int) -> list[Crop]:
    """Keeps each identity in only one of the `cameras`."""
    people = {person: n for n, person in enumerate(dict.fromkeys(x.identity for x in crops))}
    return [x for x in crops if x.camera == cameras[people[x.identity] % len(cameras)]][:count]


def _generate_near_duplicates(crops: list[Crop], copy_count: int, directory: Path) -> list[Crop]:
    """Simulates stationary people: repeats each crop with box and brightness jitter."""
    directory.mkdir(parents=True, exist_ok=True)
    frames = []
    rng = random.Random(0)
    for crop in crops:
        image = Image.open(crop.path)
        for _ in range(copy_count):
            left, top, right, bottom = (rng.uniform(0, 0.05) * side for side in image.size * 2)
            box = left, top, image.width - right, image.height - bottom
            jittered = ImageEnhance.Brightness(image).enhance(rng.uniform(0.95, 1.05))
            path = directory / f"{len(frames):04d}.jpg"
            jittered.resize(image.size, box=box).save(path, quality=90)
            frames.append(crop._replace(path=str(path)))
    return frames


class Scenario(NamedTuple):
    """The crops to adapt to, and those to evaluate on."""

    crops: list[Crop]
    test_crops: list[Crop]
    """Other identities, in the same cameras."""
    is_source_domain: bool = False
    """Starts from weights that were trained on these cameras, so that little is left to gain."""


def build_scenarios(
    market: SourceDataset, cuhk03: SourceDataset, seed: int, scratch: Path
) -> dict[str, Scenario]:
    """Returns the scenarios by name, writing generated frames to `scratch`."""
    rng = random.Random(seed)
    market_crops, cuhk03_crops = (
        _shuffle_by_identity(source.train, rng) for source in (market, cuhk03)
    )
    medium_subset = _select_first_identities(market_crops, 150)
    small_subset = _select_first_identities(market_crops, 80)
    single_camera = _filter_cameras(market_crops, "3")[:1200]
    junk = rng.sample(
        market.junk, round(len(medium_subset) * _JUNK_FRACTION / (1 - _JUNK_FRACTION))
    )
    one_per_identity = list(
        {
            crop.identity: crop
            for crop in _select_first_identities(_filter_cameras(market_crops, "13"), 12)
        }.values()
    )
    standing = _generate_near_duplicates(one_per_identity, 100, scratch / "12")
    passing = _generate_near_duplicates(
        _sample_shared_identities(market_crops, 40, "13", crops_per_camera=1), 20, scratch / "40"
    )
    all_cameras = market.test_crops
    camera_pair = _filter_cameras(market.test_crops, "13")
    return {
        "market-one-camera": Scenario(single_camera, _filter_cameras(all_cameras, "3")),
        "cuhk03-60-people": Scenario(
            _sample_shared_identities(cuhk03_crops, 60, "12"), cuhk03.test_crops
        ),
        "cuhk03-unshared": Scenario(
            _make_cameras_disjoint(cuhk03_crops, "12", 2000), cuhk03.test_crops
        ),
        "market-12-standing": Scenario(standing, camera_pair),
        "market-known": Scenario(small_subset, all_cameras, is_source_domain=True),
        "market-80-people": Scenario(small_subset, all_cameras),
        "market-one-camera-tracks": Scenario(
            _assign_tracks(single_camera), _filter_cameras(all_cameras, "3")
        ),
        "market-40-standing": Scenario(passing, camera_pair),
        "market-12-people": Scenario(_select_largest_identities(market_crops, 12), all_cameras),
        "market-no-cameras": Scenario(
            [crop._replace(camera="") for crop in small_subset], all_cameras
        ),
        "cuhk03-one-camera": Scenario(
            _filter_cameras(cuhk03_crops, "1")[:1200], _filter_cameras(cuhk03.test_crops, "1")
        ),
        "market-unshared": Scenario(
            _make_cameras_disjoint(market_crops, "136", 2000), _filter_cameras(all_cameras, "136")
        ),
        "market-junk": Scenario(medium_subset + junk, all_cameras),
        "cuhk03-all": Scenario(cuhk03_crops, cuhk03.test_crops),
        "market-all": Scenario(market_crops, all_cameras),
    }
