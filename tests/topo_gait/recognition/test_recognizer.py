import numpy as np
import pytest
import safetensors.numpy
from sklearn.base import clone
from sklearn.metrics import get_scorer, top_k_accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from topo_gait import LDA, InputError, Recognizer, SignatureTransformer, UnusableWalk
from topo_gait.recognition import gallery_file

PEOPLE = [1, 4, 7]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bag": True},
        {"coat": True},
        {"height": 48},
        {"height": 160},
        {"frames_a_stride": 12},
        {"frames_a_stride": 60},
        {"strides": 1},
        {"strides": 4.5},
    ],
    ids=str,
)
def test_predict_is_robust_to_recording_conditions(recognizer, get_walk, options):
    probes = (get_walk(person, 1, **options) for person in PEOPLE)
    assert recognizer.predict(probes).tolist() == PEOPLE


def test_scores_are_invariant_to_walking_direction(recognizer, get_walk):
    leftward = recognizer.identify(get_walk(2, 1))
    rightward = recognizer.identify(get_walk(2, 1)[:, :, ::-1])
    assert leftward.label == rightward.label == 2
    assert dict(rightward.candidates) == pytest.approx(dict(leftward.candidates), abs=1e-3)


def test_identify_is_open_set_and_predict_is_closed_set(recognizer, get_walk):
    impostors = [get_walk(person) for person in range(20, 26)]
    assert [recognizer.identify(impostor).label for impostor in impostors] == [None] * 6
    assert set(recognizer.predict(impostors)) <= set(range(10))


def test_two_person_gallery_rejects_impostor(get_walk):
    recognizer = Recognizer().fit([get_walk(0), get_walk(1)], ["ana", "bo"])
    labels = [recognizer.identify(get_walk(person, 1)).label for person in (0, 1, 21)]
    assert labels == ["ana", "bo", None]


def test_estimators_support_sklearn_clone_and_grid_search(get_walk):
    walks = [get_walk(person, take) for person in PEOPLE for take in (0, 1)]
    labels = np.repeat(PEOPLE, 2)
    assert not clone(Recognizer(0.5).fit(walks, labels)).people
    assert cross_val_score(make_pipeline(Recognizer()), walks, labels, cv=2).tolist() == [1, 1]
    search = GridSearchCV(Recognizer(), {"shrinkage": [0.4]}, cv=2, scoring="accuracy")
    assert search.fit(walks, labels).best_estimator_.shrinkage == 0.4
    pipeline = make_pipeline(SignatureTransformer(), LDA(shrinkage=0.5), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"signaturetransformer__windows": [6]}, cv=2).fit(walks, labels)
    assert search.best_estimator_[:1].transform(walks).shape == (6, 16 * 12)


def test_decision_function_ranks_classes_as_identify_does(get_short_walk):
    labels = ["dee", "ana", "cy", "bo"]
    recognizer = Recognizer().fit([get_short_walk(person, 90) for person in range(4)], labels)
    probes = [get_short_walk(person, 90, take=1) for person in range(4)]
    scores = recognizer.decision_function(probes)
    for probe, row in zip(probes, scores, strict=True):
        expected = dict(recognizer.identify(probe).candidates)
        assert dict(zip(recognizer.classes_, row, strict=True)) == pytest.approx(expected)
    assert top_k_accuracy_score(labels, scores, k=1) == 1
    assert get_scorer("top_k_accuracy")(recognizer, probes, labels) == 1
    recognizer.remove("cy").remove("bo")
    assert np.sign(recognizer.decision_function(probes[:2])).tolist() == [1, -1]


def test_decision_function_keeps_ranking_of_rejected_walk(recognizer, get_walk):
    frozen = np.repeat(get_walk(3)[:1], 20, axis=0)
    assert recognizer.identify(frozen).candidates[0][1] == 0
    assert recognizer.decision_function([frozen]).argmax() == recognizer.predict([frozen])[0] != 0


def test_incremental_updates_equal_fresh_fit(get_walk):
    updated = Recognizer().add([get_walk(0)], ["a"]).add([get_walk(9), get_walk(1)], ["x", "b"])
    updated.predict([get_walk(0)])
    updated.remove("x").add([get_walk(2), get_walk(0)], ["c", "a"])
    fresh = Recognizer().fit(map(get_walk, range(3)), "abc")
    assert updated.identify(get_walk(1, 1)) == fresh.identify(get_walk(1, 1))


def test_save_and_load_preserve_identification(recognizer, get_walk, tmp_path):
    recognizer.save(tmp_path / "g")
    probe = get_walk(3, 1)
    assert Recognizer.load(tmp_path / "g").identify(probe) == recognizer.identify(probe)


def test_save_does_not_overwrite_other_formats(recognizer, tmp_path):
    (tmp_path / "notes").write_text("keep me")
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "weights")
    for name in ("notes", "weights"):
        with pytest.raises(InputError, match="not a gallery"):
            recognizer.save(tmp_path / name)
    assert (tmp_path / "notes").read_text() == "keep me"


def test_load_rejects_later_format_version(recognizer, tmp_path, monkeypatch):
    recognizer.save(tmp_path / "g")
    older_format = gallery_file.GALLERY_FORMAT._replace(version=1)
    monkeypatch.setattr(gallery_file, "GALLERY_FORMAT", older_format)
    with pytest.raises(InputError, match="from a later release"):
        Recognizer.load(tmp_path / "g")


def test_unusable_walk_is_reported_by_index(get_walk):
    with pytest.warns(UserWarning, match="skipped walk 1 of 'b'"):
        recognizer = Recognizer().fit([get_walk(0), get_walk(1)[:2], get_walk(2)], "abc")
    assert recognizer.people == ["a", "c"]
    with pytest.raises(UnusableWalk, match="walk 1"):
        recognizer.predict([get_walk(0), get_walk(1)[:2]])


def test_invalid_arguments_raise_input_error(recognizer, get_walk):
    walk = get_walk(0)
    for message, call in {
        "at least 2": lambda: Recognizer().predict([walk]),
        "equal lengths, got 1 and 2": lambda: Recognizer().fit([walk], "ab"),
        "strings or integers": lambda: Recognizer().fit([walk], [0.5]),
        "both 'a' and 'b'": lambda: Recognizer().fit([walk, walk], "ab"),
        "did you mean 'anna'": lambda: Recognizer().add([walk], ["anna"]).remove("ana"),
        "false-match rate": lambda: recognizer.identify(walk, false_match_rate=5),
        "top": lambda: recognizer.identify(walk, top=0),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
