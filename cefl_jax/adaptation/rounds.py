"""One round of `adapt`: split the data, train until the deadline, and select a model.

Each decision that depends on timing is stored in `run.json`, so an interrupted round resumes.
"""

import dataclasses
import time
from typing import Any, TypedDict

import numpy as np

from cefl_jax.adaptation import planning, validation_split
from cefl_jax.adaptation.decision import make_decision
from cefl_jax.adaptation.gain_estimation import Embeddings, Labels, Mask
from cefl_jax.adaptation.labelled_validation import LabelledSet
from cefl_jax.adaptation.model_selection import ModelSelector, embed_without_cameras
from cefl_jax.adaptation.near_duplicates import group_near_duplicates
from cefl_jax.adaptation.planning import TrainingPlan
from cefl_jax.adaptation.validation_split import ValidationSplit
from cefl_jax.data import loading
from cefl_jax.data.records import Crops, Dataset
from cefl_jax.embedder import Embedder
from cefl_jax.models.model import (
    ADAPTED_MODEL_DIRECTORY,
    MODEL_DIRECTORY,
    TRAINED_MODEL_DIRECTORY,
    Model,
)
from cefl_jax.reports import clusters
from cefl_jax.retrieval.neighbours import top_k
from cefl_jax.training.pseudo_labels import assign_pseudo_labels, has_timed_tracks
from cefl_jax.training.runs import Run
from cefl_jax.training.trainer import Collapse
from reid_core import log
from reid_core.errors import InputError

_ARCHIVE_DIRECTORY = "earlier"  # Holds the models that earlier rounds published.
_MIN_INFORMATIVE_STEPS = 50  # With fewer, a lack of gain is no evidence against training.

# Keys of `run.json`. From round 2 on, the first two have the round as a suffix.
_PLAN_KEY = "plan"
_SCHEDULE_KEY = "start"
_PROGRESS_KEY = "training"


class _Schedule(TypedDict):
    """Decided once in each round, and stored under these keys."""

    held_out: list[int]
    """The indices of the validation images in the sample."""
    closing_seconds: float
    """The time that is reserved for model selection and the report."""
    trains: bool
    """Whether there is enough time to train."""


class _TrainingProgress(TypedDict):
    """Accumulated over all rounds, and stored under these keys."""

    round: int
    steps: int
    is_whole: bool
    """Whether training ran long enough for its result to be informative."""
    curves: dict[str, list[tuple[float, float]]]
    remark: str
    """Describes a collapse, if there was one."""


