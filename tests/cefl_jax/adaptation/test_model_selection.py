import io

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import average_precision_score

from cefl_jax.adaptation.decision import make_decision
from cefl_jax.adaptation.gain_estimation import (
    UNKNOWN_GAIN,
    EvaluatedEmbeddings,
    Gain,
    estimate_gain,
)
from cefl_jax.adaptation.model_selection import interpolate_weights
from cefl_jax.adaptation.near_duplicates import group_near_duplicates
from cefl_jax.adaptation.validation_split import group_by_appearance, select_validation_mask
from cefl_jax.data.records import Crops, Record
from cefl_jax.retrieval.features import normalise

IDENTITIES = np.repeat(np.arange(40), 6)
CAMERAS = np.tile([1, 1, 2, 2, 3, 3], 40)
CROPS = Crops.of(
    Record("", str(camera), str(identity))
    for camera, identity in zip(CAMERAS, IDENTITIES, strict=True)
)
ALL_QUERIES = np.ones(len(IDENTITIES), bool)


def generate_embeddings(noise, seed):
    centres = np.random.default_rng(0).normal(size=(40, 32))
    errors = np.random.default_rng(seed).normal(size=(len(IDENTITIES), 32))
    return normalise((centres[IDENTITIES] + noise * errors).astype(np.float32))


def test_labelled_gain_and_standard_error_match_scikit_learn_and_scipy():
    def compute_ap_by_identity(embeddings):
        scores = []
        for query, person, camera in zip(embeddings, IDENTITIES, CAMERAS, strict=True):
            valid_mask = (person != IDENTITIES) | (camera != CAMERAS)
            scores.append(
                average_precision_score(
                    IDENTITIES[valid_mask] == person, embeddings[valid_mask] @ query
                )
            )
        return np.reshape(scores, (40, 6)).mean(1)

    old = generate_embeddings(1.3, 1)
    new = generate_embeddings(1.0, 2)
    differences = compute_ap_by_identity(new) - compute_ap_by_identity(old)
    actual = estimate_gain(
        EvaluatedEmbeddings(old, CROPS), EvaluatedEmbeddings(new, CROPS), ALL_QUERIES
    )
    interval = stats.ttest_1samp(differences, 0).confidence_interval(0.9545)
    assert actual == pytest.approx((differences.mean(), np.ptp(interval) / 4), abs=1e-5)


def test_unlabelled_gain_is_positive_only_for_a_better_model():
    good, equivalent, poor = (
        EvaluatedEmbeddings(generate_embeddings(*x), CROPS.unlabelled())
        for x in [(0.7, 1), (0.7, 2), (1.1, 3)]
    )
    assert estimate_gain(poor, good, ALL_QUERIES).mean_ap > 0.05
    assert estimate_gain(good, poor, ALL_QUERIES).mean_ap < -0.05
    assert estimate_gain(good, equivalent, ALL_QUERIES).mean_ap < 0.01


def test_tight_but_incorrect_clusters_give_a_negative_gain(rng):
    accurate = generate_embeddings(0.7, 1)
    shuffled = rng.permutation(generate_embeddings(0.1, 2))
    evaluations = (EvaluatedEmbeddings(x, CROPS.unlabelled()) for x in (accurate, shuffled))
    assert estimate_gain(*evaluations, ALL_QUERIES).mean_ap < 0


def test_gain_is_unknown_for_four_identities():
    models = (EvaluatedEmbeddings(generate_embeddings(noise, 1), CROPS) for noise in (2.0, 0.1))
    assert estimate_gain(*models, IDENTITIES < 4) == UNKNOWN_GAIN


@pytest.mark.parametrize(
    ("gain", "is_undertrained", "outcome", "expected_model"),
    [
        (Gain(0.10, 0.02), False, "helped", "adapted"),
        (Gain(0.10, 0.02), True, "helped", "adapted"),
        (Gain(0.03, 0.02), False, "no_clear_change", "adapted"),
        (Gain(0.005, 0.001), False, "no_clear_change", "starting"),
        (Gain(-0.01, 0.02), False, "no_clear_change", "starting"),
        (Gain(-0.10, 0.02), False, "did_not_help", "starting"),
        (Gain(-0.10, 0.02), True, "too_little_time", "starting"),
        (Gain(0.2, 0.02).add_gain(UNKNOWN_GAIN), False, "no_clear_change", "starting"),
    ],
)
def test_decision_follows_the_gain_and_its_significance(
    gain, is_undertrained, outcome, expected_model
):
    decision = make_decision(gain, False, is_undertrained)
    assert (decision["outcome"], decision["kept"]) == (outcome, expected_model)
    assert ("Adaptation helped" in decision["verdict"]) == (outcome == "helped")


def test_validation_split_holds_out_whole_identities(rng):
    groups = group_by_appearance(generate_embeddings(0.5, 1), CROPS.unlabelled(), rng)
    validation_mask = select_validation_mask(groups, IDENTITIES == 7, rng)
    assert 40 <= validation_mask.sum() <= 66 and validation_mask[IDENTITIES == 7].all()
    assert not set(IDENTITIES[validation_mask]) & set(IDENTITIES[~validation_mask])


def test_only_near_duplicates_are_grouped_into_tracks(dataset, embedder):
    content = {}
    records = []
    for person, path in enumerate(dataset.query.paths[::4]):
        image = Image.open(io.BytesIO(dataset.query.read(path)))
        for shift in (0, 0.5, 1, 1.5) if person < 3 else (0,):
            image.resize((64, 128), box=(shift, 0, 62 + shift, 128)).save(
                buffer := io.BytesIO(), "PNG"
            )
            content[f"{person} {shift}"] = buffer.getvalue()
            records.append(Record(f"{person} {shift}", "gate", str(person)))
    crops = Crops.of(records, content.__getitem__)
    tracks = group_near_duplicates(crops, embedder.embed_crops(crops)).track_numbers()
    assert np.ptp(tracks[:12].reshape(3, 4), axis=1).max() == 0 and len(set(tracks[:12])) == 3
    assert tracks[:12].min() >= 0 and set(tracks[12:]) == {-1}


def test_weight_interpolation_is_linear(model):
    other = type(model).random(model.architecture, seed=1)
    start, end, interpolated = (
        x.variables["params"]["stages_0"]["conv1"]["weight"]
        for x in (model, other, interpolate_weights(model, other, 0.25))
    )
    np.testing.assert_allclose(interpolated, 0.75 * start + 0.25 * end, atol=1e-6)
