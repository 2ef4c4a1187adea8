"""The feature cache: a file per walk, named by content hash, with a tensor per feature key."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from reid_core.files import write_bytes
from topo_gait.settings import SignatureSettings

_CACHE_VERSION = 1  # Increment it whenever the values of an existing feature change.


def hash_contents(contents: list[bytes]) -> str:
    hasher = hashlib.sha256()
    for content in contents:
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.hexdigest()


def format_signature_key(settings: SignatureSettings) -> str:
    """Returns a signature's feature key. This text is part of the cache format."""
    # Release 0.1.0 had no `counting`, and counted as "text" does.
    counting = "" if settings.counting == "text" else f", counting={settings.counting!r}"
    return (
        f"SignatureSettings(centre={settings.centre!r}, body_rows={settings.body_rows!r}, "
        f"planes={settings.planes!r}, windows={settings.windows!r}, "
        f"fixed_frame={settings.fixed_frame!r}, root_of_rate={settings.root_of_rate!r}{counting})"
    )


def read_cache_entry(directory: Path, content_hash: str) -> dict[str, np.ndarray]:
    """Returns a walk's cached features by key. A missing or corrupt entry is empty."""
    try:
        return safetensors.numpy.load(_get_entry_path(directory, content_hash).read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError):
        return {}


def write_cache_entry(directory: Path, content_hash: str, features: dict[str, np.ndarray]) -> None:
    tensors = {key: np.ascontiguousarray(feature) for key, feature in features.items()}
    path = _get_entry_path(directory, content_hash)
    write_bytes(path, safetensors.numpy.save(tensors), durable=False)


def _get_entry_path(directory: Path, content_hash: str) -> Path:
    return directory / f"v{_CACHE_VERSION}" / f"{content_hash}.safetensors"
