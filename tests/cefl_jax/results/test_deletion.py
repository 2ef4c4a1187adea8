import contextlib
import itertools
import os
import secrets
import shutil

import numpy as np
import pytest

from cefl_jax import Gallery, InputError, forget
from cefl_jax.cli import main
from cefl_jax.data import tombstones
from cefl_jax.data.discovery.crop_sources import find_crops
from cefl_jax.data.result_directory import RENDERED_VIDEO_COMMENT
from cefl_jax.data.walk_ledger import WalkLedger
from cefl_jax.reports.rendering import load_thumbnail
from cefl_jax.retrieval.index import Index
from cefl_jax.video.outputs.rendering import render_tracks
from reid_core.video import Footage, open_video_writer
from reid_core.workdir import Workdir

TABLE = (
    "\ufeffMonday\r\nPerson;Camera;Track;Notes\r\n"
    'Ana Ruiz;gate;1;"red coat,\r\nlate"\r\n1;gate;2;keep é\r\nAna Ruiz;=hall;7;\r\n3;=hall;1;\r\n'
)
EXPECTED_TABLE = "\ufeffMonday\r\nPerson;Camera;Track;Notes\r\n1;gate;2;keep é\r\n3;=hall;1;\r\n"


@pytest.fixture
def full_result(result_directory, embedder, tmp_path):
    """A result directory with every kind of output, and its index. Walks use uncorrected IDs."""
    with Workdir(result_directory.adaptation_directory, {"task": "adapt"}).acquire_lock():
        shutil.copy(result_directory.path / "report.html", result_directory.adaptation_directory)
    WalkLedger(result_directory.walks_directory).record_content(RENDERED_VIDEO_COMMENT.encode())
    file_names = ["site/checkpoints/9/x", "site/round-2/checkpoints/9/x", "site/model/x", ".work/x"]
    file_names += [
        f"walks/{x.person}/{x.camera}_track{x.track}_frame5.zip"
        for x in result_directory.read_tracks()
    ]
    for name in [
        *file_names,
        *map(result_directory.get_video_path, ("gate", "=hall", "yard")),
        "tracks/gate.txt",
    ]:
        (result_directory.path / name).parent.mkdir(parents=True, exist_ok=True)
        (result_directory.path / name).write_text(RENDERED_VIDEO_COMMENT)
    result_directory.get_boxes_path("gate").write_text(
        "1,2,1,1,5,9,1,-1,-1,-1\n30,1,1,1,5,9,1,-1,-1,-1\n"
    )
    (result_directory.path / "people.csv").write_bytes(TABLE.encode())
    Gallery(tmp_path / "site.index", embedder).add(result_directory.path)
    return result_directory


def read_files(root):
    paths = (path for path in root.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def test_forget_deletes_exactly_the_persons_data(full_result, tmp_path, capsys):
    crops = find_crops(full_result.path)
    before = read_files(full_result.path)
    thumbnails = [load_thumbnail(crops, row).encode() for row in range(len(crops))]
    deleted_mask = crops.identities == "Ana Ruiz"
    main(["forget", str(full_result.path), "ana ruiz", "--index", str(tmp_path / "site.index")])
    after = read_files(full_result.path)
    output = capsys.readouterr().out
    assert sorted(before.keys() - after.keys()) == [
        ".work/x",
        *(
            "crops/=hall/007/6.jpg",
            "crops/=hall/007/8.jpg",
            "crops/gate/1/31.jpg",
            "crops/gate/1/39.jpg",
        ),
        *("site/checkpoints/9/x", "site/report.html", "site/round-2/checkpoints/9/x"),
        *(
            "videos/=hall.mp4",
            "videos/gate.mp4",
            "walks/2/=hall_track007_frame5.zip",
            "walks/3/gate_track1_frame5.zip",
        ),
    ]
    assert after["people.csv"] == EXPECTED_TABLE.encode() and b"Ruiz" not in b"".join(
        after.values()
    )
    assert after["tracks/gate.txt"] == b"1,2,1,1,5,9,1,-1,-1,-1\n"
    assert [
        thumbnail not in after["report.html"] for thumbnail in thumbnails
    ] == deleted_mask.tolist()
    assert [after[name].count(b"\n") for name in ("crops.csv", "uncorrected.csv")] == [5, 3]
    assert Index(tmp_path / "site.index").names == crops.paths[~deleted_mask].tolist()
    for text in (
        "2 tracks, 4 crops, 2 walks, 2 videos",
        "4 embeddings",
        "footage",
        "trained on them",
    ):
        assert text in output


def test_forget_resumes_after_an_interruption_at_any_step(full_result, tmp_path, monkeypatch):
    def wrap_with_interrupt(function, steps, stop):
        def call_or_interrupt(*arguments, **options):
            if next(steps) == stop:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call_or_interrupt

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(tombstones, "_SCRYPT_COST", 2)
    monkeypatch.setattr(secrets, "token_hex", lambda size: "00" * size)
    backup = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-saved"))
    forget(full_result.path, "Ana Ruiz", tmp_path / "site.index")
    expected = read_files(tmp_path)
    for stop in itertools.count():
        shutil.rmtree(tmp_path)
        shutil.copytree(backup, tmp_path)
        steps = itertools.count()
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in "replace", "rmdir":
                patch.setattr(os, name, wrap_with_interrupt(getattr(os, name), steps, stop))
            forget(full_result.path, "Ana Ruiz", tmp_path / "site.index")
            break
        assert len(find_crops(full_result.path)) in (4, 8)
        forget(full_result.path, "Ana Ruiz", tmp_path / "site.index")
        assert read_files(tmp_path) == expected
    assert stop > 12


def test_index_can_be_cleared_after_the_directory_moves(full_result, tmp_path):
    (full_result.path / "derived.json").unlink()
    moved = full_result.path.rename(tmp_path / "moved")
    forget(moved, "Ana Ruiz")
    second_result = forget(moved, "Ana Ruiz", tmp_path / "site.index")
    assert (second_result.tracks, second_result.vectors) == (2, {str(tmp_path / "site.index"): 4})


def test_forget_deletes_rendered_videos_but_not_footage(full_result, tmp_path):
    with open_video_writer(footage_path := full_result.get_video_path("gate"), (64, 64)) as write:
        write(np.zeros((64, 64, 3), np.uint8), 0)
    render_tracks(Footage(footage_path), np.empty((0, 7)), {}, full_result.get_video_path("=hall"))
    result = forget(full_result.path, "Ana Ruiz")
    assert footage_path.exists() and not full_result.get_video_path("=hall").exists()
    assert result.out_of_reach[-1].endswith("videos/gate.mp4, videos/yard.mp4.")


def test_stale_table_does_not_restore_deleted_tracks(full_result):
    forget(full_result.path, "Ana Ruiz")
    (full_result.path / "people.csv").write_bytes(TABLE.encode())
    assert set(find_crops(full_result.path).identities) == {"1", "3"}
    assert (full_result.path / "people.csv").read_bytes() == EXPECTED_TABLE.encode()


@pytest.mark.parametrize(
    ("people", "index", "message"),
    [
        (["1", "Bo"], "site.index", "has no person 'Bo'"),
        (["1"], "other.index", "not an index"),
        (["?"], "site.index", "Name a person"),
    ],
)
def test_invalid_arguments_delete_nothing(full_result, tmp_path, people, index, message):
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        forget(full_result.path, people, tmp_path / index)
    assert read_files(tmp_path) == before
