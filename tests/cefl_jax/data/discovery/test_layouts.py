import pytest

from cefl_jax import InputError
from cefl_jax.data import camstyle_files, records
from cefl_jax.data.discovery import public_datasets
from cefl_jax.data.discovery.crop_sources import find_crops
from cefl_jax.data.records import Crops, Record


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def create_market_layout(directory):
    return create_files(
        directory,
        "bounding_box_train/0001_c12_f0046182.jpg",
        "bounding_box_train/0002_c2s1_000451_03.jpg.jpg",
        "bounding_box_train/Thumbs.db",
        "query/0003_c1s1_001051_00.jpg",
        "bounding_box_test/-1_c1s1_000401_03.jpg",
        "bounding_box_test/0000_c1s1_000151_01.jpg",
        "bounding_box_test/0003_c3s1_000551_01.jpg",
    )


def test_market_names_give_cameras_and_drop_junk_but_not_distractors(tmp_path):
    dataset = public_datasets.read_dataset(create_market_layout(tmp_path))
    assert dataset.train.cameras.tolist() == ["12", "2"]
    assert dataset.train.camera_names() == ("2", "12")
    assert dataset.gallery.identities.tolist() == ["0", "3"]


def test_root_may_be_the_dataset_or_an_ancestor(tmp_path):
    market = create_market_layout(tmp_path / "Market-1501-v15.09.15")
    assert (
        public_datasets.locate_dataset(str(market), "market")
        == public_datasets.locate_dataset(str(tmp_path))
        == market
    )
    with pytest.raises(
        InputError, match=r"No duke data.*It contains: Market-1501(.|\n)*bounding_box"
    ):
        public_datasets.locate_dataset(str(tmp_path), "duke")
    with pytest.raises(InputError, match="That is market"):
        public_datasets.locate_dataset(str(market), "msmt")
    duke = create_market_layout(tmp_path / "dukemtmc-reid" / "DukeMTMC-reID")
    assert public_datasets.locate_dataset(str(tmp_path), "duke") == duke
    with pytest.raises(InputError, match="several"):
        public_datasets.locate_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("train", "test", "name"),
    [("train", "test", "MSMT17_V1"), ("mask_train_v2", "mask_test_v2", "MSMT17_V2")],
)
def test_msmt17_lists_are_parsed(tmp_path, train, test, name):
    create_files(tmp_path, f"{train}/x", f"{test}/x")
    for split in "train", "val", "query", "gallery":
        line = f"0000/0000_045_12_0303{split}_0006_2.jpg 0\r\n\r\n"
        (tmp_path / f"list_{split}.txt").write_text(line, "utf-8-sig")
    dataset = public_datasets.read_dataset(tmp_path)
    assert (dataset.name, len(dataset.train), dataset.query.cameras[0]) == (name, 2, "12")
    assert dataset.query.paths[0] == str(tmp_path / test / "0000/0000_045_12_0303query_0006_2.jpg")
    (tmp_path / "list_val.txt").write_text("oops")
    with pytest.raises(InputError, match=r"list_val\.txt, line 1"):
        public_datasets.read_dataset(tmp_path)


def test_validation_split_shares_no_identity_with_training(dataset):
    split = dataset.development(5)
    assert set(split.query.identities) == set(split.gallery.identities) == {"5", "10", "15", "20"}
    assert not set(split.train.identities) & set(split.query.identities)
    assert len(split.query) == 4 * 4


@pytest.mark.parametrize(
    ("names", "pattern", "cameras"),
    [
        (["all/north gate/1.jpg", "all/yard/day 1/1.jpg"], "", ["north gate", "yard"]),
        (["0001_c0s1_1.jpg", "0001_c12_1.jpg"], "", ["0", "12"]),
        (["Cam-03_a.jpg", "x_camera4.png"], "", ["3", "4"]),
        (["east/cam1_a.jpg", "west/cam1_a.jpg"], "", ["east", "west"]),
        (["day/c1_a.jpg", "day/c2_a.jpg", "night/c1_a.jpg"], "", ["1", "2", "1"]),
        (["mon/cam1/a.jpg", "mon/cam2/a.jpg", "tue/cam2/a.jpg"], "", ["1", "2", "2"]),
        (["a-1.jpg", "b-2.jpg"], r"^(?P<camera>\w)", ["a", "b"]),
        (["abc1.jpg", "pic2.jpg"], "", ["", ""]),
        ([f"c{number}.jpg" for number in range(30)], "", [""] * 30),
        (["gate_7_a.JPG", "yard_7_b_c.jpg"], "{camera}_{track}_*.jpg", ["gate", "yard"]),
        (["a-1.jpg", "b-2.jpg"], r"-(?P<camera>\d)", ["1", "2"]),
    ],
)
def test_cameras_are_parsed_from_paths(tmp_path, names, pattern, cameras):
    assert find_crops(create_files(tmp_path, *names), pattern).cameras.tolist() == cameras


