"""Transformers from walks to barcodes and to the paper's signature."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from reid_core.errors import InputError, require
from reid_core.threads import map_in_threads
from topo_gait.arrays import Array
from topo_gait.data.synthetic import generate_walk
from topo_gait.data.walks import Walk, load_frames
from topo_gait.estimators import Estimator, Transformer
from topo_gait.settings import SignatureSettings
from topo_gait.topology.barcodes import barcodes
from topo_gait.topology.filtrations import PLANE_NAMES
from topo_gait.topology.signatures import leg_volume, signature
from topo_gait.topology.vertex_values import VertexValues


@dataclass(eq=False)
class SignatureTransformer(Transformer):
    """Transforms walks into flattened signatures.

    Its arguments are those of `SignatureSettings`, except that `planes` may also be normals, and
    `values` replaces the planes. Both are as for `signature`.

    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from topo_gait import LDA, generate_walk
    >>> paper = make_pipeline(SignatureTransformer(), LDA(shrinkage=0.5), KNeighborsClassifier(1))
    >>> walks = [generate_walk(person, take) for person in (0, 1) for take in (0, 1)]
    >>> paper.fit(walks, ["Ana", "Ana", "Bo", "Bo"]).predict([generate_walk(1, 2)]).tolist()
    ['Bo']
    """

    centre: str = SignatureSettings.centre
    body_rows: int = SignatureSettings.body_rows
    planes: int | ArrayLike = SignatureSettings.planes
    windows: int = SignatureSettings.windows
    fixed_frame: bool = SignatureSettings.fixed_frame
    root_of_rate: bool = SignatureSettings.root_of_rate
    counting: str = SignatureSettings.counting
    values: VertexValues | None = None

    def fit(self, walks: Iterable[Walk], y: object = None) -> Self:
        """Returns this transformer, which is stateless."""
        return self

    def transform(self, walks: Iterable[Walk]) -> Array:
        """Returns the `(n, 4 * filtrations * windows)` signatures of `n` mask arrays, or paths."""
        options = self.get_params()
        values = options.pop("values")
        normals = None if self._has_plane_count() else options.pop("planes")
        settings = SignatureSettings(**options)
        require(
            values is None or settings.planes == SignatureSettings.planes,
            f"pass either planes or values, not both: planes is {settings.planes}",
        )
        rows = _map_walks(
            lambda frames: signature(frames, settings, planes=normals, values=values).ravel(), walks
        )
        return self._wrap_output(np.array(rows, float), walks)

    def fit_transform(self, walks: Iterable[Walk], y: object = None) -> Array:
        """Equivalent to `transform`."""
        return self.transform(walks)

    def _is_stateless(self) -> bool:
        return True

    def _has_plane_count(self) -> bool:
        return isinstance(self.planes, int | np.integer)

    def _list_feature_names(self) -> list[str]:
        planes: Any = self.planes
        if self.values is not None:
            # A function reveals its number of filtrations only by its result.
            volume = leg_volume(generate_walk(0), SignatureSettings(body_rows=self.body_rows))
            shape = np.shape(self.values(volume) if callable(self.values) else self.values)
            names = [f"filtration {index}" for index in range(shape[0] if len(shape) == 4 else 1)]
        elif self._has_plane_count():
            names = PLANE_NAMES[:planes]
        else:
            names = [f"plane {index}" for index in range(len(planes))]
        return [
            f"{name} H{dimension} {count} {window}"
            for name in names
            for dimension in (0, 1)
            for window in range(self.windows)
            for count in ("alive", "born")
        ]


@dataclass(eq=False)
class BarcodeTransformer(Estimator):
    """Transforms walks into the barcodes of their legs, for `PersistenceImage` or your own step.

    Args:
        centre: As in `SignatureSettings`.
        body_rows: As in `SignatureSettings`.
        planes: As for `barcodes`.
        values: As for `barcodes`. A function receives each walk's `leg_volume`.

    >>> from topo_gait import generate_walk
    >>> len(BarcodeTransformer(planes=[(1, 0), (1, 2)]).transform([generate_walk(0)])[0])
    2
    """

    centre: str = SignatureSettings.centre
    body_rows: int = SignatureSettings.body_rows
    planes: ArrayLike | None = None
    values: VertexValues | None = None

    def fit(self, walks: Iterable[Walk], y: object = None) -> Self:
        """Returns this transformer, which is stateless."""
        return self

    def transform(self, walks: Iterable[Walk]) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """Returns the result of `barcodes` for each array of masks, or path."""
        settings = SignatureSettings(centre=self.centre, body_rows=self.body_rows)

        def compute_barcodes(frames: ArrayLike) -> list[tuple[np.ndarray, np.ndarray]]:
            return barcodes(leg_volume(frames, settings), planes=self.planes, values=self.values)

        return _map_walks(compute_barcodes, walks)

    def fit_transform(
        self, walks: Iterable[Walk], y: object = None
    ) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """Equivalent to `transform`."""
        return self.transform(walks)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Has no effect, as barcodes are not tabular. A pipeline calls it on every step."""
        return self

    def _is_stateless(self) -> bool:
        return True


def _map_walks[Result](
    function: Callable[[ArrayLike], Result], walks: Iterable[Walk]
) -> list[Result]:
    """Applies `function` to each walk's masks. An error names the walk, if there are several."""
    require(not isinstance(walks, str | os.PathLike), f"walks must be a list, got {walks!r}")
    shape = getattr(walks, "shape", ())
    require(len(shape) != 3, f"walks must be a list, got one {shape} array: pass [walk]")
    walks = list(walks)

    def process_walk(index: int) -> Result:
        try:
            return function(load_frames(walks[index]))
        except InputError as error:
            raise error.add_prefix(f"walk {index}: " if len(walks) > 1 else "") from error

    return list(map_in_threads(process_walk, range(len(walks))))
