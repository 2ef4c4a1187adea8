"""Reads safetensors files and PyTorch's three checkpoint formats, without PyTorch.

A checkpoint is a pickle, which may refer to any global. None is ever imported: the few globals that
describe tensors map to the builders here, and every other one to an inert placeholder.
"""

import collections
import dataclasses
import io
import math
import pickle
import re
import struct
import tarfile
import zipfile
from collections.abc import Hashable
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

_STORAGE_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_SAFETENSORS_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle in a file from before PyTorch 1.6.
# Keys under which training scripts nest the state dict, in order of preference.
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "net", "teacher")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|\?xml)", re.IGNORECASE)
_Storages = dict[Hashable, np.ndarray]
_Contents = tuple[Any, _Storages]


@dataclasses.dataclass(eq=False)  # An optimiser uses its tensors as keys.
class _TensorView:
    storage: tuple[Hashable, int]
    """The storage's key, and the element offset of the storage view that the tensor uses."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, storages: _Storages) -> np.ndarray:
        storage = storages[self.storage[0]][self.storage[1] :]
        if math.prod(self.shape) > storage.size:
            raise ValueError("a tensor is larger than its storage")
        byte_offset = self.offset * storage.itemsize
        byte_strides = [stride * storage.itemsize for stride in self.strides]
        return np.ndarray(self.shape, storage.dtype, storage, byte_offset, byte_strides)


class _Parameter:
    """Before PyTorch 1.0, a parameter was pickled as an object with its tensor in its state."""

    def __init__(self, tensor: object = None, *_: object) -> None:
        self.tensor = tensor

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.tensor = state[0] if len(state) == 5 else self.tensor


class _Placeholder(dict[object, object]):
    """Replaces optimisers, NumPy scalars and all other objects pickled with the weights."""

    def _ignore_arguments(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = _ignore_arguments
    __hash__ = object.__hash__  # type: ignore[assignment]  # NumPy scalars may be keys.

    def __call__(self, *args: object) -> "_Placeholder":
        return self


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _TensorView(*args[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        # A new subclass each time, because a pickle can set class attributes.
        is_parameter = (module, name) == ("torch.nn.parameter", "Parameter")
        return type("_Unpickled", (_Parameter if is_parameter else _Placeholder,), {})

    def persistent_load(self, reference: Any) -> object:
        if reference[0] != "storage":
            return self.find_class("", "")
        self.dtypes[reference[2]] = np.dtype(_STORAGE_DTYPES[reference[1]])
        view = reference[5] if len(reference) > 5 else None
        return reference[2], view[1] if view else 0


def read_safetensors(content: bytes) -> dict[str, np.ndarray]:
    """Parses a safetensors file's bytes. Unlike `safetensors.numpy.load`, it supports bfloat16."""
    _reject_failed_download(content)
    return {
        name: np.frombuffer(x["data"], _SAFETENSORS_DTYPES[x["dtype"]]).reshape(x["shape"])
        for name, x in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    }


def read_checkpoint(file_bytes: bytes) -> dict[str, np.ndarray]:
    """Parses the bytes that `torch.save` wrote: a state dict, bare or under a key like `model`."""
    _reject_failed_download(file_bytes)
    is_zip = file_bytes.startswith(b"PK\3\4")
    is_tar = file_bytes[257:262] == b"ustar"
    read_format = _read_zip if is_zip else _read_tar if is_tar else _read_legacy
    try:
        content, storages = read_format(io.BytesIO(file_bytes))
    except (EOFError, struct.error, tarfile.ReadError, zipfile.BadZipFile) as error:
        raise ValueError("it is truncated or corrupt. Download or copy it again.") from error
    content = content if isinstance(content, dict) else {}
    while keys := [
        key for key in _STATE_DICT_KEYS if isinstance(x := content.get(key), dict) and x
    ]:
        content = content.pop(keys[0])
    values = {name: x.tensor if isinstance(x, _Parameter) else x for name, x in content.items()}
    tensors = {str(name): x for name, x in values.items() if isinstance(x, _TensorView)}
    if not tensors:
        raise ValueError("it contains no state dict; save one with torch.save(model.state_dict())")
    return {name: tensor.to_array(storages) for name, tensor in tensors.items()}


def _reject_failed_download(content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if _HTML_START.match(content):
        raise ValueError("it is a web page, not the weights. Download them again, in a browser.")
    if not content:
        raise ValueError("it is empty.")


def _read_zip(file: IO[bytes]) -> _Contents:
    with zipfile.ZipFile(file) as archive:
        directory = archive.namelist()[0].split("/")[0]
        unpickler = _RestrictedUnpickler(io.BytesIO(archive.read(f"{directory}/data.pkl")))
        content = unpickler.load()
        return content, {
            key: np.frombuffer(archive.read(f"{directory}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def _read_legacy(file: IO[bytes]) -> _Contents:
    """Five pickles (magic, protocol, system, content, keys), then the length-prefixed storages."""
    if _RestrictedUnpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch checkpoint")
    for _ in ("protocol", "system"):
        _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file)
    content = unpickler.load()
    keys = _RestrictedUnpickler(file).load()
    return content, {key: _read_storage(file, unpickler.dtypes[key]) for key in keys}


def _read_tar(file: IO[bytes]) -> _Contents:
    """The tar format of 2017, which torchvision's first weights use: storages, tensors, content."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = (archive.extractfile(name) for name in ("storages", "tensors", "pickle"))
        storage_file, tensor_file, content_file = (
            io.BytesIO(x.read() if x else b"") for x in members
        )
    storages: _Storages = {}
    tensors = {}
    for _ in range(_RestrictedUnpickler(storage_file).load()):
        key, _, storage_type = _RestrictedUnpickler(storage_file).load()
        storages[key] = _read_storage(storage_file, np.dtype(_STORAGE_DTYPES[storage_type]))
    for key, root, start, length in _RestrictedUnpickler(storage_file).load():
        storages[key] = storages[root][start : start + length]
    for _ in range(_RestrictedUnpickler(tensor_file).load()):
        key, storage, _ = _RestrictedUnpickler(tensor_file).load()
        (rank,) = struct.unpack("<i4x", tensor_file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", tensor_file.read(16 * rank + 8))
        tensors[key] = _TensorView((storage, 0), offset, tuple(sizes[:rank]), tuple(sizes[rank:]))

    class ContentUnpickler(_RestrictedUnpickler):
        def persistent_load(self, reference: Any) -> object:
            is_class = isinstance(reference, tuple)
            return self.find_class("", "") if is_class else tensors.get(int(reference))

    return ContentUnpickler(content_file).load(), storages


def _read_storage(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    (length,) = struct.unpack("<q", file.read(8))
    if len(content := file.read(length * dtype.itemsize)) < length * dtype.itemsize:
        raise EOFError
    return np.frombuffer(content, dtype)
