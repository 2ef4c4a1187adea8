import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from reid_core.errors import InputError
from reid_core.video import Footage, open_footage, open_video_writer

HEIGHT = 64
WIDTH = 96
ENCODER_OPTIONS = {"libx265": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"}}


def draw_scene(index):
    """Has no rotation or mirror symmetry. The bar's position encodes the frame index."""
    pixels = np.full((HEIGHT, WIDTH, 3), (40, 110, 180), np.uint8)
    pixels[:16, :32] = 220, 50, 40
    pixels[32:, 2 * index : 2 * index + 16] = 235
    return pixels


def write_video(
    path,
    frames=12,
    codec="libx264",
    pixel_format="yuv420p",
    times_ms=None,
    configure=None,
    tags=None,
    **open_options,
):
    frames = [draw_scene(i) for i in range(frames)] if isinstance(frames, int) else frames
    with av.open(path, "w", **open_options) as container:
        stream = container.add_stream(codec, 10, ENCODER_OPTIONS.get(codec, {}))
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = pixel_format
        context.thread_count = 1
        if times_ms is not None:
            context.time_base = Fraction(1, 1000)
        container.metadata.update(tags or {})
        if configure:
            configure(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = index if times_ms is None else times_ms[index]
            frame.time_base = Fraction(1, 10 if times_ms is None else 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_images(directory, count=12):
    directory.mkdir(parents=True)
    for index in range(count):
        Image.fromarray(draw_scene(index)).save(directory / f"{index + 1}.png")
    return directory


def assert_pixels_close(frame, expected, tolerance=6):
    assert frame.rgb().shape == expected.shape
    assert np.abs(frame.rgb().astype(int) - expected).mean() < tolerance


def assert_decodes_scene(footage, count=12, fps=10):
    frames = list(footage.frames())
    assert [frame.number for frame in frames] == list(range(1, count + 1))
    np.testing.assert_allclose([x.seconds for x in frames], np.arange(count) / fps, atol=2e-3)
    for index, frame in enumerate(frames):
        assert_pixels_close(frame, draw_scene(index))
        assert abs((frame.grey()[48] > 180).argmax() - 2 * index) <= 1
    assert not footage.problems


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mov", "libx265", "yuv420p10le"),
        ("mkv", "libsvtav1", "yuv420p"),
        ("mkv", "libx264", "yuv444p10le"),
        ("avi", "libx264", "yuv420p"),
        ("avi", "mpeg4", "yuv420p"),
        ("avi", "mjpeg", "yuvj420p"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("ts", "libx264", "yuv420p"),
    ],
)
def test_decodes_containers_and_codecs(tmp_path, suffix, codec, pixel_format):
    # Under root, the AV1 encoder gives its thread real-time priority, which later tests would
    # inherit, and starve the machine with.
    with ThreadPoolExecutor(1) as thread:
        path = thread.submit(
            write_video, tmp_path / f"café: 100%d.{suffix}", 12, codec, pixel_format
        ).result()
    footage = Footage(path)
    assert footage.name == "café: 100%d" and abs(footage.expected_frames - 12) <= 2
    assert_decodes_scene(footage)


def test_decodes_hdr(tmp_path):
    def tag_hdr(stream):
        stream.codec_context.color_trc = 18  # HLG.
        stream.codec_context.color_primaries = 9  # BT.2020.

    assert_decodes_scene(
        Footage(write_video(tmp_path / "a.mov", 12, "libx265", "yuv420p10le", None, tag_hdr))
    )


def test_downscales_and_converts_to_grey(tmp_path):
    frame = next(Footage(write_video(tmp_path / "a.mp4")).frames())
    expected = cv2.resize(draw_scene(0), (48, 32), interpolation=cv2.INTER_AREA)
    assert np.abs(frame.rgb(48).astype(int) - expected).mean() < 4
    assert np.abs(frame.grey(48) - expected @ [0.299, 0.587, 0.114]).mean() < 2
    assert frame.grey(1000).shape == (HEIGHT, WIDTH)


@pytest.mark.parametrize(("turns", "mirrored"), list(itertools.product(range(4), [False, True])))
def test_applies_display_matrix(tmp_path, turns, mirrored):
    stored = np.rot90(draw_scene(0)[:, ::-1] if mirrored else draw_scene(0), -turns)
    path = write_video(
        tmp_path / "a.mp4",
        [stored],
        configure=lambda x: x.set_display_rotation(90 * turns, mirrored),
    )
    assert_pixels_close(next(Footage(path).frames()), draw_scene(0))


def test_applies_pixel_aspect_ratio(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    footage = Footage(
        write_video(tmp_path / "a.mp4", [draw_scene(0)[:, ::2]], configure=set_pixel_aspect)
    )
    assert_pixels_close(next(footage.frames()), draw_scene(0))
    assert footage.stretch == (2, 1)


def test_deinterlaces_to_top_field(tmp_path):
    def enable_interlacing(stream):
        stream.codec_context.options = {"x264-params": "tff=1"}

    interlaced = draw_scene(0)
    interlaced[1::2] = draw_scene(20)[1::2]
    frame = next(
        Footage(
            write_video(tmp_path / "a.ts", [interlaced] * 3, configure=enable_interlacing)
        ).frames()
    )
    assert np.abs(frame.grey() - draw_scene(0) @ [0.299, 0.587, 0.114]).mean() < 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_uses_timestamps_unless_fps_is_given(tmp_path, suffix):
    times_ms = np.array([0, 40, 80, 300, 340, 5000, 5100])
    path = write_video(tmp_path / f"a.{suffix}", 7, times_ms=(times_ms + 700).tolist())
    np.testing.assert_allclose(
        [x.seconds for x in Footage(path).frames()], times_ms / 1000, atol=2e-3
    )
    assert_decodes_scene(Footage(path, fps=7), 7, fps=7)


def test_elementary_stream_requires_fps(tmp_path):
    with pytest.raises(InputError, match="pass --fps"):
        Footage(write_video(tmp_path / "a.h264"))
    assert_decodes_scene(Footage(tmp_path / "a.h264", fps=10))


def test_handles_resolution_change_and_clock_restart(tmp_path):
    doubled = [draw_scene(i).repeat(2, 0).repeat(2, 1) for i in range(8, 16)]
    parts = [write_video(tmp_path / "1.ts", 8), write_video(tmp_path / "2.ts", doubled)]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(Footage(tmp_path / "joined.ts").frames())
    np.testing.assert_allclose([x.seconds for x in frames], np.arange(16) / 10, atol=2e-3)
    assert_pixels_close(frames[15], draw_scene(15))


def test_letterboxes_changed_aspect_ratio(tmp_path):
    write_video(tmp_path / "1.mp4", 1)
    write_video(tmp_path / "2.mp4", [draw_scene(0)[:, :48]])
    _, narrow = Footage(tmp_path).frames()
    assert_pixels_close(narrow, np.pad(draw_scene(0)[:, :48], [(0, 0), (24, 24), (0, 0)]))
    assert narrow.grey(48).shape == (32, 48)


def test_concatenates_directory_of_videos(tmp_path):
    for name, start in ("part2.mp4", 0), ("Part9.MKV", 4), ("part10.ts", 8):
        write_video(tmp_path / name, [draw_scene(start + i) for i in range(4)])
    (tmp_path / "._part2.mp4").write_bytes(b"clutter")
    Image.fromarray(draw_scene(0)).save(tmp_path / "part2.jpg")
    assert_decodes_scene(Footage(tmp_path))
    (tmp_path / "part3.mp4").touch()
    footage = Footage(tmp_path)
    assert [x.number for x in footage.frames(11)] == [11, 12]
    assert len(footage.problems) == 1 and "part3.mp4" in footage.problems[0]


def test_reads_directory_of_frames(tmp_path):
    directory = write_images(tmp_path / "gate.2" / "img1")
    with pytest.raises(InputError, match="pass --fps"):
        Footage(directory)
    assert_decodes_scene(Footage(directory, fps=5), fps=5)
    (directory.parent / "seqinfo.ini").write_text("\ufeff[Sequence]\r\nframeRate=10\r\n", "utf-8")
    for footage in Footage(directory), Footage(directory.parent):
        assert footage.name == "gate.2"
        assert_decodes_scene(footage)


@pytest.mark.parametrize("first", [1, 5])
def test_corrupt_image_keeps_frame_numbering(tmp_path, first):
    (write_images(tmp_path / "gate") / "5.png").write_bytes(b"damaged")
    footage = Footage(tmp_path / "gate", fps=10)
    frames = {frame.number: frame.rgb() for frame in footage.frames(first)}
    np.testing.assert_array_equal([frames[5], frames[6]], [draw_scene(3), draw_scene(5)])
    assert len(footage.problems) == 1 and "5.png" in footage.problems[0]


def draw_noisy_scenes(count):
    rng = np.random.default_rng(0)
    return [
        draw_scene(i) // 2 + rng.integers(100, size=(HEIGHT, WIDTH, 1), dtype=np.uint8)
        for i in range(count)
    ]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_truncated_file_is_decoded_and_reported(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"a.{suffix}", draw_noisy_scenes(40), container_options=options)
    os.truncate(path, path.stat().st_size * 6 // 10)
    footage = Footage(path)
    assert 15 < len(list(footage.frames())) < 30
    assert ("corrupt" if suffix == "ts" else "truncated") in " ".join(footage.problems)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_decoding_continues_after_corruption(tmp_path, suffix):
    def set_keyframe_interval(stream):
        stream.codec_context.gop_size = 5

    frames = draw_noisy_scenes(40)
    path = write_video(tmp_path / f"a.{suffix}", frames, configure=set_keyframe_interval)
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 5000] = bytes(5000)
    path.write_bytes(content)
    footage = Footage(path)
    decoded = list(footage.frames())
    assert footage.problems and 25 < len(decoded) <= 40
    assert (np.diff([x.seconds for x in decoded]) > 0).all()
    assert_pixels_close(decoded[-1], frames[-1])
    assert [x.seconds for x in footage.frames(20)] == [x.seconds for x in decoded[19:]]


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4", "list.ffconcat"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.2,\nother.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ],
)
def test_rejects_playlists(tmp_path, name, text):
    write_video(tmp_path / "other.ts", 2)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not a video"):
        Footage(tmp_path / name)


def test_constructor_rejects_unusable_input(tmp_path):
    video = write_video(tmp_path / "a.mp4")
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:900])
    (tmp_path / "empty").mkdir()
    write_video(write_images(tmp_path / "mixed") / "a.mp4")
    for name, message in {
        "missing.mp4": "does not exist",
        "cut.mp4": "truncated before",
        "empty": "has no videos",
        "mixed": "both frames and videos",
        "mixed/1.png": "is a single image",
    }.items():
        with pytest.raises(InputError, match=message):
            Footage(tmp_path / name)
    for fps in 0, -1, np.nan, np.inf:
        with pytest.raises(InputError, match="above 0"):
            Footage(video, fps)


