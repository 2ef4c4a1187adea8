"""Versioned safetensors files, for galleries and view metrics. Reading one executes no code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.numpy

from reid_core.errors import InputError, require


class TensorReader(Protocol):
    """An open safetensors file."""

    def metadata(self) -> dict[str, str]: ...

    def keys(self) -> list[str]: ...

    def get_tensor(self, name: str) -> np.ndarray: ...


class TensorFileFormat(NamedTuple):
    """A file format whose header stores its name and version.

    Attributes:
        name: The format's name, in headers and error messages.
        version: The version that is written. Every version up to it can be read.
        command: The command that creates such a file, for error messages.
    """

    name: str
    version: int
    command: str

    @contextmanager
    def open_file(self, path: Path) -> Iterator[TensorReader]:
        """Opens `path`. Raises `InputError` if it has another format or a later version."""
        require(path.is_file(), f"{path} is not a {self.name} file; `{self.command}` creates one")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                require(
                    header.get("format") == f"topo-gait {self.name}", f"{path} is not a {self.name}"
                )
                require(
                    header.get("version") in [*map(str, range(1, self.version + 1))],
                    f"{path} is a version {header.get('version')} {self.name}, from a later "
                    f"release; this release reads up to version {self.version}. Upgrade cefl-jax.",
                )
                yield file
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is not a {self.name}, or is corrupt ({error})") from error

    def check_output_path(self, path: Path) -> None:
        """Raises `InputError` if writing to `path` would overwrite a file of another format."""
        if path.exists():
            with self.open_file(path):
                pass

    def write_file(
        self, path: Path, tensors: dict[str, np.ndarray], header: dict[str, str]
    ) -> None:
        """Writes `tensors` and `header` atomically. Only a file of this format is overwritten."""
        from reid_core import files  # Slow to import, and `identify` writes nothing.

        self.check_output_path(path)
        header = {"format": f"topo-gait {self.name}", "version": str(self.version), **header}
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        files.write_bytes(path, safetensors.numpy.save(contiguous, header))
