"""Path handling, and atomic writes of owner-only files."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
from etils import epath

from reid_core.errors import InputError, require

_PRIVATE_FILE_MODE = 0o600  # Owner only.
_PRIVATE_DIRECTORY_MODE = 0o700  # Owner only.

FileVersion = tuple[int, int, int] | None
"""A file's inode, modification time and size, or None if it does not exist."""


def is_bucket(path: epath.PathLike) -> bool:
    """Returns whether `path` is a URL in an object store, such as `gs://`."""
    return "://" in str(path)


def parse_path(path: epath.PathLike) -> epath.Path:
    """Parses a user's local path or bucket URL, and expands `~`.

    Raises:
        InputError: If `path` is blank, or its scheme is not supported.
    """
    _reject_blank_path(path)
    try:
        parsed = epath.Path(path).expanduser()
        parsed.exists()
    except (KeyError, ImportError) as error:  # An unknown scheme, or its package is missing.
        raise InputError(
            f"Cannot open {path}. Pass a local path, or a gs:// URL after `pip install gcsfs`."
        ) from error
    return parsed


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Returns the normalised absolute path. It need not exist, and links are not resolved."""
    _reject_blank_path(path)
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _reject_blank_path(path: epath.PathLike) -> None:
    """An unset shell variable would otherwise mean the working directory."""
    require(str(path).strip(), "A path is empty. For the working directory, pass a dot.")


def is_system_file(name: str) -> bool:
    """Returns whether `name` is a hidden file or operating system metadata."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def make_private_directory(path: epath.PathLike) -> None:
    """Creates an owner-only directory. An existing directory keeps its permissions."""
    if is_bucket(path):
        epath.Path(path).mkdir(parents=True, exist_ok=True)
    else:
        Path(path).mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)


def get_file_lock(path: str | os.PathLike[str]) -> filelock.BaseFileLock:
    """Returns the lock to hold during a read-modify-write of `path`. Symbolic links share it."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(target.with_name(f".{target.name}.lock"))


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path` when the block succeeds.

    A new file is owner-only, because it describes people. A replaced file keeps its permissions.

    Args:
        path: The target. If it is a symbolic link, the file that it points to is replaced.
        durable: Whether to `fsync`. Otherwise a power failure may leave the file empty, which is
            acceptable for a cache.

    Yields:
        The temporary file, open for binary writing.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        delete_partial_files(target.parent, target.name)
    partial_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    with _lock_partial_file(partial_path):
        with open(partial_path, "xb", opener=_open_private) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial_path)
        partial_path.replace(target)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, _PRIVATE_FILE_MODE)


@contextlib.contextmanager
def _lock_partial_file(partial_path: Path) -> Iterator[None]:
    """Locks a partial file while it is written, and then deletes it. A kill releases the lock."""
    lock_path = Path(f"{partial_path}.lock")
    lock = filelock.FileLock(lock_path).acquire(blocking=False)
    try:
        with lock:
            yield
    finally:
        partial_path.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)


def delete_partial_files(directory: Path, name: str = "") -> None:
    """Deletes the partial files of interrupted writes, which may contain deleted people.

    Args:
        directory: The directory to clean. It need not exist.
        name: The name of the target file. By default, every target's partial files are deleted.
    """
    # Version 0.1.0 wrote no random token. Only `name` distinguishes its files from others'.
    stem = rf"{re.escape(name)}(\.[0-9a-f]{{8}})?" if name else r".+\.[0-9a-f]{8}"
    for partial_path in directory.glob(".*.partial"):
        if re.fullmatch(rf"\.{stem}\.partial", partial_path.name, re.DOTALL):
            with contextlib.suppress(filelock.Timeout), _lock_partial_file(partial_path):
                pass


def read_file_version(path: Path) -> FileVersion:
    """Returns a value that changes when the file is written or replaced."""
    status = path.stat() if path.is_file() else None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if status else None


def check_replaceable(path: Path, is_own_file: bool) -> None:
    """Raises `InputError` if `path` exists, even as a broken link, and `is_own_file` is false."""
    require(
        is_own_file or not os.path.lexists(path),
        f"{path} exists, and this command did not create it. Move it elsewhere, and run again.",
    )


def write_bytes(path: epath.PathLike, content: bytes, durable: bool = True) -> None:
    """Writes a local file or a bucket object atomically. `durable` selects `fsync`."""
    if is_bucket(path):  # Object writes are atomic.
        epath.Path(path).write_bytes(content)
        return
    with replace_atomically(path, durable) as file:
        file.write(content)


def write_json(path: epath.PathLike, content: object) -> None:
    """Writes `content` atomically as strict JSON, which has no NaN or infinity."""
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: epath.PathLike) -> Any:
    """Returns the value in a JSON file. Raises `InputError` if it is malformed."""
    try:
        return json.loads(epath.Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def read_versioned_json(path: epath.PathLike, max_version: int) -> dict[str, Any]:
    """Returns the JSON object in `path`, whose `format` must be at most `max_version`."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by cefl-jax: it has no format number.")
    check_format_version(path, content["format"], max_version)
    return content


def check_format_version(path: epath.PathLike, version: int, max_version: int) -> None:
    """Raises `InputError` if the format `version` of `path` exceeds `max_version`."""
    if version > max_version:
        raise InputError(
            f"{path} has format {version}, from a later release; this one reads up to "
            f"{max_version}. Upgrade cefl-jax."
        )
