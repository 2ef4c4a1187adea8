import pytest

from topo_gait.data import tfds
from topo_gait.data.layout import find_records
from topo_gait.data.sources import read_source
from topo_gait.data.synthetic import write_dataset


def read_dataset(root):
    return [(record.key, read_source(record.source)) for record in find_records(root)]


@pytest.mark.long
def test_records_preserve_walk_contents_and_order(tmp_path, get_walk, save_frames):
    write_dataset(tmp_path / "copy", person_count=2)
    save_frames(tmp_path / "copy/003/nm-01/090", get_walk(3)[:12])
    walks = read_dataset(tfds.prepare(tmp_path / "copy", tmp_path / "tfds"))
    assert len(walks) == 21
    assert walks == read_dataset(tmp_path / "copy")
    assert (tmp_path / "tfds/casia_b").stat().st_mode & 0o777 == 0o700
