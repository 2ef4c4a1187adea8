"""What the linker learns about the cameras, and the JSON format in which it is stored."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from reid_core.errors import InputError

FORMAT_VERSION = 1


class CameraOverlap(NamedTuple):
    """Two cameras that see the same ground at the same time. Errors are in box heights."""

    first_camera: str
    second_camera: str
    offset: float
    """The second camera's clock minus the first's."""
    homography: Float[np.ndarray, "3 3"]
    """Maps a foot point in the first camera to the second, in pixels."""
    match_count: int
    """Appearance matches on which the homography was tested without being fitted to them."""
    inlier_count: int
    """How many of them it fits."""
    chance_rate: float
    """The fraction of pairs of different people that it fits."""
    match_error: float
    """The median transfer error of one person's tracks."""
    match_error_scale: float
    """The scale of the logistic distribution of that error's logarithm."""
    impostor_error: float
    """The median transfer error of two people's concurrent tracks."""
    outlier_rate: float
    """The fraction of confident appearance matches that the homography contradicts."""

    def swap_cameras(self) -> "CameraOverlap":
        """Returns the same relation from the second camera to the first."""
        return self._replace(
            first_camera=self.second_camera,
            second_camera=self.first_camera,
            offset=-self.offset,
            homography=np.linalg.pinv(self.homography, rtol=1e-15),
        )


class CameraTransit(NamedTuple):
    """The distribution of the time between one person's tracks in two cameras, or in one."""

    first_camera: str
    second_camera: str
    offset: float
    """Subtracted from the second camera's times before gaps are measured."""
    gaps: Float[np.ndarray, " samples"]
    """Sorted values of `transit.compute_signed_gaps`."""
    match_count: int
    """People from whom it was estimated."""
    log10_evidence: float
    """The logarithm of its likelihood ratio against chance, on held-out matches."""
    forward_count: int = 0
    """Matches that reach the second camera later than the first, on the common clock."""
    forward_time: float = 0.0
    """Their median time from leaving the first camera to entering the second."""
    backward_time: float = 0.0
    """The same for the other matches, from the second camera to the first."""

    def swap_cameras(self) -> "CameraTransit":
        """Returns the same relation from the second camera to the first."""
        if self.first_camera == self.second_camera:
            return self
        return self._replace(
            first_camera=self.second_camera,
            second_camera=self.first_camera,
            offset=-self.offset,
            gaps=-self.gaps[::-1],
            forward_count=self.match_count - self.forward_count,
            forward_time=self.backward_time,
            backward_time=self.forward_time,
        )


class CameraClock(NamedTuple):
    """A camera's relation to the common clock."""

    offset: float
    """Added to the camera's times, it gives the common clock's."""
    source: str
    """One of "given", "overlap", "file" and "unknown". An unknown offset is 0."""


