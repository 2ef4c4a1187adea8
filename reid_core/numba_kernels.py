"""Compiles Numba kernels."""

import os
from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles `function` with Numba, releasing the GIL and caching on disk if possible.

    Args:
        function: The function to compile on its first call.
        **options: Passed to `numba.njit`.

    Returns:
        Numba's dispatcher. It is untyped, because kernels mix NumPy scalars with Python's.
    """
    # Without a home directory, Numba would create a cache directory named "~".
    has_home = os.path.expanduser("~") != "~"  # noqa: PTH111
    try:
        return numba.njit(cache=has_home, nogil=True, **options)(function)
    except RuntimeError:  # Neither the installation nor the home directory is writable.
        return numba.njit(nogil=True, **options)(function)
