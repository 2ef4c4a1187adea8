"""Gait recognition from the persistent homology of a walk's silhouettes.

Public names are imported lazily, so importing the package loads none of Numba, JAX and matplotlib.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reid_core.errors import InputError as InputError
    from topo_gait.cross_view.metric import ViewMetric as ViewMetric
    from topo_gait.data.synthetic import generate_walk as generate_walk
    from topo_gait.data.walks import read_walk as read_walk
    from topo_gait.errors import UnusableWalk as UnusableWalk
    from topo_gait.experiments.config import Experiment as Experiment
    from topo_gait.experiments.config import default_config as default_config
    from topo_gait.experiments.evaluation import check_experiment as check_experiment
    from topo_gait.experiments.evaluation import run_experiment as run_experiment
    from topo_gait.experiments.plugins import plug_in as plug_in
    from topo_gait.features.vectorizers import PersistenceImage as PersistenceImage
    from topo_gait.features.vectorizers import PersistenceLandscape as PersistenceLandscape
    from topo_gait.features.walk_transformers import BarcodeTransformer as BarcodeTransformer
    from topo_gait.features.walk_transformers import SignatureTransformer as SignatureTransformer
    from topo_gait.lda import LDA as LDA
    from topo_gait.recognition.ranking import Identification as Identification
    from topo_gait.recognition.recognizer import Recognizer as Recognizer
    from topo_gait.reports.figures import plot_barcodes as plot_barcodes
    from topo_gait.reports.figures import plot_signature as plot_signature
    from topo_gait.reports.figures import plot_surface as plot_surface
    from topo_gait.reports.tables import format_results as format_results
    from topo_gait.settings import SignatureSettings as SignatureSettings
    from topo_gait.topology.barcodes import barcodes as barcodes
    from topo_gait.topology.differentiable import PaddedBarcodes as PaddedBarcodes
    from topo_gait.topology.differentiable import (
        compute_differentiable_barcodes as compute_differentiable_barcodes,
    )
    from topo_gait.topology.filtrations import PLANES as PLANES
    from topo_gait.topology.signatures import align_walk as align_walk
    from topo_gait.topology.signatures import leg_volume as leg_volume
    from topo_gait.topology.signatures import signature as signature
    from topo_gait.topology.vertex_values import compute_plane_distances as compute_plane_distances

_MODULE_BY_NAME = {
    "BarcodeTransformer": ".features.walk_transformers",
    "Experiment": ".experiments.config",
    "Identification": ".recognition.ranking",
    "InputError": "reid_core.errors",
    "LDA": ".lda",
    "PLANES": ".topology.filtrations",
    "PaddedBarcodes": ".topology.differentiable",
    "PersistenceImage": ".features.vectorizers",
    "PersistenceLandscape": ".features.vectorizers",
    "Recognizer": ".recognition.recognizer",
    "SignatureSettings": ".settings",
    "SignatureTransformer": ".features.walk_transformers",
    "UnusableWalk": ".errors",
    "ViewMetric": ".cross_view.metric",
    "align_walk": ".topology.signatures",
    "barcodes": ".topology.barcodes",
    "check_experiment": ".experiments.evaluation",
    "compute_differentiable_barcodes": ".topology.differentiable",
    "compute_plane_distances": ".topology.vertex_values",
    "default_config": ".experiments.config",
    "format_results": ".reports.tables",
    "generate_walk": ".data.synthetic",
    "leg_volume": ".topology.signatures",
    "plot_barcodes": ".reports.figures",
    "plot_signature": ".reports.figures",
    "plot_surface": ".reports.figures",
    "plug_in": ".experiments.plugins",
    "read_walk": ".data.walks",
    "run_experiment": ".experiments.evaluation",
    "signature": ".topology.signatures",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
