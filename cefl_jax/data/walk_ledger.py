"""The hashes of the walks that were written to a directory. Any other file in it is the user's."""

import hashlib
from pathlib import Path

from reid_core import files

_LEDGER_FILE = ".created"


class WalkLedger:
    """`walks/.created`, with the SHA-256 of one walk on each line."""

    def __init__(self, walks_directory: Path) -> None:
        self._path = walks_directory / _LEDGER_FILE
        self._hashes = set(self._path.read_text().split()) if self._path.exists() else set()

    def record_content(self, content: bytes) -> None:
        """Adds a walk. Call it before writing the file, so that an interruption orphans none."""
        self._hashes.add(hashlib.sha256(content).hexdigest())
        text = "".join(f"{digest}\n" for digest in sorted(self._hashes))
        files.write_bytes(self._path, text.encode())

    def contains_file(self, path: Path) -> bool:
        """Returns whether `path` is a file with recorded content."""
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() in self._hashes
