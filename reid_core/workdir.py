"""A run's working directory, which belongs to one experiment and one process at a time."""

import contextlib
import importlib.metadata
import json
import platform
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import filelock
from etils import epath

from reid_core import files, html_pages, log
from reid_core.errors import InputError, require
from reid_core.settings import Default, flatten_config
from reid_core.text import format_list

RUN_FORMAT_VERSION = 1  # Of run.json.
CONFIG_FILE = "config.json"
RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
_RECORDED_PACKAGES = (
    "cefl-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "pillow",
)


class Hosts(Protocol):
    """The processes that share a working directory."""

    def run_on_lead_host[Result](self, function: Callable[[], Result], /) -> Result:
        """Calls `function` on host 0 only. All hosts get its JSON result or its `InputError`."""

    def is_true_on_any_host(self, flag: bool, /) -> bool:
        """Returns whether `flag` is true on any host."""

    def describe_devices(self) -> dict[str, Any]:
        """Returns a description of the devices, for run.json."""


class _OneHost:
    def run_on_lead_host[Result](self, function: Callable[[], Result], /) -> Result:
        return function()

    def is_true_on_any_host(self, flag: bool, /) -> bool:
        return flag

    def describe_devices(self) -> dict[str, Any]:
        return {"hosts": 1}


class Workdir:
    """Validates a working directory. Nothing is written until its lock is acquired.

    Args:
        path: A local directory or a bucket URL.
        config: The settings, as nested dicts of JSON values, with a `task`.
        free: The dotted keys of the settings that may change when the run is resumed.
        defaults: Each setting's current and earlier default. A stored run keeps a default that has
            since changed, and a setting that it lacks is taken to have had the earlier default.
        hosts: The participating processes. By default, there is only this one.

    Attributes:
        retained_defaults: The earlier defaults that the stored run keeps, by dotted key. The caller
            must apply them.

    Raises:
        InputError: If the directory contains another experiment, or other files.
    """

    def __init__(
        self,
        path: epath.PathLike,
        config: Mapping[str, Any],
        free: Collection[str] = (),
        defaults: Mapping[str, Default] | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self._start_time = time.monotonic()
        self._previous_seconds = 0.0
        self._is_local = not files.is_bucket(path)
        self._hosts = hosts or _OneHost()
        self.path = files.parse_path(files.make_absolute(path) if self._is_local else path)
        self._config = _normalise_json(config)
        self._free_keys = free
        self._defaults = defaults or {}
        self.retained_defaults: dict[str, Any] = self._hosts.run_on_lead_host(
            self._check_existing_run
        )

    def __truediv__(self, name: str) -> epath.Path:
        return self.path / name

    @contextlib.contextmanager
    def acquire_lock(self, inputs: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Locks the directory for the duration of the block, and writes config.json and run.json.

        Args:
            inputs: Identify the data and the model, which must not change when the run is resumed.
        """
        with contextlib.ExitStack() as stack:
            self._hosts.run_on_lead_host(lambda: self._initialize_directory(inputs or {}, stack))
            is_unshared = self._is_local and self._hosts.is_true_on_any_host(
                not (self / RUN_FILE).exists()
            )
            require(
                not is_unshared, f"Not every host sees {self.path}. Use a shared disk or a bucket."
            )
            self._previous_seconds = self.read_metadata().get("seconds", 0.0)
            yield

    def read_metadata(self) -> dict[str, Any]:
        """Returns the content of run.json, which is empty before the first lock."""
        return self._hosts.run_on_lead_host(self._read_metadata_file)

    def set_metadata(self, name: str, value: object) -> None:
        """Stores host 0's JSON `value` in run.json under `name`."""
        self._hosts.run_on_lead_host(
            lambda: files.write_json(self / RUN_FILE, self._read_metadata_file() | {name: value})
        )

    def get_or_compute(self, name: str, compute: Callable[[], object]) -> Any:
        """Returns the JSON value `name` from run.json, computing and storing it if absent."""
        if name not in self.read_metadata():
            self.set_metadata(name, compute())
        return self.read_metadata()[name]

    def get_elapsed_seconds(self) -> float:
        """Returns the seconds since construction, plus the `seconds` stored before a resume."""
        return round(self._previous_seconds + time.monotonic() - self._start_time, 1)

    def write_file(self, name: str, render: Callable[[], bytes]) -> None:
        """Writes the result of `render` to the file `name`. Only host 0 calls and writes."""
        self._hosts.run_on_lead_host(lambda: files.write_bytes(self / name, render()))

    def write_json(self, name: str, content: object) -> None:
        """Writes `content` to the JSON file `name`, on host 0 only."""
        self._hosts.run_on_lead_host(lambda: files.write_json(self / name, content))

    def read_final_metrics(self) -> dict[str, Any] | None:
        """Returns the content of metrics.json, which a run writes last, or None if absent."""
        path = self / METRICS_FILE
        return self._hosts.run_on_lead_host(
            lambda: files.read_json(path) if path.exists() else None
        )

    def reject_changes(
        self, old: Mapping[str, Any], new: Mapping[str, Any], description: str
    ) -> None:
        """Raises `InputError` if a key that `old` and `new` share has different values.

        Args:
            old: The stored values, as nested dicts.
            new: The current values.
            description: What the directory then contains, such as "another experiment".
        """
        old = flatten_config(_normalise_json(old))
        new = flatten_config(_normalise_json(new))
        changed = (name for name in sorted(old.keys() & new.keys()) if old[name] != new[name])
        self._reject_differences(
            [f"{name} was {old[name]!r} and is now {new[name]!r}" for name in changed], description
        )

    def _read_metadata_file(self) -> dict[str, Any]:
        return (
            files.read_versioned_json(self / RUN_FILE, RUN_FORMAT_VERSION)
            if (self / RUN_FILE).exists()
            else {}
        )

    def _initialize_directory(self, inputs: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
        files.make_private_directory(self.path)
        if self._is_local:  # Buckets have no locks.
            report_path = Path(self / REPORT_FILE)
            files.check_replaceable(report_path, html_pages.is_generated_page(report_path))
            try:
                stack.enter_context(filelock.FileLock(self / ".lock").acquire(blocking=False))
            except filelock.Timeout as error:
                raise InputError(f"Another run is using {self.path}.") from error
        self._check_existing_run()
        metadata = self._read_metadata_file()
        self.reject_changes(metadata.get("inputs", {}), inputs, "a run on other inputs")
        for name, value in self.retained_defaults.items():
            log.info(f"This run keeps {name} = {value!r}, the default when it began.")
        files.write_json(self / CONFIG_FILE, _apply_changes(self._config, self.retained_defaults))
        if not metadata:
            environment = _get_package_versions() | {"devices": self._hosts.describe_devices()}
            metadata = {"format": RUN_FORMAT_VERSION, "inputs": inputs, "environment": environment}
            metadata["defaults"] = {
                name: current
                for name, (current, earlier) in self._defaults.items()
                if current != earlier
            }
            files.write_json(self / RUN_FILE, metadata)

    def _check_existing_run(self) -> dict[str, Any]:
        """Rejects another experiment, and returns the earlier defaults that this one keeps."""
        if not self.path.exists():
            return {}
        require(self.path.is_dir(), f"{self.path} is a file, and a run needs a directory.")
        names = sorted(
            path.name for path in self.path.iterdir() if not files.is_system_file(path.name)
        )
        stored = files.read_json(self / CONFIG_FILE) if CONFIG_FILE in names else None
        if not isinstance(stored, dict) or "task" not in stored:
            self._reject_differences([format_list(names)] if names else [], "other files")
            return {}
        old = flatten_config(stored)
        new = flatten_config(self._config)
        retained = {}
        initial_defaults = self._read_metadata_file().get("defaults", {})
        for name in new.keys() & self._defaults.keys():
            current_default, earlier_default = _normalise_json(self._defaults[name])
            stored_value = old.setdefault(name, earlier_default)
            was_default = stored_value == initial_defaults.get(name, earlier_default)
            if was_default and stored_value != current_default and new[name] == current_default:
                retained[name] = old[name]
        compared = {
            name: value for name, value in (new | retained).items() if name not in self._free_keys
        }
        if old["task"] != new["task"]:
            compared = {"task": new["task"]}
        self.reject_changes(old, compared, "another experiment")
        return retained

    def _reject_differences(self, differences: list[str], description: str) -> None:
        lines = (f"  {line}" for line in differences[:10])
        require(
            not differences,
            f"{self.path} holds {description}:",
            *lines,
            "Choose another directory.",
        )


def _normalise_json(value: object) -> Any:
    """Returns `value` after a JSON round trip, in which a tuple becomes a list."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Settings must be finite numbers, strings or tuples of them: {error}"
        ) from error


def _apply_changes(value: object, changes: Mapping[str, object], dotted_key: str = "") -> object:
    if not isinstance(value, dict):
        return changes.get(dotted_key[1:], value)
    return {
        key: _apply_changes(child, changes, f"{dotted_key}.{key}") for key, child in value.items()
    }


def _get_package_versions() -> dict[str, object]:
    installed = {
        name: package.version
        for name in _RECORDED_PACKAGES
        for package in importlib.metadata.distributions(name=name)
    }
    return {
        "python": platform.python_version(),
        **{name: installed.get(name) for name in _RECORDED_PACKAGES},
    }
