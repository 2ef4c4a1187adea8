import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from topo_gait import signature
from topo_gait.cli import main
from topo_gait.recognition.gallery_file import read_enrolment, write_gallery

NAMES = ["007", "=1+1", "[red]zoë"]


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch, get_walk):
    """Runs a command in a directory with the gallery `g` of `NAMES`, and some probes."""
    monkeypatch.chdir(tmp_path)
    for person, name in enumerate(NAMES):
        (tmp_path / "staff" / name).mkdir(parents=True)
        np.save(f"staff/{name}/monday", get_walk(person))
        np.save(f"probe{person}", np.pad(get_walk(person, 1), [(2, 0), (0, 0), (0, 0)]))
    np.save("impostor", get_walk(25))
    np.save("short", get_walk(0)[:2])

    def run_command(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    run_command("enrol g staff")
    return run_command


def test_identify_supports_each_output_format(run_cli):
    records = json.loads(run_cli("identify g probe0.npy impostor.npy --format json").out)
    assert [(record["walk"], record["name"]) for record in records] == [
        ("probe0.npy", "007"),
        ("impostor.npy", None),
    ]
    csv_output = run_cli("identify g probe1.npy --top 2 --format csv").out
    rows = list(csv.DictReader(csv_output.splitlines()))
    assert (len(rows), rows[0]["candidate"], rows[0]["decision"]) == (2, "'=1+1", "match")
    table = run_cli("identify g probe2.npy impostor.npy")
    assert "[red]zoë" in table.out and "unknown" in table.out
    assert "Dropped 2 of 98 frames" in table.err and "rate of 0.01" in table.out
    for basis in records[0]["threshold_basis"], rows[0]["threshold_basis"], table.out:
        assert "not measured here" in basis


def test_enrol_and_remove_update_gallery(run_cli):
    assert "New walks: 1; already enrolled: 0" in run_cli("enrol g impostor.npy --name new").out
    assert "New walks: 0; already enrolled: 3" in run_cli("enrol g staff").out
    run_cli("remove g 007 =1+1")
    records = json.loads(run_cli("identify g impostor.npy probe0.npy --format json").out)
    assert [record["name"] for record in records] == ["new", None]
    run_cli("remove g new")
    assert json.loads(run_cli("people g --format json").out) == [{"name": "[red]zoë", "walks": 1}]
    assert "at least 2" in run_cli("identify g probe2.npy", status=2).err


def test_names_are_case_insensitive(run_cli):
    run_cli("enrol g impostor.npy --name s1")
    assert "Walks of s1." in run_cli("enrol g probe0.npy --name S1").out
    assert "already enrolled: 1" in run_cli("enrol g impostor.npy --name S1").out
    assert {"name": "s1", "walks": 2} in json.loads(run_cli("people g --format json").out)
    assert "People in the gallery: 2; walks: 2" in run_cli("remove g S1 s1 [RED]ZOË").out


def test_remove_deletes_every_stored_spelling(run_cli, tmp_path):
    enrolment, shrinkage = read_enrolment(tmp_path / "g")
    write_gallery(tmp_path / "g", replace(enrolment, labels=("S1", "s1", "s2")), shrinkage)
    run_cli("remove g S1")
    assert json.loads(run_cli("people g --format json").out) == [{"name": "s2", "walks": 1}]


def test_identify_skips_short_walk_and_continues(run_cli):
    output = run_cli("identify g short.npy probe0.npy", status=2)
    assert "Skipped short.npy" in output.err and "007" in output.out


def test_enrol_skips_corrupt_walk_and_continues(run_cli, tmp_path):
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt/1.pgm").write_bytes(b"P5 64")
    output = run_cli("enrol g corrupt impostor.npy --name new", status=2)
    assert "Skipped corrupt" in output.err and "New walks: 1" in output.out


def test_walk_in_two_formats_is_enrolled_once(run_cli, tmp_path, get_walk, save_frames):
    directory = save_frames(tmp_path / "more/new/monday", get_walk(7))
    (tmp_path / "more/new/monday.mp4").touch()
    assert "New walks: 1; already enrolled: 0" in run_cli("enrol g more").out
    (directory / "clip.mp4").touch()
    assert "New walks: 0; already enrolled: 1" in run_cli("enrol g more/new/monday --name new").out


def test_enrol_rejects_single_casia_person_directory(run_cli, tmp_path, get_walk, save_walks):
    save_walks(tmp_path, {f"001/{name}/090": get_walk(0) for name in ("nm-01", "bg-01")})
    assert "cannot infer the person" in run_cli("enrol g 001", status=2).err


@pytest.mark.parametrize(
    ("seeds_by_path", "root", "message"),
    [
        ({"Ana/monday/gate": (5, 0), "Ana/tuesday/gate": (5, 1)}, "new", "of Ana or of monday"),
        ({"Ana/monday/gate": (5, 0)}, "new", "of Ana or of monday"),
        ({"Ana/monday/gate": (5, 0), "Ana/tuesday/gate": (5, 1)}, "new/Ana", "like days"),
        ({"Ana/north/gate": (5, 0), "Ana/south/gate": (5, 1)}, "new/Ana", "same people"),
        ({"1/Ana": (5, 0), "1/Bo": (6, 0), "2/Ana": (5, 1), "2/Bo": (6, 1)}, "new", "same people"),
        ({"Ana/gate": (5, 0), "team/Bo/gate": (6, 0)}, "new", "different depths"),
    ],
)
def test_enrol_rejects_ambiguous_layout(
    run_cli, tmp_path, get_walk, save_walks, seeds_by_path, root, message
):
    save_walks(tmp_path / "new", {path: get_walk(*seeds) for path, seeds in seeds_by_path.items()})
    stderr = run_cli(f"enrol g {root}", status=2).err
    assert message in stderr and "--name" in stderr


def test_rigid_shape_is_unknown_and_cannot_be_enrolled(run_cli, get_walk):
    np.save("rigid", [np.roll(get_walk(0)[0], -t, axis=1) for t in range(40)])
    assert "unknown" in run_cli("identify g rigid.npy").out
    assert "does not walk" in run_cli("enrol g rigid.npy --name x", status=2).err


def test_remove_follows_symlink_and_deletes_stale_temporary_files(run_cli, tmp_path):
    gallery = tmp_path / "g"
    assert gallery.stat().st_mode & 0o777 == 0o600
    gallery.chmod(0o640)
    (tmp_path / "link").symlink_to("g")
    copies = [shutil.copy(gallery, tmp_path / x) for x in (".g.x_1ab9zq", ".g.0a1b2c3d.partial")]
    user_file = tmp_path / ".g.my_notes"
    user_file.write_text("keep these notes")
    run_cli("remove link 007")
    assert (tmp_path / "link").is_symlink() and "007" not in run_cli("people g").out
    assert user_file.exists() and not any(copy.exists() for copy in copies)
    assert gallery.stat().st_mode & 0o777 == 0o640


def test_output_escapes_control_characters(run_cli, get_walk, capsys):
    name = "a\x1b[2J\nb"
    np.save(name, get_walk(25))
    main(["enrol", "g", f"{name}.npy", "--name", name])
    main(["remove", "g", name + "c"])
    for output_format in "table", "csv", "json":
        main(["identify", "g", f"{name}.npy", "--format", output_format])
        main(["people", "g", "--format", output_format])
    output = "".join(capsys.readouterr())
    assert "a\\x1b[2J\\nb" in output and "\x1b" not in output and "\nb" not in output


def test_failed_command_leaves_gallery_unchanged(run_cli, tmp_path):
    original = (tmp_path / "g").read_bytes()
    for command, message in {
        "remove g 007 nobody": "'nobody' is not enrolled",
        "enrol g probe0.npy": "PERSON/WALK",
        "enrol g missing.mp4 --name x": "does not exist",
        "enrol g short.npy --name x": "no walk is usable",
        "enrol probe0.npy probe1.npy --name x": "not a gallery",
        "identify missing probe0.npy": "not a gallery",
        "evaluate staff --methods magic": "methods must be a list of",
    }.items():
        assert message in run_cli(command, status=2).err
    assert (tmp_path / "g").read_bytes() == original


def test_signature_supports_each_output_format(run_cli, get_walk):
    expected = signature(get_walk(25)).tolist()
    counts_by_barcode = json.loads(run_cli("signature impostor.npy --format json").out)
    assert list(counts_by_barcode.values()) == expected
    _, *rows = csv.reader(run_cli("signature impostor.npy --format csv").out.splitlines())
    assert [list(map(int, row[1:])) for row in rows] == expected
    lines = run_cli("signature impostor.npy").out.splitlines()
    assert [list(map(int, line.split()[-48:])) for line in lines] == expected


def test_import_succeeds_without_numba_cache_directory():
    setup = "from numba.core.caching import CacheImpl; CacheImpl._locator_classes.clear()"
    subprocess.check_call([sys.executable, "-c", f"{setup}; import topo_gait.cli.commands"])


@pytest.mark.parametrize(
    ("statement", "slow_modules"),
    [
        ("import topo_gait.cli", {"numpy", "rich"}),
        ("from topo_gait import LDA", {"numba", "jax", "matplotlib", "scipy"}),
        ("import topo_gait.cli.commands", {"jax", "matplotlib", "sklearn", "cv2", "filelock"}),
    ],
)
def test_import_does_not_load_slow_modules(statement, slow_modules):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not slow_modules & set(loaded_modules)
