"""Unsupervised domain adaptation for person re-identification, and multi-camera tracking.

The public names are imported on first use, so that `cefl --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING

from reid_core.errors import InputError, TrainingStopped
from reid_core.settings import at_least, between, one_of

if TYPE_CHECKING:
    from cefl_jax.adaptation.pipeline import adapt
    from cefl_jax.config import Experiment
    from cefl_jax.data.data_sources import DataSource
    from cefl_jax.data.records import Crops, Dataset, Record
    from cefl_jax.embedder import Embedder, load
    from cefl_jax.experiments.config_help import describe_config
    from cefl_jax.experiments.configs import (
        default_config,
        load_config,
        pipeline_config,
        plug_in,
        sweep_config,
    )
    from cefl_jax.experiments.launcher import run
    from cefl_jax.experiments.run_comparison import compare
    from cefl_jax.export import export_model, export_usage
    from cefl_jax.losses.plugin_loss import Loss, LossInputs
    from cefl_jax.models.architecture import Architecture, register_backbone, register_head
    from cefl_jax.models.backbone import Backbone
    from cefl_jax.models.model import Model
    from cefl_jax.models.network import Features, Network
    from cefl_jax.models.plugin_head import Head
    from cefl_jax.reports.comparison import Comparison, Group
    from cefl_jax.results.data_frames import Results, load_results
    from cefl_jax.results.deletion import forget
    from cefl_jax.results.review.server import review
    from cefl_jax.results.track_export import export_tracks
    from cefl_jax.results.zone_counts import ZoneCounts, count_zones
    from cefl_jax.retrieval.metrics import evaluate
    from cefl_jax.search.gallery import Gallery
    from cefl_jax.training.callbacks import Callback
    from cefl_jax.training.learner import Learner
    from cefl_jax.training.loss_terms import Metric
    from cefl_jax.training.optimisers import Optimiser
    from cefl_jax.training.plugin_labeler import PseudoLabeler
    from cefl_jax.training.recipe import Outcome, Recipe
    from cefl_jax.training.runs import Run
    from cefl_jax.training.trainer import Trainer
    from cefl_jax.video.config import TrackerConfig
    from cefl_jax.video.crop_linking import people
    from cefl_jax.video.evaluation import evaluate_tracks
    from cefl_jax.video.pipeline import track

_NAMES_BY_MODULE = {
    "cefl_jax.config": "Experiment",
    "cefl_jax.data.records": "Crops Dataset Record",
    "cefl_jax.data.data_sources": "DataSource",
    "cefl_jax.embedder": "Embedder load",
    "cefl_jax.experiments.run_comparison": "compare",
    "cefl_jax.experiments.configs": (
        "default_config load_config pipeline_config plug_in sweep_config"
    ),
    "cefl_jax.experiments.launcher": "run",
    "cefl_jax.experiments.config_help": "describe_config",
    "cefl_jax.export": "export_model export_usage",
    "cefl_jax.losses.plugin_loss": "Loss LossInputs",
    "cefl_jax.models.architecture": "Architecture register_backbone register_head",
    "cefl_jax.models.backbone": "Backbone",
    "cefl_jax.models.model": "Model",
    "cefl_jax.models.network": "Features Network",
    "cefl_jax.models.plugin_head": "Head",
    "cefl_jax.reports.comparison": "Comparison Group",
    "cefl_jax.retrieval.metrics": "evaluate",
    "cefl_jax.adaptation.pipeline": "adapt",
    "cefl_jax.video.crop_linking": "people",
    "cefl_jax.results.data_frames": "Results load_results",
    "cefl_jax.results.deletion": "forget",
    "cefl_jax.results.review.server": "review",
    "cefl_jax.results.track_export": "export_tracks",
    "cefl_jax.results.zone_counts": "ZoneCounts count_zones",
    "cefl_jax.search.gallery": "Gallery",
    "cefl_jax.video.pipeline": "track",
    "cefl_jax.training.callbacks": "Callback",
    "cefl_jax.video.config": "TrackerConfig",
    "cefl_jax.video.evaluation": "evaluate_tracks",
    "cefl_jax.training.learner": "Learner",
    "cefl_jax.training.loss_terms": "Metric",
    "cefl_jax.training.optimisers": "Optimiser",
    "cefl_jax.training.plugin_labeler": "PseudoLabeler",
    "cefl_jax.training.recipe": "Outcome Recipe",
    "cefl_jax.training.runs": "Run",
    "cefl_jax.training.trainer": "Trainer",
}
_MODULE_BY_NAME = {
    name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()
}
__all__ = [
    "Architecture",
    "Backbone",
    "Callback",
    "Comparison",
    "Crops",
    "DataSource",
    "Dataset",
    "Embedder",
    "Experiment",
    "Features",
    "Gallery",
    "Group",
    "Head",
    "InputError",
    "Learner",
    "Loss",
    "LossInputs",
    "Metric",
    "Model",
    "Network",
    "Optimiser",
    "Outcome",
    "PseudoLabeler",
    "Recipe",
    "Record",
    "Results",
    "Run",
    "TrackerConfig",
    "Trainer",
    "TrainingStopped",
    "ZoneCounts",
    "adapt",
    "at_least",
    "between",
    "compare",
    "count_zones",
    "default_config",
    "describe_config",
    "evaluate",
    "evaluate_tracks",
    "export_model",
    "export_tracks",
    "export_usage",
    "forget",
    "load",
    "load_config",
    "load_results",
    "one_of",
    "people",
    "pipeline_config",
    "plug_in",
    "register_backbone",
    "register_head",
    "review",
    "run",
    "sweep_config",
    "track",
]


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
