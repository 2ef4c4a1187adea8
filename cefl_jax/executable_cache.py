"""A disk cache of traced shapes and compiled executables, so that a command skips Flax and tracing.

JAX's compilation cache is keyed by the traced program, so a hit still costs the trace. This cache
is keyed by the inputs of the trace: this package's source, the library versions, the settings and
the CPU. That key does not cover user code, so use it only in a process that runs none. Loading an
executable runs native code, so entries live in the user's private cache directory, never with a
model or an index.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cefl_jax import runtime
from reid_core import files, threads

# JAX is imported inside the functions: commands that never need it also create this cache.
if TYPE_CHECKING:
    from jax.stages import Compiled, Lowered
    from jaxtyping import Array, PyTree

_CHECKSUM_BYTES = 32  # Length of the SHA-256 digest at the start of each entry.


class ExecutableCache:
    """The entries in one directory, which only the user must be able to write."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._source_digest = _hash_source_files()

    def get_or_compute[Value](
        self,
        name: str,
        compute: Callable[[], Value],
        to_bytes: Callable[[Value], bytes],
        from_bytes: Callable[[bytes], Value],
    ) -> Value:
        """Returns the cached result of `compute`, and computes and stores it on a miss.

        Args:
            name: The cache key. It must determine every input of `compute`.
            compute: Produces the value.
            to_bytes: Serialises the value. If it raises, the value is not stored.
            from_bytes: Deserialises the value.
        """
        context = repr((name, _describe_environment())).encode()
        key = hashlib.sha256(self._source_digest + context).digest()
        path = self._directory / f"{key.hex()}-traced"
        with contextlib.suppress(Exception):  # A corrupt entry or a disk error is a cache miss.
            entry = path.read_bytes()
            content = entry[_CHECKSUM_BYTES:]
            if entry[:_CHECKSUM_BYTES] == hashlib.sha256(key + content).digest():
                return from_bytes(content)
        value = compute()
        with contextlib.suppress(Exception):
            # After an upgrade during this process, the value may come from a mix of two versions.
            if _hash_source_files() == self._source_digest:
                content = to_bytes(value)
                checksum = hashlib.sha256(key + content).digest()
                files.write_bytes(path, checksum + content, durable=False)
        return value

    def load_or_compile(
        self, name: str, function: Callable[..., Array], *arguments: PyTree
    ) -> Callable[..., Array]:
        """Returns the executable of `function`; except on a single CPU host, `function` itself.

        Args:
            name: Identifies `function` in the cache key.
            function: A `pmap` function that returns one array.
            arguments: Example arguments, which fix the shapes and dtypes.
        """
        import jax
        import numpy as np
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        if jax.default_backend() != "cpu" or jax.process_count() > 1:
            return function
        leaves, input_tree = jax.tree.flatten((arguments, {}))

        def deserialize_executable(content: bytes) -> Compiled:
            executable: Compiled = deserialize_and_load(content, input_tree, jax.tree.structure(0))
            return executable

        def serialize_and_verify(executable: Compiled) -> bytes:
            content: bytes = serialize(executable)[0]
            restored = deserialize_executable(content)
            if not np.array_equal(restored(*arguments), executable(*arguments)):
                raise ValueError("The executable's output changes after serialisation.")
            return content

        return self.get_or_compute(
            repr((name, input_tree, [(leaf.shape, leaf.dtype.name) for leaf in leaves])),
            lambda: _compile_without_jax_cache(function.lower(*arguments)),  # type: ignore[attr-defined]
            serialize_and_verify,
            deserialize_executable,
        )


def _compile_without_jax_cache(lowered: Lowered) -> Compiled:
    """An executable loaded from JAX's cache computes wrong values once it is serialised again."""
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        reset_cache()
        return lowered.compile()
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        reset_cache()


def _hash_source_files() -> bytes:
    digest = hashlib.sha256()
    for package in Path(__file__).parent, Path(files.__file__).parent:
        for path in sorted(package.rglob("*.py")):
            with contextlib.suppress(OSError):  # An editor's lock file is a dangling symlink.
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _describe_environment() -> tuple[object, ...]:
    import jax
    import jaxlib.version
    import numpy as np

    prefixes = ("JAX_", "XLA_", "PJRT_")
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    flax = importlib.util.find_spec("flax")  # Its version is read without importing it.
    flax_version = flax and flax.origin and Path(flax.origin).with_name("version.py").read_bytes()
    versions = (jax.__version__, jaxlib.version.__version__, np.__version__, flax_version)
    return variables, versions, sys.version, runtime.read_cpu_info(), threads.count_usable_cores()
