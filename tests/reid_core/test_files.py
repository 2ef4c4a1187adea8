import stat
import subprocess
import sys

import pytest

from reid_core import files

KILLED_WRITER = """
import os, sys
from reid_core import files
with files.replace_atomically(sys.argv[1]) as file:
    file.write(b"a person")
    file.flush()
    os._exit(9)
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_file_is_private_and_rewritten_file_keeps_its_mode(tmp_path):
    files.make_private_directory(tmp_path / "run")
    files.write_bytes(path := tmp_path / "run/features", b"1")
    assert (get_mode(path.parent), get_mode(path)) == (0o700, 0o600)
    path.chmod(0o640)
    files.write_bytes(path, b"2")
    assert (get_mode(path), path.read_bytes()) == (0o640, b"2")


def test_write_through_a_symlink_replaces_its_target(tmp_path):
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "link").symlink_to("real")
    files.write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert (
        files.get_file_lock(tmp_path / "link").lock_file
        == files.get_file_lock(tmp_path / "real").lock_file
    )


def test_concurrent_writes_are_atomic(tmp_path):
    path = tmp_path / "out[1]"
    with files.replace_atomically(path) as slow:
        slow.write(b"slow ")
        slow.flush()
        files.write_bytes(path, b"quick")
        assert path.read_bytes() == b"quick"
        slow.write(b"writer")
    assert path.read_bytes() == b"slow writer" and list(tmp_path.iterdir()) == [path]


def test_next_write_deletes_partial_files_of_a_killed_writer(tmp_path):
    path = tmp_path / "out[1]"
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=False)
    assert b"a person" in [leftover.read_bytes() for leftover in tmp_path.iterdir()]
    (tmp_path / ".out[1].partial").write_bytes(b"a person")
    files.write_bytes(path, b"nobody")
    assert list(tmp_path.iterdir()) == [path]


def test_failed_write_keeps_the_old_file(tmp_path):
    files.write_bytes(path := tmp_path / "out", b"old")
    with pytest.raises(ZeroDivisionError), files.replace_atomically(path) as file:
        file.write(bytes(1 // 0))
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
