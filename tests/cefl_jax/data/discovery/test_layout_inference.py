"""Layout inference, on synthetic crops in the directory layouts that users have."""

import re
import shlex

import pytest

from cefl_jax import InputError
from cefl_jax.data import synthetic
from cefl_jax.data.discovery import appearance_heuristics
from cefl_jax.data.discovery.crop_sources import find_crops

CAMERA_NAMES = {"1": "north", "2": "south", "3": "NA"}


@pytest.fixture(scope="module")
def people():
    return synthetic.generate(people=12, cameras=3, views=4, seed=1).train


@pytest.fixture
def write_layout(people, tmp_path):
    """Writes the crops to paths from a template, and returns each path's true labels."""

    def write_crops(template, should_include=lambda camera, person: True):
        labels_by_path = {}
        for index, (path, camera) in enumerate(zip(people.paths, people.cameras, strict=True)):
            person = int(people.identities[index])
            values = {"n": index, "c": int(camera), "gate": CAMERA_NAMES[camera], "person": person}
            values |= {"day": ["mon", "tue"][person % 2], "word": ["alfa", "bravo"][person % 2]}
            if should_include(int(camera), person):
                target = tmp_path / f"{template.format(**values, half=person % 2 + 1)}.jpg"
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(people.read(path))
                labels_by_path[str(target)] = values
        return labels_by_path

    return write_crops


def assert_cameras(crops, labels_by_path, name):
    assert crops.cameras.tolist() == [name.format(**labels_by_path[path]) for path in crops.paths]


@pytest.mark.parametrize(
    ("template", "camera", "tracks"),
    [
        ("{gate}/{n}", "{gate}", 0),
        ("{c}/{n}", "{c}", 0),
        ("10.0.0.{c}/{n}", "10.0.0.{c}", 0),
        ("{gate}/{day}/{n}", "{gate}", 0),
        ("{gate}/{word}/{n}", "{gate}", 0),
        ("{gate}/clip{c}{half}/{n}", "{gate}", 0),
        ("{gate}/2024/03/0{half}/{n}", "{gate}", 0),
        ("{gate}/{person}/{n}", "{gate}", 36),
        ("{gate}/crops/person/{person}/{n}", "{gate}", 36),
        ("{day}/{gate}/{n}", "{gate}", 0),
        ("2024-03-0{half}/{gate}/{person}/{n}", "{gate}", 36),
        ("Week {half}/{gate}/{n}", "{gate}", 0),
        ("{word}/cam{c}/{n}", "{c}", 0),
        ("{day}/{n}", "", 0),
        ("person/{c}{person}/{n}", "", 36),
        ("person_{person}/{n}", "", 12),
        ("{c}{person}/cam{c}_{n}", "{c}", 36),
        ("{person:04}/{person:04}_{n:03}_{c:02}_0303morning_0006_2", "{c}", 0),
        ("{gate}/{person:04}_c{c}_{n}", "{gate}", 0),
        ("{gate}/{n:06}_c0", "{gate}", 0),
    ],
)
def test_unambiguous_layout_is_inferred(write_layout, tmp_path, template, camera, tracks):
    labels_by_path = write_layout(template)
    for sources in tmp_path, sorted(tmp_path.iterdir()):
        crops = find_crops(sources)
        assert_cameras(crops, labels_by_path, camera)
        assert crops.track_count() == tracks


@pytest.mark.parametrize(
    "should_include",
    [
        lambda camera, person: person <= 3,
        lambda camera, person: person % 3 == camera - 1,
        lambda camera, person: camera > 1 or person == 1,
    ],
)
def test_cameras_with_few_identities_are_inferred(write_layout, tmp_path, should_include):
    labels_by_path = write_layout("{gate}/{n}", should_include)
    assert_cameras(find_crops(tmp_path), labels_by_path, "{gate}")


