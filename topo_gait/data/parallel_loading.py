"""Loads and preprocesses walks in a thread pool, retaining only their features."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from reid_core import log
from reid_core.errors import require
from reid_core.threads import map_in_threads
from topo_gait.data.sources import WalkSource, group_into_batches, read_batch
from topo_gait.data.walks import add_error_location, decode_walk
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence


def map_walks[Result](
    sources: Collection[WalkSource], function: Callable[[WalkSource, SilhouetteSequence], Result]
) -> Iterator[tuple[WalkSource, Result]]:
    """Applies `function` to each preprocessed walk. Unusable walks are logged and skipped.

    Args:
        sources: The walks to read.
        function: Takes a walk's source and silhouettes. It may raise `UnusableWalk`.

    Yields:
        Each usable walk's source and result, in an unspecified order.
    """
    frame_counts = []

    def process_batch(batch: list[WalkSource]) -> list[tuple[WalkSource, Result]]:
        results = []
        for source, contents in read_batch(batch):
            try:
                with add_error_location(source):
                    sequence = preprocess_walk(decode_walk(source, contents))
                    results.append((source, function(source, sequence)))
                frame_counts.append((len(sequence.masks), sequence.dropped_frame_count))
            except UnusableWalk as error:
                log.warn(f"Skipped {error}")
        return results

    batches = group_into_batches(sources)
    for results in log.track_progress(
        map_in_threads(process_batch, batches), len(batches), "Processing walks"
    ):
        yield from results
    require(frame_counts, "no walk is usable")
    log_dropped_frames(*np.sum(frame_counts, axis=0))


def log_dropped_frames(kept_count: int, dropped_count: int) -> None:
    if dropped_count:
        log.info(
            f"Dropped {dropped_count} of {kept_count + dropped_count} frames as blank or showing "
            "part of a body."
        )
