"""Process-wide performance settings. The commands apply them; importing the package does not."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import itertools
import math
import os
import platform
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from reid_core.threads import count_usable_cores, read_cpu_quota

# Parameter numbers of mallopt(3), from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MMAP_THRESHOLD_BYTES = 512 * 2**20  # malloc retains freed blocks up to this size.
_OLD_GLIBC_MMAP_THRESHOLD_BYTES = 32 * 2**20  # The highest value that older glibc accepts.
_MAX_CACHE_BYTES = 2 * 2**30  # Total size of the compilation cache after eviction.
_MAX_CACHE_ENTRIES = 4000  # Files in the compilation cache after eviction.
# Allocations per garbage collection. Importing and tracing create millions of long-lived objects.
_GC_THRESHOLD = 50_000
_MAX_CPU_DEVICES = 8  # Each device holds its own copy of the weights and the optimiser state.


def prepare_process() -> Path | None:
    """Enables JAX's persistent compilation cache, and makes `malloc` retain freed memory.

    Call it before importing JAX.

    Returns:
        The user's private cache directory, or `None` if it cannot be created or is writable by
        other users.
    """
    gc.set_threshold(_GC_THRESHOLD)
    if not _has_accelerator():
        _configure_malloc()
        if math.isfinite(
            read_cpu_quota()
        ):  # XLA would start a thread for each of the host's cores.
            os.environ.setdefault("PJRT_NPROC", str(count_usable_cores()))
    if cache_directory := _create_private_cache_directory():
        _evict_cache_entries(cache_directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return cache_directory


def use_cores_as_devices(batch_sizes: Iterable[int] = ()) -> None:
    """Makes each CPU core a JAX device, for data parallelism. Call it before JAX computes anything.

    XLA's intra-op threads gain almost nothing on the small operations of a re-ID network, whereas
    devices run independently until the gradients are averaged. It does nothing on an accelerator,
    or if the environment already sets a device count.

    Args:
        batch_sizes: The batch sizes of the run. The core count must divide each of them, and 8.
    """
    core_count = count_usable_cores()
    xla_flags = os.getenv("XLA_FLAGS", "")
    is_configured = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in xla_flags
    divides_batches = math.gcd(core_count, _MAX_CPU_DEVICES, *batch_sizes) == core_count
    if divides_batches and not (is_configured or _has_accelerator()):
        # JAX raises once its backend is initialised, as after a config file that computes.
        with contextlib.suppress(RuntimeError):
            if jax := sys.modules.get("jax"):
                jax.config.update("jax_num_cpu_devices", core_count)
            os.environ.update(JAX_NUM_CPU_DEVICES=str(core_count), PJRT_NPROC="1")


@functools.cache
def read_cpu_info() -> str:
    """Returns the CPU's model and feature flags on Linux, and the host's name elsewhere."""
    keys = ("model name", "flags", "CPU part", "Features")
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        first_cpu_lines = itertools.takewhile(str.strip, file)
        if lines := [line for line in first_cpu_lines if line.startswith(keys)]:
            return "".join(lines)
    return f"{platform.node()} {platform.machine()}"


def release_freed_memory() -> None:
    """Returns to the operating system the freed memory that `malloc` has retained."""
    if libc := _load_glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


def _has_accelerator() -> bool:
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return has_plugin and os.getenv("JAX_PLATFORMS") != "cpu"


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _configure_malloc() -> None:
    """Raises the thresholds at which glibc returns freed memory to the kernel: see mallopt(3).

    XLA frees its scratch memory after each CPU step. Mapping it again adds 75% to an OSNet step.
    """
    if not (libc := _load_glibc()):
        return
    for variable, parameter, value in (
        ("MALLOC_ARENA_MAX", _M_ARENA_MAX, 1),  # Only the main arena can hold over 64 MB.
        # The first threshold stays in effect if glibc rejects the second.
        ("MALLOC_MMAP_THRESHOLD_", _M_MMAP_THRESHOLD, _OLD_GLIBC_MMAP_THRESHOLD_BYTES),
        ("MALLOC_MMAP_THRESHOLD_", _M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES),
        ("MALLOC_TRIM_THRESHOLD_", _M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES),
    ):
        if variable not in os.environ:
            libc.mallopt(parameter, value)


def _create_private_cache_directory() -> Path | None:
    """Write access to a cached executable allows code execution, so only the user may have it."""
    try:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        directory = Path(cache_home, "cefl_jax", "xla")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):
        return None
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_shared = sys.platform != "win32" and (status.st_uid != os.geteuid() or others_can_write)
    return directory.absolute() if os.access(directory, os.W_OK) and not is_shared else None


def _evict_cache_entries(directory: Path) -> None:
    """Deletes the least recently used entries. A process that then misses one recompiles it.

    JAX's own size limit takes a lock for every read, and stops storing entries once one lacks its
    `-atime` file, as do all entries that were written without a limit.
    """
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):  # Another process may be evicting concurrently.
            status = entry.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total_bytes = 0
    for entry_count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total_bytes += size
        if total_bytes > _MAX_CACHE_BYTES or entry_count > _MAX_CACHE_ENTRIES:
            with contextlib.suppress(OSError):
                Path(path).unlink()
