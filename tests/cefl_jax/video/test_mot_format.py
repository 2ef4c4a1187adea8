import numpy as np
import pytest

from cefl_jax import InputError
from cefl_jax.video import mot_format
from reid_core.video import Footage, open_video_writer

CLEAN = "1,-1,10.5,20,30,80,0.9,-1,-1,-1\n1,-1,200,20,30,80,0.6,-1,-1,-1\n2,-1,12,20,30,80,0.8\n"
ROWS = [[1, -1, 10.5, 20, 30, 80, 0.9], [1, -1, 200, 20, 30, 80, 0.6], [2, -1, 12, 20, 30, 80, 0.8]]


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, classes=()):
        (tmp_path / "boxes.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return mot_format.read_mot_file(tmp_path / "boxes.txt", classes)

    return read_text


def format_rows(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def format_columns(header, keys):
    """Returns `ROWS` under a header, with the columns that the space-separated `keys` select."""
    rows = []
    for f, t, x, y, w, h, s in ROWS:
        fields = {"f": f, "t": t, "x": x, "y": y, "w": w, "h": h, "s": s, "zero": 0}
        fields |= {"cx": x + w / 2, "cy": y + h / 2, "x2": x + w, "y2": y + h}
        rows.append([fields[key] for key in keys.split()])
    return f"{header}\n{format_rows(rows)}"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", " "),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", ",,\n") + ",,,\n",
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf\n" + CLEAN,
        "# from my detector\n" + CLEAN + CLEAN,
        format_rows([ROWS[2], *ROWS[:2]]),
        format_rows([[frame - 1, *rest] for frame, *rest in ROWS]),
        format_rows([[frame, 0, *rest] for frame, _, *rest in ROWS]),
        format_rows([[row[0], count, *row[2:]] for count, row in enumerate(ROWS)]),
        format_columns("frame,id,x_center,y_center,width,height,conf", "f t cx cy w h s"),
        format_columns("# frame,id,xc,yc,w,h,score", "f t cx cy w h s"),
        format_columns("frame,id,x,y,w,h,class,conf", "f t x y w h zero s"),
        format_columns("frame,id,x1,y1,x2,y2,confidence", "f t x y x2 y2 s"),
        format_columns("frame,x0,y0,x1,y1,score", "f x y x2 y2 s"),
        format_columns(",Score,Frame No.,ymin,xmin,ymax,xmax,Track ID", "zero s f y x y2 x2 t"),
        format_columns("frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y", "f t x y w h s t t"),
        format_columns("frame,id,xc,yc,w,h,conf", "f t cx cy w h s").replace(",", ";") * 2,
        "Detections of gate\n" + format_columns("frame,x,y,w,h,conf", "f x y w h s"),
        "sep=,\n" + CLEAN,
        CLEAN.replace("10.5", '"10,5"'),
        CLEAN + "2,-1,640,20,0,80,0.8\n",
    ],
)
def test_format_variants_give_equal_rows(read_text, text):
    assert read_text(text).tolist() == ROWS


@pytest.mark.parametrize(
    "text, cause",
    [
        (CLEAN + "3,-1,1,2,3\n", "line 4: there are 5 columns"),
        (CLEAN + "3,-1,1,2,3,tall\n", "line 4: .*'tall'"),
        (CLEAN + "3,-1,1,2,3,nan\n", "line 4: .*NaN"),
        (CLEAN + "3,-1,1,2,-3,4\n", "line 4: .*negative"),
        (CLEAN + "0.04,-1,1,2,3,4\n", "line 4: frame and track must be integers"),
        ("frame,id,x1,y1,x2,y2\n" + CLEAN, "line 3: .*negative"),
        ("frame,id,x,y,a,b\n" + CLEAN, "line 1: the header has no width"),
        ("frame,x,y,w,h\n1,5,,9,9\n", "line 2: column 3 is empty"),
        ("1,-1,9,9,9,9,0,0.9\n", "column 7 looks like a class"),
        ("1,1,0,0,9,9\n1,2,50,0,9,9\n2,2,0,0,9,9\n2,2,50,0,9,9\n", "line 4: track 2 .* twice"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_error_names_invalid_line(read_text, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text)


@pytest.mark.parametrize("confidences", [(90, 60, 80), (2.1, -0.4, 1.5)])
def test_normalised_confidences_keep_their_order(read_text, confidences):
    actual = read_text(
        format_rows([[*row[:6], x] for row, x in zip(ROWS, confidences, strict=True)])
    )[:, 6]
    assert 0 < actual[1] < actual[2] < actual[0] <= 1


def test_distinguishes_track_ids_from_box_indices(read_text):
    def make_rows(is_swapped):
        lefts = [(10, 200)[:: -1 if is_swapped and frame % 2 else 1] for frame in range(4)]
        return [[f + 1, n, x, 0, 30, 80] for f, xs in enumerate(lefts) for n, x in enumerate(xs)]

    assert read_text(format_rows(make_rows(False)))[:, 1].tolist() == [0, 1] * 4
    assert set(read_text(format_rows(make_rows(True)))[:, 1]) == {-1}
    assert read_text("").shape == (0, 7)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda x: x / [1, 1, 640, 480, 640, 480, 1], "in pixels"),
        (lambda x: np.c_[x[:, :4], x[:, 2:4] + x[:, 4:6], x[:, 6]], "two corners"),
        (lambda x: x * [1, 1, 3, 3, 3, 3, 1], "outside"),
        (lambda x: x * [9, 1, 1, 1, 1, 1, 1], "reaches frame 180"),
    ],
)
def test_rejects_boxes_of_other_footage(change, cause):
    rows = np.array([[frame, -1, 25 * frame, 100, 30, 80, 1] for frame in range(1, 21)], float)
    mot_format.check_matches_footage("boxes.txt", rows, (480, 640), 20)
    with pytest.raises(InputError, match=cause):
        mot_format.check_matches_footage("boxes.txt", change(rows), (480, 640), 20)


