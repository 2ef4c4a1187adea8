"""A forgotten person stays deleted everywhere, and no command damages the user's files."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cefl_jax
from cefl_jax import Gallery, InputError, forget
from cefl_jax.adaptation import pipeline as adapt_module
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.retrieval.index import Index
from cefl_jax.video import pipeline as track_module
from reid_core import files
from reid_core.video import open_video_writer
from reid_core.workdir import Workdir

FRAME_COUNT = 30
USER_CONTENT = b"the user's own"


def read_thumbnails(directory):
    return re.findall('src="(.*?)"', Path(directory, "report.html").read_text())


def name_tracks(directory):
    rows = [f"P{x.track},{x.camera},{x.track}\n" for x in ResultDirectory(directory).read_tracks()]
    Path(directory, "people.csv").write_text("person,camera,track\n" + "".join(rows))


def write_user_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(USER_CONTENT)
    return Path(path)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_track(model_directory, rng):
    """Track 1 has a red box. It crosses in front of the larger box of track 2."""
    rows = []
    with open_video_writer("gate.mp4", (96, 256), 5) as write:
        for index in range(FRAME_COUNT):
            pixels = rng.integers(60, 90, (96, 256, 3), np.uint8)
            pixels[20:80, 8 * index : 8 * index + 16] = 255, 0, 0
            write(pixels, index / 5)
            rows += [(index + 1, 1, 8 * index, 20, 16, 60), (index + 1, 2, 100, 4, 60, 90)]
    np.savetxt("gate.txt", rows, "%d")

    def run(video="gate.mp4", **options):
        return cefl_jax.track(video, "monday", model_directory, detections="gate.txt", **options)

    return run


@pytest.fixture
def crop_names(market, model_directory):
    """`monday`, made from the user's six `crops/`, each of which is the track of one person."""
    Path("crops").mkdir()
    for path in sorted((market / "query").iterdir())[::4][:6]:
        shutil.copy(path, "crops")
    cefl_jax.people("crops", "monday", model_directory)
    name_tracks("monday")
    return {x.identity: Path(x.path).name for x in ResultDirectory("monday").read_records()}


def test_render_never_replaces_footage(run_track):
    run_track()
    footage = Path("gate.mp4").read_bytes()
    os.renames("gate.mp4", "monday/videos/gate.mp4")
    with pytest.raises(InputError, match="in the footage"):
        run_track("monday/videos/gate.mp4", render=True)
    shutil.copy2("monday/videos/gate.mp4", "gate.mp4")
    with pytest.raises(InputError, match="did not create it"):
        run_track(render=True)
    forget("monday", 1)
    assert Path("monday/videos/gate.mp4").read_bytes() == footage


@pytest.mark.parametrize(
    "name", ["tracks/gate.txt", "crops/gate/1/1.jpg", "people.csv", "crops.csv", "report.html"]
)
def test_a_resumed_run_never_replaces_a_user_file(run_track, monkeypatch, name):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(track_module, "scan_footage", interrupt)
        run_track()
    path = write_user_file(f"monday/{name}")
    with pytest.raises(InputError, match="did not create it"):
        run_track()
    assert path.read_bytes() == USER_CONTENT


def test_a_new_run_never_takes_over_a_hidden_directory(run_track):
    path = write_user_file("monday/.work/notes")
    with pytest.raises(InputError, match="did not create it"):
        run_track()
    assert path.read_bytes() == USER_CONTENT


def test_forget_keeps_and_names_user_files_in_its_directories(result_directory):
    names = ["crops/gate/1/35.jpg", "report/2024.html", "site/checkpoints/1/a", "site/report.html"]
    names += ["walks/3/gate_track1_frame5.zip"]
    hidden_names = ["videos/.gate.mp4.partial", "walks/Ana/.notes"]
    paths = [write_user_file(result_directory.path / name) for name in names + hidden_names]
    notices = forget(result_directory.path, 3).out_of_reach
    assert all(path.read_bytes() == USER_CONTENT for path in paths)
    assert notices[-1].endswith(f"{', '.join(names)}.")


def test_force_never_replaces_an_input_or_a_table(crop_names, cefl, refused, model_directory):
    Path("list.csv").write_text(f"path\ncrops/{crop_names['P1']}\n")
    for source, output, message in [
        ("list.csv", "list.csv", "is an input"),
        ("monday", "monday/people.csv", "belongs to the run"),
    ]:
        expected = Path(output).read_bytes()
        with refused(message):
            cefl("embed", source, "--model", model_directory, "--out", output, "--force")
        assert Path(output).read_bytes() == expected


@pytest.mark.parametrize("prefix", ["", "renamed_"])
def test_forget_finds_crops_that_moved(crop_names, embedder, prefix):
    gallery = Gallery("i", embedder)
    gallery.add("crops")
    for name in crop_names.values():
        os.renames(f"crops/{name}", f"archive/{prefix}{name}")
    gallery.add("archive", "*")
    result = forget("monday", "P1", "i")
    expected = {prefix + name for person, name in crop_names.items() if person != "P1"}
    assert {Path(name).name for name in Index("i").names} == expected
    assert str(files.make_absolute(f"archive/{prefix}{crop_names['P1']}")) in result.source_images


