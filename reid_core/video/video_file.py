"""Decodes one video file, tolerating truncation and corrupt frames."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from reid_core.errors import InputError, require
from reid_core.images import MAX_PIXELS
from reid_core.video.frame import DisplayTransform
from reid_core.video.timestamps import (
    MAX_JITTER_SECONDS,
    SkippedFrame,
    SourceFrame,
    TimedFrame,
    assign_frame_times,
    get_timestamp,
    smooth_bursts,
)

_SUFFIX_LIST = (
    ".mp4 .m4v .mov .3gp .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .vob .wmv .asf .flv .ogv .mxf "
    ".dv .dav .y4m .ivf .m2v .h264 .264 .h265 .265 .hevc .mjpeg .mjpg"
)
VIDEO_SUFFIXES = tuple(_SUFFIX_LIST.split())
# Elementary streams, for which FFmpeg synthesises timestamps at an arbitrary rate.
_UNTIMED_FORMATS = ("h264", "hevc", "m4v", "mjpeg", "jpeg_pipe", "mpjpeg")
_TIMED_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,dv,dhav,yuv4mpegpipe,ivf"
_ELEMENTARY_FORMATS = (*_UNTIMED_FORMATS, "mpegvideo")  # They state no frame count.
_FORMATS_WITHOUT_DURATION = (*_ELEMENTARY_FORMATS, "mpegts")  # FFmpeg only estimates one.
_FORMATS_WITHOUT_AVERAGE_RATE = ("dv", "mpegvideo")  # FFmpeg reports 60,000 and 25.
_SEEKABLE_FORMATS = ("mov", "matroska")  # They index keyframes, and time every packet.
_DEMUXER_OPTIONS = {
    # An allowlist, because playlists and concat scripts make FFmpeg open other files and URLs.
    "format_whitelist": ",".join([_TIMED_FORMATS, *_UNTIMED_FORMATS]),
    "protocol_whitelist": "file",
    "fflags": "-genpts",  # Generated timestamps are out of order in an AVI with B-frames.
}
_DEFAULT_FPS = 25  # For a header that states no frame rate.
_MIN_SKIPPING_FPS = 45  # From this rate, reference frames alone are usually 15 a second or more.
_MAX_PIXEL_ASPECT = 4  # A more extreme ratio is a header error.
_TS_PACKET_BYTES = 188
_VIDEO_PES_START = b"\x00\x00\x01\xe0"  # Begins a video frame's payload in MPEG-TS.
_MIN_REPLACEMENT_FRAMES = 5  # Consecutive frames of another PID that mean it took over.
_MIN_INTERLEAVED_RUNS = 4  # Separate runs of packets that mean two streams are simultaneous.
_PROBE_PACKETS = 200  # Read to tell simultaneous MPEG-TS streams from consecutive ones.
_MAX_TRAILER_BYTES = 128  # A multipart file's closing boundary, which FFmpeg reports as an error.
_START_TIME_TAGS = ("com.apple.quicktime.creationdate", "creation_time")

# Colour matrices, numbered as in ITU-T H.273.
_BT709_MATRIX = 1
_UNSPECIFIED_MATRIX = 2
_CONVERTIBLE_MATRICES = (*range(8), 9)
_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp"}
_MIN_HD_WIDTH = 1280  # Pixels.
_MAX_SD_HEIGHT = 576  # Pixels.

ReportProblem = Callable[[str], None]
type Packets = Iterator[av.Packet[av.stream.Stream]]


class VideoFile:
    """One video file. Raises `InputError` unless its first frame can be decoded.

    Attributes:
        has_timestamps: Whether the format stores frame times.
        start_time: The timezone-aware start of the recording, if the tags state one.
        first_timestamp: The first frame's raw timestamp in seconds, if it has one.
        frame_interval: Mean seconds between frames, from the header.
        expected_frames: The frame count, estimated from the header.
        display_transform: How to display the stored pixels.
        frame_shape: The displayed height and width of the first frame.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_container() as container:
            stream = self._list_video_streams(container)[0]
            format_name = container.format.name
            self.has_timestamps = format_name not in _UNTIMED_FORMATS
            self.start_time = _read_start_time(container.metadata)
            fps = None if format_name in _FORMATS_WITHOUT_AVERAGE_RATE else stream.average_rate
            self.frame_interval = 1 / float(fps or stream.guessed_rate or _DEFAULT_FPS)
            estimate = round(_get_header_duration(container, stream) / self.frame_interval)
            self.expected_frames = stream.frames or estimate
            packets = self._read_packets(container, stream, _ignore_problem)
            first_frame = next(self._decode_packets(stream, packets, _ignore_problem), None)
            if first_frame is None:
                raise InputError(f"{path} has no frame that can be decoded.")
            self._can_skip = (
                format_name.split(",")[0] in _SEEKABLE_FORMATS
                and stream.codec_context.name == "h264"
                and not first_frame.interlaced_frame  # A packet may hold only one field.
                and self.frame_interval < 1 / _MIN_SKIPPING_FPS
            )
            self._first_pts = first_frame.pts
            self.first_timestamp = get_timestamp(first_frame)
            self.display_transform = _read_display_transform(stream, first_frame)
            self.frame_shape = self.display_transform.get_display_size(first_frame)
        # A fragmented MP4's header counts only its first fragment.
        if format_name in _ELEMENTARY_FORMATS or estimate > 2 * self.expected_frames:
            self.expected_frames = self.count_packets()

    def decode_frames(
        self, report_problem: ReportProblem, allow_skipping: bool = False
    ) -> Iterator[TimedFrame]:
        """Yields each frame with its time in seconds after the first.

        Args:
            report_problem: Receives a message for each part of the file that cannot be read.
            allow_skipping: Whether non-reference frames of high-rate H.264 need not be decoded.
        """
        is_skipping = allow_skipping and self._can_skip
        decode = self._decode_reference_frames if is_skipping else self._decode_packets
        frames = itertools.chain.from_iterable(
            decode(stream, packets, report_problem)
            for stream, packets in self._iter_streams(report_problem)
        )
        return smooth_bursts(assign_frame_times(frames, self.frame_interval), self.frame_interval)

    def count_packets(self) -> int:
        """Counts the video packets, normally one per frame, without decoding them."""
        return sum(1 for _, packets in self._iter_streams(_ignore_problem) for _ in packets)

    @functools.cached_property
    def seek_index(self) -> list[int]:
        """Each frame's presentation timestamp, in order. Empty if seeking would be inexact."""
        with self._open_container() as container:
            stream = self._list_video_streams(container)[0]
            if container.format.name.split(",")[0] not in _SEEKABLE_FORMATS:
                return []
            packets = self._read_packets(container, stream, _ignore_problem)
            timestamps = [packet.pts for packet in packets if not packet.is_discard]
        index = sorted({timestamp for timestamp in timestamps if timestamp is not None})
        is_exact = len(index) == len(timestamps) and index[:1] == [self._first_pts]
        return index if is_exact else []

    def seek_frames(self, first_index: int) -> Iterator[av.VideoFrame]:
        """Yields the frames from `seek_index[first_index]` on, decoding from the last keyframe."""
        timestamp = self.seek_index[first_index]
        with self._open_container() as container:
            stream = self._list_video_streams(container)[0]
            container.seek(timestamp, stream=stream)
            packets = self._read_packets(container, stream, _ignore_problem)
            frames = self._decode_packets(stream, packets, _ignore_problem)
            yield from (x for x in frames if x.pts is not None and x.pts >= timestamp)

    def _iter_streams(
        self, report_problem: ReportProblem
    ) -> Iterator[tuple[av.VideoStream, Packets]]:
        """Yields the video stream, then each one that replaces it later in an MPEG-TS file.

        A recorder that restarts may continue under another PID or program, which FFmpeg treats as
        another stream or ignores. So this reopens the file after each stream's last packet.
        """
        offset = 0
        last_position = -1

        def read_until_replaced(packets: Packets, pid: int | None) -> Packets:
            """Stops where another stream took over, even if `pid` resumes after it."""
            nonlocal last_position
            for packet in packets:
                if pid and last_position >= offset and packet.pos:
                    foreign_count = _count_foreign_frames(self.path, last_position, packet.pos, pid)
                    if foreign_count >= _MIN_REPLACEMENT_FRAMES:
                        return
                last_position = max(last_position, packet.pos or 0)
                yield packet

        while True:
            with contextlib.ExitStack() as stack:
                try:
                    container = stack.enter_context(self._open_container(offset))
                    streams = self._list_video_streams(container, offset)
                except InputError:
                    if offset:  # No further stream follows.
                        return
                    raise
                packets = self._read_packets(container, streams[0], report_problem)
                is_replaceable = container.format.name == "mpegts" and len(streams) == 1
                pid = streams[0].id if is_replaceable else None
                yield streams[0], read_until_replaced(packets, pid)
                if not is_replaceable or last_position < offset:
                    return
            offset = last_position + _TS_PACKET_BYTES

    def _open_container(self, offset: int = 0) -> InputContainer:
        """Opens the file, skipping its first `offset` bytes."""
        options = _DEMUXER_OPTIONS | {"skip_initial_bytes": str(offset)}
        try:
            return av.open(self.path, container_options=options)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} is not a video in a supported format, such as MP4, MKV, AVI or TS, "
                "or was truncated before its index was written."
            ) from error

    def _list_video_streams(
        self, container: InputContainer, offset: int = 0
    ) -> list[av.VideoStream]:
        """Returns the video streams at `offset`, without cover art, by decreasing resolution."""
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context is not None
            and not stream.disposition & av.stream.Disposition.attached_pic
        ]
        require(streams, f"{self.path} has no video stream that can be decoded.")
        if container.format.name == "mpegts" and len(streams) > 1:
            initial_indices = self._find_initial_streams(offset)
            streams = [stream for stream in streams if stream.index in initial_indices] or streams
        for stream in streams:
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        return sorted(streams, key=lambda x: -x.codec_context.width * x.codec_context.height)

    def _find_initial_streams(self, offset: int) -> set[int]:
        """Returns the indices of the first video stream and of those interleaved with it."""
        stream_by_position: dict[int, int] = {}
        with self._open_container(offset) as container, contextlib.suppress(av.FFmpegError):
            for packet in itertools.islice(
                container.demux(container.streams.video), _PROBE_PACKETS
            ):
                if packet.size and packet.pos is not None:
                    stream_by_position[packet.pos] = packet.stream_index
        indices = (index for _, index in sorted(stream_by_position.items()))
        runs = [index for index, _ in itertools.groupby(indices)]
        interleaved = {index for index in runs if runs.count(index) >= _MIN_INTERLEAVED_RUNS}
        return {*runs[:1], *interleaved}

    def _decode_reference_frames(
        self, stream: av.VideoStream, packets: Packets, report_problem: ReportProblem
    ) -> Iterator[SourceFrame]:
        """Yields a `SkippedFrame` for each packet that the decoder accepts without an output."""
        stream.codec_context.skip_frame = "NONREF"
        time_base = float(stream.time_base or 0)
        pending: list[int] = []  # Ascending timestamps of packets that have produced no frame.
        latest = None
        for frame in self._decode_packets(stream, packets, report_problem, pending):
            if frame.pts is not None:
                earlier_count = bisect.bisect_left(pending, frame.pts)
                if latest is not None:
                    yield from (
                        SkippedFrame(x * time_base, latest) for x in pending[:earlier_count]
                    )
                del pending[: bisect.bisect_right(pending, frame.pts)]
            yield (latest := frame)
        if latest is not None:
            yield from (SkippedFrame(x * time_base, latest) for x in pending)

    def _decode_packets(
        self,
        stream: av.VideoStream,
        packets: Packets,
        report_problem: ReportProblem,
        accepted_timestamps: list[int] | None = None,
    ) -> Iterator[av.VideoFrame]:
        corrupt_count = 0
        # The multipart demuxer flags intact packets near the end of a file without Content-Length.
        has_valid_flags = stream.container.format.name != "mpjpeg"
        for packet in itertools.chain(packets, [None]):  # `None` flushes the decoder.
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                corrupt_count += 1
                continue
            pts = None if packet is None or packet.is_discard else packet.pts
            if accepted_timestamps is not None and pts is not None:
                bisect.insort(accepted_timestamps, pts)
            is_packet_corrupt = has_valid_flags and packet is not None and packet.is_corrupt
            corrupt_count += max(is_packet_corrupt, sum(frame.is_corrupt for frame in frames))
            for frame in frames:
                self._resolve_colour_matrix(frame)
                yield frame
        if corrupt_count:
            report_problem(
                f"{self.path.name}: about {corrupt_count} corrupt frames were concealed or skipped."
            )

    def _resolve_colour_matrix(self, frame: av.VideoFrame) -> None:
        """Tags untagged HD frames as BT.709, as players do. FFmpeg's default is BT.601."""
        if frame.format.is_rgb:
            return
        if frame.colorspace not in _CONVERTIBLE_MATRICES:
            name = _MATRIX_NAMES.get(frame.colorspace, f"number {frame.colorspace}")
            raise InputError(
                f"{self.path} uses the colour matrix {name}, which cannot be converted to RGB. "
                "Re-encode it with BT.709 or BT.601."
            )
        is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
        if frame.colorspace == _UNSPECIFIED_MATRIX and is_hd:
            frame.colorspace = _BT709_MATRIX

    def _read_packets(
        self, container: InputContainer, stream: av.VideoStream, report_problem: ReportProblem
    ) -> Packets:
        has_duration = container.format.name not in _FORMATS_WITHOUT_DURATION
        duration = _get_header_duration(container, stream) if has_duration else 0.0
        end_seconds = 0.0
        end_position = 0
        try:
            for packet in container.demux():  # All streams, because audio may outlast the video.
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    packet_end = (timestamp + (packet.duration or 0)) * float(packet.time_base)
                    end_seconds = max(end_seconds, packet_end)
                end_position = (packet.pos or 0) + packet.size
                if packet.size and packet.stream_index == stream.index:
                    yield packet
        except av.FFmpegError as error:
            is_at_end = (container.size or 0) - end_position <= _MAX_TRAILER_BYTES
            if not (container.format.name == "mpjpeg" and is_at_end):
                report_problem(
                    f"{self.path.name}: unreadable after {end_seconds:.1f} s ({error.strerror})."
                )
            return
        if end_seconds < duration - max(MAX_JITTER_SECONDS, 2 * self.frame_interval):
            report_problem(
                f"{self.path.name}: truncated after {end_seconds:.1f} s of {duration:.1f} s."
            )


