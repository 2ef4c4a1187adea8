"""A dataset's walks as a sequence that reads them on demand, and caches transformers' outputs."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reid_core import log
from reid_core.errors import InputError, require
from reid_core.threads import map_in_threads
from topo_gait.data.sources import WalkSource, group_into_batches, read_batch, read_source
from topo_gait.data.walks import add_error_location, decode_walk
from topo_gait.errors import UnusableWalk
from topo_gait.experiments.cache import hash_contents, read_cache_entry, write_cache_entry
from topo_gait.experiments.fingerprints import compute_object_fingerprint

type Sample = np.ndarray | list[Sample]
"""A transformer's output for one walk."""

_CACHE_SUBDIRECTORY = "transformers"  # It has one cache per fingerprint.
_ROOT_KEY = "sample"  # A stored key. Item `i` of the list at `KEY` is at `KEY/i`.


class LazyWalks(Sequence[np.ndarray]):
    """A sequence of `(t, h, w)` masks. A slice, a mask or an index array selects a subsequence.

    Args:
        hashed_sources: Each walk's files, and the hash of their contents.
        cache_directory: The feature cache.
    """

    def __init__(self, hashed_sources: list[tuple[WalkSource, str]], cache_directory: Path) -> None:
        self._hashed_sources = hashed_sources
        self._cache_directory = cache_directory

    def __len__(self) -> int:
        return len(self._hashed_sources)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            source = self._hashed_sources[index][0]
            return decode_walk(source, read_source(source))
        selected = [self._hashed_sources[row] for row in np.arange(len(self))[index]]
        return LazyWalks(selected, self._cache_directory)

    def transform_each(self, steps: Sequence[Any]) -> list[Sample | UnusableWalk]:
        """Applies transformers to one walk at a time, unless the cache has the result.

        Args:
            steps: Stateless or fitted transformers, whose fingerprint is the cache key.

        Returns:
            Each walk's output, or the `UnusableWalk` that it raised.
        """
        fingerprint = compute_object_fingerprint(list(steps))
        directory = self._cache_directory / _CACHE_SUBDIRECTORY / str(fingerprint)
        hash_by_source = dict(self._hashed_sources)
        results: dict[WalkSource, Sample | UnusableWalk] = {}
        for source, content_hash in self._hashed_sources:
            if entry := read_cache_entry(directory, content_hash):
                results[source] = _unflatten_sample(entry, _ROOT_KEY)
        is_thread_safe = all(type(step).__module__.startswith("topo_gait.") for step in steps)
        lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()

        def process_batch(batch: list[WalkSource]) -> None:
            for source, contents in read_batch(batch):
                try:
                    with add_error_location(source):
                        is_unchanged = hash_contents(contents) == hash_by_source[source]
                        require(is_unchanged, "the walk changed during the run")
                        frames = decode_walk(source, contents)
                        with lock:
                            results[source] = sample = _transform_walk(steps, frames)
                except UnusableWalk as error:
                    results[source] = error
                    continue
                if fingerprint:
                    tensors = dict(_flatten_sample(sample, _ROOT_KEY))
                    write_cache_entry(directory, hash_by_source[source], tensors)

        if batches := group_into_batches(x for x in hash_by_source if x not in results):
            progress = map_in_threads(process_batch, batches)
            list(log.track_progress(progress, len(batches), "Transforming walks"))
        return [results[source] for source, _ in self._hashed_sources]


def stack_samples(samples: Sequence[Sample]) -> np.ndarray:
    """Stacks arrays of equal shape. Other samples give an `(n,)` array of objects."""
    shapes = {sample.shape if isinstance(sample, np.ndarray) else None for sample in samples}
    if len(shapes) == 1 and None not in shapes:
        return np.array(samples)
    return np.fromiter(samples, object, len(samples))


def _transform_walk(steps: Sequence[Any], frames: np.ndarray) -> Sample:
    batch: Any = [np.array(frames)]  # A writable copy.
    for step in steps:
        batch = step.transform(batch)
    if hasattr(batch, "toarray"):
        batch = batch.toarray()
    if not isinstance(batch, list | tuple):
        batch = np.asarray(batch)
    if getattr(batch, "ndim", 1) == 0 or len(batch) != 1:
        is_array = isinstance(batch, np.ndarray)
        actual = f"the shape {np.shape(batch)}" if is_array else f"{len(batch)} rows"
        raise InputError(
            f"{type(steps[-1]).__name__}.transform takes a list of walks, and must return one row "
            f"per walk; for a list of 1 it returned {actual}"
        )
    return _to_sample(batch[0])


def _to_sample(output: Any) -> Sample:
    if isinstance(output, list | tuple) and not all(map(np.isscalar, output)):
        return [_to_sample(item) for item in output]
    array = np.array(output, ndmin=1)  # A copy, because a transformer may reuse its buffer.
    require(
        array.dtype.kind in "buif",
        "transform must return real arrays or nested lists of them, got a "
        f"{type(output).__name__} of dtype {array.dtype}",
    )
    return array


def _flatten_sample(sample: Sample, key: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the arrays by key. Each list is stored as its length, at `KEY/`."""
    if isinstance(sample, np.ndarray):
        yield key, sample
        return
    yield f"{key}/", np.array([len(sample)])
    for index, item in enumerate(sample):
        yield from _flatten_sample(item, f"{key}/{index}")


def _unflatten_sample(tensors: dict[str, np.ndarray], key: str) -> Sample:
    if key in tensors:
        return tensors[key]
    return [_unflatten_sample(tensors, f"{key}/{index}") for index in range(tensors[f"{key}/"][0])]
