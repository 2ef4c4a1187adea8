"""Verifies, before `cefl track` starts, that its outputs overwrite none of the user's files."""

from collections.abc import Sequence

from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.video.camera_tracking import Camera
from reid_core import files
from reid_core.errors import require
from reid_core.workdir import Workdir

_RESERVED_KEY = "reserved_cameras"  # In `run.json`: the cameras whose outputs the run owns.


def check_render_paths(result: ResultDirectory, cameras: Sequence[Camera]) -> None:
    """Raises `InputError` if a rendered video would replace footage or another user file."""
    footage_paths = {camera.footage.path.resolve() for camera in cameras if camera.footage.path}
    for camera in cameras:
        path = result.get_video_path(camera.footage.name)
        require(
            footage_paths.isdisjoint([path.resolve(), path.parent.resolve()]),
            f"--render writes {path}, which is in the footage. Move the footage out of "
            f"{path.parent}, and run again.",
        )
        files.check_replaceable(path, result.has_rendered_video(camera.footage.name))


def check_camera_outputs(workdir: Workdir, cameras: Sequence[Camera]) -> None:
    """Raises `InputError` if the user's files are where an unfinished run writes boxes or crops."""
    result = ResultDirectory(workdir.path)
    names = [camera.footage.name for camera in cameras]
    # Version 0.2.0 recorded no reservations. Its runs own each camera that they scanned.
    reserved_names = workdir.get_or_compute(
        _RESERVED_KEY,
        lambda: [name for name in names if (result.work_directory / "scans" / name).exists()],
    )
    for name in names:
        files.check_replaceable(result.get_boxes_path(name), name in reserved_names)
        files.check_replaceable(result.path / "crops" / name, name in reserved_names)


def reserve_camera_outputs(workdir: Workdir, camera: Camera) -> None:
    """Records that the run owns the `camera`'s boxes and crops. Call it before writing them."""
    check_camera_outputs(workdir, [camera])
    workdir.set_metadata(
        _RESERVED_KEY, sorted({*workdir.read_metadata()[_RESERVED_KEY], camera.footage.name})
    )
