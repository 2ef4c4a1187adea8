"""`cefl people`: from crops to the linker's input, and from its result to the files."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import adjusted_rand_score

import cefl_jax
from benchmarks.video.generated_sites import SiteSettings, generate_site
from cefl_jax import InputError
from cefl_jax.cli import main
from cefl_jax.data.records import CropLocation, Crops, Record
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.linking import link_tracks
from cefl_jax.training.pseudo_labels import assign_pseudo_labels
from cefl_jax.video import crop_linking
from reid_core.text import format_duration

NAN = float("nan")


@pytest.fixture
def linked_tables(monkeypatch):
    """The tables that the linker was given. All tracks become one identity."""
    tables = []

    def link_into_one_identity(table, **options):
        tables.append(table)
        return link_tracks(table, **options)._replace(identities=np.zeros(len(table), int))

    monkeypatch.setattr(crop_linking, "link_tracks", link_into_one_identity)
    return tables


def write_manifest(directory, market, rows, columns="camera,track,frame,identity"):
    """Each row is an image's index, and the cells of `columns`."""
    images = sorted((market / "query").iterdir())[::4]
    lines = [f"path,{columns}"]
    for index, (image_index, cells) in enumerate(rows):
        shutil.copy(images[image_index], directory / f"{index}.jpg")
        lines.append(f"{index}.jpg,{cells}")
    (directory / "crops.csv").write_text("\n".join(lines))
    return directory / "crops.csv"


def test_crops_without_tracks_become_tracks_that_skip_no_frame(
    tmp_path, market, model_directory, linked_tables
):
    rows = [(0, "gate,3/1,5,"), (1, "gate,3/1,9,"), (2, "gate,,5,"), (2, "gate,,6,")]
    rows += [(3, "gate,,7,"), (2, "gate,,9,"), (4, "hall,,,"), (5, "hall,,,-1")]
    cefl_jax.people(write_manifest(tmp_path, market, rows), tmp_path / "out", model_directory)
    assert sorted((*x[:4], x.person) for x in ResultDirectory(tmp_path / "out").read_tracks()) == [
        ("gate", "1", 5, 9, "1"),
        ("gate", "2", 5, 6, "1"),
        ("gate", "3", 7, 7, "1"),
        ("gate", "4", 9, 9, "1"),
        ("hall", "5", None, None, "1"),
        ("hall", "6", None, None, "-1"),
    ]
    (table,) = linked_tables
    assert table.crops.tracks.tolist() == [0, 0, 1, 1, 2, 3, 4]
    assert table.cameras.tolist() == [0, 0, 0, 0, 1]
    np.testing.assert_array_equal(table.frames, [[5, 9], [5, 6], [7, 7], [9, 9], [NAN, NAN]])


def test_each_days_camera_is_its_own_recording_with_its_stored_boxes(
    result_directory, make_result_directory, tmp_path, model_directory, linked_tables
):
    tuesday = make_result_directory(tmp_path / "tuesday")
    tuesday.get_boxes_path("gate").parent.mkdir()
    tuesday.get_boxes_path("gate").write_text("35,1,7,8,9,10,1\n35,99,0,0,5,5,1\n")
    cefl_jax.people([result_directory.path, tuesday.path], tmp_path / "week", model_directory)
    (table,) = linked_tables
    assert table.camera_names == ("monday/=hall", "monday/gate", "tuesday/=hall", "tuesday/gate")
    in_tuesday_gate = table.cameras[table.boxes.tracks] == 3
    (index,) = np.flatnonzero(in_tuesday_gate & (table.frames[table.boxes.tracks, 0] == 30))
    assert (table.boxes.times[index], *table.boxes.boxes[index]) == (3.5, 7, 8, 9, 10)
    tracks = ResultDirectory(tmp_path / "week").read_tracks()
    assert ("gate", "tuesday/1", 30, 40, 3, 4, "1") in [track[:7] for track in tracks]


def test_long_track_embeds_16_crops_and_keeps_all_boxes(
    tmp_path, market, model_directory, linked_tables
):
    rows = [(frame % 3, f"gate,1,{frame},0,0,10,30") for frame in range(40)]
    manifest = write_manifest(tmp_path, market, rows, "camera,track,frame,x,y,w,h")
    assert cefl_jax.people(manifest, tmp_path / "out", model_directory)["crops"] == 40
    (table,) = linked_tables
    assert len(table.crops.tracks) == 16 and table.boxes.times.tolist() == list(range(40))


