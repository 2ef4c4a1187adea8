"""The metadata of crops and datasets: paths, cameras, identities and tracks."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from cefl_jax.cameras import describe_cameras
from reid_core.errors import InputError
from reid_core.people_table import JUNK as JUNK
from reid_core.text import get_natural_sort_key

MAX_IMAGES = 20_000_000  # Per set of crops, whose metadata is held in memory.


class CropLocation(NamedTuple):
    """A crop's frame number, time and box in pixels in its source video. None means unknown."""

    frame: float | None = None
    seconds: float | None = None
    x: float | None = None
    y: float | None = None
    w: float | None = None
    h: float | None = None


LOCATION_COLUMNS = ("frame", "seconds", "x", "y", "w", "h")
"""The CSV headers under which the fields of `CropLocation` are stored, in order."""
UNKNOWN_LOCATION = CropLocation()


class Record(NamedTuple):
    """The metadata of one image. An empty string means unknown."""

    path: str
    """The argument that `Crops.read` receives, usually a file path."""
    camera: str = ""
    """The camera's name."""
    identity: str = ""
    """The person's name or ID."""
    track: str = ""
    """The track's name, which is unique within its camera."""
    sighting: CropLocation = UNKNOWN_LOCATION
    """The `frame`, the time in `seconds` and the box `x`, `y`, `w`, `h` in the source video."""


class IdentityTable(NamedTuple):
    """The `people.csv` of a result directory, from which identities were read."""

    directory: str
    is_corrected: bool
    """If False, the identities are model predictions, and a score on them is not accuracy."""


def read_file(path: str) -> bytes:
    """Returns a file's bytes."""
    return Path(path).read_bytes()


@dataclasses.dataclass(frozen=True)
class Crops:
    """The metadata of `n` images, as parallel string arrays of shape `(n,)`.

    An empty string means unknown. `crops[indices]` and `crops[mask]` select a subset.
    """

    paths: Shaped[np.ndarray, " n"]
    cameras: Shaped[np.ndarray, " n"]
    identities: Shaped[np.ndarray, " n"]
    tracks: Shaped[np.ndarray, " n"]
    read: Callable[[str], bytes] = read_file
    """Returns the encoded image for a path, which need not be a file."""
    sightings: Float[np.ndarray, "n 6"] | None = None
    """Frame, seconds, x, y, w and h, of shape `(n, 6)`, with NaN if unknown; or None if all are."""
    tables: tuple[IdentityTable, ...] = ()
    """The `people.csv` tables of the result directories among the sources."""
    unsampled: "Crops | None" = None
    """The crops that these are a sample of. Linking takes the tracks' times and boxes from them."""

    @classmethod
    def of(cls, records: Iterable[Record], read: Callable[[str], bytes] = read_file) -> "Crops":
        """Creates crops from records.

        Args:
            records: One `Record` per image.
            read: Returns the encoded image for a record's path. By default, it reads the file.

        Returns:
            The crops, in the order of `records`.
        """
        rows = list(records)
        check_image_count(len(rows))
        paths, cameras, identities, tracks = (
            np.array([row[:4] for row in rows], object).reshape(-1, 4).T
        )
        has_locations = any(row.sighting != UNKNOWN_LOCATION for row in rows)
        locations = np.array([row.sighting for row in rows], float) if has_locations else None
        labels = cameras.astype(str), identities.astype(str), tracks.astype(str)
        return cls(paths, *labels, read, locations)

    def records(self) -> Iterator[Record]:
        """Yields the `Record` of each crop."""
        columns = self.paths, self.cameras, self.identities, self.tracks
        for index, labels in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            values = () if self.sightings is None else self.sightings[index].tolist()
            location = CropLocation(*(None if math.isnan(value) else value for value in values))
            yield Record._make([*labels, location])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray) -> "Crops":
        columns = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    def unlabelled(self) -> "Crops":
        """Returns the crops without identities."""
        return dataclasses.replace(self, identities=np.full(len(self), ""))

    def anonymous(self) -> "Crops":
        """Returns the crops without identities or cameras."""
        return dataclasses.replace(self.unlabelled(), cameras=np.full(len(self), ""))

    def is_models_opinion(self) -> bool:
        """Returns whether any identities are uncorrected model predictions from a `people.csv`."""
        return not all(table.is_corrected for table in self.tables)

    def camera_names(self) -> tuple[str, ...]:
        """Returns the unique camera names in natural order, with 2 before 12."""
        return tuple(sorted(np.unique(self.cameras).tolist(), key=get_natural_sort_key))

    def camera_numbers(self) -> Int[np.ndarray, " n"]:
        """Returns each image's index into `camera_names()`, of shape `(n,)`."""
        index_by_name = {name: index for index, name in enumerate(self.camera_names())}
        return np.array([index_by_name[name] for name in self.cameras.tolist()], np.int32)

    def describe(self) -> str:
        """Returns a one-line summary of the cameras and the number of tracks."""
        return describe_cameras(self.camera_names(), self.track_count())

    def track_count(self) -> int:
        """Returns the number of tracks."""
        return len(np.unique(self.track_numbers()[self.tracks != ""]))

    def first_views(self, by_track: bool = False) -> Bool[np.ndarray, " n"]:
        """Selects each identity's first image in each camera.

        Args:
            by_track: Whether to select the first image in each track instead.

        Returns:
            A boolean mask of shape `(n,)`.
        """
        keys = np.stack([self.identities, self.cameras, *[self.tracks] * by_track], axis=1)
        return np.isin(np.arange(len(self)), np.unique(keys, axis=0, return_index=True)[1])

    def track_numbers(self) -> Int[np.ndarray, " n"]:
        """Returns each image's track index, or -1, of shape `(n,)`. A track has one camera."""
        tracks = np.unique(self.tracks, return_inverse=True)[1]
        pairs = tracks * len(self.camera_names()) + self.camera_numbers()
        return np.where(self.tracks == "", -1, np.unique(pairs, return_inverse=True)[1])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of a dataset. `query` and `gallery` are empty if there are no test labels."""

    name: str
    train: Crops
    query: Crops = dataclasses.field(default_factory=lambda: Crops.of([]))
    gallery: Crops = dataclasses.field(default_factory=lambda: Crops.of([]))
    folder: Path | None = None
    """The dataset's directory, if it has one."""

    def splits(self) -> dict[str, Crops]:
        """Returns the three splits by name."""
        return {"train": self.train, "query": self.query, "gallery": self.gallery}

    def development(self, divisor: int) -> "Dataset":
        """Holds out a validation split from the training identities, for tuning.

        Args:
            divisor: The identities that are multiples of it are held out.

        Returns:
            A dataset that trains on the other identities. A held-out identity's first image in each
            camera is a query, and its other images are in the gallery.
        """
        if not all(identity.isdecimal() for identity in self.train.identities.tolist()):
            raise InputError("data.holdout needs an integer identity for every training image.")
        is_held_out = self.train.identities.astype(int) % divisor == 0
        held_out = self.train[is_held_out]
        is_query = held_out.first_views()
        name = f"{self.name}, development split"
        return Dataset(
            name, self.train[~is_held_out], held_out[is_query], held_out[~is_query], self.folder
        )


def check_image_count(count: int) -> None:
    """Raises `InputError` if `count` exceeds `MAX_IMAGES`."""
    if count > MAX_IMAGES:
        raise InputError(f"There are more than {MAX_IMAGES:,} images, which is the limit.")