def test_forget_spares_another_image_at_a_reused_path(crop_names, embedder, market):
    shutil.copy(sorted((market / "query").iterdir())[-1], f"crops/{crop_names['P1']}")
    Gallery("i", embedder).add("crops")
    result = forget("monday", "P1", "i")
    assert len(Index("i")) == len(crop_names) and not result.source_images
    assert any(crop_names["P1"] in notice for notice in result.out_of_reach)


def test_the_report_keeps_the_thumbnails_of_moved_crops(crop_names, model_directory):
    cefl_jax.people("monday", "monday")
    expected = read_thumbnails("monday")
    Path("crops").rename("archive")
    cefl_jax.people("monday", "monday")
    assert read_thumbnails("monday") == expected and len(set(expected)) == len(crop_names)
    forget("monday", "P1")
    assert read_thumbnails("monday") == expected[1:]
    cefl_jax.people("archive", "monday", model_directory)
    assert all(Path(x.path).exists() for x in ResultDirectory("monday").read_records())


def test_forget_cleans_a_recorded_index_and_names_other_outputs(crop_names, cefl, model_directory):
    model = "--model", model_directory
    cefl("index", "monday", *model, "--index", "i")
    cefl("embed", "monday", *model, "--out", "features.npz")
    cefl("search", f"crops/{crop_names['P2']}", *model, "--index", "i", "--html", "matches.html")
    cefl("people", "monday", *model, "--out", "week")
    output = cefl("forget", "monday", "P1")
    assert crop_names["P1"] not in {Path(name).name for name in Index("i").names}
    for name in "features.npz", "matches.html", "week":
        assert str(files.make_absolute(name)) in output


def test_forget_cleans_an_adapt_run_that_moved_with_the_directory(
    model_directory, market, monkeypatch
):
    monkeypatch.setattr(adapt_module, "MIN_ADAPTATION_IMAGES", 1)
    cefl_jax.people(market / "bounding_box_train", "before/monday", model_directory)
    cefl_jax.adapt("before/monday", "before/site", model_directory, minutes=0.01)
    assert read_thumbnails("before/site")
    Path("before").rename("after")
    checkpoint = write_user_file("after/site/checkpoints/9/state")
    notes = write_user_file("after/site/round-notes.txt")
    workdir = Workdir("after/site", files.read_json("after/site/config.json"))
    with workdir.acquire_lock(), pytest.raises(InputError, match="Another run"):
        forget("after/monday", 1)
    notices = forget("after/monday", 1).out_of_reach
    assert not Path("after/site/report.html").exists() and not checkpoint.exists()
    assert notes.exists() and any("after/site" in notice for notice in notices)


def test_a_reused_id_is_refused_and_an_index_is_cleared_without_it(crop_names, embedder, cefl):
    Gallery("old.index", embedder).add("crops")
    forget("monday", "P1")
    table = Path("monday/people.csv")
    table.write_text(table.read_text().replace("P2", "p1"))
    with pytest.raises(InputError, match="forgotten earlier"):
        forget("monday", "P1", "old.index")
    cefl("forget", "monday", "--index", "old.index")
    assert (
        len(ResultDirectory("monday").read_tracks())
        == len(Index("old.index"))
        == len(crop_names) - 1
    )


def test_tracking_again_restores_nothing(run_track):
    run_track()
    name_tracks("monday")
    old_table = Path("monday/people.csv").read_text()
    forget("monday", "P1")
    expected = {x: x.read_bytes() for x in Path("monday").rglob("*") if x.is_file()}
    Path("monday/metrics.json").unlink()
    Path("monday/people.csv").write_text(old_table)
    run_track()
    assert {x: x.read_bytes() for x in Path("monday").rglob("*") if x.is_file()} == expected
    Path("monday/uncorrected.csv").unlink()
    with pytest.raises(InputError, match="would restore"):
        run_track()


def test_no_remaining_crop_shows_half_of_a_forgotten_person(run_track, embedder):
    def count_red_pixels(path):
        pixels = np.asarray(Image.open(path), int)
        return int((pixels[..., 0] - pixels[..., 1] > 128).sum())

    run_track()
    name_tracks("monday")
    Gallery("i", embedder).add("monday")
    shutil.copy("i", "old.index")
    red_counts = {
        x: count_red_pixels(x) for x in files.make_absolute("monday").glob("crops/gate/2/*")
    }
    forget("monday", "P1")
    forget("monday", [], "old.index")
    assert max(red_counts.values()) > 0.9 * 16 * 60
    assert all(x.exists() == (count < 0.4 * 16 * 60) for x, count in red_counts.items())
    expected = {str(path) for path in red_counts if path.exists()}
    assert expected and {x.path for x in ResultDirectory("monday").read_records()} == expected
    assert set(Index("i").names) == set(Index("old.index").names) == expected


def test_tombstones_hold_nothing_readable_and_differ_between_directories(make_result_directory):
    hashes = []
    for name in "monday", "tuesday":
        forget(make_result_directory(files.make_absolute(name)).path, 2)
        rows = [x.split(",") for x in Path(name, "forgotten.csv").read_text().splitlines()[1:]]
        hashes.append({cell for row in rows for cell in row[1:] if cell})
    assert all(re.fullmatch("h[0-9a-f]{24,}", cell) for cell in hashes[0])
    assert hashes[0] and hashes[0].isdisjoint(hashes[1])
