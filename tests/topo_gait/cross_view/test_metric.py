"""Cross-view recognition with a `ViewMetric`, on synthetic walks."""

import json

import numpy as np
import pytest
import safetensors.numpy
from sklearn.base import clone

from topo_gait import (
    InputError,
    Recognizer,
    UnusableWalk,
    ViewMetric,
    default_config,
    run_experiment,
)
from topo_gait.arrays import normalize_l2
from topo_gait.cli import main
from topo_gait.cross_view.embeddings import STRIPS, assemble_embeddings, compute_cohort_factor
from topo_gait.cross_view.fitting import extract_training_features
from topo_gait.cross_view.histograms import align_frames
from topo_gait.cross_view.strip_projection import STRIP_DIM
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.recognition.cross_view_matching import CrossViewMatcher
from topo_gait.reports import html

TRAINING_PEOPLE = range(100, 124)
ENROLLED_PEOPLE = [0, 1, 2, 3]
VIEWS = (20, 55, 90)


@pytest.fixture(scope="module")
def metric(get_short_walk):
    people = [person for person in TRAINING_PEOPLE for _ in VIEWS]
    views = VIEWS * len(TRAINING_PEOPLE)
    return ViewMetric().fit(map(get_short_walk, people, views), people, views)


@pytest.fixture(scope="module")
def recognizer(metric, get_short_walk):
    """A gallery with the metric, enrolled from the side view only."""
    walks = [get_short_walk(person, 90) for person in ENROLLED_PEOPLE]
    return Recognizer(metric=metric).fit(walks, ENROLLED_PEOPLE)


@pytest.fixture
def save_dataset(save_walks, get_short_walk):
    def write_dataset(root, people, walk_names, views):
        walks = {
            f"{person:03}/{name}/{view:03}": get_short_walk(person, view, take)
            for person in people
            for take, name in enumerate(walk_names)
            for view in views
        }
        save_walks(root, walks)

    return write_dataset


@pytest.mark.parametrize("view", [20, 38, 55])
def test_predict_is_correct_in_unenrolled_views(recognizer, get_short_walk, view):
    walks = [get_short_walk(person, view, 1) for person in ENROLLED_PEOPLE]
    assert recognizer.predict(walks).tolist() == ENROLLED_PEOPLE
    assert recognizer.predict(walk[:, :, ::-1] for walk in walks).tolist() == ENROLLED_PEOPLE


def test_predict_is_correct_when_view_changes_within_walk(recognizer, get_short_walk):
    segments = [
        [align_frames(preprocess_walk(get_short_walk(person, view, 1))) for view in (20, 90)]
        for person in ENROLLED_PEOPLE
    ]
    assert recognizer.predict(map(np.vstack, segments)).tolist() == ENROLLED_PEOPLE


def test_second_crossing_must_be_same_person(recognizer, get_short_walk):
    def join_crossings(first, second):
        return np.vstack([get_short_walk(first, 55, 1), get_short_walk(second, 90, 1)[:, :, ::-1]])

    assert recognizer.predict([join_crossings(0, 0), join_crossings(1, 1)]).tolist() == [0, 1]
    with pytest.raises(UnusableWalk, match="2 crossings"):
        recognizer.identify(join_crossings(0, 1))


def test_impostors_are_rejected_and_same_view_probes_accepted(recognizer, get_short_walk):
    impostors = [get_short_walk(person, view) for person in range(20, 24) for view in VIEWS]
    assert {recognizer.identify(walk).label for walk in impostors} == {None}
    probes = [get_short_walk(person, 90, 1) for person in ENROLLED_PEOPLE]
    assert [recognizer.identify(walk).label for walk in probes] == ENROLLED_PEOPLE


def test_cross_view_threshold_is_lower_for_unenrolled_view(recognizer, get_short_walk):
    enrolled = [recognizer.identify(get_short_walk(person, 90)) for person in range(20, 24)]
    unenrolled = recognizer.identify(get_short_walk(20, 20))
    assert all("across views" in result.basis for result in [*enrolled, unenrolled])
    assert unenrolled.threshold < max(result.threshold for result in enrolled)


@pytest.mark.parametrize("person_count", [2, 5, 9])
def test_false_match_rate_holds_under_domain_shift(metric, person_count):
    """All embeddings share a direction in which the training people do not vary."""
    rng = np.random.default_rng(0)
    cohort = normalize_l2(
        rng.normal(size=(70, len(STRIPS), STRIP_DIM)) * (np.arange(STRIP_DIM) < 8)
    )
    encoder = metric.encoder_._replace(
        held_out=metric.encoder_.held_out._replace(impostor_std=0.1),
        cohort_factor=compute_cohort_factor(cohort),
    )
    traits = rng.normal(size=(200, 1, STRIP_DIM))
    strips = normalize_l2(traits + rng.normal(size=(200, len(STRIPS), STRIP_DIM)) / 2 + 0.8)
    embeddings = assemble_embeddings(
        list(strips.swapaxes(0, 1)), np.full(200, np.nan), np.eye(len(VIEWS))[[0] * 200]
    )
    is_accepted = []
    for _ in range(10):
        enrolled, impostors = np.split(rng.permutation(embeddings), [person_count])
        matcher = CrossViewMatcher(encoder, enrolled, np.arange(person_count))
        threshold = matcher.compute_threshold(0.01).score
        assert (matcher.compute_scores(enrolled).diagonal() >= threshold).all()
        is_accepted.append(matcher.compute_scores(impostors).max(axis=1) >= threshold)
    assert np.mean(is_accepted) <= 0.01