def test_identity_depends_on_files_and_fps(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    before = Footage(path).identity()
    assert before == Footage(path).identity() != Footage(path, 7).identity()
    assert before != Footage(write_video(path, 13)).identity()


@pytest.mark.parametrize("codecs", [av.codecs_available, {"mpeg4"}], ids=["h264", "mpeg4"])
def test_writer_is_atomic_private_and_preserves_times(tmp_path, monkeypatch, codecs):
    monkeypatch.setattr(av, "codecs_available", codecs)
    path = tmp_path / "out.mp4"
    times = [0, 0.1, 0.15, 2, 2.1]
    with open_video_writer(path, (HEIGHT - 1, WIDTH - 1), 10) as write:
        for index, seconds in enumerate(times):
            write(draw_scene(index)[:-1, :-1], seconds)
        assert not path.exists()
    footage = Footage(path)
    frames = list(footage.frames())
    np.testing.assert_allclose([x.seconds for x in frames], times, atol=1e-4)
    assert_pixels_close(frames[4], draw_scene(4))
    assert path.stat().st_mode & 0o077 == 0 and not footage.problems
    assert (
        np.abs(cv2.VideoCapture(str(path)).read()[1][..., ::-1] - draw_scene(0).astype(int)).mean()
        < 6
    )


def read_times(footage):
    return [frame.seconds for frame in footage.frames()]


@pytest.mark.parametrize(
    ("times_ms", "expected_ms"),
    [
        ([200 * (i // 5) + i % 5 for i in range(20)], range(0, 800, 40)),
        ([0, 40, 197, 198, 199, 200, 240], range(0, 280, 40)),
        ([0, 40, 80, 9000, 9001, 9002, 9042], [0, 40, 80, 8922, 8962, 9002, 9042]),
        (range(0, 400, 4), range(0, 400, 4)),
    ],
    ids=["periodic", "network stall", "after a pause", "high speed"],
)
def test_spreads_bursts_of_timestamps(tmp_path, times_ms, expected_ms):
    path = write_video(tmp_path / "a.mkv", len(times_ms), times_ms=times_ms)
    np.testing.assert_allclose(read_times(Footage(path)), np.divide(expected_ms, 1000), atol=1e-3)


def test_counts_frames_of_fragmented_mp4(tmp_path):
    path = write_video(
        tmp_path / "a.mp4",
        30,
        configure=lambda stream: setattr(stream.codec_context, "gop_size", 5),
        container_options={"movflags": "frag_keyframe"},
    )
    footage = Footage(path)
    assert footage.expected_frames == 30
    assert_decodes_scene(footage, 30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mpegts_start_pid": "300"},
        {"mpegts_start_pid": "300", "mpegts_pmt_start_pid": "400", "mpegts_service_id": "7"},
    ],
    ids=["clock", "PID", "program"],
)
def test_reads_transport_stream_across_restart(tmp_path, options):
    first = write_video(tmp_path / "1.ts", 12)
    frames = [draw_scene(index) for index in range(12, 24)]
    second = write_video(tmp_path / "2.ts", frames, container_options=options)
    third = write_video(tmp_path / "3.ts", [draw_scene(index) for index in range(24, 36)])
    for parts in [first, second], [first, second, third]:
        (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
        footage = Footage(tmp_path / "joined.ts")
        assert footage.count_frames() == 12 * len(parts)
        assert_decodes_scene(footage, 12 * len(parts))


@pytest.mark.parametrize(
    "part", [b"%b", b"--x\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n"], ids=["raw", "multipart"]
)
def test_decodes_jfif_stream(tmp_path, part):
    with (tmp_path / "a.mjpg").open("wb") as file:
        for index in range(12):
            jpeg = io.BytesIO()
            Image.fromarray(draw_scene(index)).save(jpeg, "JPEG", quality=100, subsampling=0)
            file.write(part % jpeg.getvalue())
    footage = Footage(tmp_path / "a.mjpg", fps=10)
    assert footage.expected_frames == 12
    assert_decodes_scene(footage)


@pytest.mark.parametrize(
    ("name", "muxer", "codec", "pixel_format", "fps"),
    [
        ("a.mjpg", "mpjpeg", "mjpeg", "yuvj420p", 25),
        ("a.mpg", "mpeg2video", "mpeg2video", "yuv420p", None),
        ("a.dv", "dv", "dvvideo", "yuv420p", None),
    ],
)
def test_legacy_formats_have_exact_length(tmp_path, name, muxer, codec, pixel_format, fps):
    with av.open(tmp_path / name, "w", format=muxer) as container:
        stream = container.add_stream(codec, 25, width=720, height=576, pix_fmt=pixel_format)
        for index in range(6):
            frame = av.VideoFrame.from_ndarray(draw_scene(index), "rgb24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    footage = Footage(tmp_path / name, fps)
    np.testing.assert_allclose(read_times(footage), np.arange(6) / 25, atol=1e-6)
    assert footage.expected_frames == 6 and not footage.problems


@pytest.mark.parametrize(
    ("width", "height", "yuv"), [(1280, 720, (130, 80, 55)), (640, 480, (115, 84, 61))]
)
def test_untagged_colour_matrix_depends_on_resolution(tmp_path, width, height, yuv):
    planes = np.repeat(np.uint8(yuv), width * height).tobytes()
    (tmp_path / "a.y4m").write_bytes(
        b"YUV4MPEG2 W%d H%d F25:1 C444\nFRAME\n" % (width, height) + planes
    )
    red_weight, blue_weight = (0.2126, 0.0722) if height >= 720 else (0.299, 0.114)
    luma = (yuv[0] - 16) / 219
    blue = luma + 2 * (1 - blue_weight) * (yuv[1] - 128) / 224
    red = luma + 2 * (1 - red_weight) * (yuv[2] - 128) / 224
    green = (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    actual = next(Footage(tmp_path / "a.y4m").frames()).rgb()[9, 9]
    np.testing.assert_allclose(actual, 255 * np.array([red, green, blue]), atol=2)


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (14, "ICtCp")])
def test_error_names_unsupported_colour_matrix(tmp_path, matrix, name):
    path = write_video(
        tmp_path / "a.mkv", 1, configure=lambda x: setattr(x.codec_context, "colorspace", matrix)
    )
    with pytest.raises(InputError, match=rf"a\.mkv uses the colour matrix {name}"):
        Footage(path)


def write_clips(directory, names, step=4):
    """Writes four frames per file. With the default `step`, the scene is continuous."""
    for position, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / name, [draw_scene(step * position + i) for i in range(4)])
    return directory


PAUSED_TIMES = [0, 0.1, 0.2, 0.3, 60, 60.1, 60.2, 60.3]


@pytest.mark.parametrize(
    "names",
    [
        ("gate_20240131_235930.mp4", "gate_20240201_000030.mp4"),
        ("2024-01-31 at 12.00.00.mp4", "2024-01-31 at 12.01.00.mp4"),
        ("2024-01-31/11/gate/59.10.mp4", "2024-01-31/12/gate/00.10.mp4"),
        ("2024/01/31/12/04.mp4", "2024/01/31/12/05.mp4"),
        ("20240131/12.00.00-12.00.01.mp4", "20240131/12.01.00-12.01.01.mp4"),
        ("1706702700.mp4", "1706702760.mp4"),
    ],
)
def test_pauses_come_from_paths(tmp_path, names):
    for fps in None, 10:
        footage = Footage(write_clips(tmp_path, names), fps)
        np.testing.assert_allclose(read_times(footage), PAUSED_TIMES, atol=1e-3)
        assert footage.start_time is None and not footage.problems


def test_pauses_come_from_tags_or_continuous_timestamps(tmp_path):
    for name in "tags", "timestamps":
        (tmp_path / name).mkdir()
    for minute in 0, 1:
        tags = {"creation_time": f"2024-01-31T12:0{minute}:00Z"}
        write_video(tmp_path / f"tags/{minute}.mp4", 4, tags=tags)
        times_ms = [5000 + 60_000 * minute + 100 * index for index in range(4)]
        write_video(tmp_path / f"timestamps/{minute}.ts", 4, times_ms=times_ms)
    tagged, timestamped = open_footage(tmp_path)
    np.testing.assert_allclose(read_times(tagged), PAUSED_TIMES, atol=1e-3)
    np.testing.assert_allclose(read_times(timestamped), PAUSED_TIMES, atol=1e-3)
    assert tagged.start_time == datetime(2024, 1, 31, 12, tzinfo=UTC)
    assert timestamped.start_time is None


def test_unstated_pause_is_assumed_and_reported_at_scene_cut(tmp_path):
    footage = Footage(write_clips(tmp_path, ["1.mp4", "2.mp4"], step=30))
    np.testing.assert_allclose(read_times(footage)[3:5], [0.3, 10.4], atol=1e-3)
    assert len(footage.problems) == 1 and "10 s is assumed" in footage.problems[0]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"com.apple.quicktime.creationdate": "2024-01-31T13:00:00+0100"}, "2024-01-31T12:00Z"),
        ({"com.apple.quicktime.creationdate": "2024-01-31T13:00:00"}, None),
        ({"creation_time": "2000-01-01T00:00:09Z"}, None),
        ({"creation_time": "2024-01-31T12:00:00Z", "com.android.version": "14"}, None),
    ],
    ids=["offset", "no time zone", "unset clock", "end time"],
)
def test_start_time_needs_unambiguous_tag(tmp_path, tags, expected):
    options = {"movflags": "use_metadata_tags"}
    path = write_video(tmp_path / "a.mp4", 1, tags=tags, container_options=options)
    assert Footage(path).start_time == (expected and datetime.fromisoformat(expected))


