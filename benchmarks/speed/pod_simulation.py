"""Runs a measurement on simulated pods of several sizes, with one process per host."""

import collections
import multiprocessing
import socket
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from cefl_jax import parallel

LAYOUTS = (1, 1), (1, 2), (1, 8), (2, 4)  # Host count, and devices per host.
Measure = Callable[[], dict[str, Any]]


def print_table(measure: Measure) -> None:
    """Prints one row per layout, with each column's maximum over the hosts."""
    for hosts, devices in LAYOUTS:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        join_arguments = [(address, hosts, host) for host in range(hosts)] if hosts > 1 else [()]
        with ProcessPoolExecutor(hosts, multiprocessing.get_context("spawn")) as pool:
            futures = [pool.submit(_measure_on_host, measure, devices, *x) for x in join_arguments]
            host_results = [future.result() for future in futures]
        row = {"Hosts": hosts, "Devices": hosts * devices}
        row |= {name: max(result[name] for result in host_results) for name in host_results[0]}
        heading = [row, ["---:"] * len(row)] if (hosts, devices) == LAYOUTS[0] else []
        for cells in *heading, row.values():
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def get_live_bytes() -> int:
    """Returns the maximum allocated bytes of any device. A shared buffer counts once."""
    buffers = collections.defaultdict(dict)
    for array in jax.live_arrays():
        for shard in array.addressable_shards:
            buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max(sum(sizes.values()) for sizes in buffers.values())


def _measure_on_host(measure: Measure, devices: int, *join_arguments: Any) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if join_arguments:
        parallel.initialize_distributed(*join_arguments)
    result = measure()
    if join_arguments:
        jax.distributed.shutdown()
    return result
