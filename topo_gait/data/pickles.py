"""Reads a pickled NumPy array without executing code from the file.

Even NumPy's own constructors can be made to build object arrays from raw pointers. The unpickler
therefore calls inert stubs that record their arguments, and the array is built from those.
"""

import io
import pickle
from typing import Any

import numpy as np

from reid_core.errors import InputError, require
from topo_gait.preprocessing.masks import stack_frames

_ALLOWED_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _RecordedCall:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        is_allowed = module.partition(".")[0] == "numpy" and name in _ALLOWED_NUMPY_NAMES
        require(is_allowed, f"the pickle refers to {module}.{name}; only NumPy arrays are accepted")
        # A new subclass each time, so that one file cannot modify the class that the next uses.
        return type(name, (_RecordedCall,), {})


def read_pickled_array(content: bytes) -> np.ndarray:
    """Decodes an array or a list of frames, saved with pickle protocol 3 or later."""
    try:
        loaded = _InertUnpickler(io.BytesIO(content)).load()
        if isinstance(loaded, list):
            return stack_frames([_build_array(call) for call in loaded])
        return _build_array(loaded)
    except InputError:
        raise
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise InputError(f"the file is not a pickled array ({error})") from error


def _build_array(call: _RecordedCall) -> np.ndarray:
    if call.state is None:
        data, dtype_call, shape, order = call.arguments
    else:
        _, shape, dtype_call, is_fortran, data = call.state
        order = "F" if is_fortran else "C"
    dtype = np.dtype(str(dtype_call.arguments[0])).newbyteorder(dtype_call.state[1])
    require(dtype.kind in "buif", f"the array must have a numeric dtype, got {dtype}")
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()
