import cv2
import numpy as np
import pytest

import topo_gait
from cefl_jax.video.outputs.gait_segments import find_gait_segments
from cefl_jax.video.outputs.silhouettes import escape_file_name, write_walks
from reid_core.errors import InputError
from reid_core.video import Footage, open_video_writer
from topo_gait.data.layout import find_enrolment_records

SIZE = 150, 480
FPS = 25


def write_walk_video(path, people, pan=0.0):
    """Returns footage, rows and masks of people who cross in turn as the brightness drops."""
    rng = np.random.default_rng(0)
    bodies = []
    rows = []
    scene = cv2.resize(rng.uniform(110, 220, (15, 70, 3)), (700, 150), interpolation=0)
    for track, person in enumerate(people, 1):
        for body in topo_gait.generate_walk(person, height=90, strides=3):
            bodies.append(np.pad(body, [(10, SIZE[0]), (10, SIZE[1])])[: SIZE[0], : SIZE[1]])
            if body.any():
                rows.append([len(bodies), track, *cv2.boundingRect(bodies[-1]), 1])
    with open_video_writer(path, SIZE, FPS) as write:
        for index, body in enumerate(bodies):
            alpha = body[..., None] / np.float32(255)
            left = round(pan * index)
            pixels = alpha * (90, 20, 10) + (1 - alpha) * scene[:, left : left + SIZE[1]]
            write((pixels * (1 - index / len(bodies) / 3)).astype(np.uint8), index / FPS)
    return Footage(path), np.array(rows, float), np.array(bodies) > 127


def crop_around_centroid(masks):
    """Crops one fixed region of all frames, around the walk's centroid."""
    _, y, x = np.mean(masks.nonzero(), axis=1).round().astype(int)
    return np.pad(masks, [(0, 0), (60, 60), (200, 200)])[:, y : y + 120, x : x + 400]


def test_writes_accurate_masks_and_replaces_only_own_walks(tmp_path):
    footage, rows, bodies = write_walk_video(tmp_path / "gate.mp4", [0, 1])
    directory = tmp_path / "walks"
    assert write_walks(footage, rows, {1: "Zoë", 2: "../7"}, directory) == 2
    records = {
        record.person: record.source.container for record in find_enrolment_records(directory)
    }
    assert set(records) == {"Zoë", "%2E.%2F7"}
    for path in records.values():
        masks = topo_gait.read_walk(path) > 127
        first = int(path.stem.split("frame")[1])
        actual = crop_around_centroid(masks)
        expected = crop_around_centroid(bodies[first - 1 :][: len(masks)])
        assert actual[expected].mean() > 0.9
        assert expected[actual].mean() > 0.7  # Compression dilates the mask.
        assert path.stat().st_mode & 0o077 == path.parent.stat().st_mode & 0o077 == 0

    other_camera = records["Zoë"].with_name("gate_2_track1_frame1.zip")
    other_camera.touch()
    users_walk = records["Zoë"].with_name("gate_track9_frame1.zip")
    users_walk.write_bytes(b"from another day")
    assert write_walks(footage, rows, {1: "Ana"}, directory) == 1
    assert users_walk.read_bytes() == b"from another day"
    users_walk.unlink()
    assert {path.parent.name for path in directory.glob("*/gate_track*")} == {"Ana"}
    assert other_camera.exists() and len(list(directory.glob("*/"))) == 2

    (walk_path,) = directory.glob("Ana/*.zip")
    walk_path.write_bytes(b"from another day")
    with pytest.raises(InputError, match="did not create it"):
        write_walks(footage, rows, {1: "Ana"}, directory)
    assert walk_path.read_bytes() == b"from another day"


def test_moving_camera_gives_no_walks(tmp_path, capsys):
    footage, rows, _ = write_walk_video(tmp_path / "gate.mp4", [0], pan=0.2)
    assert write_walks(footage, rows, {1: "1"}, tmp_path / "walks") == 0
    assert "the camera moves" in capsys.readouterr().err
    assert write_walks(footage, rows[:0], {}, tmp_path / "walks") == 0


def make_track(xs, ys=100, heights=100, track=1):
    xs, ys, heights = np.broadcast_arrays(xs, ys, heights)
    return np.c_[np.arange(len(xs)) + 1, [track] * len(xs), xs, ys, 0.4 * heights, heights]


def find_segment_ranges(*tracks):
    rows = np.concatenate(tracks)
    rows = rows[rows[:, 0].argsort(kind="stable")]
    return [x[[0, -1], 0] for x in find_gait_segments(rows, (600, 1200), 10) if x[0, 1] == 1]


POSITIONS = 50 + 8.0 * np.arange(40)


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        ([make_track(POSITIONS)], [(1, 40)]),
        ([make_track(np.r_[POSITIONS, POSITIONS[::-1]])], [(1, 40), (41, 80)]),
        (
            [make_track(np.r_[POSITIONS, [370] * 40], np.r_[[50] * 40, POSITIONS])],
            [(1, 40), (41, 80)],
        ),
        ([make_track(np.r_[[50] * 40, POSITIONS])], [(41, 80)]),
        ([make_track(50 + 8.0 * np.arange(100))], [(1, 50), (51, 100)]),
        ([make_track(POSITIONS - 130)], [(12, 40)]),
        ([make_track(POSITIONS), make_track([330] * 40, track=2)], [(1, 31)]),
        ([make_track([500] * 40, heights=1200 / np.linspace(9, 6, 40))], [(1, 40)]),
        ([make_track(500 + np.random.default_rng(0).normal(0, 2, 60))], []),
        ([make_track(POSITIONS, heights=20)], []),
    ],
    ids=[
        "straight",
        "back",
        "corner",
        "waits",
        "long",
        "enters",
        "hidden",
        "approaches",
        "stands",
        "small",
    ],
)
def test_finds_straight_unoccluded_segments(tracks, expected):
    actual = find_segment_ranges(*tracks)
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual, expected, atol=3)


def test_escaped_labels_are_unique_and_safe():
    labels = ["a/b", "a%2Fb", ".", "..", "a.", "a", "__MACOSX", "a\\b"]
    names = set(map(escape_file_name, labels))
    assert len(names) == len(labels)
    assert not any(set(name) & set("/\\") or name[0] in "._" for name in names)
