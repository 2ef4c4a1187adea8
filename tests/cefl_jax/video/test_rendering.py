import numpy as np

from cefl_jax.video.outputs.rendering import get_label_colour, render_tracks
from reid_core.video import Footage, open_video_writer


def test_draws_coloured_boxes_and_preserves_times(tmp_path):
    times = [0, 0.1, 0.2, 1.5]
    with open_video_writer(tmp_path / "in.mp4", (400, 480), 10) as write:
        for seconds in times:
            write(np.full((400, 480, 3), 60, np.uint8), seconds)
    rows = np.array(
        [
            [2, 1, 20, 40, 60, 100, 1],
            [2, 2, 200, 40, 60, 100, 1],
            [2, 9, 300, 40, 60, 100, 1],
            [4, 3, -30, -20, 60, 100, 1],
        ],
        float,
    )
    labels = {1: "1", 2: "Zoë\n<b>", 3: "1"}
    render_tracks(Footage(tmp_path / "in.mp4"), rows, labels, tmp_path / "out.mp4")
    frames = list(Footage(tmp_path / "out.mp4").frames())
    np.testing.assert_allclose([frame.seconds for frame in frames], times, atol=1e-3)
    first, second, _, last = (frame.rgb().astype(int) for frame in frames)
    assert np.abs(first - 60).max() < 8 and np.abs(second[:, 290:] - 60).max() < 8
    np.testing.assert_allclose(
        second[90, [20, 200]], [get_label_colour("1"), get_label_colour(labels[2])], atol=45
    )
    np.testing.assert_allclose(
        np.median(last[:14, :14], axis=(0, 1)), get_label_colour("1"), atol=45
    )
    assert last[:14, :14].sum(-1).min() < 250  # The label is moved into the frame.


def test_empty_rows_leave_frames_unchanged(tmp_path):
    with open_video_writer(tmp_path / "in.mp4", (32, 32)) as write:
        write(np.zeros((32, 32, 3), np.uint8), 0)
    render_tracks(Footage(tmp_path / "in.mp4"), np.empty((0, 7)), {}, tmp_path / "out.mp4")
    assert [frame.rgb().max() for frame in Footage(tmp_path / "out.mp4").frames()] == [0]


def test_preserves_times_across_long_pause(tmp_path):
    for name in "20240131_080000.mp4", "20240131_190000.mp4":
        with open_video_writer(tmp_path / name, (32, 32), 10) as write:
            for index in range(3):
                write(np.zeros((32, 32, 3), np.uint8), index / 10)
    render_tracks(Footage(tmp_path), np.empty((0, 7)), {}, tmp_path / "out.mp4")
    times = [frame.seconds for frame in Footage(tmp_path / "out.mp4").frames()]
    expected = [0, 0.1, 0.2, 39600, 39600.1, 39600.2]
    np.testing.assert_allclose(times[:3] + times[-3:], expected, atol=1e-3)