def test_splits_date_hour_camera_tree(tmp_path):
    names = [f"2024-01-31/{hour}/{name}/00.00.mp4" for name in ("hall", "7") for hour in (11, 12)]
    write_clips(tmp_path, names)
    for root in tmp_path, tmp_path / "2024-01-31":
        footages = open_footage(root)
        assert [footage.name for footage in footages] == ["hall", "7"]
        assert [read_times(footage)[4] for footage in footages] == [3600, 3600]
    with pytest.raises(InputError, match=r"several cameras \(hall, 7\)"):
        Footage(tmp_path)


def test_reads_nested_videos_but_not_rendered_ones(tmp_path):
    directory = write_clips(
        tmp_path / "gate", ["1.mp4", "2/a.mp4", "3/b/c.mp4", "out/videos/d.mp4"]
    )
    (directory / "out/run.json").touch()
    (directory / "2/loop").symlink_to(directory)
    (footage,) = open_footage(directory)
    assert footage.name == "gate"
    assert_decodes_scene(footage)


@pytest.mark.parametrize("to_source", [str, Path])
def test_rejects_url_without_echoing_it(to_source):
    with pytest.raises(InputError, match=r"rtsp:// addresses are not supported") as error:
        open_footage([to_source("rtsp://user:secret@camera.invalid/stream")])
    assert "secret" not in str(error.value)


