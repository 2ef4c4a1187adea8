"""Downloads from the Hugging Face Hub, by repository name or by a pinned short name."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from reid_core import log
from reid_core.errors import InputError, require

_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w./-]+))?(:(?P<file>\w[^:]*))?"
)


class HubFile(NamedTuple):
    """One file of a repository, at a branch, tag or commit."""

    repository: str
    file: str = "model.safetensors"
    revision: str = "main"
    sha256: str = ""
    """The expected SHA-256 of the content; empty if it is not pinned."""

    @classmethod
    def parse(cls, name: str) -> "HubFile | None":
        """Parses `OWNER/NAME[@REVISION][:FILE]`. Returns `None` for any other text."""
        match = _HUB_NAME.fullmatch(name)
        return match and cls(**{key: value for key, value in match.groupdict().items() if value})

    def get_url(self) -> str:
        """Returns the URL for a manual download."""
        import huggingface_hub  # Slow to import, and most runs do not need it.

        return huggingface_hub.hf_hub_url(self.repository, self.file, revision=self.revision)


def _pin_osnet_file(file: str, sha256: str) -> HubFile:
    return HubFile("kaiyangzhou/osnet", file, "a5c5cc037c24235cda3b21085b93ad77c9616224", sha256)


_OSNET_SUFFIX = (
    "combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_labelsmooth_flip_jitter.pth"
)
_OSNET_AIN_SUFFIX = "256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter.pth"
SHORT_NAMES = {
    "osnet_x0_25_msmt17": _pin_osnet_file(
        f"osnet_x0_25_msmt17_{_OSNET_SUFFIX}",
        "cf55163d78fc44c62c82f85ab62d39f10438679b5abe8c698ae08cfa84aa6e18",
    ),
    "osnet_x0_5_msmt17": _pin_osnet_file(
        f"osnet_x0_5_msmt17_{_OSNET_SUFFIX}",
        "e96cbd20ee9cc3c6dcc0e8f4fbba8c8069d47647a5a96a59ce381fb785c54f68",
    ),
    "osnet_x1_0_msmt17": _pin_osnet_file(
        f"osnet_x1_0_msmt17_{_OSNET_SUFFIX}",
        "48df972f72887b95cf3b43b3a07c3a7d2398381aea0f9cae64a7ef11d512b727",
    ),
    "osnet_ain_x1_0_msmt17": _pin_osnet_file(
        f"osnet_ain_x1_0_msmt17_{_OSNET_AIN_SUFFIX}",
        "8a07e8da38946f7cee37f4561617bf8b6d2fe8f3a4027852893ea092e46d919f",
    ),
}


def download_file(hub_file: HubFile, *advice: str) -> Path:
    """Downloads a file into the Hub's cache, and returns its path there.

    Args:
        hub_file: The file.
        advice: The last lines of the `InputError` that a failure raises, after the file's URL.
    """
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(
            hub_file.repository, hub_file.file, revision=hub_file.revision
        )
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise InputError(
            f"{hub_file.file} could not be fetched from {hub_file.repository} on the Hugging Face "
            f"Hub ({type(error).__name__}). On any machine, download",
            f"  {hub_file.get_url()}",
            *advice,
        ) from error
    return Path(path)


def download_short_name(name: str) -> Path:
    """Returns the path of a short name's file, after verifying its SHA-256.

    A file that is already in the cache needs no network access.
    """
    hub_file = SHORT_NAMES[name]
    path = _get_cache_path(hub_file)
    if not path.exists():
        log.info(f"Downloading {name}. It was trained on MSMT17, which is for research only.")
        path = download_file(
            hub_file,
            "Then pass that file as the model, or put it, under the same name, in",
            f"  {path.parent}",
        )
    require(
        hashlib.sha256(path.read_bytes()).hexdigest() == hub_file.sha256,
        f"This is not the published {name}, whose SHA-256 is {hub_file.sha256}:",
        f"  {path.resolve()}",
        "Delete it, and it will be downloaded again.",
    )
    return path


def _get_cache_path(hub_file: HubFile) -> Path:
    """Follows the Hub's documented cache layout, in which a commit's files are immutable."""
    from huggingface_hub import constants

    repository = "--".join(["models", *hub_file.repository.split("/")])
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", hub_file.revision, hub_file.file)
