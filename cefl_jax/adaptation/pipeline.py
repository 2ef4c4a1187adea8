"""`cefl adapt`: unsupervised domain adaptation to a set of crops, within a time budget."""

import math
import time
from typing import Any

from etils import epath

from cefl_jax import parallel
from cefl_jax.adaptation import MIN_ADAPTATION_IMAGES
from cefl_jax.adaptation.labelled_validation import LabelledSet, read_labelled_set
from cefl_jax.adaptation.rounds import AdaptationRound
from cefl_jax.config import Experiment
from cefl_jax.data import result_crops
from cefl_jax.data.discovery.crop_sources import Sources
from cefl_jax.data.records import Dataset
from cefl_jax.embedder import Embedder
from cefl_jax.experiments import run_inputs
from cefl_jax.results.derived_cleanup import get_run_identifier
from cefl_jax.training.runs import Run
from cefl_jax.weights.model_loading import IMAGENET_WEIGHTS, get_default_model_name, read_model
from reid_core import files, log
from reid_core.derived_outputs import record_derived_output
from reid_core.errors import InputError, require
from reid_core.workdir import CONFIG_FILE, Workdir

_CPU_IMAGENET_WEIGHTS = "timm/resnet18.tv_in1k"  # The initial model of version 0.1.0 on a CPU.
_BUDGETS_KEY = "minutes"  # In `run.json`: the time budget of each round.


def adapt(
    images: Sources,
    out: epath.PathLike,
    init: epath.PathLike = "",
    minutes: float = 10.0,
    pattern: str = "",
    seed: int = 0,
    *,
    labelled: Sources | None = None,
    labelled_pattern: str = "",
) -> dict[str, Any]:
    """Adapts a model to the cameras of unlabelled images, and selects the better model.

    `out/adapted/` is the adapted model. `out/model/` is the same if validation favours it, and is
    otherwise the initial model. Repeating an interrupted call resumes it.

    Args:
        images: Image files, directories, manifests or result directories. Their identities are
            never read.
        out: The output directory.
        init: The initial model. A new run defaults to OSNet trained on MSMT17, downloaded once.
        minutes: The time budget. A larger value than before trains a finished run for that long.
        pattern: Where the paths hold `{camera}` and `{track}`. By default this is inferred.
        seed: The random seed, >= 0.
        labelled: Images of other people, with identities, to use for model selection.
        labelled_pattern: The `pattern` of the `labelled` images, such as `{identity}/*`.

    Returns:
        The contents of `metrics.json`. `kept` names the selected model, and `verdict` explains it.
    """
    start_time = time.monotonic()
    require(0 < minutes < math.inf, f"minutes must be finite and > 0, got {minutes!r}.")
    require(seed >= 0, f"seed must be >= 0, got {seed!r}.")
    init = init or _get_default_init(out)
    config = {"task": "adapt", "minutes": minutes, "seed": seed, "init": str(init)}
    workdir = Workdir(out, config, free=["minutes", "init"], hosts=parallel)
    initial_model = read_model(init)
    embedder = Embedder(initial_model)
    crops = embedder.find_crops(images, pattern).unlabelled()
    require(labelled or not labelled_pattern, "--labelled-pattern needs --labelled.")
    labelled_set = None
    if labelled is not None:
        labelled_set = read_labelled_set(labelled, labelled_pattern, embedder)
    data = run_inputs.check_data(Dataset("your images", crops))
    image_count = len(data.dataset.train)
    require(
        image_count >= MIN_ADAPTATION_IMAGES,
        f"Adaptation needs {MIN_ADAPTATION_IMAGES} or more readable images, got {image_count}.",
        f"Give more images, or use the model without adaptation: --model {init}",
    )
    log.info(data.dataset.train.describe())
    run = Run(Experiment(seed=seed), workdir, data, initial_model, start_time)
    previous_config = (
        files.read_json(workdir / CONFIG_FILE) if (workdir / CONFIG_FILE).exists() else config
    )
    with run.acquire_lock():
        sources = result_crops.find_result_directories(crops.paths, crops.tables)
        identifier = get_run_identifier(workdir.read_metadata()["inputs"])
        if parallel.is_lead_host():
            record_derived_output(sources, "adapt", workdir.path, identifier)
        budgets = workdir.get_or_compute(_BUDGETS_KEY, lambda: [previous_config["minutes"]])
        return _run_rounds(run, budgets, minutes, labelled_set)


def _get_default_init(output_directory: epath.PathLike) -> str:
    """A stored run keeps its model. Runs of 0.1.0 name none, and used ImageNet weights."""
    path = files.parse_path(output_directory) / CONFIG_FILE
    stored_config = files.read_json(path) if path.is_file() else None
    if not isinstance(stored_config, dict):
        return get_default_model_name()
    imagenet_weights = _CPU_IMAGENET_WEIGHTS if parallel.is_cpu_backend() else IMAGENET_WEIGHTS
    return str(stored_config.get("init", imagenet_weights))


def _run_rounds(
    run: Run, budgets: list[float], minutes: float, labelled_set: LabelledSet | None
) -> dict[str, Any]:
    """Completes the current round, and starts another if `minutes` exceeds its budget.

    Args:
        run: The locked run.
        budgets: The minutes of each round so far.
        minutes: The budget of this call.
        labelled_set: The labelled validation images, if any.
    """
    deadline = run.started + 60 * minutes
    metrics = run.workdir.read_final_metrics() or {}
    round_count = len(budgets)
    has_larger_budget = minutes > budgets[-1]
    has_new_labels = labelled_set is not None and metrics.get("labelled") != labelled_set.digest
    is_finished = bool(metrics) and metrics.get("rounds", 1) == round_count
    if is_finished and not has_new_labels and not has_larger_budget:
        return metrics
    require(
        labelled_set or not metrics.get("labelled"),
        "This run selected its model on labelled images. Give --labelled again.",
    )
    # A run of 0.1.0 stores no `rounds`, so its first round is repeated before it is extended.
    if not (metrics.get("rounds") == round_count and has_larger_budget):
        metrics = AdaptationRound(run, round_count, deadline, labelled_set).run_round()
        # Completing that round may have used most of this call's budget.
        if not has_larger_budget or time.monotonic() > (run.started + deadline) / 2:
            return metrics
    run.workdir.set_metadata(_BUDGETS_KEY, [*budgets, minutes])
    try:
        return AdaptationRound(run, round_count + 1, deadline, labelled_set).run_round()
    except InputError:
        run.workdir.set_metadata(_BUDGETS_KEY, budgets)  # Invalid input leaves the run finished.
        raise
