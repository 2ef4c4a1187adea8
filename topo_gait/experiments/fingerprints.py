"""Hashes an estimator together with the code and the data that it can reach.

Your own functions and classes are hashed by bytecode, with their defaults, closures, globals and
imports. Installed code is hashed by name, and by its package's source files.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from topo_gait.experiments.cache import hash_contents

_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PROJECT_PACKAGES = ("topo_gait", "reid_core", "cefl_jax")  # Libraries even in a checkout.
_SCALAR_TYPES = (types.NoneType, bool, int, float, complex, types.EllipsisType)
_DESCRIPTOR_TYPES = (types.GetSetDescriptorType, types.MemberDescriptorType)
_MAX_PATH_LENGTH = 4096  # Characters. A longer string is not looked up as a file.


def compute_object_fingerprint(value: object, include_environment: bool = True) -> str | None:
    """Returns a hash that changes whenever the behaviour of `value` can have changed.

    Args:
        value: An estimator, or any other object.
        include_environment: Whether to include the source of the libraries that `value` names,
            and the size and modification time of the files that its strings and paths name.

    Returns:
        A SHA-256 in hexadecimal, or `None` if `value` reaches state that cannot be inspected.
    """
    try:
        return _Hasher(include_environment).hash_value(value)
    except Exception:  # An object's `__reduce_ex__` can raise anything.
        return None


class _Hasher:
    def __init__(self, include_environment: bool) -> None:
        self._include_environment = include_environment
        # Each value is retained, so that its ID is not reused.
        self._hash_by_id: dict[int, tuple[object, str]] = {}

    def hash_value(self, value: Any) -> str:
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if id(value) not in self._hash_by_id:
            self._hash_by_id[id(value)] = value, f"cycle {len(self._hash_by_id)}"
            contents = [type(value).__qualname__.encode()]
            for part in self._iter_parts(value):
                contents.append(part if type(part) is bytes else self.hash_value(part).encode())
            self._hash_by_id[id(value)] = value, hash_contents(contents)
        return self._hash_by_id[id(value)][1]

    def _iter_parts(self, value: Any) -> Iterator[object]:
        """Yields the bytes and the objects that determine `value`."""
        if type(value) is bytes:
            yield value
        elif type(value) is str or isinstance(value, Path):
            yield str(value).encode(errors="backslashreplace")
            if self._include_environment and len(str(value)) < _MAX_PATH_LENGTH:
                yield _describe_file(str(value))
        elif type(value) in (tuple, list):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted(map(self.hash_value, value))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, value.tobytes())
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names)
            yield from (value.co_varnames, value.co_argcount, value.co_flags)
        elif isinstance(value, types.FunctionType):
            yield from self._iter_function_parts(value)
        elif isinstance(value, type | types.ModuleType):
            yield from self._iter_namespace_parts(value)
        else:
            yield from self._iter_instance_parts(value)

    def _iter_function_parts(self, function: types.FunctionType) -> Iterator[object]:
        module_name = function.__globals__.get("__name__", "")
        if _is_library(module_name):
            yield from self._iter_library_parts(module_name, function.__code__.co_qualname)
        else:
            yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
            yield from _iter_referenced_values(function.__code__, function.__globals__)
            yield vars(function)
        # A library's decorator, such as `jax.vmap`, holds your function in its closure.
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is unassigned.
                yield cell.cell_contents

    def _iter_namespace_parts(self, namespace: type | types.ModuleType) -> Iterator[object]:
        module_name = namespace.__module__ if isinstance(namespace, type) else namespace.__name__
        if _is_library(module_name):
            yield from self._iter_library_parts(module_name, namespace.__name__)
            return
        yield getattr(namespace, "__bases__", ())
        if self._include_environment and (path := vars(namespace).get("__file__")):
            # A compiled extension has no bytecode.
            yield b"" if path.endswith(".py") else _describe_file(path)
        for name, member in list(vars(namespace).items()):
            is_bookkeeping = name.startswith(("__", "_abc_")) and not (
                isinstance(member, types.FunctionType) and not name.startswith("__annotate")
            )
            if not is_bookkeeping and not isinstance(member, _DESCRIPTOR_TYPES):
                yield from (name, member)

    def _iter_instance_parts(self, value: Any) -> Iterator[object]:
        yield type(value)
        if isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif hasattr(value, "__wrapped__") and _is_library(type(value).__module__):
            yield value.__wrapped__  # As from `jax.jit`, `numba.njit` or `staticmethod`.
        else:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # The name of a global, such as a built-in function.
                module_name = getattr(value, "__module__", None) or "builtins"
                yield from self._iter_library_parts(module_name, reduced)
            else:
                yield from (list(x) if isinstance(x, Iterator) else x for x in reduced)

    def _iter_library_parts(self, module_name: str, name: str) -> Iterator[object]:
        yield f"{module_name} {name}".encode()
        if self._include_environment:
            yield _hash_package(module_name.partition(".")[0]).encode()


def _iter_referenced_values(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """Yields the globals that `code` reads, and the modules that it imports when it runs."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield namespace.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, names = (operand.argval for operand in instructions[index - 2 : index])
            with contextlib.suppress(ImportError):
                yield __import__(instruction.argval, namespace, None, names, level)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_referenced_values(constant, namespace)


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in _PROJECT_PACKAGES or package in sys.builtin_module_names:
        return True
    module = sys.modules.get(package) if package != "__main__" else None
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    return all(path.startswith(_LIBRARY_DIRECTORIES) for path in paths)


@functools.cache
def _hash_package(name: str) -> str:
    """Hashes the source, because a package can be reinstalled under the same version."""
    if name in sys.stdlib_module_names:
        return sys.version
    module = sys.modules.get(name)
    paths = [path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*.py")]
    if filename := getattr(module, "__file__", None):
        paths.append(Path(filename))
    hasher = hashlib.sha256(str(getattr(module, "__version__", "")).encode())
    for path in sorted(paths):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


def _describe_file(path: str) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for long names before 3.14.)
        return b""
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()