VEHICLES = [[1, -1, 300, 50, 200, 90, 0.95], [2, -1, 310, 50, 200, 90, 0.95]]


@pytest.mark.parametrize("header", ["", "frame,id,x,y,w,h,conf,class_id\n"])
def test_several_numeric_classes_require_selection(read_text, header):
    text = header + format_rows([[*x, 0] for x in ROWS] + [[*x, 2.0] for x in VEHICLES])
    with pytest.raises(InputError, match=r"0 \(3 rows\), 2 \(2 rows\)\. Pass --classes"):
        read_text(text)
    assert read_text(text, [0]).tolist() == ROWS
    assert len(read_text(text, ["0", "2"])) == 5
    with pytest.raises(InputError, match="no row of --classes 1"):
        read_text(text, ["1"])


def test_class_names_select_people(read_text):
    header = "frame,id,x,y,w,h,conf,class_id,class_name\n"
    vehicles = format_rows([[*x, 2, "car"] for x in VEHICLES])
    text = header + format_rows([[*x, 0, "Person"] for x in ROWS]) + vehicles
    assert read_text(text).tolist() == read_text(text, [0]).tolist() == ROWS
    with pytest.raises(InputError, match="Pass --classes"):
        read_text(header + vehicles)
    with pytest.raises(InputError, match="no class column"):
        read_text(CLEAN, [0])


def test_world_coordinates_and_ignored_ground_truth_are_not_classes(read_text):
    assert read_text(format_rows([[*x, 10 * i, 35, 0] for i, x in enumerate(ROWS)])).shape == (3, 7)
    ground_truth = [[*x[:6], 1, 1, 0.5] for x in ROWS] + [[*x[:6], 0, 7, 1] for x in VEHICLES]
    assert read_text(format_rows(ground_truth))[:, :6].tolist() == [x[:6] for x in ROWS]


@pytest.mark.parametrize("size", [(480, 640), (432, 768)])
def test_seated_person_is_not_read_as_corners(rng, size):
    rows = np.array([[frame, 1, 130, 40, 380, 436, 1] for frame in range(1, 31)], float)
    rows[:, 2:6] += rng.normal(0, 3, (30, 4))
    mot_format.check_matches_footage("boxes.txt", rows, size, 30)


def write_walkers(path, pan=0, gain=1):
    """Three people cross a textured background for 150 frames. Returns their MOT rows."""
    background = np.random.default_rng(0).integers(90, 200, (30, 100, 3), np.uint8)
    background = background.repeat(8, 0).repeat(8, 1)
    rows = []
    with open_video_writer(path, (240, 320)) as write_frame:
        for index in range(150):
            pixels = background[:, pan * index : pan * index + 320].copy()
            for x, y in (2 * index, 10), (300 - 2 * index, 100), (index + 60, 180):
                pixels[y : y + 40, x : x + 16] = 20
                rows.append([index + 1, -1, x, y, 16, 40, 0.9])
            write_frame((gain * pixels).astype(np.uint8), index / 25)
    return np.array(rows)


@pytest.fixture(scope="module")
def walkers(tmp_path_factory):
    path = tmp_path_factory.mktemp("walkers") / "gate.mp4"
    rows = write_walkers(path)
    return Footage(path), rows


def read_rows_for(footage, rows, directory):
    mot_format.write_mot_file(directory / "boxes.txt", rows)
    return mot_format.read_detections(directory / "boxes.txt", footage)


def select_every_fifth_frame(rows):
    return rows[rows[:, 0] % 5 == 1]


@pytest.mark.parametrize(
    "transform",
    [
        lambda rows: rows * [1, 1, 0.5, 0.5, 0.5, 0.5, 1],
        lambda rows: np.c_[rows[:, :2], 300 - rows[:, 2], rows[:, 3:]],
        lambda rows: np.c_[(x := select_every_fifth_frame(rows))[:, 0] // 5 + 1, x[:, 1:]],
    ],
    ids=["half resolution", "other video", "renumbered frames"],
)
def test_rejects_boxes_that_move_over_static_pixels(walkers, transform, tmp_path):
    footage, rows = walkers
    with pytest.raises(InputError, match="does not match the footage of gate"):
        read_rows_for(footage, transform(rows), tmp_path)


def test_accepts_sparse_frames_false_positives_camera_motion_and_low_light(walkers, rng, tmp_path):
    footage, rows = walkers
    poster = [[frame, -1, 280, 55, 16, 40, 0.95] for frame in rng.choice(150, 30, False) + 1]
    with_poster = np.array(sorted([*rows.tolist(), *poster], key=lambda row: row[0]))
    for expected in rows, select_every_fifth_frame(rows), with_poster:
        np.testing.assert_allclose(read_rows_for(footage, expected, tmp_path), expected)
    for options in {"pan": 3}, {"gain": 0.04}:
        rows = write_walkers(tmp_path / "a.mp4", **options)
        np.testing.assert_allclose(read_rows_for(Footage(tmp_path / "a.mp4"), rows, tmp_path), rows)


def test_header_frame_count_is_not_a_limit(walkers, tmp_path):
    footage = Footage(walkers[0].path)
    footage.expected_frames = 5
    np.testing.assert_allclose(read_rows_for(footage, walkers[1], tmp_path), walkers[1])