def test_reads_arrays():
    frames = np.array([draw_scene(index) for index in range(12)])
    for sources in frames, list(frames), [frames], [list(frames)], np.asfortranarray(frames):
        (footage,) = open_footage(sources, fps=10)
        assert_decodes_scene(footage)
    first, second = open_footage([frames, frames[::-1]], fps=10)
    assert (first.name, second.name) == ("camera1", "camera2")
    assert footage.identity() == first.identity() != second.identity()
    for sources, fps, message in [
        (frames, None, "pass fps"),
        (frames / 255, 10, "float64"),
        (frames[0], 10, "shape"),
        (0, 10, "got int"),
        ([], 10, "at least one"),
    ]:
        with pytest.raises(InputError, match=message):
            open_footage(sources, fps)


def test_simultaneous_transport_streams_use_highest_resolution(tmp_path):
    with av.open(tmp_path / "a.ts", "w") as container:
        streams = [
            container.add_stream("libx264", 10, width=WIDTH // divisor, height=HEIGHT // divisor)
            for divisor in (2, 1, 2)
        ]
        for index, stream in itertools.product(range(12), streams):
            frame = av.VideoFrame.from_ndarray(draw_scene(index), "rgb24")
            frame.pts = index
            container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    assert_decodes_scene(Footage(tmp_path / "a.ts"))


@pytest.mark.parametrize(
    ("suffix", "fps", "is_skipping"),
    [("mp4", 50, True), ("mkv", 50, True), ("mp4", 25, False), ("ts", 50, False)],
)
def test_skipping_changes_no_number_time_or_decoded_frame(tmp_path, suffix, fps, is_skipping):
    def use_b_frames(stream):
        stream.codec_context.framerate = Fraction(fps)
        stream.codec_context.options = {"x264-params": "bframes=3:b-adapt=0:keyint=14:scenecut=0"}

    times_ms = [index * 1000 // fps for index in range(30)]
    path = write_video(tmp_path / f"a.{suffix}", 30, times_ms=times_ms, configure=use_b_frames)
    expected = list(Footage(path).frames())
    footage = Footage(path)
    frames = list(footage.frames(allow_skipping=True))
    assert [(x.number, x.seconds) for x in frames] == [
        (x.number, pytest.approx(x.seconds)) for x in expected
    ]
    assert any(frame.is_skipped for frame in frames) == is_skipping
    for frame, expected_frame in zip(frames, expected, strict=True):
        assert np.array_equal(frame.rgb(), expected_frame.rgb()) != frame.is_skipped
    assert not footage.problems
