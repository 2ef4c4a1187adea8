"""The built-in methods, each a pipeline of a feature and a matcher.

Method names are keys in metrics.json, and feature keys are tensor names in the cache.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from sklearn.pipeline import make_pipeline

from topo_gait.arrays import compute_class_means
from topo_gait.cross_view.encoder import Encoder
from topo_gait.cross_view.metric_file import compute_fingerprint
from topo_gait.experiments.baselines import compute_gait_energy_image, count_surface_vertices
from topo_gait.experiments.cache import format_signature_key
from topo_gait.experiments.config import Experiment
from topo_gait.experiments.estimator_steps import MatcherClassifier, SequenceFeature
from topo_gait.experiments.features import FeatureExtractor
from topo_gait.experiments.method_interface import Method
from topo_gait.lda import LDA
from topo_gait.preprocessing.alignment import BODY, LEGS
from topo_gait.recognition.descriptor_layout import DESCRIPTOR_VERSION, PART_WEIGHTS_WITH_TOPOLOGY
from topo_gait.recognition.descriptors import compute_descriptor
from topo_gait.recognition.matching import (
    Matcher,
    NearestMeanMatcher,
    compute_angular_distances,
    compute_cosine_distances,
    compute_squared_distances,
)
from topo_gait.recognition.score_fusion import FusionMatcher
from topo_gait.settings import (
    BASELINE_METHOD_GROUP,
    IMPROVED_SIGNATURE,
    METRIC_METHOD_GROUP,
    SignatureSettings,
    parse_list,
)
from topo_gait.topology.signatures import compute_sequence_signature

REFERENCE_FEATURE_KEY = "reference"  # This feature is read from the authors' file.
METRIC_METHOD_NAME = "Recognizer with a metric"

_SHRINKAGE_LDA_MATCHER = NearestMeanMatcher(compute_cosine_distances, LDA(shrinkage=0.5))


class _EmbeddingMatcher(NamedTuple):
    """A `Matcher` for the embeddings of an encoder that is already fitted."""

    encoder: Encoder

    def fit(self, features: np.ndarray, classes: np.ndarray) -> Self:
        return self

    def compute_templates(self, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.asarray(compute_class_means(features.astype(np.float32), classes))

    def compute_scores(self, features: np.ndarray, templates: np.ndarray) -> np.ndarray:
        return self.encoder.compute_similarity(features, templates)


def build_methods(experiment: Experiment) -> list[Method]:
    """Returns the methods that `experiment` selects, except that of `build_metric_method`."""
    pca_lda_matcher = NearestMeanMatcher(compute_squared_distances, LDA(experiment.pca_components))
    paper_matchers = {
        "angles": NearestMeanMatcher(compute_angular_distances),
        "cosine": NearestMeanMatcher(compute_cosine_distances),
        "PCA + LDA": pca_lda_matcher,
    }
    groups = {
        "paper": [
            _build_signature_method(f"Paper, {name}", experiment.signature, matcher)
            for name, matcher in paper_matchers.items()
        ],
        "departures": _build_departure_methods(experiment.signature, pca_lda_matcher),
        "recognizer": _build_recognizer_methods(),
        METRIC_METHOD_GROUP: [],
        BASELINE_METHOD_GROUP: [],
    }
    reference_methods = [
        _build_method(f"Authors' signatures, {name}", REFERENCE_FEATURE_KEY, None, matcher)
        for name, matcher in paper_matchers.items()
        if experiment.data.reference
    ]
    names = parse_list(experiment.methods)
    if names == (METRIC_METHOD_GROUP,):
        return []
    selected = [method for name in names for method in groups[name]]
    return reference_methods + _build_baseline_methods() + selected


def build_metric_method(encoder: Encoder) -> Method:
    """Returns the method that uses the embeddings of `enrol --metric`, with no view labels."""
    return _build_method(
        METRIC_METHOD_NAME,
        f"code {compute_fingerprint(encoder)}",
        lambda sequence: encoder.embed_walk(sequence)[0],
        _EmbeddingMatcher(encoder),
    )


def _build_method(
    name: str, feature_key: str, extractor: FeatureExtractor | None, matcher: Matcher
) -> Method:
    pipeline = make_pipeline(SequenceFeature(feature_key, extractor), MatcherClassifier(matcher))
    return Method.from_estimator(name, pipeline)


def _build_signature_method(name: str, settings: SignatureSettings, matcher: Matcher) -> Method:
    extractor = partial(compute_sequence_signature, settings=settings)
    return _build_method(name, format_signature_key(settings), extractor, matcher)


def _build_baseline_methods() -> list[Method]:
    matcher = _SHRINKAGE_LDA_MATCHER
    body_gei = partial(compute_gait_energy_image, band=BODY)
    legs_gei = partial(compute_gait_energy_image, band=LEGS)
    vertices_key = f"vertices {format_signature_key(IMPROVED_SIGNATURE)}"
    return [
        _build_method("Baseline: body's mean image", "body", body_gei, matcher),
        _build_method("Baseline: legs' mean image", "legs", legs_gei, matcher),
        _build_method(
            "Baseline: counts, no topology", vertices_key, count_surface_vertices, matcher
        ),
    ]


def _build_departure_methods(base: SignatureSettings, pca_lda_matcher: Matcher) -> list[Method]:
    if base.counting == "authors":
        base = replace(base, counting="text", body_rows=SignatureSettings.body_rows)
    other_centre = "body" if base.centre == "legs" else "legs"
    normalized = replace(base, root_of_rate=True)
    variants = [
        ("Counted as the text has it", base, pca_lda_matcher),
        (f"Centred on the {other_centre}", replace(base, centre=other_centre), pca_lda_matcher),
        ("Root of rate, shrinkage, cosine", normalized, _SHRINKAGE_LDA_MATCHER),
        ("Also a fixed frame", replace(normalized, fixed_frame=True), _SHRINKAGE_LDA_MATCHER),
        ("Improved: also 32 planes", IMPROVED_SIGNATURE, _SHRINKAGE_LDA_MATCHER),
    ]
    return [_build_signature_method(*variant) for variant in variants]


def _build_recognizer_methods() -> list[Method]:
    key = f"descriptor {DESCRIPTOR_VERSION}"
    extractor = partial(compute_descriptor, with_topology=True)
    topology_matcher = FusionMatcher(PART_WEIGHTS_WITH_TOPOLOGY)
    return [
        _build_method("Recognizer, with topology", key, extractor, topology_matcher),
        _build_method("Recognizer", key, extractor, FusionMatcher()),
    ]