def test_colour_crops_are_embedded_in_greyscale_too_if_a_track_has_no_colour(
    tmp_path, market, model_directory, linked_tables
):
    manifest = write_manifest(tmp_path, market, [(0, "gate,1,,"), (0, "gate,2,,"), (1, "gate,3,,")])
    cefl_jax.people(manifest, tmp_path / "day", model_directory)
    Image.open(tmp_path / "0.jpg").convert("L").save(tmp_path / "1.jpg", "PNG")
    cefl_jax.people(manifest, tmp_path / "dusk", model_directory)
    day, dusk = linked_tables
    assert day.greyscale_crops is None and dusk.crops.tracks.tolist() == [0, 2]
    np.testing.assert_allclose(*dusk.greyscale_crops.embeddings[:2], atol=1e-5)


def test_identical_crops_in_one_frame_are_two_people(tmp_path, market, model_directory):
    rows = [(x, f"gate,{x}{copy},{x},") for x in range(6) for copy in "ab"]
    cefl_jax.people(write_manifest(tmp_path, market, rows), tmp_path / "out", model_directory)
    person = {x.track: x.person for x in ResultDirectory(tmp_path / "out").read_tracks()}
    assert all(person[f"{x}a"] != person[f"{x}b"] for x in range(6))


def test_second_run_keeps_corrections_and_deletions(
    tmp_path, market, model_directory, linked_tables, capsys
):
    manifest = write_manifest(tmp_path, market, [(x, f"gate,{x},,") for x in range(3)])
    out = tmp_path / "out"
    table = out / "people.csv"

    def run_command(images=manifest):
        main(["people", str(images), "--out", str(out), "--model", str(model_directory)])
        return capsys.readouterr().out.splitlines()[0]

    assert run_command() == "1 person in 3 tracks."
    table.write_text("person,camera,track\nAna,gate,0\nBo,gate,1\n1,gate,2\n")
    assert run_command() == run_command(out) == "3 people in 3 tracks, by the corrected table."
    with pytest.raises(InputError, match="other inputs"):
        cefl_jax.people(tmp_path / "0.jpg", out, model_directory)
    (source_image,) = cefl_jax.forget(out, "Bo").source_images
    assert source_image == str(tmp_path / "1.jpg")
    assert run_command().startswith("2 people in 2 tracks")
    (tmp_path / "1.jpg").unlink()
    assert run_command().startswith("2 people in 2 tracks") and "Bo" not in table.read_text()


def test_invalid_options_are_rejected_before_any_output(tmp_path, market, model_directory):
    rows = [(x, f"gate,{x},{x}") for x in range(3)]
    manifest = write_manifest(tmp_path, market, rows, "camera,track,seconds")
    other_site = {"format": 1, "time_unit": "seconds", "overlaps": [], "transits": []}
    other_site["clocks"] = {"yard": {"offset": 0, "source": "unknown"}}
    (tmp_path / "yard.json").write_text(json.dumps(other_site))
    for message, images, options in [
        ("200 or more", manifest, {"minutes": 1}),
        ("camera 'hall', but the cameras are gate", manifest, {"clock_offsets": {"hall": 3}}),
        ("seconds column", market / "query", {"clock_offsets": {"1": 3}}),
        ("calibration.json does not exist", manifest, {"calibration": tmp_path}),
        ("has the cameras yard", manifest, {"calibration": tmp_path / "yard.json"}),
    ]:
        with pytest.raises(InputError, match=message):
            cefl_jax.people(images, tmp_path / "out", model_directory, **options)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", ["gate", "gate=soon", "=3", "gate=nan"])
def test_malformed_clock_offset_is_a_usage_error(value, capsys):
    with pytest.raises(SystemExit):
        main(["people", "crops", "--out", "out", "--clock-offset", value])
    assert "CAMERA=SECONDS" in capsys.readouterr().err


@pytest.fixture
def link_generated_site(tmp_path, market, model_directory, monkeypatch):
    """Runs `cefl people` on a generated site, with its embeddings in place of the model's."""
    image = next((market / "query").iterdir())

    def run_command(site, name, *arguments):
        table = site.table
        (tmp_path / name).mkdir()
        lines = ["path,camera,track,seconds,x,y,w,h"]
        for index, (track, time, box) in list(enumerate(zip(*table.boxes, strict=True)))[::3]:
            shutil.copy(image, tmp_path / name / f"{index}.jpg")
            cells = f"{index}.jpg", ("gate", "<b>hall")[table.cameras[track]], track, time, *box
            lines.append(",".join(map(str, cells)))
        (tmp_path / name / "crops.csv").write_text("\n".join(lines))

        def get_embeddings(embedder, crops, *cache):
            return table.crops.embeddings[4 * crops.tracks.astype(int) + np.arange(len(crops)) % 4]

        monkeypatch.setattr(crop_linking, "_embed_with_cache", get_embeddings)
        out = tmp_path / f"{name}-result"
        manifest = tmp_path / name / "crops.csv"
        main(
            [
                "people",
                str(manifest),
                "--out",
                str(out),
                "--model",
                str(model_directory),
                *arguments,
            ]
        )
        return out

    return run_command


