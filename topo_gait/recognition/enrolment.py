"""The enrolled walks, as an immutable value from which a `Ranker` is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from reid_core.errors import InputError, require
from reid_core.text import fold_name
from topo_gait.arrays import encode_labels
from topo_gait.cross_view.embeddings import get_view_probabilities
from topo_gait.cross_view.encoder import Encoder
from topo_gait.cross_view.metric_file import compute_fingerprint
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.recognition.calibration import calibrate_groups
from topo_gait.recognition.cross_view_matching import CrossViewMatcher
from topo_gait.recognition.descriptor_layout import DESCRIPTOR_DIM, merge_halves
from topo_gait.recognition.descriptors import GaitFeatures, extract_gait_features
from topo_gait.recognition.ranking import Label, Ranker
from topo_gait.recognition.score_fusion import DEFAULT_SHRINKAGE, FusionMatcher
from topo_gait.recognition.view_clustering import cluster_views, compute_view_features
from topo_gait.recognition.view_groups import ViewGroup, is_confident_match

_MAX_COMPARED_LABELS = 6  # In `has_duplicate_identities`.
_MAX_COMPARED_WALKS = 20  # Per label, likewise.


class TrackOrigin(NamedTuple):
    """The track of a result directory from which a walk was extracted."""

    run_id: str
    prefix: str  # The prefix of that directory's numeric IDs in this gallery.
    camera: str
    track: str


class _EnrolledWalk(NamedTuple):
    descriptor: np.ndarray
    label: Label
    embedding: np.ndarray
    origin: TrackOrigin | None


@dataclass(frozen=True)
class Enrolment:
    """The features and label of every enrolled walk. Refitting needs no footage.

    Attributes:
        descriptors: `(walks, 2, DESCRIPTOR_DIM)` float16.
        labels: One per walk.
        encoder: The view metric, if there is one.
        embeddings: `(walks, d)` float16; zeros for a walk that was enrolled before the metric.
        origins: One per walk, or empty if no walk has one.
    """

    descriptors: np.ndarray = field(
        default_factory=lambda: np.empty((0, 2, DESCRIPTOR_DIM), np.float16)
    )
    labels: tuple[Label, ...] = ()
    encoder: Encoder | None = None
    embeddings: np.ndarray | None = None
    origins: tuple[TrackOrigin | None, ...] = ()

    @property
    def walk_origins(self) -> tuple[TrackOrigin | None, ...]:
        """`origins`, with exactly one entry per walk."""
        return self.origins or (None,) * len(self.labels)

    @property
    def walk_embeddings(self) -> np.ndarray:
        """`embeddings`, or zeros if there are none."""
        shape = len(self.labels), self.encoder.embedding_dim if self.encoder else 0
        return np.zeros(shape, np.float16) if self.embeddings is None else self.embeddings

    @property
    def has_embedding(self) -> np.ndarray:
        """A `(walks,)` mask."""
        return np.asarray(get_view_probabilities(self.walk_embeddings).sum(axis=1) > 0)

    @property
    def people(self) -> list[Label]:
        """The distinct labels, in the order of enrolment."""
        return list(dict.fromkeys(self.labels))

    def extract_features(self, sequence: SilhouetteSequence) -> GaitFeatures:
        """Returns a walk's features, for `add_walks`."""
        return extract_gait_features(sequence, self.encoder)

    def attach_encoder(self, encoder: Encoder | None) -> Self:
        """Returns a copy with `encoder`. Raises `InputError` if walks use a different one."""
        if encoder is None or encoder is self.encoder:
            return self
        if self.encoder is None or not self.labels:
            return replace(self, encoder=encoder, embeddings=None)
        require(
            compute_fingerprint(encoder) == compute_fingerprint(self.encoder),
            "the gallery uses another metric, and stores no footage from which to recompute its "
            "embeddings: omit the metric, or enrol everyone in a new gallery",
        )
        return self

    def add_walks(
        self,
        features: Sequence[GaitFeatures],
        labels: Sequence[Label],
        origins: Sequence[TrackOrigin | None] | None = None,
    ) -> Self:
        """Adds walks. A duplicate of an enrolled walk only updates its embedding and origin.

        Args:
            features: From `extract_features`.
            labels: One per walk.
            origins: One per walk, if they come from a result directory.

        Returns:
            A copy with the walks added.

        Raises:
            InputError: If the same walk has two different labels.
        """
        existing = zip(
            self.descriptors, self.labels, self.walk_embeddings, self.walk_origins, strict=True
        )
        added = zip(
            [walk.descriptor for walk in features],
            self._normalize_spellings(labels),
            [np.empty(0) if walk.embeddings is None else walk.embeddings[0] for walk in features],
            origins or (None,) * len(features),
            strict=True,
        )
        walks: dict[bytes, _EnrolledWalk] = {}
        for walk in map(_EnrolledWalk._make, [*existing, *added]):
            key = walk.descriptor.tobytes()
            previous = walks.get(key, walk)
            require(
                fold_name(previous.label) == fold_name(walk.label),
                f"the same walk cannot be both {previous.label!r} and {walk.label!r}. "
                f"If {previous.label!r} is wrong and is enrolled, remove it first.",
            )
            walks[key] = walk._replace(label=previous.label, origin=walk.origin or previous.origin)
        if not walks:
            return self
        return replace(
            self,
            descriptors=np.array([walk.descriptor for walk in walks.values()], np.float16),
            labels=tuple(walk.label for walk in walks.values()),
            embeddings=np.array([walk.embedding for walk in walks.values()], np.float16),
            origins=tuple(walk.origin for walk in walks.values()),
        )

    def remove_person(self, label: Label) -> Self:
        """Returns a copy without the walks of `label`, in any spelling that `fold_name` equates."""
        key = fold_name(label)
        indices = [index for index, other in enumerate(self.labels) if fold_name(other) != key]
        if len(indices) == len(self.labels):
            names = {fold_name(person): str(person) for person in self.people}
            similar = [x for x in names if x.endswith(f"/{key}")] or get_close_matches(key, names)
            hint = f"; did you mean {names[similar[0]]!r}?" if similar else ""
            raise InputError(f"{label!r} is not enrolled{hint}")
        return self.select_walks(indices)

    def select_walks(self, indices: list[int]) -> Self:
        """Returns a copy with only the walks at `indices`."""
        origins = self.walk_origins
        return replace(
            self,
            descriptors=self.descriptors[indices],
            labels=tuple(self.labels[index] for index in indices),
            embeddings=self.walk_embeddings[indices],
            origins=tuple(origins[index] for index in indices),
        )

    def has_duplicate_identities(self) -> bool:
        """Returns whether most pairs of labels show the same people, as days or cameras would."""
        classes = encode_labels(self.labels)
        samples = [
            self.descriptors[classes == index][:_MAX_COMPARED_WALKS]
            for index in range(_MAX_COMPARED_LABELS)
        ]
        is_duplicate = [
            is_confident_match(merge_halves(first), second).mean() >= 0.5
            for first, second in combinations(filter(len, samples), 2)
        ]
        return bool(2 * sum(is_duplicate) > len(is_duplicate))

    def fit_ranker(self, shrinkage: float = DEFAULT_SHRINKAGE) -> Ranker:
        """Clusters the walks by view, and fits and calibrates the matchers."""
        check_person_count(len(self.people))
        views = cluster_views(compute_view_features(self.descriptors))
        classes = encode_labels(self.labels)
        matcher = FusionMatcher(shrinkage=shrinkage)
        groups = []
        for view in np.unique(views):
            rows = np.flatnonzero(views == view)
            groups.append(ViewGroup.fit(self.descriptors, rows, classes[rows], matcher))
        groups = calibrate_groups(groups, self.descriptors)
        cross_view_matcher = self.build_cross_view_matcher()
        if cross_view_matcher:
            statistics = cross_view_matcher.compute_impostor_statistics()
            cross_view_matcher = replace(cross_view_matcher, impostor_statistics=statistics)
        return Ranker(self.people, self.descriptors, groups, cross_view_matcher)

    def build_cross_view_matcher(self) -> CrossViewMatcher | None:
        """Returns an uncalibrated matcher of the walks with embeddings, or `None` if none has."""
        rows = np.flatnonzero(self.has_embedding)
        if self.encoder is None or not len(rows):
            return None
        classes = encode_labels(self.labels)
        rows = rows[np.argsort(classes[rows], kind="stable")]
        embeddings = self.walk_embeddings[rows].astype(np.float32)
        return CrossViewMatcher(self.encoder, embeddings, classes[rows])

    def _normalize_spellings(self, labels: Sequence[Label]) -> list[Label]:
        """Returns each label in the spelling under which its person was first enrolled."""
        spellings: dict[str, Label] = {}
        for label in [*self.people, *labels]:
            spellings.setdefault(fold_name(label), label)
        return [spellings[fold_name(label)] for label in labels]


def check_person_count(person_count: int) -> None:
    require(
        person_count >= 2, f"identification needs at least 2 enrolled people, got {person_count}"
    )
