"""Downloads the default detector once: YOLOX-nano (Ge et al., 2021), under Apache-2.0."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from reid_core import files, log
from reid_core.errors import InputError, require

URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx"
SHA256 = "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d"
_MAX_BYTES = 2**24  # The file has 3.7 MB.
_TIMEOUT_SECONDS = 30


def fetch_default_detector() -> Path:
    """Returns the verified ONNX file in the user's cache, after downloading it if it is absent.

    Raises:
        InputError: If the download fails, or the file does not have the published SHA-256.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(cache_home, "cefl_jax", "detectors", "yolox_nano.onnx")
    if not path.exists():
        files.write_bytes(path, _download_detector(path))
    require(
        hashlib.sha256(path.read_bytes()).hexdigest() == SHA256,
        f"{path} is not the published YOLOX-nano, whose SHA-256 is {SHA256}.",
        "Delete it, and it will be downloaded again.",
    )
    return path


def _download_detector(path: Path) -> bytes:
    log.info("Downloading the YOLOX-nano detector (Apache-2.0, 3.7 MB).")
    advice = (
        "On any machine, download",
        f"  {URL}",
        "Then pass that file as --detector, or save it as",
        f"  {path}",
    )
    try:
        with urllib.request.urlopen(URL, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(_MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download the detector: {error}.", *advice) from error
    require(
        hashlib.sha256(content).hexdigest() == SHA256,
        f"The downloaded detector does not have the published SHA-256, {SHA256}.",
        *advice,
    )
    return content
