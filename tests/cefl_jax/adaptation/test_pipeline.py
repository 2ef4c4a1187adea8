import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import cefl_jax
from cefl_jax import InputError
from cefl_jax.adaptation import gain_estimation, planning, rounds
from cefl_jax.adaptation.gain_estimation import Gain
from cefl_jax.adaptation.model_selection import ModelSelector
from cefl_jax.adaptation.validation_split import ValidationSplit
from cefl_jax.cli import main
from cefl_jax.data import synthetic
from cefl_jax.data.records import Crops, Record
from cefl_jax.data.result_directory import Track
from cefl_jax.recipes import cluster
from cefl_jax.results.writer import write_results
from cefl_jax.training.checkpoints import Checkpoints
from cefl_jax.training.loop import TrainingLoop
from cefl_jax.training.pseudo_labels import assign_pseudo_labels
from reid_core.workdir import Workdir

SHORT_MINUTES = 0.01  # Too short for training.


@pytest.fixture(scope="module")
def target_domain(tmp_path_factory):
    """`crops` has a directory per camera and no labels. `test` has 18 other identities."""
    directory = tmp_path_factory.mktemp("site")
    synthetic.write(synthetic.generate(people=36), directory / "set")
    for number, path in enumerate(sorted(directory.glob("set/*train/*.jpg"))):
        (camera := directory / "crops" / f"<b>gate {path.name[6]}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, camera / f"{number * 7919 % 1000}.jpg")
    return SimpleNamespace(
        crops=directory / "crops",
        train=directory / "set/bounding_box_train",
        test=directory / "set/bounding_box_test",
    )


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(planning, "_MAX_PASSES", 8)
    monkeypatch.setattr(TrainingLoop, "_simulate_epoch_hook", lambda *_: None)


def compute_true_map(model, people):
    embedder = cefl_jax.load(model)
    crops = embedder.find_crops(people)
    split = embedder.embed(crops.paths.tolist()), crops.identities, crops.cameras
    return cefl_jax.evaluate(*split, *split).mean_ap


def read_fingerprint(directory):
    return cefl_jax.load(directory).model.fingerprint()


@pytest.mark.long
def test_larger_budget_continues_training_and_archives_the_previous_model(
    target_domain, model_directory, tmp_path, monkeypatch
):
    def adapt(minutes, **options):
        return cefl_jax.adapt(target_domain.crops, tmp_path, model_directory, minutes, **options)

    short_run = adapt(SHORT_MINUTES)
    untrained = read_fingerprint(tmp_path / "model")
    assert short_run["steps"] == 0 and "too little time to train" in short_run["verdict"]

    trained = adapt(10)
    assert (trained["outcome"], trained["kept"], trained["steps"]) == ("helped", "adapted", 100)
    assert trained["seconds"] > short_run["seconds"] and adapt(5) == trained
    assert read_fingerprint(tmp_path / "model") == read_fingerprint(tmp_path / "adapted")
    assert read_fingerprint(tmp_path / "earlier" / untrained) == untrained
    before, after = (
        compute_true_map(path, target_domain.test) for path in (model_directory, tmp_path / "model")
    )
    # The interpolations tie on so few people, so this must hold for the smallest one.
    assert after > before + 0.1
    report = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;gate 1" in report and "<b>" not in report

    monkeypatch.setattr(
        TrainingLoop, "run", None
    )  # Labelled images repeat the selection, not the training.
    labelled_run = adapt(10, labelled=target_domain.test)
    expected_gain = compute_true_map(tmp_path / "adapted", target_domain.test) - before
    assert labelled_run["gain"]["mean_ap"] == pytest.approx(expected_gain, abs=1e-3)
    assert (
        labelled_run["steps"] == 100
        and "measured on the labelled people" in labelled_run["verdict"]
    )
    with pytest.raises(InputError, match="Give --labelled again"):
        adapt(20)


def test_worse_model_is_saved_but_not_published(
    target_domain, model, model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(gain_estimation, "estimate_gain", lambda *_, **__: Gain(-0.1, 0.01))
    arguments = (
        target_domain.crops,
        "--init",
        model_directory,
        "--out",
        tmp_path,
        "--minutes",
        SHORT_MINUTES,
    )
    main(["adapt", *map(str, arguments)])
    assert (
        read_fingerprint(tmp_path) == model.fingerprint() != read_fingerprint(tmp_path / "adapted")
    )
    assert "The starting model was kept" in capsys.readouterr().out


@pytest.mark.long
def test_interrupted_round_resumes_and_reports_a_collapse(
    target_domain, model_directory, tmp_path, monkeypatch, capsys
):
    def cluster_with_failures(features, *settings):
        if (epoch := next(epochs)) == "interrupted":
            raise KeyboardInterrupt
        clustering = assign_pseudo_labels(features, *settings)
        return (
            clustering._replace(labels=0 * clustering.labels, count=1)
            if epoch == "collapsed"
            else clustering
        )

    epochs = iter(["first", "second", "interrupted", "collapsed"])
    monkeypatch.setattr(planning, "_MAX_PASSES", 12)
    monkeypatch.setattr(cluster, "assign_pseudo_labels", cluster_with_failures)
    monkeypatch.setattr(Checkpoints, "is_optional_save_due", lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        cefl_jax.adapt(target_domain.crops, tmp_path, model_directory)
    metrics = cefl_jax.adapt(target_domain.crops, tmp_path, model_directory)
    assert "resuming from step 100" in capsys.readouterr().err
    assert metrics["steps"] == 50 and "collapsed in epoch 3" in metrics["verdict"]


def test_larger_sample_keeps_the_validation_images(
    target_domain, model_directory, tmp_path, monkeypatch
):
    make_plan = planning.make_plan
    sizes = iter([300, 400])
    monkeypatch.setattr(
        planning, "make_plan", lambda *arguments: make_plan(*arguments) | {"images": next(sizes)}
    )
    for minutes in SHORT_MINUTES, 2 * SHORT_MINUTES:
        cefl_jax.adapt(target_domain.crops, tmp_path, model_directory, minutes)
    record = json.loads((tmp_path / "run.json").read_text())
    crops = Crops.of([Record("")] * 432)
    small, large = (planning.sample_crops(crops, size, 0) for size in (300, 400))
    first = small[record["start"]["held_out"]]
    second = large[record["start-2"]["held_out"]]
    assert len(first) > 30 and np.intersect1d(second, small).tolist() == first.tolist()


def test_selection_returns_the_embeddings_of_a_winning_previous_model(
    target_domain, model, embedder, monkeypatch
):
    crops = embedder.find_crops(target_domain.crops)[np.arange(0, 432, 6)]
    split = ValidationSplit(crops, np.arange(72) % 5 == 0, np.ones(72, bool), None)
    monkeypatch.setattr(gain_estimation, "estimate_gain", lambda *_, **__: Gain(-0.1, 0.01))
    selector = ModelSelector(model, split, embedder.embed_crops(crops))
    previous_model = cefl_jax.Model.random(model.architecture, seed=1)
    selection = selector.select_model(None, selector.make_candidate(previous_model, 1.0))
    assert selection.model is previous_model
    np.testing.assert_array_equal(
        selection.embeddings, cefl_jax.Embedder(previous_model).embed_crops(crops)
    )


def test_labelled_images_are_excluded_from_training(
    target_domain, model_directory, tmp_path, monkeypatch
):
    def train(self, crops, *_):
        trained.update(map(crops.read, crops.paths))

    trained = set()
    labelled = sorted(target_domain.train.glob("000[1-6]_*"))
    for path in labelled:
        (person := tmp_path / "people" / f"person {path.name[3]}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, person / f"{path.name[6]}{path.name[9]}.jpg")
    monkeypatch.setattr(rounds.AdaptationRound, "_train_model", train)
    cefl_jax.adapt(
        target_domain.crops, tmp_path / "out", model_directory, labelled=tmp_path / "people"
    )
    assert len(trained) > 200 and not trained & {path.read_bytes() for path in labelled}
    train_images = sorted(target_domain.train.glob("001[0-5]_*"))
    with pytest.raises(InputError, match="among the images trained on"):
        cefl_jax.adapt(
            target_domain.crops, tmp_path / "out", model_directory, labelled=train_images
        )


def test_uncorrected_result_directory_as_labels_gives_no_accuracy_claim(
    target_domain, model_directory, tmp_path
):
    images = sorted(target_domain.train.iterdir())[:204]
    who = tmp_path / "who"
    tracks = [Track(path.stem.split("_")[1][:2], str(index)) for index, path in enumerate(images)]
    crops = cefl_jax.Crops.of(
        cefl_jax.Record(str(path), track.camera, "", track.track)
        for path, track in zip(images, tracks, strict=True)
    )
    workdir = Workdir(who, {"task": "people"})
    with workdir.acquire_lock({}):
        write_results(workdir, crops, tracks, [int(path.stem.split("_")[0]) for path in images])
    metrics = cefl_jax.adapt(who, tmp_path / "out", model_directory, SHORT_MINUTES, labelled=who)
    assert "nobody has corrected, which is not accuracy" in metrics["verdict"]
    assert metrics["outcome"] != "helped"


def test_invalid_input_raises_before_any_output_is_written(
    target_domain, model_directory, tmp_path
):
    for images, labelled, message in [
        (target_domain.test, None, "200 or more"),
        (target_domain.crops, target_domain.crops, "needs identities"),
        (target_domain.crops, sorted(target_domain.train.glob("000[1-4]_*")), "5 or more people"),
    ]:
        with pytest.raises(InputError, match=message):
            cefl_jax.adapt(images, tmp_path, model_directory, labelled=labelled)
    with pytest.raises(InputError, match="path is empty"):
        cefl_jax.adapt(target_domain.crops, "", model_directory)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("people", [1, 3])
def test_too_few_identities_keep_the_initial_model(
    people, target_domain, model, model_directory, tmp_path
):
    (tmp_path / "crops").mkdir()
    for number, path in enumerate(sorted(target_domain.train.glob("*_c1_00.jpg"))[:people] * 200):
        shutil.copy(path, tmp_path / f"crops/{number}.jpg")
    metrics = cefl_jax.adapt(tmp_path / "crops", tmp_path / "out", model_directory, SHORT_MINUTES)
    assert (metrics["cameras"], metrics["gain"]) == (1, None)
    assert read_fingerprint(tmp_path / "out") == model.fingerprint()


@pytest.mark.parametrize(
    ("is_reid", "images", "seconds", "height", "sample_size"),
    [
        (True, 1200, 10, 256, 1200),
        (True, 13_000, 600, 256, 13_000),
        (True, 100_000, 600, 192, 45_255),
        (False, 100_000, 600, 128, 90_510),
    ],
)
def test_plan_limits_downscaling_for_reid_weights(
    monkeypatch, is_reid, images, seconds, height, sample_size
):
    monkeypatch.setattr(planning, "_measure_seconds_per_image", lambda _: 0.001)
    architecture = SimpleNamespace(definition=SimpleNamespace(stages=5))
    model = SimpleNamespace(architecture=architecture, is_reid_trained=is_reid)
    embedder = SimpleNamespace(model=model, size=(256, 128))
    plan = planning.make_plan(embedder, images, seconds)
    assert (plan["height"], plan["images"]) == (height, sample_size)


def test_min_training_time_scales_with_cpu_load():
    idle, busy = (
        planning.Throughput(0.003, cores).estimate_min_training_seconds() for cores in (2.0, 0.4)
    )
    assert busy == pytest.approx(4 * idle)


def test_sampling_subsamples_long_tracks_first():
    crops = Crops.of(Record(str(i), "", "", "long" if i < 100 else "") for i in range(120))
    assert (planning.sample_crops(crops, 28, 0) >= 100).sum() == 20
    assert (
        planning.subsample_tracks(crops, 0).tolist() == planning.sample_crops(crops, 28, 0).tolist()
    )
    assert planning.sample_crops(crops, 500, 0).tolist() == list(range(120))