def test_borderline_distance_ratio_is_rejected(write_layout, tmp_path, monkeypatch):
    monkeypatch.setattr(
        appearance_heuristics, "_compute_distance_ratios", lambda descriptors, labels: [0.9]
    )
    write_layout("people/{person}/{n}", lambda camera, person: person <= 6)
    for embed in None, len:
        with pytest.raises(InputError, match="If each is one person"):
            find_crops(tmp_path / "people", embed=embed)
    labels_by_path = write_layout("gates/{gate}/cam1_{n}")
    assert_cameras(find_crops(tmp_path / "gates"), labels_by_path, "{gate}")


@pytest.mark.parametrize(
    ("template", "max_identity", "advice", "camera"),
    [
        ("{word}/{gate}/{n}", 12, "For NA, north, south, pass", "{gate}"),
        ("{word}/{word}-{gate}/{n}", 12, "and 3 more, pass", "{word}-{gate}"),
        ("{person}/{gate}/{n}", 12, "If each is one person, pass", "{gate}"),
        ("{person}/{n}", 3, "If each is one person, pass", ""),
    ],
)
def test_ambiguous_layout_error_suggests_a_valid_pattern(
    write_layout, tmp_path, template, max_identity, advice, camera
):
    labels_by_path = write_layout(template, lambda camera, person: person <= max_identity)
    with pytest.raises(InputError) as error:
        find_crops(tmp_path)
    (pattern,) = shlex.split(re.search(f"{advice} --pattern ('.*')", str(error.value))[1])
    assert_cameras(find_crops(tmp_path, pattern), labels_by_path, camera)
    assert set(find_crops(tmp_path, "*").cameras) == {""}


@pytest.mark.parametrize(
    ("above", "person_class", "other_class"),
    [("", "person", "tie"), ("{gate}/", "Pedestrian", "car")],
)
def test_detector_class_directories_are_rejected(
    write_layout, tmp_path, above, person_class, other_class
):
    write_layout(f"{above}{person_class}/{{n}}", lambda camera, person: person > 2)
    write_layout(f"{above}{other_class}/{{n}}", lambda camera, person: person <= 2)
    with pytest.raises(InputError, match=f"Pass only the person class: .*{person_class}"):
        find_crops(tmp_path)


def test_symlinks_do_not_rename_or_duplicate_cameras(write_layout, tmp_path):
    labels_by_path = write_layout("{gate}/{n}")
    (tmp_path / "latest").symlink_to("south")
    (tmp_path / "north/last.jpg").symlink_to("0.jpg")
    for sources in tmp_path, sorted(tmp_path.iterdir()):
        assert sorted(find_crops(sources).paths) == sorted(labels_by_path)


def test_cameras_on_several_disks_are_named_after_the_sources(write_layout, tmp_path):
    labels_by_path = write_layout("disk{c}/{gate}/{n}")
    assert_cameras(find_crops(tmp_path.glob("*/*")), labels_by_path, "{gate}")


def test_single_directory_with_a_known_name_is_a_camera(write_layout, tmp_path):
    write_layout("{gate}/{word}/{n}")
    assert set(find_crops(tmp_path / "north", known_cameras=["North"]).cameras) == {"North"}


def test_camera_spellings_are_unified_across_sources(write_layout, tmp_path):
    write_layout("a/cam0{c}/{n}")
    (tmp_path / "b.csv").write_text("path,camera\nx.jpg,1\ny.jpg,C2\n")
    crops = find_crops([tmp_path / "a", tmp_path / "b.csv"])
    assert crops.camera_names() == ("cam01", "cam02", "cam03")


@pytest.mark.parametrize("name", ["{n:04}_c{camera}s1_0.jpg", "c{camera}_{n}.jpg"])
def test_many_cameras_with_few_images_each(tmp_path, name):
    for index in range(80):
        (tmp_path / name.format(n=index, camera=index % 20)).touch()
    assert len(find_crops(tmp_path).camera_names()) == 20


@pytest.mark.parametrize("blank", ["", " ", ["a.jpg", ""]])
def test_blank_path_is_rejected(blank):
    with pytest.raises(InputError, match="empty"):
        find_crops(blank)
