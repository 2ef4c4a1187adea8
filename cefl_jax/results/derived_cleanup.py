"""Cleans or reports the outputs that were derived from a result directory."""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.retrieval.index import Index
from reid_core import files, html_pages
from reid_core.derived_outputs import DerivedOutput, read_derived_outputs
from reid_core.errors import InputError
from reid_core.workdir import CONFIG_FILE, REPORT_FILE, RUN_FILE, Workdir

_CHECKPOINT_DIRECTORY = re.compile(r"\d+(\.orbax-checkpoint-tmp.*)?")
_INSTRUCTIONS = {
    "result": "The result directory {}, whose report shows them. Delete it, or forget them there.",
    "features": "The embeddings in {}. Delete the file, or embed again.",
    "export": "The exported tracks or zone counts in {}. Delete them, or export again.",
    "page": "The search page {}. Delete it.",
    "gait_gallery": "The gait gallery {}. To remove their walks, enrol this directory again.",
}


class CleanupPlan(NamedTuple):
    """The derived outputs, grouped by how `forget` handles them."""

    indexes: list[str]
    """Deleted crops are removed from these."""
    adapt_runs: list[Path]
    """The report and the checkpoints of these are deleted."""
    notices: list[str]
    """One sentence for each output that the user must delete."""


def plan_cleanup(result: ResultDirectory) -> CleanupPlan:
    """Returns the outputs that are recorded in `result`, and its own `site/` run."""
    plan = CleanupPlan(
        [], [result.adaptation_directory] if _is_adapt_run(result.adaptation_directory) else [], []
    )
    for output in read_derived_outputs(result.path):
        paths = [path for path in output.find_paths(result.path) if _is_same_output(output, path)]
        if not paths:
            plan.notices.append(
                f"The {output.kind.replace('_', ' ')} output that was at {output.path}, "
                "if it still exists."
            )
        elif output.kind == "index":
            plan.indexes.extend(map(str, paths))
        elif output.kind == "adapt":
            plan.adapt_runs.extend(paths)
        else:
            plan.notices.extend(map(_INSTRUCTIONS[output.kind].format, paths))
    runs = {path.resolve(): path for path in plan.adapt_runs}
    return CleanupPlan(plan.indexes, list(runs.values()), list(dict.fromkeys(plan.notices)))


def lock_adapt_run(directory: Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that locks the run. Entering it raises `InputError` if it is in use."""
    return Workdir(directory, files.read_json(directory / CONFIG_FILE)).acquire_lock()


def clean_adapt_run(directory: Path) -> None:
    """Deletes the run's report, and its checkpoints, which hold an embedding of each crop."""
    if html_pages.is_generated_page(directory / REPORT_FILE):
        (directory / REPORT_FILE).unlink()
    files.delete_partial_files(directory, REPORT_FILE)
    for path in [*directory.glob("checkpoints/*/"), *directory.glob("round-*/checkpoints/*/")]:
        if _CHECKPOINT_DIRECTORY.fullmatch(path.name) and not path.is_symlink():
            shutil.rmtree(path)


def get_run_identifier(inputs: object) -> str:
    """Returns text that identifies an adapt run by the `inputs` of its `run.json`."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def _is_adapt_run(directory: Path) -> bool:
    try:
        config = files.read_json(directory / CONFIG_FILE)
    except (OSError, InputError):
        return False
    return (
        isinstance(config, dict)
        and config.get("task") == "adapt"
        and (directory / RUN_FILE).exists()
    )


def _is_same_output(output: DerivedOutput, path: Path) -> bool:
    if output.kind == "adapt":
        return _is_adapt_run(path) and output.identifier == get_run_identifier(
            files.read_json(path / RUN_FILE)["inputs"]
        )
    if output.kind == "index":
        try:
            Index(path)
        except InputError:
            return False
    return True
