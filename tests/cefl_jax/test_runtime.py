import os
import platform
import subprocess
import sys

import pytest

from reid_core import threads

needs_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="malloc is configured only on glibc"
)
PRINT_RETAINED_MEGABYTES = """
def read_resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
before = read_resident_megabytes()
size = 100 << 20
b"x" * size
print(read_resident_megabytes() - before)
runtime.release_freed_memory()
print(read_resident_megabytes() - before)
"""
RUN_WITH_MEMORY_LIMIT = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9,) * 2)
os.environ["PJRT_NPROC"] = "1"  # As on two cores: each thread's stack counts.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
from cefl_jax.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
PRINT_CACHE_DIRECTORY = "print(os.getenv('JAX_COMPILATION_CACHE_DIR', ''))"


@pytest.fixture
def run_script(tmp_path):
    def run_python(script, **settings):
        prepare = "import os; from cefl_jax import runtime; runtime.prepare_process()\n"
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
        environment = inherited | {"XDG_CACHE_HOME": str(tmp_path)} | settings
        command = [sys.executable, "-c", prepare + script]
        return subprocess.check_output(command, env=environment, text=True).split()

    return run_python


@needs_glibc
def test_malloc_retains_freed_memory_until_release(run_script):
    retained, after_release = map(int, run_script(PRINT_RETAINED_MEGABYTES, JAX_PLATFORMS="cpu"))
    assert retained > 90 and after_release < 10


@needs_glibc
def test_malloc_is_not_configured_with_an_accelerator_or_a_user_override(run_script, tmp_path):
    (tmp_path / "libtpu.py").touch()
    with_tpu = os.pathsep.join([str(tmp_path), *sys.path])
    for settings in {"PYTHONPATH": with_tpu}, {"MALLOC_MMAP_THRESHOLD_": "1000000"}:
        assert int(run_script(PRINT_RETAINED_MEGABYTES, **settings)[0]) < 10


def test_cache_is_disabled_if_its_directory_cannot_be_created(run_script, tmp_path):
    (tmp_path / "cefl_jax").touch()
    assert run_script(PRINT_CACHE_DIRECTORY) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX permissions")
def test_cache_is_disabled_if_its_directory_is_group_writable(run_script, tmp_path):
    (cache_directory,) = run_script(PRINT_CACHE_DIRECTORY)
    assert cache_directory == str(tmp_path / "cefl_jax" / "xla")
    (tmp_path / cache_directory).chmod(0o770)
    assert run_script(PRINT_CACHE_DIRECTORY) == []


def test_cache_evicts_least_recently_used_entries_above_its_size_limit(run_script, tmp_path):
    cache_directory = tmp_path / "cefl_jax" / "xla"
    custom_directory = tmp_path / "custom"
    for directory in cache_directory, custom_directory:
        directory.mkdir(0o700, parents=True)
        for name, times in {"read": (9, 1), "stale": (2, 2), "written": (3, 8)}.items():
            with (directory / name).open("wb") as file:
                file.truncate(2**30)  # A sparse file, which uses no disk space.
            os.utime(directory / name, times)
    assert run_script(PRINT_CACHE_DIRECTORY, JAX_COMPILATION_CACHE_DIR=str(custom_directory)) == [
        str(custom_directory)
    ]
    assert sorted(path.name for path in cache_directory.iterdir()) == ["read", "written"]
    assert len(list(custom_directory.iterdir())) == 3


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_cgroup_cpu_quota_limits_the_thread_count(limits, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in limits.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    assert threads.get_thread_count() == cores


@pytest.mark.long
@needs_glibc
def test_resnet50_training_runs_within_a_6_gb_memory_limit(python, tmp_path):
    """PyTorch's step alone peaks at 4.3 GB. RLIMIT_DATA also counts reserved, untouched memory."""
    settings = {
        "model": {"backbone": "resnet50", "height": 256, "width": 128},
        "train": {"batch_size": 16, "epochs": 2, "steps_per_epoch": 2},
        "data": {"people": 4},
        "cefl": {"t": 3, "k": 3},
    }
    overrides = [
        f"--config.{section}.{name}={value}"
        for section, values in settings.items()
        for name, value in values.items()
    ]
    arguments = "run", "--config", "cefl_demo", "--workdir", tmp_path / "run", *overrides
    process = python("-c", RUN_WITH_MEMORY_LIMIT, *arguments, devices=2)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert int(output.split()[-1]) < 4.3e9