@dataclasses.dataclass(frozen=True)
class CameraCalibration:
    """The camera graph. It has only relations that passed a test on held-out matches."""

    time_unit: str = "seconds"
    """Of all offsets and gaps: "seconds" or "frames"."""
    clocks: Mapping[str, CameraClock] = dataclasses.field(default_factory=dict)
    overlaps: tuple[CameraOverlap, ...] = ()
    transits: tuple[CameraTransit, ...] = ()

    def rename_cameras(self, rename: Callable[[str], str]) -> "CameraCalibration":
        """Returns the calibration with `rename` applied to each camera's name."""

        def rename_pair(relation: CameraOverlap | CameraTransit) -> dict[str, Any]:
            return {"first_camera": rename(relation[0]), "second_camera": rename(relation[1])}

        return CameraCalibration(
            self.time_unit,
            {rename(name): clock for name, clock in self.clocks.items()},
            tuple(overlap._replace(**rename_pair(overlap)) for overlap in self.overlaps),
            tuple(transit._replace(**rename_pair(transit)) for transit in self.transits),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form, which holds no image, embedding or track."""
        return {
            "format": FORMAT_VERSION,
            "time_unit": self.time_unit,
            "clocks": {name: _encode_record(clock) for name, clock in self.clocks.items()},
            "overlaps": [_encode_record(overlap) for overlap in self.overlaps],
            "transits": [_encode_record(transit) for transit in self.transits],
        }

    @classmethod
    def from_json(cls, stored: Any) -> "CameraCalibration":
        """Parses the result of `to_json`.

        Raises:
            InputError: If `stored` is malformed, or has another format version.
        """
        version = stored.get("format") if isinstance(stored, dict) else None
        if version != FORMAT_VERSION:
            raise InputError(f"A calibration's format must be {FORMAT_VERSION}, got {version!r}.")
        try:
            calibration = cls(
                str(stored["time_unit"]),
                {name: _decode_record(CameraClock, x) for name, x in stored["clocks"].items()},
                tuple(_decode_record(CameraOverlap, x) for x in stored["overlaps"]),
                tuple(_decode_record(CameraTransit, x) for x in stored["transits"]),
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"The calibration has a missing or invalid value: {error}") from error
        relations = *calibration.overlaps, *calibration.transits
        if unknown := {name for x in relations for name in x[:2]} - calibration.clocks.keys():
            raise InputError(f"The calibration's clocks lack the cameras {sorted(unknown)}.")
        return calibration


def align_clocks(
    camera_names: tuple[str, ...],
    overlaps: tuple[CameraOverlap, ...],
    given_offsets: Mapping[str, float],
    file_offsets: Mapping[str, float],
) -> dict[str, CameraClock]:
    """Propagates clock offsets along the overlaps, the best supported first.

    Args:
        camera_names: All cameras.
        overlaps: The measured offsets between cameras.
        given_offsets: Offsets to the common clock that the user gave. They are never changed.
        file_offsets: Offsets from the files' start times, used where no measured one leads.

    Returns:
        Each camera's clock. Cameras that no chain of overlaps connects are not aligned.
    """
    clocks = {name: CameraClock(offset, "given") for name, offset in given_offsets.items()}
    remaining = sorted(overlaps, key=lambda overlap: -overlap.inlier_count)
    while len(clocks) < len(camera_names):
        edge = next(
            (x for x in remaining if (x.first_camera in clocks) != (x.second_camera in clocks)),
            None,
        )
        if edge and edge.first_camera in clocks:
            offset = clocks[edge.first_camera].offset - edge.offset
            clocks[edge.second_camera] = CameraClock(offset, "overlap")
        elif edge:
            offset = clocks[edge.second_camera].offset + edge.offset
            clocks[edge.first_camera] = CameraClock(offset, "overlap")
        else:
            unaligned = [name for name in camera_names if name not in clocks]
            root = next((name for name in unaligned if name in file_offsets), unaligned[0])
            source = "file" if root in file_offsets else "unknown"
            clocks[root] = CameraClock(file_offsets.get(root, 0.0), source)
    return {name: clocks[name] for name in camera_names}


def _parse_finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value!r} is not finite")
    return number


def _parse_gaps(values: Any) -> np.ndarray:
    if not values:
        raise ValueError("gaps is empty")
    return np.sort([_parse_finite(value) for value in values])


def _parse_homography(rows: Any) -> np.ndarray:
    return np.array([[_parse_finite(value) for value in row] for row in rows]).reshape(3, 3)


# Each record's stored keys with their parsers, in the order of its fields. Keys never change.
_STORED_KEYS: dict[type, dict[str, Any]] = {
    CameraClock: {"offset": _parse_finite, "source": str},
    CameraOverlap: {
        "first_camera": str,
        "second_camera": str,
        "offset": _parse_finite,
        "homography": _parse_homography,
        "match_count": int,
        "inlier_count": int,
        "chance_rate": _parse_finite,
        "match_error": _parse_finite,
        "match_error_scale": _parse_finite,
        "impostor_error": _parse_finite,
        "outlier_rate": _parse_finite,
    },
    CameraTransit: {
        "first_camera": str,
        "second_camera": str,
        "offset": _parse_finite,
        "gaps": _parse_gaps,
        "match_count": int,
        "log10_evidence": _parse_finite,
        "forward_count": int,
        "forward_time": _parse_finite,
        "backward_time": _parse_finite,
    },
}


def _encode_record(record: tuple[Any, ...]) -> dict[str, Any]:
    values = (np.asarray(value).tolist() for value in record)
    return dict(zip(_STORED_KEYS[type(record)], values, strict=True))


def _decode_record[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    return record_type(*(parse(stored[key]) for key, parse in _STORED_KEYS[record_type].items()))
