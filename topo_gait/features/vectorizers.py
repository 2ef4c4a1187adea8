"""Persistence images and landscapes, with the parameters and the values of GUDHI's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reid_core.errors import InputError, require
from topo_gait.arrays import Array
from topo_gait.estimators import Transformer

type BarcodeSample = Any
"""An `(n, 2)` array of births and deaths, or nested lists of them, as `barcodes` returns."""


class _BarcodeVectorizer(Transformer):
    """Vectorises each barcode of a sample on its own range, and concatenates the results."""

    def fit(self, samples: Iterable[BarcodeSample], y: object = None) -> Self:
        """Sets each barcode's range from `samples`, except for the bounds that are given."""
        requested = self._validate_parameters()
        columns = zip(*_read_samples(samples), strict=True)
        measured = np.array([self._measure_range(np.concatenate(column)) for column in columns])
        self.ranges_ = np.where(np.isnan(requested), measured, requested)
        return self

    def transform(self, samples: Iterable[BarcodeSample]) -> Array:
        """Returns `(n, barcodes * size)` features. Bars that die at infinity are omitted.

        Args:
            samples: Each is an `(n, 2)` array of births and deaths, or nested lists of them, such
                as the result of `barcodes`.
        """
        self._validate_parameters()
        ranges = self._get_ranges()
        barcode_lists = _read_samples(samples)
        require(
            len(barcode_lists[0]) == len(ranges),
            f"each sample must have {len(ranges)} barcodes, as in fit, got {len(barcode_lists[0])}",
        )
        rows = [np.concatenate([*map(self._vectorize, sample, ranges)]) for sample in barcode_lists]
        return self._wrap_output(np.array(rows), samples)

    def fit_transform(self, samples: Iterable[BarcodeSample], y: object = None) -> Array:
        """Calls `fit` and `transform` on the same samples."""
        samples = list(samples) if isinstance(samples, Iterator) else samples
        return self.fit(samples).transform(samples)

    def _get_ranges(self) -> np.ndarray:
        require(
            hasattr(self, "ranges_"),
            f"this {type(self).__name__} is not fitted yet: call fit first",
        )
        return self.ranges_

    def _validate_parameters(self) -> np.ndarray:
        """Returns the requested range, with NaN for each bound to fit."""
        raise NotImplementedError

    def _measure_range(self, bars: np.ndarray) -> list[float]:
        raise NotImplementedError

    def _vectorize(self, bars: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(eq=False)
class PersistenceImage(_BarcodeVectorizer):
    """Transforms barcodes into sums of Gaussians on a grid of birth and persistence.

    It has `fit`, `transform` and `get_feature_names_out`. A sample is one `(n, 2)` barcode, or the
    result of `barcodes`. Infinite bars are omitted, and the rest equals GUDHI's `PersistenceImage`.

    Reference: Adams et al., "Persistence Images", JMLR 2017.

    Args:
        bandwidth: The Gaussians' standard deviation. The default suits distances to planes, which
            are from 0 to 1.42; GUDHI's is 1.
        weight: Maps a bar's (birth, persistence) to its weight. `None` gives every bar 1.
        resolution: The number of grid points in birth and in persistence.
        im_range: The grid's (min birth, max birth, min persistence, max persistence). `fit`
            replaces `None` or a NaN by each barcode's extreme in the training samples.

    >>> PersistenceImage(resolution=(4, 3)).fit_transform([np.array([[0, 1], [0.5, 0.7]])]).shape
    (1, 12)
    """

    bandwidth: float = 0.05
    weight: Callable[[np.ndarray], float] | None = None
    resolution: Sequence[int] = (20, 20)
    im_range: Sequence[float] | None = None

    def _validate_parameters(self) -> np.ndarray:
        require(0 < self.bandwidth < np.inf, f"bandwidth must be positive, got {self.bandwidth}")
        require(
            np.shape(self.resolution) == (2,) and all(map(_is_positive_integer, self.resolution)),
            f"resolution must be two positive integers, got {self.resolution!r}",
        )
        require(
            self.weight is None or callable(self.weight),
            f"weight must be a function or None, got {self.weight!r}",
        )
        return _validate_range("im_range", self.im_range, 4)

    def _measure_range(self, bars: np.ndarray) -> list[float]:
        births, deaths = bars.T if len(bars) else np.zeros((2, 1))
        return [births.min(), births.max(), (deaths - births).min(), (deaths - births).max()]

    def _vectorize(self, bars: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        points = np.stack([bars[:, 0], bars[:, 1] - bars[:, 0]], axis=1)
        weights = np.array([*map(self.weight, points)]) if self.weight else np.ones(len(points))
        require(
            weights.shape == (len(points),) and np.isfinite(weights).all(),
            "weight must return one finite number for a bar's (birth, persistence)",
        )
        # The Gaussian is separable, so the image is one matrix product.
        birth_offsets = points[:, :1] - np.linspace(bounds[0], bounds[1], self.resolution[0])
        persistence_offsets = points[:, 1:] - np.linspace(bounds[2], bounds[3], self.resolution[1])
        by_birth = np.exp(-0.5 * (birth_offsets / self.bandwidth) ** 2)
        by_persistence = np.exp(-0.5 * (persistence_offsets / self.bandwidth) ** 2)
        image = (by_persistence.T * weights) @ by_birth / (2 * np.pi * self.bandwidth**2)
        return np.ravel(image)

    def _list_feature_names(self) -> list[str]:
        shape = len(self._get_ranges()), self.resolution[1], self.resolution[0]
        return ["barcode {} persistence {} birth {}".format(*index) for index in np.ndindex(shape)]


@dataclass(eq=False)
class PersistenceLandscape(_BarcodeVectorizer):
    """Transforms barcodes into the largest tent functions of their bars, sampled on a grid.

    It has `fit`, `transform` and `get_feature_names_out`. A sample is one `(n, 2)` barcode, or the
    result of `barcodes`. Infinite bars are omitted, and the rest equals GUDHI's `Landscape`, which
    scales the tents by the square root of 2.

    Reference: Bubenik, "Statistical Topological Data Analysis using Persistence Landscapes", 2015.

    Args:
        num_landscapes: The number of largest values to keep at each grid point.
        resolution: The number of grid points.
        sample_range: The grid's (start, end). `fit` replaces `None` or a NaN by each barcode's
            extreme in the training samples. The grid omits such an end, where all tents are 0.

    >>> landscape = PersistenceLandscape(num_landscapes=1, resolution=3)
    >>> landscape.fit_transform([np.array([[0, 4]])]).round(1).tolist()
    [[1.4, 2.8, 1.4]]
    """

    num_landscapes: int = 5
    resolution: int = 100
    sample_range: Sequence[float] | None = None

    def _validate_parameters(self) -> np.ndarray:
        for name in "num_landscapes", "resolution":
            value = getattr(self, name)
            require(_is_positive_integer(value), f"{name} must be a positive integer, got {value}")
        return _validate_range("sample_range", self.sample_range, 2)

    def _measure_range(self, bars: np.ndarray) -> list[float]:
        return [bars.min(), bars.max()] if len(bars) else [0, 0]

    def _vectorize(self, bars: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        skip_start, skip_end = np.isnan(self._validate_parameters()).astype(int)
        grid = np.linspace(bounds[0], bounds[1], self.resolution + skip_start + skip_end)
        grid = grid[skip_start : skip_start + self.resolution]
        tents = np.maximum(np.minimum(grid - bars[:, :1], bars[:, 1:] - grid), 0)
        tents = np.pad(tents, [(0, self.num_landscapes), (0, 0)])
        return np.ravel(np.sqrt(2) * np.sort(tents, axis=0)[::-1][: self.num_landscapes])

    def _list_feature_names(self) -> list[str]:
        shape = len(self._get_ranges()), self.num_landscapes, self.resolution
        return ["barcode {} landscape {} point {}".format(*index) for index in np.ndindex(shape)]


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and bool(value > 0)


def _validate_range(name: str, bounds: Sequence[float] | None, size: int) -> np.ndarray:
    array = np.full(size, np.nan) if bounds is None else np.asarray(bounds, float)
    require(
        array.shape == (size,) and not (np.isinf(array).any() or (array[::2] > array[1::2]).any()),
        f"{name} must be {size} numbers, with each minimum before its maximum, got {bounds!r}",
    )
    return array


def _read_samples(samples: Iterable[BarcodeSample]) -> list[list[np.ndarray]]:
    """Returns each sample's barcodes, without their infinite bars."""
    barcode_lists = []
    for index, sample in enumerate(samples):
        try:
            barcode_lists.append([*_iter_finite_barcodes(sample)])
        except InputError as error:
            raise error.add_prefix(f"sample {index}: ") from None
    counts = sorted({len(sample) for sample in barcode_lists})
    require(counts, "samples must not be empty")
    require(len(counts) == 1, f"all samples must have the same number of barcodes, got {counts}")
    return barcode_lists


def _iter_finite_barcodes(sample: BarcodeSample) -> Iterator[np.ndarray]:
    if isinstance(sample, list | tuple) and not all(map(_is_bar, sample)):
        for child in sample:
            yield from _iter_finite_barcodes(child)
        return
    bars = np.asarray(sample)
    bars = bars if bars.size else np.empty((0, 2))
    require(
        bars.dtype.kind in "uif" and bars.shape[1:] == (2,),
        f"a barcode must be an (n, 2) array of births and deaths, got {bars.dtype} {bars.shape}. "
        "Pass a list of barcodes, or put BarcodeTransformer before this step",
    )
    is_valid = np.isfinite(bars[:, 0]) & (bars[:, 0] <= bars[:, 1])
    require(
        is_valid.all(),
        f"each birth must be finite and at most its death, got {bars[~is_valid][:1].tolist()}",
    )
    yield bars[np.isfinite(bars[:, 1])].astype(float)


def _is_bar(item: object) -> bool:
    if isinstance(item, list | tuple):
        return len(item) > 0 and all(map(np.isscalar, item))
    return np.ndim(item) == 1  # type: ignore[arg-type]