def test_calibration_is_stored_reported_and_reused(link_generated_site, rng):
    site = generate_site(SiteSettings(person_count=30, max_clock_offset=500, track_noise=0.4), rng)
    monday = link_generated_site(site, "monday", "--clock-offset", "GATE=7200")
    tracks = sorted(ResultDirectory(monday).read_tracks(), key=lambda track: int(track.track))
    assert adjusted_rand_score(site.people, [track.person for track in tracks]) == 1
    offset = 7200 + np.diff(site.clock_offsets)[0]
    clocks = json.loads((monday / "calibration.json").read_text())["clocks"]
    assert clocks["<b>hall"]["offset"] == pytest.approx(offset, abs=0.1)
    report = (monday / "report.html").read_text()
    assert "held-out matches" in report and "&lt;b&gt;hall" in report and "<b>hall" not in report
    start = site.table.seconds[:, 0] + np.array([7200, offset])[site.table.cameras]
    assert f'<div class="ends note"><span>{format_duration(start.min())[:-1]}' in report

    few_people = generate_site(SiteSettings(person_count=7, track_noise=0.4), rng)
    tuesday = link_generated_site(few_people, "tuesday", "--calibration", str(monday))
    assert len(json.loads((tuesday / "calibration.json").read_text())["overlaps"]) == 1


def test_links_are_stored_and_deleted_with_their_person(link_generated_site, rng):
    out = link_generated_site(
        generate_site(SiteSettings(person_count=7, track_noise=0.3), rng), "a"
    )
    person = {(x.camera, x.track): x.person for x in ResultDirectory(out).read_tracks()}

    def read_linked_people():
        links = json.loads((out / "links.json").read_text())["links"]
        return sorted([person[tuple(track)] for track in link["tracks"]] for link in links)

    assert read_linked_people() == [[name, name] for name in "1234567"]
    cefl_jax.forget(out, "3")
    assert read_linked_people() == [[name, name] for name in "124567"]


def test_users_own_calibration_file_is_not_overwritten(tmp_path, market, model_directory):
    manifest = write_manifest(tmp_path, market, [(0, "gate,1,,")])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/calibration.json").write_text("intrinsics")
    with pytest.raises(InputError):
        cefl_jax.people(manifest, tmp_path / "out", model_directory)
    assert (tmp_path / "out/calibration.json").read_text() == "intrinsics"


def test_pseudo_labels_use_the_boxes_of_crops_that_were_not_sampled(rng):
    site = generate_site(SiteSettings(track_noise=0.9, duration=40), rng)
    table = site.table
    all_crops = Crops.of(
        Record("", str(table.cameras[track]), "", str(track), CropLocation(None, time, *box))
        for track, time, box in zip(*table.boxes, strict=True)
    )
    first_rows = np.searchsorted(table.boxes.tracks, table.crops.tracks)
    sample = all_crops[first_rows + 12 * table.cameras[table.crops.tracks]]

    def score_labels(crops):
        labels = assign_pseudo_labels(table.crops.embeddings, crops).labels
        return adjusted_rand_score(site.people[table.crops.tracks], labels)

    assert score_labels(dataclasses.replace(sample, unsampled=all_crops)) == 1
    assert score_labels(sample) < 1


def test_pseudo_labels_differ_for_tracks_in_one_frame(rng):
    settings = SiteSettings(person_count=3, track_noise=0.2, crops_per_track=6)
    tracks, embeddings = generate_site(settings, rng).table.crops
    frames = np.arange(len(tracks)) - 15 * (tracks == 3)
    crops = Crops.of(
        Record(
            "",
            "gate" if track % 3 == 0 else f"hall{track // 3}",
            "",
            str(track),
            CropLocation(frame),
        )
        for track, frame in zip(tracks, frames, strict=True)
    )
    labels = assign_pseudo_labels(embeddings, crops).labels[::6]
    assert (labels[:3] == labels[3:]).tolist() == [False, True, True]
