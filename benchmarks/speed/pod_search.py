"""Per-device memory and work of a sharded k-NN search, on simulated accelerators.

    python -m benchmarks.speed.pod_search [--features 1000000] [--width 64]

It starts the real all-pairs search, and stops at the third gallery tile. The matrix multiplications
would take hours on a CPU, so each is replaced by a copy of its input. `Live` is the memory in use
on the fullest device, and `Scratch` is XLA's temporary memory for the real executable.
"""

import argparse
import collections
import contextlib
import functools
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.speed.pod_simulation import get_live_bytes, print_table
from cefl_jax import parallel
from cefl_jax.retrieval.neighbours import top_k

NEIGHBOUR_COUNT = 31
LAST_TILE = 3  # The gallery tile at which the search is stopped.


class _StopError(Exception):
    pass


def measure_search(shape: tuple[int, int]) -> dict[str, int]:
    features = np.random.default_rng(0).random(shape, np.float32)
    block_counts = collections.Counter()
    result = {}
    original_map = parallel.LocalDevices.compile_shard_map

    def record_merge(devices: parallel.LocalDevices, merge: Any, split: Any, copied: Any) -> Any:
        block_counts[int(copied[-1])] += 1  # Keyed by the tile's start index.
        if len(block_counts) < LAST_TILE:
            return jax.tree.map(lambda x: x.copy(), split[0])
        result.update(
            {"Query blocks per device": block_counts[0], "Live, MB": get_live_bytes() // 10**6}
        )
        executable = original_map(devices, merge).lower(split, copied).compile()
        result["Scratch, MB"] = executable.memory_analysis().temp_size_in_bytes // 10**6
        raise _StopError

    with (
        mock.patch.object(parallel, "is_cpu_backend", lambda: False),
        mock.patch.object(
            parallel.LocalDevices,
            "compile_shard_map",
            lambda *x: functools.partial(record_merge, *x),
        ),
        contextlib.suppress(_StopError),
    ):
        top_k(features, features, NEIGHBOUR_COUNT, across_hosts=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--features", type=int, default=1_000_000, help="over 32,768")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    print_table(functools.partial(measure_search, (options.features, options.width)))


if __name__ == "__main__":
    main()