@pytest.mark.parametrize(
    ("pattern", "message"), [("{cam}_*", "must name"), ("{camera}-*", "a_1.jpg does not match")]
)
def test_invalid_pattern_error_names_the_cause(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        find_crops(create_files(tmp_path, "a_1.jpg"), pattern)


def test_camera_directories_may_be_separate_sources(tmp_path):
    create_files(tmp_path, "gate/1.jpg", "lobby/1.jpg")
    assert find_crops(sorted(tmp_path.iterdir())).cameras.tolist() == ["gate", "lobby"]


def test_identity_directories_are_not_cameras(tmp_path):
    create_files(tmp_path, "0001/0001_c1_a.jpg", "0002/0002_c2_a.jpg", "0003/0003_c1_a.jpg")
    assert find_crops(tmp_path).cameras.tolist() == ["1", "2", "1"]


def test_same_track_name_in_two_cameras_is_two_tracks():
    rows = [("a", "1"), ("a", "1"), ("b", "1"), ("b", "")]
    first, repeated, other, missing = Crops.of(
        Record("", c, "", t) for c, t in rows
    ).track_numbers()
    assert first == repeated != other and min(first, other) >= 0 and missing == -1


def test_image_count_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_IMAGES", 2)
    with pytest.raises(InputError, match="more than 2 images"):
        find_crops(create_files(tmp_path, "a.jpg", "b.jpg", "c.jpg"))


def test_camstyle_files_are_found_under_both_naming_schemes(tmp_path):
    train = public_datasets.read_dataset(create_market_layout(tmp_path)).train
    generated_name = camstyle_files.build_file_namer(train)(0, 0)
    external_names = [
        "0002_c2s1_000451_03.jpg_fake_12.jpg",
        "0002_c2s1_000451_03_fake_2.jpg",
        "x.jpg",
    ]
    crops = camstyle_files.find_camstyle_images(
        create_files(tmp_path / "styled", generated_name, *external_names), train
    )
    assert generated_name == "0001_c12_f0046182_fake_12to2.jpg"
    assert (crops.tracks.tolist(), crops.cameras.tolist()) == (["0", "1"], ["2", "12"])


# Each dataset's directory and file name as its public readers expect them, and the camera.
OTHER_DATASETS = {
    "cuhk03_detected": ("cuhk03-np/detected", "0007_c2_6.png", "2"),
    "cuhk03_labeled": ("cuhk03-np/labeled", "0007_c1_1.png", "1"),
    "occluded_duke": ("dukemtmcreid/Occluded_Duke", "0007_c8_f0046182.jpg", "8"),
    "duke": ("DukeMTMC-reID", "0007_c3_f0046182.jpg", "3"),
    "personx": ("personx/PersonX", "0007_c10s1_05.jpg", "10"),
    "veri": ("VeRi", "0007_c019_00030600_0.jpg", "19"),
}


@pytest.fixture
def datasets_root(tmp_path):
    for name, (directory, file, _) in OTHER_DATASETS.items():
        splits = ("image_train", "image_query", "image_test") if name == "veri" else None
        create_files(
            tmp_path / directory,
            *(f"{x}/{file}" for x in splits or public_datasets.MARKET_DIRECTORIES),
        )
    return tmp_path


@pytest.mark.parametrize("name", OTHER_DATASETS)
def test_each_public_dataset_is_identified(datasets_root, name):
    directory, _, camera = OTHER_DATASETS[name]
    for root in (
        datasets_root,
        datasets_root / directory,
        datasets_root / directory.partition("/")[0],
    ):
        assert public_datasets.locate_dataset(str(root), name) == datasets_root / directory
    dataset = public_datasets.read_dataset(datasets_root / directory)
    assert dataset.name == (directory if "cuhk03" in name else directory.rpartition("/")[2])
    for crops in dataset.splits().values():
        assert (crops.identities.tolist(), crops.cameras.tolist()) == (["7"], [camera])


def test_dataset_name_mismatch_is_allowed_only_at_the_root(datasets_root):
    with pytest.raises(InputError, match=r"No duke data.*data\.name: occluded_duke"):
        public_datasets.locate_dataset(str(datasets_root / "dukemtmcreid"), "duke")
    with pytest.raises(InputError, match="That is cuhk03_detected"):
        public_datasets.locate_dataset(str(datasets_root / "cuhk03-np/detected"), "cuhk03_labeled")
    with pytest.raises(InputError, match="several"):
        public_datasets.locate_dataset(str(datasets_root / "cuhk03-np"))
    assert (
        public_datasets.locate_dataset(str(datasets_root / "personx/PersonX"), "market").name
        == "PersonX"
    )