def test_seed_determines_augmentation(get_short_walk):
    sequence = preprocess_walk(get_short_walk(0, 90))
    first, repeated, other = (
        extract_training_features(0, sequence, walk_count=1, seed=seed)[1].profile
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_saved_files_preserve_results_and_omit_training_labels(
    metric, recognizer, get_short_walk, tmp_path
):
    metric.save(tmp_path / "m")
    recognizer.save(tmp_path / "g")
    walks = [get_short_walk(person, 90) for person in ENROLLED_PEOPLE]
    refitted = clone(Recognizer(metric=tmp_path / "m")).fit(walks, ENROLLED_PEOPLE)
    probe = get_short_walk(1, 55, 1)
    assert refitted.identify(probe) == recognizer.identify(probe)
    assert Recognizer.load(tmp_path / "g").identify(probe) == recognizer.identify(probe)
    assert clone(recognizer).metric is metric
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o600
    with safetensors.safe_open(tmp_path / "m", "numpy") as file:
        assert json.loads(file.metadata()["metric"])["people"] == len(TRAINING_PEOPLE)
        assert f'{TRAINING_PEOPLE[-1]}"' not in file.metadata()["metric"]
    with pytest.raises(InputError, match="not a metric"):
        metric.save(tmp_path / "g")


def test_invalid_arguments_raise_input_error(get_short_walk):
    for message, call in {
        "not fitted": lambda: Recognizer(metric=ViewMetric()).fit([], []),
        "got 1, 2 and 2": lambda: ViewMetric().fit([get_short_walk(0, 90)], "ab", "ab"),
        "seed must be": lambda: ViewMetric(seed=-1).fit([], [], []),
        "got 0 of 8": lambda: ViewMetric().fit(["no file"] * 8, range(8), [90] * 8),
        "got 120 views": lambda: ViewMetric().fit([""] * 120, [0] * 120, range(120)),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_commands_add_metric_to_existing_gallery(
    metric, get_short_walk, save_dataset, tmp_path, monkeypatch, capsys
):
    def run_cli(command, status=0):
        assert main(command.split()) == status
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    metric.save("m")
    save_dataset(tmp_path / "train", TRAINING_PEOPLE[:7], ["nm-01"], VIEWS[1:])
    save_dataset(tmp_path / "staff", ENROLLED_PEOPLE, ["nm-01"], [90])
    np.save("side", get_short_walk(1, 90, 1))
    np.save("oblique", get_short_walk(1, 20, 1))
    assert "Fitted on 6 people in 2 views: 055, 090" in run_cli("fit other train --first 6")
    run_cli("enrol g staff")
    assert "4 walks were enrolled before" in run_cli("enrol g side.npy --name 001 --metric m")
    assert "enrolled before" not in run_cli("enrol g staff")
    record = json.loads(run_cli("identify g oblique.npy --format json"))[0]
    assert record["candidates"][0]["name"] == "001" and "across views" in record["threshold_basis"]
    original = (tmp_path / "g").read_bytes()
    for command, message in {
        "enrol g staff --metric other": "another metric",
        "enrol g staff --metric g": "not a metric",
        "fit g train": "not a metric",
        "fit new staff": "two views or more",
        "fit new train --exclude 5": "cannot exclude 5",
    }.items():
        assert message in run_cli(command, status=2)
    assert (tmp_path / "g").read_bytes() == original


@pytest.mark.long
def test_cross_view_protocol_counts_unusable_probe_as_error(
    get_short_walk, save_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(html, "render_report", lambda *_: b"")
    save_dataset(tmp_path / "data", TRAINING_PEOPLE[:6], ["nm-01"], VIEWS[1:])
    save_dataset(tmp_path / "data", TRAINING_PEOPLE[6:10], ["nm-01", "nm-05"], VIEWS[1:])
    for person in TRAINING_PEOPLE[6:9]:
        np.save(tmp_path / f"data/{person}/nm-05/090", get_short_walk(person, 90)[:2])
    config = default_config()
    config.data.root = str(tmp_path / "data")
    config.data.views = "all"
    config.methods = "metric"
    config.protocols = "cross_view"
    tables = run_experiment(config, tmp_path / "run")["tables"]
    assert "Of 8 tested walks, 3 are unusable" in tables["cross_view"]["note"]
    assert tables["cross_view_pairs"]["rows"]["090"]["090"]["mean"] == 25
    assert ViewMetric.load(tmp_path / "run/views.metric").encoder_.person_count == 6
