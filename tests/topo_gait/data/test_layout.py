import shutil

import pytest

from topo_gait import InputError
from topo_gait.data.layout import find_records


@pytest.mark.parametrize(
    ("files", "first_key"),
    [
        (["001/nm-01/090/a-1.png", "002/nm-01/090/a-1.png"], ("001", "nm-01", "090")),
        (["out/001/nm-01/090/090.pkl", "out/002/nm-01/090/090.pkl"], ("001", "nm-01", "090")),
        (["001/nm-01/090/090.pkl", "001/nm-02/090/090.pkl"], ("001", "nm-01", "090")),
        (["src/set/fy/00_1/1.png", "src/set/hy/00_1/1.png"], ("fy", "00_1", "")),
        (["ana/monday.mp4", "bo/1.npy", "cover.jpg", "ana/face.png"], ("ana", "monday", "")),
    ],
)
def test_person_walk_and_view_are_inferred_from_paths(tmp_path, files, first_key):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    records = find_records(tmp_path)
    assert (len(records), records[0].key) == (2, first_key)


def test_archive_and_extracted_copy_give_one_record(tmp_path, get_walk, save_frames):
    for person in ("001", "002"):
        save_frames(tmp_path / person / "nm-01/090", get_walk(0)[:2])
        shutil.make_archive(tmp_path / person, "gztar", tmp_path, person)
    shutil.rmtree(tmp_path / "002")
    keys = [record.key for record in find_records(tmp_path)]
    assert keys == [("001", "nm-01", "090"), ("002", "nm-01", "090")]


def test_error_for_directory_without_walks_describes_layout(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"(?s)found: notes\.txt.*PERSON/WALK"):
        find_records(tmp_path)