@dataclasses.dataclass(frozen=True)
class AdaptationRound:
    """Each round trains on from the previous one, and holds out the same people."""

    run: Run
    number: int
    """Counted from 1."""
    deadline: float
    """A value of `time.monotonic()`."""
    labelled_set: LabelledSet | None

    def run_round(self) -> dict[str, Any]:
        """Writes the models, the report and the metrics, and returns the metrics."""
        run = self.run
        seed = run.config.seed
        plan: TrainingPlan = run.workdir.get_or_compute(self._get_key(_PLAN_KEY), self._make_plan)
        indices = planning.sample_crops(run.dataset.train, plan["images"], seed)
        log.info(f"Adapting on {len(indices):,} images at {plan['height']}x{plan['width']}.")
        embeddings, throughput = planning.measure_throughput(
            lambda: embed_without_cameras(run.start, run.dataset.train[indices])
        )
        crops = group_near_duplicates(run.dataset.train[indices], embeddings)
        crops = dataclasses.replace(crops, unsampled=run.dataset.train)
        rng = np.random.default_rng(seed)
        groups = validation_split.group_by_appearance(embeddings, crops, rng)
        checksums = loading.validate_images(crops).checksums if self.labelled_set else np.empty(0)
        validation_mask = self._get_validation_mask(indices, embeddings, groups, checksums)

        subset = planning.subsample_tracks(crops, seed)
        evaluation_mask = validation_split.select_evaluation_mask(
            groups[subset], validation_mask[subset], np.random.default_rng(seed)
        )
        labelled = None
        if self.labelled_set:
            labelled = self.labelled_set.select_queries(checksums[~validation_mask])
        split = ValidationSplit(crops[subset], validation_mask[subset], evaluation_mask, labelled)
        selector = ModelSelector(run.start, split, embeddings[subset])

        def make_schedule() -> _Schedule:
            scale = plan["height"] / run.start.architecture.height
            selection_seconds = planning.estimate_selection_seconds(
                split, embeddings[subset], throughput, scale, has_previous_model=self.number > 1
            )
            training_seconds = self.deadline - time.monotonic() - selection_seconds
            return {
                "held_out": np.flatnonzero(validation_mask).tolist(),
                "closing_seconds": selection_seconds,
                "trains": training_seconds >= throughput.estimate_min_training_seconds(),
            }

        schedule: _Schedule = run.workdir.get_or_compute(
            self._get_key(_SCHEDULE_KEY), make_schedule
        )
        if schedule["trains"] and self._read_progress()["round"] < self.number:
            self._train_model(crops[~validation_mask], plan, schedule["closing_seconds"])
        return self._finalize_round(selector, split, plan)

    def _get_key(self, name: str, previous: bool = False) -> str:
        number = self.number - 1 if previous else self.number
        return name if number == 1 else f"{name}-{number}"

    def _make_plan(self) -> TrainingPlan:
        run = self.run
        remaining_seconds = self.deadline - time.monotonic()
        embedder = Embedder(run.start.uncalibrated())
        plan = planning.make_plan(embedder, len(run.dataset.train), remaining_seconds)
        try:
            run.start.rebuilt(height=plan["height"], width=plan["width"])
        except InputError:  # A plug-in backbone whose weights fit only one input size.
            plan["height"], plan["width"] = run.start.architecture.size
        if self.number > 1:
            previous_plan = run.workdir.read_metadata()[self._get_key(_PLAN_KEY, previous=True)]
            plan["images"] = max(plan["images"], previous_plan["images"])
        return plan

    def _get_validation_mask(
        self, indices: np.ndarray, embeddings: Embeddings, groups: Labels, checksums: np.ndarray
    ) -> Mask:
        """Returns the stored mask or a new one. `indices` locate the sample in the data set."""
        seed = self.run.config.seed
        metadata = self.run.workdir.read_metadata()
        if schedule := metadata.get(self._get_key(_SCHEDULE_KEY)):
            return np.isin(np.arange(len(indices)), schedule["held_out"])
        labelled_mask = np.zeros(len(indices), bool)
        if self.labelled_set:
            labelled_mask = self.labelled_set.select_held_out_mask(checksums)
        if self.number == 1:
            rng = np.random.default_rng(seed)
            return validation_split.select_validation_mask(groups, labelled_mask, rng)

        # In a larger sample, a new image joins the side of its nearest previous image.
        previous_size = metadata[self._get_key(_PLAN_KEY, previous=True)]["images"]
        previous_held_out = metadata[self._get_key(_SCHEDULE_KEY, previous=True)]["held_out"]
        previous_indices = planning.sample_crops(self.run.dataset.train, previous_size, seed)
        is_previous = np.isin(indices, previous_indices)
        nearest = top_k(embeddings, embeddings[is_previous], 1).indices[:, 0]
        nearest[is_previous] = np.arange(previous_size)
        return np.isin(nearest, previous_held_out) | (labelled_mask & ~is_previous)

    def _read_progress(self) -> _TrainingProgress:
        untrained = _TrainingProgress(round=0, steps=0, is_whole=False, curves={}, remark="")
        progress: _TrainingProgress = self.run.workdir.read_metadata().get(_PROGRESS_KEY, untrained)
        return progress

    def _train_model(self, crops: Crops, plan: TrainingPlan, selection_seconds: float) -> None:
        run = self.run
        previous = self._read_progress()
        first_step = previous["steps"]
        seed = run.config.seed + self.number - 1
        config = planning.make_training_config(plan, seed, run.start, has_timed_tracks(crops))
        model = Model.read(run.workdir / TRAINED_MODEL_DIRECTORY) if first_step else run.start
        data = run.data._replace(dataset=Dataset(run.dataset.name, crops))
        run = dataclasses.replace(run, config=config, data=data, start=model)
        subdirectory = "" if self.number == 1 else f"round-{self.number}"
        curves = dict(previous["curves"])
        remark = ""
        try:
            trainer = config.parts["cluster"].trainer(run)
            trained = run.train(
                trainer, selection_seconds, deadline=self.deadline, folder=subdirectory
            )
            model = trained.model()
            total_steps = first_step + trained.steps
            is_informative = total_steps >= _MIN_INFORMATIVE_STEPS
            for name, points in trained.curves.items():
                shifted_points = [(first_step + step, value) for step, value in points]
                curves[name] = curves.get(name, []) + shifted_points
        except Collapse as collapse:
            model = collapse.last_good_model
            total_steps = first_step + collapse.good_epochs * config.train.steps_per_epoch
            is_informative = True
            remark = f" {collapse} Training went back to step {total_steps:,}."
        run.save(model, TRAINED_MODEL_DIRECTORY)
        progress: _TrainingProgress = {
            "round": self.number,
            "steps": total_steps,
            "is_whole": is_informative,
            "curves": curves,
            "remark": remark,
        }
        run.workdir.set_metadata(_PROGRESS_KEY, progress)

    def _finalize_round(
        self, selector: ModelSelector, split: ValidationSplit, plan: TrainingPlan
    ) -> dict[str, Any]:
        run = self.run
        progress = self._read_progress()
        trained = Model.read(run.workdir / TRAINED_MODEL_DIRECTORY) if progress["steps"] else None
        previous = None
        previous_metrics = run.workdir.read_final_metrics()
        if previous_metrics and (model := self._read_saved_model(ADAPTED_MODEL_DIRECTORY)):
            previous = selector.make_candidate(model, previous_metrics.get("trained_share", 1.0))
        selection = selector.select_model(trained, previous)
        labelled_set = self.labelled_set
        decision = make_decision(
            selection.gain,
            is_labelled=labelled_set is not None,
            is_undertrained=not progress["is_whole"],
            has_predicted_labels=bool(labelled_set and labelled_set.crops.is_models_opinion()),
        )
        run.save(selection.model, ADAPTED_MODEL_DIRECTORY)
        self._publish_model(selection.model if decision["kept"] == "adapted" else run.start)

        labels = assign_pseudo_labels(selection.embeddings, split.crops).labels
        metrics = {
            "recipe": "cluster" if trained else "instant",
            "rounds": self.number,
            "steps": progress["steps"],
            "plan": plan,
            "groups": int(labels.max()) + 1,
            "grouping": clusters.describe_clusters(labels),
            "trained_share": selection.coefficient,
            "labelled": labelled_set.digest if labelled_set else None,
            **decision,
            "verdict": decision["verdict"] + progress["remark"],
        }
        run.workdir.set_metadata("seconds", run.workdir.get_elapsed_seconds())
        sheets = clusters.build_contact_sheets(split.crops, labels)
        tables = clusters.build_camera_tables(split.crops, labels)
        return run.finish(metrics, progress["curves"], sheets, tables)

    def _publish_model(self, model: Model) -> None:
        """Archives the previous model first, since an index works only with its own model."""
        previous = self._read_saved_model(MODEL_DIRECTORY)
        if previous and previous.fingerprint() != model.fingerprint():
            name = f"{_ARCHIVE_DIRECTORY}/{previous.fingerprint()}"
            self.run.save(previous, name)
            log.info(f"The previous model is now {self.run.workdir / name}, for its indexes.")
        self.run.save(model)

    def _read_saved_model(self, name: str) -> Model | None:
        try:
            return Model.read(self.run.workdir / name)
        except (FileNotFoundError, InputError):  # Not written, or interrupted between its files.
            return None