def _ignore_problem(problem: str) -> None:
    pass


def _read_start_time(tags: dict[str, str]) -> datetime | None:
    if "com.android.version" in tags:  # Android tags the end of the recording.
        return None
    for key in _START_TIME_TAGS:
        with contextlib.suppress(KeyError, ValueError):
            start_time = datetime.fromisoformat(tags[key])
            # A camera whose clock was never set reports the first day of 1904, 1970 or 2000.
            if start_time.tzinfo is not None and start_time.year > 2000:
                return start_time
    return None


def _get_header_duration(container: InputContainer, stream: av.VideoStream) -> float:
    """Returns the duration in seconds that the header states, or 0."""
    if container.format.name == "avi":  # FFmpeg shortens a truncated AVI's `duration`.
        return stream.frames * float(stream.time_base or 0)
    return (container.duration or 0) / av.time_base


def _read_display_transform(stream: av.VideoStream, frame: av.VideoFrame) -> DisplayTransform:
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    if not 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT:
        pixel_aspect = 1.0
    # The rotation angle alone would turn a mirrored video upside down, so read the whole matrix.
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return DisplayTransform(pixel_aspect)
    (xx, xy), (yx, yy) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(xy) > abs(xx)
    signs = (xy, yx) if is_transposed else (yy, xx)
    flipped_axes = tuple(axis for axis in (0, 1) if signs[axis] < 0)
    return DisplayTransform(pixel_aspect, is_transposed, flipped_axes)


def _count_foreign_frames(path: Path, start: int, end: int, pid: int) -> int:
    """Counts the video frames of PIDs other than `pid` that begin in a byte range of MPEG-TS."""
    packet_count = max(end - start, 0) // _TS_PACKET_BYTES
    if packet_count < _MIN_REPLACEMENT_FRAMES:
        return 0
    packets = np.memmap(path, np.uint8, "r", start, (packet_count, _TS_PACKET_BYTES))
    payload_starts = packets[(packets[:, 0] == 0x47) & (packets[:, 1] & 0x40 > 0)]
    pids = (payload_starts[:, 1] & 0x1F).astype(int) << 8 | payload_starts[:, 2]
    return sum(_VIDEO_PES_START in packet.tobytes() for packet in payload_starts[pids != pid])
