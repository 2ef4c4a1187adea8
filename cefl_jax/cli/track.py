"""`cefl track`: detects, tracks and links the people in footage."""

import argparse

from cefl_jax import runtime
from cefl_jax.cli import arguments
from cefl_jax.cli.people import add_linking_arguments, print_result
from reid_core.text import format_count


def register_command(commands: arguments.Subparsers) -> None:
    parser = arguments.add_command(
        commands,
        "track",
        "find who appeared in footage, where and when",
        "cefl track gate.mp4 hall.mp4 --out monday",
        run_command,
    )
    parser.add_argument(
        "videos",
        nargs="+",
        metavar="VIDEO",
        help="one for each camera: a video, a directory of videos, or a directory of frames",
    )
    add_linking_arguments(parser)
    parser.add_argument(
        "--fps",
        type=arguments.make_positive_parser(float),
        help="the true frame rate, if the files' own is wrong or missing",
    )
    parser.add_argument(
        "--detections",
        nargs="+",
        default=(),
        metavar="FILE",
        help="your own detections or tracks as MOT text, one file for each camera",
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        default=(),
        metavar="CLASS",
        help="class values of the detections files that are people",
    )
    parser.add_argument(
        "--detector",
        default="",
        metavar="MODEL",
        help="an .onnx file, or a DETR's directory or hub name (default: YOLOX-nano)",
    )
    parser.add_argument(
        "--detector-size",
        type=int,
        metavar="PIXELS",
        help="the long side of the detector's input (default: chosen from people's heights)",
    )
    parser.add_argument(
        "--min-confidence",
        type=float,
        metavar="C",
        help="the lowest confidence, from 0 to 1, of a track to report (default: 0.42)",
    )
    parser.add_argument(
        "--zones",
        default="",
        metavar="FILE",
        help="regions to ignore, and zones and lines to count into DIR/zones",
    )
    parser.add_argument("--render", action="store_true", help="write videos with people's IDs")
    parser.add_argument("--silhouettes", action="store_true", help="write walks for topo-gait")


def run_command(options: argparse.Namespace) -> None:
    runtime.use_cores_as_devices()

    from cefl_jax.video.config import TrackerConfig
    from cefl_jax.video.pipeline import track

    threshold = options.min_confidence
    config = TrackerConfig(
        detector_size=options.detector_size,
        min_confidence=TrackerConfig.min_confidence if threshold is None else threshold,
    )
    metrics = track(
        options.videos,
        options.out,
        options.model,
        fps=options.fps,
        detections=options.detections,
        classes=options.classes,
        detector=options.detector,
        config=config,
        clock_offsets=options.clock_offsets,
        calibration=options.calibration,
        known=options.known,
        minutes=options.minutes,
        zones=options.zones,
        render=options.render,
        silhouettes=options.silhouettes,
        cache=options.cache,
    )
    print_result(metrics, options.out)
    if rejected_count := metrics.get("rejected_tracks"):
        print(
            f"Left out: {format_count(rejected_count, 'track')} "
            f"under --min-confidence {metrics['min_confidence']:g}."
        )
