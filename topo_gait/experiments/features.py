"""Extracts the features of every walk in a dataset, in one pass for all methods."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from reid_core import log
from reid_core.errors import InputError
from reid_core.threads import map_in_threads
from topo_gait.data.layout import Record
from topo_gait.data.sources import WalkSource, group_into_batches, read_batch
from topo_gait.data.walks import decode_walk
from topo_gait.errors import UnusableWalk
from topo_gait.experiments.cache import hash_contents, read_cache_entry, write_cache_entry
from topo_gait.experiments.lazy_walks import LazyWalks, stack_samples
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence

type FeatureExtractor = Callable[[SilhouetteSequence], np.ndarray]

WALKS_KEY = "walks"  # In `WalkTable.features`, of the walks themselves as `LazyWalks`.
# Stored keys in a cache entry.
_FRAME_COUNTS_KEY = "frames kept and dropped"
_VALIDATED_KEY = "checked for part labels and second walkers"  # Absent in entries from 0.1.0.


@dataclass(frozen=True)
class WalkTable:
    """Walks as columns. Every array has one row per walk."""

    person: np.ndarray
    walk: np.ndarray
    view: np.ndarray
    features: dict[str, Any]  # By feature key: arrays, and the `LazyWalks`.

    @classmethod
    def from_records(cls, records: list[Record], features: dict[str, np.ndarray]) -> Self:
        person, walk, view = np.array([record.key for record in records]).T
        return cls(person, walk, view, features)

    def select_rows(self, mask: np.ndarray) -> Self:
        if mask.all():
            return self
        features = {key: values[mask] for key, values in self.features.items()}
        return type(self)(self.person[mask], self.walk[mask], self.view[mask], features)


class DatasetFeatures(NamedTuple):
    """The result of `extract_dataset_features`."""

    walks: WalkTable  # The usable walks.
    records: list[Record]  # The records of those walks.
    errors: dict[str, str]  # The reason for each unusable walk, by its name.
    kept_frame_count: int
    dropped_frame_count: int
    content_hash: str  # Of all the files that were read.


class _WalkResult(NamedTuple):
    content_hash: str
    features: dict[str, np.ndarray]  # Empty if the walk is unusable, or was only hashed.
    error: str = ""


def extract_dataset_features(
    records: list[Record],
    extractors: dict[str, FeatureExtractor],
    cache_directory: Path,
    hash_only: Set[Record] = frozenset(),
) -> DatasetFeatures:
    """Computes each feature of each walk, or reads it from the cache.

    Args:
        records: The walks.
        extractors: The function for each feature key.
        cache_directory: The feature cache.
        hash_only: Records that contribute only to the content hash.

    Returns:
        The usable walks' features, and the errors of the others.
    """
    hash_only_sources = {record.source for record in hash_only}

    def process_batch(batch: list[WalkSource]) -> dict[WalkSource, _WalkResult]:
        return {
            source: _WalkResult(hash_contents(contents), {})
            if source in hash_only_sources
            else _process_walk(source, contents, extractors, cache_directory)
            for source, contents in read_batch(batch)
        }

    batches = map_in_threads(process_batch, group_into_batches(record.source for record in records))
    items = (item for batch in batches for item in batch.items())
    results = dict(log.track_progress(items, len(records), "Extracting features"))
    errors = {
        _format_walk_name(record): results[record.source].error
        for record in records
        if results[record.source].error
    }
    usable = [record for record in records if results[record.source].features]
    _check_any_usable(usable, errors)
    features = {
        key: np.stack([results[record.source].features.pop(key) for record in usable])
        for key in [*extractors, _FRAME_COUNTS_KEY]
    }
    kept_count, dropped_count = features.pop(_FRAME_COUNTS_KEY).sum(axis=0).tolist()
    walk_hashes = [results[record.source].content_hash.encode() for record in records]
    walks = WalkTable.from_records(usable, features)
    hashed_sources = [(record.source, results[record.source].content_hash) for record in usable]
    walks.features[WALKS_KEY] = LazyWalks(hashed_sources, cache_directory)
    return DatasetFeatures(
        walks, usable, errors, kept_count, dropped_count, hash_contents(walk_hashes)
    )


def add_transformer_feature(
    dataset: DatasetFeatures, key: str, steps: list[Any]
) -> DatasetFeatures:
    """Adds the output of stateless `steps` as the feature `key`. Unusable walks are dropped."""
    outputs = dataset.walks.features[WALKS_KEY].transform_each(steps)
    is_usable = np.array([not isinstance(output, UnusableWalk) for output in outputs])
    errors = dataset.errors | {
        _format_walk_name(dataset.records[row]): f"{key}: {outputs[row].__cause__}"
        for row in np.flatnonzero(~is_usable)
    }
    records = list(compress(dataset.records, is_usable))
    _check_any_usable(records, errors)
    walks = dataset.walks.select_rows(is_usable)
    features = walks.features | {key: stack_samples(list(compress(outputs, is_usable)))}
    return dataset._replace(walks=replace(walks, features=features), records=records, errors=errors)


def _format_walk_name(record: Record) -> str:
    return "/".join(filter(None, record.key))


def _check_any_usable(usable: list[Record], errors: dict[str, str]) -> None:
    if not usable:
        name, error = next(reversed(errors.items()))
        raise InputError(f"no walk is usable; {name}: {error}")


def _process_walk(
    source: WalkSource,
    contents: list[bytes],
    extractors: dict[str, FeatureExtractor],
    cache_directory: Path,
) -> _WalkResult:
    content_hash = hash_contents(contents)
    entry = read_cache_entry(cache_directory, content_hash)
    if _VALIDATED_KEY not in entry or extractors.keys() - entry.keys():
        try:
            sequence = preprocess_walk(decode_walk(source, contents))
            if not _is_entry_valid(entry, extractors, sequence):
                entry = {}
            for key in extractors.keys() - entry.keys():
                feature = extractors[key](sequence)
                entry[key] = feature.astype(np.float32) if feature.itemsize > 4 else feature
        except UnusableWalk as error:
            return _WalkResult(content_hash, {}, str(error))
        entry[_FRAME_COUNTS_KEY] = np.array([len(sequence.masks), sequence.dropped_frame_count])
        entry[_VALIDATED_KEY] = np.ones(1, bool)
        write_cache_entry(cache_directory, content_hash, entry)
    return _WalkResult(content_hash, {key: entry[key] for key in [*extractors, _FRAME_COUNTS_KEY]})


def _is_entry_valid(
    entry: dict[str, np.ndarray],
    extractors: dict[str, FeatureExtractor],
    sequence: SilhouetteSequence,
) -> bool:
    """Release 0.1.0 decoded some masks wrongly, so one feature of its entries is recomputed."""
    key, extractor = next(iter(extractors.items()))
    return _VALIDATED_KEY in entry or (
        key in entry and np.allclose(entry[key], extractor(sequence), atol=1e-3)
    )
