import itertools

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from cefl_jax import executable_cache, parallel, runtime
from cefl_jax.executable_cache import ExecutableCache

RUN_COMMAND_AND_PRINT_IMPORTS = """
import sys
from cefl_jax.cli import main
main(sys.argv[1:])
print("imported:", *sorted({"flax", "jax", "numba", "scipy"} & sys.modules.keys()))
"""


@pytest.fixture
def cache(tmp_path):
    return ExecutableCache(tmp_path)


@pytest.fixture
def get_counter(cache):
    """Reads an entry whose value increases with each cache miss."""
    counter = itertools.count(100)

    def get_value(name="a", cache=cache):
        return cache.get_or_compute(name, counter.__next__, lambda x: b"%d" % x, int)

    return get_value


def test_value_is_computed_once_per_name_and_stored_privately(get_counter, tmp_path):
    assert [get_counter(), get_counter("b"), get_counter()] == [100, 101, 100]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}


@pytest.mark.parametrize(
    "change_environment",
    [
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX"),
        lambda patch: patch.setenv("JAX_ENABLE_X64", "1"),
        lambda patch: patch.setattr(jax, "__version__", "99"),
        lambda patch: patch.setattr(runtime, "read_cpu_info", lambda: "another"),
    ],
)
def test_changed_environment_misses_the_cache(change_environment, get_counter, monkeypatch):
    assert get_counter() == 100
    change_environment(monkeypatch)
    assert [get_counter(), get_counter()] == [101, 101]


def test_edited_source_stops_writes_and_invalidates_entries(get_counter, tmp_path, monkeypatch):
    source = tmp_path / "package" / "models" / "layers.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(executable_cache, "__file__", str(tmp_path / "package" / "cache.py"))
    source.write_text("epsilon = 1")
    before_edit = ExecutableCache(tmp_path)
    assert get_counter("a", before_edit) == 100
    source.write_text("epsilon = 2")
    assert [get_counter("b", before_edit), get_counter("b", before_edit)] == [101, 102]
    after_edit = ExecutableCache(tmp_path)
    assert [get_counter("a", after_edit), get_counter("a", after_edit)] == [103, 103]


@pytest.mark.parametrize("corrupt", [lambda x: x[:-1], lambda x: x[:-1] + b"7", lambda x: b""])
def test_corrupt_entry_is_replaced(corrupt, get_counter, tmp_path):
    get_counter()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [get_counter(), get_counter()] == [101, 101]


def test_entry_stored_under_another_key_is_ignored(get_counter, tmp_path):
    get_counter()
    (first,) = tmp_path.iterdir()
    get_counter("b")
    (second,) = set(tmp_path.iterdir()) - {first}
    second.replace(first)
    assert get_counter() == 102


def test_cached_executable_skips_tracing_even_after_a_jax_cache_entry(cache, tmp_path, rng):
    x = parallel.shard(rng.random((parallel.get_local_device_count() * 8, 8), np.float32))
    traces = []

    def create_function():
        return parallel.pmap(lambda x: traces.append(1) or jax.nn.relu(x @ x - 2))

    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    original_settings = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()
        expected = np.asarray(create_function()(x))
        for _ in range(2):
            executable = cache.load_or_compile("square", create_function(), x)
            np.testing.assert_array_equal(executable(x), expected)
    finally:
        for name, value in original_settings.items():
            jax.config.update(name, value)
        reset_cache()
    assert len(traces) == 2 and any((tmp_path / "jax").iterdir())


def test_evaluating_few_stored_embeddings_imports_no_compiler(python, tmp_path):
    arguments = []
    for camera, split in enumerate(("query", "gallery")):
        path = tmp_path / f"{split}.npz"
        np.savez(path, features=np.eye(2), identities=[1, 2], cameras=[camera] * 2)
        arguments += [f"--{split}", path]
    output = python("-c", RUN_COMMAND_AND_PRINT_IMPORTS, "evaluate", *arguments).communicate()[0]
    assert "mAP 100.0" in output and output.endswith("imported:\n")


@pytest.mark.long
def test_warm_search_imports_flax_only_with_a_plugin(python, market, model_directory, tmp_path):
    def run_command(*arguments):
        options = ("--model", model_directory, "--index", tmp_path / "site.index")
        process = python("-c", RUN_COMMAND_AND_PRINT_IMPORTS, *arguments, *options)
        *lines, imported = process.communicate()[0].splitlines()
        assert process.returncode == 0, lines
        return lines, imported.split()[1:]

    (tmp_path / "plugin.py").touch()
    query = min((market / "query").iterdir())
    model_files = sorted(model_directory.iterdir())
    run_command("index", market / "bounding_box_test")
    hits, imported = run_command("search", query)
    assert "flax" not in imported
    traced_hits, imported = run_command("search", query, "--plugin", tmp_path / "plugin.py")
    assert "flax" in imported and traced_hits == hits
    assert sorted(model_directory.iterdir()) == model_files
