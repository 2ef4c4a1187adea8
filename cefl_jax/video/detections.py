"""The table of boxes that every stage of the video pipeline reads and writes."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

NO_TRACK = -1
"""The `track` of a box that belongs to no track."""


@dataclasses.dataclass(frozen=True)
class Detections:
    """Boxes in the frames of one camera, as parallel columns, sorted by frame.

    Attributes:
        frame: `(n,)` int64 frame numbers, from 1.
        track: `(n,)` int64 track IDs, or `NO_TRACK`.
        boxes: `(n, 4)` float64 columns `x`, `y`, `w` and `h`, in pixels from the top left.
        confidence: `(n,)` float64, from 0 to 1.
    """

    frame: np.ndarray
    track: np.ndarray
    boxes: np.ndarray
    confidence: np.ndarray

    @classmethod
    def from_columns(
        cls,
        frame: ArrayLike,
        boxes: ArrayLike,
        confidence: ArrayLike = 1.0,
        track: ArrayLike = NO_TRACK,
    ) -> Self:
        """Builds a table of `(n, 4)` boxes. A scalar column is repeated for every box."""
        box_array = np.array(boxes, np.float64).reshape(-1, 4)
        return cls(
            frame=np.full(len(box_array), frame, np.int64),
            track=np.full(len(box_array), track, np.int64),
            boxes=box_array,
            confidence=np.full(len(box_array), confidence, np.float64),
        )

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """Builds a table of `(n, 7)` MOTChallenge rows: frame, track, x, y, w, h, confidence."""
        frame, track, *box_columns, confidence = rows.T
        return cls.from_columns(frame, np.transpose(box_columns), confidence, track)

    def to_rows(self) -> np.ndarray:
        """Inverts `from_rows`."""
        return np.column_stack([self.frame, self.track, self.boxes, self.confidence])

    @classmethod
    def concatenate(cls, tables: Iterable["Detections"]) -> Self:
        """Returns the rows of all `tables`, stably sorted by frame."""
        parts: list[Detections] = [cls.from_columns([], []), *tables]
        table = cls(
            frame=np.concatenate([part.frame for part in parts]),
            track=np.concatenate([part.track for part in parts]),
            boxes=np.concatenate([part.boxes for part in parts]),
            confidence=np.concatenate([part.confidence for part in parts]),
        )
        return table[np.argsort(table.frame, kind="stable")]

    @property
    def x(self) -> np.ndarray:
        """The left edges."""
        return self.boxes[:, 0]

    @property
    def y(self) -> np.ndarray:
        """The top edges."""
        return self.boxes[:, 1]

    @property
    def w(self) -> np.ndarray:
        """The widths."""
        return self.boxes[:, 2]

    @property
    def h(self) -> np.ndarray:
        """The heights."""
        return self.boxes[:, 3]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(
            self.frame[rows], self.track[rows], self.boxes[rows], self.confidence[rows]
        )

    def select_frame(self, frame: int) -> Self:
        """Returns the rows of one frame."""
        return self[slice(*np.searchsorted(self.frame, [frame, frame + 1]))]

    def iterate_frame_slices(self) -> Iterator[slice]:
        """Yields the slice of rows of each frame that has any."""
        starts = np.flatnonzero(np.diff(self.frame, prepend=-1)).tolist()
        return map(slice, starts, [*starts[1:], len(self)])


def group_indices(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the ascending indices of each distinct label, in ascending order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(labels) else []
